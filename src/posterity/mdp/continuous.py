"""MDPs with continuous states: simulators of many subjects at once, policies, and rollouts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from posterity._core.errors import InputError, whole_number
from posterity._core.types import LabelSet, Range, State
from posterity.mdp.columns import ColumnSpace, StateSet
from posterity.mdp.objectives import (
    Discounted,
    Horizon,
    Objective,
    checked_objective,
    steps_that_matter,
)
from posterity.mdp.task import Task, checked_range
from posterity.mdp.trajectories import Trajectories

MAX_SUBJECTS = 1_000_000
MAX_ROLLOUT = 10_000  # steps

Dynamics = Callable[[np.ndarray, np.ndarray, np.random.Generator], Any]
Reward = Callable[[np.ndarray, np.ndarray, np.ndarray], Any]
Feature = str | Callable[[np.ndarray, np.ndarray], Any]
Terminal = Callable[[np.ndarray], Any]


class Normal(NamedTuple):
    """The law of the outputs' next values."""

    means: np.ndarray  # [subject, output]
    covariance: np.ndarray


@runtime_checkable
class Simulator(Protocol):
    """All that a planner asks of a model."""

    @property
    def space(self) -> ColumnSpace: ...

    def first_states(self, count: int, rng: np.random.Generator) -> np.ndarray: ...

    def step(
        self, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator
    ) -> Trajectories:
        """One `rng` gives each row the same random numbers, whatever its state and action."""


@dataclass(frozen=True, eq=False, repr=False)
class ContinuousMDP:
    """Each function takes a row for each subject. Actions arrive as an array of their labels.

    Args:
        states: `Variables`, or a Gymnasium space. In arrays, a category is its label's index.
        actions: a count or a list of labels. A continuous action is given as a grid.
        dynamics: `(states, actions, rng)` to the variables' next values, without their lags.
        rewards: `(states, actions, next_states)` to rewards.
        start: `(count, rng)` to first states, or states to choose among.
        terminal: `next_states` to whether each ends its episode.
        subjects: how many are stepped together in `compare`.
        features: those in which the dynamics are linear, if agents are to be told them.
        density: `(states, actions)` to the means and the covariance of the next values of the
            variables that are not inputs, if these are normal. Only d_μ needs it.
    """

    states: StateSet
    actions: LabelSet
    dynamics: Dynamics
    rewards: Reward
    start: Callable[[int, np.random.Generator], ArrayLike] | State
    _: KW_ONLY
    terminal: Terminal | None = None
    objective: Objective | None = None
    subjects: int = 1
    features: Sequence[Feature] | None = None
    density: Callable[[np.ndarray, np.ndarray], tuple[Any, Any]] | None = None

    def __post_init__(self) -> None:
        subjects = whole_number("subjects", self.subjects, most=MAX_SUBJECTS)
        object.__setattr__(self, "subjects", subjects)
        check_functions(dynamics=self.dynamics, rewards=self.rewards)
        if self.terminal is not None:
            check_functions(terminal=self.terminal)
        rng = np.random.default_rng(0)  # a trial step, so that a misfit is refused now
        count = len(self.space.variables.columns) + 1
        self.step(self.first_states(count, rng), np.zeros(count, np.int64), rng)

    @cached_property
    def space(self) -> ColumnSpace:
        """Its variables and actions."""
        return ColumnSpace.of(self.states, self.actions)

    def first_states(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """`[subject, column]`: where `count` subjects begin."""
        if not callable(self.start):
            return pick(np.atleast_2d(self.space.checked_states("start", self.start)), count, rng)
        shape = count, len(self.space.variables.columns)
        return self.space.checked_states("start", returned("start", self.start(count, rng), shape))

    def step(
        self, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator
    ) -> Trajectories:
        """One step of each subject, given a row of `states` and an index of `actions` for each."""
        space = self.space
        shape = len(states), len(space.variables.names)
        values = returned("dynamics", self.dynamics(states, space.labels[actions], rng), shape)
        space.check_indices("what dynamics returned", values)
        next_states = space.advance(states, actions, values.clip(*space.bounds))
        rewards = known_rewards(self.rewards, space, states, actions, next_states)
        ends = known_endings(self.terminal, next_states)
        return Trajectories(space, states, actions, rewards, next_states, ends)

    def normal(self, states: np.ndarray, actions: np.ndarray) -> Normal:
        """The law of the next values of the variables that are not inputs, from `density`."""
        if self.density is None:
            raise InputError(
                "The Hellinger distance needs the density of the next state. Give the "
                "ContinuousMDP its density=."
            )
        means, covariance = self.density(states, self.space.labels[actions])
        size = len(self.space.outputs)
        return Normal(
            returned("density", means, (len(states), size)),
            returned("density", covariance, (size, size)),
        )

    def objective_or_own(self, objective: Objective | None) -> Objective:
        """The objective given, or else the model's own."""
        return checked_objective(objective or self.objective)

    def task(
        self, objective: Objective | None, reward_range: Range | None = None
    ) -> Task[ColumnSpace]:
        """What an agent is told: the rewards and endings, but not the dynamics."""
        return Task(
            self.space,
            objective,
            checked_range(reward_range),
            self.rewards,
            terminal=self.terminal,
            features=self.features,
            subjects=self.subjects,
        )

    def __repr__(self) -> str:
        return f"ContinuousMDP({self.space})"


def pick(rows: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    return rows.take(rng.integers(len(rows), size=count), axis=0)


def check_functions(**given: Any) -> None:
    for name, function in given.items():
        if not callable(function):
            raise InputError(f"With continuous states, {name} is a function, not {function!r}.")


def known_rewards(
    rewards: Reward,
    space: ColumnSpace,
    states: np.ndarray,
    actions: np.ndarray,
    next_states: np.ndarray,
) -> np.ndarray:
    return returned("rewards", rewards(states, space.labels[actions], next_states), (len(states),))


def known_endings(terminal: Terminal | None, next_states: np.ndarray) -> np.ndarray:
    if terminal is None:
        return np.zeros(len(next_states), bool)
    return returned("terminal", terminal(next_states), (len(next_states),)) != 0


def returned(name: str, result: Any, shape: tuple[int, ...]) -> np.ndarray:
    """What a user's function gave, checked."""
    array = np.asarray(result, float)
    if array.shape != shape:
        if array.squeeze().shape != tuple(length for length in shape if length != 1):
            raise InputError(
                f"{name} must return shape {shape}, a row for each subject, not {array.shape}."
            )
        array = array.reshape(shape)
    if not np.isfinite(array).all():
        raise InputError(
            f"{name} returned a number that is not finite. If it holds only for some states, give "
            "the variables bounds."
        )
    return array


Chooser = Callable[[np.ndarray, int], np.ndarray]  # states and the stage, to actions' indices


class Policy:
    """Call it on one state for an action, or on a row for each subject for an array of them.

    `stage` is the number of steps already taken, which matters only under a horizon.
    """

    space: ColumnSpace

    def choose(self, states: np.ndarray, stage: int) -> np.ndarray:
        raise NotImplementedError

    def __call__(self, state: Any, stage: int = 0) -> Any:
        stage = whole_number("stage", stage, least=0)
        return self.space.decode_action(self.choose(self.space.encode_choice(state), stage), state)

    def __repr__(self) -> str:
        return f"Policy({', '.join(self.space.variables.columns)} → {self.space.actions})"


def chooser(space: ColumnSpace, policy: Any) -> Chooser:
    """From a `Policy`, a function of a row for each subject, or one action to take always."""
    if isinstance(policy, Policy):
        if (policy.space.variables.columns, policy.space.actions) != (
            space.variables.columns,
            space.actions,
        ):
            raise InputError(f"{policy} was made for other variables or actions.")
        return policy.choose
    if not callable(policy):
        action = space.actions.find(policy)
        return lambda states, _: np.full(len(states), action)
    return lambda states, _: chosen_actions(space, policy(states), len(states))


def chosen_actions(space: ColumnSpace, labels: Any, count: int) -> np.ndarray:
    """The indices of what a user's policy or agent returned."""
    if not hasattr(labels, "__len__") or isinstance(labels, str) or len(labels) != count:
        raise InputError(f"Expected an action for each of {count} states, not {labels!r}.")
    if space.has_doses:
        labels = np.asarray(labels)
        labels = labels.astype(int) if labels.dtype == bool else labels
    return space.actions.find_all(labels)


def rollout_steps(objective: Objective) -> int:
    if not isinstance(objective, Horizon | Discounted):
        raise InputError(
            "With continuous states, values come from rollouts, which need a horizon or a discount."
        )
    steps = steps_that_matter(objective, 1e-3, MAX_ROLLOUT + 1)
    if steps > MAX_ROLLOUT:
        raise InputError(
            f"With {objective}, a rollout takes over {MAX_ROLLOUT:,} steps. Look less far."
        )
    return steps


def returns(
    model: Simulator, choose: Chooser, paths: int, steps: int, discount: float, seed: Any
) -> np.ndarray:
    """The total reward of each path. One seed gives common random numbers to all policies."""
    rng = np.random.default_rng(seed)
    return returns_from(model, choose, model.first_states(paths, rng), steps, discount, rng)


def returns_from(
    model: Simulator,
    choose: Chooser,
    states: np.ndarray,
    steps: int,
    discount: float,
    rng: np.random.Generator,
) -> np.ndarray:
    """The total reward of a path from each of `states`."""
    totals = np.zeros(len(states))
    for stage, (step, is_live) in enumerate(rollout_from(model, choose, states, steps, rng)):
        totals += discount**stage * step.rewards * is_live
    return totals


def rollout(
    model: Simulator, choose: Chooser, paths: int, steps: int, seed: Any
) -> Iterator[tuple[Trajectories, np.ndarray]]:
    """Each step, with which paths had not yet ended. One that has ended stays where it was."""
    rng = np.random.default_rng(seed)
    return rollout_from(model, choose, model.first_states(paths, rng), steps, rng)


def rollout_from(
    model: Simulator, choose: Chooser, states: np.ndarray, steps: int, rng: np.random.Generator
) -> Iterator[tuple[Trajectories, np.ndarray]]:
    is_live = np.ones(len(states), bool)
    for stage in range(steps):
        step = model.step(states, choose(states, stage), rng)
        yield step, is_live
        is_live = is_live & ~step.terminated
        if not (live := np.count_nonzero(is_live)):
            return
        after = step.next_states
        states = after if live == len(after) else np.where(is_live[:, None], after, states)


def endings_are_bad(taken: Trajectories, steps_ahead: int) -> bool:
    """Whether the steps that ended an episode earned less than going on would have."""
    ends, rewards = taken.terminated, taken.rewards
    if ends.all() or not ends.any():
        return False
    return bool(rewards[ends].mean() < steps_ahead * rewards[~ends].mean())


def continuing_rollout(
    model: Simulator, choose: Chooser, paths: int, steps: int, rng: np.random.Generator
) -> Trajectories:
    """`steps` steps of all paths, one step after another. A path that ends begins again."""
    states, taken = model.first_states(paths, rng), []
    for stage in range(steps):
        taken.append(step := model.step(states, choose(states, stage), rng))
        states = step.next_states
        if step.terminated.any():
            states = np.where(step.terminated[:, None], model.first_states(paths, rng), states)
    return Trajectories.joined(taken)
