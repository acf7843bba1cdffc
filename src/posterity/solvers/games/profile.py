"""A policy for each player of a game: its values, and whether it is an equilibrium.

Both come from best responses. While some players keep to their policies, the rest face an MDP.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from scipy import sparse

from posterity._core.arrays import thawed
from posterity._core.errors import ConvergenceError, InputError, whole_number
from posterity._core.jit import kernel
from posterity._core.types import Label, Seed
from posterity.mdp.finite import MDP
from posterity.mdp.game import Game, GameObjective
from posterity.mdp.objectives import Horizon, horizon_of
from posterity.mdp.paths import long_run_distribution, simulated_paths
from posterity.mdp.policies import Policies
from posterity.mdp.spaces import AddedEnd, GameSpace
from posterity.mdp.tabular import Tabular, as_rows
from posterity.report.notebook import Shown
from posterity.solvers.planners import Planner, planner_for

if TYPE_CHECKING:
    import pandas as pd

_TOLERANCE = 1e-10  # of the most that a player's value could be


@dataclass(frozen=True)
class Check:
    """Whether a condition holds and, if not, by how much it fails at worst, for whom and where."""

    holds: bool
    violation: float = 0.0
    player: Label = None
    state: Label = None

    def __bool__(self) -> bool:
        return self.holds


@dataclass(frozen=True, eq=False)
class Profile(Shown):
    """A policy for each player of a game, as `evaluate` returns it.

    Arrays are indexed by player k, state s and action a. For a horizon, values are those at the
    first step.

    Attributes:
        game, objective: what the policies are judged in, and by.
        staged: each player's probabilities `[stage, s, a]`, with one stage if they never change.

    Example:
        >>> import posterity as po
        >>> apart = po.evaluate(po.coordination(), [[0, 0], [1, 1]])  # one goes left, one right
        >>> apart.value.tolist(), bool(apart.nash)
        ([0.0, 0.0], False)

    References:
        Li and Laber (2019), section 4.
    """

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
        """`[k, s]`: each player's value from each state."""
        return best_values(self.game, self.objective, self.staged, (), self.game.payoffs)

    @property
    def value(self) -> np.ndarray:
        """`[k]`: each player's value from the start."""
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

    def to_frame(self) -> "pd.DataFrame":
        """A row for each action that is played, with the player's value at the first step."""
        game = self.game
        frame = policies_frame(game.space, self.staged, horizon_of(self.objective))
        players, states = frame.player.tolist(), frame.state.tolist()
        values = self.values[game.players.find_all(players), game.states.find_all(states)]
        return frame.assign(value=np.where(frame.get("step", 0), np.nan, values))

    def labelled(self, step: int = 0) -> dict[Any, dict[Any, dict[Any, float]]]:
        """`{player: {state: {action: probability}}}`, without the actions that are never played."""
        return labelled(self.game.space, self.staged, step)

    def action(self, state: Label, step: int = 0) -> tuple[Any, ...] | None:
        """Each player's action in a state, after `step` steps. None if the state is terminal.

        It is refused where a player mixes actions. `labelled` gives their probabilities.
        """
        space, index = self.game.space, self.game.states.find(state)
        step = whole_number("step", step, least=0, most=(horizon_of(self.objective) or np.inf) - 1)
        if space.terminal[index]:
            return None
        actions = []
        for player, own, policy in zip(space.players, space.own, self.staged, strict=True):
            shares = policy[min(step, len(policy) - 1), index]
            if shares.max() < 1 - _TOLERANCE:
                raise InputError(
                    f"Player {player!r} mixes actions in state {state!r}, and any one of them "
                    "could be exploited. Draw one by the probabilities that labelled() gives."
                )
            actions.append(own.actions[int(shares.argmax())])
        return tuple(actions)

    def stationary(self) -> np.ndarray:
        """`[s]`: the long-run share of time in each state under these policies, from the start.

        Where episodes end, it is the probability of ending in each terminal state.
        """
        if horizon_of(self.objective):
            raise InputError(
                "With a horizon, episodes end, so there is no long run. Use simulate() to see "
                "which states are visited."
            )
        game, everyone = self.game, Coalition(self.game.space, ())
        moves = sparse.csr_array(everyone.matrix(everyone.probabilities(self.staged), game.matrix))
        chain = MDP(
            moves, np.zeros((len(game.states), 1)), game.start, terminal=game.space.terminal
        )
        return long_run_distribution(chain, np.zeros(len(game.states), np.int64))

    def simulate(self, steps: int | None = None, paths: int = 1, rng: Seed = 0) -> "pd.DataFrame":
        """Follow the policies from the start, with a row for each step of each path.

        Args:
            steps: the most that a path takes; by default the horizon, or 100.
            paths: how many.
            rng: a seed or a NumPy Generator.

        Returns:
            A log as `fit_game` reads it, with action_NAME and reward_NAME for each player. Rewards
            are the means, which are all that a game holds.
        """
        game, space, horizon = self.game, self.game.space, horizon_of(self.objective)
        steps = (horizon or 100) if steps is None else steps
        steps = whole_number("steps", steps, most=horizon or np.inf)
        everyone, stages = Coalition(space, ()), range(min(steps, max(map(len, self.staged))))
        policy = np.array([everyone.probabilities(self.staged, stage)[:, 0] for stage in stages])
        table = simulated_paths(game.mdp(game.players[0]), policy, paths, steps, rng)
        states = space.states.find_all(table["state"].tolist())
        joint = space.actions.find_all(table.pop("action").tolist())
        columns = {}
        for k, (player, own) in enumerate(zip(space.players, space.own, strict=True)):
            columns[f"action_{player}"] = own.actions.take(space.choices[k, joint])
            columns[f"reward_{player}"] = game.payoffs[k, states, joint]
        order = ["subject", "time", "state", *columns, "next_state", "terminated"]
        return table.assign(**columns)[order].infer_objects()

    def plot(self) -> NoReturn:
        """Refuse, since `Solution.plot` has no way to show players who mix their actions."""
        raise InputError(
            "A plot of a policy shows one action in each state, but a game has several players, "
            "who may mix theirs. Use to_frame(), which has their probabilities and values."
        )

    def _all_but(self, player: int) -> list[int]:
        return [other for other in range(len(self.staged)) if other != player]

    def _best(self, player: int, free: Sequence[int], sign: int = 1) -> np.ndarray:
        """The highest value that the `free` players can give `player` or, with −1, the lowest."""
        payoffs = sign * self.game.payoffs[player, None]
        return sign * best_values(self.game, self.objective, self.staged, free, payoffs)[0]

    def _check(self, excess: np.ndarray) -> Check:
        objective = self.objective
        steps = 1 / (1 - objective.discount) if objective.discount < 1 else np.inf
        steps = min(steps, horizon_of(objective) or steps)
        rounding = _TOLERANCE * steps * np.abs(self.game.payoffs).max(axis=(1, 2))
        excess = np.where(excess <= rounding[:, None], 0, excess)
        if not excess.any():
            return Check(True)
        player, state = np.unravel_index(excess.argmax(), excess.shape)
        return Check(False, float(excess.max()), self.game.players[player], self.game.states[state])

    def _shown(self) -> list[Any]:
        return [f"Exploitability: {self.exploitability:.3g} ({self.objective})", self.to_frame()]


@dataclass(frozen=True, eq=False)
class Equilibrium(Profile):
    """A Nash equilibrium, certified by each player's best response. `solve` returns it.

    Attributes:
        selection: the rule that chose it from any other equilibria.

    Example:
        >>> import posterity as po
        >>> equilibrium = po.solve(po.coordination(left=0.2, right=0.6))
        >>> equilibrium.labelled()[0]["hunt"]
        {'right': 1.0}
    """

    selection: str

    def to_dict(self) -> dict[str, Any]:
        """As for a `Profile`, with the `selection`."""
        return super().to_dict() | {"selection": self.selection}


def labelled(space: GameSpace, staged: Policies, step: int = 0) -> dict[Any, Any]:
    """`Profile.labelled`, for any policies."""
    return {
        player: {
            state: {action: p for action, p in zip(own.actions, shares, strict=True) if p > 0}
            for state, shares in zip(
                space.states, policy[min(step, len(policy) - 1)].tolist(), strict=True
            )
            if any(shares)
        }
        for player, own, policy in zip(space.players, space.own, staged, strict=True)
    }


def policies_frame(space: GameSpace, staged: Policies, horizon: int) -> "pd.DataFrame":
    """A row for each action that a player of a game takes, and for a horizon at each step."""
    import pandas as pd

    rows = [
        (step, state, player, action, chance)
        for step in range(horizon or 1)
        for player, policy in labelled(space, staged, step).items()
        for state, chances in policy.items()
        for action, chance in chances.items()
    ]
    frame = pd.DataFrame(rows, columns=["step", "state", "player", "action", "probability"])
    return frame if horizon else frame.drop(columns="step")


class Coalition:
    """The `free` players, who choose together. The policies of these players are not read."""

    def __init__(self, space: GameSpace, free: Sequence[int]) -> None:
        self._others = [k for k in range(len(space.action_counts)) if k not in free]
        self._members, self._parts = _joint_actions(space.action_counts, tuple(free))
        self.allowed: Any = space.allowed[:, self._members].any(axis=2)

    def probabilities(self, policies: Policies, stage: int = 0) -> np.ndarray:
        """`[s, choice, i]`: the probability of each joint action, given the coalition's choice."""
        probabilities = np.ones((len(self.allowed), *self._members.shape))
        for player in self._others:
            policy = policies[player][min(stage, len(policies[player]) - 1)]
            probabilities *= policy[:, self._parts[player]]
        return probabilities

    def expect(self, probabilities: np.ndarray, payoffs: np.ndarray) -> np.ndarray:
        """From `[..., s, j]` to `[..., s, choice]`."""
        return np.ascontiguousarray((payoffs[..., self._members] * probabilities).sum(axis=-1))

    def matrix(self, probabilities: np.ndarray, joint_matrix: Any) -> Any:
        """The transitions, with a row for each state and choice."""
        states, choices, size = probabilities.shape
        if not sparse.issparse(joint_matrix):
            rows = joint_matrix.reshape(states, -1, states)[:, self._members]
            return np.ascontiguousarray((probabilities[:, :, None] @ rows).reshape(-1, states))
        columns = np.arange(states)[:, None] * self._members.size + self._members.ravel()
        entries = probabilities.ravel(), columns.ravel(), np.arange(0, probabilities.size + 1, size)
        return sparse.csr_array(entries, (states * choices, probabilities.size)) @ joint_matrix


@lru_cache(maxsize=32)
def _joint_actions(counts: tuple[int, ...], free: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """`[choice, i]`: those that hold each choice of a coalition; and each player's part."""
    parts = np.indices(counts).reshape(len(counts), -1)
    choices = np.zeros(parts.shape[1], np.intp)
    for player in free:
        choices = choices * counts[player] + parts[player]
    members = choices.argsort(kind="stable").reshape(choices[-1] + 1, -1)
    return members, parts[:, members]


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
            q = coalition.expect(
                coalition.probabilities(policies, stage),
                backup(game, payoffs, objective.discount * values),
            )
            values = q.max(axis=2, where=coalition.allowed, initial=-np.inf)
            values[:, game.space.terminal] = 0
        return values
    probabilities = coalition.probabilities(policies)
    rows = as_rows(coalition.matrix(probabilities, game.matrix))
    models = (Tabular(rows, r, coalition.allowed) for r in coalition.expect(probabilities, payoffs))
    return np.array([planned(model, objective).values[0] for model in models])


def is_plainly_nash(profile: Profile) -> bool:
    """A quick proof of `nash`: no best response adds more than 1 / (1 − γ) gains of one step."""
    game, objective = profile.game, profile.objective
    if isinstance(objective, Horizon):
        return False
    q = backup(game, game.payoffs, objective.discount * profile.values)
    gains = one_step_gains(game.space, np.concatenate(profile.staged, axis=2)[0], q, profile.values)
    largest = np.abs(game.payoffs).max(axis=(1, 2))
    return bool((gains <= _TOLERANCE / 2 * largest[:, None]).all())


def one_step_gains(
    space: GameSpace, policy: np.ndarray, q: np.ndarray, values: np.ndarray
) -> np.ndarray:
    """`[k, s]`: the most that a player gains over `values` by another action in the games `q`.

    `policy[s, slot]` has the players' probabilities side by side.
    """
    firsts = np.array([0, *itertools.accumulate(space.action_counts[:-1])])
    gains = np.zeros((*values.shape, max(space.action_counts)))
    excess = np.ascontiguousarray((q - values[..., None]) * space.allowed)
    _add_gains(excess, space.choices, firsts, np.ascontiguousarray(policy), gains)
    return gains.max(axis=2)


@kernel
def _add_gains(
    excess: np.ndarray, parts: np.ndarray, firsts: np.ndarray, policy: np.ndarray, gains: np.ndarray
) -> None:
    players, states, joint_actions = excess.shape
    for player in range(players):
        for state in range(states):
            for joint in range(joint_actions):
                gain = excess[player, state, joint]
                for other in range(players):
                    if other != player:
                        gain *= policy[state, firsts[other] + parts[other, joint]]
                gains[player, state, parts[player, joint]] += gain


def facing(game: Game, policies: Policies, free: Sequence[int]) -> Game:
    """The game that is left to the `free` players by the others' stationary policies."""
    coalition = Coalition(game.space, free)
    probabilities = coalition.probabilities(policies)
    payoffs = coalition.expect(probabilities, game.payoffs[list(free)])
    matrix = coalition.matrix(probabilities, game.matrix)
    return Game.of(game.space.among(free), matrix, payoffs, game.start)


def backup(game: Game, payoffs: np.ndarray, later: np.ndarray) -> np.ndarray:
    """`[n, s, j]`: the payoffs, plus the expectation of the values `later[n, s']`."""
    return payoffs + (game.matrix @ later.T).T.reshape(payoffs.shape)


def planned(model: Tabular, objective: GameObjective) -> Planner:
    """A planner that has solved the model."""
    planner = planner_for(objective, *model.rewards.shape)
    if not planner.solve(model._replace(allowed=thawed(model.allowed))):
        raise ConvergenceError(
            "Could not certify a best response: some states take too long to reach one another. "
            "Use a horizon, or a discount further from 1."
        )
    return planner
