import json

import brute_force
import numpy as np
import pytest
from hypothesis import given
from numpy.testing import assert_allclose, assert_array_equal
from sample_models import as_sparse, random_arrays, repeatable, small_models

import posterity as po

OBJECTIVES = [po.Horizon(6), po.Discounted(0.9), po.AverageReward(), po.UntilTerminal()]
every_objective = pytest.mark.parametrize("objective", OBJECTIVES, ids=str)


def ending(objective):
    return [2] if objective == po.UntilTerminal() else []


@every_objective
@pytest.mark.parametrize("states", [8, 200])
def test_stops_when_all_actions_tie(objective, states):
    transitions, _ = random_arrays(0, states, 4)
    transitions[..., 2] = 0
    transitions *= 0.75 / transitions.sum(axis=2, keepdims=True)
    transitions[..., 2] = 0.25
    mdp = po.MDP(transitions, np.full((states, 4), 0.1), terminal=ending(objective))
    solution = po.solve(mdp, objective)
    assert solution.value == pytest.approx([0.6, 1, 0.1, 0.4][OBJECTIVES.index(objective)])


@every_objective
def test_a_batch_equals_its_models_one_by_one(objective):
    batch = po.MDP(*random_arrays(0, 5, 3, batch=(4,)), terminal=ending(objective))
    together, followed = po.solve(batch, objective), po.evaluate(batch, [1] * 5, objective)
    for index in range(4):
        alone = po.solve(batch[index], objective)
        assert_array_equal(together.policy[index], alone.policy)
        assert_allclose(together.q[index], alone.q)
        assert together.value[index] == pytest.approx(alone.value)
        assert_allclose(followed.q[index], po.evaluate(batch[index], [1] * 5, objective).q)


@every_objective
@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_the_unit_of_reward_changes_no_decision(objective, scale):
    transitions, rewards = random_arrays(3, 9, 3, 0.5)
    plain, scaled = (
        po.solve(po.MDP(transitions, unit * rewards, terminal=ending(objective)), objective)
        for unit in (1, scale)
    )
    assert_array_equal(scaled.policy, plain.policy)
    assert_allclose(scaled.values / scale, plain.values)


@every_objective
def test_every_form_of_the_optimal_policy_has_the_optimal_values(objective):
    labels = {"states": list("wxyz"), "actions": ["a", "b", "c"]}
    mdp = po.MDP(*random_arrays(1, 4, 3), terminal=ending(objective), **labels)
    solution = po.solve(mdp, objective)
    forms = [solution.policy, solution.policy.tolist(), np.eye(3)[solution.policy]]
    if not isinstance(objective, po.Horizon):
        named = json.loads(json.dumps(solution.to_dict()))["policy"]
        forms += [named, {state: {action: 1} for state, action in named.items()}]
    for policy in forms:
        assert_allclose(po.evaluate(mdp, policy, objective).values, solution.values)


@pytest.mark.parametrize("stored", [np.asarray, as_sparse])
def test_a_random_policy_matches_linear_algebra(stored):
    transitions, rewards = random_arrays(2, 5, 3)
    policy = np.random.default_rng(0).dirichlet(np.ones(3), 5)
    chain, paid = np.einsum("sa,sat->st", policy, transitions), (policy * rewards).sum(axis=1)
    powers = [np.linalg.matrix_power(chain, step) @ paid for step in range(100)]
    mdp = po.MDP(stored(transitions), rewards)

    assert_allclose(po.evaluate(mdp, policy, po.Horizon(6)).values, sum(powers[:6]))
    discounted = np.linalg.solve(np.eye(5) - 0.9 * chain, paid)
    assert_allclose(po.evaluate(mdp, policy, po.Discounted(0.9)).values, discounted)
    average = po.evaluate(mdp, policy, po.AverageReward())
    assert_allclose(average.gains, powers[-1])
    assert_allclose(average.values, sum(powers) - 100 * powers[-1])
    mdp = po.MDP(stored(transitions), rewards, terminal=[4])
    totals = np.linalg.solve(np.eye(4) - chain[:4, :4], paid[:4])
    assert_allclose(po.evaluate(mdp, policy, po.UntilTerminal()).values, [*totals, 0])


@repeatable
@given(small_models())
def test_any_policy_has_its_exact_gain_bias_and_total(mdp):
    policy = mdp.allowed.argmax(axis=1)
    average = po.evaluate(mdp, policy, po.AverageReward())
    assert_allclose(average.gains, brute_force.gains(mdp, policy), atol=1e-12)
    assert_allclose(average.values, brute_force.bias(mdp, policy), atol=1e-10)
    totals = brute_force.totals(mdp, policy)
    if np.isnan(totals).any():
        with pytest.raises(po.InputError, match="never settles"):
            po.evaluate(mdp, policy, po.UntilTerminal())
    else:
        assert_allclose(po.evaluate(mdp, policy, po.UntilTerminal()).values, totals, atol=1e-10)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ([0, 2], "state 'ill' an action"),
        ([0, 0.5], "state 'ill' an action"),
        ([[0.5, 0.4], [1, 0]], "state 'well' an action, or probabilities that sum to 1"),
        ({"well": "wait"}, "state 'ill' an action"),
        ({"well": "wait", "ill": "pray"}, "Unknown action 'pray'"),
        ([1, 1], "state 'well', action 'treat', which is not allowed"),
        ([0, 0, 0], r"shape \(3,\)"),
    ],
)
def test_a_faulty_policy_is_refused(policy, message):
    labels = {"states": ["well", "ill"], "actions": ["wait", "treat"]}
    mdp = po.MDP(*random_arrays(0, 2, 2), allowed=[[1, 0], [1, 1]], **labels)
    with pytest.raises(po.InputError, match=message):
        po.evaluate(mdp, policy, po.Discounted(0.9))


def test_a_model_and_an_objective_are_required():
    with pytest.raises(po.InputError, match="no objective"):
        po.solve(po.MDP(*random_arrays(0, 2, 2)))
    with pytest.raises(po.InputError, match="Expected an MDP"):
        po.solve(np.eye(2), po.Horizon(2))
