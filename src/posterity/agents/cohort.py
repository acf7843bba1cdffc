"""Posterior sampling with continuous states: draw a simulator, and plan in it.

The subjects of a cohort share one posterior and one plan. Schedules and exploration count the
cohort's steps.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from typing import Any, Self

import numpy as np

from posterity._core.randomness import stream
from posterity.agents.exploration import NO_EXPLORATION, Exploration
from posterity.agents.learner import IS_STALE, STAGE, Learner, ModelLearner, Schedule, keep_time
from posterity.agents.shaping import shaped
from posterity.mdp.columns import ColumnSpace
from posterity.mdp.continuous import Policy, endings_are_bad, pick
from posterity.mdp.objectives import Discounted, Objective, discount_of
from posterity.mdp.spaces import StateSpace
from posterity.mdp.trajectories import CohortStep, Trajectories
from posterity.posteriors.conjugate import Moments
from posterity.posteriors.counts import Arrays
from posterity.posteriors.drawn import DrawnModel
from posterity.posteriors.regression import RegressionPosterior
from posterity.solvers.approximate import SimulationPlanner
from posterity.solvers.bumps import farthest_apart
from posterity.solvers.fitted_values import LONG, FittedValues, lookahead

_STEPS = 2  # a further place in `progress`, since a step may bring any number of rows
_PLAN = "plan."  # before the names of its arrays in a file
_STARTS = 256
_GROWTH = 3  # of the data, between full plans
_LITTLE_GROWTH = 1.25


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
        progress, was_stale = self.progress, self.progress[IS_STALE]
        self.count_step(transition)
        if self.rule.is_long and getattr(self.schedule, "at_episode_ends", False):
            is_last = bool(self.horizon) and progress[STAGE] == 0
            ended = transition.terminated or transition.truncated or is_last
            is_due = self.rule.record.is_due(transition.reward, ended, self.posterior.transitions)
            progress[IS_STALE] = was_stale or is_due or (progress[IS_STALE] and not ended)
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


@dataclass
class TrackRecord:
    """The totals of episodes, which say when to draw where a plan looks far ahead and is slow.

    After an episode that beat the mean, the plan stays until the data have grown by a quarter. One
    that falls far below the mean calls for a full plan, even before it ends.
    """

    episodes: float = 0
    mean: float = 0
    scatter: float = 0
    total: float = 0  # of this episode, so far
    rows_at_draw: float = 0
    has_failed: float = 0  # in this episode
    needs_full_plan: float = 0

    def is_due(self, reward: float, ended: bool, rows: int) -> bool:
        self.total += reward
        off = self.total - self.mean
        is_far_below = self.episodes >= 3 and off < -2 * math.sqrt(self.scatter / self.episodes)
        if is_far_below and (ended or reward < 0) and not self.has_failed:
            self.has_failed = self.needs_full_plan = True
        if not ended:
            return bool(self.needs_full_plan)
        self.episodes += 1
        self.mean += off / self.episodes
        self.scatter += off * (self.total - self.mean)
        self.total, self.has_failed = 0, False
        return bool(self.needs_full_plan) or off <= 0 or rows >= _LITTLE_GROWTH * self.rows_at_draw


class PlanDraw:
    """Plans in full once the data have tripled, or half a short look-ahead has passed.

    Between those times it calls the planner's quicker `replan`, from the last policy.
    """

    def __init__(self, planner: SimulationPlanner, objective: Objective) -> None:
        self.planner, self.objective = planner, objective
        self.policy: Policy | None = None
        self.is_long, self.record = lookahead(objective) >= LONG, TrackRecord()
        self._seen = self._steps = 0  # at the last full plan

    def plan(
        self, posterior: RegressionPosterior, now: np.ndarray, steps: int, rng: np.random.Generator
    ) -> None:
        seen, ahead = posterior.seen, lookahead(self.objective)
        objective = early_objective(self.objective, steps, seen.size)
        # The plan must hold wherever subjects have been, and above all where they are.
        visited = seen.states if seen.size else now
        if not (is_long := lookahead(objective) >= LONG) or not self._seen:
            places, is_old = [(visited, 3), (now, 1)], steps >= self._steps + ahead // 2
        else:
            places = [(_spread_over(seen, rng), 3), (posterior.starts(), 3), (now, 1)]
            is_old = early_objective(self.objective, self._steps, self._seen) != objective
            is_old = is_old or _has_news(seen, self._seen, ahead)
        starts = np.vstack([pick(states, share * _STARTS, rng) for states, share in places])
        model, plan = shaped(posterior.model(starts, rng), seen, steps, ahead), self.planner.replan
        is_old = is_old or bool(self.record.needs_full_plan) or seen.size >= _GROWTH * self._seen
        if self.policy is None or is_old:
            plan, self._seen, self._steps = self.planner.plan, seen.size, steps
        is_hasty = self.policy is None and objective != self.objective and not is_long
        if is_hasty and isinstance(self.planner, FittedValues):  # so few data merit few rounds
            self.policy = self.planner.first_guess(model, objective, rng)
        self.policy = plan(model, objective, rng, self.policy)
        self.record.rows_at_draw, self.record.needs_full_plan = seen.size, False

    def to_arrays(self) -> Arrays:
        """With the plan in force, if its planner can restore one."""
        policy: Any = self.policy
        arrays = policy.to_arrays() if policy and hasattr(self.planner, "restore") else {}
        return {_PLAN + name: array for name, array in arrays.items()} | {
            "planned_after": np.array([self._seen, self._steps]),
            "track_record": np.array(astuple(self.record), float),
        }

    def restore(self, space: ColumnSpace, arrays: Arrays) -> None:
        if "planned_after" in arrays:
            self._seen, self._steps = arrays["planned_after"].tolist()
            self.record = TrackRecord(*arrays["track_record"].tolist())
        own = {name.removeprefix(_PLAN): arrays[name] for name in arrays if name.startswith(_PLAN)}
        if own and hasattr(self.planner, "restore"):
            self.policy = self.planner.restore(space, own)


def _spread_over(seen: Trajectories, rng: np.random.Generator) -> np.ndarray:
    """States from all over the data, since a good policy spends most steps in a small part."""
    states = pick(seen.states, 4 * _STARTS, rng)
    points = seen.space.with_indicators(states)
    return states[farthest_apart(points / Moments.of(points).scales(), _STARTS // 4)]


def _has_news(seen: Trajectories, rows: int, ahead: int) -> bool:
    """Since the first `rows`: a tenth more bad endings, or rewards that reach much farther."""
    ends = seen.terminated
    if 10 * ends[rows:].sum() > ends[:rows].sum() and endings_are_bad(seen, ahead):
        return True
    return bool(np.ptp(seen.rewards) > _LITTLE_GROWTH * np.ptp(seen.rewards[:rows]))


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
