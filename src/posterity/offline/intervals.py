"""95% confidence intervals for values and gains, or the reason why a log cannot support one."""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from posterity.io.logs.labels import text_of
from posterity.offline.evaluation import Valuation
from posterity.offline.evidence import Evidence

# Folds share their training rows, and a state's value rests on few rows. Neither shows in the
# standard error, and without this factor a gain's coverage falls as low as 77%.
ALLOWANCE = 1.5
LEAST_ROWS = 20
MOST_UNKNOWN = 0.05


class Interval(NamedTuple):
    estimate: float
    low: float
    high: float


def reason_to_withhold(evidence: Evidence, valuation: Valuation) -> str | None:
    log = evidence.log
    if len(log) < LEAST_ROWS:
        return f"An interval needs at least {LEAST_ROWS} steps, and the log has {len(log)}."
    if not log.reward.any():
        return (
            "Every reward used is 0. If the outcome is on each subject's last row, mark that row "
            "in a terminated column; under a horizon, also make the step part of the state."
        )
    if (chance := valuation.unknown.sum()) > MOST_UNKNOWN:
        worst = valuation.unknown.argmax()
        remedy = (
            "The policy takes an action never tried there, or never ends from there. Collect"
            if log.visits[worst].any()
            else "If episodes end there, name it as terminal; if not, use fewer states or collect"
        )
        return (
            f"There is a {min(chance, 1):.0%} chance of reaching a point beyond which the log "
            f"shows too little, most of all in state {text_of(log.space.states[worst])}. "
            f"{remedy} more data."
        )
    if (most := valuation.leverage.max()) > 1:
        state = text_of(log.space.states[log.state[valuation.leverage.argmax()]])
        return (
            f"The objective looks further ahead than the log can support: one row in state {state} "
            f"would stand for {most:,.1f} steps. Look less far ahead, collect more data, or state "
            "a model."
        )
    return None


def value_interval(evidence: Evidence, valuation: Valuation, allowance: float) -> Interval:
    worst, best = evidence.value_limits()
    lowest, highest = valuation.surprises
    reach = _typical(evidence, valuation.leverage)
    low, high = _limits(
        evidence,
        allowance * _standard_error(valuation.unit_influence),
        (-lowest * reach, highest * reach),
        valuation.unknown.sum(),
    )
    value = min(max(valuation.value, worst), best)
    return Interval(value, max(value - low, worst), min(value + high, best))


def gain_interval(evidence: Evidence, new: Valuation, current: Valuation) -> Interval:
    """Paired: a row that both policies rest on equally adds no doubt to their difference."""
    lowest, highest = new.surprises
    shift = new.leverage - current.leverage
    more, less = (_typical(evidence, np.maximum(sign * shift, 0)) for sign in (1, -1))
    low, high = _limits(
        evidence,
        ALLOWANCE * _standard_error(new.unit_influence - current.unit_influence),
        (max(-lowest * more, highest * less), max(highest * more, -lowest * less)),
        new.unknown.sum() + current.unknown.sum(),
    )
    gain, rounding = new.value - current.value, 1e-9 * max(map(abs, evidence.value_range()))
    return Interval(gain, gain - low - rounding, gain + high + rounding)


def _standard_error(unit_influence: np.ndarray) -> float:
    return math.sqrt(len(unit_influence) * unit_influence.var(ddof=1))


def _typical(evidence: Evidence, leverage: np.ndarray) -> float:
    """A geometric mean, in which each state counts by its rows and each row by its leverage.

    Were states to count by occupancy, a few that happen to loop in the log would take over.
    """
    rows = leverage > 0
    if not rows.any():
        return 0.0
    state, totals = evidence.log.state[rows], evidence.by_state(leverage)
    weights = leverage[rows] / totals[state] * evidence.log.visits.sum(axis=1)[state]
    return math.exp(np.average(np.log(leverage[rows]), weights=weights))


def _limits(
    evidence: Evidence, error: float, jolts: tuple[float, float], unknown: float
) -> list[float]:
    """The distances to the lower and upper limits, as in a score interval for a count.

    If the truth lies d away because the log has too few rare events, each moving the estimate by
    a jolt, then the variance is error² + d · jolt. So solve d = t √(error² + d · jolt).
    """
    t = float(special.stdtrit(evidence.units - 1, 0.975))
    doubt = unknown * np.ptp(evidence.value_range()) / 2
    return [
        float(t**2 * jolt / 2 + math.hypot(t**2 * jolt / 2, t * error) + doubt) for jolt in jolts
    ]
