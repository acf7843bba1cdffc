"""Means over independent runs, and rates fitted to them, with their uncertainty."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy import special

if TYPE_CHECKING:
    from posterity.report.curves import Band


class Mean(NamedTuple):
    """With a 95% confidence interval. One run gives NaN for all but the mean."""

    mean: np.ndarray
    se: np.ndarray
    low: np.ndarray
    high: np.ndarray


def mean_over_runs(values: np.ndarray) -> Mean:
    """Over the first axis."""
    runs, mean = len(values), values.mean(axis=0)
    with np.errstate(invalid="ignore"):  # an infinite mean has no spread
        se = values.std(axis=0, ddof=1) / np.sqrt(runs) if runs > 1 else mean * np.nan
    margin = special.stdtrit(runs - 1, 0.975) * se
    return Mean(mean, se, mean - margin, mean + margin)


def mean_band(curves: np.ndarray) -> "Band":
    """For a plot."""
    from posterity.report.curves import Band

    mean, _, low, high = mean_over_runs(curves)
    return Band(mean, low, high)


class Rate(NamedTuple):
    slope: float
    se: float


def fitted_rate(times: np.ndarray, curves: np.ndarray) -> Rate:
    """The slope of log mean(`curves[run, time]`) on log time. NaN if the mean touches 0.

    Points on one curve are far from independent, so the standard error comes from the spread
    between runs, by the delta method, and not from the regression's residuals.
    """
    mean = curves.mean(axis=0)
    if np.ptp(times) == 0 or not (np.isfinite(mean) & (mean > 0)).all():
        return Rate(np.nan, np.nan)
    centred = np.log(times) - np.log(times).mean()
    weights = centred / (centred @ centred)
    return Rate(float(weights @ np.log(mean)), float(mean_over_runs(curves @ (weights / mean)).se))
