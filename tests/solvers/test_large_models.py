"""The solvers for large models, against brute force, direct linear algebra and closed forms."""

import _thread
import threading

import brute_force
import numpy as np
import planning_models as suite
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sample_models import as_sparse, random_arrays, repeatable, scattered_arrays, small_models
from scipy import sparse
from scipy.sparse.linalg import spsolve

import posterity as po
from posterity._core.work import Job
from posterity.solvers import exact
from posterity.solvers.large import discounted, linear, strategy, workers

OBJECTIVES = [po.Discounted(0.999), po.AverageReward()]


def assert_optimal(solution, discount=1.0, gain=0.0):
    mdp = solution.mdp
    later = (mdp.matrix @ solution.values).reshape(mdp.allowed.shape)
    q = (mdp.mean_rewards - gain + discount * later)[~mdp.terminal]
    chosen = q[np.arange(len(q)), solution.policy[~mdp.terminal]]
    tolerance = 1e-11 * max(1, np.abs(solution.values).max())
    assert_allclose(q.max(axis=1), solution.values[~mdp.terminal], rtol=0, atol=tolerance)
    assert_allclose(chosen, q.max(axis=1), rtol=0, atol=tolerance)


def as_mdp(model):
    return po.MDP(model.transitions, model.rewards, terminal=model.terminal)


def by_elimination(job, *arguments):
    """The answer of the solvers for small models."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(exact, "_LARGE", np.inf)
        return job(*arguments)


@pytest.fixture
def no_elimination(monkeypatch):
    monkeypatch.setattr(strategy, "_NARROW", -1)
    monkeypatch.setattr(strategy, "_envelope_fits", lambda _: False)


@pytest.fixture(params=["dense", "sparse", "periodic", "too large to eliminate"], scope="module")
def arrays(request):
    if request.param == "dense":
        return random_arrays(0, 300, 3)
    transitions, rewards = scattered_arrays(0, 20_000 if "large" in request.param else 600, 3, 5)
    if request.param == "periodic":
        transitions = sparse.block_array([[None, transitions], [transitions, None]])
        rewards = np.vstack([rewards, 3 * rewards])
    return transitions, rewards


@pytest.mark.parametrize("discount", [0.5, 0.99, 0.999999])
@pytest.mark.parametrize("terminal", [[], [5]])
def test_discounted(arrays, discount, terminal):
    assert_optimal(po.solve(po.MDP(*arrays, terminal=terminal), po.Discounted(discount)), discount)


def test_average_reward(arrays):
    solution = po.solve(po.MDP(*arrays), po.AverageReward())
    assert_optimal(solution, gain=solution.gain)
    assert_allclose(solution.gains, solution.gain)

    states = np.arange(len(solution.values))
    chain, shares = solution.mdp.matrix[3 * states + solution.policy], (states == 0) * 1.0
    for _ in range(400):
        shares = (shares + shares @ chain) / 2
    assert shares @ solution.values == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("every", [10, 290])
def test_until_terminal(arrays, every):
    transitions, rewards = arrays
    mdp = po.MDP(transitions, -np.abs(rewards), terminal=range(1, len(rewards), every))
    assert_optimal(po.solve(mdp, po.UntilTerminal()))


@pytest.mark.parametrize("size", [300, 3000])
def test_separate_classes_keep_their_own_gains(size):
    parts = [scattered_arrays(seed, size, 2, 6) for seed in (1, 2)]
    gains = [po.solve(po.MDP(*part), po.AverageReward()).gain for part in parts]
    transitions, rewards = zip(*parts, strict=True)
    whole = po.MDP(sparse.block_diag(transitions), np.vstack(rewards))
    assert_allclose(po.solve(whole, po.AverageReward()).gains, np.repeat(gains, size))


@pytest.mark.parametrize("discount", [0.99, 0.9999])
def test_a_long_river(discount):
    assert_optimal(po.solve(po.riverswim(2000), po.Discounted(discount)), discount)


@pytest.mark.usefixtures("no_elimination")
@pytest.mark.parametrize(
    ("model", "objective"),
    [
        (suite.grid(35), po.Discounted(0.999)),
        (suite.grid(35), po.UntilTerminal()),
        (suite.grid(35), po.AverageReward()),
        (suite.tandem(35), po.Discounted(1 - 1e-8)),
        (suite.tandem(35), po.AverageReward()),
        (suite.tandem(75), po.Horizon(40, discount=0.9)),
        (suite.routing(35), po.AverageReward()),
        (suite.mountain_car(35), po.UntilTerminal()),
        (suite.racetrack(12), po.UntilTerminal()),
        (suite.lost_sales(10), po.AverageReward()),
        (suite.machines(10), po.Discounted(0)),
        (suite.machines(10), po.AverageReward()),
    ],
    ids=lambda part: "" if isinstance(part, suite.Model) else str(part),
)
def test_any_order_of_states_gives_the_values_of_elimination(model, objective):
    expected = by_elimination(po.solve, as_mdp(model), objective)
    order = np.random.default_rng(0).permutation(len(model.rewards))
    found = po.solve(as_mdp(suite.renumbered(model, order)), objective)
    error = 1e-9 * np.abs(expected.values).max()
    assert_allclose(found.values, expected.values[order], rtol=0, atol=error)
    assert found.error_bound == 0
    if found.gains is not None:
        assert_allclose(found.gains, expected.gains[order], rtol=1e-11)


@pytest.mark.usefixtures("no_elimination")
@pytest.mark.parametrize("objective", [*OBJECTIVES, po.UntilTerminal()], ids=str)
def test_a_random_policy_has_the_values_of_elimination(objective):
    mdp = as_mdp(suite.grid(35))
    policy = np.random.default_rng(0).dirichlet(np.full(4, 5), len(mdp.states))
    expected = by_elimination(po.evaluate, mdp, policy, objective)
    assert_allclose(po.evaluate(mdp, policy, objective).values, expected.values, rtol=1e-9)


def as_large(job, mdp, *arguments):
    """The answer of the iterative solvers, however small the model."""
    options = {"terminal": mdp.terminal, "allowed": mdp.allowed, "start": mdp.start}
    matrix = mdp.matrix if mdp.is_sparse else as_sparse(mdp.transitions)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(exact, "_LARGE", 0)
        patch.setattr(strategy, "_NARROW", -1)
        return job(po.MDP(matrix, mdp.mean_rewards, **options), *arguments)


@repeatable
@given(small_models(), st.sampled_from([0, 0.9, 0.999999]))
def test_no_policy_has_a_higher_discounted_value(mdp, discount):
    solution = as_large(po.solve, mdp, po.Discounted(discount))
    best = brute_force.of_every_policy(brute_force.discounted, mdp, discount).max(axis=0)
    assert_allclose(solution.values, best, rtol=1e-9, atol=1e-8)


@repeatable
@given(small_models())
def test_no_policy_has_a_higher_gain(mdp):
    solution = as_large(po.solve, mdp, po.AverageReward())
    best = brute_force.of_every_policy(brute_force.gains, mdp).max(axis=0)
    assert_allclose(solution.gains, best, atol=1e-10)
    assert_allclose(brute_force.gains(mdp, solution.policy), best, atol=1e-10)
    assert_allclose(solution.values, brute_force.bias(mdp, solution.policy), atol=1e-8)


@repeatable
@given(small_models(ends=True))
def test_traps_and_loops_are_treated_as_in_a_small_model(mdp):
    def outcome(job):
        try:
            return job(po.solve, mdp, po.UntilTerminal()).values.round(8).tolist()
        except po.InputError as error:
            return str(error).partition(", ")[2]

    assert outcome(as_large) == outcome(by_elimination)


@pytest.mark.usefixtures("no_elimination")
def test_the_least_risk_of_a_costly_trap_is_avoided():
    model, states = suite.grid(35), 35 * 35
    transitions = sparse.block_diag([model.transitions, np.ones((4, 1))], "lil")
    risky = 4 * np.arange(0, states - 1, 3) + 1  # going right, from every third state
    transitions[risky, states] = 1e-40
    transitions[4 * 34 : 4 * 35, states] = 1e-40  # and all ways out of the top right corner
    rewards = np.vstack([model.rewards, -np.ones(4)])
    mdp = po.MDP(transitions, rewards, start=states - 1, terminal=model.terminal)
    expected = by_elimination(po.solve, mdp, po.UntilTerminal()).values
    assert 1 < np.isinf(expected).sum() < states / 2
    assert_allclose(po.solve(mdp, po.UntilTerminal()).values, expected, rtol=1e-9)


def clusters(size, coupling):
    """Two sets of states that mix fast. The second pays 1, and is left three times as often."""
    inside = sparse.block_diag([scattered_arrays(seed, size, 1, 5)[0] for seed in (0, 1)])
    leaving = coupling * np.repeat([1, 3], size)
    across = sparse.eye_array(2 * size).tocsr()[np.roll(np.arange(2 * size), size)]
    transitions = sparse.diags_array(1 - leaving) @ inside + sparse.diags_array(leaving) @ across
    return po.MDP(transitions, np.repeat([[0.0], [1.0]], size, axis=0))


@pytest.mark.parametrize("coupling", [1e-4, 1e-9])
def test_sets_of_states_that_seldom_meet(coupling):
    solution = po.solve(clusters(10_000, coupling), po.AverageReward())
    assert_allclose(solution.gains, 0.25, rtol=1e-10)
    assert_allclose(solution.values * 16 * coupling, np.repeat([-1, 3], 10_000), rtol=1e-6)


@pytest.mark.slow
def test_where_rounding_defeats_iteration_it_eliminates_or_raises():
    assert po.solve(clusters(600, 1e-30), po.AverageReward()).gain == pytest.approx(0.25)
    with pytest.raises(po.ConvergenceError, match="rounding"):
        po.solve(clusters(20_000, 1e-30), po.AverageReward())


def test_a_random_walk_takes_as_long_to_end_as_theory_says():
    states, order = np.arange(20_001), np.random.default_rng(0).permutation(20_001)
    following = np.clip(states[:, None, None] + [-1, 1], 0, 20_000)
    walk = suite.Model(suite.assemble(following, np.array(0.5)), -np.ones((20_001, 1)), (0, 20_000))
    values = po.solve(as_mdp(suite.renumbered(walk, order)), po.UntilTerminal()).values
    assert_allclose(values, -(states * (20_000 - states))[order], rtol=1e-9)


@pytest.mark.parametrize("method", list(linear.Method)[2:], ids=lambda method: method.name)
def test_each_method_for_slow_chains_solves_one_alone(method):
    mdp, states = as_mdp(suite.tandem(100)), np.arange(101**2)
    methods = linear.Methods(workers.Workers(Job(), 1), method, method)
    equations = linear.Equations(mdp.tabular(), methods)
    equations.follow(np.full(len(states), 3, np.int32), states, 0.9999)
    values, rewards = np.zeros(len(states)), mdp.mean_rewards[:, 3]
    equations.refine(values, rewards.copy(), 1e-9)
    matrix = sparse.eye_array(len(states)) - 0.9999 * mdp.matrix[4 * states + 3]
    assert_allclose(values, spsolve(matrix.tocsc(), rewards), rtol=1e-9)


def test_a_dense_array_of_a_sparse_model_is_solved_alike():
    model = suite.tandem(32)
    dense = po.MDP(model.transitions.toarray().reshape(33**2, 4, -1), model.rewards)
    expected = po.solve(as_mdp(model), OBJECTIVES[0]).values
    assert_allclose(po.solve(dense, OBJECTIVES[0]).values, expected, rtol=1e-10)


@pytest.mark.parametrize("tolerance", [1, 1e-3])
@pytest.mark.parametrize("objective", [*OBJECTIVES, po.UntilTerminal()], ids=str)
def test_a_tolerance_bounds_the_error_of_the_values_and_the_loss_of_the_policy(
    objective, tolerance
):
    ends = isinstance(objective, po.UntilTerminal)
    mdp = as_mdp(suite.tandem(40)._replace(terminal=(0,) * ends))
    best, near = po.solve(mdp, objective), po.solve(mdp, objective, tolerance=tolerance)
    assert near.error_bound <= tolerance
    assert near.error_bound > 0 or tolerance < 1  # a fine one may lead to the exact answer
    part = "gains" if isinstance(objective, po.AverageReward) else "values"
    for found in (near, po.evaluate(mdp, near.policy, objective)):
        assert_allclose(
            getattr(found, part), getattr(best, part), rtol=1e-10, atol=near.error_bound
        )


@pytest.mark.parametrize("tolerance", [0, -1, np.nan, "small"])
def test_a_tolerance_is_a_positive_number(tolerance):
    with pytest.raises(po.InputError, match="tolerance"):
        po.solve(po.riverswim(), tolerance=tolerance)


@pytest.mark.slow
def test_threads_change_no_result(monkeypatch):
    monkeypatch.setattr(workers, "_SERIAL_SECONDS", 0)
    large = as_mdp(suite.tandem(520))  # over one block of a sweep
    batch = po.MDP(*random_arrays(0, 10, 5, batch=(5000,)))
    for mdp in (large, batch):
        one, three = (po.solve(mdp, po.Discounted(0.9), jobs=jobs) for jobs in (1, 3))
        assert_array_equal(one.values, three.values)
        assert_array_equal(one.policy, three.policy)
    assert_optimal(po.solve(large, po.Discounted(0.9)), 0.9)


@pytest.mark.parametrize("objective", [*OBJECTIVES, po.Horizon(10)], ids=str)
def test_the_bar_moves_on_to_the_end(monkeypatch, objective):
    steps = []
    monkeypatch.setattr("rich.progress.Progress.advance", lambda _, task, step: steps.append(step))
    po.solve(as_mdp(suite.tandem(75)), objective, progress=True)
    assert sum(steps) == pytest.approx(1)
    assert len(steps) > 3
    assert min(steps) > 0


def test_ctrl_c_ends_the_work_too(monkeypatch):
    improve, threads, heard = discounted.Greedy.improve, [], threading.Event()

    def interrupt(greedy, values):
        threads.append(threading.current_thread())
        if len(threads) == 1:
            _thread.interrupt_main()
            heard.wait(30)
        return improve(greedy, values)

    monkeypatch.setattr(discounted.Greedy, "improve", interrupt)
    with pytest.raises(KeyboardInterrupt):
        po.solve(as_mdp(suite.tandem(75)), po.Horizon(1000))
    heard.set()
    threads[0].join(30)
    assert len(threads) == 1


def test_values_are_exact_though_rough_sweeps_leave_them_far_too_large():
    for seed in range(60):
        rng = np.random.default_rng(seed)
        following = (
            np.arange(400)[:, None, None] + rng.choice([-20, -1, 0, 1, 20], (400, 2, 1))
        ) % 400
        mdp = po.MDP(suite.assemble(following, np.ones(1)), -(10 ** rng.uniform(-6, 6, (400, 2))))
        solution = po.solve(mdp, po.Discounted(1 - 1e-7))
        residuals = solution.q[np.arange(400), solution.policy] - solution.values
        assert np.abs(residuals).max() <= 5e-13 * np.abs(solution.values).max(), seed
