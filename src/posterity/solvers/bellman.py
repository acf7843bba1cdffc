"""The Bellman backup, and backward induction for a finite horizon.

A backup is V(s) ← max_a r(s, a) + γ Σ P(s' | s, a) V(s'). Backward induction makes one for each
step, from V_H = 0.

The backup skips actions that cannot be best. If no value rose by more than d between two backups,
no Q-value rose by more than γd (Hastings and van Nunen 1977). So each action keeps its last Q-value
less the total rise at the time, its *ceiling*, and is looked at again only when ceiling + rise
passes the best. The result is exact.

A policy holds −1 in a terminal state.
"""

from typing import NamedTuple

import numpy as np

from posterity._core.errors import whole_number
from posterity._core.jit import kernel
from posterity.mdp.tabular import Tabular

MAX_STAGE_PAIRS = 500_000_000

TIE = 1e-13  # relative to the values: an action must win by this to replace the current one


@kernel(inline=True)
def first_backup(
    model: Tabular, ceilings: np.ndarray, policy: np.ndarray, values: np.ndarray
) -> None:
    """Back up from values of 0, which also sets the ceilings for a rise of 0."""
    states, actions = model.rewards.shape
    for state in range(states):
        best, choice = -np.inf, -1
        for action in range(actions):
            reward = model.rewards[state, action] if model.allowed[state, action] else -np.inf
            ceilings[state, action] = reward
            if reward > best:
                best, choice = reward, action
        policy[state], values[state] = choice, best if choice >= 0 else 0.0


@kernel(inline=True)
def backup(
    model: Tabular,
    discount: float,
    earlier: np.ndarray,
    values: np.ndarray,
    rise: float,
    ceilings: np.ndarray,
    policy: np.ndarray,
    improved: np.ndarray,
    backed_up: np.ndarray,
) -> tuple[float, bool]:
    """Write the greedy policy for `values` and its Q-values, keeping `policy` where it ties.

    `earlier` holds the values of the last backup. Returns the new rise, and whether any action
    changed. `improved` may be `policy` itself.
    """
    states, climb, size = len(values), -np.inf, 0.0
    for state in range(states):
        climb = max(climb, values[state] - earlier[state])
        size = max(size, abs(values[state]))
    rise += discount * climb
    model.rows.prepare(values)
    switched = backup_states(
        model, discount, values, rise, TIE * size, ceilings, policy, improved, backed_up, 0, states
    )
    return rise, switched > 0


@kernel(inline=True)
def backup_states(
    model: Tabular,
    discount: float,
    values: np.ndarray,
    rise: float,
    tie: float,
    ceilings: np.ndarray,
    policy: np.ndarray,
    improved: np.ndarray,
    backed_up: np.ndarray,
    first: int,
    stop: int,
) -> int:
    """`backup` for the states from `first` up to `stop`. Count those whose action changes."""
    actions, switched = model.rewards.shape[1], 0
    states = range(max(first, 0), stop)  # known not to be negative, they index faster
    # The current actions go first, so that the tests below need not wait for their sums.
    for state in states:
        current, best = policy[state], 0.0
        if current >= 0:
            best = model.rewards[state, np.uint64(current)]
            best += discount * model.rows.expect(state * actions + current, values)
            ceilings[state, np.uint64(current)] = best - rise
        backed_up[state] = best
    for state in states:
        current = choice = policy[state]
        best = backed_up[state]
        bar = best + tie / 2
        for action in range(actions if current >= 0 else 0):
            if (ceilings[state, action] + rise > bar) & (action != current):
                q = model.rewards[state, action]
                q += discount * model.rows.expect(state * actions + action, values)
                ceilings[state, action] = q - rise
                if q > best + tie:
                    best, choice = q, action
        improved[state], backed_up[state] = choice, best
        switched += choice != current
    return switched


class HorizonPlanner(NamedTuple):
    policy: np.ndarray
    values: np.ndarray  # [stage, s], and a last row of zeros
    ceilings: np.ndarray
    discount: float

    def solve(self, model: Tabular) -> bool:
        _backward_induction(model, self.discount, self.policy, self.values, self.ceilings)
        return True


def stage_policy(horizon: int, states: int, actions: int) -> np.ndarray:
    """Room for a policy `[stage, s]`, unless the problem is over the limit."""
    whole_number("Horizon × states × actions", horizon * states * actions, most=MAX_STAGE_PAIRS)
    return np.zeros((horizon, states), np.int32)


def horizon_planner(horizon: int, discount: float, states: int, actions: int) -> HorizonPlanner:
    return HorizonPlanner(
        stage_policy(horizon, states, actions),
        np.zeros((horizon + 1, states)),
        np.empty((states, actions)),
        discount,
    )


@kernel
def _backward_induction(
    model: Tabular, discount: float, policy: np.ndarray, values: np.ndarray, ceilings: np.ndarray
) -> None:
    last = len(policy) - 1
    first_backup(model, ceilings, policy[last], values[last])
    rise = 0.0
    for stage in range(last - 1, -1, -1):
        rise, _ = backup(
            model,
            discount,
            values[stage + 2],
            values[stage + 1],
            rise,
            ceilings,
            policy[stage + 1],
            policy[stage],
            values[stage],
        )
