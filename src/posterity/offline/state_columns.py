"""Finite states as the columns that they were read from: for new rows, and for a readable rule."""

import numbers
from typing import Any, NamedTuple

import numpy as np

from posterity.io.logs.labels import Finder, binned, key_of, text_of
from posterity.io.logs.reader import Dataset
from posterity.mdp.labels import Labels, folded
from posterity.offline.rules import (
    STEP,
    Column,
    FoundRule,
    Tree,
    as_shares,
    changes_if_shuffled,
    grow_tree,
)
from posterity.offline.sequences import WithLastAction, as_read

_MOST_CELLS = 200_000  # pairs of a step and a state that a tree is grown on


class StateColumns(NamedTuple):
    """`codes[s, column]` index each column's `levels`, and are −1 for a terminal label."""

    levels: list[list[Any]]
    codes: np.ndarray
    last_actions: np.ndarray | None  # [s], if they are part of the state; −1 at first


def state_columns(data: Dataset) -> StateColumns:
    plain, names = as_read(data).trajectories.space, data.reading.state
    parts = [_parts(label, len(names)) for label in plain.states]
    levels, codes = [], np.empty((len(parts), len(names)), int)
    for at, name in enumerate(names):
        found = [own[at] for own in parts if own]
        if name in (data.reading.bins or {}):
            finder = Finder(Labels(name, binned(name, [np.empty(0)], data.reading.bins[name])[0]))
            place = {label: finder.get(label) for label in found}
            levels.append(list(finder.known))
        else:
            place = {label: code for code, label in enumerate(dict.fromkeys(found))}
            levels.append(list(place))
        codes[:, at] = [
            -1 if not own or place[own[at]] is None else place[own[at]] for own in parts
        ]
    if not isinstance(data, WithLastAction):
        return StateColumns(levels, codes, None)
    after = {f"after {text_of(action)}": at for at, action in enumerate(plain.actions)}
    last = [
        -1 if label == plain.states[state] else after[label[1]]
        for label, state in zip(data.trajectories.space.states, data.plain_states, strict=True)
    ]
    return StateColumns(levels, codes[data.plain_states], np.array(last))


def _parts(label: Any, count: int) -> tuple[Any, ...]:
    parts = (label,) if count == 1 else label if isinstance(label, tuple) else key_of(label)
    return parts if isinstance(parts, tuple) and len(parts) == count else ()


class StateTrees:
    """Grows trees that imitate policies `[stage, s]`, whose −1 is current practice.

    `counts[stage, s]` says how much each state matters at each stage.
    """

    def __init__(self, data: Dataset, counts: np.ndarray) -> None:
        (levels, codes, last), reading = state_columns(data), data.reading
        self.shape, self.counts = counts.shape, counts.ravel()
        self.actions = data.trajectories.space.actions
        self.kinds, by_state = [], []
        for name, labels, column in zip(reading.state, levels, codes.T, strict=True):
            values, is_ordered = np.arange(len(labels), dtype=float), True
            if name in (reading.bins or {}):  # a bin counts as its lower end
                cuts = [float(f"{cut:.6g}") for cut in reading.bins[name]]
                values = np.array([cuts[0] - 1 - abs(cuts[0]), *cuts])
            elif folded(name) not in map(folded, reading.categorical) and _are_numbers(labels):
                values = np.array(labels, float)
            else:
                is_ordered = False
            self.kinds.append(Column(name, None if is_ordered else labels))
            by_state.append(np.append(values, np.nan)[column])
        if last is not None:
            self.kinds.append(Column("last action", list(self.actions)))
            by_state.append(np.where(last < 0, np.nan, last))
        self.kinds.append(STEP)
        steps = np.repeat(np.arange(len(counts), dtype=float), counts.shape[1])
        self.columns = [*(np.tile(values, len(counts)) for values in by_state), steps]
        self.cells = np.flatnonzero(self.counts)
        self.cells = np.random.default_rng(0).permutation(self.cells)[:_MOST_CELLS]

    def grow(self, choices: np.ndarray) -> Tree:
        agrees = choices.ravel()[self.cells, None] == [*range(len(self.actions)), -1]
        columns = [column[self.cells] for column in self.columns]
        return grow_tree(columns, self.kinds, 1.0 * agrees, self.counts[self.cells])

    def choices(self, tree: Tree) -> np.ndarray:
        return tree.choose(self.columns).reshape(self.shape)

    def rule(self, choices: np.ndarray) -> FoundRule:
        tree = self.grow(choices)
        return FoundRule(tree, self.kinds, self._importance(tree))

    def _importance(self, tree: Tree) -> dict[str, float]:
        """By the decisions in which the tree's action changes if a column is shuffled."""
        weights, rng = self.counts[self.cells], np.random.default_rng(0)
        rows, others = self.cells[rng.choice(len(weights), (2, 5000), p=weights / weights.sum())]
        columns, shuffled = ([column[at] for column in self.columns] for at in (rows, others))
        return as_shares(self.kinds, changes_if_shuffled(tree.choose, columns, shuffled))


def _are_numbers(labels: list[Any]) -> bool:
    return all(isinstance(x, numbers.Real) and not isinstance(x, bool) for x in labels)
