"""Value iteration for two players, in which each state's value is that of an equilibrium there.

Where states lead all over a game, one state's jump to another equilibrium sets off jumps in others.
They die out only by chance, and annealing's steps are too slow to wait for that. These sweeps are
some twenty times as quick. A state keeps its supports, the actions that are played, while they
still give an equilibrium. Otherwise it enumerates them (Porter, Nudelman and Shoham 2008) for the
one that changes its values least. Nothing ensures that this converges (Zinkevich, Greenwald and
Littman 2005), so it gives only guesses.

A set of actions is held in the bits of an integer.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from posterity._core.jit import kernel
from posterity._core.randomness import stream
from posterity.mdp.tabular import as_rows
from posterity.solvers.games.blocks import eliminate

MOST_ACTIONS = 8  # of a player
_STEP = 0.5  # the share of its change that a value takes
_WELFARE = 0.3  # an equilibrium that pays both players well tends to last longer
_SETTLED, _ROUNDING = 1e-3, 1e-12  # of payoffs whose range is 1
_MOST_SWEEPS = 2500  # for one guess
_SHAKE = 0.1  # of the values, between guesses, since a few states may be caught in a cycle


class _Stage(NamedTuple):
    """Room for the work on one state."""

    q: np.ndarray  # [k, own action, other's action]
    allowed: np.ndarray  # [k], as sets
    undominated: np.ndarray  # [k, set of the other's actions], as sets
    members: np.ndarray  # [set, place]: its actions
    sizes: np.ndarray  # [set]
    system: np.ndarray
    policy: np.ndarray  # [k, place in the support]
    values: np.ndarray  # [k]


def guesses(
    matrix: Any, payoffs: np.ndarray, discount: float, allowed: list[np.ndarray]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Policies `[s, slot]` with their values `[k, s]`, without end. Arguments as `LogitPath`'s."""
    counts, states, rng = [mask.shape[1] for mask in allowed], payoffs.shape[1], stream(0)
    most = max(counts)
    is_member = np.arange(2**most)[:, None] >> np.arange(most) & 1
    stage = _Stage(
        np.zeros((2, most, most)),
        np.zeros(2, np.int64),
        np.zeros((2, 2**most), np.int64),
        np.argsort(-is_member, kind="stable"),
        is_member.sum(axis=1),
        np.zeros((most, most + 1)),
        np.zeros((2, most)),
        np.zeros(2),
    )
    model = as_rows(matrix), payoffs.reshape(2, states, *counts).copy(), float(discount)
    sets = np.column_stack([mask @ 2 ** np.arange(mask.shape[1]) for mask in allowed])
    supports, values = np.zeros_like(sets), np.zeros((2, states))
    policy = np.zeros((states, sum(counts)))
    while True:
        for _ in range(_MOST_SWEEPS):
            if _sweep(*model, sets, stage, supports, values, policy) < _SETTLED:
                break
        yield policy, values
        values += rng.normal(0, _SHAKE, values.shape) * sets.all(axis=1)


@kernel
def _sweep(
    rows: Any,
    payoffs: np.ndarray,
    discount: float,
    allowed: np.ndarray,
    stage: _Stage,
    supports: np.ndarray,
    values: np.ndarray,
    policy: np.ndarray,
) -> float:
    """Update each state in turn. Return the farthest that a value was from its equilibrium's."""
    (_, states, first, second), farthest = payoffs.shape, 0.0
    for state in range(states):
        stage.allowed[0], stage.allowed[1] = allowed[state, 0], allowed[state, 1]
        if not stage.allowed[0]:
            continue
        for a in range(first):
            for b in range(second):
                pair, mine, theirs = (state * first + a) * second + b, 0.0, 0.0
                start, stop = rows.extent(pair)
                for position in range(np.uint64(start), np.uint64(stop)):
                    successor, probability = rows.entry(pair, position)
                    mine += probability * values[0, np.uint64(successor)]
                    theirs += probability * values[1, np.uint64(successor)]
                stage.q[0, a, b] = payoffs[0, state, a, b] + discount * mine
                stage.q[1, b, a] = payoffs[1, state, a, b] + discount * theirs
        one, other = supports[state, 0], supports[state, 1]
        if not (one and _is_equilibrium(stage, one, other)):
            one, other = _nearest(stage, values[0, state], values[1, state])
            if not (one and _is_equilibrium(stage, one, other)):  # lost in rounding
                continue
            supports[state, 0], supports[state, 1] = one, other
            policy[state] = 0
        for player in range(2):
            change, own = stage.values[player] - values[player, state], supports[state, player]
            values[player, state] += _STEP * change
            farthest = max(farthest, abs(change))
            for place in range(stage.sizes[own]):
                slot = player * first + stage.members[own, place]
                policy[state, slot] = max(stage.policy[player, place], 0.0)
    return farthest


@kernel
def _nearest(stage: _Stage, mine: float, theirs: float) -> tuple[int, int]:
    """The supports of the equilibrium whose values are nearest these, or nearly so and higher."""
    for player in range(2):
        _find_undominated(stage, player)
    best, least = (0, 0), math.inf
    for one in range(1, stage.allowed[0] + 1):
        other = candidates = stage.undominated[1, one]
        while other:  # through the subsets of the candidates
            is_possible = stage.sizes[one] == stage.sizes[other]
            is_possible &= not one & ~stage.undominated[0, other]
            if is_possible and _is_equilibrium(stage, one, other):
                cost = abs(stage.values[0] - mine) + abs(stage.values[1] - theirs)
                cost -= _WELFARE * (stage.values[0] + stage.values[1])
                if cost < least:
                    best, least = (one, other), cost
            other = (other - 1) & candidates
    return best


@kernel
def _find_undominated(stage: _Stage, player: int) -> None:
    """Against each set of the other's actions, those that no action beats against all of them."""
    own, others = stage.allowed[player], stage.allowed[1 - player]
    stage.undominated[player] = own
    for action in stage.members[own, : stage.sizes[own]]:
        for rival in stage.members[own, : stage.sizes[own]]:
            beaten = 0
            for reply in stage.members[others, : stage.sizes[others]]:
                beaten |= (stage.q[player, rival, reply] > stage.q[player, action, reply]) << reply
            subset = beaten
            while subset:
                stage.undominated[player, subset] &= ~(1 << action)
                subset = (subset - 1) & beaten


@kernel(inline=True)
def _is_equilibrium(stage: _Stage, one: int, other: int) -> bool:
    """On these supports, which are of one size. If so, its policy and values are written."""
    return _is_content(stage, 0, one, other) and _is_content(stage, 1, other, one)


@kernel
def _is_content(stage: _Stage, player: int, own: int, others: int) -> bool:
    """Whether some mixture of the `others` makes all of the player's `own` actions best."""
    q, members, system, size = stage.q[player], stage.members, stage.system, stage.sizes[own]
    mixture = stage.policy[1 - player]
    for column in range(size):
        reply = members[others, column]
        system[0, column], system[column, size] = 1.0, column == 0
        for row in range(1, size):
            system[row, column] = q[members[own, row], reply] - q[members[own, 0], reply]
    if size > 1 and not eliminate(system[:size], size, size, 0, size + 1):
        return False
    for row in range(size - 1, -1, -1):
        total = system[row, size]
        for column in range(row + 1, size):
            total -= system[row, column] * mixture[column]
        mixture[row] = total / system[row, row]
        if not mixture[row] >= -_ROUNDING:
            return False
    best, allowed = -math.inf, stage.allowed[player]
    for action in members[allowed, : stage.sizes[allowed]]:
        total = 0.0
        for column in range(size):
            total += q[action, members[others, column]] * mixture[column]
        best = max(best, total)
        if action == members[own, 0]:
            stage.values[player] = total
    return best <= stage.values[player] + _ROUNDING
