"""Follow logit equilibria from temperature 1 towards 0, where they are Nash equilibria.

At temperature c, with rewards scaled by 1 − c, a player takes action a with probability
p ∝ exp(Q/c) (McKelvey and Palfrey 1995). Each action has one unknown, z = p + g with g = c log p.
It stays bounded as c falls, and at c = 0 its positive part is the probability and its negative part
is the action's shortfall. For each player and state,

    Q(a) − V = h(a) − Σ p h  for each action,   and   Σ p = 1,

where h = g − c log(centre), and the centre is the policy played at c = 1.

A *point* holds z as `[s, slot]`, where the slots are all the players' actions in turn, then V as
`[k, s]`, and last u = −log c. The path may turn back, so it is followed by arc length: a step along
the tangent, and Newton's method across it (Allgower and Georg 1990). Newton's method at c = 0
finishes it.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from posterity._core.jit import kernel
from posterity.mdp.tabular import DenseRows, Rows, as_rows, empty_rows

_DENSE_UP_TO = 400  # unknowns
_SETTLED = 1e-13  # the residual at temperature 0, relative to the values
_FIRST_FINISH, _DAMPED_FINISH = 4.0, 8.0  # u from which to try for temperature 0
_NEARLY_END, _END = 21.0, 28.0  # u at which rounding may lose the path, and at which it is left
_LONGEST_FINISH = 0.05  # the most that a probability may then change
_CORRECTIONS = 5
_SHORTEST_STEP = 1e-9
_U_WEIGHT = 0.05  # in the squared length of a step, where a z has at most 1
_MOVES_IN_A_STEP = 100
_P, _H, _P_BY_Z, _H_BY_Z, _P_BY_U = range(5)  # of `parts`: p, h and derivatives
_RIDGE = 1e-10  # in the Jacobian alone, so that a tie does not make it singular


Report = Callable[[float], None]
"""Is told roughly what share of a solve is done. The share may fall, since a path can turn back."""


class _NewtonOptions(NamedTuple):
    steps: int
    is_cut_short: bool = False
    is_damped: bool = False


_PLAIN = _NewtonOptions(10)
# From afar, a full step drops and adds many actions at once. This one ends just past the first.
_PIVOTING, _OVERSHOOT = _NewtonOptions(30, is_cut_short=True), 1.3
# Where ties leave a continuum of equilibria, Levenberg and Marquardt's steps keep to the nearest.
_DAMPED = _NewtonOptions(40, is_damped=True)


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
        self._equations = _Equations(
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
        return self._finish(np.concatenate([z.ravel(), values.ravel(), [np.inf]]), _PIVOTING)

    def follow(self, weights: np.ndarray, care: float, report: Report) -> np.ndarray | None:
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
        tangent, step, finish_from = solved[1], 0.1 / care, _FIRST_FINISH
        for _ in range(int(care * (1000 + 20 * self._size))):
            point, tangent, step = self._advance(point, tangent, step, care)
            report(-math.expm1(-max(point[-1], 0) / _FIRST_FINISH))
            if step < _SHORTEST_STEP or point[-1] < 0:
                return self._policy_at(point) if point[-1] > _NEARLY_END else None
            if point[-1] > finish_from and tangent[-1] > 0:
                policy, finish_from = self._policy(), point[-1] + 1
                for options in (_PLAIN, _DAMPED) if point[-1] > _DAMPED_FINISH else (_PLAIN,):
                    finished = self._finish(point, options)
                    if finished is not None and np.abs(finished - policy).max() <= _LONGEST_FINISH:
                        return finished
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
        noise = 1e-15 * math.exp(point[-1]) * self._largest_value(point)  # of a tied probability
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

    def _finish(self, point: np.ndarray, options: _NewtonOptions) -> np.ndarray | None:
        """Newton's method at temperature 0."""
        point = np.append(point[:-1], np.inf)
        for _ in range(options.steps):
            matrix, residuals = self._linearised(point, self._sides[1]), self._sides[0]
            error = np.abs(residuals).max()
            if error <= _SETTLED * self._largest_value(point):
                return self._policy()
            if options.is_damped:
                damping = max(error**2, _SETTLED) * _identity_like(matrix)
                matrix, residuals = matrix.T @ matrix + damping, matrix.T @ residuals
            step = _solve(matrix, residuals)
            if step is None or not np.abs(step).max() < 1e12:
                return None
            z, fall = point[: self._allowed.size], step[: self._allowed.size]
            if options.is_cut_short and (crosses := (z > 0) != (z > fall)).any():
                step *= min(1, _OVERSHOOT * (z[crosses] / fall[crosses]).min() + _SETTLED)
            point[:-1] -= step[:-1]
        return None

    def _linearised(self, point: np.ndarray, last_row: np.ndarray) -> Any:
        """The Jacobian, with `last_row` to make it square. The residuals go to `_sides[0]`."""
        jacobian, size = self._jacobian, self._size
        _linearise(self._equations, point, self._sides[0], jacobian)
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
        probabilities = self._equations.parts[_P]
        return self._normalised(np.where(probabilities > _SETTLED, probabilities, 0.0))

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


class _Equations(NamedTuple):
    rows: Any  # Rows, over joint actions
    payoffs: np.ndarray  # [k, s, j]
    discount: float
    allowed: np.ndarray  # [s, slot]
    first_slots: np.ndarray  # of each player, and then their number
    slots: np.ndarray  # [k, j]: each player's part of a joint action
    log_centre: np.ndarray  # [s, slot]
    parts: np.ndarray  # [part, s, slot], at the last point


@kernel
def _linearise(
    equations: _Equations, point: np.ndarray, residuals: np.ndarray, jacobian: Rows
) -> None:
    """Write each equation's residual, and its row of derivatives."""
    players, states, _ = equations.payoffs.shape
    first_slots, width = equations.first_slots, equations.allowed.shape[1]
    last, temperature = len(point) - 1, math.exp(-point[-1])
    for state in range(states):
        for slot in range(width):
            _split(equations, state, slot, point[state * width + slot], temperature)

    for state in range(states):
        for player in range(players):
            for slot in range(first_slots[player], first_slots[player + 1]):
                row = state * width + slot
                jacobian.begin(row)
                if equations.allowed[state, slot]:
                    residuals[row] = _advantage(equations, point, state, player, slot, jacobian)
                    residuals[row] -= _entropy_term(equations, point, state, player, slot, jacobian)
                else:
                    residuals[row] = 0.0
                    jacobian.add(row, row, 1.0)

    for player in range(players):
        for state in range(states):
            row, total, is_terminal = (states * width + player * states + state), 0.0, True
            jacobian.begin(row)
            for slot in range(first_slots[player], first_slots[player + 1]):
                is_terminal &= not equations.allowed[state, slot]
                total += equations.parts[_P, state, slot]
                jacobian.add(row, state * width + slot, equations.parts[_P_BY_Z, state, slot])
                jacobian.add(row, last, equations.parts[_P_BY_U, state, slot])
            residuals[row] = point[row] if is_terminal else total - 1
            jacobian.add(row, row, 1.0 if is_terminal else 0.0)


@kernel(inline=True)
def _split(equations: _Equations, state: int, slot: int, z: float, temperature: float) -> None:
    """Solve z = p + c log p, for which v = log(p/c) has exp(v) + v = z/c − log c."""
    if not equations.allowed[state, slot]:
        probability, log, by_z = 0.0, 0.0, 0.0
    elif temperature == 0:
        probability, log, by_z = max(z, 0.0), min(z, 0.0), 1 - _RIDGE if z > 0 else 0.0
    else:
        target = z / temperature - math.log(temperature)
        v = target if target < 1 else math.log(target)
        for _ in range(5):
            v -= (math.exp(v) + v - target) / (math.exp(v) + 1)
        probability, log = temperature * math.exp(v), temperature * (v + math.log(temperature))
        by_z = probability / (probability + temperature)
    parts = equations.parts
    parts[_P, state, slot] = probability
    parts[_H, state, slot] = log - temperature * equations.log_centre[state, slot]
    parts[_P_BY_Z, state, slot], parts[_H_BY_Z, state, slot] = by_z, 1 - by_z
    parts[_P_BY_U, state, slot] = log * by_z


@kernel(inline=True)
def _advantage(
    equations: _Equations, point: np.ndarray, state: int, player: int, slot: int, jacobian: Rows
) -> float:
    """Q(a) − V, with its derivatives added to the Jacobian."""
    players, states, joint_actions = equations.payoffs.shape
    slots, parts, width = equations.slots, equations.parts, equations.allowed.shape[1]
    row, values = state * width + slot, states * width + player * states
    temperature = math.exp(-point[-1])
    total = by_u = by_value = 0.0
    for joint in range(joint_actions):
        if slots[player, joint] != slot:
            continue
        weight = _others_probability(equations, state, joint, player, player)
        payoff = equations.payoffs[player, state, joint]
        advantage = (1 - temperature) * payoff - point[values + state]
        start, stop = equations.rows.extent(state * joint_actions + joint)
        for position in range(start, stop):
            successor, probability = equations.rows.entry(state * joint_actions + joint, position)
            advantage += equations.discount * probability * point[values + successor]
            jacobian.add(row, values + successor, weight * equations.discount * probability)
        total += weight * advantage
        by_u += weight * temperature * payoff
        by_value -= weight
        for other in range(players):
            if other != player:
                theirs = slots[other, joint]
                slope = advantage * _others_probability(equations, state, joint, player, other)
                jacobian.add(row, state * width + theirs, slope * parts[_P_BY_Z, state, theirs])
                by_u += slope * parts[_P_BY_U, state, theirs]
    jacobian.add(row, values + state, by_value)
    jacobian.add(row, len(point) - 1, by_u)
    return total


@kernel(inline=True)
def _others_probability(
    equations: _Equations, state: int, joint: int, without: int, nor: int
) -> float:
    """That all but these two players play their parts of a joint action."""
    probability = 1.0
    for player in range(len(equations.slots)):
        if player != without and player != nor:
            probability *= equations.parts[_P, state, equations.slots[player, joint]]
    return probability


@kernel(inline=True)
def _entropy_term(
    equations: _Equations, point: np.ndarray, state: int, player: int, slot: int, jacobian: Rows
) -> float:
    """h(a) − Σ p h, with its derivatives taken from the Jacobian."""
    parts, width = equations.parts, equations.allowed.shape[1]
    row, temperature = state * width + slot, math.exp(-point[-1])
    total = by_u = 0.0
    for own in range(equations.first_slots[player], equations.first_slots[player + 1]):
        weight, log = (own == slot) - parts[_P, state, own], parts[_H, state, own]
        log_by_u = temperature * equations.log_centre[state, own] - parts[_P_BY_U, state, own]
        total += weight * log
        by_z = weight * parts[_H_BY_Z, state, own] - log * parts[_P_BY_Z, state, own]
        jacobian.add(row, state * width + own, -by_z)
        by_u += weight * log_by_u - log * parts[_P_BY_U, state, own]
    jacobian.add(row, len(point) - 1, -by_u)
    return total
