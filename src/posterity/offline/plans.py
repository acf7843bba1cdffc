"""A model's plan for measured states: applied to rows, made readable, and stored as plain data."""

from typing import Any

import numpy as np

from posterity.mdp.columns import ColumnSpace
from posterity.mdp.continuous import Chooser, Policy
from posterity.offline.rules import (
    STEP,
    Column,
    FoundRule,
    Tree,
    as_shares,
    changes_if_shuffled,
    grow_tree,
)

_CHUNK = 10_000  # rows that a plan is asked about at once
_TREE_ROWS = 5000
_TYPES = {name: np.dtype(name) for name in ("bool", "int64", "float32", "float64", "str")}


def choose_by_stage(choose: Chooser, states: np.ndarray, stages: np.ndarray) -> np.ndarray:
    """An action for each row, where each has a stage of its own."""
    chosen = np.empty(len(states), int)
    for stage in np.unique(stages).tolist():
        rows = np.flatnonzero(stages == stage)
        for chunk in np.array_split(rows, -(-len(rows) // _CHUNK)):
            chosen[chunk] = choose(states[chunk], stage)
    return chosen


class PlanTrees:
    """Grows trees that imitate plans in some logged states."""

    def __init__(self, space: ColumnSpace, states: np.ndarray, stages: np.ndarray) -> None:
        rows = np.random.default_rng(0).permutation(len(states))[:_TREE_ROWS]
        self._columns = [*states[rows].T, 1.0 * stages[rows]]
        self._kinds, self._actions = [*_columns_of(space), STEP], len(space.actions)

    def grow(self, plan: Chooser) -> Tree:
        agrees = _on_columns(plan, self._columns)[:, None] == np.arange(self._actions + 1)
        return grow_tree(self._columns, self._kinds, 1.0 * agrees)

    def rule(self, plan: Chooser) -> FoundRule:
        shuffled = [np.roll(column, 1) for column in self._columns]
        changes = changes_if_shuffled(lambda x: _on_columns(plan, x), self._columns, shuffled)
        return FoundRule(self.grow(plan), self._kinds, as_shares(self._kinds, changes))


def _columns_of(space: ColumnSpace) -> list[Column]:
    """An earlier action that is no number is held as its index."""
    names, lags = space.variables.columns, space.variables.lags
    plain = len(names) - (0 if space.has_doses else lags)
    levels = space.levels | dict.fromkeys(range(plain, len(names)), space.actions)
    return [Column(name, levels.get(at)) for at, name in enumerate(names)]


def _on_columns(plan: Chooser, columns: list[np.ndarray]) -> np.ndarray:
    return choose_by_stage(plan, np.transpose(columns[:-1]), columns[-1].astype(int))


def following(tree: Tree) -> Chooser:
    return lambda states, stage: tree.choose([*states.T, np.full(len(states), stage)])


def plan_to_data(plan: Any) -> dict[str, Any]:
    """The default planner's arrays, less the states that it sampled, since some are the log's."""
    arrays = plan.to_arrays()
    arrays |= {"states": 0 * arrays["states"][:1], "projector": 0 * arrays["projector"][:, :1]}
    return {
        "kind": "plan",
        "lags": plan.space.variables.lags,
        "arrays": {
            name: {"type": "str" if x.dtype.kind == "U" else x.dtype.name, "values": x.tolist()}
            for name, x in arrays.items()
        },
    }


def plan_from_data(space: ColumnSpace, data: dict[str, Any]) -> Policy:
    from posterity.solvers.fitted_values import FittedValues

    arrays = {name: np.array(x["values"], _TYPES[x["type"]]) for name, x in data["arrays"].items()}
    return FittedValues().restore(space, arrays)
