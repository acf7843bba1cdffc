"""Planning in the best of many plausible models (Jaksch, Ortner and Auer 2010, section 3.1)."""

from typing import NamedTuple

import numpy as np

from posterity._core.jit import kernel
from posterity._core.loops import copy_into, fill
from posterity.mdp.tabular import SparseRows, Tabular
from posterity.solvers.bellman import backup, first_backup

_MAX_SWEEPS = 100_000_000


class OptimisticRows(NamedTuple):
    """Each row is the most favourable distribution within an L1 radius of an estimate."""

    estimates: SparseRows
    radii: np.ndarray
    reach: np.ndarray  # one number: the states that may follow are those below it
    best: np.ndarray  # one number: the highest value among them

    def prepare(self, values: np.ndarray) -> None:
        self.best[0] = values[0]
        for state in range(1, self.reach[0]):
            self.best[0] = max(self.best[0], values[state])

    def expect(self, row: int, values: np.ndarray) -> float:
        """Move half the radius to the best state, taking it from the worst."""
        moved = self.radii[row] / 2
        start, stop = self.estimates.extent(row)
        if moved >= 1 or start == stop:
            return self.best[0]
        _sort_by_value(self.estimates, start, stop, values)
        total = moved * self.best[0]
        for position in range(start, stop):
            successor, probability = self.estimates.entry(row, position)
            taken = min(probability, moved)
            total += (probability - taken) * values[successor]
            moved -= taken
        return total


@kernel(inline=True)
def _sort_by_value(rows: SparseRows, start: int, stop: int, values: np.ndarray) -> None:
    """By insertion, since the order hardly changes from one sweep to the next."""
    _, successors, probabilities = rows
    for position in range(start + 1, stop):
        successor, probability, at = successors[position], probabilities[position], position
        while at > start and values[successors[at - 1]] > values[successor]:
            successors[at], probabilities[at] = successors[at - 1], probabilities[at - 1]
            at -= 1
        successors[at], probabilities[at] = successor, probability


@kernel(allocates=True)
def extended_value_iteration(
    model: Tabular, discount: float, accuracy: float, policy: np.ndarray
) -> bool:
    """Sweep until the changes in value span less than `accuracy`, a loss in reward per step."""
    states, actions = model.rewards.shape
    ceilings, backed_up = np.empty((states, actions)), np.empty(states)
    earlier, values = np.empty(states), np.empty(states)
    fill(earlier, 0.0)
    first_backup(model, ceilings, policy, values)
    rise = 0.0
    for _ in range(_MAX_SWEEPS):
        rise, _ = backup(
            model, discount, earlier, values, rise, ceilings, policy, policy, backed_up
        )
        copy_into(earlier, values)
        low, high = np.inf, -np.inf
        for state in range(model.rows.reach[0]):
            change = backed_up[state] - values[state]
            low, high = min(low, change), max(high, change)
            values[state] += 0.9 * change  # damped, so that periodic chains settle
        if high - low < accuracy:
            return True
    return False
