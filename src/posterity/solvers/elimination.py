"""Solve (I − γP) x = b for a policy's chain by eliminating its states one at a time.

Each pivot is the sum of the ways out of a state, never 1 less the way back to it (Grassmann,
Taksar and Heyman, 1985). Nothing is subtracted, so tiny probabilities keep all their digits, and a
pivot is exactly 0 when its state closes a recurrent class. That state is then *pinned*: its
equation becomes x = b. Only the envelope of the matrix is stored, so banded chains cost O(S).
"""

from typing import NamedTuple

import numpy as np

from posterity._core.jit import kernel
from posterity.mdp.tabular import Tabular

MAX_CELLS = 2**27  # a gigabyte
_LEAST_PIVOT = 1e-280  # a smaller way out counts as none, so that its inverse stays finite


class Envelope(NamedTuple):
    """Row s of the factors spans the columns `first[s]` to `last[s]`, up to `MAX_CELLS`."""

    first: np.ndarray
    last: np.ndarray
    cells: int
    entries: int  # of the chain itself
    elimination_cost: float  # both costs count multiplications
    sweep_cost: float
    is_closed: bool  # no terminal state can be reached


class Factors(NamedTuple):
    first: np.ndarray
    last: np.ndarray
    origins: np.ndarray  # cell (s, j) is at origins[s] + j
    cells: np.ndarray  # left of the diagonal, the multipliers; right of it, moves given a move
    pivots: np.ndarray
    leaks: np.ndarray
    pinned: np.ndarray


@kernel(allocates=True)
def envelope_of(model: Tabular, policy: np.ndarray) -> Envelope:
    states, actions = model.rewards.shape
    first, last = np.empty(states, np.int64), np.empty(states, np.int64)
    widths_before = np.empty(states + 1)
    widths_before[0] = 0.0
    cells, cost, entries, is_closed, reach, may_end = 0, 0.0, 0, True, 0, False
    for state in range(states):
        may_end |= policy[state] < 0
    for state in range(states):
        lowest, reach = state, max(reach, state)
        if policy[state] >= 0:
            row = state * actions + policy[state]
            start, stop = model.rows.extent(row)
            entries += stop - start
            for position in range(start, stop if may_end or cells <= MAX_CELLS else start):
                successor, probability = model.rows.entry(row, position)
                if may_end and probability > 0 and policy[successor] < 0:
                    is_closed = False
                elif probability > 0:
                    lowest, reach = min(lowest, successor), max(reach, successor)
                if reach - lowest == states - 1 and not may_end:
                    break
        first[state], last[state] = lowest, reach
        cells += reach - lowest + 1
        cost += widths_before[state] - widths_before[lowest]
        widths_before[state + 1] = widths_before[state] + reach - state
    return Envelope(first, last, cells, entries, cost, 2.0 * entries + 8.0 * states, is_closed)


@kernel(allocates=True)
def empty_factors(envelope: Envelope) -> Factors:
    states = len(envelope.first)
    origins, pinned = np.empty(states, np.int64), np.empty(states, np.bool_)
    used = 0
    for state in range(states):
        origins[state], pinned[state] = used - envelope.first[state], False
        used += envelope.last[state] - envelope.first[state] + 1
    return Factors(
        envelope.first,
        envelope.last,
        origins,
        np.empty(used),
        np.empty(states),
        np.empty(states),
        pinned,
    )


@kernel
def factorise(model: Tabular, policy: np.ndarray, discount: float, factors: Factors) -> None:
    """Fill `factors`, keeping its pins and adding one for each recurrent class without."""
    first, last, origins, cells, pivots, leaks, pinned = factors
    states, actions = model.rewards.shape
    for state in range(states):
        origin = origins[state]
        _clear_row(factors, state)
        leak = 1.0
        if policy[state] >= 0 and not pinned[state]:
            leak, row = 1.0 - discount, state * actions + policy[state]
            start, stop = model.rows.extent(row)
            for position in range(start, stop):
                successor, probability = model.rows.entry(row, position)
                if policy[successor] < 0:
                    leak += discount * probability
                elif probability > 0:
                    cells[origin + successor] += discount * probability
        for earlier in range(first[state], state):
            share = cells[origin + earlier]
            if share > 0:
                leak += share * leaks[earlier]
                source = origins[earlier]
                for column in range(earlier + 1, last[earlier] + 1):
                    cells[np.uint64(origin + column)] += share * cells[np.uint64(source + column)]
        pivot = leak
        for column in range(state + 1, last[state] + 1):
            pivot += cells[origin + column]
        if pivot < _LEAST_PIVOT:
            _clear_row(factors, state)
            pinned[state], pivot, leak = True, 1.0, 1.0
        inverse = 1.0 / pivot
        for column in range(state + 1, last[state] + 1):
            cells[origin + column] *= inverse
        pivots[state], leaks[state] = pivot, leak * inverse


@kernel(inline=True)
def _clear_row(factors: Factors, state: int) -> None:
    for column in range(factors.first[state], factors.last[state] + 1):
        factors.cells[np.uint64(factors.origins[state] + column)] = 0.0


@kernel(inline=True)
def policy_rewards(model: Tabular, policy: np.ndarray, rewards: np.ndarray) -> None:
    for state in range(len(policy)):
        rewards[state] = model.rewards[state, policy[state]] if policy[state] >= 0 else 0.0


@kernel
def substitute(factors: Factors, vector: np.ndarray) -> None:
    """Turn b into x."""
    first, last, origins, cells, pivots, _, _ = factors
    for state in range(len(vector)):
        total = vector[state]
        for column in range(first[state], state):
            total += cells[origins[state] + column] * vector[column]
        vector[state] = total / pivots[state]
    for state in range(len(vector) - 1, -1, -1):
        total = vector[state]
        for column in range(state + 1, last[state] + 1):
            total += cells[origins[state] + column] * vector[column]
        vector[state] = total


@kernel
def substitute_transposed(factors: Factors, vector: np.ndarray) -> None:
    """Turn arrivals into the expected visits that follow, capped short of overflow."""
    first, last, origins, cells, pivots, _, _ = factors
    for state in range(len(vector)):
        for column in range(state + 1, last[state] + 1):
            vector[column] += cells[origins[state] + column] * vector[state]
    for state in range(len(vector) - 1, -1, -1):
        vector[state] = min(vector[state] / pivots[state], 1e300)
        for column in range(first[state], state):
            vector[column] += cells[origins[state] + column] * vector[state]
