"""Bayes-UCBVI and OPSRL: a high one among several posterior draws of each Q-value.

Tiapkin et al. (2022), "From Dirichlet to Rubin: optimistic exploration in RL without bonuses",
ICML, take a quantile. Tiapkin et al. (2022), "Optimistic posterior sampling for reinforcement
learning with few samples and tight guarantees", NeurIPS, take the highest.

A pair's next state is Dirichlet over those seen and a pseudo-state, which is worth the most that
any state could be, or more. The papers know the rewards. Here, as in the authors' code for OPSRL, a
mean reward has a Beta posterior over its range, and values are capped at the most they could be.

The published constants are those of each paper's Theorem 3.1, with the episodes so far as T.
`exact_quantile` has Bayes-UCBVI's.

In a large model with terminal states and no horizon, a plan would be due every few steps. There it
is made every S steps, and each step backs up its own state, as in real-time dynamic programming.
"""

import math
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import numpy as np

from posterity._core.errors import InputError, positive_number, probability, whole_number
from posterity._core.jit import kernel, portable
from posterity.agents.baselines.exact_quantile import ExactQuantilePlan
from posterity.agents.baselines.shared import (
    Backup,
    ValueTable,
    WithConstants,
    backup_at,
    episodes_begun,
    first_untried,
    is_published,
    possible_value,
    pseudo_value,
    successes,
    value_iteration,
    value_table,
)
from posterity.agents.learner import Schedule
from posterity.agents.tabular import CountArrays, TabularTask
from posterity.mdp.objectives import Horizon
from posterity.mdp.task import Task
from posterity.posteriors.gamma import gamma
from posterity.posteriors.inline_random import Draws, InlineGenerator, reseed

_MOST_SAMPLES = 10_000
_MANY_STATES = 200
_REWARD, _PSEUDO_STATE, _SUCCESSORS = range(3)  # a pair's rows of draws
_C_0 = 8 / math.pi * (4 / math.sqrt(math.log(17 / 16)) + 8 + 49 * 4 * math.sqrt(6) / 9) ** 2 + 1
_C_J = 1 / math.log(2 / (1 + math.erfc(-1 / math.sqrt(2)) / 2))


class Constants(NamedTuple):
    samples: int
    rank: int  # 1 for the highest draw
    pseudo_count: float
    pseudo_reward: float
    inflation: float


@portable
def opsrl_constants(size: int, episodes: float, delta: float) -> Constants:
    """Those of OPSRL's theorem, where `size` is SAH."""
    inflation = 2 * math.log(12 * size / delta * (math.e * math.pi * (2 * episodes + 1)) ** 3)
    pseudo_count = np.ceil(inflation * (_C_0 + math.log(episodes) / math.log(17 / 16)))
    samples = math.ceil(_C_J * math.log(2 * size * episodes / delta))
    return Constants(samples, 1, pseudo_count, 2.0, inflation)


class QuantilePlan(NamedTuple):
    table: ValueTable
    constants: Constants
    delta: float  # 0, unless OPSRL's published constants replace those
    backs_up_each_step: bool

    def plan(self, counts: CountArrays, rng: np.random.Generator) -> None:
        _plan(self, counts, -1, rng)

    def choose(self, counts: CountArrays, stage: int, state: int, rng: np.random.Generator) -> int:
        if self.backs_up_each_step:
            _plan(self, counts, state, rng)
        return self.table.policy[stage, state]


class PairDraws(NamedTuple):
    constants: Constants
    first: np.ndarray  # [s, a]: where each pair's rows begin, or −1 if it needs none
    rows: np.ndarray  # [row, sample]: mean rewards, and probabilities
    q: np.ndarray  # [sample], room for one pair

    def q_value(self, counts: CountArrays, state: int, action: int, backup: Backup) -> float:
        if counts.visits[state, action] == 0:
            return np.inf
        first, rows, q = self.first[state, action], self.rows, self.q
        value = pseudo_value(self.constants.pseudo_reward, backup)
        rewards, weights = rows[first + _REWARD], rows[first + _PSEUDO_STATE]
        for sample in range(len(q)):
            q[sample] = rewards[sample] + weights[sample] * value
        for k in range(counts.support[state, action]):
            value = backup.discount * backup.values[counts.successors[state, action, k]]
            weights = rows[first + _SUCCESSORS + k]
            for sample in range(len(q)):
                q[sample] += weights[sample] * value
        return _highest(q, self.constants.rank)


@portable
def _highest(draws: np.ndarray, rank: int) -> float:
    """The draw with `rank` − 1 above it. Counting vectorises, where sorting would not."""
    low, high = -np.inf, np.inf
    for sample in range(len(draws)):
        draw = draws[sample]
        if rank == 1:
            low = high = max(low, draw)
        elif (low < draw) & (draw < high):
            above = 0
            for other in range(len(draws)):
                above += draws[other] > draw
            if above == rank - 1:
                return draw
            low, high = (draw, high) if above >= rank else (low, draw)
    return high


@kernel(allocates=True)
def _plan(rule: QuantilePlan, counts: CountArrays, only: int, rng: np.random.Generator) -> None:
    """Plan in new draws, or if `only` is not −1, back up that one state."""
    table, constants, (states, actions) = rule.table, rule.constants, counts.visits.shape
    if rule.delta:
        size = len(table.policy) * states * actions
        constants = opsrl_constants(size, episodes_begun(table, counts), rule.delta)
    start, stop = (0, states) if only < 0 else (only, only + 1)
    first, used = np.empty((states, actions), np.int64), 0
    for state in range(start, stop):
        is_needed = first_untried(counts, state) < 0
        for action in range(actions):
            first[state, action] = -1
            if is_needed and counts.allowed[state, action]:
                first[state, action] = used
                used += _SUCCESSORS + counts.support[state, action]
    samples = constants.samples
    draws = PairDraws(constants, first, np.empty((used, samples)), np.empty(samples))
    generator = InlineGenerator(np.empty(1, np.uint64))
    reseed(generator, rng)
    for state in range(start, stop):
        _draw(draws, table, counts, state, generator)
    if only < 0:
        value_iteration(draws, table, counts)
    else:
        _back_up(draws, table, counts, only)


@kernel
def _back_up(draws: PairDraws, table: ValueTable, counts: CountArrays, state: int) -> None:
    backup, best, choice = backup_at(table, counts, 0), -np.inf, first_untried(counts, state)
    if choice >= 0:
        best = np.inf
    for action in range(len(table.q) if choice < 0 else 0):
        if counts.allowed[state, action]:
            q = draws.q_value(counts, state, action, backup)
            best, choice = (q, action) if q > best else (best, choice)
    table.policy[0, state], backup.values[state] = choice, possible_value(best, backup)


@kernel
def _draw(draws: PairDraws, table: ValueTable, counts: CountArrays, state: int, rng: Draws) -> None:
    (samples, _, pseudo_count, _, inflation), totals = draws.constants, draws.q
    for action in range(len(table.q)):
        if draws.first[state, action] < 0:
            continue
        rows, visits = draws.rows[draws.first[state, action] :], counts.visits[state, action]
        wins = successes(counts, state, action, table.low, table.high)
        _fill_gamma(rows[_REWARD], 1 + wins / inflation, rng)
        _fill_gamma(totals, 1 + (visits - wins) / inflation, rng)
        _fill_gamma(rows[_PSEUDO_STATE], pseudo_count / inflation, rng)
        for sample in range(samples):
            share = rows[_REWARD, sample] / (rows[_REWARD, sample] + totals[sample])
            rows[_REWARD, sample] = table.low + (table.high - table.low) * share
            rows[_PSEUDO_STATE, sample] += 1e-300  # draws of tiny shapes can all round to 0
            totals[sample] = rows[_PSEUDO_STATE, sample]
        support = counts.support[state, action]
        for k in range(support):
            weights = rows[_SUCCESSORS + k]
            _fill_gamma(weights, counts.tallies[state, action, k] / inflation, rng)
            for sample in range(samples):
                totals[sample] += weights[sample]
        for row in range(_PSEUDO_STATE, _SUCCESSORS + support):
            for sample in range(samples):
                rows[row, sample] /= totals[sample]


@kernel
def _fill_gamma(draws: np.ndarray, shape: float, rng: Draws) -> None:
    for sample in range(len(draws)):
        draws[sample] = gamma(shape, rng)


@dataclass(frozen=True, eq=False, kw_only=True)
class OPSRL(WithConstants):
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
        for option in fields(self)[len(fields(WithConstants)) :]:
            if is_published(self.constants) and getattr(self, option.name) != option.default:
                raise InputError(f"constants=published sets {option.name}. Give only one of them.")

    def rank(self) -> int:
        return 1

    def backs_up_each_step(self, task: Task[Any]) -> bool:
        space, is_default = (
            task.space,
            self.schedule == "episode" and "schedule" not in self.options,
        )
        can_end = task.ends_unannounced or bool(space.terminal.any())
        is_large = len(space.states) >= _MANY_STATES
        return is_default and is_large and can_end and not isinstance(task.objective, Horizon)

    def timing(self, task: Task[Any]) -> tuple[Schedule, int, np.ndarray]:
        if self.backs_up_each_step(task):
            return replace(self, schedule=len(task.space.states)).timing(task)
        return super().timing(task)

    def rule(self, task: TabularTask) -> Any:
        prior = float(self.pseudo_count), float(self.pseudo_reward), float(self.inflation)
        constants = Constants(int(self.samples), self.rank(), *prior)
        delta = float(self.delta) if is_published(self.constants) else 0.0
        return QuantilePlan(
            value_table(task), constants, delta, self.backs_up_each_step(task._task)
        )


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

    def backs_up_each_step(self, task: Task[Any]) -> bool:
        return not is_published(self.constants) and super().backs_up_each_step(task)

    def rule(self, task: TabularTask) -> Any:
        if is_published(self.constants):
            room = np.zeros((2, task.states + 3))
            return ExactQuantilePlan(value_table(task), float(self.delta), *room)
        return super().rule(task)
