"""The gain g and bias h of a policy's chain, which may be periodic or have several classes.

They solve g = Pg and g + h = r + Ph, with the long-run mean of h equal to 0. A terminal state has
g = h = 0, so where the chain is sure to end, h is the expected total reward.
"""

import numpy as np

from posterity._core.jit import kernel
from posterity._core.loops import copy_into, fill
from posterity.mdp.tabular import Tabular
from posterity.solvers import elimination
from posterity.solvers.elimination import Factors
from posterity.solvers.sweeps import sweep

_RARE_PIN = 100.0  # a pin is moved to a state of its class that is visited this much more often
_APART = 1e-3  # biases that differ by this share can simply be subtracted
_SAME_GAIN = 1e-9
_CANCELLED = 1e-13  # a mean this small beside its terms is 0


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
    visits, homes, work = np.empty(states), np.empty(states), np.empty((3, states))
    for _ in range(states):
        elimination.factorise(model, policy, 1.0, factors)
        _visits_between_pins(model, policy, factors, visits, homes)
        if not _move_rare_pins(factors.pinned, visits, homes):
            break
    elimination.policy_rewards(model, policy, bias)
    _long_run_mean(factors, visits, homes, bias, gains, work)
    for state in range(states):
        bias[state] = 0.0 if factors.pinned[state] else bias[state] - gains[state]
    elimination.substitute(factors, bias)
    _long_run_mean(factors, visits, homes, bias, work[2], work)
    for state in range(states):
        bias[state] -= work[2, state]
        if not np.isfinite(bias[state]):
            return False, False
    return True, not _misses_a_way_out(model, policy, factors.pinned, gains)


@kernel(allocates=True)
def _misses_a_way_out(
    model: Tabular, policy: np.ndarray, pinned: np.ndarray, gains: np.ndarray
) -> bool:
    """Whether a class looked closed only because its chance of reaching another gain underflows."""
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
def bias_from(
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
    model: Tabular, policy: np.ndarray, factors: Factors, visits: np.ndarray, homes: np.ndarray
) -> None:
    """Give each recurrent state its visits in a round trip from its pin, and that pin."""
    fill(visits, 0.0)
    for state in range(len(policy)):
        homes[state] = state if factors.pinned[state] else 0.0
        if factors.pinned[state]:
            row = state * model.rewards.shape[1] + policy[state]
            start, stop = model.rows.extent(row)
            for position in range(start, stop):
                successor, probability = model.rows.entry(row, position)
                visits[successor] += probability
    elimination.substitute_transposed(factors, visits)
    elimination.substitute(factors, homes)


@kernel
def _move_rare_pins(pinned: np.ndarray, visits: np.ndarray, homes: np.ndarray) -> bool:
    """A bias measured from a rare state is a long sum that cancels, so pin a common one."""
    most = _RARE_PIN
    for state in range(len(visits)):
        most = max(most, visits[state])
    moved = False
    for state in range(len(visits)):
        home = int(homes[state] + 0.5)
        if visits[state] > max(_RARE_PIN, most / 2) and pinned[home]:
            pinned[home], pinned[state], moved = False, True, True
    return moved


@kernel
def _long_run_mean(
    factors: Factors,
    visits: np.ndarray,
    homes: np.ndarray,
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
            home = int(homes[state] + 0.5)
            means[home] += visits[state] * quantity[state]
            sizes[home] += visits[state] * abs(quantity[state])
            lengths[home] += visits[state]
    for state in range(len(visits)):
        counts = factors.pinned[state] and abs(means[state]) > _CANCELLED * sizes[state]
        means[state] = means[state] / lengths[state] if counts else 0.0
    elimination.substitute(factors, means)
