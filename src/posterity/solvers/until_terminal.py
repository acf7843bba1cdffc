"""Total reward until a terminal state, where some policies may never end.

The total is the bias where the gain is 0, and ±∞ where it is not, so this is average-reward policy
iteration. That never lowers a total, but nor does it enter a loop whose gain only ties. So the
first policy stays in a loop of zero reward wherever it can, and elsewhere leads to such a loop or
to a terminal state. With no negative reward any first policy will do, so it is the best under a
discount near 1.
"""

from typing import NamedTuple

import numpy as np

from posterity._core.jit import kernel
from posterity._core.loops import alternating, fill
from posterity.mdp.tabular import Tabular
from posterity.solvers.average import NEARLY_UNDISCOUNTED, gain_and_bias, multichain_iteration
from posterity.solvers.discounted import policy_iteration


class UntilTerminalPlanner(NamedTuple):
    policy: np.ndarray
    values: np.ndarray  # NaN where rewards go on for ever and cancel, so that no total exists

    def solve(self, model: Tabular) -> bool:
        return _maximise_total(model, self.policy[0], self.values[0])


@kernel(allocates=True)
def _maximise_total(model: Tabular, policy: np.ndarray, totals: np.ndarray) -> bool:
    states, actions = model.rewards.shape
    gains, covered = np.empty(states), np.empty(states)
    starts_anywhere = actions > 1 and _has_no_negative_reward(model)
    if not (starts_anywhere and policy_iteration(model, NEARLY_UNDISCOUNTED, policy, totals)):
        stay_in_free_loops(model, policy, covered)
        extend_to_predecessors(model, policy, covered)
    ended, _ = multichain_iteration(model, policy, gains, totals)
    if not ended:
        return False

    sizes, has_gains, has_losses = np.empty((states, actions)), False, False
    for state in range(states):
        if gains[state] != 0:
            totals[state] = gains[state] * np.inf
        if policy[state] >= 0:
            reward = model.rewards[state, policy[state]]
            sizes[state, policy[state]] = abs(reward)
            has_gains, has_losses = has_gains or reward > 0, has_losses or reward < 0
    if has_gains and has_losses:
        if not gain_and_bias(Tabular(model.rows, sizes, model.allowed), policy, gains, covered)[1]:
            return False
        for state in range(states):
            if gains[state] > 0 and np.isfinite(totals[state]):
                totals[state] = np.nan
    return True


@kernel
def _has_no_negative_reward(model: Tabular) -> bool:
    states, actions = model.rewards.shape
    for state in range(states):
        for action in range(actions):
            if model.allowed[state, action] and model.rewards[state, action] < 0:
                return False
    return True


@kernel
def stay_in_free_loops(model: Tabular, policy: np.ndarray, covered: np.ndarray) -> None:
    """Mark with 1 the largest set that actions of zero reward never leave, and choose those."""
    states, actions = model.rewards.shape
    excluded = covered  # until the end, the mask is its complement
    fill(excluded, 0.0)
    lap, shrank = 0, True
    while shrank:
        shrank = False
        for index in range(states):
            state = alternating(index, states, lap)
            if excluded[state]:
                continue
            policy[state], acts = -1, False
            for action in range(actions):
                if model.allowed[state, action]:
                    acts, free = True, model.rewards[state, action] == 0
                    if free and model.rows.expect(state * actions + action, excluded) == 0:
                        policy[state] = action
                        break
            if acts and policy[state] < 0:
                excluded[state], shrank = 1.0, True
        lap += 1
    for state in range(states):
        covered[state] = 1.0 - excluded[state]


@kernel
def extend_to_predecessors(model: Tabular, policy: np.ndarray, covered: np.ndarray) -> None:
    """Grow the `covered` set, giving each new state the action most likely to enter it."""
    states, actions = model.rewards.shape
    lap, grew = 0, True
    while grew:
        grew = False
        for index in range(states):
            state = alternating(index, states, lap)
            if covered[state]:
                continue
            best = -1.0
            for action in range(actions):
                if model.allowed[state, action]:
                    probability = model.rows.expect(state * actions + action, covered)
                    if probability > best:
                        best, policy[state] = probability, action
            if best > 0:
                covered[state], grew = 1.0, True
        lap += 1
