"""Two agents that learn nothing, and mark the ends of the scale: `random` and `oracle`."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from posterity._core.errors import InputError
from posterity.agents.baselines.shared import Baseline, best_at_random
from posterity.agents.tabular import CountArrays, TabularTask
from posterity.mdp.columns import ColumnSpace
from posterity.mdp.finite import MDP
from posterity.mdp.task import Task
from posterity.solvers.exact import solve


class UniformChoice(NamedTuple):
    allowed: np.ndarray

    def choose(self, counts: CountArrays, stage: int, state: int, rng: np.random.Generator) -> int:
        return best_at_random(self.allowed[state], rng)


class FixedPolicy(NamedTuple):
    policy: np.ndarray  # [stage, s]

    def choose(self, counts: CountArrays, stage: int, state: int, rng: np.random.Generator) -> int:
        return self.policy[stage, state]


@dataclass(frozen=True, eq=False, kw_only=True)
class Random(Baseline):
    """Every allowed action is as likely as any other."""

    def require_finite_states(self, task: Task[Any]) -> None:
        if isinstance(task.space, ColumnSpace):
            raise InputError("random needs finite states. Use epsilon-ts:exploration=1.")

    def rule(self, task: TabularTask) -> UniformChoice:
        return UniformChoice(task.allowed)


@dataclass(frozen=True, eq=False, kw_only=True)
class Oracle(Baseline):
    """Optimal for `model`, which in `compare` is by default the true one."""

    model: MDP | None = None

    def on_model(self, mdp: MDP) -> "Oracle":
        return replace(self, model=mdp) if self.model is None else self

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
