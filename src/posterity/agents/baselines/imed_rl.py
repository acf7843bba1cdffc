"""IMED-RL: take the action that the data least rule out as the best.

Pesquerel and Maillard (2022), "IMED-RL: regret optimal learning of ergodic Markov decision
processes", NeurIPS. An action's index is n·K + ln n, and the least is taken. K is the divergence
from its reward plus next value to the nearest distribution whose mean is the best. The values are
those of the *skeleton*: the actions with at least ln² of the most visits in their state.

As in the authors' code, each pair starts with one imagined step: a middling reward, and a uniform
next state. That code also adds ln(1 + span of the values) to each K above 0, which explores far
less; the practical constants do so too. The rewards seen are taken to have two values,
with their mean and variance, which is exact if they are Bernoulli or sure.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from posterity._core.jit import kernel, portable
from posterity.agents.baselines.shared import (
    Backup,
    Baseline,
    ValueTable,
    backup_at,
    best_at_random,
    expected,
    is_published,
    value_iteration,
    value_table,
)
from posterity.agents.learner import Schedule
from posterity.agents.tabular import CountArrays, TabularTask
from posterity.mdp.objectives import Horizon
from posterity.mdp.task import Task

_TOLERANCE = 1e-4  # relative, in λ; the divergence's error is of its square


class IndexPlan(NamedTuple):
    table: ValueTable
    is_published: bool
    least_visits: np.ndarray  # [s], to be in the skeleton
    scores: np.ndarray  # [a], and the next two, are room for one choice
    points: np.ndarray
    masses: np.ndarray

    def plan(self, counts: CountArrays, rng: np.random.Generator) -> None:
        value_iteration(self, self.table, counts)

    def choose(self, counts: CountArrays, stage: int, state: int, rng: np.random.Generator) -> int:
        _score_actions(self, counts, stage, state)
        return best_at_random(self.scores, rng)

    def begin_backup(self, counts: CountArrays, backup: Backup) -> None:
        for state in range(len(counts.visits)):
            most = 1.0
            for action in range(counts.visits.shape[1]):
                most = max(most, counts.visits[state, action])
            self.least_visits[state] = math.log(most) ** 2

    def q_value(self, counts: CountArrays, state: int, action: int, backup: Backup) -> float:
        if counts.visits[state, action] < self.least_visits[state]:
            return -np.inf
        return _mean(counts, state, action, backup)


@portable
def _mean(counts: CountArrays, state: int, action: int, backup: Backup) -> float:
    """Of reward plus next value, with the imagined step."""
    visits, later = counts.visits[state, action], expected(counts, state, action, backup.values)
    seen = counts.rewards[state, action] + backup.discount * later
    imagined = (backup.low + backup.high) / 2 + backup.discount * backup.mean
    return (visits * seen + imagined) / (visits + 1)


@portable
def _penalty(table: ValueTable, counts: CountArrays, backup: Backup) -> float:
    """The authors' term. Its span leaves out the 0 of an ending, or a cost would count in it."""
    span = backup.span
    if not table.horizon:
        best, worst = -np.inf, np.inf
        for state in range(len(counts.visits)):
            if not counts.counts.terminal[state]:
                best, worst = max(best, backup.values[state]), min(worst, backup.values[state])
        span = backup.high - backup.low + backup.discount * (best - worst)
    return math.log(max(span / backup.width, 1.0))


@kernel
def _score_actions(rule: IndexPlan, counts: CountArrays, stage: int, state: int) -> None:
    """Write minus each index, or for an action that cannot have the least, a lower score."""
    backup, scores = backup_at(rule.table, counts, stage), rule.scores
    best = 0
    for action in range(len(scores)):
        is_allowed = counts.allowed[state, action]
        scores[action] = _mean(counts, state, action, backup) if is_allowed else -np.inf
        best = action if scores[action] > scores[best] else best
    target, least = scores[best], math.log(max(counts.visits[state, best], 1.0))
    penalty = 0.0 if rule.is_published else _penalty(rule.table, counts, backup)
    for action in range(len(scores)):
        if not counts.allowed[state, action]:
            continue
        visits = counts.visits[state, action]
        index = math.log(visits) if visits else -np.inf
        if visits and scores[action] < target:
            index += visits * penalty
            if index <= least:
                index += visits * _divergence(rule, counts, state, action, backup, target)
        scores[action], least = -index, min(least, index)


@kernel
def _divergence(
    rule: IndexPlan, counts: CountArrays, state: int, action: int, backup: Backup, target: float
) -> float:
    visits, mean = counts.visits[state, action], counts.rewards[state, action]
    # The chance of the higher reward is that of a Bernoulli one with this mean.
    chance = (mean - backup.low) / (backup.high - backup.low)
    chance = min(max(chance, 0.5 / visits), 1 - 0.5 / visits)
    gap = math.sqrt(counts.squares[state, action] / visits / (chance * (1 - chance)))
    rewards = mean - chance * gap, mean + (1 - chance) * gap, (backup.low + backup.high) / 2
    reward_tallies = visits * (1 - chance), visits * chance, 1.0
    states, at = len(counts.visits), 0
    for k in range(-states, counts.support[state, action]):  # the imagined step's come first
        successor = k + states if k < 0 else int(counts.successors[state, action, k])
        tally = 1 / states if k < 0 else counts.tallies[state, action, k]
        for which in range(3):
            rule.points[at] = rewards[which] + backup.discount * backup.values[successor]
            rule.masses[at] = tally * reward_tallies[which] / (visits + 1) ** 2
            at += 1
    highest = max(backup.high, rewards[1]) + backup.discount * backup.best
    return least_divergence(rule.points[:at], rule.masses, target, highest)


@kernel
def least_divergence(
    points: np.ndarray, masses: np.ndarray, target: float, highest: float
) -> float:
    """K_inf: the least KL(p, q) over the q up to `highest` whose mean is at least `target`.

    It is the most of Σ p ln(1 − λ(x − target)) for λ from 0 to 1/(highest − target) (Honda and
    Takemura 2010), which Newton's method finds.
    """
    if highest <= target:
        return np.inf
    low, high, at = 0.0, 1 / (highest - target), 0.0
    for _ in range(100):
        slope = curvature = 0.0
        for k in range(len(points)):
            ratio = (target - points[k]) / (1 + at * (target - points[k]))
            slope, curvature = slope + masses[k] * ratio, curvature + masses[k] * ratio**2
        low, high = (at, high) if slope > 0 else (low, at)
        step = at + slope / max(curvature, 1e-300)
        before, at = at, step if low <= step < high else (low + high) / 2
        if abs(at - before) <= _TOLERANCE * at:
            break
    total = 0.0
    for k in range(len(points)):
        total += masses[k] * math.log1p(at * (target - points[k]))
    return total


@dataclass(frozen=True, eq=False, kw_only=True)
class IMEDRL(Baseline):
    """It plans at every step or, with a horizon, at each episode, unless `schedule` is another."""

    constants: str = "practical"
    schedule: str | int | Schedule = "step"

    def __post_init__(self) -> None:
        super().__post_init__()
        is_published(self.constants)

    def timing(self, task: Task[Any]) -> tuple[Schedule, int, np.ndarray]:
        is_default = self.schedule == "step" and "schedule" not in self.options
        if is_default and isinstance(task.objective, Horizon):
            return replace(self, schedule="episode").timing(task)
        return super().timing(task)

    def rule(self, task: TabularTask) -> IndexPlan:
        table = value_table(task, seeks_gain=True, is_optimistic=False)
        room = 3 * (2 * task.states + 1)
        scratch = (np.zeros(size) for size in (task.states, task.actions, room, room))
        return IndexPlan(table, is_published(self.constants), *scratch)
