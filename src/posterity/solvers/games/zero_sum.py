"""Zero-sum games: the fixed point of Shapley's operator T, which solves each state's matrix game.

A Newton step evaluates the current pair of policies (Pollatschek and Avi-Itzhak 1969). Such steps
can cycle, so a run of them is kept only if it shrinks |Tv − v| by the discount, which
the step v ← Tv always does.
"""

from typing import NamedTuple

import numpy as np

from posterity.mdp.game import Game, GameObjective
from posterity.mdp.objectives import Discounted, Horizon
from posterity.mdp.policies import Policies
from posterity.solvers.games.matrix import solve_matrix_games
from posterity.solvers.games.responses import backup, best_values

_SETTLED = 1e-13  # the residual, relative to the rewards
_ROUNDING = 1e-15  # likewise, relative to the values
_MOST_STEPS = 100_000
_NEWTON_STEPS = 12


class _Step(NamedTuple):
    values: np.ndarray  # Tv
    policies: Policies
    residual: float


def minimax(game: Game, objective: GameObjective, guess: np.ndarray | None = None) -> Policies:
    """Optimal policies. `guess` is of the first player's values."""
    zeros = np.zeros(len(game.states))
    if isinstance(objective, Horizon):
        steps = [_shapley(game, 1.0, zeros)]
        while len(steps) < objective.steps:
            steps.append(_shapley(game, 1.0, steps[-1].values))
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
