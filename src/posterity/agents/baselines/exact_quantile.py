"""Bayes-UCBVI with the constants of its theorem, whose quantile is too far out for any draws.

A pair with n visits takes the quantile 1 − δ / (5 (eπ)³ SAH (2n + 1)³ (n + n₀)^1.5). The
pseudo-state has n₀ = ⌈c + log_{17/16} T⌉ visits, and pays twice the highest reward. The paper knows
the rewards. Here the same quantile of a mean reward's Beta posterior stands for each.
"""

import math
from typing import NamedTuple

import numpy as np

from posterity._core.jit import kernel
from posterity.agents.baselines.shared import (
    Backup,
    ValueTable,
    episodes_begun,
    pseudo_value,
    successes,
    value_iteration,
)
from posterity.agents.tabular import CountArrays

_LOG_BASE = math.log(17 / 16)
_C = (math.sqrt(8 / _LOG_BASE) + 98 * math.sqrt(6) / 9) ** 2 / (math.sqrt(2 * math.pi) - 1) ** 2
_C += math.log(10 * math.pi) / _LOG_BASE
_HALVINGS = 26


class ExactQuantilePlan(NamedTuple):
    table: ValueTable
    delta: float
    shapes: np.ndarray  # these two are room for one pair
    points: np.ndarray

    def plan(self, counts: CountArrays, rng: np.random.Generator) -> None:
        value_iteration(self, self.table, counts)

    def choose(self, counts: CountArrays, stage: int, state: int, rng: np.random.Generator) -> int:
        return self.table.policy[stage, state]

    def q_value(self, counts: CountArrays, state: int, action: int, backup: Backup) -> float:
        visits, support = counts.visits[state, action], counts.support[state, action]
        if visits == 0:
            return np.inf
        shapes, points, size = self.shapes, self.points, len(self.table.policy) * counts.visits.size
        pseudo_count = np.ceil(_C + math.log(episodes_begun(self.table, counts)) / _LOG_BASE)
        tail = self.delta / (5 * size * (math.e * math.pi * (2 * visits + 1)) ** 3)
        tail /= (visits + pseudo_count) ** 1.5
        wins = successes(counts, state, action, backup.low, backup.high)
        shapes[0], points[0] = 1 + wins, backup.high
        shapes[1], points[1] = 1 + visits - wins, backup.low
        reward = upper_quantile(shapes[:2], points, tail)
        for k in range(support):
            shapes[k] = counts.tallies[state, action, k]
            points[k] = backup.discount * backup.values[counts.successors[state, action, k]]
        shapes[support], points[support] = pseudo_count, pseudo_value(2.0, backup)
        return reward + upper_quantile(shapes[: support + 1], points, tail)


@kernel
def upper_quantile(shapes: np.ndarray, points: np.ndarray, tail: float) -> float:
    """What Σ w·x exceeds with a small probability `tail`, where w is Dirichlet(`shapes`).

    It exceeds μ when Σ G (x − μ) > 0, for independent gamma draws G. The saddlepoint approximation
    to that sum (Barndorff-Nielsen 1986) errs in the probability by under a tenth, however far out.
    At a saddlepoint, μ is the mean of x under weights in proportion to shape/(ν − x), for a ν above
    every x. So the search is for ν.
    """
    top, bottom, total = -np.inf, np.inf, 0.0
    for k in range(len(shapes)):
        top, bottom, total = max(top, points[k]), min(bottom, points[k]), total + shapes[k]
    if top == bottom:
        return top
    low, high, quantile = -35.0, 20.0, top  # ln(ν − top), in ranges of x
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        gap, inverse = (top - bottom) * math.exp(middle), 0.0
        for k in range(len(shapes)):
            inverse += shapes[k] / (gap + (top - points[k]))
        deviance = curvature = shortfall = 0.0
        for k in range(len(shapes)):
            tilt = total / inverse / (gap + (top - points[k]))
            deviance += 2 * shapes[k] * (tilt - 1 - math.log(tilt))
            curvature += shapes[k] * (tilt - 1) ** 2
            shortfall += shapes[k] * tilt * (top - points[k])
        root, quantile = math.sqrt(deviance), top - shortfall / total
        z = root + math.log(curvature / deviance) / (2 * root) if deviance > 1e-6 else 0.0
        low, high = (middle, high) if math.erfc(z / math.sqrt(2)) / 2 < tail else (low, middle)
    return quantile
