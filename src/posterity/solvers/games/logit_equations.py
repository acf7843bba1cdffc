"""The equations of a logit equilibrium (McKelvey and Palfrey 1995), and their derivatives.

At temperature c, with rewards scaled by 1 − c, a player takes action a with probability
p ∝ exp(Q/c). Each action has one unknown, z = p + g with g = c log p. It stays bounded as c falls,
and at c = 0 its positive part is the probability and its negative part is the action's shortfall.
For each player and state,

    Q(a) − V = h(a) − Σ p h  for each action,   and   Σ p = 1,

where h = g − c log(centre), and the centre is the policy played at c = 1.

A *point* holds z as `[s, slot]`, where the slots are all the players' actions in turn, then V as
`[s, k]`, and last u = −log c.
"""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from posterity._core.arrays import thawed
from posterity._core.jit import kernel, portable
from posterity._core.loops import fill, largest_size
from posterity.mdp.tabular import SparseRows, rows_of, state_graph
from posterity.solvers.games.blocks import Blocks, empty_blocks

P, _H, P_BY_Z, _P_BY_U = range(4)  # of `parts`: p, h and derivatives
SETTLED = 1e-13  # the residual at temperature 0, relative to the values
_MOST_SHIFTS = 30
_RIDGE = 1e-10  # in the Jacobian alone, so that a tie does not make it singular


class Equations(NamedTuple):
    rows: SparseRows  # over joint actions
    payoffs: np.ndarray  # [k, s, j]
    discount: float
    allowed: np.ndarray  # [s, slot]
    first_slots: np.ndarray  # of each player, and then their number
    slots: np.ndarray  # [k, j]: each player's part of a joint action
    log_centre: np.ndarray  # [s, slot]
    parts: np.ndarray  # [part, s, slot], at the last point
    columns: np.ndarray  # [s]: where the state being written has the first value of another
    jacobian: Blocks


def equations_of(
    matrix: Any, payoffs: np.ndarray, discount: float, allowed: list[np.ndarray]
) -> Equations:
    """For the payoffs `[k, s, j]` and, for each player, the mask `allowed[s, a]`."""
    counts, side_by_side = [mask.shape[1] for mask in allowed], np.concatenate(allowed, axis=1)
    first_slots, (players, states, joint_actions) = (
        np.array([0, *itertools.accumulate(counts)]),
        payoffs.shape,
    )
    if sparse.issparse(matrix):
        matrix = matrix.copy()
        matrix.eliminate_zeros()
        rows, every_pair = rows_of(matrix), np.ones((states, joint_actions), bool)
        graph = state_graph(matrix, every_pair)
        graph = sparse.csr_array(sparse.triu(graph, 1) + sparse.tril(graph, -1))
        offsets, neighbours = graph.indptr.astype(np.int64), graph.indices
    else:
        successors = np.arange(matrix.size, dtype=np.uint32) % np.uint32(states)
        rows = SparseRows(np.arange(len(matrix) + 1) * states, successors, thawed(matrix.ravel()))
        offsets, neighbours = (
            np.arange(states + 1) * (states - 1),
            np.nonzero(~np.eye(states, dtype=bool))[1],
        )
    return Equations(
        rows,
        np.ascontiguousarray(payoffs),
        float(discount),
        np.ascontiguousarray(side_by_side),
        first_slots,
        np.indices(counts).reshape(players, -1) + first_slots[:-1, None],
        np.zeros(side_by_side.shape),
        np.zeros((4, *side_by_side.shape)),
        np.zeros(states, np.int64),
        empty_blocks(offsets, neighbours.astype(np.int64), sum(counts), players),
    )


def first_point(equations: Equations, weights: np.ndarray) -> np.ndarray:
    """Make the centre the policy in proportion to `weights`, and give the point at c = 1."""
    centre = np.where(equations.allowed, proportional(equations, weights), 1.0)
    equations.log_centre[:] = np.log(centre)
    point = np.zeros(equations.jacobian.solved.shape[1])
    point[: centre.size] = (centre + equations.log_centre).ravel()
    return point


def guessed_point(policy: np.ndarray, values: np.ndarray, shortfall: float) -> np.ndarray:
    """At c = 0, from a policy `[s, slot]` and values `[k, s]`."""
    return np.concatenate([np.where(policy > 0, policy, -shortfall), values.T, [np.inf]], axis=None)


@portable
def is_settled(equations: Equations, point: np.ndarray, error: float) -> bool:
    return error <= SETTLED * largest_value(point, equations.allowed.size)


@portable
def largest_value(point: np.ndarray, slots: int) -> float:
    return 1 + largest_size(point[slots:-1])


def last_policy(equations: Equations) -> np.ndarray:
    """`[s, slot]`, at the last point."""
    probabilities = equations.parts[P]
    return proportional(equations, np.where(probabilities > SETTLED, probabilities, 0.0))


def proportional(equations: Equations, weights: np.ndarray) -> np.ndarray:
    weights, first_slots = weights * equations.allowed, equations.first_slots
    totals = np.add.reduceat(weights, first_slots[:-1], axis=1)
    return weights / np.maximum(totals, 1e-300).repeat(first_slots[1:] - first_slots[:-1], axis=1)


@kernel
def linearise(equations: Equations, point: np.ndarray) -> float:
    """Write each equation's residual and derivatives. Return the size of the largest residual."""
    (players, states, _), width = equations.payoffs.shape, equations.allowed.shape[1]
    jacobian, temperature, largest = equations.jacobian, math.exp(-point[-1]), 0.0
    for row in range(width + players):
        fill(jacobian.entries[row], 0.0)
    for state in range(states):
        start, stop = jacobian.offsets[state], jacobian.offsets[state + 1]
        for column in range(start + width, stop - 2, players):
            equations.columns[(jacobian.unknowns[column] - states * width) // players] = column
        for slot in range(width):
            _split(equations, state, slot, point[state * width + slot], temperature, point[-1])
        for player in range(players):
            _write_advantages(equations, point, state, player, temperature)
            _write_entropy_terms(equations, state, player, temperature)
            _write_total(equations, point, state, player)
        for row in range(width + players):
            size = abs(jacobian.entries[row, stop - 1])
            largest = max(largest, size) if size == size else math.inf
    return largest


@kernel
def normalise(equations: Equations, point: np.ndarray) -> None:
    """Shift each player's z in each state until the probabilities sum to 1, and fill `parts`."""
    (states, width), temperature = equations.allowed.shape, math.exp(-point[-1])
    for state in range(states):
        z = point[state * width : (state + 1) * width]
        for player in range(len(equations.slots)):
            first, stop = equations.first_slots[player], equations.first_slots[player + 1]
            for _ in range(_MOST_SHIFTS):
                excess, slope, highest = -1.0, 0.0, -math.inf
                for slot in range(first, stop):
                    _split(equations, state, slot, z[slot], temperature, point[-1])
                    excess += equations.parts[P, state, slot]
                    slope += equations.parts[P_BY_Z, state, slot]
                    highest = max(highest, z[slot]) if equations.allowed[state, slot] else highest
                if abs(excess) < 1e-9 or highest == -math.inf:
                    break
                for slot in range(first, stop):  # by Newton's method, but no z rises past 1
                    z[slot] -= max(excess / slope, highest - 1)


@kernel(inline=True)
def _split(
    equations: Equations, state: int, slot: int, z: float, temperature: float, u: float
) -> None:
    """Solve z = p + c log p, for which v = log(p/c) has exp(v) + v = z/c − log c."""
    if not equations.allowed[state, slot]:
        probability, log, by_z = 0.0, 0.0, 0.0
    elif temperature == 0:
        probability, log, by_z = max(z, 0.0), min(z, 0.0), 1 - _RIDGE if z > 0 else 0.0
    else:
        target = z / temperature + u
        v = target if target < 1 else math.log(target - math.log(target))
        for _ in range(10):
            ratio = math.exp(v)
            change = (ratio + v - target) / (ratio + 1)
            v -= change
            if abs(change) < 1e-8:  # the next would be its square
                break
        probability, log = temperature * ratio * (1 - change), temperature * (v - u)
        by_z = probability / (probability + temperature)
    parts = equations.parts
    parts[P, state, slot] = probability
    parts[_H, state, slot] = log - temperature * equations.log_centre[state, slot]
    parts[P_BY_Z, state, slot], parts[_P_BY_U, state, slot] = by_z, log * by_z


@kernel(inline=True)
def _write_advantages(
    equations: Equations, point: np.ndarray, state: int, player: int, temperature: float
) -> None:
    """Q(a) − V, for each of the player's actions."""
    players, _, joint_actions = equations.payoffs.shape
    slots, parts, jacobian = equations.slots, equations.parts, equations.jacobian
    start, residual = jacobian.offsets[state], jacobian.offsets[state + 1] - 1
    values = equations.allowed.size + player
    for joint in range(joint_actions):
        if not equations.allowed[state, slots[player, joint]]:
            continue
        row, pair = jacobian.entries[slots[player, joint]], state * joint_actions + joint
        weight = _others_probability(equations, state, joint, player, player)
        payoff = equations.payoffs[player, state, joint]
        advantage = (1 - temperature) * payoff - point[values + state * players]
        first, stop = equations.rows.extent(pair)
        for position in range(np.uint64(first), np.uint64(stop)):
            successor, probability = equations.rows.entry(pair, position)
            probability *= equations.discount
            advantage += probability * point[np.uint64(values + successor * players)]
            row[np.uint64(equations.columns[successor] + player)] += weight * probability
        row[residual] += weight * advantage
        row[residual - 1] += weight * temperature * payoff
        row[equations.columns[state] + player] -= weight
        for other in range(players):
            if other != player:
                theirs = slots[other, joint]
                slope = advantage * _others_probability(equations, state, joint, player, other)
                row[start + theirs] += slope * parts[P_BY_Z, state, theirs]
                row[residual - 1] += slope * parts[_P_BY_U, state, theirs]


@kernel(inline=True)
def _others_probability(
    equations: Equations, state: int, joint: int, without: int, nor: int
) -> float:
    """That all but these two players play their parts of a joint action."""
    probability = 1.0
    for player in range(len(equations.slots)):
        if player != without and player != nor:
            probability *= equations.parts[P, state, equations.slots[player, joint]]
    return probability


@kernel(inline=True)
def _write_entropy_terms(equations: Equations, state: int, player: int, temperature: float) -> None:
    """Subtract h(a) − Σ p h. An action that is not allowed keeps its z."""
    parts, jacobian = equations.parts, equations.jacobian
    start, residual = jacobian.offsets[state], jacobian.offsets[state + 1] - 1
    first, stop = equations.first_slots[player], equations.first_slots[player + 1]
    for slot in range(first, stop):
        row = jacobian.entries[slot]
        if not equations.allowed[state, slot]:
            row[start + slot] = 1.0
            continue
        for own in range(first, stop):
            weight, log = (own == slot) - parts[P, state, own], parts[_H, state, own]
            by_z, by_u = parts[P_BY_Z, state, own], parts[_P_BY_U, state, own]
            log_by_u = temperature * equations.log_centre[state, own] - by_u
            row[residual] -= weight * log
            row[start + own] -= weight * (1 - by_z) - log * by_z
            row[residual - 1] -= weight * log_by_u - log * by_u


@kernel(inline=True)
def _write_total(equations: Equations, point: np.ndarray, state: int, player: int) -> None:
    """Σ p − 1 or, in a terminal state, V."""
    parts, jacobian, players = equations.parts, equations.jacobian, len(equations.slots)
    start, residual = jacobian.offsets[state], jacobian.offsets[state + 1] - 1
    row, is_terminal = jacobian.entries[jacobian.own + player], True
    for slot in range(equations.first_slots[player], equations.first_slots[player + 1]):
        is_terminal &= not equations.allowed[state, slot]
        row[residual] += parts[P, state, slot]
        row[start + slot] = parts[P_BY_Z, state, slot]
        row[residual - 1] += parts[_P_BY_U, state, slot]
    if is_terminal:
        row[residual] = point[equations.allowed.size + state * players + player]
        row[equations.columns[state] + player] = 1.0
    else:
        row[residual] -= 1
