"""Missing outcomes and dropout: how many followed each action, and how much they could matter."""

from typing import Any

import numpy as np
from scipy import special

from posterity.io.logs.labels import text_of
from posterity.io.logs.reader import Dataset
from posterity.io.logs.steps import is_known
from posterity.mdp.trajectories import Trajectories
from posterity.offline.estimator import Allowance

# Of the tests that actions lose different shares of their outcomes.
_LEVEL_OVERALL, _LEVEL_WITHIN = 0.05, 0.01


def lost_decisions(data: Dataset) -> Trajectories:
    """The decisions whose reward is missing, or after which the subject dropped out.

    A row at the last step that anyone reached is the end of follow-up, and is no loss.
    """
    rows, reached = data.incomplete, data.trajectories.steps
    assert rows.steps is not None
    assert reached is not None
    lacks_outcome = np.isnan(rows.rewards) | ~(rows.terminated | is_known(rows.next_states))
    is_end_of_follow_up = ~rows.terminated & (rows.steps > reached.max())
    return rows.rows(lacks_outcome & ~is_end_of_follow_up)


def losses_by_action(data: Dataset) -> dict[str, dict[str, Any]]:
    """For each action, its decisions, and how many lack a reward or were followed by dropout."""
    lost, actions = lost_decisions(data), data.trajectories.space.actions
    lacks_reward = np.isnan(lost.rewards)
    complete, missing, dropout = (
        np.bincount(taken, minlength=len(actions)).tolist()
        for taken in (
            data.choices().actions,
            *(lost.actions[x] for x in (lacks_reward, ~lacks_reward)),
        )
    )
    return {
        text_of(action): {"decisions": seen + lacking + left, "missing": lacking, "dropout": left}
        for action, seen, lacking, left in zip(actions, complete, missing, dropout, strict=True)
    }


def excess_loss(complete: np.ndarray, lost: np.ndarray) -> np.ndarray:
    """`[stratum, a]`: the share of outcomes lost beyond that of the action which loses least.

    The arguments count decisions by stratum and action. The excess is 0 unless the actions differ
    by more than chance: over all strata (Mantel and Haenszel 1959), or within one.
    """
    decisions = complete + lost
    totals = np.maximum(decisions.sum(axis=1, keepdims=True), 1)
    rate = lost.sum(axis=1, keepdims=True) / totals
    surplus = lost - rate * decisions
    variance = rate * (1 - rate) * decisions * (1 - decisions / totals)
    overall = (x.sum(axis=0, keepdims=True) for x in (surplus, variance, decisions))
    return np.maximum(
        _significant_excess(_LEVEL_OVERALL, *overall),
        _significant_excess(_LEVEL_WITHIN, surplus, variance, decisions),
    )


def weighted_excess_loss(
    strata: np.ndarray, actions: np.ndarray, count: int, taken: np.ndarray, is_lost: np.ndarray
) -> np.ndarray:
    """As `excess_loss`, from rows that are weighted by 1 / the propensity of the action `taken`.

    Otherwise a covariate that bears on both the action and the loss would pass for a difference
    between the actions. `count` is the number of actions.
    """
    cells, size = strata * count + actions, (strata.max(initial=0) + 1) * count
    totals, squares, lost = (
        np.bincount(cells, values, size) for values in (1 / taken, taken**-2.0, is_lost / taken)
    )
    scale = totals / np.where(squares > 0, squares, 1)  # to the effective sample size
    return excess_loss(*((x * scale).reshape(-1, count) for x in (totals - lost, lost)))


def _significant_excess(
    level: float, surplus: np.ndarray, variance: np.ndarray, size: np.ndarray
) -> np.ndarray:
    """By a Poisson deviance, since χ² would take one loss after a rare action for proof."""
    is_tested = variance > 0
    tests = max(is_tested.sum() - is_tested.any(axis=1).sum(), 1)
    deviance = 2 * special.kl_div(variance + np.abs(surplus), variance)
    differs = is_tested & (deviance > special.chdtri(1, level / tests))
    rates = surplus / np.maximum(size, 1)
    least = np.where(size > 0, rates, np.inf).min(axis=1, keepdims=True)
    return np.where(differs.any(axis=1, keepdims=True) & (size > 0), rates - least, 0.0)


def allowance_for_losses(
    shift: np.ndarray, excess: np.ndarray, residuals: tuple[float, float]
) -> Allowance:
    """The bounds of Horowitz and Manski (2000), on the excess of lost outcomes alone.

    At one limit the excess has the worst outcome seen wherever it adds to the estimate, and the
    best wherever it takes from it. At the other limit it is the reverse.

    Args:
        shift: the weight in the estimate of each row, or of each stratum and action.
        excess: for each of those, as from `excess_loss`.
        residuals: how far below and above its expectation an outcome can be.
    """
    moves = np.multiply.outer(residuals, shift * excess)
    below, above = -moves.min(axis=0).sum(), moves.max(axis=0).sum()
    return Allowance(float(excess.max()), float(below), float(above))
