"""What an analysis of a log finds, whether it rests on the log alone or on a model too."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from posterity.offline.intervals import Interval

# Each quantity is an interval or, if the data cannot support one, the reason why.
Finding = Interval | str


class Appraisal(NamedTuple):
    """A policy's value, and its gain over current practice."""

    value: Finding
    gain: Finding

    @property
    def verdict(self) -> str:
        return "better" if isinstance(self.gain, Interval) and self.gain.low > 0 else "inconclusive"


class Optimum(NamedTuple):
    optimal: Finding
    regret: Finding  # of the learned policy
    best_action: np.ndarray | str  # [s, a]: the chance that each is best


class Judge(Protocol):
    def compare(self, policy: np.ndarray) -> Appraisal:
        """For probabilities `[stage, s, a]` that were not learned from this log."""


@dataclass(frozen=True, eq=False)
class Findings:
    policy: np.ndarray  # [stage, s, a]; all 0 where there is nothing to recommend
    keeps_practice: np.ndarray  # [stage, s]
    current: Finding
    learned: Appraisal
    optimum: Optimum
    doubt: np.ndarray  # [s]: each state's share of what is uncertain
    judge: Judge
    method: dict[str, Any] = field(default_factory=dict)
