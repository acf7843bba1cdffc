"""KL-UCRL: act optimally for the best model within a Kullback–Leibler radius of the estimate.

Filippi, Cappé and Garivier (2010), "Optimism in reinforcement learning and Kullback–Leibler
divergence", Allerton. The published radii are those of their Theorem 1, with the steps so far as T.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from posterity._core.jit import kernel, portable
from posterity.agents.baselines.shared import (
    Backup,
    ScaledBaseline,
    ValueTable,
    Widths,
    steps_seen,
    value_iteration,
    value_table,
)
from posterity.agents.tabular import CountArrays, TabularTask

_NEAREST, _FURTHEST = math.log(1e-12), math.log(1e6)  # ν − max V, in ranges of V
_TOLERANCE = 1e-3  # in ln(ν − max V); the value's error is of its square


class DivergencePlan(NamedTuple):
    table: ValueTable
    widths: Widths
    radii: np.ndarray  # C_R and C_P

    def plan(self, counts: CountArrays, rng: np.random.Generator) -> None:
        (states, actions), delta = counts.visits.shape, self.widths.delta
        log_time = math.log(max(steps_seen(counts) + 1, 3))
        if self.widths.is_published:
            b = math.log(2 * math.e * states**2 * actions * log_time / delta)
            rewards = math.log(4 * states * actions * log_time / delta) / 1.99
            moves = states * (b + math.log(b + 1 / log_time) * (1 + 1 / (b + 1 / log_time)))
        else:  # as KL-UCB has it for a bandit
            rewards, moves = log_time / 2, log_time
        self.radii[0] = math.sqrt(self.widths.scale * rewards)
        self.radii[1] = self.widths.scale * moves
        value_iteration(self, self.table, counts)

    def choose(self, counts: CountArrays, stage: int, state: int, rng: np.random.Generator) -> int:
        return self.table.policy[stage, state]

    def q_value(self, counts: CountArrays, state: int, action: int, backup: Backup) -> float:
        visits, support = counts.visits[state, action], counts.support[state, action]
        if visits == 0:
            return backup.high + backup.discount * backup.best
        bonus = (backup.high - backup.low) * self.radii[0] / math.sqrt(visits)
        successors = counts.successors[state, action, :support]
        tallies, radius = counts.tallies[state, action], self.radii[1] / visits
        later = highest_mean(successors, tallies, backup.values, backup.best, radius)
        return min(counts.rewards[state, action] + bonus, backup.high) + backup.discount * later


@kernel
def highest_mean(
    successors: np.ndarray, tallies: np.ndarray, values: np.ndarray, best: float, radius: float
) -> float:
    """max q·V over the q with KL(p, q) ≤ `radius`, where p is the tallies' shares (Algorithm 2).

    It is the least of ν − exp(Σ p ln(ν − V) − radius) over ν ≥ `best`. That is at `best` or where
    f(ν) = Σ p ln(ν − V) + ln Σ p/(ν − V) falls to the radius, which Newton's method finds.
    """
    top, total, mean, square = -np.inf, 0.0, 0.0, 0.0
    for k in range(len(successors)):
        shortfall = best - values[successors[k]]
        top, total = max(top, values[successors[k]]), total + tallies[k]
        mean, square = mean + tallies[k] * shortfall, square + tallies[k] * shortfall**2
    mean, square = mean / total, square / total
    if mean <= 0:
        return best
    lowest = math.log(best - top) if best > top else math.log(mean) + _NEAREST
    low, high = -np.inf, math.log(mean) + _FURTHEST
    guess = math.sqrt(max(square - mean**2, 0.0) / (2 * radius))
    at = min(max(math.log(guess + 1e-300), lowest), high)  # ln(ν − top)
    gap = log_mean = 0.0
    for _ in range(100):
        gap = math.exp(at)
        log_mean, f, slope = _divergence(successors, tallies, total, values, top, gap)
        low, high = (at, high) if f > radius else (low, at)
        step = max(at - (f - radius) / min(slope, -1e-300), lowest)
        if abs(step - at) < _TOLERANCE:
            break
        at = step if low < step < high else (max(low, lowest) + high) / 2
    return min(top + gap - math.exp(log_mean - radius), best)


@portable
def _divergence(
    successors: np.ndarray,
    tallies: np.ndarray,
    total: float,
    values: np.ndarray,
    top: float,
    gap: float,
) -> tuple[float, float, float]:
    """At ν = top + gap: Σ p ln(ν − V), f(ν), and the slope of f in ln gap."""
    log_mean = inverse = inverse_square = 0.0
    for k in range(len(successors)):
        share, distance = tallies[k] / total, gap + (top - values[successors[k]])
        log_mean += share * math.log(distance)
        inverse += share / distance
        inverse_square += share / distance**2
    return log_mean, log_mean + math.log(inverse), gap * (inverse - inverse_square / inverse)


@dataclass(frozen=True, eq=False, kw_only=True)
class KLUCRL(ScaledBaseline):
    def rule(self, task: TabularTask) -> DivergencePlan:
        return DivergencePlan(value_table(task, seeks_gain=True), self.widths(), np.zeros(2))
