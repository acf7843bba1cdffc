import brute_force
import numpy as np
import pytest
from hypothesis import given
from numpy.testing import assert_allclose
from sample_models import random_arrays, repeatable, small_models

import posterity as po

TOTAL = po.UntilTerminal()


def certain(successors, rewards, **options):
    """Sure moves, among states of which the last is terminal."""
    size = len(successors) + 1
    transitions = np.eye(size)[[*successors, successors[0]]]
    return po.MDP(transitions, [*rewards, rewards[0]], terminal=[size - 1], **options)


def test_the_terminal_state_is_left_out_of_the_linear_system():
    mdp = po.MDP([[[0.5, 0.5]], [[0, 1]]], [[1], [0]], terminal=[1])
    assert_allclose(po.solve(mdp, TOTAL).values, [2, 0])


@pytest.mark.parametrize(
    ("loop", "leave", "value", "action"), [(0, 1, 1, 1), (0, -1, 0, 0), (-1e-9, -50, -50, 1)]
)
def test_a_loop_is_kept_only_if_it_is_free_and_leaving_costs(loop, leave, value, action):
    solution = po.solve(certain([[0, 1]], [[loop, leave]]), TOTAL)
    assert (solution.value, solution.policy[0]) == (value, action)


def test_a_trap_is_avoided_and_is_an_error_only_at_the_start():
    model = [[1, 2], [1, 1]], [[100, -3], [-1, -1]]
    solution = po.solve(certain(*model), TOTAL)
    assert_allclose(solution.values, [-3, -np.inf, 0])
    assert_allclose(solution.q[0], [-np.inf, -3])
    with pytest.raises(po.InputError, match="state 1, every policy may lose"):
        po.solve(certain(*model, start=1), TOTAL)


def test_endless_gains_are_refused():
    with pytest.raises(po.InputError, match="state 0, a policy can earn reward for ever"):
        po.solve(certain([[0, 1]], [[1e-9, 5]]), TOTAL)


def test_rewards_that_cancel_for_ever_have_no_total():
    with pytest.raises(po.InputError, match="never settles"):
        po.solve(certain([[1], [0]], [[1], [-1]]), TOTAL)


@pytest.mark.parametrize("seed", range(20))
def test_shaping_shifts_the_totals_by_the_potential(seed):
    transitions, _ = random_arrays(seed, 7, 3, 0.3)
    rng = np.random.default_rng(seed)
    transitions[:, 0] = np.eye(7)[rng.integers(6, size=7)]  # loops whose shaped rewards cancel
    potential = np.append(rng.normal(size=6), 0)
    rewards = np.zeros((7, 3, 7))
    rewards[..., -1] = 10
    shaped = rewards + potential - potential[:, None, None]
    solution = po.solve(po.MDP(transitions, shaped, terminal=[6]), TOTAL)
    assert_allclose(solution.values[:-1], 10 - potential[:-1])


def check_against_every_policy(mdp):
    totals = brute_force.of_every_policy(brute_force.totals, mdp)
    best = np.where(np.isnan(totals), -np.inf, totals).max(axis=0)
    try:
        solution = po.solve(mdp, TOTAL)
    except po.InputError:
        assert (best == np.inf).any() or best[0] == -np.inf or np.isnan(totals).any()
    else:
        assert np.isfinite(best[0])
        assert_allclose(solution.values, best, atol=1e-10)
        assert_allclose(brute_force.totals(mdp, solution.policy), best, atol=1e-10)


@repeatable
@given(small_models(rewards=(0, -1, -2), ends=True))
def test_no_policy_costs_less(mdp):
    check_against_every_policy(mdp)


@repeatable
@given(small_models(rewards=(0, -1, -3, 1, 2), ends=True))
def test_no_policy_totals_more(mdp):
    check_against_every_policy(mdp)
