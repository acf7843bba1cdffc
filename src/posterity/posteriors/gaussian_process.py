"""A Gaussian process by random Fourier features (Rahimi and Recht 2007), tuned by evidence."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from posterity._core.errors import whole_number
from posterity.mdp.columns import ColumnSpace
from posterity.mdp.trajectories import Trajectories
from posterity.posteriors.conjugate import Moments, Regression, conjugate
from posterity.posteriors.linear import MAX_FEATURES
from posterity.posteriors.regression import FunctionPrior

_FEWEST_ROWS = 8
_MOST_ROWS = 1000  # that the evidence is worked out on
_GROWTH = 1.5  # of the data, between one tuning and the next
_RIDGES = np.geomspace(1e-7, 1e3, 41)  # the variance of the noise over that of the function
_LOG_LENGTH_SD = 1.5  # a weak prior, without which a few rows give absurd length scales
_LOG_LENGTH_RANGE = 4.0
_ITERATIONS = 15


@dataclass(frozen=True)
class GaussianProcess(FunctionPrior):
    """Each variable's increment is a smooth function of the state and action, plus normal noise.

    The kernel is squared exponential. Its length scale in each direction, and each variable's ratio
    of signal to noise, maximise the evidence; they are chosen again as the data grow.

    Args:
        features: how many random features stand in for the kernel.
    """

    features: int = 200

    on_increments: ClassVar[bool] = True

    def __post_init__(self) -> None:
        count = whole_number("features", self.features, most=MAX_FEATURES)
        object.__setattr__(self, "features", count)

    def rows_to_choose_by(self, seen: int) -> int:
        if seen < _FEWEST_ROWS:
            return 0
        return int(_FEWEST_ROWS * _GROWTH ** int(math.log(seen / _FEWEST_ROWS, _GROWTH)))

    def choose(
        self, space: ColumnSpace, first: Trajectories, targets: np.ndarray
    ) -> "_FourierBasis":
        inputs = np.hstack([first.states, space.regressors[first.actions]])
        rng = np.random.default_rng(0)  # the features are part of the prior, so no run changes them
        frequencies = rng.standard_normal((inputs.shape[1], self.features))
        phases = rng.uniform(0, 2 * np.pi, self.features)
        moments = Moments.of(inputs)
        basis = _FourierBasis(space, moments.mean, frequencies, phases, None)
        if not first.size:
            return basis
        kept = rng.permutation(first.size)[:_MOST_ROWS]
        scales = moments.scales()
        evidence = MarginalLikelihood((inputs[kept] - moments.mean) / scales, targets[kept], basis)
        log_lengths = evidence.best_log_lengths()
        frequencies = frequencies / (scales * np.exp(log_lengths))[:, None]
        return replace(basis, frequencies=frequencies, ridges=evidence(log_lengths)[2])


@dataclass(frozen=True, eq=False)
class _FourierBasis:
    space: ColumnSpace
    centre: np.ndarray
    frequencies: np.ndarray  # [input, feature]
    phases: np.ndarray
    ridges: np.ndarray | None  # by target; None until there are data to choose them by

    @property
    def height(self) -> float:
        return math.sqrt(2 / len(self.phases))

    def features(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        inputs = np.hstack([states, self.space.regressors[actions]]) - self.centre
        # In single precision the cosine is ten times as fast, and its rounding is below any ridge.
        angles = (inputs @ self.frequencies + self.phases).astype(np.float32)
        return np.multiply(np.cos(angles, out=angles), self.height, dtype=float)

    def regression(self, moments: Moments) -> Regression | None:
        if self.ridges is None or not moments.size:
            return None
        return conjugate(moments, np.ones(len(self.phases)), self.ridges, vague=False)


class MarginalLikelihood:
    """As a function of the log length scales, with the noise integrated out."""

    def __init__(self, inputs: np.ndarray, targets: np.ndarray, basis: _FourierBasis) -> None:
        moments = Moments.of(targets)
        self._inputs, self._targets = inputs, (targets - moments.mean) / moments.scales()
        self._varies = self._targets.std(axis=0) > 0.5
        self._basis = basis
        self._usual = np.full(inputs.shape[1], np.log(inputs.shape[1]) / 2 + 0.5)

    def __call__(self, log_lengths: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """Minus its log with the best ridges, the gradient of that, and those ridges."""
        inputs, targets, basis = self._inputs / np.exp(log_lengths), self._targets, self._basis
        angles, freedom = inputs @ basis.frequencies + basis.phases, len(inputs) - 1
        features = basis.height * np.cos(angles)
        features -= features.mean(axis=0)
        strengths, axes = np.linalg.eigh(features.T @ features)
        strengths, products = np.maximum(strengths, 0), axes.T @ (features.T @ targets)

        # Each target's loss is (n − 1)/2 log(its penalised squares) + ½ log det(I + Φ'Φ/ridge).
        squares = len(inputs) - (1 / (strengths + _RIDGES[:, None])) @ products**2
        squares = np.maximum(squares, 1e-12)
        sizes = np.log1p(strengths / _RIDGES[:, None]).sum(axis=1, keepdims=True)
        losses = (freedom * np.log(squares) + sizes) / 2
        best = losses.argmin(axis=0), np.arange(targets.shape[1])
        ridges = _RIDGES[best[0]]

        inverses = self._varies / (strengths[:, None] + ridges)
        slopes = axes @ (products * inverses)
        by_feature = features @ ((axes * inverses.sum(axis=1)) @ axes.T)
        by_feature -= (targets - features @ slopes) * (freedom / squares[best]) @ slopes.T
        by_angle = basis.height * by_feature * np.sin(angles)
        gradient = (inputs * (by_angle @ basis.frequencies.T)).sum(axis=0)
        return float(losses[best] @ self._varies), gradient, ridges

    def best_log_lengths(self) -> np.ndarray:
        from scipy import optimize

        def loss(log_lengths: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient, _ = self(log_lengths)
            off, rows = (log_lengths - self._usual) / _LOG_LENGTH_SD, len(self._inputs)
            return (value + off @ off / 2) / rows, (gradient + off / _LOG_LENGTH_SD) / rows

        bounds = optimize.Bounds(self._usual - _LOG_LENGTH_RANGE, self._usual + _LOG_LENGTH_RANGE)
        options = {"maxiter": _ITERATIONS, "ftol": 1e-4}
        # From long scales alone, a quick wave passes for noise and leaves no gradient to follow.
        found = [
            optimize.minimize(loss, start, jac=True, bounds=bounds, options=options)
            for start in (self._usual, self._usual - _LOG_LENGTH_SD)
        ]
        return min(found, key=lambda result: result.fun).x
