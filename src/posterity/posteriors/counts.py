"""The sufficient statistics of the transitions seen, in memory that follows those transitions.

An *outcome* is the next state or, if the episode ended without reaching a state known to be
terminal, one more index: S. A truncated episode ends in an ordinary outcome.
"""

from typing import NamedTuple

import numpy as np

from posterity._core.errors import InputError
from posterity._core.jit import kernel, portable
from posterity.mdp.tabular import SparseRows
from posterity.mdp.task import Task
from posterity.mdp.trajectories import Trajectories, Transition

VISITS, MEAN, SQUARES = range(3)  # of `pairs`; SQUARES sums the rewards' squared deviations
OUTCOME, COUNT, NEXT = range(3)  # of `entries`
STEPS, USED, CAN_END = range(3)  # of `totals`
STORED_PARTS = ("counts", "reward_means", "reward_squares")
_CAN_END, _STORED = "can_end", "posterior."
_MOST_SPARE = 1_000_000  # entries at first, beyond one for each pair

Arrays = dict[str, np.ndarray]


class Counts(NamedTuple):
    """The outcomes of pair k are a linked list that begins at `entries[k]` and ends at NEXT = 0."""

    pairs: np.ndarray
    entries: np.ndarray
    totals: np.ndarray
    terminal: np.ndarray
    actions: int

    def update(self, transition: Transition) -> bool:
        state, action, reward, outcome, terminated, _ = transition
        if terminated:
            self.totals[CAN_END] = 1
            outcome = outcome_of(self.terminal, outcome, terminated)
        pair = state * self.actions + action
        return _record(self.pairs, self.entries, self.totals, pair, outcome, reward)

    def with_room(self, more: int = 0) -> "Counts":
        """Itself, or a larger one if it cannot take `more` new outcomes and still have room."""
        needed = int(self.totals[USED]) + more + 1
        if needed <= len(self.entries):
            return self
        entries = np.zeros((2 * needed, 3), np.int64)
        entries[: len(self.entries)] = self.entries
        return self._replace(entries=entries)

    def copied(self) -> "Counts":
        return self._replace(
            pairs=self.pairs.copy(), entries=self.entries.copy(), totals=self.totals.copy()
        )

    def visits(self) -> np.ndarray:
        return self.pairs[:, VISITS].astype(np.int64).reshape(-1, self.actions)

    def listed(self) -> np.ndarray:
        """Rows of (pair, outcome, count), each pair's in the order first seen."""
        listed = np.empty((self.totals[USED], 3), np.int64)
        return listed[: _list_counts(self.entries, len(self.pairs), listed)]

    def with_steps(self, steps: Trajectories) -> "Counts":
        """A copy that has also seen these."""
        pairs, outcomes = (column.astype(np.int64) for column in (steps.pairs, steps.outcomes))
        return self.with_transitions(pairs, outcomes, steps.rewards)

    def with_transitions(
        self, pairs: np.ndarray, outcomes: np.ndarray, rewards: np.ndarray
    ) -> "Counts":
        size, width = len(self.pairs), len(self.terminal) + 1
        cells, counts = np.unique(pairs * width + outcomes, return_counts=True)
        means = np.bincount(pairs, rewards, size) / np.maximum(
            np.bincount(pairs, minlength=size), 1
        )
        squares = np.bincount(pairs, (rewards - means[pairs]) ** 2, size)
        return self.with_batch(np.column_stack([*np.divmod(cells, width), counts]), means, squares)

    def with_batch(self, counts: np.ndarray, means: np.ndarray, squares: np.ndarray) -> "Counts":
        """A copy that has also seen `counts`, whose rewards have these statistics by pair."""
        size = len(self.pairs)
        fits = counts.shape[1:] == (3,) and means.shape == squares.shape == (size,)
        limits = (size, len(self.terminal) + 1, 2**53)
        if not (fits and ((counts >= (0, 0, 1)) & (counts < limits)).all()):
            raise InputError("The counts do not fit the states and actions.")
        merged = self.copied().with_room(len(counts))
        _add_counts(merged.entries, merged.totals, np.array(counts, np.int64, order="C"))
        added = np.bincount(counts[:, 0], counts[:, 2], size)
        share = added / np.maximum(self.pairs[:, VISITS] + added, 1)
        shift = means - self.pairs[:, MEAN]
        merged.pairs[:, SQUARES] += squares + shift**2 * self.pairs[:, VISITS] * share
        merged.pairs[:, MEAN] += shift * share
        merged.pairs[:, VISITS] += added
        merged.totals[CAN_END] |= (counts[:, 1] == len(self.terminal)).any()
        return merged


def no_counts(task: Task) -> Counts:
    states, actions = task.space.shape
    pairs = states * actions
    can_end = task.ends_unannounced or task.space.terminal.any()
    return Counts(
        np.zeros((pairs, 3)),
        np.zeros((min(pairs * min(states + 1, 8), pairs + _MOST_SPARE) + 1, 3), np.int64),
        np.array([0, pairs, can_end], np.int64),
        task.space.terminal.copy(),
        actions,
    )


def counts_to_arrays(counts: Counts, stored: Arrays | None = None, prefix: str = "") -> Arrays:
    """As files hold them. `stored` is whatever else a running posterior needs in order to go on."""
    parts = counts.listed(), counts.pairs[:, MEAN], counts.pairs[:, SQUARES]
    arrays = dict(zip(STORED_PARTS, parts, strict=True)) | {_CAN_END: counts.totals[CAN_END]}
    arrays |= {_STORED + name: array for name, array in (stored or {}).items()}
    return {prefix + name: np.asarray(array) for name, array in arrays.items()}


def counts_from_arrays(task: Task, arrays: Arrays) -> Counts:
    counts = no_counts(task).with_batch(*(arrays[part] for part in STORED_PARTS))
    counts.totals[CAN_END] |= bool(arrays.get(_CAN_END))
    return counts


def without_stored(arrays: Arrays) -> Arrays:
    """The data alone, which any other prior can take."""
    return {name: array for name, array in arrays.items() if _STORED not in name}


def stored_part(arrays: Arrays) -> Arrays:
    """What `counts_to_arrays` was given as `stored`."""
    return {name[len(_STORED) :]: arrays[name] for name in arrays if name.startswith(_STORED)}


@portable
def outcome_of(terminal: np.ndarray, next_state: int, terminated: bool) -> int:
    return len(terminal) if terminated and not terminal[next_state] else next_state


@kernel(inline=True)
def _count(entries: np.ndarray, totals: np.ndarray, pair: int, outcome: int, count: int) -> None:
    entry = pair
    while entries[entry, OUTCOME] != outcome and entries[entry, COUNT] > 0:
        if entries[entry, NEXT] == 0:
            entries[entry, NEXT] = totals[USED]
            totals[USED] += 1
        entry = entries[entry, NEXT]
    entries[entry, OUTCOME] = outcome
    entries[entry, COUNT] += count
    totals[STEPS] += count


@kernel(inline=True)
def _record(
    pairs: np.ndarray,
    entries: np.ndarray,
    totals: np.ndarray,
    pair: int,
    outcome: int,
    reward: float,
) -> bool:
    """Return whether `entries` is now full."""
    _count(entries, totals, pair, outcome, 1)
    pairs[pair, VISITS] += 1
    deviation = reward - pairs[pair, MEAN]
    pairs[pair, MEAN] += deviation / pairs[pair, VISITS]
    pairs[pair, SQUARES] += deviation * (reward - pairs[pair, MEAN])
    return totals[USED] == len(entries)


@kernel
def _add_counts(entries: np.ndarray, totals: np.ndarray, counts: np.ndarray) -> None:
    for row in range(len(counts)):
        _count(entries, totals, counts[row, 0], counts[row, 1], counts[row, 2])


@kernel(inline=True)
def read_row(
    entries: np.ndarray, pair: int, outcomes: np.ndarray, counts: np.ndarray, at: int
) -> int:
    """Write a pair's outcomes and counts from position `at`, and return the position after."""
    entry, more = pair, entries[pair, COUNT] > 0
    while more:
        outcomes[at], counts[at] = entries[entry, OUTCOME], entries[entry, COUNT]
        at, entry = at + 1, entries[entry, NEXT]
        more = entry > 0
    return at


@kernel(inline=True)
def read_estimate(counts: Counts, pair: int, rows: SparseRows) -> None:
    """Write the shares of a pair's outcomes as its row. Rows are written in order."""
    start = rows.offsets[pair]
    stop = read_row(counts.entries, pair, rows.successors, rows.probabilities, start)
    rows.offsets[pair + 1] = stop
    for position in range(start, stop):
        rows.probabilities[position] /= counts.pairs[pair, VISITS]


@kernel
def _list_counts(entries: np.ndarray, pairs: int, listed: np.ndarray) -> int:
    stop = 0
    for pair in range(pairs):
        start, stop = stop, read_row(entries, pair, listed[:, 1], listed[:, 2], stop)
        for row in range(start, stop):
            listed[row, 0] = pair
    return stop
