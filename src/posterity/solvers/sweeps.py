"""Evaluate a policy by repeating v ← r + γPv, where that is cheaper than elimination."""

import numpy as np

from posterity._core.jit import kernel
from posterity.mdp.tabular import SparseRows, Tabular
from posterity.solvers.elimination import MAX_CELLS, Envelope, policy_rewards

_SETTLED = 2e-14  # the residual, relative to the values, at which they are exact
_EVEN = 0.1
_FEWEST_SWEEPS = 10
_GAUSS_SEIDEL_SWEEPS, _LONGEST_HOLDING_TIME = 3, 100
_MAX_COST, _MOST_SWEEPS = 1e12, 50_000  # where elimination is out of reach


@kernel(inline=True)
def sweep_budget(envelope: Envelope) -> int:
    """As many sweeps as elimination would cost, so that trying them at most doubles the work."""
    if envelope.cells > MAX_CELLS:
        return min(int(_MAX_COST / envelope.sweep_cost), _MOST_SWEEPS)
    sweeps = int(envelope.elimination_cost / envelope.sweep_cost)
    return sweeps if sweeps >= _FEWEST_SWEEPS else 0


@kernel(allocates=True)
def sweep(
    model: Tabular,
    policy: np.ndarray,
    discount: float,
    envelope: Envelope,
    shrink: float,
    values: np.ndarray,
    residuals: np.ndarray,
) -> tuple[bool, float]:
    """Sweep until the residual is `shrink` times its first size, or is only rounding.

    In a closed chain the part of the residual that all states share is known to be a constant
    reward, so it is set aside; convergence then depends on how fast the chain mixes, not on γ.
    A chain that may end has the same done for it by `_deflate`.
    Returns whether the budget sufficed, and that constant: with γ = 1, the gain.
    """
    states = len(policy)
    damping = 1.0 if discount <= 0.999 else 0.9  # so that periodic chains settle
    goal, set_aside = 0.0, 0.0
    budget = sweep_budget(envelope)
    if budget == 0:
        return False, 0.0
    packed = _packed_rows(model, policy, envelope)
    rewards, mode, decay = np.empty(states), np.empty(states), np.empty(states)
    policy_rewards(model, policy, rewards)
    loses = False
    for state in range(states):
        mode[state], loses = policy[state] >= 0, loses or rewards[state] < 0
    # In place, rewards that cancel for ever would settle at some other constant than the bias.
    gauss_seidel = not envelope.is_closed and (discount < 1 or not loses)
    holding_times = _holding_times(model, policy, discount) if gauss_seidel else decay
    for count in range(budget):
        low, high, size = np.inf, -np.inf, 0.0
        for state in range(states):
            if policy[state] >= 0:
                target = rewards[state] + discount * _expect(model, policy, packed, state, values)
                residuals[state] = target - values[state]
                low, high = min(low, residuals[state]), max(high, residuals[state])
                size = max(size, abs(target))
        shared = (low + high) / 2 if envelope.is_closed else 0.0
        residual = max(high - shared, shared - low)
        if count == 0:
            goal = shrink * residual
        settled = residual <= max(goal, _SETTLED * size)
        set_aside += damping * shared
        shift = 0.0
        if settled and discount < 1:
            shift = shared / (1 - discount)
        elif settled:  # from values of 0, this leaves the bias, whose long-run mean is 0
            shift = set_aside - damping * (count + 1) * shared
        for state in range(states):
            if policy[state] >= 0:
                values[state] += damping * (residuals[state] - shared) + shift
        if settled:
            return True, shared
        if not envelope.is_closed:
            for state in range(states):
                if policy[state] >= 0:
                    later = _expect(model, policy, packed, state, mode)
                    decay[state] = mode[state] - discount * later
            deflated = _deflate(policy, damping, residuals, mode, decay, values)
            for _ in range(_GAUSS_SEIDEL_SWEEPS if gauss_seidel and not deflated else 0):
                for state in range(states):
                    if policy[state] >= 0:
                        later = discount * _expect(model, policy, packed, state, values)
                        values[state] += holding_times[state] * (
                            rewards[state] + later - values[state]
                        )
    return False, 0.0


@kernel(allocates=True)
def _holding_times(model: Tabular, policy: np.ndarray, discount: float) -> np.ndarray:
    """How long each state holds the chain, by which a Gauss–Seidel sweep scales its step."""
    holding_times = np.empty(len(policy))
    for state in range(len(policy)):
        stays = 0.0
        if policy[state] >= 0:
            row = state * model.rewards.shape[1] + policy[state]
            start, stop = model.rows.extent(row)
            for position in range(start, stop):
                successor, probability = model.rows.entry(row, position)
                stays += probability if successor == state else 0.0
        holding_times[state] = 1 / max(1 - discount * stays, 1 / _LONGEST_HOLDING_TIME)
    return holding_times


@kernel(allocates=True)
def _packed_rows(model: Tabular, policy: np.ndarray, envelope: Envelope) -> SparseRows:
    """The policy's rows side by side, where the cache holds them. None if they are long."""
    states, actions = model.rewards.shape
    size = envelope.entries if envelope.entries < states * states // 4 else 0
    packed = SparseRows(np.empty(states + 1, np.int64), np.empty(size, np.uint32), np.empty(size))
    packed.offsets[0] = used = 0
    for state in range(states if size else 0):
        if policy[state] >= 0:
            row = state * actions + policy[state]
            start, stop = model.rows.extent(row)
            for position in range(start, stop):
                packed.successors[used], packed.probabilities[used] = model.rows.entry(
                    row, position
                )
                used += 1
        packed.offsets[state + 1] = used
    return packed


@kernel(inline=True)
def _expect(
    model: Tabular, policy: np.ndarray, packed: SparseRows, state: int, values: np.ndarray
) -> float:
    if len(packed.successors):
        return packed.expect(state, values)
    return model.rows.expect(state * model.rewards.shape[1] + policy[state], values)


@kernel
def _deflate(
    policy: np.ndarray,
    damping: float,
    residuals: np.ndarray,
    mode: np.ndarray,
    decay: np.ndarray,
    values: np.ndarray,
) -> bool:
    """Remove the shared residual of a chain that mixes fast but seldom ends, and say if it did.

    `mode` takes a step towards the u whose decay u − γPu is the same in every state. Once it is
    near, the sweep just made is corrected to one from v + cu, where the mean residual is 0.
    """
    live, mean_decay, mean_residual, low, high = 0, 0.0, 0.0, np.inf, -np.inf
    for state in range(len(policy)):
        if policy[state] >= 0:
            low, high = min(low, decay[state]), max(high, decay[state])
            mean_decay += decay[state]
            mean_residual += residuals[state]
            live += 1
    mean_decay, mean_residual = mean_decay / live, mean_residual / live
    multiple = mean_residual / mean_decay if high - low < _EVEN * mean_decay else 0.0
    for state in range(len(policy)):
        if policy[state] >= 0:
            values[state] += multiple * (mode[state] - damping * decay[state])
            mode[state] += damping * (mean_decay - decay[state])
    return multiple != 0
