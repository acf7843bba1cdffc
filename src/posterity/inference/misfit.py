"""Tests of a regression model against the steps that it learned from."""

import numpy as np
from scipy import special

from posterity.mdp.trajectories import Trajectories
from posterity.posteriors.conjugate import Moments
from posterity.posteriors.linear import Linear
from posterity.posteriors.regression import RegressionPosterior
from posterity.posteriors.widened import Terms

CURVED = (
    "squares and products explain {share:.0%} of the noise in the {name}. Add features, or use "
    "the Gaussian process."
)
_EXACT = 1e-3  # a residual this small beside its target's spread is the prior's shrinkage
_MOST_ROWS = 20_000
LEVEL = 0.001
MATERIAL = 0.02  # of the residual variance: a large log shows up faults that change nothing


def misfit(posterior: RegressionPosterior) -> str | None:
    """Why a linear model is too far from its data to give values, if it is."""
    for name, prior in (("dynamics", posterior.prior), ("rewards", posterior.rewards)):
        if isinstance(prior, Linear) and name in posterior.regressed:
            share = curvature(posterior.seen, noise(posterior, name))
            if share:
                return f"The model does not fit: {CURVED.format(share=share, name=name)}"
    return None


def noise(posterior: RegressionPosterior, name: str) -> np.ndarray:
    """The residuals of the "dynamics" or the "rewards", but 0 where the fit is exact."""
    residuals, seen = posterior.residuals(name), posterior.seen
    targets = seen.rewards if name == "rewards" else seen.next_states[:, seen.space.outputs]
    return residuals * (np.nanstd(residuals, axis=0) > _EXACT * np.nanstd(targets, axis=0))


def curvature(steps: Trajectories, residuals: np.ndarray) -> float:
    """What the state, the action and their squares and products explain, as in `explained`."""
    rows = np.arange(steps.size)[:: -(-steps.size // _MOST_ROWS)]
    steps = steps.rows(rows)
    return explained(residuals[rows], Terms.of(steps).curved(steps.states, steps.actions))


def _standardised(columns: np.ndarray) -> np.ndarray:
    moments = Moments.of(columns)
    return (columns - moments.mean) / moments.scales()


def explained(
    residuals: np.ndarray,
    terms: np.ndarray,
    given: np.ndarray | None = None,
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
        if special.chdtrc(axes.shape[1], statistic) < LEVEL / targets.shape[1] and share > MATERIAL:
            shares.append(float(share))
    return max(shares)
