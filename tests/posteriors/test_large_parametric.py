"""Large parametric models, against a conjugate posterior and against solving each draw alone."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats

import posterity as po

STATES, ACTIONS, BELIEF = 400, 2, stats.beta(2, 3)
OBJECTIVE = po.Discounted(0.9)
REWARDS = np.sin(np.arange(STATES) / 3)[:, None] - [0, 0.1]


def ring(up):
    """Action a moves a + 1 places up a ring with the chance `up`, and otherwise one place down."""
    state, action = np.divmod(pairs := np.arange(STATES * ACTIONS), ACTIONS)
    columns = np.append(state + action + 1, state - 1) % STATES
    entries = np.repeat([up, 1 - up], len(pairs)), (np.tile(pairs, 2), columns)
    return sparse.coo_array(entries, (len(pairs), STATES)), REWARDS


def chance(state, action, after, up):
    return up * (after == (state + action + 1) % STATES) + (1 - up) * (
        after == (state - 1) % STATES
    )


FORMS = {
    "function": {},
    "likelihood": {"likelihood": chance},
    "vectorised": {"likelihood": chance, "vectorised": True},
}
each_form = pytest.mark.parametrize("form", FORMS)


def ring_prior(form="function", function=ring):
    return po.Parametric(function, {"up": BELIEF}, **FORMS[form])


def counted(calls):
    def function(up):
        calls.append(up)
        return ring(up)

    return function


def after(prior, ups, downs, **options):
    """The posterior, and the exact one."""
    posterior, count = po.Posterior(STATES, ACTIONS, prior=prior, **options), ups + downs
    states, moves = np.arange(count) % 7, np.where(np.arange(count) < ups, 1, -1)
    posterior.update(states, [0] * count, np.zeros(count), (states + moves) % STATES)
    return posterior, stats.beta(2 + ups, 3 + downs)


def errors(running, exact):
    """Of the mean and the standard deviation, in standard deviations."""
    weights, ups = running.weights, running.parameters[:, 0]
    mean = weights @ ups
    found = np.array([mean, np.sqrt(weights @ (ups - mean) ** 2)])
    return np.abs(found - [exact.mean(), exact.std()]) / exact.std()


def new_agent(prior, name="tsde", objective=OBJECTIVE, **options):
    task = {"states": STATES, "actions": ACTIONS, "objective": objective}
    return po.agent(name, prior=prior, rng=0, **task, **options)


def walk(agent, ups, state=0, stride=1):
    actions = []
    for up in ups:
        actions.append(agent.act(state))
        then = (state + stride * actions[-1] + 1 if up else state - 1) % STATES
        agent.observe(state, actions[-1], REWARDS[state, actions[-1]], then)
        state = then
    return actions, state


@each_form
@pytest.mark.parametrize(("ups", "downs"), [(0, 0), (7, 1), (0, 300), (70_000, 30_000)])
def test_matches_the_conjugate_posterior(form, ups, downs):
    posterior, exact = after(ring_prior(form), ups, downs)
    running = posterior.running(0.0)
    assert errors(running, exact).max() < 0.002
    order = running.parameters[:, 0].argsort()
    middles = running.weights[order].cumsum() - running.weights[order] / 2
    assert np.abs(middles - exact.cdf(running.parameters[order, 0])).max() < 0.005


@each_form
def test_an_agent_stays_accurate_at_every_step_and_seldom_calls_the_function(form):
    calls, ups = [], np.random.default_rng(1).random(600) < 0.7
    agent, state = new_agent(ring_prior(form, counted(calls))), 0
    for step in range(1, len(ups) + 1):
        _, state = walk(agent, ups[step - 1 : step], state)
        if step < 30 or step % 10 == 0:
            exact = stats.beta(2 + ups[:step].sum(), 3 + step - ups[:step].sum())
            assert errors(agent.learner.posterior, exact).max() < 0.02
    assert len(calls) == len(set(calls)) < 100


def test_with_a_likelihood_the_function_is_called_only_for_draws():
    calls = []
    posterior, _ = after(ring_prior("vectorised", counted(calls)), 700, 300)
    drawn = po.infer(posterior, OBJECTIVE, draws=12).parameters["up"].draws
    assert set(calls) == {BELIEF.median(), *drawn}


def test_both_modes_are_kept():
    prior = po.Parametric(lambda root: ring(root**2), stats.uniform(-0.8, 1.8))
    running = after(prior, 2500, 7500)[0].running(0.0)
    assert running.weights @ (running.parameters[:, 0] > 0) == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("objective", [OBJECTIVE, po.Horizon(6), po.AverageReward()])
def test_each_draw_has_the_values_of_its_own_parameters(objective):
    prior, policy = ring_prior(), np.zeros(STATES, int)
    posterior, _ = after(prior, 7, 3)
    found, again = (
        po.infer(posterior, objective, policy=policy, draws=40, jobs=jobs) for jobs in (1, 3)
    )
    np.testing.assert_array_equal(found.q.draws, again.q.draws)
    assert found.best_action.sum(axis=1) == pytest.approx(1)
    models = [prior.at(up) for up in found.parameters["up"].draws[:8]]
    best = [po.solve(model, objective).value for model in models]
    own = [po.evaluate(model, policy, objective).value for model in models]
    assert found.optimal_value.draws[:8] == pytest.approx(best, abs=1e-8)
    assert found.value.draws[:8] == pytest.approx(own, abs=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("objective", [OBJECTIVE, po.AverageReward()])
def test_models_of_thousands_of_states(objective):
    def scattered(up):
        pairs, rng = np.arange(3000), np.random.default_rng(0)
        columns = np.append(rng.integers(1500, size=3000), (pairs // 2 + 1) % 1500)
        entries = np.repeat([up, 1 - up], 3000), (np.tile(pairs, 2), columns)
        return sparse.csr_array(entries, (3000, 1500)), rng.random((1500, 2))

    prior, policy = po.Parametric(scattered, BELIEF), np.ones(1500, int)
    agent = po.agent("epsilon-ts", prior=prior, states=1500, actions=2, objective=objective, rng=0)
    assert {agent.act(state) for state in range(40)} == {0, 1}
    found = po.infer(agent.posterior, policy=policy, draws=5)
    models = [prior.at(up) for up in found.parameters["theta"].draws]
    best = [po.solve(model, objective).value for model in models]
    own = [po.evaluate(model, policy, objective).value for model in models]
    assert found.optimal_value.draws == pytest.approx(best, abs=1e-8)
    assert found.value.draws == pytest.approx(own, abs=1e-8)


def test_an_agent_plays_the_optimal_policy_of_an_atom():
    prior = ring_prior()
    agent = new_agent(prior)
    walk(agent, np.arange(60) % 3 > 0)
    solved = agent.learner.rule.solved
    assert len(solved) > 2
    for theta, planner in solved.items():
        model = prior.at(np.frombuffer(theta))
        own = po.evaluate(model, planner.policy[0, :STATES], OBJECTIVE).values
        assert own == pytest.approx(po.solve(model, OBJECTIVE).values, abs=1e-9)


def tied(up):
    """The actions move alike. The second pays more if `up` is under a half, and else they tie."""
    matrix = ring(up)[0].tocsr()[np.arange(STATES).repeat(ACTIONS) * ACTIONS]
    return matrix, REWARDS[:, :1] + [0, max(0.5 - up, 0)]


@pytest.mark.parametrize(("form", "function"), [("vectorised", ring), ("function", tied)])
def test_a_saved_agent_resumes_exactly(form, function, tmp_path):
    def prior():
        return po.Parametric(function, {"up": BELIEF}, "ignore", **FORMS[form])

    agent, ups = new_agent(prior(), "epsilon-ts"), np.random.default_rng(2).random(200) < 0.5
    stride = int(function is ring)
    _, state = walk(agent, ups[:20], 0, stride)
    agent.save(tmp_path / "agent")
    resumed = po.load_agent(tmp_path / "agent", prior=prior())
    assert sum(resumed.probabilities(state, 50).values()) == pytest.approx(1)
    assert walk(resumed, ups[20:], state, stride) == walk(agent, ups[20:], state, stride)


def test_rewards_may_be_learned_beside_the_parameters():
    prior = ring_prior(function=lambda up: ring(up)[0])
    posterior, _ = after(prior, 7, 3, rewards=po.Beta(), reward_range=(0, 1))
    found = po.infer(posterior, po.Horizon(1), policy=[0] * STATES, draws=300)
    assert stats.kstest(found.value.draws, stats.beta(1, 3).cdf).pvalue > 0.01  # two rewards of 0
    assert len(walk(new_agent(prior, reward_range=(-2, 1)), [True] * 5)[0]) == 5


def test_rewards_inform_the_parameters_that_they_depend_on():
    def paying(mean):
        return ring(0.5)[0], np.full((STATES, ACTIONS), mean)

    with pytest.raises(po.InputError, match="reward_noise"):
        new_agent(po.Parametric(paying, stats.norm()))
    agent = new_agent(po.Parametric(paying, stats.norm(), reward_noise=2))
    for reward in (rewards := np.random.default_rng(0).normal(1, 2, 100)):
        agent.observe(0, 0, reward, 1)
    exact = stats.norm(rewards.sum() / 4 / 26, 26**-0.5)
    for running in (agent.learner.posterior, agent.posterior.running(0.0)):
        assert errors(running, exact).max() < 0.01


def test_the_mean_and_drawn_models():
    posterior, exact = after(ring_prior(), 7, 3)
    posterior = pickle.loads(pickle.dumps(posterior))
    assert posterior.mean().transitions[5, 1, 7] == pytest.approx(exact.mean(), abs=1e-4)
    drawn = posterior.sample(3, rng=0).transitions
    assert drawn[:, 5, 1, 7] + drawn[:, 9, 0, 8] == pytest.approx(1)


@pytest.mark.slow
def test_compare_does_not_depend_on_the_workers():
    prior = ring_prior()
    agents = {"learner": po.recipe("tsde", prior=prior)}
    one, two = (
        po.compare(prior.at(0.7), agents, OBJECTIVE, steps=200, runs=3, jobs=jobs).summary()
        for jobs in (1, 2)
    )
    assert one.equals(two)


@pytest.mark.slow
def test_fit_finds_the_parameter():
    rng = np.random.default_rng(0)
    actions, ups = rng.integers(2, size=(20, 20)), rng.random((20, 20)) < 0.7
    moves = np.where(ups, actions + 1, -1)
    afters = moves.cumsum(axis=1) % STATES
    states, (subjects, times) = (afters - moves) % STATES, np.indices(moves.shape)
    columns = {"subject": subjects, "time": times, "state": states, "action": actions}
    columns |= {"reward": REWARDS[states, actions], "next_state": afters}
    log = pd.DataFrame({name: column.ravel() for name, column in columns.items()})
    fit = po.fit(log, OBJECTIVE, prior=ring_prior(), states=range(STATES), actions=range(ACTIONS))
    exact, drawn = stats.beta(2 + ups.sum(), 3 + (~ups).sum()), fit.inference.parameters["up"].draws
    assert (drawn.mean(), drawn.std()) == pytest.approx((exact.mean(), exact.std()), abs=0.002)


def explored(up, size):
    """As a search from the start lists the states: in an order, and a number, that depend on θ."""
    size -= up < 0.2
    order = np.random.default_rng(int(up * 1e6)).permutation(size)
    places, matrix = order.argsort(), sparse.lil_array((size, size))
    for row, level in enumerate(order):
        matrix[row, places[min(level + 1, size - 1)]] += up
        matrix[row, places[max(level - 1, 0)]] += 1 - up
    labels = [("level", level) for level in order.tolist()]
    return po.MDP(matrix, order[:, None], ("level", 1), states=labels)


@pytest.mark.parametrize("size", [6, pytest.param(510, marks=pytest.mark.slow)])
def test_states_are_matched_by_label(size):
    prior = po.Parametric(lambda up: explored(up, size), BELIEF, reward_noise="ignore")
    posterior = po.Posterior([("level", level) for level in range(size)], 1, prior=prior)
    for then in [2, 2, 0]:
        posterior.update(("level", 1), 0, 0, ("level", then))
    assert errors(posterior.running(0.0), stats.beta(4, 4)).max() < 0.002
    found = po.infer(posterior, po.Horizon(2), draws=20)
    assert found.optimal_value.draws == pytest.approx(1 + 2 * found.parameters["theta"].draws)


def test_a_state_that_only_some_parameters_have_must_be_listed():
    prior = po.Parametric(lambda up: explored(1 - up, 6), stats.uniform(0.7, 0.3))
    with pytest.raises(po.InputError, match=r"state \('level', 5\) for some θ only"):
        po.Posterior(prior.at(0.85).states, 1, prior=prior)


def test_a_vectorised_likelihood_unpacks_tuples_and_vectors():
    def likelihood(state, action, after, theta):
        (_, level), (_, then) = state, after
        return theta[0] * (then == np.minimum(level + 1, 5)) + (1 - theta[0]) * (
            then == np.maximum(level - 1, 0)
        )

    beliefs = [stats.uniform(0.2, 0.8), stats.norm()]
    options = {"likelihood": likelihood, "vectorised": True}
    prior = po.Parametric(lambda theta: explored(theta[0], 6), beliefs, **options)
    posterior = po.Posterior(prior.at([0.5, 0]).states, 1, prior=prior)
    for then in [2] * 70 + [0] * 30:
        posterior.update(("level", 1), 0, 0, ("level", then))
    assert errors(posterior.running(0.0), stats.beta(71, 31)).max() < 0.01


@each_form
def test_an_impossible_transition_is_named_and_not_learned(form):
    agent = new_agent(ring_prior(form))
    with pytest.raises(po.InputError, match="state 3, action 0 to 9"):
        agent.observe(3, 0, 0.0, 9)
    assert agent.posterior.transitions == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"likelihood": lambda up: up}, "the likelihood takes state, action, next_state"),
        ({"likelihood": lambda s, a, t, up: chance(s, a, t, 1 - up)}, "the same model"),
        ({"likelihood": lambda s, a, t, up: np.log(chance(s, a, t, up))}, "not its logarithm"),
        ({"likelihood": lambda s, a, t, up: 1 / 0}, "raised ZeroDivisionError"),
        ({"likelihood": lambda s, a, t, up: 0.5, "vectorised": True}, "for each transition"),
        ({"likelihood": chance, "reward_noise": 1.0}, "from transitions alone"),
        ({"function": lambda up: ring(up + 0.2)}, "At up = 0.[89].* include a negative"),
        ({"function": lambda up: (ring(up)[0].tocsr()[:STATES], REWARDS)}, "shape"),
    ],
)
def test_bad_models_and_likelihoods_are_refused(options, message):
    with pytest.raises(po.InputError, match=message):
        new_agent(po.Parametric(**{"function": ring, "prior": {"up": BELIEF}} | options))


def test_too_many_models_are_refused_after_one_call():
    calls = []

    def everywhere(theta):
        calls.append(theta)
        return np.full((STATES, ACTIONS, STATES), 1 / STATES), REWARDS

    with pytest.raises(po.InputError, match=r"1,000 values of θ.*likelihood="):
        new_agent(po.Parametric(everywhere, [BELIEF] * 4))
    assert len(calls) == 1
