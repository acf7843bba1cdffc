"""A study's states: as the user gives them, as the file stores them, and as a table shows them."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from posterity._core.errors import InputError
from posterity.mdp.labels import Labels
from posterity.mdp.spaces import FiniteSpace
from posterity.study.store import Arrays


class States(Protocol):
    """Past `stored_next`, every method takes states in their stored form."""

    actions: Labels
    keeps_plans: bool  # of versions before the latest

    def stored(self, given: Any) -> Any: ...

    def stored_next(self, given: Any) -> Any: ...

    def shown(self, state: Any) -> Any: ...

    def allowed(self, state: Any) -> np.ndarray:
        """A mask of the actions, with none in a terminal state."""

    def check_outcome(self, state: Any, action: int, next_state: Any, terminated: bool) -> None:
        """Refuse what the prior rules out, since no later update could explain it."""

    def chance_best(self, plans: Arrays, step: int, state: Any) -> list[float]: ...

    def columns(self, states: Sequence[Any], prefix: str) -> dict[str, Any]:
        """For an export. A state may be None."""

    def reading(self) -> dict[str, Any]:
        """What a log's reader must be told, for its states and actions to be the study's."""


class FiniteStates:
    keeps_plans = True

    def __init__(self, document: dict[str, Any], arrays: Arrays) -> None:
        self.space = FiniteSpace.of(
            *(document[name] for name in ("states", "actions", "terminal", "allowed"))
        )
        self.actions = self.space.actions
        self._possible = arrays.get("possible")

    def stored(self, given: Any) -> int:
        return find_label(self.space.states, given)

    stored_next = stored

    def shown(self, state: int) -> Any:
        return self.space.states[state]

    def allowed(self, state: int) -> np.ndarray:
        return self.space.allowed[state]

    def outcome(self, next_state: int | None, terminated: bool) -> int:
        """As `Experience` counts it."""
        if next_state is None or (terminated and not self.space.terminal[next_state]):
            return len(self.space.states)
        return next_state

    def check_outcome(self, state: int, action: int, next_state: Any, terminated: bool) -> None:
        pair, outcome = state * len(self.actions) + action, self.outcome(next_state, terminated)
        if self._possible is not None and not (self._possible == (pair, outcome)).all(1).any():
            raise InputError(
                f"The study's prior rules out going from {self.space.name_pair(pair)} to "
                f"{self.space.with_end.states[outcome]!r}. Check the outcome."
            )

    def chance_best(self, plans: Arrays, step: int, state: int) -> list[float]:
        return list(plans["chance_best"][step, state].tolist())

    def columns(self, states: Sequence[int | None], prefix: str) -> dict[str, Any]:
        return {f"{prefix}state": label_column(self.space.states, states)}

    def reading(self) -> dict[str, Any]:
        space = self.space
        return {
            "states": space.states,
            "actions": space.actions,
            "allowed": space.allowed,
            "terminal_states": [space.states[at] for at in np.flatnonzero(space.terminal)],
        }


def find_label(labels: Labels, given: Any) -> int:
    """In any spelling that a log may use, such as the text of a number."""
    if (index := labels.get(given)) is not None:
        return index
    if isinstance(given, str) and given in (texts := list(map(str, labels))):
        return texts.index(given)
    if given is None:  # it is missing, not the label "None"
        return labels.find(given)
    from posterity.io.logs.labels import Finder

    return Finder(labels).find(given)


def label_column(labels: Labels, indices: Sequence[int | None]) -> Any:
    import pandas as pd

    from posterity.io.logs.labels import text_of

    places = np.nan_to_num(np.array(indices, float), nan=-1).astype(int)
    if all(type(label) is int for label in labels):
        whole = pd.array(list(labels)).take(places, allow_fill=True)
        return whole if (places < 0).any() else whole.to_numpy()
    if all(isinstance(label, float | int) for label in labels):
        return pd.Series(list(labels)).reindex(places).to_numpy()
    return np.array([*map(text_of, labels), None], object)[places]
