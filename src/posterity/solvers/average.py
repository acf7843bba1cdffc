"""Average reward: multichain policy iteration (Puterman 1994, section 9.2).

An action replaces the current one if it leads to a higher gain or, failing that anywhere, keeps
the gain and has a higher bias. It stops when none does by more than rounding.
"""

from typing import NamedTuple

import numpy as np

from posterity._core.jit import kernel
from posterity._core.loops import fill, largest_size
from posterity.mdp.tabular import Tabular
from posterity.solvers import elimination
from posterity.solvers.discounted import iteration_limit, policy_iteration
from posterity.solvers.long_run import bias_from, gain_and_bias

NEARLY_UNDISCOUNTED = 1 - 1e-6
_ROUNDING = 1e-12  # relative
_TIE = 1e-11  # relative to the rewards, as is the next
_TOO_COARSE = 1e-6
_SECOND_LOOK_COST = 1e9  # multiplications


class AveragePlanner(NamedTuple):
    policy: np.ndarray
    values: np.ndarray  # the bias, then the gains

    def solve(self, model: Tabular) -> bool:
        # A far-sighted start avoids policies that take astronomically long to leave some states.
        policy_iteration(model, NEARLY_UNDISCOUNTED, self.policy[0], self.values[0])
        ended, resolved = multichain_iteration(
            model, self.policy[0], self.values[1], self.values[0]
        )
        return ended and resolved


@kernel
def multichain_iteration(
    model: Tabular, policy: np.ndarray, gains: np.ndarray, bias: np.ndarray
) -> tuple[bool, bool]:
    """Return whether it ended with certain gains, and whether every comparison was clear."""
    for _ in range(iteration_limit(len(policy))):
        found, certain = gain_and_bias(model, policy, gains, bias)
        if not found:
            break
        gains_differ = False
        for state in range(len(policy)):
            gains_differ |= _difference(gains[state], gains[0]) != 0
        if gains_differ and _raise_gains(model, policy, gains):
            continue
        changed, resolved = _raise_bias_closely(model, policy, gains, gains_differ, bias)
        if not changed:
            return certain, resolved
    return False, False


@kernel(inline=True)
def _difference(first: float, second: float) -> float:
    return first - second if abs(first - second) > _ROUNDING * abs(second) else 0.0


@kernel
def _gain_drift(model: Tabular, state: int, action: int, gains: np.ndarray) -> float:
    """(Pg − g)(s), term by term so that a tiny chance of another gain is not rounded away."""
    row = state * model.rewards.shape[1] + action
    drift, size = 0.0, 0.0
    start, stop = model.rows.extent(row)
    for position in range(start, stop):
        successor, probability = model.rows.entry(row, position)
        step = _difference(gains[successor], gains[state])
        if step != 0:
            drift += probability * step
            size += probability * (abs(gains[successor]) + abs(gains[state]))
    return drift if abs(drift) > _ROUNDING * size else 0.0


@kernel
def _raise_gains(model: Tabular, policy: np.ndarray, gains: np.ndarray) -> bool:
    changed = False
    for state in range(len(policy)):
        best, current = 0.0, policy[state]
        for action in range(model.rewards.shape[1]):
            if model.allowed[state, action] and action != current:
                drift = _gain_drift(model, state, action, gains)
                if drift > best:
                    best, policy[state], changed = drift, action, True
    return changed


@kernel(allocates=True)
def _raise_bias_closely(
    model: Tabular, policy: np.ndarray, gains: np.ndarray, gains_differ: bool, bias: np.ndarray
) -> tuple[bool, bool]:
    """Where rounding leaves a comparison unclear, measure the bias from each state in turn."""
    states, actions = model.rewards.shape
    unclear, sizes = np.empty(states * actions, np.bool_), np.empty(states)
    fill(unclear, True)
    for state in range(states):
        sizes[state] = abs(bias[state])
    changed, resolved = _raise_bias(model, policy, gains, gains_differ, bias, sizes, unclear)
    if changed or resolved:
        return changed, resolved

    envelope = elimination.envelope_of(model, policy)
    if states * (envelope.elimination_cost + envelope.sweep_cost) > _SECOND_LOOK_COST:
        return False, False
    factors, local = elimination.empty_factors(envelope), np.empty(states)
    for origin in range(states):
        bias_from(model, policy, factors, origin, gains, bias, local, sizes)
        changed, resolved = _raise_bias(model, policy, gains, gains_differ, local, sizes, unclear)
        if changed or resolved:
            break
    return changed, resolved


@kernel
def _raise_bias(
    model: Tabular,
    policy: np.ndarray,
    gains: np.ndarray,
    gains_differ: bool,
    bias: np.ndarray,
    sizes: np.ndarray,
    unclear: np.ndarray,
) -> tuple[bool, bool]:
    """Try the `unclear` pairs, and leave those that the rounding of `sizes` still hides."""
    states, actions = model.rewards.shape
    scale = 0.0
    for state in range(states):
        if policy[state] >= 0:
            scale = max(scale, abs(model.rewards[state, policy[state]]))
    worst_rounding = 4 * _ROUNDING * largest_size(sizes)

    changed, resolved = False, True
    for state in range(states):
        best, current = 0.0, policy[state]
        for action in range(actions):
            row, advantage = state * actions + action, model.rewards[state, action] - gains[state]
            if not (unclear[row] and model.allowed[state, action]) or action == current:
                continue
            unclear[row] = False
            if advantage + model.rows.expect(row, bias) - bias[state] < best - worst_rounding:
                continue
            if gains_differ and _gain_drift(model, state, action, gains) < 0:
                continue
            rounding = _TIE * scale
            start, stop = model.rows.extent(row)
            for position in range(start, stop):
                successor, probability = model.rows.entry(row, position)
                if successor != state:
                    advantage += probability * (bias[successor] - bias[state])
                    rounding += probability * _ROUNDING * (sizes[successor] + sizes[state])
            if advantage > best + rounding:
                best, policy[state], changed = advantage, action, True
            elif not advantage + rounding <= _TOO_COARSE * scale:
                unclear[row], resolved = True, False
    return changed, resolved
