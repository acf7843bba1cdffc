"""Intervals from scores, or the reason why the data support none.

For a policy fixed in advance this is a t interval with a cluster-robust variance. A policy that
was chosen from the data needs more. Each fold's policy depends on the other folds' outcomes, so
the folds' scores are correlated, and the usual variance is too small (Bengio and Grandvalet 2004).
The missing term is the variance of the scores' random part, which shows in the difference between
two policies that were learned on disjoint halves of the clusters.

That error is lopsided. A fold that looks good for a rule has, by being left out, made the rule
less likely to be learned, so the estimate has a long lower tail; and the final policy learns from
more rows than any fold's. The upper end therefore gets more of the term than the lower end.

The same correlation arises through the value function, and can at most double the variance. Without
a horizon the estimate leans on that function most, so the variance is doubled there. So it is for a
fixed policy whose weights forget their past, which has no other term to cover it. Where a
randomised log shows that actions do not move the state, less rests on that function, and the
variance grows only by half.

Estimated propensities and values miss some of the same detail, which leaves a share of the
confounding that they removed. So one limit moves by such a share, against that confounding.

A fixed policy may lead to states that the log has fewer of. If its weights forget their past, the
value function says what those are worth, and it pulls the estimate towards the behaviour policy's.
A log that lacks the policy's rare, large outcomes does the same, and has a small variance too. So
the interval reaches further on the other side. For one that leads further, see `extrapolation`.

These are arguments checked by simulation, in benchmarks/covariates.py, and no theorems.
"""

import math

import numpy as np
from scipy.special import stdtrit

from posterity.offline.covariates.panel import Panel
from posterity.offline.covariates.scores import Scores
from posterity.offline.estimator import Estimate

LEAST_CLUSTERS = 10
LEAST_EVENTS = 10  # rewards that differ from the commonest
MOST_UNSUPPORTED = 0.1
CONFOUNDING_LEFT = 0.1
SHRINKAGE = 0.6  # standard errors
INSTABILITY_BELOW, INSTABILITY_ABOVE = 0.5, 0.65


def variance(totals: np.ndarray, episodes: np.ndarray) -> float:
    """The cluster-robust variance of the ratio of two sums over clusters."""
    residuals = totals - episodes * (totals.sum() / episodes.sum())
    return float(residuals @ residuals / episodes.sum() ** 2 * len(totals) / (len(totals) - 1))


def interval(panel: Panel, scores: Scores, baseline: Scores | None = None) -> Estimate:
    """The interval for a policy's value, or for its gain over a baseline."""
    sides = [scores] if baseline is None else [scores, baseline]
    for side in sides:
        if reason := reason_against_policy(side):
            return Estimate.withheld(reason)
    totals, instability = scores.totals, scores.instability
    below = INSTABILITY_BELOW if instability.any() else INSTABILITY_ABOVE
    above = INSTABILITY_ABOVE if instability.any() else INSTABILITY_BELOW
    if baseline is not None:
        totals, instability = totals - baseline.totals, instability - baseline.instability
        if scores.instability.any() and baseline.instability.any():
            below = above = (below + above) / 2
    estimate = float(totals.sum() / scores.episodes.sum())
    fixed, chosen = variance(totals, scores.episodes), variance(instability, scores.episodes)
    t = float(stdtrit(min(side.effective_clusters for side in sides) - 1, 0.975))
    forgets = min(side.memory for side in sides) < 1
    if panel.horizon is None:
        fixed *= 2
    elif forgets and not chosen:
        fixed *= 1.5 if panel.has_outside_states else 2
    bias = CONFOUNDING_LEFT * (scores.confounding - (baseline.confounding if baseline else 0))
    extrapolated = scores.extrapolated - (baseline.extrapolated if baseline else 0)
    hidden = math.copysign(min(abs(extrapolated), SHRINKAGE * fixed**0.5), extrapolated)
    down = t * (fixed + below * chosen) ** 0.5 + max(bias, 0) + max(-hidden, 0)
    up = t * (fixed + above * chosen) ** 0.5 + max(-bias, 0) + max(hidden, 0)
    return Estimate(estimate, estimate - down, estimate + up)


def reason_against_log(panel: Panel) -> str | None:
    """Why this log can support no value at all, if so."""
    if (clusters := panel.clusters.max() + 1) < LEAST_CLUSTERS:
        return (
            f"An interval needs at least {LEAST_CLUSTERS} independent subjects or clusters, "
            f"and the log has {clusters}."
        )
    observed = panel.weights > 0
    rewards = panel.rewards[observed]
    if (events := np.count_nonzero(rewards != np.median(rewards))) < LEAST_EVENTS:
        return (
            f"All but {events} of the rewards are equal. An interval needs at least "
            f"{LEAST_EVENTS} that differ from the rest."
        )
    horizon, endings = panel.horizon, np.count_nonzero(observed & (panel.decay == 0))
    if horizon is None and panel.discount == 1 and endings < LEAST_CLUSTERS:
        return (
            f"Only {endings} episodes are seen to end, so the log cannot show the total reward "
            "until the end. Use a horizon or a discount."
        )
    if horizon is None and (chance := _chance_of_leaving(panel)) > MOST_UNSUPPORTED:
        return (
            f"In about {chance:.0%} of episodes, follow-up stops in a state beyond the range of "
            "those that have a next step. The log cannot show what follows there. Use a horizon."
        )
    if horizon is not None and (longest := panel.steps[observed].max() + 1) < horizon:
        is_cut = np.roll(panel.first, -1) & ~observed
        if (panel.steps[is_cut] >= longest).any():
            return (
                f"Follow-up stops after {longest + 1} steps, so the log cannot show a horizon of "
                f"{horizon}. Use a horizon of at most {longest + 1}."
            )
    return None


def _chance_of_leaving(panel: Panel) -> float:
    """The discounted share of episodes cut short outside the range of the whole steps' states."""
    seen, is_cut = panel.states[panel.weights > 0], np.roll(panel.first, -1) & (panel.weights == 0)
    last = panel.states[is_cut]
    is_outside = ((last < np.fmin.reduce(seen)) | (last > np.fmax.reduce(seen))).any(axis=1)
    return float(is_outside @ panel.discount ** panel.steps[is_cut] / panel.first.sum())


def reason_against_policy(scores: Scores) -> str | None:
    """Why the log cannot support this policy's value, if so."""
    if scores.unsupported > MOST_UNSUPPORTED:
        return (
            f"In {scores.unsupported:.0%} of decisions the policy takes an action that the log "
            "almost never took in such a state, so the log cannot show what would follow."
        )
    if scores.effective_clusters < LEAST_CLUSTERS - 1:
        return (
            "Too few subjects or clusters acted as this policy would. After weighting, they are "
            f"worth {scores.effective_clusters:.0f}, and an interval needs about {LEAST_CLUSTERS}."
        )
    return scores.too_far
