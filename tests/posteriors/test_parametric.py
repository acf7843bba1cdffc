import numpy as np
import pytest
from coins import PRIOR, coin_prior, coins, moments, tossed
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import posterity as po

UNIFORM = stats.uniform()


def one_coin(chance):
    return coins(np.array([chance]))


def toss(posterior, heads, tails):
    count = heads + tails
    zeros = np.zeros(count, int)
    posterior.update(zeros, zeros, zeros, (np.arange(count) < heads).astype(int))
    return posterior


@pytest.mark.slow
@pytest.mark.parametrize("tosses", [0, 40, 1_000_000])
@pytest.mark.parametrize(
    ("count", "method", "tolerance"),
    [
        (1, "auto", 0.002),
        (2, "auto", 0.002),
        (3, "auto", 0.005),
        (1, "particles", 0.1),
        (10, "auto", 0.1),
    ],
)
def test_matches_the_conjugate_posterior(count, method, tolerance, tosses):
    rng = np.random.default_rng(count)
    posterior, exact = tossed(coin_prior(count, method=method), rng.random(count), tosses, rng)
    mean, sd = moments(posterior.running(0.0))
    assert np.abs((mean - exact.mean()) / exact.std()).max() < tolerance
    assert np.abs(sd / exact.std() - 1).max() < tolerance


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(0, 50_000), st.integers(0, 50_000))
def test_a_grid_has_the_quantiles_of_any_beta(heads, tails):
    posterior = toss(po.Posterior(2, 1, prior=po.Parametric(one_coin, UNIFORM)), heads, tails)
    running = posterior.running(0.0)
    order = running.parameters[:, 0].argsort()
    exact = stats.beta(1 + heads, 1 + tails).cdf(running.parameters[order, 0])
    assert np.abs(running.table.weights[order].cumsum() - exact).max() < 0.005


@pytest.mark.slow
@pytest.mark.parametrize(("count", "tolerance"), [(1, 0.02), (2, 0.02), (5, 0.25)])
def test_an_online_posterior_stays_accurate_as_it_narrows(count, tolerance):
    rng = np.random.default_rng(0)
    agent = po.agent(
        "epsilon-ts", prior=coin_prior(count), states=2, actions=count, objective=po.Discounted(0.9)
    )
    chances, wins, tosses = rng.random(count), np.zeros(count), np.zeros(count)
    for step in range(1, 20_001):
        action = step % count
        heads = int(rng.random() < chances[action])
        agent.observe(0, action, 0.0, heads)
        wins[action], tosses[action] = wins[action] + heads, tosses[action] + 1
        if step in (10, 300, 20_000):
            exact = stats.beta(PRIOR[0] + wins, PRIOR[1] + tosses - wins)
            mean, sd = moments(agent.learner.learner.posterior)
            assert np.abs((mean - exact.mean()) / exact.std()).max() < tolerance
            assert np.abs(sd / exact.std() - 1).max() < tolerance


def test_a_truncated_beta_keeps_its_tail():
    prior = po.Parametric(one_coin, stats.uniform(0.01, 0.98))
    posterior = toss(po.Posterior(2, 1, prior=prior), 0, 10_000)
    excess = posterior.sample(4000, rng=0).transitions[:, 0, 0, 1] - 0.01
    # Beta(1, 10001) above .01 is .01 + .99 Beta(1, 10001).
    assert stats.kstest(excess / 0.99, stats.beta(1, 10_001).cdf).pvalue > 0.01


def test_a_truth_far_out_in_the_priors_tail_is_found():
    prior = po.Parametric(lambda logit: one_coin(1 / (1 + np.exp(-logit))), stats.norm(0, 0.1))
    mean, _ = moments(toss(po.Posterior(2, 1, prior=prior), 880_797, 119_203).running(0.0))
    assert mean[0] == pytest.approx(2, abs=0.01)  # 20 prior standard deviations away


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "particles"])
def test_both_modes_are_kept(method):
    prior = po.Parametric(lambda root: one_coin(root**2), stats.uniform(-0.8, 1.8), method=method)
    running = toss(po.Posterior(2, 1, prior=prior), 2500, 7500).running(0.0)
    assert running.table.weights @ (running.parameters[:, 0] > 0) == pytest.approx(0.5, abs=0.06)


@pytest.mark.slow
@pytest.mark.parametrize("tosses", [400, 40_000])
def test_what_the_data_cannot_tell_apart_stays_uncertain(tosses):
    prior = po.Parametric(lambda a, b: one_coin((a + b) / 2), {"a": UNIFORM, "b": UNIFORM})
    running = toss(po.Posterior(2, 1, prior=prior), tosses // 2, tosses // 2).running(0.0)
    weights, chance = running.table.weights, running.parameters.mean(axis=1)
    assert moments(running)[1] == pytest.approx(UNIFORM.std(), rel=0.1)
    assert np.sqrt(weights @ (chance - 0.5) ** 2) == pytest.approx(0.5 / tosses**0.5, rel=0.1)


def test_a_discrete_prior():
    prior = po.Parametric(lambda quarters: one_coin(quarters / 4), stats.randint(1, 4))
    running = toss(po.Posterior(2, 1, prior=prior), 4, 2).running(0.0)
    exact = stats.binom.pmf(4, 6, [0.25, 0.5, 0.75])
    found = np.bincount(running.parameters[:, 0].astype(int) - 1, running.table.weights)
    assert found == pytest.approx(exact / exact.sum(), abs=0.03)  # 4 SE of 4,000 particles


def paying(mean):
    return np.ones((1, 1, 1)), [[mean]]


def test_rewards_inform_the_parameters_that_they_depend_on():
    rewards = np.random.default_rng(0).normal(3, 2, 500)
    prior = po.Parametric(paying, stats.Normal(mu=0, sigma=1), reward_noise=2)
    agent = po.agent("epsilon-ts", prior=prior, states=1, actions=1, objective=po.Discounted(0.9))
    for reward in rewards:
        agent.observe(0, 0, reward, 0)
    precision = 1 + 500 / 4
    exact = [rewards.sum() / 4 / precision, precision**-0.5]
    for running in (agent.learner.learner.posterior, agent.posterior.running(0.0)):
        assert np.ravel(moments(running)) == pytest.approx(exact, rel=0.01)


def test_bernoulli_rewards_inform_them_too():
    prior = po.Parametric(paying, UNIFORM, reward_noise="bernoulli")
    agent = po.agent("epsilon-ts", prior=prior, states=1, actions=1, objective=po.Discounted(0.9))
    for step in range(400):
        agent.observe(0, 0, step % 4 == 0, 0)
    exact = stats.beta(101, 301)
    assert np.ravel(moments(agent.learner.learner.posterior)) == pytest.approx(
        [exact.mean(), exact.std()], rel=0.01
    )
    with pytest.raises(po.InputError, match="from 0 to 1"):
        agent.observe(0, 0, 2.0, 0)


def test_rewards_that_depend_on_the_parameters_need_their_noise_stated():
    with pytest.raises(po.InputError, match="reward_noise"):
        po.Posterior(1, 1, prior=po.Parametric(paying, UNIFORM))


def test_a_transition_that_no_parameter_allows_is_named_and_not_learned():
    prior = po.recipe("tsde:prior=river").finite_prior
    posterior = po.Posterior(range(1, 7), ["left", "right"], prior=prior)
    with pytest.raises(po.InputError, match="state 1, action 'right' to 5"):
        posterior.update([1, 1], ["right", "right"], [0, 0], [2, 5])
    assert posterior.transitions == 0


def test_data_that_no_parameter_explains_together_are_an_error():
    prior = po.Parametric(lambda side: one_coin(float(side > 0.5)), UNIFORM)
    with pytest.raises(po.InputError, match="explains all of these data together"):
        toss(po.Posterior(2, 1, prior=prior), 1, 1).sample()
    agent = po.agent("epsilon-ts", prior=prior, states=2, actions=1, objective=po.Discounted(0.9))
    agent.observe(0, 0, 0.0, 1)
    with pytest.raises(po.InputError, match="explains all of these data together"):
        agent.observe(0, 0, 0.0, 0)
    agent.replace_prior(po.Parametric(one_coin, UNIFORM))
    assert moments(agent.posterior.running(0.0))[1] == pytest.approx(
        stats.beta(2, 2).std(), rel=0.01
    )


@pytest.mark.parametrize(
    ("function", "prior", "message"),
    [
        (one_coin, stats.norm(), r"At theta = -?\d.*state 0, action 0 include a negative"),
        (one_coin, {"p": UNIFORM}, "takes its parameters by name"),
        (lambda chance: 1 / 0, UNIFORM, "At theta = 0.5, the function raised ZeroDivisionError"),
        (lambda chance: None, UNIFORM, "returned None"),
        (one_coin, 0.5, "SciPy distribution"),
        (one_coin, stats.beta, "SciPy distribution"),
        (one_coin, stats.beta(-1, 1), "SciPy distribution"),
        (lambda chance: (np.eye(2), np.ones((2, 1))), UNIFORM, r"shape"),
        (coins, [UNIFORM] * 51, "limit of 50"),
    ],
)
def test_bad_models_are_refused(function, prior, message):
    with pytest.raises(po.InputError, match=message):
        po.Posterior(2, 1, rewards=np.zeros((2, 1)), prior=po.Parametric(function, prior))


def test_the_mean_model():
    posterior, exact = tossed(coin_prior(2), [0.2, 0.7], 30, np.random.default_rng(0))
    assert posterior.mean().transitions[0, :, 1] == pytest.approx(exact.mean(), abs=1e-4)
    counted = toss(po.Posterior(2, 1, rewards=po.Beta(), reward_range=(0, 1)), 3, 1).mean()
    assert counted.transitions[:, 0, 1] == pytest.approx([3.5 / 5, 0.5])
    assert counted.mean_rewards[:, 0] == pytest.approx([1 / 6, 0.5])


def test_a_discrete_prior_is_evaluated_seldom_and_at_whole_numbers():
    calls = []

    def listed(index):
        calls.append(index)
        return one_coin([0.25, 0.5, 0.75][index])

    toss(po.Posterior(2, 1, prior=po.Parametric(listed, stats.randint(0, 3))), 40, 20).running(0.0)
    assert len(calls) < 1000


def labelled_coin(chance, **options):
    return po.MDP(*one_coin(chance), states=["tails", "heads"], **options)


def test_a_returned_model_is_matched_to_the_states_given():
    prior = po.Parametric(lambda chance: labelled_coin(chance / 2, start="heads"), UNIFORM)
    reordered = po.Posterior(["heads", "tails"], 1, prior=prior)
    assert reordered.mean().transitions[0, 0] == pytest.approx([0.25, 0.75])
    assert reordered.mean().mean_rewards[:, 0] == pytest.approx([1, 0])
    assert po.infer(reordered, po.Horizon(1), draws=5).optimal_value.draws == pytest.approx(1)
    ending = po.Parametric(lambda chance: labelled_coin(chance, terminal="heads"), UNIFORM)
    with pytest.raises(po.InputError, match="terminal= and allowed="):
        po.Posterior(["tails", "heads"], 1, prior=ending)


def test_values_are_from_a_returned_models_start():
    prior = po.Parametric(lambda chance: labelled_coin(chance, start="heads"), UNIFORM)
    posterior = po.Posterior(["tails", "heads"], 1, prior=prior)
    # Tails pay 0 and heads 1, and both then lead to the same toss.
    heads, tails = (
        po.infer(posterior, po.Discounted(0.9), start=start, draws=20).optimal_value.draws
        for start in (None, "tails")
    )
    assert heads - tails == pytest.approx(1)


def test_a_probability_below_zero_by_rounding_is_zero():
    def three_ways(up):
        down = 1 - up
        return np.tile([up, down, 1 - down - up], (3, 1, 1)), np.zeros((3, 1))

    assert three_ways(0.1)[0].min() < 0
    prior = po.Parametric(three_ways, UNIFORM)
    assert prior.at(0.1).transitions.min() == 0
    assert po.Posterior(3, 1, prior=prior).mean().transitions[0, 0, 0] == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("new", "old"),
    [
        (stats.truncate(stats.Normal(), 0, 1), stats.truncnorm(0, 1)),
        (stats.exp(stats.Normal()), stats.lognorm(1)),
    ],
)
def test_scipys_newer_distributions_give_the_posterior_of_the_older(new, old):
    def odds(theta):
        return one_coin(theta / (1 + theta))

    first, second = (
        moments(toss(po.Posterior(2, 1, prior=po.Parametric(odds, prior)), 12, 30).running(0.0))
        for prior in (new, old)
    )
    np.testing.assert_allclose(first, second, rtol=1e-6)


def test_a_discrete_prior_has_quantiles_in_its_far_tail():
    prior = stats.poisson(3)
    scores = np.array([[0.0], [5.0], [9.0], [20.0], [36.0]])
    values = po.Parametric(lambda rate: one_coin(0.5), prior).parameters.values(scores)[:, 0]
    tails = stats.norm.sf(scores[:, 0])
    assert ((prior.sf(values) <= tails) & (tails < prior.sf(values - 1))).all()
