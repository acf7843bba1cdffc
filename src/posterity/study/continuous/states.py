"""A study's states where they are real numbers. See `States`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from posterity._core.errors import InputError
from posterity.mdp.columns import ColumnSpace, Variables
from posterity.solvers.fitted_values import Basis
from posterity.study.store import Arrays

_DOUBLES = "<f8"


class ContinuousStates:
    """A next state is stored as the variables alone, since its lags follow from the decision."""

    keeps_plans = False  # they can take megabytes, and each decision holds what they said of it

    def __init__(self, document: dict[str, Any]) -> None:
        self.variables = Variables(**document["variables"])
        self.space = ColumnSpace.of(self.variables, document["actions"])
        self.actions = self.space.actions
        self._unlagged = ColumnSpace.of(Variables(self.variables.names), self.actions)

    def stored(self, given: Any) -> bytes:
        return _one_state(self.space, "The state", given)

    def stored_next(self, given: Any) -> bytes:
        if np.shape(given) == (len(self.variables.columns),) and not hasattr(given, "keys"):
            given = given[: len(self.variables.names)]
        return _one_state(self._unlagged, "The next state", given)

    def shown(self, state: bytes) -> dict[str, float]:
        return dict(zip(self.variables.columns, state_rows([state], -1)[0].tolist(), strict=False))

    def allowed(self, state: bytes) -> np.ndarray:
        return np.ones(len(self.actions), bool)

    def check_outcome(self, state: Any, action: int, next_state: Any, terminated: bool) -> None:
        """Normal noise can explain any."""

    def chance_best(self, plans: Arrays, step: int, state: bytes) -> list[float]:
        count = len(self.actions)
        if not plans:  # too few transitions to draw from
            return [1 / count] * count
        basis = Basis(*(plans[name] for name in Basis._fields))
        best = (plans["coefficients"][step] @ basis(state_rows([state], -1))).argmax(axis=1)
        return list((np.bincount(best.ravel(), minlength=count) / len(best)).tolist())

    def columns(self, states: Sequence[bytes | None], prefix: str) -> dict[str, Any]:
        names = self.variables.names if prefix else self.variables.columns
        empty = np.full(len(names), np.nan, _DOUBLES).tobytes()
        rows = state_rows([state or empty for state in states], len(names))
        return {prefix + name: rows[:, at] for at, name in enumerate(names)}

    def reading(self) -> dict[str, Any]:
        names = self.variables.names
        following = [f"next_{name}" for name in names]
        return {"state": names, "next_state": following, "actions": self.actions}


def state_rows(states: Sequence[bytes], width: int) -> np.ndarray:
    return np.frombuffer(b"".join(states), _DOUBLES).reshape(len(states), width)


def _one_state(space: ColumnSpace, name: str, given: Any) -> bytes:
    state = space.checked_states(name, [given] if np.isscalar(given) else given)
    if state.ndim > 1:
        raise InputError(f"{name} is that of one subject. Make a call for each.")
    return (state + 0.0).astype(_DOUBLES).tobytes()  # adding 0 makes −0 and 0 the same state
