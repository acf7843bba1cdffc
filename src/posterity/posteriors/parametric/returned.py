"""What a user's function returns, read as arrays over the states and actions of a task."""

from typing import Any

import numpy as np
from scipy import sparse

from posterity._core.arrays import numeric
from posterity._core.errors import InputError
from posterity.mdp.finite import MDP, model_over
from posterity.mdp.labels import Labels
from posterity.mdp.spaces import FiniteSpace
from posterity.mdp.validation import entry_rows, state_first


def as_arrays(returned: Any) -> tuple[Any, Any]:
    """Transitions, and rewards or None. Each is a sparse matrix, or a copy as an array."""
    if returned is None:
        raise InputError("The function returned None. Return the transitions.")
    if isinstance(returned, MDP):
        return returned.transitions, returned.rewards
    if isinstance(returned, tuple) and len(returned) == 2:
        return _array("transitions", returned[0]), _array("rewards", returned[1])
    return _array("transitions", returned), None


def _array(name: str, given: Any) -> Any:
    if type(given) is np.ndarray and given.dtype == float:
        return given.copy()
    if isinstance(given, list) and any(map(sparse.issparse, given)):
        return state_first(given, 0, None)[0]
    return given if sparse.issparse(given) else numeric(f"The function's {name}", given)


def check_same_space(returned: FiniteSpace, given: FiniteSpace) -> None:
    """For a model that is read by position: its labels must not say otherwise."""
    if returned.shape != given.shape:
        return  # `Family` names the shapes
    for own, other in ((returned.states, given.states), (returned.actions, given.actions)):
        if own != other and set(own) == set(other):
            raise InputError(
                f"The function's model lists the {own.kind}s as {own}, but here they are {other}. "
                "List them in the same order."
            )
    if (barred := given.allowed & ~returned.allowed).any():
        raise InputError(
            f"The function's model does not allow {given.name_pair(barred.argmax())}. Give that "
            "model's terminal= and allowed= here too."
        )


class Alignment:
    """Puts the states and actions of a function's MDPs in a task's order, by their labels.

    Where the task uses other labels than the function, `first` sets the order.
    """

    def __init__(self, first: MDP, space: FiniteSpace) -> None:
        self._space = space
        self._states = _order(first.states, space.states)
        self._actions = _order(first.actions, space.actions)
        self.start = np.bincount(
            _places(first.states, self._states), first.start, len(self._states)
        )

    def __call__(self, model: MDP) -> MDP:
        space = self._space
        states, actions = _places(model.states, self._states), _places(model.actions, self._actions)
        if (len(self._states), len(self._actions)) != space.shape or model.batch_size:
            return model  # `Family` names the shapes
        pairs = (states[:, None] * len(space.actions) + actions).ravel()
        allowed = np.repeat(np.bincount(states, minlength=len(space.states)) == 0, space.shape[1])
        unreached = np.flatnonzero(allowed)
        allowed[pairs] = model.allowed.ravel()
        if (barred := space.allowed.ravel() & ~allowed).any():
            raise InputError(
                f"The function's model does not allow {space.name_pair(barred.argmax())}. Give "
                "that model's terminal= and allowed= here too."
            )
        if np.array_equal(pairs, np.arange(space.allowed.size)):
            return model

        # A model that is explored from its start leaves out the states that it cannot reach.
        # Nothing happens in those: they lead to themselves, and pay 0.
        matrix, shape = sparse.csr_array(model.matrix), (space.allowed.size, len(space.states))
        rows = np.append(pairs[entry_rows(matrix)], unreached)
        columns = np.append(states[matrix.indices], unreached // space.shape[1])

        def moved(entries: np.ndarray, elsewhere: float) -> sparse.csr_array:
            entries = np.append(entries, np.full(len(unreached), elsewhere))
            return sparse.csr_array((entries, (rows, columns)), shape)

        rewards: Any = np.zeros(space.shape)
        if sparse.issparse(model.rewards):
            rewards = moved(model.rewards.data, 0)
        elif model.rewards.ndim == 3:
            rewards = moved(model.outcomes()[1], 0)
        else:
            rewards.flat[pairs] = model.rewards.ravel()
        return model_over(space, moved(matrix.data, 1), rewards)


def _order(own: Labels, given: Labels) -> Labels:
    """The task's labels if they include the function's, and otherwise the function's."""
    is_unlabelled = isinstance(own.names, range) and len(own) != len(given)
    return own if is_unlabelled or None in map(given.get, own) else given


def _places(own: Labels, order: Labels) -> np.ndarray:
    if own.names == order.names:
        return np.arange(len(own))
    try:
        return np.fromiter(map(order.indices.__getitem__, own), np.int64, len(own))
    except InputError:
        extra = next(label for label in own if order.get(label) is None)
        raise InputError(
            f"The function's model has the {own.kind} {extra!r} for some θ only. List every "
            f"{own.kind} that any θ can lead to, as {own.kind}s=[...]."
        ) from None
