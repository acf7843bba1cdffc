"""The effect of an action on later rewards that works through later contexts.

A nudge may raise tomorrow's steps, which raise tomorrow's reward. The regression credits that to
the context, so it is estimated here: the part of the baseline that the context explains is
regressed on the random part of each action's earlier uses. It counts only once the data show it
clearly, and is then added up over later decisions until it can no longer be seen.
"""

import numpy as np

from posterity.mdp.trajectories import Trajectories
from posterity.posteriors.mixed.allocation import MEMORIES
from posterity.posteriors.mixed.terms import Terms, past_doses

_CLEAR = 3.0  # standard errors
_VISIBLE = 2.0
_TESTED = 3  # of the memories, since the longest is estimated too roughly to act on
_LAGS = np.array([0, 1, 2, 4, 8, 16, 32, 64])  # that part the earlier decisions into windows
_MEMORY_OF = np.abs(np.log(_LAGS[1:, None] / MEMORIES)).argmin(axis=1)  # [window]: the nearest


def mediated_effects(
    terms: Terms, seen: Trajectories, rows: np.ndarray, values: np.ndarray, mean: np.ndarray
) -> np.ndarray:
    """`[action but the first, memory]`: the effect of each dose, or 0 where none is clear.

    `values` is `[term, row]` for those `rows` of `seen`, and `mean` holds the terms' coefficients.
    """
    assert seen.subjects is not None
    assert seen.steps is not None
    count, subjects, steps = len(terms.space.actions) - 1, seen.subjects[rows], seen.steps[rows]
    effects = np.zeros((count, len(MEMORIES)))
    if not len(rows):
        return effects
    at = terms.among("context", "curvature")
    explained = _centred(mean[at] @ values[at], steps, subjects)

    # In case the probabilities were not given, take out what the present context predicts too.
    chosen = values[terms.at["effect"]] - values[terms.at["probability"]][:count]
    context = values[terms.among("intercept", "context")]
    random = np.zeros((count, seen.size))
    random[:, rows] = chosen - chosen @ context.T @ np.linalg.pinv(context @ context.T) @ context

    for action, doses in enumerate(past_doses(seen, random)[:, :_TESTED, rows]):
        if _scores(doses, explained, subjects).max() > _CLEAR:
            windows = _windows(random[action, rows], steps, subjects)
            scores = _scores(windows, explained, subjects)
            # The first window in which it cannot be seen counts too, or its tail would be cut off.
            is_past = (scores < _VISIBLE) & (np.arange(len(scores)) > scores.argmax())
            used = 1 + np.append(is_past[:-1], True).argmax()
            slopes = np.linalg.lstsq(windows[:used].T, explained, rcond=None)[0]
            np.add.at(effects[action], _MEMORY_OF[:used], slopes * np.diff(_LAGS)[:used])
    return effects


def _windows(values: np.ndarray, steps: np.ndarray, subjects: np.ndarray) -> np.ndarray:
    """`[window, row]`: centred sums of a subject's earlier values, for lags that the data reach."""
    places = subjects * (steps.max() + _LAGS[-1] + 1) + steps
    lags = _LAGS[: _LAGS.searchsorted(max(steps.max(), 1), "right")]
    sums = np.append(0, values.cumsum())[places.searchsorted(places - lags[:, None])]
    return np.array([_centred(window, steps, subjects) for window in sums[:-1] - sums[1:]])


def _scores(causes: np.ndarray, values: np.ndarray, subjects: np.ndarray) -> np.ndarray:
    """`[cause]`: the size of its covariance with `values`, in standard errors over subjects."""
    by_subject = np.array([np.bincount(subjects, cause * values) for cause in causes])
    return np.abs(by_subject.sum(axis=1)) / np.maximum(np.linalg.norm(by_subject, axis=1), 1e-6)


def _centred(values: np.ndarray, *groupings: np.ndarray) -> np.ndarray:
    for groups in groupings:
        values = values - (np.bincount(groups, values) / np.maximum(np.bincount(groups), 1))[groups]
    return values
