import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sample_models import as_sparse, random_arrays, repeatable
from scipy import sparse

import posterity as po

LABELS = {"states": ["well", "ill", "dead"], "actions": ["wait", "treat"]}
either_storage = pytest.mark.parametrize("stored", [np.asarray, as_sparse])


def dense(matrix):
    return matrix.toarray() if sparse.issparse(matrix) else matrix


@either_storage
@pytest.mark.parametrize(
    ("row", "fault"),
    [
        ([0.5, 0.4, 0], "sum to 0.9, not 1"),
        ([1.2, -0.2, 0], "include a negative one, -0.2"),
        ([np.nan, 1, 0], "are not all finite"),
        ([np.inf, -np.inf, 1], "are not all finite"),
        ([0, 0, 0], "sum to 0, not 1. Give them, disallow the action"),
    ],
)
def test_a_faulty_row_is_named_unless_it_is_never_used(stored, row, fault):
    transitions, rewards = random_arrays(0, 3, 2)
    transitions[1, 1] = row
    with pytest.raises(po.InputError, match=f"state 'ill', action 'treat' {fault}"):
        po.MDP(stored(transitions), rewards, **LABELS)
    for unused in ({"terminal": ["ill"]}, {"allowed": [[1, 1], [1, 0], [1, 1]]}):
        assert not dense(po.MDP(stored(transitions), rewards, **LABELS, **unused).matrix)[3].any()


@either_storage
@pytest.mark.parametrize("by_outcome", [False, True])
@pytest.mark.parametrize("reward", [np.nan, np.inf, -1e200])
def test_a_faulty_reward_is_named(stored, by_outcome, reward):
    rewards = np.zeros((3, 2, 3) if by_outcome else (3, 2))
    rewards[2, 0] = reward
    with pytest.raises(po.InputError, match="reward of state 'dead', action 'wait'"):
        po.MDP(stored(random_arrays(0, 3, 2)[0]), rewards, **LABELS)


def test_a_fault_in_a_batch_names_the_model():
    transitions, rewards = random_arrays(0, 3, 2, batch=(5,))
    rewards[2, 0, 1] = np.nan
    with pytest.raises(po.InputError, match="model 2, state 0, action 1"):
        po.MDP(transitions, rewards)
    transitions[3, 1, 0] *= 2
    with pytest.raises(po.InputError, match="model 3, state 1, action 0 sum to 2"):
        po.MDP(transitions, rewards)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"transitions": np.ones((2, 3, 3)) / 3}, r"indexed \[state, action, next state\]"),
        ({"transitions": [[[1]], [[1, 0]]]}, "rectangular"),
        ({"transitions": np.ones((3, 2, 3), complex) / 3}, "real numbers"),
        ({"transitions": sparse.eye_array(4, 3)}, r"shape \(S\*A, S\)"),
        ({"transitions": sparse.csr_array(([1.0], [7], [0] + [1] * 6), (6, 3))}, "not a valid"),
        ({"rewards": np.zeros((2, 3))}, r"must be \(3, 2\)"),
        ({"start": "lost"}, "Unknown state 'lost'"),
        ({"start": [0.5, 0.2, 0.2]}, "3 probabilities that sum to 1"),
        ({"terminal": [3]}, "Unknown state 3"),
        ({"terminal": [0, 1, 2]}, "Every state is terminal"),
        ({"allowed": [[1, 1], [0, 0], [1, 1]]}, "State 'ill' has no allowed action"),
        ({"allowed": [1, 1]}, r"shape \(3, 2\)"),
        ({"states": ["a", "b"]}, "3 states, but 2 are labelled"),
        ({"actions": ["a", "a"]}, "listed twice"),
        ({"reward_noise": "bernoulli"}, "Bernoulli reward of state 'well', action 'wait'"),
        ({"reward_noise": -1}, "noise of state 'well', action 'wait'"),
        ({"reward_noise": "cauchy"}, "reward_noise must be"),
        ({"objective": 0.9}, "no objective"),
    ],
)
def test_a_faulty_argument_is_refused(change, message):
    model = {"transitions": np.ones((3, 2, 3)) / 3, "rewards": np.full((3, 2), 2), **LABELS}
    with pytest.raises(po.InputError, match=message):
        po.MDP(**(model | change))


@either_storage
def test_arrays_are_copied_and_read_only(stored):
    transitions, rewards = random_arrays(0, 3, 2)
    given_transitions = stored(transitions.copy())
    mdp = po.MDP(given_transitions, rewards, terminal=[2])
    assert_array_equal(dense(given_transitions).ravel(), transitions.ravel())
    given_transitions *= 0
    rewards *= 0
    assert_allclose(dense(mdp.matrix)[:4], transitions.reshape(6, 3)[:4])
    assert mdp.rewards.any()
    probabilities = mdp.transitions.data if mdp.is_sparse else mdp.transitions
    arrays = probabilities, mdp.rewards, mdp.allowed, mdp.terminal, mdp.start
    assert not any(array.flags.writeable for array in arrays)


@either_storage
def test_rounded_probabilities_are_made_to_sum_to_one(stored):
    mdp = po.MDP(stored(np.full((3, 1, 3), 0.333333)), np.ones((3, 1)))
    assert_allclose(dense(mdp.matrix), 1 / 3, rtol=1e-15)


def test_repeated_and_unordered_sparse_entries_add_up():
    entries = [0.25, 0.5, 0.25, 0.0, 1.0], [1, 0, 1, 0, 1], [0, 3, 5]
    mdp = po.MDP(sparse.csr_array(entries, (2, 2)), [[1], [0]])
    assert_array_equal(mdp.matrix.toarray(), [[0.5, 0.5], [0, 1]])


@repeatable
@given(st.integers(1, 5), st.integers(1, 4), st.booleans(), st.booleans())
def test_rewards_by_outcome_are_averaged(states, actions, sparse_moves, sparse_rewards):
    transitions, _ = random_arrays(states * actions, states, actions, 0.002)
    rewards = np.random.default_rng(0).normal(size=transitions.shape)
    means = (transitions * rewards).sum(axis=2)
    rewards[transitions == 0] = np.nan
    mdp = po.MDP(
        as_sparse(transitions) if sparse_moves else transitions,
        as_sparse(rewards) if sparse_rewards else rewards,
    )
    assert_allclose(mdp.mean_rewards, means)
    assert mdp.reward_range[0] <= np.nanmin(rewards) <= np.nanmax(rewards) <= mdp.reward_range[1]


@pytest.mark.parametrize("start", ["ill", 1, [0, 1, 0], {"ill": 1}, None])
def test_forms_of_start(start):
    mdp = po.MDP(*random_arrays(0, 3, 2), start, terminal=[True, False, False], **LABELS)
    assert_array_equal(mdp.start, [0, 1, 0])


def test_numbers_that_label_states_are_never_taken_for_indices():
    mdp = po.MDP(*random_arrays(0, 3, 2), start=1, terminal=[2], states=[1, 2, 3])
    assert (mdp.start.argmax(), mdp.terminal.argmax()) == (0, 1)
    with pytest.raises(po.InputError, match="Unknown state 0"):
        po.MDP(*random_arrays(0, 3, 2), start=0, states=[1, 2, 3])
