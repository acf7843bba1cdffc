"""Posterior sampling with continuous states: draw a simulator, and plan in it.

The subjects of a cohort share one posterior and one plan. Schedules and exploration count the
cohort's steps.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from posterity._core.randomness import stream
from posterity.agents.exploration import NO_EXPLORATION, Exploration
from posterity.agents.learner import IS_STALE, STAGE, Learner, ModelLearner, Schedule, keep_time
from posterity.mdp.columns import ColumnSpace
from posterity.mdp.continuous import Policy, pick
from posterity.mdp.objectives import Discounted, Objective, discount_of
from posterity.mdp.spaces import StateSpace
from posterity.mdp.trajectories import CohortStep
from posterity.posteriors.counts import Arrays
from posterity.posteriors.regression import DrawnModel, RegressionPosterior
from posterity.solvers.approximate import SimulationPlanner
from posterity.solvers.fitted_values import lookahead

_STEPS = 2  # a further place in `progress`, since a step may bring any number of rows
_PLAN = "plan."  # before the names of its arrays in a file
_STARTS = 256
_GROWTH = 3  # of the data, between full plans


class CohortLearner(ModelLearner):
    """States and actions have a row for each subject."""

    @classmethod
    def of(
        cls, posterior: Any, rule: Any, schedule: Schedule, horizon: int, progress: np.ndarray
    ) -> Self:
        return cls(posterior, rule, schedule, horizon, np.append(progress, 0))

    @property
    def steps(self) -> int:
        return int(self.progress[_STEPS])

    def count_step(self, transition: CohortStep) -> None:
        self.progress[_STEPS] += 1
        keep_time(self.schedule, self.horizon, self.progress, transition)


class SimulatingLearner(CohortLearner):
    """Its `rule` is a `PlanDraw`."""

    @property
    def is_ready(self) -> bool:
        """Whether it has a plan, or enough data to make one."""
        return not self._needs_plan or self.posterior.is_ready

    def exploring(self, exploration: Exploration | None, space: StateSpace) -> Learner:
        """Even with no exploration, it acts at random until it is ready."""
        return (exploration or NO_EXPLORATION).wrap(self, space, self.steps, compiled=False)

    def act(self, state: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if self._needs_plan:
            self.rule.plan(self.posterior, state, self.steps, rng)
            self.schedule.restart()
            self.progress[IS_STALE] = 0
        return self.rule.policy.choose(state, self.progress[STAGE])

    def observe(self, transition: CohortStep) -> bool:
        self.posterior.add(transition.rows)
        self.count_step(transition)
        return False

    def probabilities(self, state: np.ndarray, draws: int | None) -> np.ndarray:
        posterior, rule = self.posterior, self.rule
        policies: Any = [rule.policy]
        if self._needs_plan:
            starts, rng = np.vstack([posterior.seen.states, state]), stream(posterior.transitions)
            planned = planned_draws(posterior, rule.objective, rule.planner, starts, rng)
            policies = (policy for _, policy in itertools.islice(planned, 1, (draws or 500) + 1))
        chosen = [policy.choose(state, self.progress[STAGE]) for policy in policies]
        return np.mean(np.eye(len(posterior.space.actions))[chosen], axis=0)

    @property
    def _needs_plan(self) -> bool:
        """A resumed learner has none if its file is old, or its planner is the user's own."""
        return bool(self.progress[IS_STALE]) or self.rule.policy is None


class PlanDraw:
    """Plans in full once the data have tripled, or half a look-ahead has passed.

    Between those times it calls the planner's quicker `replan`, from the last policy.
    """

    def __init__(self, planner: SimulationPlanner, objective: Objective) -> None:
        self.planner, self.objective = planner, objective
        self.policy: Policy | None = None
        self._seen = self._steps = 0  # at the last full plan

    def plan(
        self, posterior: RegressionPosterior, now: np.ndarray, steps: int, rng: np.random.Generator
    ) -> None:
        # The plan must hold wherever subjects have been, and above all where they are.
        visited = posterior.seen.states if posterior.transitions else now
        starts = np.vstack([pick(visited, 3 * _STARTS, rng), pick(now, _STARTS, rng)])
        model, plan = posterior.model(starts, rng), self.planner.replan
        if (
            self.policy is None
            or posterior.transitions >= _GROWTH * self._seen
            or steps >= self._steps + lookahead(self.objective) // 2
        ):
            plan, self._seen, self._steps = self.planner.plan, posterior.transitions, steps
        objective = early_objective(self.objective, steps, posterior.transitions)
        self.policy = plan(model, objective, rng, self.policy)

    def to_arrays(self) -> Arrays:
        """The plan in force, if its planner can restore one."""
        policy: Any = self.policy
        if policy is None or not hasattr(self.planner, "restore"):
            return {}
        arrays = policy.to_arrays() | {"made_after": np.array([self._seen, self._steps])}
        return {_PLAN + name: array for name, array in arrays.items()}

    def restore(self, space: ColumnSpace, arrays: Arrays) -> None:
        own = {name.removeprefix(_PLAN): arrays[name] for name in arrays if name.startswith(_PLAN)}
        if own and hasattr(self.planner, "restore"):
            self._seen, self._steps = own["made_after"].tolist()
            self.policy = self.planner.restore(space, own)


def early_objective(objective: Objective, steps: int, transitions: int) -> Objective:
    """The objective or, at the very start, a discount that looks about as far as the data do.

    A model fitted to a few steps is mostly wrong about what lies many steps on, and a plan does
    better to heed that less (Jiang, Kulesza, Singh and Lewis 2015).
    """
    reach = 1 + steps + math.sqrt(transitions) / 2
    is_short = 3 * reach < lookahead(objective) and 1 - 1 / reach < discount_of(objective)
    return Discounted(1 - 1 / reach) if is_short else objective


def planned_draws(
    posterior: RegressionPosterior,
    objective: Objective,
    planner: SimulationPlanner,
    starts: np.ndarray,
    rng: np.random.Generator,
) -> Iterator[tuple[DrawnModel, Policy]]:
    """The mean model with its plan, and then draws without end, each with a plan of its own."""
    model = posterior.model(starts, None)
    central = planner.plan(model, objective, rng)
    yield model, central
    # Every plan has the same random numbers, so that plans differ only as their models do.
    common_seed = rng.integers(2**63)
    while True:
        model = posterior.model(starts, rng)
        yield model, planner.replan(model, objective, np.random.default_rng(common_seed), central)
