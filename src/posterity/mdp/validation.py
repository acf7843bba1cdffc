"""Checks of a model's arrays. Each returns a clean copy, or names the state and action at fault."""

from typing import Any

import numpy as np
from scipy import sparse

from posterity._core.arrays import frozen, numeric
from posterity._core.errors import InputError, one_of
from posterity._core.jit import kernel
from posterity.mdp.spaces import FiniteSpace

SUM_TOLERANCE = 1e-5  # admits single precision, and thirds typed to six places
_ROUNDING = 1e-15  # a sum this near 1 is left alone, so that saving and loading changes nothing
_BELOW_ZERO = -1e-14  # as 1 − a − b can be by rounding; it counts as 0


def state_first(transitions: Any, rewards: Any, layout: str | None) -> tuple[Any, Any]:
    """Transitions, and rewards by outcome, with the state's axis before the action's."""
    if layout is None:
        action_first = _is_sparse_list(transitions)
    else:
        action_first = one_of("layout", layout, {"state-first": False, "action-first": True})
    transitions, rewards = (
        given.tolist() if _is_object_array(given) else given for given in (transitions, rewards)
    )
    if _is_sparse_list(transitions):
        transitions = _stacked("transitions", transitions, action_first)
    if _is_sparse_list(rewards):
        rewards = _stacked("rewards", rewards, action_first)
    if not action_first:
        return transitions, rewards

    transitions = _swap_state_and_action("transitions", transitions)
    if not sparse.issparse(rewards):
        rewards = numeric("rewards", rewards, copy=None)
        states = transitions.shape[-1]
        actions = transitions.shape[-2] // (states if sparse.issparse(transitions) else 1)
        if rewards.shape == (states,):
            return transitions, rewards[:, None].repeat(actions, axis=1)
        if rewards.ndim < 3 or rewards.shape == (*transitions.shape[:-3], states, actions):
            return transitions, rewards
    return transitions, _swap_state_and_action("rewards", rewards)


def _is_object_array(given: Any) -> bool:
    """MDPtoolbox may keep its matrices in one."""
    return isinstance(given, np.ndarray) and given.dtype == object and given.ndim == 1


def _is_sparse_list(given: Any) -> bool:
    is_list = isinstance(given, list | tuple) or _is_object_array(given)
    return is_list and any(map(sparse.issparse, given))


def _stacked(name: str, matrices: Any, action_first: bool) -> Any:
    matrices = [each if sparse.issparse(each) else numeric(name, each) for each in matrices]
    first = matrices[0].shape
    if len(first) != 2 or any(each.shape != first for each in matrices):
        shapes = ", ".join(dict.fromkeys(str(each.shape) for each in matrices))
        raise InputError(f"The matrices of {name} must have one shape, not {shapes}.")
    if first[0] != first[1] if action_first else first[1] != len(matrices):
        raise InputError(
            f"{name} has {len(matrices)} matrices of shape {first}. Give one of shape (S, S) for "
            'each action or, with layout="state-first", one of shape (A, S) for each state.'
        )
    return sparse.vstack([sparse_copy(name, each) for each in matrices], format="csr")


def _swap_state_and_action(name: str, given: Any) -> Any:
    if sparse.issparse(given):
        if given.ndim != 2 or 0 in given.shape or np.remainder(*given.shape):
            raise InputError(f"Sparse action-first {name} need shape (A*S, S), not {given.shape}.")
        rows = np.arange(given.shape[0]).reshape(-1, given.shape[1]).T.ravel()
        return sparse_copy(name, given)[rows]
    array = numeric(name, given, copy=None)
    if array.ndim not in (3, 4) or array.shape[-1] != array.shape[-2]:
        raise InputError(
            f"Action-first {name} must be indexed [action, state, next state], after an optional "
            f"axis of models; the shape is {array.shape}."
        )
    return array.swapaxes(-3, -2)


def transition_array(transitions: Any) -> Any:
    """A dense [..., S, A, S] array, or a copy as a CSR (S·A, S) matrix."""
    if sparse.issparse(transitions):
        if transitions.ndim != 2 or 0 in transitions.shape or np.remainder(*transitions.shape):
            raise InputError(f"Sparse transitions need shape (S*A, S), not {transitions.shape}.")
        return sparse_copy("transitions", transitions)
    array = numeric("transitions", transitions, copy=None)
    if array.ndim not in (3, 4) or array.shape[-1] != array.shape[-3] or not array.size:
        is_square = array.ndim in (3, 4) and array.size and array.shape[-1] == array.shape[-2]
        hint = ' For a matrix for each action, add layout="action-first".' if is_square else ""
        raise InputError(
            "transitions must be indexed [state, action, next state], after an optional axis of "
            f"models; its shape is {array.shape}.{hint}"
        )
    return array


def sparse_copy(name: str, matrix: Any) -> Any:
    try:
        copy = sparse.csr_array(matrix, dtype=float, copy=True)
        copy.check_format(full_check=True)
    except ValueError as error:
        raise InputError(f"{name} is not a valid sparse matrix: {error}.") from None
    copy.sum_duplicates()
    return copy


def entry_rows(matrix: Any) -> np.ndarray:
    """The row of each stored entry of a CSR matrix."""
    return np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))


def normalised(transitions: Any, space: FiniteSpace) -> Any:
    """Read-only transitions whose allowed rows sum to 1, and whose other rows are empty."""
    if sparse.issparse(transitions):
        offsets = transitions.indptr.astype(np.int64)
        given = clean = transitions.data
    else:
        offsets = np.arange(0, transitions.size + 1, len(space.states))
        given, clean = transitions.ravel(), np.empty(transitions.size)
    row = _normalise_rows(offsets, frozen(given), space.allowed.ravel(), clean)
    if row >= 0:
        pair = _name(space, divmod(row, space.allowed.size), transitions.ndim == 4)
        fault = _fault(given[offsets[row] : offsets[row + 1]])
        raise InputError(f"The probabilities of {pair} {fault}.")
    if not sparse.issparse(transitions):
        return frozen(clean.reshape(transitions.shape))
    if not clean.all():
        transitions.eliminate_zeros()
    transitions.data = frozen(transitions.data)
    return transitions


@kernel(vectorise=True)
def _normalise_rows(
    offsets: np.ndarray, given: np.ndarray, allowed: np.ndarray, clean: np.ndarray
) -> int:
    """Check and copy in one pass over memory. Return the first faulty row, or −1."""
    for row in range(len(offsets) - 1):
        positions = range(np.uint64(offsets[row]), np.uint64(offsets[row + 1]))
        if not allowed[row % len(allowed)]:
            for position in positions:
                clean[position] = 0.0
            continue
        total, negatives = 0.0, 0
        for position in positions:
            probability = given[position]
            is_negative = probability < _BELOW_ZERO
            clean[position] = probability if is_negative or not probability < 0 else 0.0
            total += probability
            negatives += is_negative
        if negatives or not abs(total - 1) <= SUM_TOLERANCE:
            return row
        if abs(total - 1) > _ROUNDING:
            for position in positions:
                clean[position] /= total
    return -1


def _fault(row: np.ndarray) -> str:
    if not np.isfinite(row).all():
        return "are not all finite numbers"
    if (row < _BELOW_ZERO).any():
        return f"include a negative one, {row.min():g}"
    remedy = "" if row.any() else ". Give them, disallow the action, or make the state terminal"
    return f"sum to {sum(row.tolist()):.7g}, not 1{remedy}"


def _name(space: FiniteSpace, at: tuple[Any, ...], batched: bool) -> str:
    return (f"model {at[0]}, " if batched else "") + space.name_pair(at[1])


def reward_array(rewards: Any, transitions: Any, space: FiniteSpace) -> Any:
    """A copy: by pair as [..., S, A], or by outcome and laid out like the transitions."""
    states, actions = space.shape
    batch = transitions.shape[:-3]
    if sparse.issparse(rewards):
        if rewards.shape != (states * actions, states):
            raise InputError(f"Sparse rewards need shape {(states * actions, states)}.")
        rewards = sparse_copy("rewards", rewards)
        if not sparse.issparse(transitions):
            rewards = rewards.toarray().reshape(states, actions, states)
            return np.broadcast_to(rewards, transitions.shape).copy()
    else:
        rewards = numeric("rewards", rewards)
        shapes = [(*lead, states, actions, *by) for lead in (batch, ()) for by in ((), (states,))]
        if rewards.shape not in shapes:
            raise InputError(
                f"rewards has shape {rewards.shape}. For these transitions it must be "
                f"{shapes[0]}, by state and action, or {shapes[1]}, by next state too."
            )
        if rewards.shape not in shapes[:2]:
            rewards = np.broadcast_to(rewards, batch + rewards.shape).copy()
        if rewards.shape == shapes[0] or not sparse.issparse(transitions):
            return rewards
    at = entry_rows(transitions), transitions.indices
    by_outcome = transitions.copy()
    by_outcome.data = np.asarray(rewards.reshape(transitions.shape)[at])
    return by_outcome


def without_forbidden(space: FiniteSpace, rewards: Any, transitions: Any) -> FiniteSpace:
    """`space`, less the actions whose mean reward is −∞."""
    forbidden = (rewards.data if sparse.issparse(rewards) else rewards) == -np.inf
    if not forbidden.any():
        return space
    if sparse.issparse(rewards):
        rows = entry_rows(rewards)[forbidden & (transitions.data > 0)]
        forbidden = np.bincount(rows, minlength=space.allowed.size) > 0
    elif not sparse.issparse(transitions) and rewards.ndim == transitions.ndim:
        forbidden = (forbidden & (transitions > 0)).any(axis=-1) | forbidden.all(axis=-1)
    by_model = forbidden.reshape(-1, *space.shape) & space.allowed
    check_pairs(
        (by_model == by_model[0]).all(axis=0),
        space,
        "The reward of {} is −∞ in only some models. Those of a batch allow the same actions.",
    )
    return FiniteSpace.of(space.states, space.actions, space.terminal, space.allowed & ~by_model[0])


def possible_rewards(rewards: Any, transitions: Any, space: FiniteSpace) -> Any:
    """Read-only rewards, without those of actions and outcomes that cannot happen."""
    if sparse.issparse(rewards):
        by_outcome = transitions.copy()
        if rewards.nnz == transitions.nnz:
            by_outcome.data = frozen(rewards.data)
        else:
            by_outcome.data = frozen(rewards[entry_rows(transitions), transitions.indices])
        return by_outcome
    if not sparse.issparse(transitions) and rewards.ndim == transitions.ndim:
        rewards[transitions == 0] = 0
    else:
        np.copyto(rewards, 0, where=~space.allowed)
    return frozen(rewards)


def check_pairs(fine: np.ndarray, space: FiniteSpace, message: str) -> None:
    """Raise `message`, with the first pair in place of {}, unless all of [..., S, A] is fine."""
    if not fine.all():
        by_model = fine.reshape(-1, space.allowed.size)
        at = np.unravel_index(by_model.argmin(), by_model.shape)
        raise InputError(message.format(_name(space, at, fine.ndim == 3)))


def start_distribution(start: Any, space: FiniteSpace) -> np.ndarray:
    """From a state, probabilities by index or by label, or None for the first live state."""
    distribution = np.zeros(len(space.states))
    if start is None:
        distribution[space.terminal.argmin()] = 1
    elif isinstance(start, dict):
        states = [space.states.locate(state) for state in start]
        distribution[states] = numeric("start", list(start.values()))
    elif np.ndim(start) == 0 or (isinstance(start, tuple) and space.states.get(start) is not None):
        distribution[space.states.locate(start)] = 1
    else:
        distribution = numeric("start", start)
    if distribution.shape != space.terminal.shape or not is_distribution(distribution):
        raise InputError(
            f"start must be a state, or {len(space.states)} probabilities that sum to 1."
        )
    return frozen(distribution / distribution.sum())


def is_distribution(probabilities: np.ndarray) -> np.ndarray:
    """Whether each vector along the last axis is one."""
    sums_to_one = np.abs(probabilities.sum(axis=-1) - 1) <= SUM_TOLERANCE
    return sums_to_one & (probabilities >= 0).all(axis=-1)
