"""Models that are evaluated by sweeps, against linear algebra and the optimality equations."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sample_models import random_arrays, scattered_arrays
from scipy import sparse

import posterity as po


def assert_optimal(solution, discount=1.0, gain=0.0):
    mdp = solution.mdp
    later = (mdp.matrix @ solution.values).reshape(mdp.allowed.shape)
    q = (mdp.mean_rewards - gain + discount * later)[~mdp.terminal]
    chosen = q[np.arange(len(q)), solution.policy[~mdp.terminal]]
    tolerance = 1e-11 * max(1, np.abs(solution.values).max())
    assert_allclose(q.max(axis=1), solution.values[~mdp.terminal], rtol=0, atol=tolerance)
    assert_allclose(chosen, q.max(axis=1), rtol=0, atol=tolerance)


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


def test_separate_classes_keep_their_own_gains():
    parts = [scattered_arrays(seed, 300, 2, 6) for seed in (1, 2)]
    gains = [po.solve(po.MDP(*part), po.AverageReward()).gain for part in parts]
    transitions, rewards = zip(*parts, strict=True)
    whole = po.MDP(sparse.block_diag(transitions), np.vstack(rewards))
    assert_allclose(po.solve(whole, po.AverageReward()).gains, np.repeat(gains, 300))


@pytest.mark.parametrize("discount", [0.99, 0.9999])
def test_a_long_river(discount):
    assert_optimal(po.solve(po.riverswim(2000), po.Discounted(discount)), discount)
