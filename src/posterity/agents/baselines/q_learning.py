"""Q-learning, which keeps no model: with ε-greedy exploration, or with a bonus.

Watkins and Dayan (1992), "Q-learning", Machine Learning 8. Jin, Allen-Zhu, Bubeck and Jordan
(2018), "Is Q-learning provably efficient?", NeurIPS, Algorithm 1, whose published bonus is
c √(H³ ln(SAT/δ)/n), with `scale` as c and the steps so far as T.

With a horizon, each stage has Q-values of its own. With none, H is 1/(1 − γ), and an undiscounted
objective is given a discount, as in Wei et al. (2020), "Model-free reinforcement learning in
infinite-horizon average-reward Markov decision processes", ICML.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from posterity._core.errors import InputError, finite_number, whole_number
from posterity._core.jit import kernel, portable
from posterity.agents.baselines.shared import (
    Baseline,
    ScaledBaseline,
    Widths,
    best_at_random,
    practical_bonus,
    steps_seen,
)
from posterity.agents.tabular import CountArrays, TabularTask
from posterity.mdp.objectives import AverageReward
from posterity.mdp.trajectories import Transition
from posterity.posteriors.counts import CAN_END
from posterity.solvers.bellman import MAX_STAGE_PAIRS


class QTable(NamedTuple):
    q: np.ndarray  # [stage, s, a]; −∞ where not allowed
    ceilings: np.ndarray  # [stage]: a state's value is capped at this
    horizon: int
    discount: float


@portable
def _target(table: QTable, stage: int, transition: Transition) -> float:
    if transition.terminated or stage + 1 == table.horizon:
        return transition.reward
    following, best = stage + 1 if table.horizon else 0, -np.inf
    for action in range(table.q.shape[2]):
        best = max(best, table.q[following, transition.next_state, action])
    return transition.reward + table.discount * min(best, table.ceilings[following])


class WatkinsUpdate(NamedTuple):
    table: QTable
    step_size: float

    def choose(self, counts: CountArrays, stage: int, state: int, rng: np.random.Generator) -> int:
        return best_at_random(self.table.q[stage, state], rng)

    def learn(self, counts: CountArrays, stage: int, transition: Transition) -> None:
        q, at = self.table.q, (stage, transition.state, transition.action)
        q[at] += self.step_size * (_target(self.table, stage, transition) - q[at])


class BonusUpdate(NamedTuple):
    table: QTable
    visits: np.ndarray  # [stage, s, a]
    spans: np.ndarray  # [can end, stage], of the Q-values that there could be
    highest: np.ndarray  # [stage]: the ceilings once it is known that an episode can end
    width: float  # of a reward's range
    lookahead: float  # H
    widths: Widths

    def choose(self, counts: CountArrays, stage: int, state: int, rng: np.random.Generator) -> int:
        return best_at_random(self.table.q[stage, state], rng)

    def learn(self, counts: CountArrays, stage: int, transition: Transition) -> None:
        q, at = self.table.q, (stage, transition.state, transition.action)
        can_end = counts.counts.totals[CAN_END]
        if can_end and self.table.ceilings[0] < self.highest[0]:
            _raise_values(self.table, self.highest)
        self.visits[at] += 1
        visits, span = self.visits[at], self.spans[can_end, stage]
        if self.widths.is_published:
            log = math.log(counts.visits.size * steps_seen(counts) / self.widths.delta)
            bonus = self.width * math.sqrt(self.lookahead**3 * log / visits)
        else:
            bonus = min(practical_bonus(1 / math.sqrt(visits), self.width, span), span)
        target = _target(self.table, stage, transition) + self.widths.scale * bonus
        q[at] += (self.lookahead + 1) / (self.lookahead + visits) * (target - q[at])


@kernel
def _raise_values(table: QTable, ceilings: np.ndarray) -> None:
    """Stay optimistic, where every step costs and ending early turns out to be possible."""
    stages, states, actions = table.q.shape
    for stage in range(stages):
        for state in range(states):
            for action in range(actions):
                table.q[stage, state, action] += ceilings[stage] - table.ceilings[stage]
        table.ceilings[stage] = ceilings[stage]


@dataclass(frozen=True, eq=False, kw_only=True)
class _ModelFree(Baseline):
    """`discount` is used where the objective has neither a horizon nor a discount."""

    discount: float = 0.99

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= finite_number("discount", self.discount) < 1:
            raise InputError(f"discount must be at least 0 and below 1, not {self.discount}.")

    def discount_for(self, task: TabularTask) -> float:
        return task.discount if task.horizon or task.discount < 1 else float(self.discount)

    def steps_left(self, task: TabularTask) -> np.ndarray:
        """`[stage]`, each weighted by the discount."""
        if task.horizon:
            return (task.discount ** np.arange(task.horizon)).cumsum()[::-1].copy()
        return np.array([1 / (1 - self.discount_for(task))])

    def highest_values(self, task: TabularTask) -> np.ndarray:
        """`[stage]`. Where every step costs, an episode that ends at once is best."""
        high, left = task.reward_range[1], self.steps_left(task)
        never_ends = isinstance(task.objective, AverageReward)
        return high * left if never_ends else np.maximum(high * left, high)

    def table(self, task: TabularTask, first: np.ndarray, ceilings: np.ndarray) -> QTable:
        size = task.stages * task.states * task.actions
        whole_number("Horizon × states × actions", size, most=MAX_STAGE_PAIRS)
        q = np.where(task.allowed, first[:, None, None], -np.inf)
        return QTable(q, ceilings, task.horizon, self.discount_for(task))


@dataclass(frozen=True, eq=False, kw_only=True)
class QLearning(_ModelFree):
    """`initial` is every Q-value at first: a number, or "optimistic" for the most it could be."""

    exploration: float | str | Callable[[int], float] | None = 0.1
    step_size: float = 0.1
    initial: float | str = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < finite_number("step_size", self.step_size) <= 1:
            raise InputError(f"step_size must be above 0 and at most 1, not {self.step_size}.")
        if self.initial != "optimistic":
            finite_number('initial, unless it is "optimistic",', self.initial)

    def rule(self, task: TabularTask) -> WatkinsUpdate:
        if self.initial == "optimistic":
            first = self.highest_values(task)
        else:
            first = np.full(task.stages, float(self.initial))
        table = self.table(task, first, ceilings=np.full(task.stages, np.inf))
        return WatkinsUpdate(table, float(self.step_size))


@dataclass(frozen=True, eq=False, kw_only=True)
class OptimisticQ(_ModelFree, ScaledBaseline):
    def rule(self, task: TabularTask) -> BonusUpdate:
        (low, high), left = task.reward_range, self.steps_left(task)
        table, width = self.table(task, high * left, ceilings=high * left), high - low
        with_endings = width + (max(high, 0) - min(low, 0)) * (left - 1)
        limits = np.stack([width * left, with_endings]), self.highest_values(task)
        visits = np.zeros(table.q.shape)
        return BonusUpdate(table, visits, *limits, width, float(left[0]), self.widths())
