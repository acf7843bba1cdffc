import itertools
import tracemalloc

import numpy as np
import pytest
from coins import PRIOR, coin_prior, coins, tossed
from scipy import stats

import posterity as po

DISCOUNTED = po.Discounted(0.9)
POLICY = np.array([0, 1, 0])


def observed(mdp, visits, rng, **options):
    """A Dirichlet posterior after `visits` tries of each allowed pair."""
    options = {"rewards": mdp.mean_rewards, "terminal": mdp.terminal} | options
    posterior = po.Posterior(mdp.states, mdp.actions, **options)
    states, actions = np.repeat(np.nonzero(mdp.allowed), visits, axis=1)
    totals = mdp.transitions[states, actions].cumsum(axis=1)
    successors = (rng.random((len(states), 1)) > totals[:, :-1]).sum(axis=1)
    rewards = rng.random(len(states)) < mdp.mean_rewards[states, actions]
    posterior.update(states, actions, rewards, successors)
    return posterior


@pytest.fixture(scope="module")
def posterior():
    return observed(po.random_mdp(3, 2, 1.0), 30, np.random.default_rng(0))


def models_of(inference, **options):
    return po.MDP(
        *(inference.parameters[name].draws for name in ("transitions", "rewards")), **options
    )


@pytest.mark.parametrize(
    "objective", [DISCOUNTED, po.Horizon(4), po.AverageReward(), po.UntilTerminal()]
)
def test_each_draw_is_the_solution_of_its_model(objective):
    terminal = [2] * (objective == po.UntilTerminal())
    base = po.random_mdp(3, 2, 1.0)
    mdp = po.MDP(base.transitions, base.rewards, terminal=terminal)
    posterior = observed(mdp, 12, np.random.default_rng(1), rewards=po.Beta(), reward_range=(0, 1))
    found = po.infer(posterior, objective, policy=POLICY, start=1, draws=300)

    models = models_of(found, start=1, terminal=terminal)
    best, followed = po.solve(models, objective), po.evaluate(models, POLICY, objective)
    q = best.q[:, 0] if isinstance(objective, po.Horizon) else best.q
    assert found.optimal_value.draws == pytest.approx(best.value)
    assert found.value.draws == pytest.approx(followed.value)
    assert found.regret.draws == pytest.approx(best.value - followed.value, abs=1e-9)
    assert found.q.draws == pytest.approx(q)
    live = ~mdp.terminal
    assert found.best_action[live, 1] == pytest.approx(q.argmax(axis=2).mean(axis=0)[live])


def test_values_and_the_best_action_have_their_closed_forms():
    posterior, exact = tossed(coin_prior(2), [0.45, 0.55], 60, np.random.default_rng(0))
    first, second = (stats.beta(*shapes) for shapes in zip(*exact.args, strict=True))
    found = po.infer(posterior, DISCOUNTED, policy=[0, 0], draws=20_000)
    # From tails, always tossing one coin is worth γθ/(1 − γ).
    assert found.value.draws == pytest.approx(9 * found.parameters["theta[0]"].draws)
    assert found.value.interval() == pytest.approx(9 * first.ppf([0.025, 0.975]), abs=0.07)
    assert found.best_action[0, 0] == pytest.approx(first.expect(second.cdf), abs=0.015)


def assert_uniform(ranks):
    assert stats.kstest(ranks, "uniform").pvalue > 0.005


@pytest.mark.slow
@pytest.mark.parametrize(("count", "repeats"), [(1, 200), (2, 80), (4, 30)])
def test_simulation_based_calibration_of_a_parametric_posterior(count, repeats):
    rng, prior, ranks = np.random.default_rng(count), coin_prior(count), []
    for seed in range(repeats):
        theta = rng.beta(*PRIOR, count)
        found = po.infer(tossed(prior, theta, 12, rng)[0], DISCOUNTED, draws=200, seed=seed, jobs=1)
        truth = po.solve(prior.at(theta), DISCOUNTED).value
        drawn = found.parameters["theta[0]"].draws
        ranks.append([(drawn < theta[0]).mean(), (found.optimal_value.draws < truth).mean()])
    for quantity in np.transpose(ranks):
        assert_uniform(quantity)


@pytest.mark.slow
def test_simulation_based_calibration_of_a_dirichlet_posterior():
    rng, ranks = np.random.default_rng(0), []
    for seed in range(400):
        mdp = po.random_mdp(3, 2, seed=rng)
        posterior = observed(mdp, 3, rng, rewards=po.Beta(), reward_range=(0, 1))
        found = po.infer(posterior, DISCOUNTED, policy=POLICY, draws=200, seed=seed, jobs=1)
        best, own = po.solve(mdp, DISCOUNTED).value, po.evaluate(mdp, POLICY, DISCOUNTED).value
        ranks.append([(found.optimal_value.draws < best).mean(), (found.value.draws < own).mean()])
    for quantity in np.transpose(ranks):
        assert_uniform(quantity)


def test_the_optimum_over_candidates(posterior):
    every = list(itertools.product(range(2), repeat=3))
    unrestricted = po.infer(posterior, DISCOUNTED, draws=200)
    listed = po.infer(posterior, DISCOUNTED, candidates=every, draws=200)
    assert listed.optimal_value.draws == pytest.approx(unrestricted.optimal_value.draws)
    assert listed.q.draws == pytest.approx(unrestricted.q.draws)
    assert listed.best_action == pytest.approx(unrestricted.best_action)

    two = {"first": [0, 0, 0], "mixed": np.full((3, 2), 0.5)}
    found = po.infer(posterior, DISCOUNTED, policy=two["first"], candidates=two, draws=200)
    values = np.array([po.evaluate(models_of(found), p, DISCOUNTED).value for p in two.values()])
    assert found.regret.draws == pytest.approx(values.max(axis=0) - values[0], abs=1e-9)
    assert found.best_candidate["mixed"] == pytest.approx(values.argmax(axis=0).mean())


def test_tied_actions_share_the_chance_of_being_best():
    found = po.infer(po.Posterior(2, 4, rewards=np.ones((2, 4))), DISCOUNTED, draws=50)
    assert found.best_action == pytest.approx(np.full((2, 4), 0.25))


@pytest.mark.parametrize(
    ("objective", "candidates"),
    [
        (DISCOUNTED, None),
        (po.Horizon(4), None),
        (po.AverageReward(), None),
        (DISCOUNTED, list(itertools.product(range(4), repeat=3))[::3]),
    ],
)
def test_intervals_cover_where_actions_tie(objective, candidates):
    tied = po.MDP(np.full((3, 4, 3), 1 / 3), np.full((3, 4), 0.5))
    truth, rng, covered = po.solve(tied, objective).value, np.random.default_rng(0), []
    for _ in range(20):
        posterior = observed(tied, 100, rng, rewards=po.Beta(), reward_range=(0, 1))
        found = po.infer(posterior, objective, policy=POLICY, candidates=candidates, draws=100)
        costs = found.speaking_of(costs=True).optimal_value
        lows = found.optimal_value.interval()[0], found.optimal_values.interval()[0][0]
        central = found.optimal_value.quantile(0.025)
        covered.append([max(lows) < truth, found.regret.interval()[0] <= 0, central < truth])
        assert costs.interval()[1] >= -lows[0]
    optimum, regret, central = np.sum(covered, axis=0)
    assert min(optimum, regret) >= 17
    assert central <= 12


@pytest.mark.slow
@pytest.mark.parametrize("is_large", [False, True])
def test_intervals_and_estimates_allow_for_ties_under_a_stated_model(is_large):
    """Eight actions move alike and pay alike, and the model has to learn one or the other."""
    rng, up = np.random.default_rng(0), np.eye(3)[[1, 2, 2]] / 2 + np.eye(3) / 2
    tied = po.MDP(up[:, None].repeat(8, axis=1), np.array([[0.2], [0.5], [0.8]]).repeat(8, axis=1))
    beliefs = {"prior": po.Increments(steps=(0, 1))}
    if is_large:  # as any model with a likelihood is
        beliefs = {"rewards": po.Beta(), "reward_range": (0, 1)}
        beliefs["prior"] = po.Parametric(
            lambda unused: tied.transitions,
            stats.uniform(),
            likelihood=lambda state, action, after, unused: up[state, after],
            vectorised=True,
        )
    truth, rows = po.solve(tied, DISCOUNTED).value, []
    for _ in range(20):
        found = po.infer(observed(tied, 50, rng, **beliefs), DISCOUNTED, policy=POLICY, draws=250)
        best, regret = found.optimal_value, found.regret
        covered = (
            best.interval()[0] < truth,
            regret.interval()[0] <= 0,
            best.quantile(0.025) < truth,
        )
        rows.append([*covered, best.estimate - truth, best.median - truth])
        assert found.value.estimate <= best.estimate + 1e-9
        assert 0 <= regret.estimate < regret.median
        assert found.to_dict()["optimal_value"]["estimate"] == best.estimate
    optimum, regret, central, error, median_error = np.mean(rows, axis=0)
    assert min(optimum, regret) >= 0.85
    assert central <= 0.5
    assert abs(error) < median_error / 2


def test_the_allowance_for_ties_keeps_to_what_is_possible():
    """With no data, the allowance is far more than the whole range of values."""
    for shift in (0, -1):
        beliefs = {"prior": po.Increments(steps=(-1, 1)), "rewards": np.eye(2)[[1]].T + [shift] * 9}
        found = po.infer(po.Posterior(2, 9, **beliefs), DISCOUNTED, draws=200)
        best, costs = found.optimal_value, found.speaking_of(costs=True).optimal_value
        assert best.quantile(0.025) - best.below < 10 * shift
        assert best.interval()[0] == pytest.approx(10 * shift) == -costs.interval()[1]
        at_random = found.value_of(np.full((2, 9), 1 / 9))
        assert best.estimate >= at_random.median - 1e-9
        assert costs.estimate == pytest.approx(-best.estimate, abs=0.05)


def test_the_allowance_for_ties_stops_at_0_where_no_reward_is_negative():
    barren = po.MDP(np.full((3, 4, 3), 1 / 3), np.zeros((3, 4)))
    rng = np.random.default_rng(0)
    posterior = observed(barren, 100, rng, rewards=po.Beta(), reward_range=(0, 1))
    best = po.infer(posterior, DISCOUNTED, draws=200).optimal_value
    assert best.quantile(0.025) - best.below < 0
    assert best.interval()[0] == 0


@pytest.mark.parametrize("objective", [DISCOUNTED, po.Horizon(4)])
def test_an_interval_is_central_where_the_best_policy_is_sure(objective):
    # With a horizon, it pays to move to the second state at every step but the last.
    mdp = po.MDP(np.eye(2)[[[0, 1], [1, 0]]], [[0.2, 0], [1, 0]])
    best = po.infer(observed(mdp, 500, np.random.default_rng(0)), objective).optimal_value
    assert best.interval() == pytest.approx(best.quantile([0.025, 0.975]), abs=1e-9)


def test_the_result_depends_on_the_seed_and_not_on_the_threads(posterior):
    one, three, other = (
        po.infer(posterior, DISCOUNTED, draws=1100, seed=seed, jobs=jobs)
        for seed, jobs in ((1, 1), (1, 3), (2, 1))
    )
    assert np.array_equal(one.q.draws, three.q.draws)
    assert np.array_equal(one.best_action, three.best_action)
    assert not np.array_equal(one.q.draws, other.q.draws)


def test_memory_is_little_more_than_the_results():
    posterior = observed(po.random_mdp(10, 5), 10, np.random.default_rng(0))
    po.infer(posterior, DISCOUNTED, draws=10)
    tracemalloc.start()
    po.infer(posterior, DISCOUNTED, draws=50_000, keep_q=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * 8 * 50_000  # the models alone would take 500 numbers a draw


def test_what_thin_data_cannot_support_is_withheld():
    posterior = po.Posterior(["well", "ill"], ["wait", "treat"], rewards=[[1, 0.8], [0, 0]])
    posterior.update(["well", "ill"] * 20, ["wait"] * 40, [1, 0] * 20, ["ill", "well"] * 20)
    found = po.infer(posterior, DISCOUNTED, policy={"well": "wait", "ill": "wait"}, draws=100)
    document = found.to_dict()
    assert document["optimal_value"] is document["regret"] is document["best_action"] is None
    assert "state 'well', action 'treat' has 0" in document["withheld"]["optimal_value"]
    assert document["value"]["low"] < 1 / (1 - 0.81) < document["value"]["high"] * 1.05
    assert np.isnan(found.summary().loc["regret", "mean"])
    assert len(found.plot().axes) == 1


def test_an_agents_posterior_brings_its_objective_and_later_data_change_nothing():
    agent = po.agent("epsilon-ts", prior=coin_prior(1), states=2, actions=1, objective=DISCOUNTED)
    posterior = agent.posterior
    found = po.infer(posterior, draws=100)
    posterior.update([0] * 50, [0] * 50, [0] * 50, [1] * 50)
    assert found.optimal_value.draws == pytest.approx(9 * found.parameters["theta[0]"].draws)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_export_to_arviz():
    posterior, _ = tossed(coin_prior(2), [0.3, 0.6], 50, np.random.default_rng(0))
    found = po.infer(posterior, DISCOUNTED, policy=[0, 0], draws=100)
    exported = found.to_arviz().posterior
    assert dict(exported["q"].sizes) == {"chain": 1, "draw": 100, "state": 2, "action": 2}
    assert np.array_equal(exported["regret"][0], found.regret.draws)
    assert np.array_equal(exported["theta[1]"][0], found.parameters["theta[1]"].draws)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": None}, "no objective"),
        ({"draws": 0}, "draws must be"),
        ({"draws": 10**9}, "over the limit"),
        ({"policy": [0, 1]}, "policy has shape"),
        ({"candidates": []}, "candidates must be"),
        ({"start": 7}, "Unknown state"),
    ],
)
def test_bad_requests_are_refused(posterior, options, message):
    with pytest.raises(po.InputError, match=message):
        po.infer(posterior, **{"objective": DISCOUNTED} | options)


def test_arviz_keeps_a_parameter_that_has_the_name_of_one_of_its_axes():
    prior = po.Parametric(lambda draw: coins(np.array([draw])), {"draw": stats.beta(2, 6)})
    found = po.infer(po.Posterior(2, 1, prior=prior), po.Horizon(2), draws=500)
    assert float(found.to_arviz().posterior["parameter draw"].mean()) == pytest.approx(
        0.25, abs=0.03
    )
