"""The posterior of a game: that of an MDP over joint actions, with a reward for each player."""

import dataclasses
import functools
from typing import Any, Self

import numpy as np
from scipy import sparse

from posterity._core.arrays import numeric
from posterity._core.errors import InputError, one_of
from posterity.mdp.game import COOPERATIVE, GENERAL_SUM, KINDS, ZERO_SUM, Game, checked_payoffs
from posterity.mdp.spaces import GameSpace
from posterity.mdp.task import Task
from posterity.mdp.trajectories import Trajectories, Transition
from posterity.mdp.validation import start_distribution
from posterity.posteriors.counts import Arrays, Counts
from posterity.posteriors.dirichlet import Dirichlet
from posterity.posteriors.parametric.prior import Parametric
from posterity.posteriors.parametric.returned import check_same_space
from posterity.posteriors.posterior import Posterior
from posterity.posteriors.rewards import KnownRewards, NormalGamma, reward_prior
from posterity.posteriors.tabular import ACTING_TOLERANCE, EXACT, TabularPrior, drawn_matrix

_DENSE_UP_TO = 200_000  # cells, below which a sparse matrix costs more than it saves


class MultiplayerPosterior(Posterior):
    """The first of its `parts` holds the dynamics. Any others hold only their players' rewards."""

    task: Task[GameSpace]

    def _begin(self, rewards: Any) -> None:
        task, count = self.task, len(self.task.space.players)
        self.kind = one_of("kind of game", task.game_kind or GENERAL_SUM, KINDS)
        if self.kind == ZERO_SUM and count != 2:
            raise InputError(f"A zero-sum game has 2 players, not {count}.")
        rewards = None if rewards is None else reward_prior(rewards, self.prior)
        self.known: np.ndarray | None = None
        if isinstance(rewards, KnownRewards):
            means = task.rewards if rewards.means is None else rewards.means
            if means is None:
                raise InputError("Give known rewards as an array [player, state, a1, …, aK].")
            self.known = checked_payoffs(means, task.space)
            rewards = KnownRewards(self.known[0])
        ranges = task.given_range or [None] * count
        are_apart = self.known is None and self.kind == GENERAL_SUM
        self.parts = [
            (Dirichlet() if player else over_joint_actions(self.prior, task.space)).posterior(
                Task(task.space, None, bounds, start=task.start), rewards or _centred(bounds)
            )
            for player, bounds in enumerate(ranges if are_apart else ranges[:1])
        ]

    def _check_arguments(self, rewards: Any) -> None:
        self.running(ACTING_TOLERANCE)

    @property
    def space(self) -> GameSpace:
        return self.parts[0].space

    @property
    def visits(self) -> np.ndarray:
        return self.parts[0].visits.reshape(-1, *self.task.space.action_counts)

    def add(self, steps: Trajectories) -> None:
        self._check_kind(steps.rewards)
        parts = [part.copy() for part in self.parts]
        for player, part in enumerate(parts):
            part.add(dataclasses.replace(steps, rewards=steps.rewards[:, player]))
        self.parts = parts

    def running(self, tolerance: float, space: GameSpace | None = None) -> "RunningGamePosterior":
        """Its draws are over `space`, which may have an added terminal state."""
        return RunningGamePosterior(self, tolerance, space or self.space)

    def caught_up(self, running: "RunningGamePosterior") -> Self:
        """A copy that believes what `running` does now."""
        copied = self.copy()
        copied.parts = [part.copy() for part in self.parts]
        for part, counts in zip(copied.parts, [running.counts, *running.others], strict=True):
            part.counts = counts.copied()
        return copied

    def _sample(self, count: int, rng: np.random.Generator, start: Any, alone: bool) -> list[Game]:
        running = self.running(EXACT).starting_in(start)
        return [running.sample(rng) for _ in range(count)]

    def mean(self, start: Any = None) -> Game:
        return self.running(EXACT).starting_in(start).mean()

    def to_arrays(self) -> Arrays:
        parts = [part.to_arrays() for part in self.parts]
        return {
            f"{k}.{name}": array for k, part in enumerate(parts) for name, array in part.items()
        }

    def restore(self, arrays: Arrays) -> None:
        self.parts = [part.copy() for part in self.parts]
        for k, part in enumerate(self.parts):
            own = [name for name in arrays if name.startswith(f"{k}.")]
            part.restore({name.partition(".")[2]: arrays[name] for name in own})

    @property
    def explains_anything(self) -> bool:
        return False

    def check_step(self, step: Transition) -> None:
        self._check_kind(self.task.space.checked_rewards(step.reward))
        for part, reward in zip(self.parts, step.reward.tolist(), strict=False):
            if not part.explains_anything:
                part.check_step(step._replace(reward=reward))

    def _check_kind(self, rewards: np.ndarray) -> None:
        if self.known is None and self.kind != GENERAL_SUM:
            implied = rewards[..., :1] * _signs(self.kind, rewards.shape[-1])
            if not (np.abs(rewards - implied) <= 1e-6 * np.abs(implied)).all():
                raise InputError(f'These rewards are not {self.kind}. Use kind="general-sum".')


class RunningGamePosterior:
    """It learns step by step and draws games, and leaves the posterior that it came from alone."""

    def __init__(self, posterior: MultiplayerPosterior, tolerance: float, space: GameSpace) -> None:
        self._posterior, self.space = posterior, space
        first, *others = posterior.parts
        self._first = first.copy()
        self._first.counts = first.counts.copied()
        self.dynamics: Any = self._first.running(tolerance)
        self.others = [part.counts.copied().with_room() for part in others]
        self._rewards = [part.rewards.running(part.task) for part in others]
        self.starting_in(None)

    @property
    def counts(self) -> Counts:
        return self.dynamics.counts

    def starting_in(self, start: Any) -> Self:
        """Let its games start in a user's `start`, or else in the task's."""
        task = self._posterior.task
        given = start_distribution(task.start if start is None else start, task.space)
        self.start = np.pad(given, (0, len(self.space.states) - len(given)))
        return self

    def update(self, transition: Transition) -> bool:
        first, *steps = (transition._replace(reward=own) for own in transition.reward.tolist())
        if self.dynamics.update(first):
            self.dynamics = self._first.prior.service(self.dynamics, self._first.task)
        for index, counts in enumerate(self.others):
            if counts.update(steps[index]):
                self.others[index] = counts.with_room()
        return False

    def sample(self, rng: np.random.Generator) -> Game:
        model = self.dynamics.sample(rng)
        means = [model.rewards.copy()]
        for rewards, counts in zip(self._rewards, self.others, strict=True):
            rewards.draw_means(counts.pairs, model, rng)
            means.append(model.rewards.copy())
        return self._game(drawn_matrix(model), means)

    def mean(self) -> Game:
        matrix, _ = self._first.prior.mean_model(self.dynamics, self._first.task)
        rewards, counts = [self.dynamics.rewards, *self._rewards], [self.counts, *self.others]
        means = [own.expected_means(seen.pairs) for own, seen in zip(rewards, counts, strict=True)]
        matrix = sparse.csr_array(matrix)
        matrix.resize((self.space.allowed.size, matrix.shape[1]))
        return self._game(matrix.multiply(self.space.allowed.reshape(-1, 1)).tocsr(), means)

    def _game(self, matrix: Any, means: list[Any]) -> Game:
        """From a matrix and rewards that may cover an added terminal state."""
        posterior, allowed = self._posterior, self.space.allowed
        given, players = len(posterior.task.space.states), len(self.space.players)
        learned = np.reshape(means, (len(means), -1, allowed.shape[1]))[:, :given]
        payoffs = np.zeros((players, *allowed.shape))
        if posterior.known is None:
            payoffs[:, :given] = learned * _signs(posterior.kind, players)[:, None, None]
        else:
            payoffs[:, :given] = posterior.known
        if sparse.issparse(matrix) and allowed.size * len(allowed) <= _DENSE_UP_TO:
            matrix = matrix.toarray()
        matrix = matrix[: allowed.size, : len(allowed)].copy()
        return Game.of(self.space, matrix, payoffs * allowed, self.start)


def _signs(kind: str, players: int) -> np.ndarray:
    return np.ones(players) if kind in (COOPERATIVE, GENERAL_SUM) else np.array([1.0, -1.0])


def _centred(bounds: tuple[float, float] | None) -> NormalGamma:
    """An optimistic prior for one player would be a pessimistic one for an opponent."""
    return NormalGamma(None if bounds is None else sum(bounds) / 2)


def over_joint_actions(prior: TabularPrior, space: GameSpace) -> TabularPrior:
    """A parametric prior's function may return a game, or its transitions."""
    if not isinstance(prior, Parametric):
        return prior
    if isinstance(prior.at_median, Game):
        check_same_space(prior.at_median.space, space)
    function = prior.function

    @functools.wraps(function)
    def transitions(*arguments: Any, **named: Any) -> Any:
        returned = function(*arguments, **named)
        returned = returned.transitions if isinstance(returned, Game) else returned
        if sparse.issparse(returned):
            return returned
        array = numeric("A game's parametric function returns only transitions, which", returned)
        return array.reshape(len(array), -1, array.shape[-1]) if array.ndim > 3 else array

    return dataclasses.replace(prior, function=transitions)
