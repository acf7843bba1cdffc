"""RLSVI: value iteration on the estimated model, with Gaussian noise on each reward.

Osband, Van Roy and Wen (2016), "Generalization and exploration via randomized value functions",
ICML, in the tabular form of Russo (2019), "Worst-case regret bounds for exploration via randomized
value functions", NeurIPS. The published variance is Russo's: S H³ ln(2HSAk)/2(n + 1) in episode k.
The practical deviation is half of UCBVI's practical bonus, which is in effect rlberry's. Values are
clipped to those that there could be, and an untried action is tried first.

Exact normal draws would take over half of the time, so each is one of 8,192 equally likely
quantiles. None is beyond 3.84 standard deviations.
"""

import math
from dataclasses import dataclass
from functools import cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from posterity._core.jit import kernel
from posterity.agents.baselines.estimate import Estimate, plan_on_estimate
from posterity.agents.baselines.shared import (
    Backup,
    ScaledBaseline,
    ValueTable,
    Widths,
    practical_bonus,
    steps_seen,
    value_table,
)
from posterity.agents.tabular import CountArrays, TabularTask

_BITS = 13  # so that one uniform draw picks four quantiles


class NoisyPlan(NamedTuple):
    table: ValueTable
    widths: Widths
    noise: np.ndarray  # [stage, (a, s)], standard normal; rows are padded to a multiple of four
    quantiles: np.ndarray

    def plan(self, counts: CountArrays, rng: np.random.Generator) -> None:
        _draw_noise(self.noise.reshape(-1), self.quantiles, rng)
        plan_on_estimate(self, counts, 1.0)

    def choose(self, counts: CountArrays, stage: int, state: int, rng: np.random.Generator) -> int:
        return self.table.policy[stage, state]

    def write_rewards(
        self, estimate: Estimate, counts: CountArrays, backup: Backup, rewards: np.ndarray
    ) -> None:
        width, span, noise = backup.width / 2, backup.span / 2, self.noise[backup.stage]
        if self.widths.is_published:
            horizon = self.table.horizon or backup.span / backup.width
            log = math.log(2 * counts.visits.size * (horizon + steps_seen(counts)))
            width, span = backup.width * math.sqrt(len(counts.visits) * horizon**3 * log / 2), 0.0
        for pair in range(len(rewards)):
            spread = self.widths.scale * practical_bonus(estimate.roots[pair], width, span)
            rewards[pair] = estimate.rewards[pair] + spread * noise[pair]


@kernel
def _draw_noise(noise: np.ndarray, quantiles: np.ndarray, rng: np.random.Generator) -> None:
    for group in range(len(noise) // 4):
        bits = int(rng.random() * 2.0 ** (4 * _BITS))
        for k in range(4):
            noise[4 * group + k] = quantiles[(bits >> (k * _BITS)) & ((1 << _BITS) - 1)]


@cache
def _normal_quantiles() -> np.ndarray:
    levels = (np.arange(1 << _BITS) + 0.5) / (1 << _BITS)
    return np.array([NormalDist().inv_cdf(level) for level in levels], np.float32)


@dataclass(frozen=True, eq=False, kw_only=True)
class RLSVI(ScaledBaseline):
    def rule(self, task: TabularTask) -> NoisyPlan:
        table, pairs = value_table(task), task.allowed.size
        noise = np.zeros((task.stages, pairs + -pairs % 4), np.float32)
        return NoisyPlan(table, self.widths(), noise, _normal_quantiles().copy())
