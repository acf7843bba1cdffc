"""Discounted reward: policy iteration.

It stops when the values are exact and no action wins by more than 1e-13 of the largest, so the
policy is within 1e-13/(1 − γ) of optimal on that scale. While the policy still changes, a large
model's values are only brought closer.
"""

from typing import NamedTuple

import numpy as np

from posterity._core.jit import kernel
from posterity._core.loops import alternating, copy_into, fill, largest_size
from posterity.mdp.tabular import Tabular
from posterity.solvers import elimination
from posterity.solvers.bellman import TIE, backup, first_backup
from posterity.solvers.sweeps import sweep

_ROUGH = 0.03
_USUAL_ITERATIONS = 8


class DiscountedPlanner(NamedTuple):
    policy: np.ndarray
    values: np.ndarray
    discount: float

    def solve(self, model: Tabular) -> bool:
        return policy_iteration(model, self.discount, self.policy[0], self.values[0])


def unset_policy(states: int) -> np.ndarray:
    return np.full((1, states), -1, np.int32)


@kernel(inline=True)
def iteration_limit(states: int) -> int:
    """Far more than policy iteration takes: a chain may switch one state at a time."""
    return 1000 + 10 * states


@kernel(allocates=True)
def policy_iteration(
    model: Tabular, discount: float, policy: np.ndarray, values: np.ndarray
) -> bool:
    """Start from `policy` where it is set, and leave the optimal policy and values."""
    states, actions = model.rewards.shape
    ceilings, greedy = np.empty((states, actions)), np.empty(states, np.int32)
    earlier, backed_up = np.empty(states), np.empty(states)
    first_backup(model, ceilings, greedy, values)
    for state in range(states):
        if policy[state] < 0:
            policy[state] = greedy[state]
    fill(earlier, 0.0)

    rise, shrink, last_switched = 0.0, _ROUGH, states
    for iteration in range(iteration_limit(states)):
        envelope = elimination.envelope_of(model, policy)
        swept, _ = sweep(model, policy, discount, envelope, shrink, values, backed_up)
        if not swept:
            if envelope.cells > elimination.MAX_CELLS:
                return False
            factors = elimination.empty_factors(envelope)
            elimination.factorise(model, policy, discount, factors)
            elimination.policy_rewards(model, policy, values)
            elimination.substitute(factors, values)
        rise, changed = backup(
            model, discount, earlier, values, rise, ceilings, policy, greedy, backed_up
        )
        # Sweeps are exact only beside the values that they start from, which may be far larger.
        is_rough = swept and (shrink > 0 or largest_size(earlier) > 4 * largest_size(values))
        if not (changed or is_rough):
            return True
        switched = 0
        for state in range(states):
            switched += policy[state] != greedy[state]
            policy[state] = greedy[state]
        # Falling at this rate, would the number of states that switch be under one next time?
        shrink, last_switched = (
            0.0 if switched * switched < max(last_switched, 1) else _ROUGH,
            switched,
        )
        copy_into(earlier, values)
        copy_into(values, backed_up)
        if iteration >= _USUAL_ITERATIONS and not swept:
            _gauss_seidel_sweep(model, discount, iteration, policy, values)
    return False


@kernel
def _gauss_seidel_sweep(
    model: Tabular, discount: float, lap: int, policy: np.ndarray, values: np.ndarray
) -> None:
    """It improves many states of a long chain, where a backup improves one."""
    states, actions = model.rewards.shape
    tie = TIE * largest_size(values)
    for index in range(states):
        state = alternating(index, states, lap)
        for action in range(actions):
            if model.allowed[state, action]:
                row, earned, leaves = state * actions + action, model.rewards[state, action], 0.0
                start, stop = model.rows.extent(row)
                for position in range(start, stop):
                    successor, probability = model.rows.entry(row, position)
                    if successor != state:
                        earned += discount * probability * values[successor]
                        leaves += probability
                worth = earned / (1 - discount + discount * leaves)
                if worth > values[state] + tie:
                    policy[state], values[state] = action, worth
