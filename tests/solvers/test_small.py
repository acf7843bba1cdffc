import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sample_models import random_arrays

import posterity as po
from posterity.solvers.small import small_horizon_planner


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(2, 20), st.integers(1, 4), st.integers(1, 9), st.sampled_from([1, 0.8]))
def test_backward_induction_agrees_with_numpy(states, actions, steps, discount):
    transitions, rewards = random_arrays(steps, states, actions)
    allowed = np.random.default_rng(states).random((states, actions)) < 0.7
    allowed[:, -1] |= ~allowed.any(axis=1)
    mdp = po.MDP(transitions, rewards - 1, allowed=allowed, terminal=[states - 1])
    planner = small_horizon_planner(po.Horizon(steps, discount), states, actions)
    planner.solve(mdp.tabular())
    values = np.zeros(states)
    for stage in reversed(range(steps)):
        q = np.where(allowed, rewards - 1 + discount * transitions @ values, -np.inf)[:-1]
        values = np.append(q.max(axis=1), 0)
        assert planner.policy[stage].tolist() == [*q.argmax(axis=1), -1]
        assert planner.values[stage, :states] == pytest.approx(values)
