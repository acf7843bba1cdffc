"""What the baselines share: their options, and value iteration on each one's own Q-values.

With a horizon, a plan is backward induction. With none, it goes on from the last plan's values
until they settle, as extended value iteration does (Jaksch, Ortner and Auer 2010, section 3.1).
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from posterity._core.errors import InputError, finite_number, one_of, positive_number
from posterity._core.jit import compiled_protocol, kernel, portable
from posterity._core.users_code import method_or
from posterity.agents.learner import planning_discount
from posterity.agents.tabular import CountArrays, TabularSpec, TabularTask
from posterity.posteriors.counts import CAN_END, STEPS
from posterity.solvers.bellman import stage_policy

_DAMPING = 0.9  # so that periodic chains settle
_ACCURACY = 0.1  # over √t, and in widths of the rewards' range
_TIE = 1e-12


@dataclass(frozen=True, eq=False, kw_only=True)
class Baseline(TabularSpec):
    dense: ClassVar[bool] = False


@dataclass(frozen=True, eq=False, kw_only=True)
class WithConstants(Baseline):
    """One whose theorem has constants that are too cautious to be the default.

    Attributes:
        constants: "practical", or "published" for those of the paper's theorem.
        delta: the probability with which the published bounds may fail.
    """

    constants: str = "practical"
    delta: float = 0.05

    def __post_init__(self) -> None:
        super().__post_init__()
        is_published(self.constants)
        if not 0 < finite_number("delta", self.delta) < 1:
            raise InputError(f"delta must be between 0 and 1, not {self.delta}.")


@dataclass(frozen=True, eq=False, kw_only=True)
class ScaledBaseline(WithConstants):
    """One that explores by a bonus, a noise or a radius, which `scale` multiplies."""

    scale: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        positive_number("scale", self.scale)

    def widths(self) -> "Widths":
        return Widths(is_published(self.constants), float(self.scale), float(self.delta))


class Widths(NamedTuple):
    is_published: bool
    scale: float
    delta: float


def is_published(constants: str) -> bool:
    return one_of("constants", constants, {"practical": False, "published": True})


@portable
def practical_bonus(root: float, width: float, span: float) -> float:
    """Bernstein's bonus with no constants, as rlberry and Ménard et al. (2021) use it.

    `root` is 1/√n, `width` is the range of one reward, and `span` is that of a Q-value.
    """
    return (width + span * root) * root


@portable
def steps_seen(counts: CountArrays) -> int:
    return counts.counts.totals[STEPS]


@portable
def expected(counts: CountArrays, state: int, action: int, values: np.ndarray) -> float:
    """The mean of `values` over the states that have followed a pair, or 0 if none has."""
    total, pair = 0.0, (np.uint64(state), np.uint64(action))  # unsigned, they index faster
    tallies, successors = counts.tallies[pair], counts.successors[pair]
    for k in range(np.uint64(counts.support[pair])):
        total += tallies[k] * values[successors[k]]
    return total * (1 / max(counts.visits[pair], 1.0))


@portable
def successes(counts: CountArrays, state: int, action: int, low: float, high: float) -> float:
    """How many of a pair's rewards were `high`, if the rest were `low`."""
    share = (counts.rewards[state, action] - low) / (high - low)
    return counts.visits[state, action] * min(max(share, 0.0), 1.0)


@portable
def first_untried(counts: CountArrays, state: int) -> int:
    """The first allowed action that has never been taken in a state, or −1."""
    for action in range(counts.visits.shape[1]):
        if counts.visits[state, action] == 0 and counts.allowed[state, action]:
            return action
    return -1


@portable
def best_at_random(scores: np.ndarray, rng: np.random.Generator) -> int:
    """The position of the highest score, with ties broken at random."""
    best, ties = 0, 1
    for position in range(1, len(scores)):
        if scores[position] > scores[best]:
            best, ties = position, 1
        elif scores[position] == scores[best]:
            ties += 1
            if rng.random() * ties < 1:
                best = position
    return best


class ValueTable(NamedTuple):
    """Actions come before states, so that loops over the states vectorise."""

    policy: np.ndarray  # [stage, s]
    values: np.ndarray  # [stage, s], with one more stage, and one more state for terminating
    q: np.ndarray  # [a, s], room for one stage; −∞ for an action that cannot be best
    visits: np.ndarray  # [a, s], and ∞ where not allowed
    fewest: np.ndarray  # [s], room for the visits of the best action so far
    untried: np.ndarray  # [s]: an action that is best because it is untried, or −1
    horizon: int
    discount: float
    low: float  # the range of a mean reward
    high: float
    seeks_gain: bool  # whether its paper plans for average reward
    is_optimistic: bool  # whether no action is worth more than an untried one


def value_table(
    task: TabularTask, *, seeks_gain: bool = False, is_optimistic: bool = True
) -> ValueTable:
    policy = stage_policy(task.stages, task.states, task.actions)
    values = np.zeros((task.stages + 1, task.states + 1))
    q, visits = np.zeros((2, task.actions, task.states))
    room = q, visits, np.zeros(task.states), np.full(task.states, -1)
    timing = task.horizon, task.discount
    return ValueTable(policy, values, *room, *timing, *task.reward_range, seeks_gain, is_optimistic)


@portable
def episodes_begun(table: ValueTable, counts: CountArrays) -> float:
    """If each lasts the whole horizon. With no horizon, each step counts."""
    return 1 + steps_seen(counts) / len(table.policy)


class Backup(NamedTuple):
    """What the Q-values of one stage are worked out from."""

    stage: int
    values: np.ndarray  # of the next state
    best: float  # these three summarise them
    worst: float
    mean: float
    ceiling: float  # the most that a next state could be worth; with no horizon, `best`
    cap: float  # the most that a Q-value could be
    span: float  # of the Q-values that there could be
    width: float  # of a step's rewards, with the 0 that follows an ending
    discount: float
    low: float
    high: float


@portable
def possible_value(q: float, backup: Backup) -> float:
    """The nearest to `q` of the values that there could be."""
    return max(min(q, backup.cap), backup.cap - backup.span)


@portable
def pseudo_value(reward: float, backup: Backup) -> float:
    """Of going to a state that always pays `reward`, where the range is from 0 to 1."""
    spread = backup.span - (backup.high - backup.low)
    return backup.discount * backup.ceiling + (reward - 1) * spread


@compiled_protocol
class QValues(Protocol):
    def q_value(self, counts: CountArrays, state: int, action: int, backup: Backup) -> float:
        """A state's value is capped at the most it could be, so an untried pair may give ∞."""


@method_or
def begin_backup(q_values: QValues, counts: CountArrays, backup: Backup) -> None:
    """Hear of new values before a sweep of `q_value`."""


@method_or
def write_q_values(q_values: Any, table: ValueTable, counts: CountArrays, backup: Backup) -> None:
    """Fill `table.q`. An agent that has this method needs no `q_value`."""
    begin_backup(q_values, counts, backup)
    actions, states = table.q.shape
    for state in range(states):
        untried = table.untried[state]
        for action in range(actions):
            if counts.allowed[state, action] and (untried < 0 or untried == action):
                table.q[action, state] = q_values.q_value(counts, state, action, backup)
            else:
                table.q[action, state] = -np.inf


@kernel(inline=True, vectorise=True)
def backup_at(table: ValueTable, counts: CountArrays, stage: int) -> Backup:
    values, states = table.values[stage + 1], len(counts.visits)
    can_end = counts.counts.totals[CAN_END] > 0
    best, worst, total = (0.0, 0.0, 0.0) if can_end else (-np.inf, np.inf, 0.0)
    for state in range(states):
        best, worst = max(best, values[state]), min(worst, values[state])
        total += values[state]
    low, high, discount = table.low, table.high, table.discount
    top, bottom = (max(high, 0.0), min(low, 0.0)) if can_end else (high, low)
    if table.horizon:
        left = float(table.horizon - stage - 1)
        if discount < 1:
            left = (1 - discount**left) / (1 - discount)
        ceiling, spread = top * left, (top - bottom) * left
    else:
        if table.seeks_gain:
            discount = planning_discount(discount, counts.counts)
        elif discount == 1:  # a method for episodes needs some limit, so it has a growing one
            discount = 1 - 1 / (1 + states + math.sqrt(steps_seen(counts)))
        ceiling, spread = best, best - worst
    mean, cap, span = total / states, high + discount * ceiling, high - low + discount * spread
    width = top - bottom
    return Backup(stage, values, best, worst, mean, ceiling, cap, span, width, discount, low, high)


@kernel
def _sweep(q_values: Any, table: ValueTable, counts: CountArrays, stage: int) -> None:
    """Write a stage's values and policy. Ties go to the action least tried.

    Only the values are clipped. Capped Q-values would all tie for as long as the bonuses are large.
    """
    backup, (actions, states) = backup_at(table, counts, stage), table.q.shape
    write_q_values(q_values, table, counts, backup)
    best, policy, fewest = table.values[stage], table.policy[stage], table.fewest
    tie = _TIE * (abs(backup.cap) + backup.span)
    for state in range(states):
        best[state], fewest[state], policy[state] = -np.inf, np.inf, -1
    for action in range(actions):
        for state in range(states):
            q, visits = table.q[action, state], table.visits[action, state]
            ties = (q >= best[state] - tie) & (visits < fewest[state])
            wins = (q > best[state] + tie) | ties
            policy[state] = action if wins else policy[state]
            fewest[state] = visits if wins else fewest[state]
            best[state] = q if wins else best[state]
    for state in range(states):
        best[state] = possible_value(best[state], backup) if policy[state] >= 0 else 0.0


@kernel(inline=True)
def value_iteration(q_values: Any, table: ValueTable, counts: CountArrays) -> None:
    """`q_values` has the method `q_value` or `write_q_values`.

    Values that have not settled within the limit are taken further by the next plan.
    """
    states, values = len(counts.visits), table.values
    accuracy = _ACCURACY * (table.high - table.low) / math.sqrt(steps_seen(counts) + 1)
    for state in range(states):
        table.untried[state] = first_untried(counts, state) if table.is_optimistic else -1
        for action in range(len(table.visits)):
            is_allowed = counts.allowed[state, action]
            table.visits[action, state] = counts.visits[state, action] if is_allowed else np.inf
    for sweep in range(table.horizon or 1000 + 10 * states):
        _sweep(q_values, table, counts, max(table.horizon - 1 - sweep, 0))
        if not table.horizon:
            least, most = np.inf, -np.inf
            for state in range(states + counts.counts.totals[CAN_END]):
                change = values[0, state] - values[1, state]
                least, most = min(least, change), max(most, change)
                values[1, state] += _DAMPING * change
            if most - least < accuracy:
                return
