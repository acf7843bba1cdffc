"""Follow logit equilibria from temperature 1 towards 0, where they are Nash equilibria.

`logit_equations` says what a point is. The path may turn back, so it is followed by arc length: a
step along the tangent, and Newton's method across it (Allgower and Georg 1990). Newton's method at
temperature 0 finishes it. In a small game the steps are compiled.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from posterity._core.jit import kernel, portable
from posterity._core.loops import copy_into, largest_size
from posterity.solvers.games.blocks import (
    BlockSolver,
    DenseSolver,
    SparseSolver,
    assembled,
    solved_directly,
)
from posterity.solvers.games.logit_equations import (
    SETTLED,
    Equations,
    equations_of,
    first_point,
    guessed_point,
    is_settled,
    largest_value,
    last_policy,
    linearise,
)

_DENSE_UP_TO = 200  # states × players
_DAMPED_DENSE = 400  # unknowns
_FIRST_FINISH, _DAMPED_FINISH = 4.0, 8.0  # u from which to try for temperature 0
_NEARLY_END, _END = 21.0, 28.0  # u at which rounding may lose the path, and at which it is left
_LONGEST_FINISH = 0.05  # the most that a probability may then change
_CORRECTIONS = 5
_NEAR_STEPS, _FAR_STEPS, _DAMPED_STEPS = 10, 30, 40  # of Newton's method at temperature 0
_STALLED = 2  # damped steps that have not halved the error
_OVERSHOOT, _DIVERGED = 1.3, 1e12
_SHORTEST_STEP = 1e-9
_U_WEIGHT = 0.05  # in the squared length of a step, where a z has at most 1
_MOVES_IN_A_STEP = 100
_STEPS_IN_A_WALK = 10  # between reports


Report = Callable[[float], None]
"""Is told roughly what share of a solve is done. The share may fall, since a path can turn back."""


class LogitPath:
    """For the payoffs `[k, s, j]` and, for each player, the mask `allowed[s, a]`.

    Policies are `[s, slot]`: the players' probabilities side by side.

    Attributes:
        point: that of the last policy returned.
    """

    point: np.ndarray

    def __init__(
        self, matrix: Any, payoffs: np.ndarray, discount: float, allowed: list[np.ndarray]
    ) -> None:
        self._equations = equations_of(matrix, payoffs, discount, allowed)
        self._allowed, self._solved = self._equations.allowed, self._equations.jacobian.solved
        self._size, values = self._solved.shape[1], len(allowed) * len(self._allowed)
        self._fixed_temperature = np.zeros(self._size)  # as a border
        self._fixed_temperature[-1] = 1
        self._solver: BlockSolver
        self._is_small = values <= _DENSE_UP_TO
        if self._is_small:
            self._solver = DenseSolver(np.empty((values + 1, values + 3)))
        else:
            self._solver = SparseSolver()

    def newton(self, policy: np.ndarray, values: np.ndarray) -> np.ndarray | None:
        """An equilibrium near this guess, if Newton's method finds one."""
        return self._finish(guessed_point(policy, values, 1.0), is_far=True)

    def follow(
        self, weights: np.ndarray, care: float, report: Report, most_steps: int = 0
    ) -> np.ndarray | None:
        """The end of the path from the policy in proportion to `weights`, unless it is lost.

        `care` divides the length of the steps. Their number is limited by default to suit the size.
        """
        vectors = np.zeros((5, self._size))
        point, tangent = vectors[:2]
        point[:] = first_point(self._equations, weights)
        linearise(self._equations, point)
        if not self._solver.solve_blocks(self._equations.jacobian, self._fixed_temperature):
            return None
        tangent[:], step, finish_from = self._solved[1], 0.1 / care, _FIRST_FINISH
        walk = _compiled_walk if self._is_small else _walk
        most_steps = most_steps or int(care * (1000 + 20 * self._size))
        for _ in range(most_steps // _STEPS_IN_A_WALK + int(_END)):  # a try to finish ends a walk
            step = walk(self._equations, self._solver, vectors, step, float(care), finish_from)
            report(-math.expm1(-max(point[-1], 0) / _FIRST_FINISH))
            if step < _SHORTEST_STEP or point[-1] < 0:
                return self._policy_at(point) if point[-1] > _NEARLY_END else None
            if point[-1] > finish_from and tangent[-1] > 0:
                policy, finish_from = last_policy(self._equations), point[-1] + 1
                finishes: list[Any] = [self._finish, self._damped_finish]
                for finish in finishes if point[-1] > _DAMPED_FINISH else finishes[:1]:
                    finished = finish(point)
                    if finished is not None and np.abs(finished - policy).max() <= _LONGEST_FINISH:
                        return finished
                if point[-1] > _END:
                    return self._policy_at(point)
        return None

    def _finish(self, point: np.ndarray, is_far: bool = False) -> np.ndarray | None:
        """Newton's method at temperature 0."""
        point, newton = _frozen(point), _compiled_newton if self._is_small else _newton
        is_found = newton(self._equations, self._solver, point, self._fixed_temperature, is_far)
        return self._policy_at(point) if is_found else None

    def _damped_finish(self, point: np.ndarray) -> np.ndarray | None:
        """Where ties leave many equilibria, Levenberg and Marquardt's steps keep to the nearest."""
        point, blocks, dense = _frozen(point), self._equations.jacobian, self._size <= _DAMPED_DENSE
        identity = (np.eye if dense else sparse.eye_array)(self._size - 1)
        errors = [math.inf] * _STALLED
        for _ in range(_DAMPED_STEPS):
            errors.append(error := linearise(self._equations, point))
            if is_settled(self._equations, point, error):
                return self._policy_at(point)
            if error > errors[-1 - _STALLED] / 2:  # the tie is not exact, so the path must go on
                break
            system = assembled(blocks, range(len(blocks.entries) - 1), dense=dense)
            products = system[:, :-2].T @ system
            slopes = products @ (np.arange(self._size + 1) == self._size)
            step = solved_directly(products[:, :-2] + max(error**2, SETTLED) * identity, slopes)
            if step is None or not np.abs(step).max() < _DIVERGED:
                break
            point[:-1] -= step
        return None

    def _policy_at(self, point: np.ndarray) -> np.ndarray:
        linearise(self._equations, point)
        self.point = point
        return last_policy(self._equations)


def _frozen(point: np.ndarray) -> np.ndarray:
    """A copy, at temperature 0."""
    point = point.copy()
    point[-1] = np.inf
    return point


def _newton(
    equations: Equations, solver: BlockSolver, point: np.ndarray, border: np.ndarray, is_far: bool
) -> bool:
    """Move the point, and return whether it settled."""
    step = equations.jacobian.solved[0, :-1]
    for _ in range(_FAR_STEPS if is_far else _NEAR_STEPS):
        if is_settled(equations, point, linearise(equations, point)):
            return True
        if not (solver.solve_blocks(equations.jacobian, border) and largest_size(step) < _DIVERGED):
            break
        share = _share_to_take(point, step, equations.allowed.size) if is_far else 1.0
        _add(point[:-1], point[:-1], -share, step)
    return False


_compiled_newton = kernel(_newton)


@kernel
def _share_to_take(point: np.ndarray, step: np.ndarray, slots: int) -> float:
    """From afar, a full step drops and adds many actions. This much ends just past the first."""
    share = 1.0
    for slot in range(slots):
        if (point[slot] > 0) != (point[slot] > step[slot]):
            share = min(share, _OVERSHOOT * (point[slot] / step[slot]) + SETTLED)
    return share


def _walk(
    equations: Equations,
    solver: BlockSolver,
    vectors: np.ndarray,
    step: float,
    care: float,
    until: float,
) -> float:
    """Take a few steps, or stop where the path is lost or u rises past `until`."""
    point, tangent = vectors[0], vectors[1]
    for _ in range(_STEPS_IN_A_WALK):
        step = _advance(equations, solver, vectors, step, care)
        if step < _SHORTEST_STEP or point[-1] < 0 or (point[-1] > until and tangent[-1] > 0):
            break
    return step


_compiled_walk = kernel(_walk)


@portable
def _advance(
    equations: Equations, solver: BlockSolver, vectors: np.ndarray, step: float, care: float
) -> float:
    """Move the point and its tangent, and return the length of the step to try next."""
    point, tangent, metric = vectors[0], vectors[1], vectors[2]
    across, ahead = vectors[3], vectors[4]
    correction, next_tangent = equations.jacobian.solved[0], equations.jacobian.solved[1]
    slots = equations.allowed.size
    _orient(point, tangent, metric, across, slots, care)
    noise = 1e-15 * math.exp(point[-1]) * largest_value(point, slots)  # of a tied probability
    while step >= _SHORTEST_STEP:
        _add(ahead, point, step, tangent)
        limit, first = 0.3 * step / care + noise, 0.0
        for _ in range(_CORRECTIONS):
            linearise(equations, ahead)
            if not solver.solve_blocks(equations.jacobian, across):
                break
            moved = _length(correction, metric)
            if not moved <= limit:
                break
            _add(ahead, ahead, -1.0, correction)
            limit, first = moved / 2 + noise, first if first > 0 else moved
            if moved <= 1e-2 * min(step, math.exp(-ahead[-1] / 2)) + noise:
                secant = _length(next_tangent, metric)  # of the angle between the tangents
                if secant > 1 + 0.2 / care:
                    break
                copy_into(point, ahead)
                copy_into(tangent, next_tangent)
                growth = min(2.0, max(0.7, 0.12 * step / care / max(first - noise, 1e-300)))
                return min(step * growth, 0.5 / care)
        step /= 2
    return step


@kernel
def _orient(
    point: np.ndarray,
    tangent: np.ndarray,
    metric: np.ndarray,
    across: np.ndarray,
    slots: int,
    care: float,
) -> None:
    """Set the metric, give the tangent length 1 in it, and set the border that holds a step to it.

    A large shortfall is measured against itself, and many small moves make no long step. The values
    follow from the rest, so they add no length.
    """
    for slot in range(slots):
        metric[slot] = min(1, _MOVES_IN_A_STEP * care**2 / slots) / max(-point[slot], 1) ** 2
    metric[-1] = _U_WEIGHT
    length = _length(tangent, metric)
    for unknown in range(len(point)):
        tangent[unknown] /= length
        across[unknown] = tangent[unknown] * metric[unknown]


@kernel
def _length(vector: np.ndarray, metric: np.ndarray) -> float:
    total = 0.0
    for unknown in range(len(vector)):
        total += metric[unknown] * vector[unknown] ** 2
    return math.sqrt(total)


@kernel
def _add(result: np.ndarray, first: np.ndarray, factor: float, second: np.ndarray) -> None:
    for unknown in range(len(result)):
        result[unknown] = first[unknown] + factor * second[unknown]
