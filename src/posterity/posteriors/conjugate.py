"""Bayesian regression of several targets on the same features, from running moments."""

from typing import NamedTuple

import numpy as np
from scipy import special

_CONSTANT = 1e-10  # a spread this small beside the mean is rounding


class Moments(NamedTuple):
    """Of features and then targets. They are centred, so a large offset costs no accuracy."""

    size: int
    mean: np.ndarray
    scatter: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray) -> "Moments":
        mean = rows.sum(axis=0) / max(len(rows), 1)
        centred = rows - mean
        return cls(len(rows), mean, centred.T @ centred)

    def merged(self, other: "Moments") -> "Moments":
        if not other.size:
            return self
        size, shift = self.size + other.size, other.mean - self.mean
        between = np.outer(shift, shift) * (self.size * other.size / size)
        return Moments(
            size, self.mean + shift * (other.size / size), self.scatter + other.scatter + between
        )

    def scales(self) -> np.ndarray:
        """Standard deviations. A constant column takes its own size, or 1 if it is 0."""
        spreads, sizes = np.sqrt(self.scatter.diagonal() / self.size), np.abs(self.mean)
        return np.where(spreads > _CONSTANT * sizes, spreads, np.where(sizes > 0, sizes, 1))


class Fitted(NamedTuple):
    """One value of the unknowns."""

    coefficients: np.ndarray  # [the intercept and then each feature, target]
    noise: np.ndarray  # its product with its transpose is the covariance

    def __call__(self, features: np.ndarray) -> np.ndarray:
        slopes = self.coefficients[1:].astype(features.dtype, copy=False)
        return np.dot(features, slopes) + self.coefficients[0]


class Regression(NamedTuple):
    """The noise covariance Σ is inverse Wishart, and the coefficients are normal given it.

    They are `mean` + `axes` (`spreads` ∘ Z), where the rows of Z are independent N(0, Σ).
    """

    mean: np.ndarray
    axes: np.ndarray
    spreads: np.ndarray  # [axis, target]
    noise: np.ndarray  # a square root of the estimate of Σ
    freedom: float  # of each coefficient's t distribution; infinite if Σ is known
    unseen: np.ndarray  # the axes along which the features have not varied

    def centre(self) -> Fitted:
        return Fitted(self.mean, self.noise)

    def sample(self, rng: np.random.Generator) -> Fitted:
        noise, targets = self.noise, len(self.noise)
        if np.isfinite(self.freedom):
            # Bartlett's factor of a Wishart draw, with freedom + targets − 1 degrees.
            factor = np.tril(rng.standard_normal((targets, targets)), -1)
            np.fill_diagonal(
                factor, np.sqrt(rng.chisquare(self.freedom + np.arange(targets)[::-1]))
            )
            noise = np.sqrt(self.freedom) * np.linalg.solve(factor, noise.T).T
        shocks = rng.standard_normal(self.spreads.shape) @ noise.T
        return Fitted(self.mean + self.axes @ (self.spreads * shocks), noise)

    def quantiles(self, share: float) -> tuple[np.ndarray, np.ndarray]:
        """Of each coefficient, and of each target's noise sd. They are exact."""
        sds, freedom = np.linalg.norm(self.noise, axis=1), self.freedom
        scales = np.sqrt(self.axes**2 @ self.spreads**2) * sds
        if np.isinf(freedom):
            return self.mean + special.ndtri(share) * scales, sds
        return (
            self.mean + special.stdtrit(freedom, share) * scales,
            sds * np.sqrt(freedom / special.chdtri(freedom, share)),
        )

    def identified(self) -> np.ndarray:
        """For each coefficient, whether the data and not the prior account for its spread."""
        variances = (self.axes * self.spreads[:, 0]) ** 2
        return variances[:, self.unseen].sum(axis=1) < variances.sum(axis=1) / 2


def conjugate(moments: Moments, scales: np.ndarray, ridges: np.ndarray, vague: bool) -> Regression:
    """Under a flat intercept, and slopes × `scales` that are N(0, σ²/ridge), with σ unknown.

    Each target has its own ridge. A `vague` prior pays a degree of freedom for each direction that
    it fits, as least squares does.
    """
    count, centre = len(scales), moments.mean[: len(scales)]
    strengths, axes = np.linalg.eigh(moments.scatter[:count, :count] / np.outer(scales, scales))
    strengths, axes = np.maximum(strengths, 0)[:, None], axes / scales[:, None]
    products = axes.T @ moments.scatter[:count, count:]
    slopes = products / (strengths + ridges)
    explained = slopes.T @ products
    penalised = slopes * np.sqrt(ridges)
    residual = moments.scatter[count:, count:] - explained - explained.T
    residual += slopes.T @ (strengths * slopes) + penalised.T @ penalised
    unseen = strengths[:, 0] < ridges.min()
    freedom = moments.size - 1 - vague * int((~unseen).sum())

    uncentring = np.eye(count + 1)
    uncentring[0, 1:], uncentring[1:, 1:] = -centre @ axes, axes
    precisions = np.vstack([np.full(len(ridges), moments.size), strengths + ridges])
    return Regression(
        uncentring @ np.vstack([moments.mean[count:], slopes]),
        uncentring,
        precisions**-0.5,
        square_root(residual / max(freedom, 1)),
        freedom,
        np.append(False, unseen),
    )


def with_known_noise(moments: Moments, count: int, prior_sd: float, noise_sd: float) -> Regression:
    """Every coefficient of `count` features, and the intercept, is N(0, `prior_sd`²)."""
    mean = np.append(1, moments.mean)
    products = np.pad(moments.scatter, (1, 0)) + moments.size * np.outer(mean, mean)
    strengths, axes = np.linalg.eigh(products[: count + 1, : count + 1])
    precisions = np.maximum(strengths, 0)[:, None] + (noise_sd / prior_sd) ** 2
    coefficients = axes @ (axes.T @ products[: count + 1, count + 1 :] / precisions)
    spreads = np.broadcast_to(precisions**-0.5, coefficients.shape)
    noise = noise_sd * np.eye(coefficients.shape[1])
    return Regression(coefficients, axes, spreads, noise, np.inf, np.zeros(count + 1, bool))


def square_root(covariance: np.ndarray) -> np.ndarray:
    """It allows targets with no noise, and scales far apart."""
    sds = np.sqrt(np.maximum(covariance.diagonal(), 0))
    units = np.where(sds > 0, sds, 1)
    strengths, axes = np.linalg.eigh((covariance / units / units[:, None]).clip(-1, 1))
    return sds[:, None] * (axes * np.sqrt(np.maximum(strengths, 0))) @ axes.T
