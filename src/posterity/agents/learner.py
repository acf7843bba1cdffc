"""A running agent. Made of NamedTuples it is compiled, and made of plain classes, interpreted.

`ModelLearner` joins the three parts of a model-based agent: a posterior that learns, a rule that
plans from it, and a schedule that says when.
"""

import copy
import math
from typing import Any, NamedTuple, Protocol

import numpy as np

from posterity._core.errors import ConvergenceError, InputError
from posterity._core.jit import compiled_protocol, portable
from posterity._core.randomness import stream
from posterity.agents.exploration import Exploration
from posterity.mdp.spaces import StateSpace
from posterity.mdp.trajectories import Transition
from posterity.posteriors.counts import CAN_END, STEPS, Arrays, Counts
from posterity.solvers.average import NEARLY_UNDISCOUNTED

STAGE, IS_STALE = range(2)  # of `progress`


@compiled_protocol
class Learner(Protocol):
    """What the loop steps. States and actions are encoded by the task's space."""

    def act(self, state: Any, rng: np.random.Generator) -> Any: ...

    def observe(self, transition: Any) -> bool:
        """Learn, and return whether Python must service the learner before it goes on."""


@compiled_protocol
class Schedule(Protocol):
    """When to plan again."""

    def is_due(self, transition: Transition, episode_ended: bool) -> bool:
        """Hear of each step, and say whether the plan is now out of date."""

    def restart(self) -> None:
        """Hear that a plan was made."""


@compiled_protocol
class Rule(Protocol):
    """How to plan."""

    @property
    def policy(self) -> np.ndarray:
        """`[stage, s]`, with one stage unless there is a horizon."""

    def plan(self, posterior: Any, rng: np.random.Generator) -> None: ...


@portable
def keep_time(schedule: Schedule, horizon: int, progress: np.ndarray, transition: Any) -> None:
    """Move on a stage, and ask the schedule whether the plan is now out of date."""
    ended = transition.terminated or transition.truncated
    if horizon:
        stage = progress[STAGE] + 1
        ended = ended or stage == horizon
        progress[STAGE] = 0 if ended else stage
    if schedule.is_due(transition, ended):
        progress[IS_STALE] = 1


class ModelLearner(NamedTuple):
    posterior: Any  # whatever the rule plans from
    rule: Any
    schedule: Schedule
    horizon: int  # 0 for none
    progress: np.ndarray

    def act(self, state: Any, rng: np.random.Generator) -> Any:
        progress = self.progress
        if progress[IS_STALE]:
            self.rule.plan(self.posterior, rng)
            self.schedule.restart()
            progress[IS_STALE] = 0
        return int(self.rule.policy[progress[STAGE] if self.horizon else 0, state])

    def observe(self, transition: Any) -> bool:
        keep_time(self.schedule, self.horizon, self.progress, transition)
        return self.posterior.update(transition)

    @property
    def steps(self) -> int:
        """How many it has observed."""
        return int(self.posterior.counts.totals[STEPS])

    def exploring(self, exploration: Exploration | None, space: StateSpace) -> Learner:
        """This learner, with an agent's exploration if it has any."""
        return self if exploration is None else exploration.wrap(self, space, self.steps)

    def probabilities(self, state: Any, draws: int | None) -> np.ndarray:
        """Of each action. If a plan is due, they are estimated from `draws` plans."""
        stage = self.progress[STAGE]
        if self.progress[IS_STALE]:
            trial = self._replace(**copy.deepcopy({"posterior": self.posterior, "rule": self.rule}))
            return trial.plan_frequencies(draws or 2000, stream(self.steps))[stage, state]
        return np.arange(self.posterior.counts.actions) == self.rule.policy[stage, state]

    def plan_frequencies(self, draws: int, rng: np.random.Generator) -> np.ndarray:
        """`[stage, s, a]`: each action's share of `draws` new plans. It overwrites the plan."""
        policy = self.rule.policy
        tally = np.zeros((policy.size, self.posterior.counts.actions))
        places = np.arange(policy.size)
        for _ in range(draws):
            self.rule.plan(self.posterior, rng)
            tally[places, policy.ravel()] += 1
        return tally.reshape(*policy.shape, -1) / draws

    def working_state(self) -> Arrays:
        """Beside what it has learned, the very arrays on which its later actions depend."""
        if not hasattr(self.schedule, "_asdict"):
            raise InputError(
                "A schedule can be saved only if it is a NamedTuple of arrays and numbers."
            )
        parts = {f"schedule.{name}": part for name, part in self.schedule._asdict().items()}
        parts |= {"progress": self.progress, "policy": getattr(self.rule, "policy", None)}
        return {name: part for name, part in parts.items() if isinstance(part, np.ndarray)}


def first_progress() -> np.ndarray:
    return np.array([0, 1], np.int64)


@portable
def planning_discount(discount: float, counts: Counts) -> float:
    """The objective's discount or, where that is 1, one near enough to act the same.

    The exact gain of an estimated model can depend on a probability of 1e-30, so a task that never
    ends is planned a million steps ahead. Where episodes end, the model may wrongly pay a little
    for looping for ever. That error falls like 1/t and the look-ahead grows like √t, so the value
    of such a loop goes to 0.
    """
    if discount < 1:
        return discount
    if not counts.totals[CAN_END]:
        return NEARLY_UNDISCOUNTED
    return 1 - 1 / (1 + len(counts.terminal) + math.sqrt(counts.totals[STEPS]))


@portable
def require_plan(converged: bool) -> None:
    if not converged:
        raise ConvergenceError(
            "The agent could not solve its model, which is large and mixes slowly. Use a horizon, "
            "or a discount further from 1."
        )
