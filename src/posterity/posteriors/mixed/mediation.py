"""The effect of an action on later rewards that works through later contexts.

A nudge may raise tomorrow's steps, which raise tomorrow's reward. The regression credits that to
the context, so it is estimated here: the part of the baseline that the context explains is
regressed on past doses of each action's random part. It counts only once the data show it clearly.
"""

import numpy as np

from posterity.mdp.trajectories import Trajectories
from posterity.posteriors.mixed.allocation import MEMORIES
from posterity.posteriors.mixed.terms import Terms, past_doses

_CLEAR = 3.0  # standard errors
_SHORT = 2  # of the memories, since the longer ones are estimated too roughly to act on


def mediated_effects(
    terms: Terms, seen: Trajectories, rows: np.ndarray, values: np.ndarray, mean: np.ndarray
) -> np.ndarray:
    """`[action but the first, memory]`: the effect of each dose, or 0 where none is clear.

    `values` is `[term, row]` for those `rows` of `seen`, and `mean` holds the terms' coefficients.
    """
    assert seen.subjects is not None
    assert seen.steps is not None
    count, subjects = len(terms.space.actions) - 1, seen.subjects[rows]
    effects = np.zeros((count, len(MEMORIES)))
    if not len(rows):
        return effects
    at = terms.among("context", "curvature")
    explained = _centred(_centred(mean[at] @ values[at], seen.steps[rows]), subjects)

    # In case the probabilities were not given, take out what the present context predicts too.
    chosen = values[terms.at["effect"]] - values[terms.at["probability"]][:count]
    context = values[terms.among("intercept", "context")]
    random = np.zeros((count, seen.size))
    random[:, rows] = chosen - chosen @ context.T @ np.linalg.pinv(context @ context.T) @ context

    for action, doses in enumerate(past_doses(seen, random)[:, :_SHORT, rows]):
        by_subject = np.array([np.bincount(subjects, dose * explained) for dose in doses])
        totals = by_subject.sum(axis=1)
        z_squared = totals**2 / np.maximum((by_subject**2).sum(axis=1), 1e-12)
        if z_squared.max() > _CLEAR**2:
            effects[action, :_SHORT] = np.linalg.lstsq(doses.T, explained, rcond=None)[0]
    return effects


def _centred(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    return values - (np.bincount(groups, values) / np.maximum(np.bincount(groups), 1))[groups]
