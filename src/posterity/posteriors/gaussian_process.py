"""A Gaussian process by random Fourier features (Rahimi and Recht 2007), tuned by evidence."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import ClassVar

import numpy as np

from posterity._core.errors import whole_number
from posterity.mdp.columns import LARGEST, ColumnSpace
from posterity.mdp.trajectories import Trajectories
from posterity.posteriors.conjugate import Moments, Regression, conjugate
from posterity.posteriors.linear import MAX_FEATURES
from posterity.posteriors.regression import FunctionPrior

_MOST_ROWS = 1000  # that the evidence is worked out on
_FIRST_TUNINGS = (8, 12, 18, 27, 40, 60)  # rows
_REVIEW_GROWTH = 1.2
_WIDER = 1.6
_RIDGES = np.geomspace(1e-7, 1e3, 41)  # the variance of the noise over that of the function
_LOG_LENGTH_SD = 1.5  # a weak prior, without which a few rows give absurd length scales
_LOG_LENGTH_RANGE = 4.0
_ITERATIONS = 15
_SHORT_MOVE = 0.1  # of a variable's range: a longer one to a bound is a jump, and no collision
_NOISELESS = 1e-4  # a ridge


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

    def rows_to_choose_by(self, seen: Trajectories) -> int:
        """After the first tunings, it tunes when the data have trebled or spread much wider."""
        rows = review = max((rows for rows in _FIRST_TUNINGS if rows <= seen.size), default=0)
        if rows < _FIRST_TUNINGS[-1]:
            return rows
        spreads = seen.states[:rows].std(axis=0)
        while (review := int(_REVIEW_GROWTH * review)) <= seen.size:
            now = seen.states[: review : review // _MOST_ROWS + 1].std(axis=0)
            if review >= 3 * rows or (now > _WIDER * spreads).any():
                rows, spreads = review, now
        return rows

    def leaves_out(self, steps: Trajectories[ColumnSpace]) -> np.ndarray | bool:
        """Collisions with a bound, at which the other variables may jump, as a velocity does.

        A few would spoil a smooth fit everywhere, and a drawn model stops at the bounds anyway.
        """
        outputs = steps.space.outputs
        if len(outputs) == 1:
            return False
        (low, high), after = steps.space.bounds[:, outputs], steps.next_states[:, outputs]
        moves = np.abs(after - steps.states[:, outputs])
        is_short = (moves > 0) & (moves < _SHORT_MOVE * (high - low)) & (high - low < LARGEST / 2)
        return (is_short & ((after == low) | (after == high))).any(axis=1)

    def choose(
        self, space: ColumnSpace, first: Trajectories, targets: np.ndarray
    ) -> "_FourierBasis":
        inputs = _inputs(space, first.states, first.actions)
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


def _inputs(space: ColumnSpace, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
    return np.concatenate([space.with_indicators(states), space.regressors[actions]], axis=1)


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
        # In single precision the cosine is ten times as fast, and its rounding is below any ridge.
        inputs = np.ones((len(states), len(self._waves)), np.float32)
        inputs[:, 1:] = _inputs(self.space, states, actions) - self.centre
        angles = np.dot(inputs, self._waves)
        return np.multiply(np.cos(angles, out=angles), self.height, out=angles)

    @cached_property
    def _waves(self) -> np.ndarray:
        return np.vstack([self.phases, self.frequencies], dtype=np.float32)

    def regression(self, moments: Moments) -> Regression | None:
        if self.ridges is None or not moments.size:
            return None
        return conjugate(moments, np.ones(len(self.phases)), self.ridges, vague=False)


def _principal_axes(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvalues and vectors of Φ'Φ. With few rows, those that are not 0 come from ΦΦ'."""
    if len(features) >= features.shape[1]:
        return np.linalg.eigh(features.T @ features)
    strengths, rows = np.linalg.eigh(features @ features.T)
    kept = strengths > 1e-4 * _RIDGES[0]
    return strengths[kept], features.T @ rows[:, kept] / np.sqrt(strengths[kept])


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
        angles = angles.astype(np.float32)
        features = basis.height * np.cos(angles).astype(float)
        features -= features.mean(axis=0)
        strengths, axes = _principal_axes(features)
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
        by_feature = np.linalg.multi_dot([features, axes * inverses.sum(axis=1), axes.T])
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
        search = partial(optimize.minimize, loss, jac=True, bounds=bounds, options=options)
        found = [search(self._usual)]
        if self(found[0].x)[2][self._varies].max(initial=0) > _NOISELESS:
            # From long scales alone, a quick wave passes for noise and leaves no gradient to
            # follow.
            found.append(search(self._usual - _LOG_LENGTH_SD))
        return min(found, key=lambda result: result.fun).x
