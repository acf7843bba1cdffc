"""Planners for models of a few dozen states, of which agents and batches solve very many.

At this size, choosing a method, skipping actions and finding memory would take longer than the
arithmetic. So these planners do all of it, densely, in arrays that are made once.
"""

from typing import NamedTuple

import numpy as np

from posterity._core.jit import kernel
from posterity._core.loops import copy_into, fill
from posterity.mdp.objectives import Horizon
from posterity.mdp.tabular import Tabular
from posterity.solvers.bellman import TIE, backup, first_backup, stage_policy
from posterity.solvers.discounted import iteration_limit, unset_policy

MAX_STATES = 48


class SmallPlanner(NamedTuple):
    """Discounted policy iteration, which evaluates each policy by dense elimination."""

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


class SmallHorizonPlanner(NamedTuple):
    """Backward induction on dense rows, transposed so that every inner loop vectorises.

    The states are padded to a multiple of eight, with more that allow no action.
    """

    policy: np.ndarray
    values: np.ndarray
    discount: float
    arrivals: np.ndarray  # [s', (a, s)]: γP(s' | s, a)
    rewards: np.ndarray  # [(a, s)]
    floors: np.ndarray  # [s]: 0 if it is terminal, and otherwise −∞
    q: np.ndarray  # [(a, s)]
    choices: np.ndarray  # the policy, padded

    def solve(self, model: Tabular) -> bool:
        _small_backward_induction(self, model)
        return True


def small_horizon_planner(horizon: Horizon, states: int, actions: int) -> SmallHorizonPlanner:
    padded = states + -states % 8
    return SmallHorizonPlanner(
        stage_policy(horizon.steps, states, actions),
        np.zeros((horizon.steps + 1, padded)),
        horizon.discount,
        np.zeros((padded, actions * padded)),
        np.full(actions * padded, -np.inf),
        np.zeros(padded),
        np.empty(actions * padded),
        np.empty((horizon.steps, padded), np.int32),
    )


@kernel(vectorise=True)
def _small_backward_induction(planner: SmallHorizonPlanner, model: Tabular) -> None:
    policy, values, discount, arrivals, rewards, floors, q, choices = planner
    (states, actions), padded, largest = model.rewards.shape, len(floors), 0.0
    for state in range(states):
        for action in range(actions):
            if model.allowed[state, action]:
                column, row = np.uint64(action * padded + state), state * actions + action
                rewards[column], floors[state] = model.rewards[state, action], -np.inf
                largest = max(largest, abs(rewards[column]))
                for successor in range(states):
                    arrivals[successor, column] = discount * model.rows.entry(row, successor)[1]
    for stage in range(len(policy) - 1, -1, -1):
        _add_expectations(rewards, arrivals, values[stage + 1], q)
        for first in range(8, padded, 8):
            _add_expectations(q, arrivals[first:], values[stage + 1, first:], q)
        best, chosen, tie = values[stage], choices[stage], TIE * largest * (len(policy) - stage)
        for state in range(padded):
            best[state] = q[state] if q[state] > floors[state] else floors[state]
            chosen[state] = 0 if q[state] > floors[state] else -1
        for action in range(1, actions):
            for state in range(padded):
                worth = q[np.uint64(action * padded + state)]
                wins = worth > best[state] + tie
                chosen[state] = action if wins else chosen[state]
                best[state] = worth if wins else best[state]
    for stage in range(len(policy)):
        for state in range(states):
            policy[stage, state] = choices[stage, state]


@kernel(inline=True, vectorise=True)
def _add_expectations(start: np.ndarray, p: np.ndarray, v: np.ndarray, q: np.ndarray) -> None:
    """q = start + Σ p[k]·v[k], over eight next states."""
    v0, v1, v2, v3, v4, v5, v6, v7 = v[0], v[1], v[2], v[3], v[4], v[5], v[6], v[7]
    for j in range(len(q)):
        low = p[0, j] * v0 + p[1, j] * v1 + p[2, j] * v2 + p[3, j] * v3
        q[j] = start[j] + low + p[4, j] * v4 + p[5, j] * v5 + p[6, j] * v6 + p[7, j] * v7
