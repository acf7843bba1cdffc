"""The equations of logit equilibrium, in a form that becomes Nash's at temperature 0.

At temperature c, with rewards scaled by 1 − c, a player takes action a with a chance p ∝ exp(Q/c).
Each action has one unknown, z = p + g with g = c log p. It stays bounded as c falls, and at c = 0
its positive part is the chance and its negative part is the action's shortfall. For each player and
state,

    Q(a) − V = h(a) − Σ p h  for each action,   and   Σ p = 1,

where h = g − c log(centre), and the centre is the policy played at c = 1.

A *point* holds z as `[s, slot]`, where the slots are all the players' actions in turn, then V as
`[k, s]`, and last u = −log c.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from posterity._core.jit import kernel
from posterity.mdp.tabular import Rows

CHANCE, LOG, CHANCE_BY_Z, LOG_BY_Z, CHANCE_BY_U = range(5)  # of `parts`: p, h and derivatives
_RIDGE = 1e-10  # in the Jacobian alone, so that a tie does not make it singular


class Equations(NamedTuple):
    rows: Any  # Rows, over joint actions
    payoffs: np.ndarray  # [k, s, j]
    discount: float
    allowed: np.ndarray  # [s, slot]
    first_slots: np.ndarray  # of each player, and then their number
    slots: np.ndarray  # [k, j]: each player's part of a joint action
    log_centre: np.ndarray  # [s, slot]
    parts: np.ndarray  # [part, s, slot], at the last point


@kernel
def linearise(
    equations: Equations, point: np.ndarray, residuals: np.ndarray, jacobian: Rows
) -> None:
    """Write each equation's residual, and its row of derivatives."""
    players, states, _ = equations.payoffs.shape
    first_slots, width = equations.first_slots, equations.allowed.shape[1]
    last, temperature = len(point) - 1, math.exp(-point[-1])
    for state in range(states):
        for slot in range(width):
            _split(equations, state, slot, point[state * width + slot], temperature)

    for state in range(states):
        for player in range(players):
            for slot in range(first_slots[player], first_slots[player + 1]):
                row = state * width + slot
                jacobian.begin(row)
                if equations.allowed[state, slot]:
                    residuals[row] = _advantage(equations, point, state, player, slot, jacobian)
                    residuals[row] -= _surprise(equations, point, state, player, slot, jacobian)
                else:
                    residuals[row] = 0.0
                    jacobian.add(row, row, 1.0)

    for player in range(players):
        for state in range(states):
            row, total, is_terminal = (states * width + player * states + state), 0.0, True
            jacobian.begin(row)
            for slot in range(first_slots[player], first_slots[player + 1]):
                is_terminal &= not equations.allowed[state, slot]
                total += equations.parts[CHANCE, state, slot]
                jacobian.add(row, state * width + slot, equations.parts[CHANCE_BY_Z, state, slot])
                jacobian.add(row, last, equations.parts[CHANCE_BY_U, state, slot])
            residuals[row] = point[row] if is_terminal else total - 1
            jacobian.add(row, row, 1.0 if is_terminal else 0.0)


@kernel(inline=True)
def _split(equations: Equations, state: int, slot: int, z: float, temperature: float) -> None:
    """Solve z = p + c log p, for which v = log(p/c) has exp(v) + v = z/c − log c."""
    if not equations.allowed[state, slot]:
        chance, log, by_z = 0.0, 0.0, 0.0
    elif temperature == 0:
        chance, log, by_z = max(z, 0.0), min(z, 0.0), 1 - _RIDGE if z > 0 else 0.0
    else:
        target = z / temperature - math.log(temperature)
        v = target if target < 1 else math.log(target)
        for _ in range(5):
            v -= (math.exp(v) + v - target) / (math.exp(v) + 1)
        chance, log = temperature * math.exp(v), temperature * (v + math.log(temperature))
        by_z = chance / (chance + temperature)
    parts = equations.parts
    parts[CHANCE, state, slot] = chance
    parts[LOG, state, slot] = log - temperature * equations.log_centre[state, slot]
    parts[CHANCE_BY_Z, state, slot], parts[LOG_BY_Z, state, slot] = by_z, 1 - by_z
    parts[CHANCE_BY_U, state, slot] = log * by_z


@kernel(inline=True)
def _advantage(
    equations: Equations, point: np.ndarray, state: int, player: int, slot: int, jacobian: Rows
) -> float:
    """Q(a) − V, with its derivatives added to the Jacobian."""
    players, states, joint_actions = equations.payoffs.shape
    slots, parts, width = equations.slots, equations.parts, equations.allowed.shape[1]
    row, values = state * width + slot, states * width + player * states
    temperature = math.exp(-point[-1])
    total = by_u = by_value = 0.0
    for joint in range(joint_actions):
        if slots[player, joint] != slot:
            continue
        chance = _chance(equations, state, joint, player, player)
        payoff = equations.payoffs[player, state, joint]
        advantage = (1 - temperature) * payoff - point[values + state]
        start, stop = equations.rows.extent(state * joint_actions + joint)
        for position in range(start, stop):
            successor, probability = equations.rows.entry(state * joint_actions + joint, position)
            advantage += equations.discount * probability * point[values + successor]
            jacobian.add(row, values + successor, chance * equations.discount * probability)
        total += chance * advantage
        by_u += chance * temperature * payoff
        by_value -= chance
        for other in range(players):
            if other != player:
                theirs = slots[other, joint]
                slope = advantage * _chance(equations, state, joint, player, other)
                jacobian.add(row, state * width + theirs, slope * parts[CHANCE_BY_Z, state, theirs])
                by_u += slope * parts[CHANCE_BY_U, state, theirs]
    jacobian.add(row, values + state, by_value)
    jacobian.add(row, len(point) - 1, by_u)
    return total


@kernel(inline=True)
def _chance(equations: Equations, state: int, joint: int, without: int, nor: int) -> float:
    """That all but these two players play their parts of a joint action."""
    chance = 1.0
    for player in range(len(equations.slots)):
        if player != without and player != nor:
            chance *= equations.parts[CHANCE, state, equations.slots[player, joint]]
    return chance


@kernel(inline=True)
def _surprise(
    equations: Equations, point: np.ndarray, state: int, player: int, slot: int, jacobian: Rows
) -> float:
    """h(a) − Σ p h, with its derivatives taken from the Jacobian."""
    parts, width = equations.parts, equations.allowed.shape[1]
    row, temperature = state * width + slot, math.exp(-point[-1])
    total = by_u = 0.0
    for own in range(equations.first_slots[player], equations.first_slots[player + 1]):
        weight, log = (own == slot) - parts[CHANCE, state, own], parts[LOG, state, own]
        log_by_u = temperature * equations.log_centre[state, own] - parts[CHANCE_BY_U, state, own]
        total += weight * log
        by_z = weight * parts[LOG_BY_Z, state, own] - log * parts[CHANCE_BY_Z, state, own]
        jacobian.add(row, state * width + own, -by_z)
        by_u += weight * log_by_u - log * parts[CHANCE_BY_U, state, own]
    jacobian.add(row, len(point) - 1, -by_u)
    return total
