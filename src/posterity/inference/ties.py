"""Estimates and intervals for an optimum that hold where actions tie, as the draws' own do not.

Among tied actions, the best policy picks whichever the noise favours. Say that this adds m to the
optimum of the posterior-mean model: that is the selection bias. A draw adds its own noise to the
data's, so it is √2 times as far from the truth, and its optimum gains √2 m. The gap between the
two, (√2 − 1) m, can be measured, and so gives m. With no ties the gap is small.
"""

import math

import numpy as np

BIAS_PER_GAP = 1 / (math.sqrt(2) - 1)
DRAWS_BIAS_PER_GAP = math.sqrt(2) * BIAS_PER_GAP


def limiting_gap(regrets: np.ndarray) -> np.ndarray:
    """The gap that a lower limit allows for, from draws of the regret of the best-looking policy.

    It is their root mean square, since lucky data leave regret only in the tail.
    """
    return np.sqrt(np.square(np.nan_to_num(regrets, posinf=0, neginf=0)).mean(axis=0))


def estimated_bias(regrets: np.ndarray) -> np.ndarray:
    """The selection bias m, from the same draws.

    An optimum's estimate loses only this, and not √2 m, which is too much unless all actions tie.
    """
    return BIAS_PER_GAP * np.nan_to_num(regrets, posinf=0, neginf=0).mean(axis=0)
