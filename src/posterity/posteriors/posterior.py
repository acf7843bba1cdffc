"""`Prior` and `Posterior`: learn from steps, and draw models.

A prior decides how its posterior is worked out. `tabular` counts visits to finite states, `games`
does so with a reward for each player, and `regression` fits functions of continuous states.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from posterity._core.errors import InputError, whole_number
from posterity._core.randomness import generator
from posterity._core.types import Action, Label, LabelSet, Seed, Start, State
from posterity.mdp.columns import StateSet
from posterity.mdp.continuous import Terminal
from posterity.mdp.labels import as_list
from posterity.mdp.spaces import FiniteSpace
from posterity.mdp.task import Task, checked_ranges, state_space
from posterity.mdp.trajectories import Trajectories, Transition
from posterity.mdp.validation import start_distribution
from posterity.posteriors.counts import Arrays
from posterity.posteriors.rewards import Rewards

if TYPE_CHECKING:
    import pandas as pd


class Prior(ABC):
    """A distribution over the dynamics before any data. It is frozen and checked."""

    @abstractmethod
    def posterior(self, task: Task[Any], rewards: Rewards = None) -> "Posterior":
        """The posterior before any data. `rewards` are known ones, or a prior on them."""


class Posterior:
    """What is believed about an MDP or a game, given the steps seen.

    Args:
        states, actions: counts, lists of labels, or discrete Gymnasium spaces. For continuous
            states, give `Variables` or a Box.
        rewards: a prior, or the known mean rewards. With finite states these are `Beta()`,
            `NormalGamma()` or an array `[s, a]`, and are needed unless the prior supplies them.
            With continuous states they are `Linear()`, `GaussianProcess()` or a function of
            `(states, actions, next_states)`, and by default are learned as the dynamics are.
        prior: the prior on the dynamics. By default `Dirichlet()` or, with continuous states,
            `GaussianProcess()`.
        reward_range: the lowest and highest mean reward, where the reward prior needs them.
        terminal, allowed: as for `MDP`, `ContinuousMDP` or `Game`.
        start: with finite states, the state or distribution in which episodes begin.
        players: for a game, their number or their labels; or give `actions` as a dict by player.
            Actions, `allowed` and perhaps `reward_range` are then given for each player. Known
            rewards are `[k, s, a1, …, aK]`, and learned ones are normal-gamma by default.
        kind: for a game whose rewards are learned, "cooperative" or "zero-sum" says that the first
            player's settle the others'.

    Example:
        >>> import posterity as po
        >>> posterior = po.Posterior(["low", "high"], ["wait"], rewards=[[0], [1]])
        >>> posterior.update(["low"] * 9, ["wait"] * 9, [0] * 9, ["high"] * 9)
        >>> posterior.mean().transitions[0, 0].round(2).tolist()
        [0.05, 0.95]
        >>> posterior.sample(100, rng=0)
        MDP(100 models, 2 states, 1 actions)

    References:
        Li and Laber (2019), sections 2, 4 and 5.
    """

    task: Task[Any]
    prior: Any

    def __new__(
        cls,
        states: StateSet,
        actions: LabelSet | Mapping[Any, LabelSet],
        *,
        rewards: Rewards = None,
        prior: Prior | str | None = None,
        reward_range: ArrayLike | None = None,
        terminal: Terminal | Label | ArrayLike = (),
        allowed: ArrayLike | None = None,
        start: Start | None = None,
        players: LabelSet | None = None,
        kind: str | None = None,
    ) -> "Posterior":
        from posterity.posteriors.priors import posterior_of

        space = state_space(states, actions, terminal, allowed, players)
        if kind is not None and not space.reward_shape:
            raise InputError(
                "kind is only for games. For a game, give the players too, as in players=2."
            )
        if isinstance(space, FiniteSpace):
            told: dict[str, Any] = (
                {} if start is None else {"start": start_distribution(start, space)}
            )
        elif start is None:
            told = {"terminal": terminal if as_list(terminal) else None}
        else:
            raise InputError("With continuous states, give start to sample, mean or infer.")
        bounds = checked_ranges(reward_range, space)
        task = Task(space, None, bounds, game_kind=kind, **told)
        posterior = posterior_of(task, prior, rewards)
        posterior._check_arguments(rewards)
        return posterior

    @classmethod
    def of(cls, task: Task[Any], prior: Prior, rewards: Rewards = None) -> Self:
        """Before any data, for a prior that is known to suit the task."""
        posterior = object.__new__(cls)
        posterior.task, posterior.prior = task, prior
        posterior._begin(rewards)
        return posterior

    @property
    def space(self) -> Any:
        """The states and actions of its models."""
        return self.task.space

    @property
    def visits(self) -> np.ndarray:
        """How often each action was tried: `[s, a]`, `[s, a1, …, aK]`, or `[a]` if continuous."""
        raise NotImplementedError

    @property
    def transitions(self) -> int:
        """How many steps it has seen."""
        return int(self.visits.sum())

    def update(
        self,
        state: State,
        action: Action,
        reward: ArrayLike,
        next_state: State,
        terminated: ArrayLike = False,
    ) -> None:
        """Learn from one step, or from sequences of them. On an error, nothing is learned.

        In a game, a step has an action and a reward for each player, in order. For an ending whose
        next state was never seen, give the state itself as `next_state`.
        """
        self.add(self.task.space.trajectories(state, action, reward, next_state, terminated))

    def add(self, steps: Trajectories) -> None:
        """`update`, for steps that are already encoded."""
        raise NotImplementedError

    def sample(
        self, draws: int | None = None, rng: Seed = None, *, start: State | Start | None = None
    ) -> Any:
        """Draw one model, or `draws` of them.

        Args:
            draws: how many. Finite MDPs come as one batch, and other models as a list.
            rng: a seed or a NumPy Generator.
            start: where the models start. With continuous states it is states to choose among, by
                default those in which the subjects began.

        Returns:
            An `MDP`, a `Game`, or a simulator of continuous states for `plan`.
        """
        count = 1 if draws is None else whole_number("draws", draws)
        models = self._sample(count, generator(rng), start, alone=draws is None)
        return models[0] if draws is None else models

    def mean(self, start: State | Start | None = None) -> Any:
        """The model in which every unknown is its posterior mean. `start` is as for `sample`."""
        raise NotImplementedError

    def parameters(self, level: float = 0.95) -> "pd.DataFrame":
        """A row for each coefficient and noise sd of a `Linear` model: its median and interval.

        Where `identified` is False, features were constant or collinear and the row is the prior's.
        """
        import pandas as pd

        table = pd.DataFrame(self.parameter_rows(level))
        if table.empty:
            raise InputError(
                f"A {type(self.prior).__name__} prior has no coefficients to read. Use "
                "prior=Linear() or, with finite states, infer(posterior).parameters."
            )
        return table.set_index(["target", "term"])

    def parameter_rows(self, level: float = 0.95) -> list[dict[str, Any]]:
        """`parameters`, as a list of dicts."""
        return []

    def copy(self) -> Self:
        """One that later updates of this one leave alone."""
        return copy.copy(self)

    def to_arrays(self) -> Arrays:
        """What it has learned, as files hold it."""
        raise NotImplementedError

    def restore(self, arrays: Arrays) -> None:
        """Learn what `to_arrays` holds, after checking it."""
        raise NotImplementedError

    @property
    def explains_anything(self) -> bool:
        """Whether no step could contradict the prior."""
        return True

    def check_step(self, step: Transition) -> None:
        """Refuse an encoded step that the prior rules out."""

    def _begin(self, rewards: Any) -> None:
        raise NotImplementedError

    def _sample(self, count: int, rng: np.random.Generator, start: Any, alone: bool) -> Any:
        raise NotImplementedError

    def _check_arguments(self, rewards: Any) -> None:
        """Refuse now, for a user, what would otherwise fail at the first draw."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies must not go through `__new__`, which describes a new posterior."""
        return _blank, (type(self),), vars(self)

    def __repr__(self) -> str:
        return f"Posterior({self.task.space}, {self.transitions:,} transitions)"


def _blank(kind: type[Posterior]) -> Posterior:
    return object.__new__(kind)
