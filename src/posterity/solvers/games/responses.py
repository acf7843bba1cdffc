"""What some players can do while the others keep to their policies. That is an MDP."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from posterity._core.arrays import thawed
from posterity._core.errors import ConvergenceError
from posterity.mdp.game import Game, GameObjective
from posterity.mdp.objectives import Horizon
from posterity.mdp.policies import Policies
from posterity.mdp.spaces import GameSpace
from posterity.mdp.tabular import Tabular, as_rows
from posterity.solvers.objectives import planner_for


class Coalition:
    """The `free` players, who choose together. The policies of these players are not read."""

    def __init__(self, space: GameSpace, free: Sequence[int]) -> None:
        self._space = space
        self._others = [k for k in range(len(space.action_counts)) if k not in free]
        self._choices = np.zeros(space.choices.shape[1], np.intp)  # its part of each joint action
        for player in free:
            self._choices = self._choices * space.action_counts[player] + space.choices[player]
        # [its choice, i]: the joint actions that each choice is part of
        self._members = self._choices.argsort(kind="stable").reshape(self._choices[-1] + 1, -1)
        self.allowed: Any = space.allowed[:, self._members].any(axis=2)

    def chances(self, policies: Policies, stage: int = 0) -> np.ndarray:
        """`[s, choice, i]`: the chance of each joint action, given the coalition's choice."""
        chances = np.ones((len(self.allowed), *self._members.shape))
        for player in self._others:
            policy = policies[player][min(stage, len(policies[player]) - 1)]
            chances *= policy[:, self._space.choices[player, self._members]]
        return chances

    def expect(self, chances: np.ndarray, payoffs: np.ndarray) -> np.ndarray:
        """From `[..., s, j]` to `[..., s, choice]`."""
        return np.ascontiguousarray((payoffs[..., self._members] * chances).sum(axis=-1))

    def matrix(self, chances: np.ndarray, joint_matrix: Any) -> Any:
        """The transitions, with a row for each state and choice."""
        states, choices, size = chances.shape
        if not sparse.issparse(joint_matrix):
            rows = joint_matrix.reshape(states, -1, states)[:, self._members]
            return np.ascontiguousarray((chances[:, :, None] @ rows).reshape(-1, states))
        columns = np.arange(states)[:, None] * self._members.size + self._members.ravel()
        entries = chances.ravel(), columns.ravel(), np.arange(0, chances.size + 1, size)
        return sparse.csr_array(entries, (states * choices, chances.size)) @ joint_matrix


def best_values(
    game: Game,
    objective: GameObjective,
    policies: Policies,
    free: Sequence[int],
    payoffs: np.ndarray,
) -> np.ndarray:
    """`[n, s]`: the most of each of `payoffs[n, s, j]` that the `free` players can get.

    With no one free, these are the values of the policies.
    """
    coalition = Coalition(game.space, free)
    if isinstance(objective, Horizon):
        values = np.zeros(payoffs.shape[:2])
        for stage in reversed(range(objective.steps)):
            q = coalition.expect(coalition.chances(policies, stage), backup(game, payoffs, values))
            values = q.max(axis=2, where=coalition.allowed, initial=-np.inf)
            values[:, game.space.terminal] = 0
        return values
    chances = coalition.chances(policies)
    rows = as_rows(coalition.matrix(chances, game.matrix))
    models = (Tabular(rows, r, coalition.allowed) for r in coalition.expect(chances, payoffs))
    return np.array([planned(model, objective).values[0] for model in models])


def facing(game: Game, policies: Policies, free: Sequence[int]) -> Game:
    """The game that is left to the `free` players by the others' stationary policies."""
    coalition = Coalition(game.space, free)
    chances = coalition.chances(policies)
    payoffs = coalition.expect(chances, game.payoffs[list(free)])
    matrix = coalition.matrix(chances, game.matrix)
    return Game.of(game.space.among(free), matrix, payoffs, game.start)


def backup(game: Game, payoffs: np.ndarray, later: np.ndarray) -> np.ndarray:
    """`[n, s, j]`: the payoffs, plus the expectation of the values `later[n, s']`."""
    return payoffs + (game.matrix @ later.T).T.reshape(payoffs.shape)


def planned(model: Tabular, objective: GameObjective) -> Any:
    """A planner that has solved the model."""
    planner = planner_for(objective, *model.rewards.shape)
    if not planner.solve(model._replace(allowed=thawed(model.allowed))):
        raise ConvergenceError(
            "Could not certify a best response: some states take too long to reach one another. "
            "Use a horizon, or a discount further from 1."
        )
    return planner
