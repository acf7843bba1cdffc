"""UCBVI: value iteration on the estimated model, with a bonus for each pair.

Azar, Osband and Munos (2017), "Minimax regret bounds for reinforcement learning", ICML. The
published bonus is their Bernstein–Freedman one (Algorithm 4), with the steps so far as T. Its last
term is taken at its cap of H², which holds until a state has had over 10⁴ H S² A visits. Each plan
starts afresh, where the paper also keeps each Q-value below the last plan's.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from posterity.agents.baselines.estimate import Estimate, plan_on_estimate
from posterity.agents.baselines.shared import (
    Backup,
    ScaledBaseline,
    ValueTable,
    Widths,
    expected,
    practical_bonus,
    steps_seen,
    value_iteration,
    value_table,
)
from posterity.agents.tabular import CountArrays, TabularTask


class BonusPlan(NamedTuple):
    table: ValueTable
    scale: float

    def plan(self, counts: CountArrays, rng: np.random.Generator) -> None:
        plan_on_estimate(self, counts, 0.0)

    def choose(self, counts: CountArrays, stage: int, state: int, rng: np.random.Generator) -> int:
        return self.table.policy[stage, state]

    def write_rewards(
        self, estimate: Estimate, counts: CountArrays, backup: Backup, rewards: np.ndarray
    ) -> None:
        for pair in range(len(rewards)):
            bonus = practical_bonus(estimate.roots[pair], backup.width, backup.span)
            rewards[pair] = estimate.rewards[pair] + self.scale * bonus


class BernsteinPlan(NamedTuple):
    table: ValueTable
    widths: Widths

    def plan(self, counts: CountArrays, rng: np.random.Generator) -> None:
        value_iteration(self, self.table, counts)

    def choose(self, counts: CountArrays, stage: int, state: int, rng: np.random.Generator) -> int:
        return self.table.policy[stage, state]

    def q_value(self, counts: CountArrays, state: int, action: int, backup: Backup) -> float:
        visits, variance = counts.visits[state, action], 0.0
        if visits == 0:
            return np.inf
        later = expected(counts, state, action, backup.values)
        for k in range(counts.support[state, action]):
            deviation = backup.values[counts.successors[state, action, k]] - later
            variance += counts.tallies[state, action, k] / visits * deviation**2
        span = max(backup.span, self.table.horizon * (backup.high - backup.low))
        log = math.log(5 * counts.visits.size * steps_seen(counts) / self.widths.delta)
        bonus = math.sqrt(8 * log * variance / visits)
        bonus += 14 * span * log / (3 * visits) + span * math.sqrt(8 / visits)
        return counts.rewards[state, action] + self.widths.scale * bonus + backup.discount * later


@dataclass(frozen=True, eq=False, kw_only=True)
class UCBVI(ScaledBaseline):
    def rule(self, task: TabularTask) -> BonusPlan | BernsteinPlan:
        table, widths = value_table(task), self.widths()
        return (
            BernsteinPlan(table, widths) if widths.is_published else BonusPlan(table, widths.scale)
        )
