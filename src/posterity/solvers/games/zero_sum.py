"""Zero-sum games: the fixed point of Shapley's operator T, which solves each state's matrix game.

A Newton step evaluates the current pair of policies (Pollatschek and Avi-Itzhak 1969). Such steps
can cycle, so a run of them is kept only if it shrinks |Tv − v| by the discount, which
the step v ← Tv always does.
"""

from typing import NamedTuple

import numpy as np

from posterity._core.jit import kernel
from posterity.mdp.game import Game, GameObjective
from posterity.mdp.objectives import Discounted, Horizon
from posterity.mdp.policies import Policies
from posterity.solvers.games.profile import backup, best_values

_SETTLED = 1e-13  # the residual, relative to the rewards
_ROUNDING = 1e-15  # likewise, relative to the values
_MOST_STEPS = 100_000
_NEWTON_STEPS = 12
_ZERO = 1e-13
_LEAST_PIVOT = 1e-11


class _Step(NamedTuple):
    values: np.ndarray  # Tv
    policies: Policies
    residual: float


def minimax(game: Game, objective: GameObjective, guess: np.ndarray | None = None) -> Policies:
    """Optimal policies. `guess` is of the first player's values."""
    zeros = np.zeros(len(game.states))
    if isinstance(objective, Horizon):
        steps = [_shapley(game, objective.discount, zeros)]
        while len(steps) < objective.steps:
            steps.append(_shapley(game, objective.discount, steps[-1].values))
        return [np.concatenate([step.policies[k] for step in steps[::-1]]) for k in range(2)]
    return _fixed_point(game, objective, zeros if guess is None else guess).policies


def _fixed_point(game: Game, objective: Discounted, values: np.ndarray) -> _Step:
    step, wait, patience = _shapley(game, objective.discount, values), 0, 1
    settled = _SETTLED * np.abs(game.payoffs[0]).max()
    for _ in range(_MOST_STEPS):
        if step.residual <= max(settled, _ROUNDING * np.abs(step.values).max()):
            break
        if wait == 0:
            if newton := _newton(game, objective, step):
                step, patience = newton, 1
                continue
            wait, patience = patience, 2 * patience  # wasted Newton steps cost many of these
        before, step, wait = step, _shapley(game, objective.discount, step.values), wait - 1
        if step.residual >= before.residual:  # only rounding is left
            break
    return step


def _newton(game: Game, objective: Discounted, step: _Step) -> _Step | None:
    goal = objective.discount * step.residual
    for _ in range(_NEWTON_STEPS):
        [values] = best_values(game, objective, step.policies, (), game.payoffs[:1])
        step = _shapley(game, objective.discount, values)
        if step.residual < goal:
            return step
    return None


def _shapley(game: Game, discount: float, values: np.ndarray) -> _Step:
    q = backup(game, game.payoffs[:1], discount * values[None]).reshape(
        -1, *game.space.action_counts
    )
    improved, x, y = solve_matrix_games(q, *(own.allowed for own in game.space.own))
    return _Step(improved, [x[None], y[None]], np.abs(improved - values).max())


def solve_matrix_games(
    payoffs: np.ndarray, rows: np.ndarray, columns: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The values and optimal strategies of `payoffs[s, a, b]`, whose row player maximises.

    The masks `rows[s, a]` and `columns[s, b]` say what is allowed. Where nothing is, all is 0.

    Each is solved by the simplex method. With payoffs A scaled to [1, 2], the minimiser's programme
    is: maximise Σy subject to Ay ≤ 1 and y ≥ 0. It starts feasible, its optimum is 1/value, and its
    dual is the maximiser's programme.
    """
    states, height, width = payoffs.shape
    x, y = np.zeros((states, height)), np.zeros((states, width))
    tableau, labels = np.empty((height + 1, width + 1)), np.empty(height + width, np.int64)
    _solve_each(np.ascontiguousarray(payoffs), rows, columns, tableau, labels, x, y)
    for strategy in (x, y):
        strategy /= np.maximum(strategy.sum(axis=1, keepdims=True), _ZERO)
    return np.einsum("sa,sab,sb->s", x, payoffs, y), x, y


@kernel
def _solve_each(
    payoffs: np.ndarray,
    rows: np.ndarray,
    columns: np.ndarray,
    tableau: np.ndarray,
    labels: np.ndarray,
    x: np.ndarray,
    y: np.ndarray,
) -> None:
    """`labels` names the variable of each row, then of each column: the slacks come first."""
    states, height, width = payoffs.shape
    for state in range(states):
        _fill(tableau, payoffs[state], rows[state], columns[state])
        for place in range(height + width):
            labels[place] = place
        for count in range(100 * (height + width)):
            column = _entering(tableau, labels, count > 10 * (height + width))
            row = _leaving(tableau, column) if column >= 0 else -1
            if row < 0:
                break
            _pivot(tableau, row, column)
            labels[row], labels[height + column] = labels[height + column], labels[row]
        for row in range(height):
            if labels[row] >= height and tableau[row, width] > _ZERO:
                y[state, labels[row] - height] = tableau[row, width]
        for column in range(width):
            if labels[height + column] < height and tableau[height, column] > _ZERO:
                x[state, labels[height + column]] = tableau[height, column]


@kernel(inline=True)
def _fill(tableau: np.ndarray, payoffs: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> None:
    """A row or column that is not allowed is left at 0, and so is never pivoted on."""
    height, width = payoffs.shape
    low, high = np.inf, -np.inf
    for row in range(height):
        for column in range(width):
            if rows[row] and columns[column]:
                low, high = min(low, payoffs[row, column]), max(high, payoffs[row, column])
    span = high - low if high > low else 1.0
    for row in range(height):
        for column in range(width):
            is_used = rows[row] and columns[column]
            tableau[row, column] = 1 + (payoffs[row, column] - low) / span if is_used else 0.0
        tableau[row, width] = 1.0
    for column in range(width):
        tableau[height, column] = -1.0 if columns[column] else 0.0
    tableau[height, width] = 0.0


@kernel(inline=True)
def _entering(tableau: np.ndarray, labels: np.ndarray, may_be_cycling: bool) -> int:
    """The steepest column or, to break a cycle, that of the lowest label. −1 at the optimum."""
    height, best, lowest = len(tableau) - 1, -1, np.inf
    for column in range(tableau.shape[1] - 1):
        rank = float(labels[height + column]) if may_be_cycling else tableau[height, column]
        if tableau[height, column] < -_ZERO and rank < lowest:
            best, lowest = column, rank
    return best


@kernel(inline=True)
def _leaving(tableau: np.ndarray, column: int) -> int:
    """Of the rows that bind first, to within rounding, that of the largest pivot (Harris 1973)."""
    height, width = tableau.shape[0] - 1, tableau.shape[1] - 1
    bound, best, largest = np.inf, -1, _LEAST_PIVOT
    for row in range(height):
        if tableau[row, column] > _LEAST_PIVOT:
            bound = min(bound, (max(tableau[row, width], 0.0) + _ZERO) / tableau[row, column])
    for row in range(height):
        if tableau[row, column] > largest and tableau[row, width] <= bound * tableau[row, column]:
            best, largest = row, tableau[row, column]
    return best


@kernel(inline=True)
def _pivot(tableau: np.ndarray, row: int, column: int) -> None:
    inverse = 1 / tableau[row, column]
    tableau[row, column] = 1.0
    for place in range(tableau.shape[1]):
        tableau[row, place] *= inverse
    for other in range(len(tableau)):
        if other != row:
            share, tableau[other, column] = tableau[other, column], 0.0
            for place in range(tableau.shape[1]):
                tableau[other, place] -= share * tableau[row, place]
