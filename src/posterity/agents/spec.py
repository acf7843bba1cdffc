"""`AgentSpec`: a frozen, checked description of an agent, which makes a learner for any task."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from posterity._core.errors import InputError, finite_number, one_of, whole_number
from posterity._core.users_code import why_interpreted
from posterity.agents.exploration import Exploration, greedy_part
from posterity.agents.learner import Learner, ModelLearner, Rule, Schedule, first_progress
from posterity.agents.schedules import SCHEDULES, ReturnToStart, every
from posterity.mdp.columns import ColumnSpace
from posterity.mdp.finite import MDP
from posterity.mdp.objectives import checked_objective, horizon_of
from posterity.mdp.spaces import GameSpace
from posterity.mdp.task import Task
from posterity.mdp.trajectories import Trajectories
from posterity.posteriors.counts import (
    Arrays,
    Counts,
    counts_from_arrays,
    counts_to_arrays,
    no_counts,
    stored_part,
)
from posterity.posteriors.posterior import Posterior


@dataclass(frozen=True, eq=False, kw_only=True)
class AgentSpec(ABC):
    """A subclass is an algorithm, and its fields are the algorithm's options.

    Attributes:
        exploration: the probability of a uniformly random action, as a number, text such as "1/t",
            or a function of the step.
        name, options: what `recipe` was given, which is enough to make it again.
        is_default: whether it was asked for as "default", which depends on the kind of state.
    """

    exploration: float | str | Callable[[int], float] | None = None
    name: str = field(default="", init=False)
    options: dict[str, Any] = field(default_factory=dict, init=False, repr=False)
    is_default: bool = field(default=False, init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", type(self).__name__)
        self.exploration_rule  # noqa: B018 (so that a faulty one is refused now)

    @cached_property
    def exploration_rule(self) -> Exploration | None:
        """`exploration`, checked."""
        return None if self.exploration is None else Exploration.of(self.exploration)

    @abstractmethod
    def greedy_learner(self, task: Task[Any], rng: np.random.Generator) -> Learner:
        """A new learner, without exploration. `rng` is the one that its `act` will be given."""

    def learner(self, task: Task[Any], rng: np.random.Generator) -> Learner:
        """A new learner."""
        return self.exploring(self.greedy_learner(task, rng), task)

    def exploring(self, learner: Learner, task: Task[Any], steps: int = 0) -> Learner:
        """A greedy learner that has observed `steps` steps, with this agent's exploration."""
        rule = self.exploration_rule
        if isinstance(learner, ModelLearner):  # it counts its own steps
            return learner.exploring(rule, task.space)
        return learner if rule is None else rule.wrap(learner, task.space, steps)

    def service(self, learner: Learner, task: Task[Any]) -> Learner:
        """Do what `observe` asked of Python, and return the learner to go on with."""
        greedy = self._service_greedy(greedy_part(learner), task)
        return self.exploring(greedy, task, getattr(learner, "steps", 0))

    def _service_greedy(self, learner: Any, task: Task[Any]) -> Learner:
        """Do what compiled code cannot, such as growing an array."""
        return learner

    def why_interpreted(self, learner: Learner) -> str | None:
        """What keeps one of its learners from being compiled, if anything does."""
        return why_interpreted(learner)

    def on_model(self, mdp: MDP) -> "AgentSpec":
        """The agent to run where this is the true model. Only an oracle looks at it."""
        return self

    def posterior(self, task: Task[Any], learner: Learner | None = None) -> Posterior | None:
        """A copy of what a learner believes, or with none the prior. None if it keeps neither."""
        return None


@dataclass(frozen=True, eq=False, kw_only=True)
class ModelBasedSpec(AgentSpec):
    """An agent that plans from what it has seen, at times that a `schedule` sets.

    Its learner depends only on the data and its `working_state`, so it can start from a log, and
    be saved.
    """

    schedule: str | int | Schedule = "episode"

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.schedule, int | float | np.number):
            whole_number("schedule", self.schedule, most=10**15)
        elif not all(hasattr(self.schedule, method) for method in ("is_due", "restart")):
            one_of("schedule", self.schedule, SCHEDULES)

    @abstractmethod
    def learned_from(self, task: Task[Any], seen: Trajectories | Arrays | None) -> ModelLearner:
        """A greedy learner that knows some steps, or what `to_arrays` holds, or nothing yet."""

    @abstractmethod
    def to_arrays(self, task: Task[Any], learner: ModelLearner) -> Arrays:
        """What a greedy learner has learned, as files hold it."""

    def greedy_learner(self, task: Task[Any], rng: np.random.Generator) -> ModelLearner:
        return self.learned_from(task, None)

    def timing(self, task: Task[Any]) -> tuple[Schedule, int, np.ndarray]:
        """The schedule, horizon and progress of a new `ModelLearner`."""
        if isinstance(self.schedule, str):
            schedule = one_of("schedule", self.schedule, SCHEDULES)(task)
        elif isinstance(self.schedule, int | float | np.number):
            schedule = every(int(self.schedule))
        else:
            schedule = copy.deepcopy(self.schedule)
        if isinstance(schedule, ReturnToStart):
            self.require_finite_states(task)
        return schedule, horizon_of(checked_objective(task.objective)), first_progress()

    def require_finite_states(self, task: Task[Any]) -> None:
        """Refuse continuous states."""
        if isinstance(task.space, ColumnSpace):
            raise InputError(
                f"{self.name} relies on visiting the same state again, so it needs finite "
                "states. Use epsilon-ts, ds-psrl, tsde or psrl."
            )


@dataclass(frozen=True, eq=False, kw_only=True)
class CountBasedSpec(ModelBasedSpec):
    """An agent for finite MDPs that plans from counts, with no prior."""

    @abstractmethod
    def parts(self, task: Task, counts: Counts, stored: Arrays) -> tuple[Any, Rule]:
        """Its estimates, which hold `counts` and have a method `update`, and its rule."""

    def stored(self, estimates: Any) -> Arrays:
        """What `parts` needs, beside the counts, to go on from these estimates."""
        return {}

    def learned_from(self, task: Task, seen: Trajectories | Arrays | None) -> ModelLearner:
        self.require_finite_states(task)
        if isinstance(task.space, GameSpace):
            raise InputError(
                f"{self.name} can act for only one player of a game. Give it one player's "
                "actions, or use play."
            )
        if isinstance(seen, dict):
            parts = self.parts(task, counts_from_arrays(task, seen), stored_part(seen))
        else:
            counts = no_counts(task)
            parts = self.parts(task, counts if seen is None else counts.with_steps(seen), {})
        estimates, rule = parts
        return ModelLearner(estimates, rule, *self.timing(task))

    def to_arrays(self, task: Task, learner: ModelLearner) -> Arrays:
        return counts_to_arrays(learner.posterior.counts, self.stored(learner.posterior))

    def _service_greedy(self, learner: ModelLearner, task: Task) -> ModelLearner:
        counts, stored = learner.posterior.counts.with_room(), self.stored(learner.posterior)
        return learner._replace(posterior=self.parts(task, counts, stored)[0])


def require_constants(spec: AgentSpec, names: Iterable[str], least: float = 0) -> None:
    """Refuse any of these options that is not a number from `least` to a million."""
    for name in names:
        value = getattr(spec, name)
        if not least <= finite_number(name, value) <= 1e6:
            raise InputError(f"{name} must be from {least} to a million, not {value}.")
