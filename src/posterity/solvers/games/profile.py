"""What `solve` and `evaluate` return for a game."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from posterity.mdp.game import Game, GameObjective
from posterity.mdp.objectives import Horizon
from posterity.mdp.policies import Policies
from posterity.mdp.spaces import AddedEnd
from posterity.solvers.games.responses import best_values

TOLERANCE = 1e-10  # of the most that a player's value could be


@dataclass(frozen=True)
class Check:
    """Whether a condition holds and, if not, by how much it fails at worst, for whom and where."""

    holds: bool
    violation: float = 0.0
    player: Any = None
    state: Any = None

    def __bool__(self) -> bool:
        return self.holds


@dataclass(frozen=True, eq=False)
class Profile:
    """A policy for each player of a game. For a horizon, values are those at the first step."""

    game: Game
    objective: GameObjective
    staged: Policies = field(repr=False)

    @cached_property
    def policies(self) -> list[np.ndarray]:
        """`[k][s, a]`, or `[k][t, s, a]` for a horizon. The first action in a terminal state."""
        policies = [np.array(policy, order="C") for policy in self.staged]
        for policy in policies:
            policy[:, self.game.space.terminal, 0] = 1
        if not isinstance(self.objective, Horizon):
            return [policy[0] for policy in policies]
        steps = self.objective.steps
        return [policy.repeat(steps // len(policy), axis=0) for policy in policies]

    @cached_property
    def values(self) -> np.ndarray:
        """`[k, s]`."""
        return best_values(self.game, self.objective, self.staged, (), self.game.payoffs)

    @property
    def value(self) -> np.ndarray:
        """`[k]`: from the start."""
        return self.values @ self.game.start

    @cached_property
    def temptations(self) -> np.ndarray:
        """`[k, s]`: what a best response to the others would add to each value."""
        best = [self._best(player, [player]) for player in range(len(self.staged))]
        return np.maximum(best - self.values, 0)

    @property
    def exploitability(self) -> float:
        """The most that any player could gain, from any state, by changing policy alone."""
        return float(self.temptations.max())

    @property
    def nash(self) -> Check:
        """Li and Laber's Definition 4.1: no player gains by changing policy alone."""
        return self._check(self.temptations)

    @cached_property
    def adversarial(self) -> Check:
        """Definition 4.2: an equilibrium in which no player loses, whatever the others do."""
        least = [self._best(k, self._all_but(k), sign=-1) for k in range(len(self.staged))]
        return self._check(np.maximum(self.values - least, self.temptations))

    @cached_property
    def assumption_4_1(self) -> Check:
        """While any one other keeps their policy, no player gains, whatever the rest do."""
        excess = np.zeros_like(self.values)
        for player, keeper in itertools.permutations(range(len(self.staged)), 2):
            best = self._best(player, self._all_but(keeper))
            excess[player] = np.maximum(excess[player], best - self.values[player])
        return self._check(excess)

    def to_dict(self) -> dict[str, Any]:
        """By player, state and action, as `posterity solve --json` prints it."""
        states, players = self.game.states, self.game.players
        own = [at for at, state in enumerate(states) if not isinstance(state, AddedEnd)]
        document = {
            "objective": str(self.objective),
            "kind": self.game.kind,
            "exploitability": self.exploitability,
            "value": dict(zip(players, self.value.tolist(), strict=True)),
            "values": {
                player: {states[at]: values[at] for at in own}
                for player, values in zip(players, self.values.tolist(), strict=True)
            },
            "policy": self.labelled(0),
        }
        if isinstance(self.objective, Horizon):
            document["policy_by_step"] = list(map(self.labelled, range(self.objective.steps)))
        return document

    def labelled(self, step: int = 0) -> dict[Any, dict[Any, dict[Any, float]]]:
        """`{player: {state: {action: probability}}}`, without the actions that are never played."""
        game = self.game
        return {
            player: {
                state: {action: p for action, p in zip(actions, chances, strict=True) if p > 0}
                for state, chances in zip(
                    game.states, policy[min(step, len(policy) - 1)].tolist(), strict=True
                )
                if any(chances)
            }
            for player, actions, policy in zip(game.players, game.actions, self.staged, strict=True)
        }

    def _all_but(self, player: int) -> list[int]:
        return [other for other in range(len(self.staged)) if other != player]

    def _best(self, player: int, free: Sequence[int], sign: int = 1) -> np.ndarray:
        """The highest value that the `free` players can give `player` or, with −1, the lowest."""
        payoffs = sign * self.game.payoffs[player, None]
        return sign * best_values(self.game, self.objective, self.staged, free, payoffs)[0]

    def _check(self, excess: np.ndarray) -> Check:
        objective = self.objective
        steps = objective.steps if isinstance(objective, Horizon) else 1 / (1 - objective.discount)
        rounding = TOLERANCE * steps * np.abs(self.game.payoffs).max(axis=(1, 2))
        excess = np.where(excess <= rounding[:, None], 0, excess)
        if not excess.any():
            return Check(True)
        player, state = np.unravel_index(excess.argmax(), excess.shape)
        return Check(False, float(excess.max()), self.game.players[player], self.game.states[state])


@dataclass(frozen=True, eq=False)
class Equilibrium(Profile):
    """A certified Nash equilibrium. `selection` is the rule that chose it from any others."""

    selection: str

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"selection": self.selection}
