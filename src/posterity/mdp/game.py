"""A finite Markov game: an MDP over joint actions, with a reward for each player."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from posterity._core.arrays import frozen, numeric
from posterity._core.errors import InputError
from posterity._core.types import Label, LabelSet, Matrix, Start
from posterity.mdp import validation
from posterity.mdp.finite import MDP, Outcomes, mdp_from_outcomes, model_over
from posterity.mdp.labels import Labels
from posterity.mdp.objectives import Discounted, Horizon, Objective
from posterity.mdp.spaces import GameSpace
from posterity.mdp.task import Task, checked_ranges
from posterity.mdp.trajectories import MAX_REWARD

COOPERATIVE, ZERO_SUM, GENERAL_SUM = "cooperative", "zero-sum", "general-sum"
KINDS = {kind: kind for kind in (COOPERATIVE, ZERO_SUM, GENERAL_SUM)}
_ROUNDING = 1e-14

GameObjective = Discounted | Horizon
_OwnActions = LabelSet | Callable[[Any], Iterable[Label]]


class Game:
    """A finite game, in which all players see the state, act at once, and maximise.

    Args:
        transitions: probabilities `[s, a1, …, aK, s']`, or a SciPy sparse matrix with a row for
            each state and joint action, in that order.
        rewards: mean rewards `[k, s, a1, …, aK]`.
        start, terminal, states, objective: as for `MDP`.
        players: labels. By default, 0, 1, 2, …
        actions: for each player, a list of labels.
        allowed: for each player, a mask `[s, a]`.
        costs: must be false. Give a cost as a negative reward.

    Example:
        >>> import numpy as np
        >>> import posterity as po
        >>> wins = np.array([[[1, -1], [-1, 1]]])  # matching pennies: one state, two actions each
        >>> pennies = po.Game(np.ones((1, 2, 2, 1)), [wins, -wins])
        >>> pennies.kind, po.solve(pennies, po.Horizon(1)).policies[0].round(3).tolist()
        ('zero-sum', [[[0.5, 0.5]]])

    References:
        Shapley (1953), Stochastic games. Li and Laber (2019), section 4.
    """

    def __init__(
        self,
        transitions: Matrix,
        rewards: ArrayLike,
        start: Start | None = None,
        *,
        terminal: Label | Iterable[Label] = (),
        allowed: Sequence[ArrayLike] | Mapping[Any, ArrayLike] | None = None,
        states: LabelSet | None = None,
        players: LabelSet | None = None,
        actions: Sequence[LabelSet] | Mapping[Any, LabelSet] | None = None,
        objective: Objective | None = None,
        costs: bool = False,
    ) -> None:
        _refuse_costs(costs)
        rewards = numeric("rewards", rewards)
        if rewards.ndim < 3 or len(rewards) != rewards.ndim - 2 or not rewards.size:
            raise InputError(
                "A game's rewards are indexed [player, state, action of the first player, …, "
                f"action of the last]; their shape is {rewards.shape}."
            )
        _, size, *counts = rewards.shape
        is_plain = all(given is None for given in (states, actions, allowed, players))
        if is_plain and isinstance(terminal, tuple) and not terminal:
            self.space = _numbered_space(size, *counts)
        else:
            self.space = GameSpace.of(
                size if states is None else states,
                counts if actions is None else actions,
                terminal,
                allowed,
                players,
            )
        self.payoffs = checked_payoffs(rewards, self.space)
        self.matrix = _checked_matrix(transitions, self.space)
        self.start = validation.start_distribution(start, self.space)
        self.objective = None if objective is None else game_objective(objective)

    @staticmethod
    def from_function(
        start: Label | Mapping[Any, float],
        actions: Sequence[_OwnActions] | Mapping[Any, _OwnActions],
        outcomes: Callable[[Any, Any], Iterable[Sequence[Any]]],
        *,
        costs: bool = False,
        objective: Objective | None = None,
        max_states: int = 2_000_000,
    ) -> "Game":
        """Build a sparse game of all the states that can be reached from the start.

        Args:
            start, objective, max_states: as for `MDP.from_function`.
            actions: a list with an entry for each player, or a dict by player. An entry is a list
                of actions, or a function from a state to those that it allows. A state in which
                any player has none is terminal.
            outcomes: a function of a state and a tuple of the players' actions. It gives tuples
                `(probability, next state, rewards)`, with a reward for each player. A fourth entry,
                if true, ends the episode.
            costs: must be false. Give a cost as a negative reward.

        Returns:
            A game whose states are listed in the order in which they were first reached.

        Example:
            >>> import posterity as po
            >>> def outcomes(state, coins):
            ...     win = 1 if coins[0] == coins[1] else -1
            ...     yield 1.0, "over", (win, -win), True
            >>> sides = ["heads", "tails"]
            >>> pennies = po.Game.from_function("toss", {"even": sides, "odd": sides}, outcomes)
            >>> po.solve(pennies, po.Horizon(1)).policies[1][0, 0].round(3).tolist()
            [0.5, 0.5]
        """
        from posterity.mdp.reachable import reachable_game

        _refuse_costs(costs)
        return reachable_game(start, actions, outcomes, max_states, objective)

    @classmethod
    def of(cls, space: GameSpace, matrix: Matrix, payoffs: np.ndarray, start: np.ndarray) -> "Game":
        """From parts that need no checks: a matrix (S·J, S), and payoffs `[k, s, j]`."""
        game = cls.__new__(cls)
        game.space, game.matrix, game.payoffs, game.start = space, matrix, payoffs, start
        game.objective = None
        return game

    @property
    def players(self) -> Labels:
        """The labels of the players."""
        return self.space.players

    @property
    def states(self) -> Labels:
        """The labels of the states."""
        return self.space.states

    @property
    def actions(self) -> tuple[Labels, ...]:
        """The labels of each player's actions."""
        return tuple(own.actions for own in self.space.own)

    @property
    def transitions(self) -> Any:
        """`[s, a1, …, aK, s']`, or a sparse matrix with a row for each state and joint action."""
        if sparse.issparse(self.matrix):
            return self.matrix
        return self.matrix.reshape(len(self.states), *self.space.action_counts, -1)

    @property
    def rewards(self) -> np.ndarray:
        """The mean rewards `[k, s, a1, …, aK]`."""
        return self.payoffs.reshape(len(self.players), -1, *self.space.action_counts)

    @cached_property
    def kind(self) -> str:
        """One of cooperative, zero-sum and general-sum."""
        return kind_of(self.payoffs[:, self.space.allowed], any(self.space.terminal))

    def mdp(self, player: Label = 0) -> MDP:
        """The MDP over joint actions, with one player's rewards."""
        joint, is_sparse = self.space, sparse.issparse(self.matrix)
        transitions = self.matrix if is_sparse else self.matrix.reshape(*joint.shape, -1)
        rewards = self.payoffs[self.players.locate(player)]
        return model_over(joint, transitions, rewards, start=self.start, objective=self.objective)

    def objective_or_own(self, objective: Objective | None) -> GameObjective:
        """`objective` or, if that is None, the game's own."""
        return game_objective(self.objective if objective is None else objective)

    def task(
        self,
        objective: GameObjective,
        reward_range: ArrayLike | None = None,
        kind: str | None = None,
    ) -> Task[GameSpace]:
        """What the players are told. They read the rewards only if they are said to know them."""
        if reward_range is None:
            reward_range = [self.mdp(player).reward_range for player in self.players]
        kind = kind or kind_of(self.payoffs[:, self.space.allowed], can_end=True)
        ranges = checked_ranges(reward_range, self.space)
        return Task(self.space, objective, ranges, self.rewards, self.start, kind)

    def __repr__(self) -> str:
        return f"Game({self.kind}, {self.space})"


def game_from_outcomes(
    outcomes: Outcomes, listed: GameSpace, start: Any = None, objective: Objective | None = None
) -> Game:
    """`mdp_from_outcomes`, where actions are joint and rewards are `[k, outcome]`."""
    # Whether anything is at stake is all that the MDP needs to tell which states are terminal.
    at_stake = outcomes._replace(reward=outcomes.reward.any(axis=0).astype(float))
    mdp = mdp_from_outcomes(at_stake, listed.states, listed.actions, start)

    actions, players = [own.actions for own in listed.own], listed.players
    allowed = mdp.allowed.reshape(-1, *listed.action_counts)
    axes = range(1, allowed.ndim)
    masks = [allowed.any(axis=tuple(other for other in axes if other != own)) for own in axes]
    space = GameSpace.of(mdp.states, actions, mdp.terminal, masks, players)
    if (missing := space.allowed & ~mdp.allowed).any():
        raise InputError(
            f"The table of outcomes has no row for {space.name_pair(missing.argmax())}. The "
            "players choose independently, so list every combination of their actions in a state."
        )
    pairs, probability = outcomes.state * allowed[0].size + outcomes.action, outcomes.probability
    totals = np.maximum(np.bincount(pairs, probability, allowed.size), 1e-300)
    sums = [np.bincount(pairs, probability * own, allowed.size) for own in outcomes.reward]
    return Game(
        mdp.transitions,
        np.reshape(sums / totals, (len(players), *allowed.shape)),
        mdp.start,
        terminal=mdp.terminal,
        allowed=masks,
        states=mdp.states,
        players=players,
        actions=actions,
        objective=objective,
    )


@lru_cache(maxsize=4)
def _numbered_space(states: int, *actions: int) -> GameSpace:
    """Games often come many of one shape, and this is most of the work of making a small one."""
    return GameSpace.of(states, actions)


def _refuse_costs(costs: bool) -> None:
    if costs:
        raise InputError(
            "Every player of a game maximises, so it takes no costs. Give each cost as a negative "
            "reward; a value is then minus the expected cost."
        )


def game_objective(objective: Any) -> GameObjective:
    if not isinstance(objective, GameObjective):
        given = "and has none" if objective is None else f"not {objective}"
        raise InputError(f"A game needs a discount or a horizon as its objective, {given}.")
    return objective


def kind_of(rewards: np.ndarray, can_end: bool) -> str:
    """From rewards `[k, n]`. A constant sum is as good as 0, unless play can end."""
    rounding = _ROUNDING * np.abs(rewards).max()
    if np.ptp(rewards, axis=0).max() <= rounding:
        return COOPERATIVE
    sums = rewards.sum(axis=0)
    if len(rewards) == 2 and np.abs(sums - (0 if can_end else sums[0])).max() <= rounding:
        return ZERO_SUM
    return GENERAL_SUM


def checked_payoffs(rewards: Any, space: GameSpace) -> np.ndarray:
    """From rewards `[k, s, a1, …, aK]`, a copy as `[k, s, j]` that is 0 where not allowed."""
    rewards, shape = numeric("rewards", rewards), (len(space.players), len(space.states))
    if rewards.shape != shape + space.action_counts:
        raise InputError(
            "For these players, states and actions, rewards needs shape "
            f"{shape + space.action_counts}, not {rewards.shape}."
        )
    payoffs = np.where(space.allowed, rewards.reshape(*shape, -1), 0.0)
    validation.check_pairs(
        np.abs(payoffs).max(axis=0) <= MAX_REWARD,
        space,
        f"The rewards of {{}} must be finite numbers, within ±{MAX_REWARD:g}.",
    )
    return frozen(payoffs)


def _checked_matrix(transitions: Any, space: GameSpace) -> Any:
    size, choices = len(space.states), math.prod(space.action_counts)
    shape: tuple[int, ...]
    if sparse.issparse(transitions):
        array, shape = validation.sparse_copy("transitions", transitions), (size * choices, size)
    else:
        array = numeric("transitions", transitions, copy=None)
        shape = (size, *space.action_counts, size)
    if array.shape != shape:
        raise InputError(f"For these rewards, transitions needs shape {shape}, not {array.shape}.")
    matrix = array if sparse.issparse(array) else array.reshape(-1, size)
    return validation.normalised(matrix, space)
