"""Average reward: multichain policy iteration (Puterman 1994, section 9.2).

A policy's gain g and bias h solve g = Pg and g + h = r + Ph, with the long-run mean of h equal to
0. Its chain may be periodic or have several recurrent classes. A terminal state has g = h = 0, so
where the chain is sure to end, h is the expected total reward.

An action replaces the current one if it leads to a higher gain or, failing that anywhere, keeps
the gain and has a higher bias. Iteration stops when none does by more than rounding.
"""

from typing import NamedTuple

import numpy as np

from posterity._core.jit import kernel
from posterity._core.loops import copy_into, fill, largest_size
from posterity.mdp.tabular import Tabular
from posterity.solvers import elimination
from posterity.solvers.discounted import iteration_limit, policy_iteration
from posterity.solvers.elimination import Factors
from posterity.solvers.sweeps import sweep

NEARLY_UNDISCOUNTED = 1 - 1e-6
_ROUNDING = 1e-12  # relative
_TIE = 1e-11  # relative to the rewards, as is the next
_TOO_COARSE = 1e-6
_MAX_RECHECK_COST = 1e9  # multiplications
_RARE_PIN = 100.0  # a pin is moved to a state of its class that is visited this much more often
_APART = 1e-3  # biases that differ by this share can simply be subtracted
_SAME_GAIN = 1e-9
_CANCELLED = 1e-13  # a mean this small beside its terms is 0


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
        if gains_differ and raise_gains(model, policy, gains):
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
    """(Pg − g)(s), term by term so that a tiny probability of another gain is not rounded away."""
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
def raise_gains(model: Tabular, policy: np.ndarray, gains: np.ndarray) -> bool:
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
    changed, resolved = raise_bias(model, policy, gains, gains_differ, bias, sizes, unclear)
    if changed or resolved:
        return changed, resolved

    envelope = elimination.envelope_of(model, policy)
    if states * (envelope.elimination_cost + envelope.sweep_cost) > _MAX_RECHECK_COST:
        return False, False
    factors, local = elimination.empty_factors(envelope), np.empty(states)
    for origin in range(states):
        _relative_bias(model, policy, factors, origin, gains, bias, local, sizes)
        changed, resolved = raise_bias(model, policy, gains, gains_differ, local, sizes, unclear)
        if changed or resolved:
            break
    return changed, resolved


@kernel
def raise_bias(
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


@kernel(allocates=True)
def gain_and_bias(
    model: Tabular, policy: np.ndarray, gains: np.ndarray, bias: np.ndarray
) -> tuple[bool, bool]:
    """Return whether they were found, and whether they are certain: underflow closed no class."""
    states = len(policy)
    envelope = elimination.envelope_of(model, policy)
    fill(bias, 0.0)
    swept, gain = sweep(model, policy, 1.0, envelope, 0.0, bias, gains)
    if swept:
        for state in range(states):
            negligible = abs(gain) <= _CANCELLED * abs(bias[state])
            gains[state] = gain if policy[state] >= 0 and not negligible else 0.0
        return True, True
    if envelope.cells > elimination.MAX_CELLS:
        return False, False

    factors = elimination.empty_factors(envelope)
    visits, class_pins, work = np.empty(states), np.empty(states), np.empty((3, states))
    for _ in range(states):
        elimination.factorise(model, policy, 1.0, factors)
        _visits_between_pins(model, policy, factors, visits, class_pins)
        if not _move_rare_pins(factors.pinned, visits, class_pins):
            break
    elimination.policy_rewards(model, policy, bias)
    _long_run_mean(factors, visits, class_pins, bias, gains, work)
    for state in range(states):
        bias[state] = 0.0 if factors.pinned[state] else bias[state] - gains[state]
    elimination.substitute(factors, bias)
    _long_run_mean(factors, visits, class_pins, bias, work[2], work)
    for state in range(states):
        bias[state] -= work[2, state]
        if not np.isfinite(bias[state]):
            return False, False
    return True, not _exit_underflows(model, policy, factors.pinned, gains)


@kernel(allocates=True)
def _exit_underflows(
    model: Tabular, policy: np.ndarray, pinned: np.ndarray, gains: np.ndarray
) -> bool:
    """Whether a class looked closed only because the way to another gain underflows."""
    seen, waiting, count = np.empty(len(policy), np.bool_), np.empty(len(policy), np.int64), 0
    for state in range(len(policy)):
        seen[state], waiting[count] = pinned[state], state
        count += pinned[state]
    while count:
        count -= 1
        state = waiting[count]
        row = state * model.rewards.shape[1] + policy[state]
        start, stop = model.rows.extent(row)
        for position in range(start, stop):
            successor, probability = model.rows.entry(row, position)
            if probability > 0:
                if abs(gains[successor] - gains[state]) > _SAME_GAIN * abs(gains[state]):
                    return True
                if not seen[successor] and policy[successor] >= 0:
                    seen[successor], waiting[count] = True, successor
                    count += 1
    return False


@kernel
def _relative_bias(
    model: Tabular,
    policy: np.ndarray,
    factors: Factors,
    origin: int,
    gains: np.ndarray,
    bias: np.ndarray,
    differences: np.ndarray,
    sizes: np.ndarray,
) -> None:
    """Write h − h(origin), and the size of the terms that each was summed from.

    States that are seldom left share a huge bias, which rounds away the differences among them.
    Those are found again as the sum of r − g until the chain is at `origin` or has left.
    """
    for state in range(len(policy)):
        apart = abs(bias[state] - bias[origin]) > _APART * abs(bias[origin])
        factors.pinned[state] = apart or state == origin
    elimination.factorise(model, policy, 1.0, factors)
    for state in range(len(policy)):
        differences[state] = bias[state] - bias[origin]
        sizes[state] = abs(bias[state]) + abs(bias[origin]) if state != origin else 0.0
        if policy[state] >= 0 and not factors.pinned[state]:
            reward, ending = model.rewards[state, policy[state]], 0.0
            row = state * model.rewards.shape[1] + policy[state]
            start, stop = model.rows.extent(row)
            for position in range(start, stop):
                successor, probability = model.rows.entry(row, position)
                if policy[successor] < 0:
                    ending -= probability * bias[origin]
            differences[state] = reward - gains[state] + ending
            sizes[state] = abs(reward) + abs(gains[state]) + abs(ending)
    elimination.substitute(factors, differences)
    elimination.substitute(factors, sizes)


@kernel
def _visits_between_pins(
    model: Tabular, policy: np.ndarray, factors: Factors, visits: np.ndarray, class_pins: np.ndarray
) -> None:
    """Give each recurrent state its visits in a round trip from its pin, and that pin."""
    fill(visits, 0.0)
    for state in range(len(policy)):
        class_pins[state] = state if factors.pinned[state] else 0.0
        if factors.pinned[state]:
            row = state * model.rewards.shape[1] + policy[state]
            start, stop = model.rows.extent(row)
            for position in range(start, stop):
                successor, probability = model.rows.entry(row, position)
                visits[successor] += probability
    elimination.substitute_transposed(factors, visits)
    elimination.substitute(factors, class_pins)


@kernel
def _move_rare_pins(pinned: np.ndarray, visits: np.ndarray, class_pins: np.ndarray) -> bool:
    """A bias measured from a rare state is a long sum that cancels, so pin a common one."""
    most = _RARE_PIN
    for state in range(len(visits)):
        most = max(most, visits[state])
    moved = False
    for state in range(len(visits)):
        pin = int(class_pins[state] + 0.5)
        if visits[state] > max(_RARE_PIN, most / 2) and pinned[pin]:
            pinned[pin], pinned[state], moved = False, True, True
    return moved


@kernel
def _long_run_mean(
    factors: Factors,
    visits: np.ndarray,
    class_pins: np.ndarray,
    quantity: np.ndarray,
    means: np.ndarray,
    work: np.ndarray,
) -> None:
    """From each state, the long-run mean of `quantity` along the chain."""
    lengths, sizes = work[0], work[1]
    fill(means, 0.0)
    copy_into(lengths, means)
    copy_into(sizes, means)
    for state in range(len(visits)):
        if visits[state] > 0:
            pin = int(class_pins[state] + 0.5)
            means[pin] += visits[state] * quantity[state]
            sizes[pin] += visits[state] * abs(quantity[state])
            lengths[pin] += visits[state]
    for state in range(len(visits)):
        counts = factors.pinned[state] and abs(means[state]) > _CANCELLED * sizes[state]
        means[state] = means[state] / lengths[state] if counts else 0.0
    elimination.substitute(factors, means)
