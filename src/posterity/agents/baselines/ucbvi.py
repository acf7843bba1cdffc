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

from posterity._core.jit import portable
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
    widths: Widths

    def plan(self, counts: CountArrays, rng: np.random.Generator) -> None:
        value_iteration(self, self.table, counts)

    def choose(self, counts: CountArrays, stage: int, state: int, rng: np.random.Generator) -> int:
        return self.table.policy[stage, state]

    def q_value(self, counts: CountArrays, state: int, action: int, backup: Backup) -> float:
        visits = counts.visits[state, action]
        if visits == 0:
            return np.inf
        later = expected(counts, state, action, backup.values)
        if self.widths.is_published:
            bonus = _bernstein(self, counts, state, action, backup, later)
        else:
            bonus = practical_bonus(visits, backup.width, backup.span)
        return counts.rewards[state, action] + self.widths.scale * bonus + backup.discount * later


@portable
def _bernstein(
    rule: BonusPlan, counts: CountArrays, state: int, action: int, backup: Backup, mean: float
) -> float:
    visits, variance = counts.visits[state, action], 0.0
    for k in range(counts.support[state, action]):
        deviation = backup.values[counts.successors[state, action, k]] - mean
        variance += counts.tallies[state, action, k] / visits * deviation**2
    span = max(backup.span, rule.table.horizon * (backup.high - backup.low))
    log = math.log(5 * counts.visits.size * steps_seen(counts) / rule.widths.delta)
    first = math.sqrt(8 * log * variance / visits)
    return first + 14 * span * log / (3 * visits) + span * math.sqrt(8 / visits)


@dataclass(frozen=True, eq=False, kw_only=True)
class UCBVI(ScaledBaseline):
    def rule(self, task: TabularTask) -> BonusPlan:
        return BonusPlan(value_table(task), self.widths())
