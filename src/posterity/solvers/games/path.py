"""Follow logit equilibria from temperature 1 towards 0, and finish with Newton's method.

The path may turn back, so it is followed by arc length: a step along the tangent, and Newton's
method across it (Allgower and Georg 1990).
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from posterity.mdp.tabular import DenseRows, Rows, as_rows, empty_rows
from posterity.solvers.games.logit import CHANCE, Equations, linearise

_DENSE_UP_TO = 400  # unknowns
_SETTLED = 1e-13  # the residual at temperature 0, relative to the values
_FIRST_LANDING, _DAMPED_LANDING = 4.0, 8.0  # u from which to try for temperature 0
_NEARLY_END, _END = 21.0, 28.0  # u at which rounding may lose the path, and at which it is left
_LONGEST_LANDING = 0.05  # the most that a chance may then change
_CORRECTIONS = 5
_SHORTEST_STEP = 1e-9
_U_WEIGHT = 0.05  # in the squared length of a step, where a z has at most 1
_MOVES_IN_A_STEP = 100

Reached = Callable[[float], None]
"""Is told roughly what share of a solve is done. The share may fall, since a path can turn back."""


class _Manner(NamedTuple):
    steps: int
    is_cut_short: bool = False
    is_damped: bool = False


_PLAIN = _Manner(10)
# From afar, a full step drops and adds many actions at once. This one ends just past the first.
_PIVOTING, _OVERSHOOT = _Manner(30, is_cut_short=True), 1.3
# Where ties leave a continuum of equilibria, Levenberg and Marquardt's steps keep to the nearest.
_DAMPED = _Manner(40, is_damped=True)


class LogitPath:
    """For the payoffs `[k, s, j]` and, for each player, the mask `allowed[s, a]`.

    Policies are `[s, slot]`: the players' probabilities side by side.
    """

    def __init__(
        self, matrix: Any, payoffs: np.ndarray, discount: float, allowed: list[np.ndarray]
    ) -> None:
        counts = [mask.shape[1] for mask in allowed]
        self._first_slots, self._allowed = np.cumsum([0, *counts]), np.hstack(allowed)
        self._counts = counts
        self._equations = Equations(
            as_rows(matrix),
            payoffs,
            discount,
            self._allowed,
            self._first_slots,
            np.indices(counts).reshape(len(counts), -1) + self._first_slots[:-1, None],
            np.zeros(self._allowed.shape),
            np.zeros((5, *self._allowed.shape)),
        )
        self._size = size = self._allowed.size + len(counts) * len(self._allowed) + 1
        self._sides = np.zeros((2, size))  # the residuals, and the last unit vector
        self._sides[1, -1] = 1
        self._jacobian: Any = self._empty_jacobian(matrix)
        self._metric = np.zeros(size)  # the values follow from the rest, so they add no length
        self._metric[: self._allowed.size], self._metric[-1] = 1, _U_WEIGHT

    def newton(self, policy: np.ndarray, values: np.ndarray) -> np.ndarray | None:
        """An equilibrium near this guess, if Newton's method finds one."""
        z = np.where(policy > 0, policy, -1.0)
        return self._land(np.concatenate([z.ravel(), values.ravel(), [np.inf]]), _PIVOTING)

    def follow(self, weights: np.ndarray, care: float, reached: Reached) -> np.ndarray | None:
        """The end of the path from the policy in proportion to `weights`, unless it is lost.

        `care` divides the length of the steps.
        """
        centre = np.where(self._allowed, self._normalised(weights), 1.0)
        self._equations.log_centre[:] = np.log(centre)
        point = np.zeros(self._size)
        point[: centre.size] = (centre + np.log(centre)).ravel()
        solved = _solve(self._linearised(point, self._sides[1]), self._sides)
        if solved is None:
            return None
        tangent, step, landing = solved[1], 0.1 / care, _FIRST_LANDING
        for _ in range(int(care * (1000 + 20 * self._size))):
            point, tangent, step = self._advance(point, tangent, step, care)
            reached(-math.expm1(-max(point[-1], 0) / _FIRST_LANDING))
            if step < _SHORTEST_STEP or point[-1] < 0:
                return self._policy_at(point) if point[-1] > _NEARLY_END else None
            if point[-1] > landing and tangent[-1] > 0:
                policy, landing = self._policy(), point[-1] + 1
                for manner in (_PLAIN, _DAMPED) if point[-1] > _DAMPED_LANDING else (_PLAIN,):
                    landed = self._land(point, manner)
                    if landed is not None and np.abs(landed - policy).max() <= _LONGEST_LANDING:
                        return landed
                if point[-1] > _END:
                    return policy
        return None

    def _advance(
        self, point: np.ndarray, tangent: np.ndarray, step: float, care: float
    ) -> tuple[np.ndarray, np.ndarray, float]:
        """The next point and tangent, and the length of the step to try after."""
        # A large shortfall is measured against itself, and many small moves make no long step.
        z = point[: self._allowed.size]
        self._metric[: len(z)] = (
            min(1, _MOVES_IN_A_STEP * care**2 / len(z)) / np.maximum(-z, 1) ** 2
        )
        tangent = tangent / self._length(tangent)
        across = tangent * self._metric
        noise = 1e-15 * math.exp(point[-1]) * self._largest_value(point)  # of a tied chance
        while step >= _SHORTEST_STEP:
            ahead, limit, first = point + step * tangent, 0.3 * step / care + noise, 0.0
            for _ in range(_CORRECTIONS):
                solved = _solve(self._linearised(ahead, across), self._sides)
                if solved is None or not (moved := self._length(solved[0])) <= limit:
                    break
                ahead -= solved[0]
                limit, first = moved / 2 + noise, first or moved
                if moved <= 1e-3 * min(step, math.exp(-ahead[-1] / 2)) + noise:
                    secant = self._length(solved[1])  # of the angle between the tangents
                    if secant > 1 + 0.2 / care:
                        break
                    growth = min(2.0, max(0.7, 0.12 * step / care / max(first - noise, 1e-300)))
                    return ahead, solved[1], min(step * growth, 0.5 / care)
            step /= 2
        return point, tangent, step

    def _land(self, point: np.ndarray, manner: _Manner) -> np.ndarray | None:
        """Newton's method at temperature 0."""
        point = np.append(point[:-1], np.inf)
        for _ in range(manner.steps):
            matrix, residuals = self._linearised(point, self._sides[1]), self._sides[0]
            error = np.abs(residuals).max()
            if error <= _SETTLED * self._largest_value(point):
                return self._policy()
            if manner.is_damped:
                damping = max(error**2, _SETTLED) * _identity_like(matrix)
                matrix, residuals = matrix.T @ matrix + damping, matrix.T @ residuals
            step = _solve(matrix, residuals)
            if step is None or not np.abs(step).max() < 1e12:
                return None
            z, fall = point[: self._allowed.size], step[: self._allowed.size]
            if manner.is_cut_short and (crosses := (z > 0) != (z > fall)).any():
                step *= min(1, _OVERSHOOT * (z[crosses] / fall[crosses]).min() + _SETTLED)
            point[:-1] -= step[:-1]
        return None

    def _linearised(self, point: np.ndarray, last_row: np.ndarray) -> Any:
        """The Jacobian, with `last_row` to make it square. The residuals go to `_sides[0]`."""
        jacobian, size = self._jacobian, self._size
        linearise(self._equations, point, self._sides[0], jacobian)
        if isinstance(jacobian, DenseRows):
            jacobian.probabilities[-1] = last_row
            return jacobian.probabilities
        used = jacobian.offsets[-1]
        entries = (
            np.append(jacobian.probabilities[:used], last_row),
            np.append(jacobian.successors[:used], np.arange(size)),
            np.append(jacobian.offsets, used + size),
        )
        return sparse.csr_array(entries, (size, size))

    def _empty_jacobian(self, matrix: Any) -> Rows:
        if self._size <= _DENSE_UP_TO or not sparse.issparse(matrix):
            return DenseRows(np.zeros((self._size, self._size)))
        players, width = len(self._counts), self._allowed.shape[1]
        entries = players * (matrix.nnz + players * matrix.shape[0]) + self._size * (2 * width + 4)
        return empty_rows(self._size - 1, entries)

    def _length(self, vector: np.ndarray) -> float:
        return math.sqrt(np.vdot(vector * self._metric, vector))

    def _largest_value(self, point: np.ndarray) -> float:
        return 1 + np.abs(point[self._allowed.size : -1]).max()

    def _policy_at(self, point: np.ndarray) -> np.ndarray:
        self._linearised(point, self._sides[1])
        return self._policy()

    def _policy(self) -> np.ndarray:
        chances = self._equations.parts[CHANCE]
        return self._normalised(np.where(chances > _SETTLED, chances, 0.0))

    def _normalised(self, weights: np.ndarray) -> np.ndarray:
        weights = weights * self._allowed
        totals = np.add.reduceat(weights, self._first_slots[:-1], axis=1)
        return weights / np.maximum(totals, 1e-300).repeat(self._counts, axis=1)


def _solve(matrix: Any, sides: np.ndarray) -> np.ndarray | None:
    """For each row of `sides`; or None if the matrix is singular."""
    if isinstance(matrix, np.ndarray):
        *_, solved, is_singular = lapack.dgesv(matrix, sides.T)
        return None if is_singular else solved.T
    from scipy.sparse import linalg

    try:
        return linalg.splu(matrix.tocsc()).solve(sides.T).T
    except RuntimeError:
        return None


def _identity_like(matrix: Any) -> Any:
    return (np.eye if isinstance(matrix, np.ndarray) else sparse.eye_array)(matrix.shape[0])
