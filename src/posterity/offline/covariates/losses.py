"""Weights for steps that the log lost: to missing outcomes, to dropout, and to censoring.

Each whole step is weighted by the inverse of its probability of being seen (Robins, Rotnitzky and
Zhao 1995), so that it stands for the like steps that were not.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import expit

from posterity._core.errors import InputError, positive_number
from posterity.offline.covariates.features import Design
from posterity.offline.covariates.panel import Panel, accumulate, previous, training_rows
from posterity.offline.covariates.regression import fit_logistic, strong_terms
from posterity.offline.covariates.scores import Scores
from posterity.offline.estimator import Allowance
from posterity.offline.missing import allowance_for_losses, weighted_excess_loss

_LEAST_SEEN = 0.05  # a floor on the probability, which bounds the weights
_LEAST_LOST = 10  # with fewer, an action's losses are not modelled on the covariates
_LEAST_FOLLOWED = 0.1  # of each stratum, up to the time to which survival is restricted
_USUALLY_FOLLOWED = 0.5  # of each arm, up to the default time
_STRATUM, _MOST_STRATA = 60, 20  # the least subjects in one; and how many an arm may have


def loss_weights(panel: Panel, design: Design, ends: np.ndarray) -> np.ndarray:
    """`[row]`, where `ends` marks the steps after which nothing can follow.

    An ending needs no next state, so it is never lost to dropout, and only the others stand for
    those that are. Otherwise the risk of ending would be overstated.
    """
    is_whole, acted = panel.weights > 0, panel.actions >= 0
    leaves = np.roll(panel.first, -1) & ~ends & ~is_whole
    counted = np.ones(len(panel), bool) if panel.horizon else _before_the_end(panel, ends, leaves)
    staying = _inverse_probabilities(panel, design, counted & acted & ~ends, ~leaves)
    seeing = _inverse_probabilities(panel, design, counted & ~leaves, is_whole)
    weights = (counted & is_whole) * staying * seeing
    if panel.horizon is None:  # the steps that remain are evidence on the same process
        return weights
    earlier = accumulate(1.0 * panel.first, previous(staying, panel.first))
    since_last = np.where(panel.first | ends, 1, np.diff(panel.steps, prepend=0))
    return weights * np.minimum(earlier, _LEAST_SEEN**-2) * since_last


def _before_the_end(panel: Panel, ends: np.ndarray, leaves: np.ndarray) -> np.ndarray:
    """Where follow-up stops for all, only endings are whole steps, so they are left out too."""
    goes_on = (panel.weights > 0) & ~ends
    is_late = panel.steps > panel.steps[goes_on].max(initial=-1)
    if not (is_late.any() and goes_on.any()) or leaves[is_late].mean() < goes_on.mean() / 2:
        return np.ones(len(panel), bool)
    return ~is_late


def _inverse_probabilities(
    panel: Panel, design: Design, at_risk: np.ndarray, is_seen: np.ndarray
) -> np.ndarray:
    """By a logistic regression for each action, scaled to count that action's rows exactly."""
    weights = np.ones(len(panel))
    groups = np.where(panel.choice, panel.actions, -1)
    for group in np.unique(groups[at_risk & ~is_seen]):
        rows = at_risk & (groups == group)
        seen = rows & is_seen
        if min(seen.sum(), (rows & ~is_seen).sum()) >= _LEAST_LOST:
            train = training_rows(panel, rows)
            terms = fit_logistic(design.basis, design.values.take(train, axis=1), is_seen[train])
            weights[seen] = 1 / expit(terms.predict(design.values)[0][seen]).clip(_LEAST_SEEN)
        weights[seen] *= rows.sum() / (weights[seen].sum() or 1)
    return weights


def allowance(
    panel: Panel, is_lost: np.ndarray, taken: np.ndarray, policy: Scores, baseline: Scores | None
) -> Allowance:
    """As for finite states, with a stratum for each pair of actions that the two sides take."""
    count, rows = panel.action_count, panel.choice & (is_lost | (panel.weights > 0))
    keys, shift = policy.actions, policy.weights
    if baseline is not None:
        keys, shift = keys * (count + 1) + baseline.actions, shift - baseline.weights
    strata, actions = np.unique(keys[rows], return_inverse=True)[1], panel.actions[rows]
    excess = weighted_excess_loss(strata, actions, count, taken[rows], is_lost[rows])
    shifts = np.bincount(strata * count + actions, shift[rows], excess.size) / policy.episodes.sum()
    errors = policy.errors[panel.weights > 0]
    return allowance_for_losses(shifts, excess.ravel(), (errors.min(), errors.max()))


def restricted_survival(
    panel: Panel, design: Design, events: np.ndarray, limit: float | None, costs: bool
) -> tuple[Panel, dict[str, Any]]:
    """The panel with min(time, limit) as its reward, whose mean is the restricted mean survival.

    That is known for a subject who had the event or was followed up to the limit. Those stand for
    the others by the Kaplan–Meier estimate of staying uncensored (Tian, Zhao and Wei 2014), among
    the subjects of their arm with a like risk of censoring. With costs the times come negated, and
    so does the reward.
    """
    is_timed = panel.weights > 0
    sign = -1.0 if costs else 1.0
    times = sign * panel.outcomes
    if (times[is_timed] < 0).any():
        raise InputError("With an event, the reward is the time to it, which cannot be negative.")
    arms = [
        np.flatnonzero(is_timed & (panel.actions == action))
        for action in np.unique(panel.actions[is_timed])
    ]

    def followed_until(share: float, groups: list[np.ndarray]) -> float:
        curves = (_uncensored(times[rows], events[rows]) for rows in groups)
        ends = (at[np.argmax(curve < share)] for at, curve in curves if curve[-1] < share)
        return float(min(ends, default=times[is_timed].max()))

    is_default = limit is None
    if limit is None:
        limit = followed_until(_USUALLY_FOLLOWED, arms)
    else:
        limit = positive_number("restricted_to", limit)
    strata = [rows for arm in arms for rows in _strata(design, arm, times, events, limit)]
    most = followed_until(_LEAST_FOLLOWED, strata)
    if is_default:
        limit = _rounded_down(min(limit, most))
    elif limit > most:
        raise InputError(
            f"Too few subjects were followed up to {limit:g}, in some arm or at some values of the "
            f"covariates. Set restricted_to (--restricted-to) to {most:g} or less."
        )
    restricted, weights = np.minimum(times, limit), np.zeros(len(panel))
    is_known = events | (times >= limit)
    for stratum in strata:
        rows, (at, curve) = stratum[is_known[stratum]], _uncensored(times[stratum], events[stratum])
        weights[rows] = panel.weights[rows] / np.append(1, curve)[at.searchsorted(restricted[rows])]
    censored = float(1 - is_known[is_timed].mean())
    survival = {"restricted_to": limit, "censored": censored}
    return replace(panel, outcomes=sign * restricted, weights=weights), survival


def _rounded_down(time: float) -> float:
    """To two figures."""
    unit = 10.0 ** (math.floor(math.log10(time or 1)) - 1)
    return float(f"{time // unit * unit:.2g}")


def _strata(
    design: Design, arm: np.ndarray, times: np.ndarray, events: np.ndarray, limit: float
) -> list[np.ndarray]:
    """An arm's rows, in groups with a like risk of censoring before the limit.

    The risk is a regression of martingale residuals on the covariates (Therneau, Grambsch and
    Fleming 1990). Where no covariate bears on it, the arm stays whole.
    """
    ends, is_censored = np.minimum(times[arm], limit), ~events[arm] & (times[arm] < limit)
    count = min(len(arm) // _STRATUM, _MOST_STRATA)
    if count < 2 or is_censored.sum() < _LEAST_LOST:
        return [arm]
    _, place, sizes = np.unique(ends, return_inverse=True, return_counts=True)
    hazards = np.bincount(place, is_censored) / sizes[::-1].cumsum()[::-1]
    x = design.values.take(arm, axis=1)
    risks = strong_terms(design.basis, x, is_censored - hazards.cumsum()[place]).predict(x)[0]
    cuts = np.unique(np.quantile(risks, np.arange(1, count) / count, method="lower"))
    strata = cuts.searchsorted(risks)
    return [arm[strata == stratum] for stratum in np.unique(strata)]


def _uncensored(times: np.ndarray, events: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct times, and the probability of being uncensored after each. Events come first."""
    at, place, counts = np.unique(times, return_inverse=True, return_counts=True)
    censored = np.bincount(place, ~events)
    at_risk = len(times) - counts.cumsum() + censored
    return at, np.cumprod(1 - censored / np.maximum(at_risk, 1))
