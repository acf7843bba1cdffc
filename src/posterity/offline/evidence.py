"""A log made ready for one objective: its independent units, its folds and its distinct steps."""

from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from posterity._core.errors import InputError, whole_number
from posterity._core.randomness import stream
from posterity.mdp.objectives import (
    AverageReward,
    Objective,
    UntilTerminal,
    discount_of,
    horizon_of,
)
from posterity.offline.log import Log

FOLDS = 5
BLOCKS = 50
MAX_STAGED_ROWS = 1_000_000_000
MAX_STAGED_PAIRS = 20_000_000
_LARGEST_SUBJECT = 0.1  # of the rows; beyond it, subjects are too few to give a standard error


class Evidence:
    """A *unit* is a subject or, where subjects are few, a block of consecutive rows.

    A *cell* is a distinct state, action and outcome. Values have S + 1 entries, the last being 0
    for an episode that ended in no terminal state.
    """

    def __init__(self, log: Log, objective: Objective, seed: int) -> None:
        _check_objective(log, objective)
        self.log, self.objective = log, objective
        self.discount, self.horizon = discount_of(objective), horizon_of(objective)
        self.stages = self.horizon or 1
        self.states, self.actions = log.space.shape

        self.by_subject = bool(np.bincount(log.subject).max() <= _LARGEST_SUBJECT * len(log))
        if self.by_subject:
            self.unit = np.cumsum(np.diff(log.subject, prepend=log.subject[0]) > 0, dtype=np.int32)
            order = stream(seed).permutation(self.unit[-1] + 1) % FOLDS
        else:
            blocks = min(BLOCKS, len(log))
            self.unit = (np.arange(len(log)) * blocks // len(log)).astype(np.int32)
            order = np.arange(blocks) * FOLDS // blocks
        self.units, self._fold_of_unit = len(order), order
        self.fold = order.astype(np.int8)[self.unit]

        width = self.states + 1
        cells, cell = np.unique(
            log.pair.astype(np.int64) * width + log.outcome, return_inverse=True
        )
        self.cell = cell.astype(np.int32)
        self.cell_pair, self.cell_outcome = (x.astype(np.int32) for x in np.divmod(cells, width))
        self._pair_offsets = self.cell_pair.searchsorted(np.arange(log.visits.size + 1))

    def by_cell(self, weights: np.ndarray) -> np.ndarray:
        return np.bincount(self.cell, weights, len(self.cell_pair))

    def by_pair(self, cells: np.ndarray) -> np.ndarray:
        """Totals `[s, a]` of a number for each cell."""
        return np.bincount(self.cell_pair, cells, self.log.visits.size).reshape(-1, self.actions)

    def by_state(self, rows: np.ndarray) -> np.ndarray:
        return np.bincount(self.log.state, rows, self.states)

    def state_matrix(self, cells: np.ndarray) -> Any:
        """A number for each cell, as a sparse matrix from states to outcomes."""
        offsets = self._pair_offsets[:: self.actions].astype(np.int32)
        parts = cells, self.cell_outcome, np.append(offsets, offsets[-1])
        return sparse.csr_array(parts, (self.states + 1, self.states + 1))

    @cached_property
    def units_by_fold(self) -> np.ndarray:
        """`[fold, s, a]`: how many units tried each pair."""
        size = self.log.visits.size
        keys = np.sort(self.unit.astype(np.int64) * size + self.log.pair)
        unit, pair = np.divmod(keys[np.diff(keys, prepend=-1) > 0], size)
        counts = np.bincount(self._fold_of_unit[unit] * size + pair, minlength=FOLDS * size)
        return counts.reshape(FOLDS, self.states, self.actions)

    def value_range(self, stage: int = 0) -> tuple[float, float]:
        """The least and most that a state could be worth, going by the rewards seen."""
        if self.horizon:
            steps: float = self.horizon - stage
            if self.discount < 1:
                steps = (1 - self.discount**steps) / (1 - self.discount)
        else:
            steps = 1 / (1 - self.discount) if self.discount < 1 else self._long_episode
        going, ending = self._reward_ranges
        if ending is None:
            return going[0] * steps, going[1] * steps
        low, high = min(going[0], 0) * steps, max(going[1], 0) * steps
        return low + min(ending[0], 0), high + max(ending[1], 0)

    def value_limits(self) -> tuple[float, float]:
        """What no value can pass. Until terminal, a policy may outlast every episode logged."""
        low, high = self.value_range()
        if self.horizon or self.discount < 1:
            return low, high
        least, most = self._reward_ranges[0]
        return -np.inf if least < 0 else low, np.inf if most > 0 else high

    @cached_property
    def _long_episode(self) -> float:
        """The longest seen or, where follow-up is short, the steps for each ending."""
        return max(int(self.log.step.max()) + 1, len(self.log) / int(self.log.ends.sum()))

    @cached_property
    def _reward_ranges(self) -> tuple[Any, Any]:
        """Of steps that go on, and of those that end an episode, which come only once."""
        going, ending = (self.log.reward[rows] for rows in (~self.log.ends, self.log.ends))
        return (
            (float(going.min()), float(going.max())) if len(going) else (0.0, 0.0),
            (float(ending.min()), float(ending.max())) if len(ending) else None,
        )


def _check_objective(log: Log, objective: Objective) -> None:
    if isinstance(objective, AverageReward):
        raise InputError(
            "A log alone cannot support a reward per step in the long run. Use a discount or a "
            "horizon, or state a model."
        )
    if isinstance(objective, UntilTerminal) and not log.ends.any():
        raise InputError(
            "No episode in the log ends. Name its terminal states or its terminated column, or "
            "use a discount or a horizon."
        )
    if horizon := horizon_of(objective):
        whole_number("The horizon × the log's rows", horizon * len(log), most=MAX_STAGED_ROWS)
        whole_number(
            "The horizon × states × actions", horizon * log.visits.size, most=MAX_STAGED_PAIRS
        )
