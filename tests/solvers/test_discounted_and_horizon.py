import brute_force
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from quantecon.markov import DiscreteDP, backward_induction
from sample_models import as_sparse, random_arrays, repeatable, small_models

import posterity as po


def test_values_are_converged_though_the_policy_settles_at_once():
    mdp = po.MDP([[[0.9, 0.1]], [[0.1, 0.9]]], [[1], [2]])
    assert_allclose(po.solve(mdp, po.Discounted(0.99)).values, [147.596, 152.404], atol=5e-4)


@pytest.mark.parametrize("stored", [np.asarray, as_sparse])
@pytest.mark.parametrize(("states", "actions"), [(1, 3), (7, 1), (12, 4), (150, 3)])
@pytest.mark.parametrize("concentration", [0.01, 1])
def test_agrees_with_quantecon(stored, states, actions, concentration):
    transitions, rewards = random_arrays(states, states, actions, concentration)
    allowed = np.random.default_rng(1).random(rewards.shape) < 0.7
    allowed[~allowed.any(axis=1)] = True
    mdp = po.MDP(stored(transitions), rewards, allowed=allowed)
    rewards = np.where(allowed, rewards, -np.inf)

    for discount in (0, 0.5, 0.99, 0.9999):
        ours = po.solve(mdp, po.Discounted(discount))
        theirs = DiscreteDP(rewards, transitions, discount).solve("policy_iteration")
        assert_allclose(ours.values, theirs.v, rtol=1e-9)
        assert_array_equal(ours.policy, theirs.sigma)
        assert_allclose(ours.q, rewards + discount * transitions @ theirs.v, rtol=1e-8)

    ours = po.solve(mdp, po.Horizon(15))
    with pytest.warns(UserWarning, match="beta=1"):
        values, policies = backward_induction(DiscreteDP(rewards, transitions, 1), 15)
    assert_allclose(ours.values, values[0])
    assert_array_equal(ours.policy, policies)
    assert_allclose(ours.q.max(axis=2), values[:-1])


def test_a_batch_agrees_with_quantecon():
    transitions, rewards = random_arrays(0, 10, 5, 0.1, batch=(250,))
    ours = po.solve(po.MDP(transitions, rewards), po.Discounted(0.99))
    theirs = [DiscreteDP(*model, 0.99).solve() for model in zip(rewards, transitions, strict=True)]
    assert_allclose(ours.values, [each.v for each in theirs], rtol=1e-10)
    assert_array_equal(ours.policy, [each.sigma for each in theirs])


@repeatable
@given(small_models(), st.sampled_from([0, 0.9, 0.999999]))
def test_no_policy_is_worth_more(mdp, discount):
    solution = po.solve(mdp, po.Discounted(discount))
    best = brute_force.of_every_policy(brute_force.discounted, mdp, discount).max(axis=0)
    assert_allclose(solution.values, best, rtol=1e-9, atol=1e-8)
    assert_allclose(brute_force.discounted(mdp, solution.policy, discount), best, atol=1e-8)


@repeatable
@given(small_models(), st.integers(1, 9))
def test_skipping_actions_does_not_change_backward_induction(mdp, steps):
    values = np.zeros(len(mdp.states))
    for _ in range(steps):
        q = mdp.mean_rewards + (mdp.matrix @ values).reshape(mdp.allowed.shape)
        values = np.where(mdp.terminal, 0, q.max(axis=1, where=mdp.allowed, initial=-np.inf))
    assert_allclose(po.solve(mdp, po.Horizon(steps)).values, values, atol=1e-12)
