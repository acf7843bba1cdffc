"""Whether a continuous model fits its log. If not, its intervals mean nothing."""

import itertools

import numpy as np
from scipy import special

from posterity.mdp.continuous import Chooser, Simulator, rollout
from posterity.offline.log import ContinuousLog
from posterity.offline.model_checks import Check
from posterity.posteriors.conjugate import Moments

_MOST_ROWS = 20_000
_MOST_CURVED = 12  # columns whose products are all tried
_LEVEL = 0.001
_MATERIAL = 0.02  # of the residual variance: a large log shows up faults that change nothing
_FEWEST_EPISODES = 10
_PATHS = 4000


def check_curvature(log: ContinuousLog, residuals: np.ndarray, name: str) -> Check:
    """Do the state, the action and their squares and products explain what the model left?"""
    seen = log.transitions
    rows = np.arange(seen.size)[:: -(-seen.size // _MOST_ROWS)]
    plain = _standardised(np.column_stack([log.space.codes[seen.actions[rows]], seen.states[rows]]))
    pairs = itertools.combinations_with_replacement(plain.T[:_MOST_CURVED], 2)
    terms = np.column_stack([plain, *(one * other for one, other in pairs)])
    share = _unexplained(residuals[rows], terms)
    detail = (
        f"squares and products explain {share:.0%} of the noise in the {name}. Add features, or "
        "use the Gaussian process."
    )
    return Check(name, not share, True, detail if share else f"the {name} show no curvature.")


def check_memory(log: ContinuousLog, residuals: np.ndarray) -> Check:
    """Does the step before explain what the model left?"""
    seen, rows = log.transitions, np.flatnonzero(log.follows)
    rows = rows[:: max(-(-len(rows) // _MOST_ROWS), 1)]
    before = np.column_stack([seen.states[rows - 1], log.space.regressors[seen.actions[rows - 1]]])
    present = np.column_stack([seen.states[rows], log.space.regressors[seen.actions[rows]]])
    share = _unexplained(residuals[rows], before, present)
    detail = f"the step before explains {share:.0%} of the noise in the dynamics. Add a lag."
    return Check("memory", not share, True, detail if share else "earlier steps add nothing.")


def check_practice(log: ContinuousLog, model: Simulator, practice: Chooser, steps: int) -> Check:
    """Does current practice earn in the model what it earned in the log, over its first steps?"""
    firsts, seen = log.firsts, log.transitions
    if len(firsts) < _FEWEST_EPISODES:
        return Check("practice", False, False, "too few episodes to compare totals with the log's.")
    breaks = np.append(np.flatnonzero(~log.follows), seen.size)
    lengths = np.minimum(breaks[breaks.searchsorted(firsts, "right")] - firsts, steps)
    running = np.append(0, seen.rewards.cumsum())
    earned, steps = running[firsts + lengths] - running[firsts], lengths.max()
    simulated, alive = np.zeros((2, steps + 1))
    for stage, (step, is_live) in enumerate(rollout(model, practice, _PATHS, steps, 0)):
        simulated[stage], alive[stage] = np.mean(step.rewards * is_live), is_live.mean()
    # An episode that was cut short is excused what the model's live ones go on to earn.
    to_come = simulated[::-1].cumsum()[::-1] / np.maximum(alive, 1 / _PATHS)
    expected = to_come[0] - np.where(seen.terminated[firsts + lengths - 1], 0, to_come[lengths])
    misses = earned - expected
    error = misses.std(ddof=1) * np.sqrt(1 / len(misses) + 1 / _PATHS)
    limit = special.stdtrit(len(misses) - 1, 1 - _LEVEL / 2) * error
    detail = (
        f"in its first steps current practice earned {earned.mean():.4g} an episode, and earns "
        f"{expected.mean():.4g} in the model."
    )
    passed = abs(misses.mean()) <= max(limit, _MATERIAL * np.abs(earned).mean())
    return Check("practice", bool(passed), True, detail)


def _standardised(columns: np.ndarray) -> np.ndarray:
    moments = Moments.of(columns)
    return (columns - moments.mean) / moments.scales()


def _unexplained(
    residuals: np.ndarray, terms: np.ndarray, given: np.ndarray | None = None
) -> float:
    """The most that `terms` explain of any target beyond `given`, or 0 if that is not convincing.

    It is a score test that allows unequal variances (Wooldridge 1990).
    """
    seen = ~np.isnan(residuals[:, 0])
    if seen.sum() < 2 * terms.shape[1]:
        return 0.0
    known = np.ones((seen.sum(), 1))
    if given is not None:
        known = np.hstack([known, _standardised(given[seen])])
    both = _standardised(np.hstack([residuals, terms])[seen])
    both -= known @ np.linalg.lstsq(known, both, rcond=1e-9)[0]
    targets, terms = np.hsplit(both, [residuals.shape[1]])
    axes, strengths, _ = np.linalg.svd(terms, full_matrices=False)
    axes, shares = axes[:, strengths > 1e-6 * np.sqrt(len(terms))], [0.0]
    for target in targets.T[targets.std(axis=0) > 1e-6] if axes.size else ():
        scores = axes * target[:, None]
        statistic = scores.sum(axis=0) @ np.linalg.lstsq(scores, np.ones(len(scores)))[0]
        share = (np.sum(scores.sum(axis=0) ** 2) / (target @ target)) - axes.shape[1] / len(axes)
        if (
            special.chdtrc(axes.shape[1], statistic) < _LEVEL / targets.shape[1]
            and share > _MATERIAL
        ):
            shares.append(float(share))
    return max(shares)
