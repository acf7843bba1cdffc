"""Models as MDPtoolbox and QuantEcon hold them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sample_models import as_sparse, random_arrays
from scipy import sparse

import posterity as po

FOREST = np.array([[[0.1, 0.9, 0], [0.1, 0, 0.9], [0.1, 0, 0.9]], [[1, 0, 0]] * 3])
FOREST_REWARDS = [[0, 0], [0, 1], [4, 2]]


def sparse_list(by_action):
    return [sparse.csr_matrix(matrix) for matrix in by_action]


def object_array(matrices):
    held = np.empty(len(matrices), object)
    for action, matrix in enumerate(matrices):
        held[action] = matrix
    return held


FORMS = {
    "sparse list": (sparse_list, None),
    "array of sparse": (lambda given: object_array(sparse_list(given)), None),
    "mixed tuple": (lambda given: (sparse.coo_array(given[0]), *given[1:]), None),
    "stacked": (lambda given: sparse.vstack(sparse_list(given)), "action-first"),
    "dense": (np.asarray, "action-first"),
    "array of dense": (object_array, "action-first"),
    "nested lists": (np.ndarray.tolist, "action-first"),
}
every_form = pytest.mark.parametrize(("held", "layout"), FORMS.values(), ids=FORMS)


@every_form
def test_the_forest(held, layout):
    mdp = po.MDP(held(FOREST), FOREST_REWARDS, layout=layout)
    assert_allclose(po.solve(mdp, po.Discounted(0.9)).values, [26.244, 29.484, 33.484])
    assert_allclose(po.solve(mdp, po.Horizon(3, discount=0.9)).values, [2.6973, 5.9373, 9.9373])


@every_form
@pytest.mark.parametrize(("states", "actions"), [(3, 3), (4, 2), (2, 5), (3, 1)])
def test_every_form_of_reward(held, layout, states, actions):
    transitions, by_pair = random_arrays(0, states, actions)
    by_outcome = np.random.default_rng(1).normal(size=transitions.shape)
    for rewards, means in [
        (by_pair, by_pair),
        (by_pair[:, 0], by_pair[:, [0] * actions]),
        (held(by_outcome.swapaxes(0, 1)), (transitions * by_outcome).sum(axis=2)),
        (by_outcome.swapaxes(0, 1), (transitions * by_outcome).sum(axis=2)),
    ]:
        mdp = po.MDP(held(transitions.swapaxes(0, 1)), rewards, layout=layout)
        assert_allclose(mdp.matrix @ np.eye(states), transitions.reshape(-1, states))
        assert_allclose(mdp.mean_rewards, means)


def test_a_batch_and_a_matrix_for_each_state():
    transitions, rewards = random_arrays(0, 3, 3, batch=(3,))
    batch = po.MDP(transitions.swapaxes(1, 2), rewards, layout="action-first")
    assert_allclose(batch.transitions, transitions)
    assert_array_equal(batch.mean_rewards, rewards)
    by_state = po.MDP(sparse_list(transitions[0]), rewards[0], layout="state-first")
    assert_allclose(by_state.matrix.toarray(), transitions[0].reshape(9, 3))


@pytest.mark.parametrize(
    ("transitions", "layout", "message"),
    [
        (FOREST, None, 'add layout="action-first"'),
        (FOREST.swapaxes(0, 1), "action-first", r"\[action, state, next state\]"),
        (sparse_list(FOREST.swapaxes(0, 1)), None, 'layout="state-first"'),
        ([sparse.eye(3), sparse.eye(2)], None, "one shape"),
        (FOREST, "by-action", "Unknown layout"),
    ],
)
def test_a_wrong_layout_is_named(transitions, layout, message):
    with pytest.raises(po.InputError, match=message):
        po.MDP(transitions, FOREST_REWARDS, layout=layout)


@pytest.mark.parametrize("stored", [np.asarray, as_sparse])
@pytest.mark.parametrize("by_outcome", [False, True])
def test_minus_infinity_forbids_an_action(stored, by_outcome):
    transitions = np.array([[[0.5, 0.5], [0, 1]], [[0, 1], [0.5, 0.5]]])
    rewards = np.array([[5, 10], [-1, -np.inf]])
    if by_outcome:
        rewards = np.where(transitions > 0, rewards[..., None], -np.inf)
    mdp = po.MDP(stored(transitions), rewards)
    assert mdp.allowed.tolist() == [[True, True], [True, False]]
    assert mdp.reward_range == (-1, 10)
    assert_allclose(po.solve(mdp, po.Discounted(0.95)).values, [-60 / 7, -20])


def test_a_forbidden_action_needs_no_probabilities():
    mdp = po.MDP([[[1.0], [0.0], [1.0]]], [[1, -np.inf, 2]], allowed=[[True, True, False]])
    assert mdp.allowed.tolist() == [[True, False, False]]


def test_minus_infinity_must_leave_an_action_and_agree_across_a_batch():
    with pytest.raises(po.InputError, match="no allowed action"):
        po.MDP([[[1.0]]], [[-np.inf]])
    with pytest.raises(po.InputError, match=r"action 1.* in only some models"):
        po.MDP(np.ones((2, 1, 2, 1)), [[[0, 0]], [[0, -np.inf]]])
