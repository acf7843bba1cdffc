"""RLSVI: value iteration on the estimated model, with Gaussian noise on each reward.

Osband, Van Roy and Wen (2016), "Generalization and exploration via randomized value functions",
ICML, in the tabular form of Russo (2019), "Worst-case regret bounds for exploration via randomized
value functions", NeurIPS. The published variance is Russo's: S H³ ln(2HSAk)/2(n + 1) in episode k.
The practical deviation is half of UCBVI's practical bonus, which is in effect rlberry's. Values are
clipped to those that there could be, and an untried action is tried first.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from posterity._core.jit import kernel
from posterity.agents.baselines.shared import (
    Backup,
    ScaledBaseline,
    ValueTable,
    Widths,
    expected,
    first_untried,
    steps_seen,
    value_iteration,
    value_table,
)
from posterity.agents.tabular import CountArrays, TabularTask


class NoisyPlan(NamedTuple):
    table: ValueTable
    widths: Widths
    noise: np.ndarray  # [stage, s, a], standard normal
    roots: np.ndarray  # [s, a]: 1/√(n + 1)
    factors: np.ndarray  # of a root and of its square, in the noise's standard deviation

    def plan(self, counts: CountArrays, rng: np.random.Generator) -> None:
        _draw_noise(self, counts, rng)
        value_iteration(self, self.table, counts)

    def choose(self, counts: CountArrays, stage: int, state: int, rng: np.random.Generator) -> int:
        return self.table.policy[stage, state]

    def begin_backup(self, counts: CountArrays, backup: Backup) -> None:
        width = backup.width
        first, second = width / 2, backup.span / 2
        if self.widths.is_published:
            horizon = self.table.horizon or backup.span / width
            log = math.log(2 * counts.visits.size * (horizon + steps_seen(counts)))
            first, second = width * math.sqrt(len(counts.visits) * horizon**3 * log / 2), 0.0
        self.factors[0], self.factors[1] = self.widths.scale * first, self.widths.scale * second

    def q_value(self, counts: CountArrays, state: int, action: int, backup: Backup) -> float:
        if counts.support[state, action] == 0:
            return np.inf
        root = self.roots[state, action]
        spread = (self.factors[0] + self.factors[1] * root) * root
        reward = counts.rewards[state, action] + spread * self.noise[backup.stage, state, action]
        later = backup.discount * expected(counts, state, action, backup.values)
        return max(reward + later, backup.cap - backup.span)


@kernel
def _draw_noise(rule: NoisyPlan, counts: CountArrays, rng: np.random.Generator) -> None:
    visits = counts.visits
    for state in range(visits.shape[0]):
        if first_untried(counts, state) >= 0:
            continue
        for action in range(visits.shape[1]):
            if visits[state, action] > 0:
                rule.roots[state, action] = 1 / math.sqrt(visits[state, action] + 1)
                for stage in range(len(rule.noise)):
                    rule.noise[stage, state, action] = rng.standard_normal()


@dataclass(frozen=True, eq=False, kw_only=True)
class RLSVI(ScaledBaseline):
    def rule(self, task: TabularTask) -> NoisyPlan:
        table = value_table(task)
        noise = np.zeros((task.stages, task.states, task.actions))
        return NoisyPlan(table, self.widths(), noise, np.zeros(noise.shape[1:]), np.zeros(2))
