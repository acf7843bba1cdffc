"""When an agent plans again."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from posterity._core.jit import kernel, portable
from posterity.agents.learner import Schedule
from posterity.mdp.objectives import Horizon
from posterity.mdp.spaces import FiniteSpace
from posterity.mdp.task import Task
from posterity.mdp.trajectories import Transition


class EachEpisode(NamedTuple):
    every_step: bool = False

    def is_due(self, transition: Transition, episode_ended: bool) -> bool:
        return episode_ended or self.every_step

    def restart(self) -> None:
        pass


class VisitGrowth(NamedTuple):
    """When a pair's visits have grown by `factor` since the last plan, or it is first tried.

    They must then grow by `beyond` more.
    """

    visits: np.ndarray
    limits: np.ndarray
    factor: float
    at_episode_ends: bool
    beyond: int = 0

    def is_due(self, transition: Transition, episode_ended: bool) -> bool:
        has_grown = _count_visit(self.visits, self.limits, transition)
        return (episode_ended and self.at_episode_ends) or has_grown

    def restart(self) -> None:
        _set_limits(self.visits, self.limits, self.factor, self.beyond)


class DynamicEpisodes(NamedTuple):
    """TSDE (Ouyang et al. 2017).

    When the plan has lasted one step more than the last did, or some pair's visits exceed twice
    those it had when the plan was made.
    """

    visits: np.ndarray
    limits: np.ndarray
    ages: np.ndarray  # of this plan, and of the last

    def is_due(self, transition: Transition, episode_ended: bool) -> bool:
        has_doubled = _count_visit(self.visits, self.limits, transition)
        self.ages[0] += 1
        return self.ages[0] > self.ages[1] or has_doubled

    def restart(self) -> None:
        self.ages[0], self.ages[1] = 0, max(self.ages[0], 1)
        _set_limits(self.visits, self.limits, 2.0, 1)


class DoublingTime(NamedTuple):
    """DS-PSRL (Theocharous et al. 2017): at steps 1, 2, 4, 8, …"""

    steps: np.ndarray  # one number

    def is_due(self, transition: Transition, episode_ended: bool) -> bool:
        steps = self.steps[0] + 1
        self.steps[0] = steps
        return steps & (steps + 1) == 0

    def restart(self) -> None:
        pass


class ReturnToStart(NamedTuple):
    """TSMDP (Gopalan and Mannor 2015): on each return to the first state seen, or a new episode."""

    start: np.ndarray  # one number, −1 until then

    def is_due(self, transition: Transition, episode_ended: bool) -> bool:
        if self.start[0] < 0:
            self.start[0] = transition.state
        return episode_ended or transition.next_state == self.start[0]

    def restart(self) -> None:
        pass


@portable
def _count_visit(visits: np.ndarray, limits: np.ndarray, transition: Transition) -> bool:
    """Return whether the count has reached its limit. A single count takes every step."""
    at = (transition.state, transition.action) if visits.size > 1 else (0, 0)
    count = visits[at] + 1
    visits[at] = count
    return count >= limits[at]


@kernel(inline=True)
def _set_limits(visits: np.ndarray, limits: np.ndarray, factor: float, beyond: int) -> None:
    for state in range(visits.shape[0]):
        for action in range(visits.shape[1]):
            limits[state, action] = math.ceil(factor * visits[state, action]) + beyond


def _tallies(task: Task) -> tuple[np.ndarray, np.ndarray]:
    """Continuous states never recur, so there it is the steps that are counted."""
    shape = task.space.shape if isinstance(task.space, FiniteSpace) else (1, 1)
    return np.zeros(shape, np.int64), np.zeros(shape, np.int64)


def _each_episode(task: Task) -> Schedule:
    """Without a horizon an episode may never end, and a cohort's holds most of its data.

    So there, doubling ends a plan too.
    """
    if isinstance(task.objective, Horizon) and isinstance(task.space, FiniteSpace):
        return EachEpisode()
    return VisitGrowth(*_tallies(task), 2.0, at_episode_ends=True)


def every(steps: int) -> Schedule:
    """After each `steps` steps, whatever the episodes."""
    count, limit = np.zeros((2, 1, 1), np.int64)
    return VisitGrowth(count, limit, 1.0, at_episode_ends=False, beyond=steps)


SCHEDULES: dict[str, Callable[[Task], Schedule]] = {
    "episode": _each_episode,
    "doubling": lambda task: VisitGrowth(*_tallies(task), 2.0, at_episode_ends=False),
    "quarter": lambda task: VisitGrowth(*_tallies(task), 1.25, at_episode_ends=False),
    "episode-or-quarter": lambda task: VisitGrowth(*_tallies(task), 1.25, at_episode_ends=True),
    "step": lambda _: EachEpisode(every_step=True),
    "return": lambda _: ReturnToStart(np.full(1, -1)),
    "dynamic": lambda task: DynamicEpisodes(*_tallies(task), np.zeros(2, np.int64)),
    "powers-of-two": lambda _: DoublingTime(np.zeros(1, np.int64)),
}
