"""Statistics over runs: the interquartile mean, paired tests, and the time to learn."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from posterity._core.randomness import stream
from posterity.inference.estimates import mean_over_runs

LEVEL = 0.05
LEAST_RUNS = 8  # with fewer, a bootstrap interval covers far less often than it says
_RESAMPLES = 2000
_CELLS = 100_000  # that are resampled at once


class Summary(NamedTuple):
    """With a 95% interval, which is NaN where there are too few runs."""

    centre: float
    low: float
    high: float


def interquartile_mean(totals: np.ndarray, scale: np.ndarray | None = None) -> Summary:
    """The mean of the middle half of `totals[run]`, or of `totals[run, environment]` pooled.

    Each environment's totals are divided by the mean of its `scale`, if that is given. Runs are
    resampled whole, since run k has the same random numbers for every agent and environment.
    """
    totals = totals.reshape(len(totals), -1)

    def of_runs(chosen: np.ndarray) -> np.ndarray:
        values = totals[chosen]
        if scale is not None:
            with np.errstate(divide="ignore", invalid="ignore"):  # a resample may hold only zeros
                values = values / scale[chosen].mean(axis=1, keepdims=True)
        values = np.sort(values.reshape(len(chosen), -1))
        quarter = values.shape[1] // 4
        return values[:, quarter : values.shape[1] - quarter].mean(axis=1)

    return bootstrap(of_runs, len(totals), totals.size)


def bootstrap(statistic: Callable[[np.ndarray], np.ndarray], runs: int, cells: int) -> Summary:
    """The expanded percentile interval (Hesterberg 2015), which allows for few runs.

    `statistic` takes the runs' numbers, `[resample, run]`. One resample copies `cells` numbers.
    """
    centre = float(statistic(np.arange(runs)[None])[0])
    if runs < LEAST_RUNS:
        return Summary(centre, math.nan, math.nan)
    at_once = max(1, _CELLS // cells)
    rng, sizes = stream(0), np.diff([*range(0, _RESAMPLES, at_once), _RESAMPLES])
    values = np.concatenate([statistic(rng.integers(runs, size=(size, runs))) for size in sizes])
    tail = special.ndtr(math.sqrt(runs / (runs - 1)) * special.stdtrit(runs - 1, LEVEL / 2))
    low, high = np.quantile(values, [tail, 1 - tail], method="inverted_cdf")
    return Summary(centre, float(low), float(high))


def paired_p(first: np.ndarray, second: np.ndarray) -> float:
    """The two-sided p of a paired t test, but never below 2 / 4ⁿ for n runs.

    Runs often either succeed or stick. That is the chance that one agent sticks in every run and
    the other in none, if both toss a coin. A t test alone takes it for overwhelming evidence.
    """
    if len(first) < 2:
        return math.nan
    differences = np.where(np.isclose(first, second, rtol=1e-9, atol=0), 0, first - second)
    mean, se, _, _ = mean_over_runs(differences)
    by_t = 2 * special.stdtr(len(first) - 1, -abs(mean) / se) if se else mean == 0
    return max(float(by_t), 2 * 0.25 ** len(first))


def holm(p: np.ndarray) -> np.ndarray:
    """Holm's (1979) adjusted p-values, which hold under any dependence. NaN is no test."""
    order = np.argsort(p)[: np.isfinite(p).sum()]
    adjusted = np.full(len(p), np.nan)
    adjusted[order] = np.maximum.accumulate(p[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return adjusted


class Crossings(NamedTuple):
    """For each run, a step and the bounds that the checkpoints set on it. All may be infinite."""

    step: np.ndarray  # interpolated; NaN if no checkpoint was early enough to see it
    earliest: np.ndarray
    latest: np.ndarray

    def median(self) -> Summary:
        """Its interval holds wherever within its bounds each run's step lies."""
        centre = median(np.where(np.isnan(self.step), -np.inf, self.step)).centre
        low, high = median(self.earliest).low, median(self.latest).high
        return Summary(centre if centre > 0 else math.nan, low, high)


def last_crossings(times: np.ndarray, curves: np.ndarray, level: float, sums: bool) -> Crossings:
    """When each of `curves[run, time]` falls to `level` for good, or with `sums` its average does.

    A sum never falls, so it bounds the average between two checkpoints too.
    """
    excess, before = curves - level * (times if sums else 1), np.append(0, times[:-1])
    is_over = excess > 0
    if sums:
        cleared = curves / level  # the step by which the average has fallen, if no more is added
        earliest = np.where(is_over, cleared, 1).max(axis=1)
        latest = np.where(cleared > before, cleared, 1).max(axis=1).clip(min=1)
    else:
        earliest = np.where(is_over, times, 1).max(axis=1)
        latest = np.where(is_over, np.append(times[1:], 0), times[0]).max(axis=1)
    step = np.where(latest > 1, np.nan, 1)
    for run in np.flatnonzero(is_over.any(axis=1)):
        last = np.flatnonzero(is_over[run])[-1]
        around = slice(last, last + 2)
        step[run] = np.interp(0, -excess[run, around], times[around], right=np.inf)
    return Crossings(step, *(np.where(np.isinf(step), np.inf, end) for end in (earliest, latest)))


def median(values: np.ndarray) -> Summary:
    """With an interval between order statistics, so that values may be infinite."""
    ordered, runs = np.sort(values), len(values)
    centre = float(ordered[(runs - 1) // 2] + ordered[runs // 2]) / 2
    outside = int((special.bdtr(np.arange(runs), runs, 0.5) <= LEVEL / 2).sum())
    if not outside:
        return Summary(centre, math.nan, math.nan)
    return Summary(centre, float(ordered[outside - 1]), float(ordered[-outside]))
