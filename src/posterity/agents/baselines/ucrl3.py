"""UCRL3: an interval for each transition's probability, and optimism on few unseen successors.

Bourel, Maillard and Talebi (2020), "Tightening exploration in upper confidence reinforcement
learning", ICML. The intervals hold at all times at once, and the support is chosen by its
near-optimistic support selection. The practical constants add one rule from the authors' code: an
outcome seen on all of n visits has a probability of at least 2^(−1/n).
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
    first_untried,
    value_iteration,
    value_table,
)
from posterity.agents.tabular import CountArrays, TabularTask
from posterity.posteriors.counts import CAN_END

_PEELING = 1.12  # η
_NEGLIGIBLE = 10.0  # γ, in κ = γ · span(V) · support / (most visits)^⅔
_HALVINGS = 20
_FEW_VISITS = 64  # below which intervals are remembered, since many pairs share their counts


class IntervalPlan(NamedTuple):
    table: ValueTable
    widths: Widths  # with the δ of each bound
    rewards: np.ndarray  # [s, a], upper bounds
    known: np.ndarray  # [visits, tally, end]: the intervals worked out so far, and −1 for the rest

    def plan(self, counts: CountArrays, rng: np.random.Generator) -> None:
        _plan(self, counts)

    def choose(self, counts: CountArrays, stage: int, state: int, rng: np.random.Generator) -> int:
        return self.table.policy[stage, state]


class Intervals(NamedTuple):
    rewards: np.ndarray
    lower: np.ndarray  # these two are laid out as the tallies are
    upper: np.ndarray
    unseen: np.ndarray  # [s, a]: the upper bound for a state that has never followed
    order: np.ndarray  # the next states that there can be, from the best down
    ranks: np.ndarray  # [s]: each one's place in that order
    room: np.ndarray  # [rank]: for one pair, upper − lower; or −1 for a state that is unseen
    seen: np.ndarray  # for one pair, the ranks of the states seen, in order
    negligible: float  # κ, for each unit of span and of support

    def begin_backup(self, counts: CountArrays, backup: Backup) -> None:
        """Sort by insertion, since the order hardly changes from one sweep to the next."""
        order, values = self.order, backup.values
        for position in range(1, len(order)):
            state, at = order[position], position
            while at > 0 and values[order[at - 1]] < values[state]:
                order[at] = order[at - 1]
                at -= 1
            order[at] = state
        for rank in range(len(order)):
            self.ranks[order[rank]] = rank

    def q_value(self, counts: CountArrays, state: int, action: int, backup: Backup) -> float:
        if counts.visits[state, action] == 0:
            return backup.high + backup.discount * backup.best
        support, spare, sure = counts.support[state, action], 1.0, 0.0
        successors, distinct = counts.successors[state, action], 0
        for k in range(support):
            lower, rank = self.lower[state, action, k], self.ranks[successors[k]]
            if self.room[rank] < 0:  # endings may recur
                at, distinct, self.room[rank] = distinct, distinct + 1, 0.0
                while at > 0 and self.seen[at - 1] > rank:
                    self.seen[at] = self.seen[at - 1]
                    at -= 1
                self.seen[at] = rank
            self.room[rank] += self.upper[state, action, k] - lower
            spare, sure = spare - lower, sure + lower * _height(self, backup, rank)

        # Admit the fewest unseen states, best first, that leave the others with little to offer.
        unseen, seen = self.unseen[state, action], self.seen[:distinct]
        negligible = self.negligible * (backup.best - backup.worst) * support
        fewest, most = int(self.room[0] < 0), len(self.order)
        admitted, later = fewest, 0.0
        while fewest <= most:
            inside, outside = _best_use(self, backup, seen, spare, unseen, admitted)
            if outside <= min(negligible, sure + inside):
                later, most = backup.worst + sure + inside, admitted - 1
            else:
                fewest = admitted + 1
            admitted = (fewest + most) // 2
        for k in range(distinct):
            self.room[seen[k]] = -1.0
        return self.rewards[state, action] + backup.discount * later


@portable
def _height(intervals: Intervals, backup: Backup, rank: int) -> float:
    return backup.values[intervals.order[rank]] - backup.worst


@portable
def _best_use(
    intervals: Intervals,
    backup: Backup,
    seen: np.ndarray,
    spare: float,
    unseen: float,
    admitted: int,
) -> tuple[float, float]:
    """The most that `spare` probability adds within the support, and that 1 adds outside it."""
    room, leading = intervals.room, 0  # the states seen that rank above an admitted one
    while leading < len(seen) and seen[leading] < admitted + leading:
        leading += 1
    end, inside, outside, whole = min(admitted + leading, len(room)), 0.0, 0.0, 1.0
    for at in range(end + len(seen) - leading):
        rank = at if at < end else seen[leading + at - end]
        moved = min(unseen if room[rank] < 0 else room[rank], spare)
        inside, spare = inside + moved * _height(intervals, backup, rank), spare - moved
        if spare <= 0:
            break
    for rank in range(end, len(room)):
        moved = min(unseen, whole) if room[rank] < 0 else 0.0
        outside, whole = outside + moved * _height(intervals, backup, rank), whole - moved
        if whole <= 0:
            break
    return inside, outside


@kernel(allocates=True)
def _plan(rule: IntervalPlan, counts: CountArrays) -> None:
    states, shape = len(counts.visits), counts.tallies.shape
    order = np.empty(states + counts.counts.totals[CAN_END], np.int64)
    room, most_visits = np.empty(len(order)), 1.0
    for state in range(len(order)):
        order[state], room[state] = state, -1.0
    for state in range(states):
        for action in range(shape[1]):
            most_visits = max(most_visits, counts.visits[state, action])
    negligible = _NEGLIGIBLE / most_visits ** (2 / 3)
    lower, upper, unseen = np.empty(shape), np.empty(shape), np.empty(counts.visits.shape)
    ranks, seen = np.empty(len(order), np.int64), np.empty(len(order), np.int64)
    intervals = Intervals(rule.rewards, lower, upper, unseen, order, ranks, room, seen, negligible)
    _set_bounds(rule, counts, intervals)
    value_iteration(intervals, rule.table, counts)


@kernel
def _set_bounds(rule: IntervalPlan, counts: CountArrays, intervals: Intervals) -> None:
    width, (states, actions) = rule.table.high - rule.table.low, counts.visits.shape
    is_published, scale, delta = rule.widths
    for state in range(states):
        if first_untried(counts, state) >= 0:
            continue
        for action in range(actions):
            visits = counts.visits[state, action]
            if visits == 0:
                continue
            # ℓ/n of the Bernstein bounds, and β² of the sub-Gaussian ones.
            laps = math.log(_PEELING * visits) * math.log(_PEELING**2 * visits)
            peeled = _PEELING * math.log(laps / math.log(_PEELING) ** 2 / delta)
            laplace = 2 * (1 + 1 / visits) * math.log(math.sqrt(visits + 1) / delta)
            peeled, laplace = scale * peeled / visits, scale * laplace / visits

            variance = counts.squares[state, action] / visits
            bernstein = math.sqrt(2 * variance * peeled) + 7 / 3 * width * peeled
            bonus = min(bernstein, width * math.sqrt(laplace) / 2)
            rule.rewards[state, action] = min(
                counts.rewards[state, action] + bonus, rule.table.high
            )
            intervals.unseen[state, action] = _interval(rule.known, 0.0, visits, peeled, laplace)[1]
            for k in range(counts.support[state, action]):
                tally = counts.tallies[state, action, k]
                lower, upper = _interval(rule.known, tally, visits, peeled, laplace)
                if tally == visits and not is_published:
                    lower = max(lower, 0.5 ** (1 / visits))
                intervals.lower[state, action, k], intervals.upper[state, action, k] = lower, upper


@portable
def _interval(
    known: np.ndarray, tally: float, visits: float, peeled: float, laplace: float
) -> tuple[float, float]:
    ends = known[int(visits), int(tally)] if visits < len(known) else known[0, 0]  # which is spare
    if visits >= len(known) or ends[0] < 0:
        for end in range(2):
            ends[end] = interval_end(tally / visits, float(end), peeled, laplace)
    return ends[0], ends[1]


@kernel
def interval_end(share: float, limit: float, peeled: float, laplace: float) -> float:
    """The probability nearest to `limit` under which both bounds allow the `share` observed."""
    inside, outside = share, limit
    for _ in range(_HALVINGS if share != limit else 0):
        q = (inside + outside) / 2
        proxy = variance = q * (1 - q)  # of the sub-Gaussian bound
        if abs(q - 0.5) > 1e-6 and (q < 0.5 or q < share):
            proxy = (0.5 - q) / math.log(1 / q - 1)
        bernstein = math.sqrt(2 * variance * peeled) + peeled / 3
        if abs(q - share) <= min(bernstein, math.sqrt(proxy * laplace)):
            inside = q
        else:
            outside = q
    return outside


@dataclass(frozen=True, eq=False, kw_only=True)
class UCRL3(ScaledBaseline):
    def rule(self, task: TabularTask) -> IntervalPlan:
        bounds = task.states * task.actions * (3 + 3 * task.states)
        widths = self.widths()._replace(delta=self.delta / bounds)
        table = value_table(task, seeks_gain=True)
        known = np.full((_FEW_VISITS, _FEW_VISITS, 2), -1.0)
        return IntervalPlan(table, widths, np.zeros(task.allowed.shape), known)
