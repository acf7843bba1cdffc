"""The command solves a tiny model without compiling, and must give the same answer."""

import numpy as np
import pytest
from hypothesis import given, settings
from sample_models import small_models

import posterity as po
from posterity._core.jit import interpreted

OBJECTIVES = [po.Horizon(3), po.Discounted(0.99), po.AverageReward(), po.UntilTerminal()]


def answer(mdp, objective):
    try:
        solution = po.solve(mdp, objective)
    except po.PosterityError as error:
        return str(error), np.zeros(0)
    return solution.policy.tolist(), solution.values


def assert_alike(mdp, objective):
    policy, values = answer(mdp, objective)
    with interpreted():
        same, near = answer(mdp, objective)
    assert same == policy
    np.testing.assert_allclose(near, values, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("objective", OBJECTIVES, ids=str)
@settings(max_examples=60, deadline=None, derandomize=True)
@given(mdp=small_models())
def test_models_with_ties_traps_and_cycles(mdp, objective):
    assert_alike(mdp, objective)


@pytest.mark.parametrize("objective", OBJECTIVES, ids=str)
@pytest.mark.parametrize("name", ["riverswim:states=64", "garnet:states=60", "marsh"])
def test_the_largest_such_models(name, objective):
    assert_alike(po.environment(name), objective)
