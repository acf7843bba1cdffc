"""Bayes-UCBVI and OPSRL: a high one among several posterior draws of each Q-value.

Tiapkin et al. (2022), "From Dirichlet to Rubin: optimistic exploration in RL without bonuses",
ICML, take a quantile. Tiapkin et al. (2022), "Optimistic posterior sampling for reinforcement
learning with few samples and tight guarantees", NeurIPS, take the highest.

A pair's next state is Dirichlet over those seen and a pseudo-state, which is worth the most that
any state could be. The papers know the rewards. Here, as in the authors' code for OPSRL, a mean
reward has a Beta posterior over its range.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from posterity._core.errors import positive_number, probability, whole_number
from posterity._core.jit import kernel, portable
from posterity.agents.baselines.shared import (
    Backup,
    Baseline,
    ValueTable,
    first_untried,
    value_iteration,
    value_table,
)
from posterity.agents.tabular import CountArrays, TabularTask
from posterity.posteriors.gamma import gamma

_MOST_SAMPLES = 10_000
_REWARD, _PSEUDO_STATE, _SUCCESSORS = range(3)  # a pair's rows of draws


class QuantilePlan(NamedTuple):
    table: ValueTable
    samples: int
    rank: int  # 1 for the highest draw
    pseudo_count: float
    pseudo_reward: float
    inflation: float

    def plan(self, counts: CountArrays, rng: np.random.Generator) -> None:
        _plan(self, counts, rng)

    def choose(self, counts: CountArrays, stage: int, state: int, rng: np.random.Generator) -> int:
        return self.table.policy[stage, state]


class PairDraws(NamedTuple):
    rule: QuantilePlan
    first: np.ndarray  # [s, a]: where each pair's rows begin, or −1 if it needs none
    rows: np.ndarray  # [row, sample]: mean rewards, and probabilities
    q: np.ndarray  # [sample], room for one pair

    def q_value(self, counts: CountArrays, state: int, action: int, backup: Backup) -> float:
        if counts.visits[state, action] == 0:
            return np.inf
        first, rows, q = self.first[state, action], self.rows, self.q
        beyond = (self.rule.pseudo_reward - 1) * (backup.span - (backup.high - backup.low))
        pseudo_value = backup.discount * backup.ceiling + beyond
        rewards, weights = rows[first + _REWARD], rows[first + _PSEUDO_STATE]
        for sample in range(len(q)):
            q[sample] = rewards[sample] + weights[sample] * pseudo_value
        for k in range(counts.support[state, action]):
            value = backup.discount * backup.values[counts.successors[state, action, k]]
            weights = rows[first + _SUCCESSORS + k]
            for sample in range(len(q)):
                q[sample] += weights[sample] * value
        return _highest(q, self.rule.rank)


@portable
def _highest(draws: np.ndarray, rank: int) -> float:
    """The draw with `rank` − 1 above it. The highest so far are kept in order at the front."""
    for sample in range(1, len(draws)):
        draw, at = draws[sample], min(sample, rank)
        while at > 0 and draws[at - 1] < draw:
            draws[at] = draws[at - 1]
            at -= 1
        draws[at] = draw
    return draws[rank - 1]


@kernel(allocates=True)
def _plan(rule: QuantilePlan, counts: CountArrays, rng: np.random.Generator) -> None:
    states, actions = counts.visits.shape
    first, used = np.empty((states, actions), np.int64), 0
    for state in range(states):
        is_needed = first_untried(counts, state) < 0
        for action in range(actions):
            first[state, action] = -1
            if is_needed and counts.allowed[state, action]:
                first[state, action] = used
                used += _SUCCESSORS + counts.support[state, action]
    draws = PairDraws(rule, first, np.empty((used, rule.samples)), np.empty(rule.samples))
    _draw(draws, counts, rng)
    value_iteration(draws, rule.table, counts)


@kernel
def _draw(draws: PairDraws, counts: CountArrays, rng: np.random.Generator) -> None:
    rule, (states, actions), totals = draws.rule, counts.visits.shape, draws.q
    low, width = rule.table.low, rule.table.high - rule.table.low
    for state in range(states):
        for action in range(actions):
            if draws.first[state, action] < 0:
                continue
            rows, visits = draws.rows[draws.first[state, action] :], counts.visits[state, action]
            wins = visits * min(max((counts.rewards[state, action] - low) / width, 0.0), 1.0)
            _fill_gamma(rows[_REWARD], 1 + wins / rule.inflation, rng)
            _fill_gamma(totals, 1 + (visits - wins) / rule.inflation, rng)
            _fill_gamma(rows[_PSEUDO_STATE], rule.pseudo_count / rule.inflation, rng)
            for sample in range(rule.samples):
                share = rows[_REWARD, sample] / (rows[_REWARD, sample] + totals[sample])
                rows[_REWARD, sample] = low + width * share
                rows[_PSEUDO_STATE, sample] += 1e-300  # draws of tiny shapes can all round to 0
                totals[sample] = rows[_PSEUDO_STATE, sample]
            support = counts.support[state, action]
            for k in range(support):
                weights = rows[_SUCCESSORS + k]
                _fill_gamma(weights, counts.tallies[state, action, k] / rule.inflation, rng)
                for sample in range(rule.samples):
                    totals[sample] += weights[sample]
            for row in range(_PSEUDO_STATE, _SUCCESSORS + support):
                for sample in range(rule.samples):
                    rows[row, sample] /= totals[sample]


@kernel
def _fill_gamma(draws: np.ndarray, shape: float, rng: np.random.Generator) -> None:
    for sample in range(len(draws)):
        draws[sample] = gamma(shape, rng)


@dataclass(frozen=True, eq=False, kw_only=True)
class OPSRL(Baseline):
    """The defaults are those of the authors' experiments. Their theorem needs all four larger.

    Attributes:
        samples: J, the draws of each pair.
        pseudo_count: n₀, the imagined visits to the pseudo-state.
        pseudo_reward: r₀, its reward at each step, where 1 is the top of the range and 0 the foot.
        inflation: κ, which divides the counts and so widens the posterior.
    """

    samples: int = 8
    pseudo_count: float = 1.0
    pseudo_reward: float = 1.0
    inflation: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        whole_number("samples", self.samples, most=_MOST_SAMPLES)
        for name in ("pseudo_count", "pseudo_reward", "inflation"):
            positive_number(name, getattr(self, name))

    def rank(self) -> int:
        return 1

    def rule(self, task: TabularTask) -> QuantilePlan:
        prior = float(self.pseudo_count), float(self.pseudo_reward), float(self.inflation)
        return QuantilePlan(value_table(task), int(self.samples), self.rank(), *prior)


@dataclass(frozen=True, eq=False, kw_only=True)
class BayesUCBVI(OPSRL):
    """`quantile` is estimated from `samples` draws. In the theorem it tends to 1 with n."""

    samples: int = 64
    quantile: float = 0.85

    def __post_init__(self) -> None:
        super().__post_init__()
        probability("quantile", self.quantile)

    def rank(self) -> int:
        return int(self.samples) + 1 - max(math.ceil(self.quantile * self.samples), 1)
