"""Rewards made fit for a normal model: binary, counts, skewed, or with wild values.

A rough fit gives each row a residual and a noise scale, which may follow the mean and differ by
subject. The largest residuals are then clipped, as in one step of Huber's (1964) regression. The
share that is clipped falls as the data grow, so that in the end it is the mean that is estimated.
"""

from typing import NamedTuple

import numpy as np

CLIPPED = 0.05  # the share of residuals, up to `_PLENTY` rows
_PLENTY = 10_000
_SCALE_ROWS = 40  # that the common noise scale counts for, against a subject's own rows
_MEAN_ROWS = 5  # the same for the common mean
_RIDGE = 30.0


class Responses(NamedTuple):
    """Rewards, less their `centre` and in units of their `scale`."""

    values: np.ndarray
    noise: np.ndarray  # [row]: standard deviations
    centre: float
    scale: float


def winsorised(values: np.ndarray) -> np.ndarray:
    """With wild values drawn in. Those tied at the median, such as many zeros, set no limit."""
    ordered = np.sort(values)
    median = ordered[len(values) // 2]
    others = ordered[ordered != median]
    if len(others) < 3:
        return values
    tail = max(len(others) // 20, 1)
    low, high = min(others[tail], median), max(others[-1 - tail], median)
    return values.clip(low - (high - low), high + (high - low))


def spread(values: np.ndarray) -> float:
    """Their standard deviation, or 0 if they differ by too little to be divided by it."""
    return float(values.std()) if len(values) and np.ptp(values) > 1e-100 else 0.0


def responses(rewards: np.ndarray, terms: np.ndarray, subjects: np.ndarray) -> Responses:
    """For rewards that vary, the values `[term, row]` of some terms, and each row's subject."""
    tamed, count = winsorised(rewards), len(rewards)
    centre, scale = float(tamed.mean()), float(tamed.std())
    tamed, rows = (tamed - centre) / scale, np.bincount(subjects)

    inverse = np.linalg.inv(terms @ terms.T + _RIDGE * np.eye(len(terms)))
    fitted = inverse @ (terms @ tamed) @ terms
    fitted += (np.bincount(subjects, tamed - fitted) / (rows + _MEAN_ROWS))[subjects]
    spent = len(terms) - _RIDGE * np.trace(inverse) + (rows / (rows + _MEAN_ROWS)).sum()

    noise = _noise_shape(np.abs(tamed - fitted), fitted, subjects)
    residuals = ((rewards - centre) / scale - fitted) / noise
    untied = np.abs(residuals[rewards != np.median(rewards)])
    share = CLIPPED * min(1, np.sqrt(_PLENTY / count))
    limit = np.quantile(untied, 1 - share, method="lower")
    limit = max(limit, 1.5 * np.std((tamed - fitted) / noise))
    clipped = residuals.clip(-limit, limit)
    clipped = (clipped - clipped.mean()) / np.mean(clipped == residuals)
    variance = (clipped @ clipped + 2) / (max(count - spent, 0) + 2)
    return Responses(fitted + noise * clipped, noise * np.sqrt(variance), centre, scale)


def _noise_shape(sizes: np.ndarray, fitted: np.ndarray, subjects: np.ndarray) -> np.ndarray:
    """Each row's noise relative to the average: linear in the mean, times a factor by subject."""
    sizes, fitted = sizes / sizes.mean(), fitted - fitted.mean()
    shape = (1 + fitted * (fitted @ sizes) / (fitted @ fitted + _RIDGE)).clip(0.5, 3)
    totals = np.bincount(subjects, sizes / shape) + _SCALE_ROWS
    return shape * (totals / (np.bincount(subjects) + _SCALE_ROWS))[subjects]
