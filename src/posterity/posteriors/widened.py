"""A posterior that also allows the commonest faults of a regression model, for `infer` and `fit`.

A fault too small for a test to find can still move a value by the width of its interval. So a
linear model gains squares and products, under a prior that they are mild. The noise of any model
takes the shape of its residuals, and a spread that may change with the state and the action.
Learned rewards may be noisier in some states than in others.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from posterity.mdp.columns import ColumnSpace
from posterity.mdp.trajectories import Trajectories
from posterity.posteriors.conjugate import Moments, Regression, conjugate, square_root
from posterity.posteriors.drawn import DrawnModel
from posterity.posteriors.linear import LEAST_FREEDOM, RIDGE, Linear, NamedFeatures
from posterity.posteriors.regression import FunctionPrior, RegressionPosterior

_FEWEST_ROWS = 30
_MOST_ROWS = 20_000  # from which the noise is described
_MOST_CURVED = 12  # columns whose products are all terms
_FARTHEST = 4.0  # standard deviations, beyond which a term is level
_CURVATURE = 0.5  # the prior sd of all the squares and products together, in sds of the noise
_MOST_LEVERAGE = 0.5
_LEAST_VARIANCE = 0.5  # of a reward, beside the mean variance: one residual may be small by luck
_UNEVENNESS = 0.5  # the prior sd of the log variance of the noise, over the states


class Terms(NamedTuple):
    """The action and the state, standardised."""

    space: ColumnSpace
    centre: np.ndarray
    scales: np.ndarray

    @classmethod
    def of(cls, steps: Trajectories[ColumnSpace]) -> "Terms":
        moments = Moments.of(_columns(steps.space, steps.states, steps.actions))
        return cls(steps.space, moments.mean, moments.scales() if steps.size else moments.mean + 1)

    def plain(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        scores = (_columns(self.space, states, actions) - self.centre) / self.scales
        return scores.clip(-_FARTHEST, _FARTHEST, out=scores)

    def curved(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """With their squares and products."""
        plain = self.plain(states, actions).T
        first = plain[:_MOST_CURVED]
        return np.concatenate([plain, *(one * first[at:] for at, one in enumerate(first))]).T


def _columns(space: ColumnSpace, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
    return np.concatenate([space.codes[None, actions], space.with_indicators(states).T]).T


@dataclass(frozen=True)
class _Curved(FunctionPrior):
    linear: Linear

    def rows_to_choose_by(self, seen: Trajectories) -> int:
        return seen.size

    def for_categories(self) -> FunctionPrior:
        return self.linear.for_categories()

    def choose(
        self, space: ColumnSpace, first: Trajectories, targets: np.ndarray
    ) -> "_CurvedBasis":
        return _CurvedBasis(NamedFeatures(space, self.linear.features), Terms.of(first), targets)


class _CurvedBasis(NamedTuple):
    named: NamedFeatures
    terms: Terms
    targets: np.ndarray

    def features(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return np.concatenate(
            [self.named(states, actions).T, self.terms.curved(states, actions).T]
        ).T

    def regression(self, moments: Moments) -> Regression | None:
        if not moments.size:
            return None
        own, targets = len(self.named.names), self.targets.shape[1]
        scales = moments.scales()[:-targets]
        scales[own:] = np.sqrt((len(scales) - own) / RIDGE) / _CURVATURE
        found = conjugate(moments, scales, np.full(targets, RIDGE), vague=True)
        return found if found.freedom >= LEAST_FREEDOM else None


class _Shocks(NamedTuple):
    """In place of standard normal ones."""

    terms: Terms
    shapes: np.ndarray  # equally likely rows, whose covariance is the identity
    slopes: np.ndarray  # of each output's log variance
    intercepts: np.ndarray

    def sample(
        self, states: np.ndarray, actions: np.ndarray, noise: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        shocks = self.shapes.take(rng.integers(len(self.shapes), size=len(states)), axis=0)
        log_variances = np.dot(self.terms.plain(states, actions), self.slopes) + self.intercepts
        return np.dot(shocks, noise.T) * np.exp(log_variances / 2)


class _Noise:
    """Squared residuals are regressed on the terms, which to first order gives the log variance."""

    def __init__(self, steps: Trajectories[ColumnSpace], residuals: np.ndarray) -> None:
        rows = np.flatnonzero(~np.isnan(residuals[:, 0]))
        rows = rows[:: len(rows) // _MOST_ROWS + 1]
        steps, residuals = steps.rows(rows), residuals[rows]
        self._terms = Terms.of(steps)
        self._plain = plain = self._terms.plain(steps.states, steps.actions)
        scores = residuals / Moments.of(residuals).scales()
        excess = scores**2 - (scores**2).mean(axis=0)
        variances = np.maximum(excess.var(axis=0), 2)  # which is that of normal noise
        strengths, self._axes = np.linalg.eigh(plain.T @ plain)
        precisions = strengths[:, None] / variances + len(strengths) / _UNEVENNESS**2
        self._means = self._axes.T @ plain.T @ excess / variances / precisions
        self._sds = precisions**-0.5
        self._level_sds = np.sqrt((variances - 2) / len(rows))  # beyond what the posterior has

        even = scores * np.exp(-plain @ self._axes @ self._means / 2)
        even -= even.mean(axis=0)
        self._shapes = even @ np.linalg.pinv(square_root(even.T @ even / len(rows)), rcond=1e-6)

    def draw(self, rng: np.random.Generator | None) -> _Shocks:
        slopes = self._axes @ (self._means if rng is None else rng.normal(self._means, self._sds))
        level = 0 if rng is None else rng.normal(0, self._level_sds)
        # Over the data, the variance stays that of the regression.
        intercepts = level - np.log(np.exp(self._plain @ slopes).mean(axis=0))
        return _Shocks(self._terms, self._shapes, slopes, intercepts)


class _Widened(RegressionPosterior):
    """It is given all its steps before it is drawn from."""

    def model(self, starts: np.ndarray, rng: np.random.Generator | None) -> DrawnModel:
        return replace(super().model(starts, rng), shocks=self._noise.draw(rng).sample)

    def _regression(self, name: str) -> Regression:
        return self._rewards if name == "rewards" else super()._regression(name)

    @cached_property
    def _rewards(self) -> Regression:
        """With the sandwich covariance (HC3), since large rewards tend to be the noisy ones."""
        found, seen = super()._regression("rewards"), self.seen
        if not found.noise.any():
            return found
        rows = seen.rows(slice(None, None, stride := seen.size // _MOST_ROWS + 1))
        features = self._unknowns["rewards"].basis.features(rows.states, rows.actions)
        scores = (rows.rewards - found.centre()(features)[:, 0]) / found.noise[0, 0]
        axes = found.axes * found.spreads[:, 0]  # in which the posterior is standard normal
        design = axes[0] + features @ axes[1:]
        leverages = np.minimum((design**2).sum(axis=1), _MOST_LEVERAGE)
        variances = np.maximum((scores / (1 - leverages)) ** 2, _LEAST_VARIANCE)
        covariance = np.eye(len(axes)) + stride * (design.T * (variances - 1)) @ design
        return found._replace(axes=axes @ square_root(covariance), spreads=0 * found.spreads + 1)

    @cached_property
    def _noise(self) -> _Noise:
        return _Noise(self.seen, self.residuals("dynamics"))


def widened(posterior: RegressionPosterior) -> RegressionPosterior:
    """Or the posterior itself, if its noise is stated or its data are too few to show a fault."""
    if posterior.transitions < _FEWEST_ROWS or getattr(posterior.prior, "noise_sd", None):
        return posterior
    is_flat = "rewards" not in posterior.regressed and posterior.task.rewards is None
    rewards = None if is_flat else _curved(posterior.rewards)
    wider = _Widened.of(posterior.task, _curved(posterior.prior), rewards)
    wider.add(posterior.seen)
    wider.adopt_regressions(posterior)
    return wider if wider.is_ready else posterior


def _curved(prior: Any) -> Any:
    return _Curved(prior) if isinstance(prior, Linear) and not prior.noise_sd else prior
