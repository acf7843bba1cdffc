"""Optimistic planning, for agents that explore by upper confidence bounds.

Extended value iteration plans in the best of many plausible models (Jaksch, Ortner and Auer 2010,
section 3.1). `Bounds` instead puts a confidence bound on each Q-value.
"""

import math
from typing import NamedTuple

import numpy as np

from posterity._core.jit import kernel
from posterity._core.loops import copy_into, fill
from posterity.mdp.tabular import SparseRows, Tabular
from posterity.solvers.bellman import backup, first_backup

_MAX_SWEEPS = 100_000_000
_TIE = 1e-9  # of the range of rewards, which is 1 here
_DAMPING = 0.9  # so that periodic chains settle


class OptimisticRows(NamedTuple):
    """Each row is the most favourable distribution within an L1 radius of an estimate."""

    estimates: SparseRows
    radii: np.ndarray
    reach: np.ndarray  # one number: the states that may follow are those below it
    best: np.ndarray  # one number: the highest value among them

    def prepare(self, values: np.ndarray) -> None:
        self.best[0] = values[0]
        for state in range(1, self.reach[0]):
            self.best[0] = max(self.best[0], values[state])

    def expect(self, row: int, values: np.ndarray) -> float:
        """Move half the radius to the best state, taking it from the worst."""
        moved = self.radii[row] / 2
        start, stop = self.estimates.extent(row)
        if moved >= 1 or start == stop:
            return self.best[0]
        _sort_by_value(self.estimates, start, stop, values)
        total = moved * self.best[0]
        for position in range(start, stop):
            successor, probability = self.estimates.entry(row, position)
            taken = min(probability, moved)
            total += (probability - taken) * values[successor]
            moved -= taken
        return total


@kernel(inline=True)
def _sort_by_value(rows: SparseRows, start: int, stop: int, values: np.ndarray) -> None:
    """By insertion, since the order hardly changes from one sweep to the next."""
    _, successors, probabilities = rows
    for position in range(start + 1, stop):
        successor, probability, at = successors[position], probabilities[position], position
        while at > start and values[successors[at - 1]] > values[successor]:
            successors[at], probabilities[at] = successors[at - 1], probabilities[at - 1]
            at -= 1
        successors[at], probabilities[at] = successor, probability


@kernel(allocates=True)
def extended_value_iteration(
    model: Tabular, discount: float, accuracy: float, policy: np.ndarray
) -> bool:
    """Sweep until the changes in value span less than `accuracy`, a loss in reward per step."""
    states, actions = model.rewards.shape
    ceilings, backed_up = np.empty((states, actions)), np.empty(states)
    earlier, values = np.empty(states), np.empty(states)
    fill(earlier, 0.0)
    first_backup(model, ceilings, policy, values)
    rise = 0.0
    for _ in range(_MAX_SWEEPS):
        rise, _ = backup(
            model, discount, earlier, values, rise, ceilings, policy, policy, backed_up
        )
        copy_into(earlier, values)
        low, high = np.inf, -np.inf
        for state in range(model.rows.reach[0]):
            change = backed_up[state] - values[state]
            low, high = min(low, change), max(high, change)
            values[state] += _DAMPING * change
        if high - low < accuracy:
            return True
    return False


class Bounds(NamedTuple):
    """Upper confidence bounds on Q-values. All but the last two fields are indexed by pair.

    A pair with n visits, whose next values have mean m and squared deviations SS, is worth

        Q = min(r + γm + z √(u + γ²v), highest reward + γ max V),   v = (SS + kσ²) / (n (n + k)).

    Here u and v are the variances of its mean reward and of m, and σ² is the variance of the next
    value pooled over all pairs, which counts as k visits. An untried pair is worth the cap.

    Raising one value can lower a bound, so the shortcuts of `bellman.backup` do not hold, and
    neither does any certificate of convergence.
    """

    estimates: SparseRows
    visits: np.ndarray
    rewards: np.ndarray  # r
    reward_variances: np.ndarray  # u
    widths: np.ndarray  # z
    next_means: np.ndarray  # these two are room for a sweep
    next_squares: np.ndarray
    allowed: np.ndarray  # [s, a]
    pooling: float  # k


class Outlook(NamedTuple):
    """The settings of one plan."""

    discount: float
    highest_reward: float
    can_end: bool
    accuracy: float  # sweeps stop once the changes in value span less than this


def empty_bounds(estimates: SparseRows, allowed: np.ndarray, pooling: float) -> Bounds:
    visits, rewards, variances, widths, means, squares = np.zeros((6, allowed.size))
    return Bounds(estimates, visits, rewards, variances, widths, means, squares, allowed, pooling)


@kernel(inline=True)
def pooled_variance(squares: np.ndarray, visits: np.ndarray) -> float:
    """Within pairs, as in an analysis of variance. It is 0 until some pair is tried twice."""
    total, freedom = 0.0, 0.0
    for pair in range(len(visits)):
        if visits[pair] > 1:
            total, freedom = total + squares[pair], freedom + visits[pair] - 1
    return total / max(freedom, 1.0)


@kernel(inline=True)
def _summarise_next_values(bounds: Bounds, values: np.ndarray, can_end: bool) -> float:
    """Fill in each m and SS, and return the best value among the states acted in."""
    states, actions = bounds.allowed.shape
    offsets, successors, probabilities = bounds.estimates
    top = 0.0 if can_end else -np.inf
    for state in range(states):
        for action in range(actions):
            pair = np.uint64(state * actions + action)
            if bounds.visits[pair] > 0:
                top = max(top, values[state])
                start, stop = np.uint64(offsets[pair]), np.uint64(offsets[1:][pair])
                # One pass, about the first value, so that a sure outcome has no variance at all.
                origin, mean, square = values[successors[start]], 0.0, 0.0
                for position in range(start, stop):
                    step = values[successors[position]] - origin
                    mean += probabilities[position] * step
                    square += probabilities[position] * step * step
                bounds.next_means[pair] = origin + mean
                bounds.next_squares[pair] = max(square - mean * mean, 0.0) * bounds.visits[pair]
    return top if top > -np.inf else 0.0


@kernel
def _sweep(
    bounds: Bounds, outlook: Outlook, step_size: float, values: np.ndarray, policy: np.ndarray
) -> bool:
    """Back up `values` in place, ties going to the least tried. Return whether they settled."""
    states, actions = bounds.allowed.shape
    discount = outlook.discount
    top = _summarise_next_values(bounds, values, outlook.can_end)
    cap = outlook.highest_reward + discount * top
    borrowed = bounds.pooling * pooled_variance(bounds.next_squares, bounds.visits)
    low, high = (0.0, 0.0) if outlook.can_end else (np.inf, -np.inf)
    for state in range(states):
        best, fewest, choice = -np.inf, np.inf, -1
        for action in range(actions):
            if not bounds.allowed[state, action]:
                continue
            pair = np.uint64(state * actions + action)
            q, visits = cap, bounds.visits[pair]
            if visits > 0:
                next_variance = bounds.next_squares[pair] + borrowed
                next_variance /= visits * (visits + bounds.pooling)
                error = math.sqrt(bounds.reward_variances[pair] + discount**2 * next_variance)
                estimate = bounds.rewards[pair] + discount * bounds.next_means[pair]
                q = min(estimate + bounds.widths[pair] * error, cap)
            if q > best + _TIE or (q > best - _TIE and visits < fewest):
                best, fewest, choice = q, visits, action
        policy[state] = choice
        if choice >= 0:
            change = best - values[state]
            low, high = min(low, change), max(high, change)
            values[state] += step_size * change
    return high - low < outlook.accuracy


@kernel(inline=True)
def induct_bounds(bounds: Bounds, outlook: Outlook, values: np.ndarray, policy: np.ndarray) -> None:
    """Backward induction from `values`. Once they settle, earlier stages share one policy."""
    settled = False
    for stage in range(len(policy) - 1, -1, -1):
        if settled:
            copy_into(policy[stage], policy[stage + 1])
        else:
            settled = _sweep(bounds, outlook, 1.0, values, policy[stage])


@kernel(inline=True)
def iterate_bounds(
    bounds: Bounds, outlook: Outlook, sweeps: int, values: np.ndarray, policy: np.ndarray
) -> None:
    """Go on from `values` until they settle, or for `sweeps` sweeps."""
    for _ in range(sweeps):
        if _sweep(bounds, outlook, _DAMPING, values, policy):
            return
