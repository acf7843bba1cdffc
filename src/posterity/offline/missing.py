"""Missing outcomes and dropout: how many followed each action, and how much they could matter."""

from typing import Any

import numpy as np
from scipy import special

from posterity.io.logs.labels import text_of
from posterity.io.logs.reader import Dataset
from posterity.io.logs.steps import is_known
from posterity.mdp.trajectories import Trajectories
from posterity.offline.estimator import Estimate

_LEVEL = 0.05  # of the test that actions lose different shares of their outcomes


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
    overall = _significant_excess(
        *(x.sum(axis=0, keepdims=True) for x in (surplus, variance, decisions))
    )
    return np.maximum(overall, _significant_excess(surplus, variance, decisions))


def _significant_excess(surplus: np.ndarray, variance: np.ndarray, size: np.ndarray) -> np.ndarray:
    is_tested = variance > 0
    tests = max(is_tested.sum() - is_tested.any(axis=1).sum(), 1)
    differs = surplus**2 > special.chdtri(1, _LEVEL / tests) * np.where(is_tested, variance, np.inf)
    rates = surplus / np.maximum(size, 1)
    least = np.where(size > 0, rates, np.inf).min(axis=1, keepdims=True)
    return np.where(differs.any(axis=1, keepdims=True) & (size > 0), rates - least, 0.0)


def doubt_from_losses(
    gain: Estimate, shift: np.ndarray, excess: np.ndarray, residuals: tuple[float, float]
) -> list[str]:
    """Why a gain's sign is in doubt, if the excess of lost outcomes could account for it.

    The excess is given the worst outcome seen where that harms the side which is ahead, and the
    best where it helps the other: the bounds of Horowitz and Manski (2000), on the excess alone.

    Args:
        shift: each row's weight in the gain.
        excess: for each row, that of its state and action.
        residuals: how far below and above its expectation an outcome can be.
    """
    if not (gain.low > 0 or gain.high < 0):
        return []
    shift, margin = (shift, gain.low) if gain.low > 0 else (-shift, -gain.high)
    if excess @ np.maximum(-residuals[0] * shift, -residuals[1] * shift) < margin:
        return []
    return [
        "Some actions lose more of their outcomes than others, by up to "
        f"{100 * excess.max():.0f} percentage points, and the lost outcomes could account for the "
        "difference."
    ]
