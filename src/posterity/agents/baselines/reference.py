"""Two agents that learn nothing, and mark the ends of the scale: `random` and `oracle`."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from posterity._core.errors import InputError
from posterity.agents.baselines.shared import Baseline, best_at_random
from posterity.agents.cohort import CohortLearner
from posterity.agents.learner import ModelLearner
from posterity.agents.tabular import CountArrays, TabularTask
from posterity.mdp.columns import ColumnSpace
from posterity.mdp.finite import MDP
from posterity.mdp.task import Task
from posterity.mdp.trajectories import CohortStep, Trajectories
from posterity.posteriors.counts import Arrays
from posterity.solvers.exact import solve


class UniformChoice(NamedTuple):
    allowed: np.ndarray

    def choose(self, counts: CountArrays, stage: int, state: int, rng: np.random.Generator) -> int:
        return best_at_random(self.allowed[state], rng)


class UniformCohort(CohortLearner):
    """For continuous states. It has no posterior, and its `rule` is the number of actions."""

    def act(self, state: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return rng.integers(self.rule, size=len(state))

    def observe(self, transition: CohortStep) -> bool:
        self.count_step(transition)
        return False

    def probabilities(self, state: np.ndarray, draws: int | None) -> np.ndarray:
        return np.full((len(state), self.rule), 1 / self.rule)


class FixedPolicy(NamedTuple):
    policy: np.ndarray  # [stage, s]

    def choose(self, counts: CountArrays, stage: int, state: int, rng: np.random.Generator) -> int:
        return self.policy[stage, state]


@dataclass(frozen=True, eq=False, kw_only=True)
class Random(Baseline):
    """Every allowed action is as likely as any other."""

    def rule(self, task: TabularTask) -> UniformChoice:
        return UniformChoice(task.allowed)

    def learned_from(self, task: Task[Any], seen: Trajectories | Arrays | None) -> ModelLearner:
        if isinstance(task.space, ColumnSpace):
            return UniformCohort.of(None, len(task.space.actions), *self.timing(task))
        return super().learned_from(task, seen)

    def to_arrays(self, task: Task[Any], learner: ModelLearner) -> Arrays:
        return {} if isinstance(learner, UniformCohort) else super().to_arrays(task, learner)

    def _service_greedy(self, learner: ModelLearner, task: Task[Any]) -> ModelLearner:
        if isinstance(learner, UniformCohort):
            return learner
        return super()._service_greedy(learner, task)


@dataclass(frozen=True, eq=False, kw_only=True)
class Oracle(Baseline):
    """Optimal for `model`, which in `compare` is by default the true one."""

    model: MDP | None = None

    def on_model(self, mdp: MDP) -> "Oracle":
        return replace(self, model=mdp) if self.model is None else self

    def require_finite_states(self, task: Task[Any]) -> None:
        if isinstance(task.space, ColumnSpace):
            raise InputError(
                "oracle solves the true model exactly, so it needs finite states. For a policy "
                "that knows a continuous model, use po.plan."
            )

    def rule(self, task: TabularTask) -> FixedPolicy:
        if not isinstance(self.model, MDP) or self.model.batch_size is not None:
            raise InputError(
                "oracle acts on the true model, which is not known here. Give one MDP, as model=..."
            )
        if self.model.space.shape != task.allowed.shape:
            raise InputError(
                f"oracle's model has {self.model.space.shape} states and actions, and the task has "
                f"{task.allowed.shape}."
            )
        policy = solve(self.model, task.objective).policy
        return FixedPolicy(np.array(policy, np.int64).reshape(task.stages, task.states))
