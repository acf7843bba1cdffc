"""A policy that fits a log's noise looks better than it is, and a vague prior believes it."""

import math
from typing import NamedTuple

import numpy as np

from posterity.inference.draws import Draws
from posterity.offline.findings import Finding
from posterity.offline.intervals import Interval

# Where no action matters, the best policy's apparent gain is in proportion to the noise. A draw
# adds its own noise to the log's, which makes √2 times as much, so the mean regret of the log's
# policy is √2 − 1 times its flattery.
_PER_REGRET = 1 / (math.sqrt(2) - 1)


class Flattery(NamedTuple):
    """What comes off an estimate and a lower limit, for the policy of a posterior's mean."""

    estimate: float
    low: float

    @classmethod
    def of(cls, regret: Draws) -> "Flattery":
        """The limit takes the root mean square: a lucky log leaves regret only in the tail."""
        excess = _PER_REGRET * np.nan_to_num(regret.draws, posinf=0)
        return cls(float(excess.mean()), math.sqrt((excess**2).mean()))

    def taken_from(self, found: Finding) -> Finding:
        if isinstance(found, str):
            return found
        return Interval(found.estimate - self.estimate, found.low - self.low, found.high)
