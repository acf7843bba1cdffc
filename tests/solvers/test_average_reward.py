import brute_force
import numpy as np
import pytest
from hypothesis import given
from numpy.testing import assert_allclose
from sample_models import random_arrays, repeatable, small_models

import posterity as po

AVERAGE = po.AverageReward()


def test_a_periodic_chain():
    solution = po.solve(po.MDP([[[0, 1]], [[1, 0]]], [[1], [0]]), AVERAGE)
    assert solution.gain == pytest.approx(0.5)
    assert_allclose(solution.values, [0.25, -0.25])


def test_each_class_has_its_own_gain_and_a_bribe_does_not_tempt():
    transitions = np.eye(3)[[[1, 2], [1, 1], [2, 2]]]
    solution = po.solve(po.MDP(transitions, [[1e9, 0], [1, 1], [2, 2]]), AVERAGE)
    assert_allclose(solution.gains, [2, 1, 2])
    assert solution.policy[0] == 1


@repeatable
@given(small_models())
def test_no_policy_has_a_higher_gain(mdp):
    solution = po.solve(mdp, AVERAGE)
    best = brute_force.of_every_policy(brute_force.gains, mdp).max(axis=0)
    assert_allclose(solution.gains, best, atol=1e-12)
    assert_allclose(brute_force.gains(mdp, solution.policy), best, atol=1e-12)
    assert_allclose(solution.values, brute_force.bias(mdp, solution.policy), atol=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("concentration", [0.001, 0.01, 0.1])
def test_nearly_separate_classes_get_the_right_gain_or_rarely_an_error(concentration):
    refused = 0
    for seed in range(60):
        mdp = po.MDP(*random_arrays(seed, 4, 2, concentration))
        try:
            solution = po.solve(mdp, AVERAGE)
        except po.ConvergenceError:
            refused += 1
            continue
        best = brute_force.of_every_policy(brute_force.gains, mdp).max(axis=0)
        assert_allclose(solution.gains, best, atol=1e-6)
        assert_allclose(brute_force.gains(mdp, solution.policy), best, atol=1e-6)
    assert refused <= 2


def test_the_better_action_is_seen_among_states_that_share_a_huge_bias():
    """Two states leak to a poor trap either way, unless the first closes their loop."""
    transitions = np.eye(3)[[[1, 1], [0, 0], [2, 2]]]
    transitions[0, 0, 2] = 1e-40
    solution = po.solve(po.MDP(transitions, [[5, 4], [1, 1], [0, 0]]), AVERAGE)
    assert_allclose(solution.gains, [2.5, 2.5, 0])


def test_a_way_out_that_underflows_is_not_taken_for_none():
    mdp = po.MDP([[[1, 1e-200, 0]], [[1, 0, 1e-200]], [[0, 0, 1]]], [[1], [1], [0]])
    with pytest.raises(po.ConvergenceError, match="Use a horizon"):
        po.solve(mdp, AVERAGE)
