"""What values are fitted in: normalised radial functions, or *bumps*, and a plane."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg

_NEIGHBOUR = 3  # a bump's width is set by the distance to this nearest other
_WIDTH = 1.5
_RIDGE = 3e-4
_FARTHEST = 1e3  # widths; beyond it single precision cannot tell the bumps apart
_FAINTEST = -30.0  # on the log scale: smaller numbers are slow to compute with


class Basis(NamedTuple):
    """Bumps that sum to one, and a plane.

    Single precision doubles the speed, and its rounding is far below the error of the fit.
    """

    centre: np.ndarray
    metric: np.ndarray  # [column, direction], in widths
    bumps: np.ndarray  # [direction and a constant, bump]: the log of each bump is linear
    spreads: np.ndarray  # of the states in each direction

    def __call__(self, states: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """`[function, state]`."""
        count = self.bumps.shape[1]
        if out is None:
            out = np.empty((count + len(self.bumps), len(states)), np.float32)
        heights, plane = out[:count], self._widths(states, out[count:])
        np.matmul(self.bumps.T, plane, out=heights)
        highest = heights.max(axis=0)
        np.maximum(heights, highest + _FAINTEST, out=heights)
        heights -= highest
        np.exp(heights, out=heights)
        heights *= 1 / heights.sum(axis=0)
        plane[:-1] /= self.spreads[:, None]
        return out

    def plane(self, states: np.ndarray) -> np.ndarray:
        """The last of the functions: each direction, standardised, and a constant."""
        plane = self._widths(states, np.empty((len(self.bumps), len(states)), np.float32))
        plane[:-1] /= self.spreads[:, None]
        return plane

    def _widths(self, states: np.ndarray, out: np.ndarray) -> np.ndarray:
        centred = np.subtract(states.T, self.centre[:, None], order="C")
        out[:-1], out[-1] = np.dot(self.metric.T, centred).clip(-_FARTHEST, _FARTHEST), 1
        return out

    def projector(self, states: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The matrix that takes values at `states` to their weighted least-squares fit.

        A bump's coefficient is shrunk to the mean of the values under it, not to 0.
        """
        values, count = self(states).astype(float), self.bumps.shape[1]
        weighted = values * np.sqrt(weights)
        gram = weighted @ weighted.T
        weighted *= np.sqrt(weights)
        ridge = _RIDGE * gram.diagonal()[:count].mean()
        weighted[:count] *= 1 + ridge / weighted[:count].sum(axis=1, keepdims=True)
        return (linalg.inv(gram + ridge * np.eye(len(gram))) @ weighted).astype(np.float32)


def basis_for(
    states: np.ndarray, metric: np.ndarray, count: int, rng: np.random.Generator
) -> Basis:
    """Up to `count` bumps, spread over `states` as distance is measured by `metric`."""
    centre = states.mean(axis=0)
    points = (states - centre) @ metric
    peaks = points[_kmeans_seeds(points, count, rng)]
    squares = (peaks**2).sum(axis=1)
    apart = np.sort(squares[:, None] + squares - 2 * peaks @ peaks.T, axis=1)
    typical = max(np.median(apart[:, min(_NEIGHBOUR, len(peaks) - 1)]), 1e-5 * squares.max())
    width = _WIDTH * np.sqrt(typical) or 1.0
    bumps = np.vstack([peaks.T / width, -squares / (2 * width**2)]).astype(np.float32)
    spreads = np.maximum(points.std(axis=0) / width, 1).astype(np.float32)
    return Basis(centre, metric / width, bumps, spreads)


def farthest_apart(points: np.ndarray, count: int) -> list[int]:
    """Up to `count` of the points, each the farthest from those before it."""
    return _spread(points, count, np.argmax)


def _kmeans_seeds(points: np.ndarray, count: int, rng: np.random.Generator) -> list[int]:
    """The seeding of k-means++, which reaches into the tails."""
    shares = iter(rng.random(count - 1))

    def drawn(squares: np.ndarray) -> int:
        totals = squares.cumsum()
        return totals.searchsorted(next(shares) * totals[-1])

    return _spread(points, count, drawn)


def _spread(points: np.ndarray, count: int, choose: Callable[[np.ndarray], Any]) -> list[int]:
    """`choose` picks the next point, given each one's squared distance from those chosen."""
    chosen, nearest, by_direction = [0], np.full(len(points), np.inf), points.T.copy()
    while len(chosen) < count:
        apart = by_direction - by_direction[:, chosen[-1], None]
        np.minimum(nearest, np.einsum("dp,dp->p", apart, apart), out=nearest)
        if not nearest[at := choose(nearest)]:
            break
        chosen.append(int(at))
    return chosen
