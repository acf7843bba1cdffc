"""Discounted policy iteration for models of a few dozen states, which come in batches.

At this size, choosing a method and finding memory would take longer than the arithmetic. So every
policy is evaluated by dense elimination, in arrays that are made once.
"""

from typing import NamedTuple

import numpy as np

from posterity._core.jit import kernel
from posterity._core.loops import copy_into, fill
from posterity.mdp.tabular import Tabular
from posterity.solvers.bellman import backup, first_backup
from posterity.solvers.discounted import iteration_limit, unset_policy

MAX_STATES = 48


class SmallPlanner(NamedTuple):
    policy: np.ndarray
    values: np.ndarray
    discount: float
    ceilings: np.ndarray
    work: np.ndarray  # two rows of values
    system: np.ndarray  # [s]: γP(s, ·), then 1 − γ, then the reward

    def solve(self, model: Tabular) -> bool:
        policy, values, discount = self.policy[0], self.values[0], self.discount
        earlier, backed_up, rise = self.work[0], self.work[1], 0.0
        first_backup(model, self.ceilings, policy, values)
        fill(earlier, 0.0)
        for iteration in range(iteration_limit(len(policy))):
            if iteration > 0:  # one step of value iteration first often finds the best policy
                _write_system(model, policy, discount, self.system)
                _eliminate(self.system, values)
            rise, changed = backup(
                model, discount, earlier, values, rise, self.ceilings, policy, policy, backed_up
            )
            if iteration > 0 and not changed:
                return True
            copy_into(earlier, values)
        return False


def small_planner(discount: float, states: int, actions: int) -> SmallPlanner:
    arrays = np.empty((states, actions)), np.empty((2, states)), np.empty((states, states + 2))
    return SmallPlanner(unset_policy(states), np.zeros((1, states)), discount, *arrays)


@kernel(inline=True)
def _write_system(model: Tabular, policy: np.ndarray, discount: float, system: np.ndarray) -> None:
    states, actions = model.rewards.shape
    for state in range(states):
        fill(system[state], 0.0)
        system[state, states] = 1.0
        if policy[state] >= 0:
            row = state * actions + policy[state]
            start, stop = model.rows.extent(row)
            for position in range(start, stop):
                successor, probability = model.rows.entry(row, position)
                system[state, np.uint64(successor)] += discount * probability
            system[state, states] = 1 - discount
            system[state, states + 1] = model.rewards[state, policy[state]]


@kernel(inline=True)
def _eliminate(system: np.ndarray, values: np.ndarray) -> None:
    """As in `solvers.elimination`, a pivot is the sum of the ways out, so nothing is subtracted."""
    states = len(values)
    for state in range(states):
        own, pivot = system[state], 0.0
        for column in range(np.uint64(state + 1), np.uint64(states + 1)):
            pivot += own[column]
        inverse, columns = 1 / pivot, range(np.uint64(state + 1), np.uint64(states + 2))
        for column in columns:
            own[column] *= inverse
        for later in range(np.uint64(state + 1), np.uint64(states)):
            share = system[later, state]
            if share > 0:
                for column in columns:
                    system[later, column] += share * own[column]
    for state in range(states - 1, -1, -1):
        own = system[state]
        total = own[states + 1]
        for column in range(np.uint64(state + 1), np.uint64(states)):
            total += own[column] * values[column]
        values[state] = total
