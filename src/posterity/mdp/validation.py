"""Checks of a model's arrays. Each returns a clean copy, or names the state and action at fault."""

from typing import Any

import numpy as np
from scipy import sparse

from posterity._core.arrays import frozen, numeric
from posterity._core.errors import InputError
from posterity._core.jit import kernel
from posterity.mdp.spaces import FiniteSpace

SUM_TOLERANCE = 1e-5  # admits single precision, and thirds typed to six places
_ROUNDING = 1e-15  # a sum this near 1 is left alone, so that saving and loading changes nothing
_BELOW_ZERO = -1e-14  # as 1 − a − b can be by rounding; it counts as 0


def transition_array(transitions: Any) -> Any:
    """A dense [..., S, A, S] array, or a copy as a CSR (S·A, S) matrix."""
    if sparse.issparse(transitions):
        if transitions.ndim != 2 or 0 in transitions.shape or np.remainder(*transitions.shape):
            raise InputError(f"Sparse transitions need shape (S*A, S), not {transitions.shape}.")
        return sparse_copy("transitions", transitions)
    array = numeric("transitions", transitions, copy=None)
    if array.ndim not in (3, 4) or array.shape[-1] != array.shape[-3] or not array.size:
        raise InputError(
            "transitions must be indexed [state, action, next state], after an optional axis of "
            f"models; its shape is {array.shape}."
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
    """Rewards by pair, [..., S, A], or by outcome, laid out like the transitions."""
    states, actions = space.shape
    batch = transitions.shape[:-3]
    if sparse.issparse(rewards):
        if rewards.shape != (states * actions, states):
            raise InputError(f"Sparse rewards need shape {(states * actions, states)}.")
        rewards = sparse_copy("rewards", rewards)
        if not sparse.issparse(transitions):
            rewards = rewards.toarray().reshape(states, actions, states)
            rewards = np.broadcast_to(rewards, transitions.shape).copy()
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
        if rewards.shape == shapes[0]:
            np.copyto(rewards, 0, where=~space.allowed)
            return frozen(rewards)
    # The reward of an outcome that cannot happen is ignored, whatever it holds.
    if not sparse.issparse(transitions):
        rewards[transitions == 0] = 0
        return frozen(rewards)
    at = entry_rows(transitions), transitions.indices
    by_outcome = transitions.copy()
    by_outcome.data = frozen(np.asarray(rewards.reshape(transitions.shape)[at]))
    return by_outcome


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
