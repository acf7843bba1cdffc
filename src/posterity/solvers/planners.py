"""The planner for each objective: what agents, batches and posterior draws solve models with.

Policy evaluation is a planner too, which is given its policy.
"""

from typing import NamedTuple, Protocol

import numpy as np

from posterity._core.jit import compiled_protocol, kernel
from posterity._core.loops import copy_rows, fill
from posterity.mdp.objectives import AverageReward, Discounted, Horizon, Objective
from posterity.mdp.tabular import DenseRows, Tabular, empty_rows
from posterity.solvers import small
from posterity.solvers.average import AveragePlanner
from posterity.solvers.bellman import horizon_planner
from posterity.solvers.discounted import DiscountedPlanner, unset_policy
from posterity.solvers.until_terminal import UntilTerminalPlanner


@compiled_protocol
class Planner(Protocol):
    """Solves models of one shape into its own arrays, so that it can be used again and again."""

    @property
    def policy(self) -> np.ndarray:
        """`[stage, s]`, with one stage unless there is a horizon."""

    @property
    def values(self) -> np.ndarray:
        """`values[0]` holds each state's value. The planner says what the other rows hold."""

    def solve(self, model: Tabular) -> bool:
        """Return whether the answer is certified."""


@kernel(inline=True)
def solve_afresh(planner: Planner, model: Tabular, policy: np.ndarray) -> bool:
    """Solve, and copy out the policy. Ties do not depend on the model solved before."""
    fill(planner.policy[0], -1)
    solved = planner.solve(model)
    copy_rows(policy, planner.policy)
    return solved


def planner_for(objective: Objective, states: int, actions: int) -> Planner:
    """A planner that finds an optimal policy in models of this shape."""
    match objective:
        case Horizon(steps, discount):
            return horizon_planner(steps, discount, states, actions)
        case Discounted(discount) if states <= small.MAX_STATES:
            return small.small_planner(discount, states, actions)
        case Discounted(discount):
            return DiscountedPlanner(unset_policy(states), np.zeros((1, states)), discount)
        case AverageReward():
            return AveragePlanner(unset_policy(states), np.zeros((2, states)))
    return UntilTerminalPlanner(unset_policy(states), np.zeros((1, states)))


def evaluator_for(objective: Objective, model: Tabular, probabilities: np.ndarray) -> Planner:
    """A planner that follows `probabilities[stage, s, a]` in models laid out like this one."""
    planner = planner_for(objective, len(model.rewards), 1)
    if isinstance(objective, Horizon):
        return HorizonEvaluator(planner.policy, planner.values, probabilities, objective.discount)
    chain = empty_chain(model)
    return ChainEvaluator(planner.policy, planner.values, probabilities[0], chain, planner)


class HorizonEvaluator(NamedTuple):
    """Backward induction under a policy, which may change with the stage."""

    policy: np.ndarray  # unused
    values: np.ndarray
    probabilities: np.ndarray  # [stage, s, a]
    discount: float

    def solve(self, model: Tabular) -> bool:
        _backward_evaluation(model, self.discount, self.probabilities, self.values)
        return True


class ChainEvaluator(NamedTuple):
    """A stationary policy makes a model with one action, which is then solved like any other."""

    policy: np.ndarray
    values: np.ndarray
    probabilities: np.ndarray  # [s, a]
    chain: Tabular
    planner: Planner

    def solve(self, model: Tabular) -> bool:
        _induced_chain(model, self.probabilities, self.chain)
        return self.planner.solve(self.chain)


def empty_chain(model: Tabular) -> Tabular:
    """Room for any policy's chain in a model laid out like this one."""
    states = len(model.rewards)
    rows = (
        DenseRows(np.empty((states, states)))
        if isinstance(model.rows, DenseRows)
        else empty_rows(states, len(model.rows.successors))
    )
    allowed = np.any(model.allowed, axis=1, keepdims=True)
    allowed.flags.writeable = model.allowed.flags.writeable  # so one compiled solver serves both
    return Tabular(rows, np.empty((states, 1)), allowed)


@kernel
def _induced_chain(model: Tabular, probabilities: np.ndarray, chain: Tabular) -> None:
    states, actions = model.rewards.shape
    for state in range(states):
        chain.rows.begin(state)
        chain.rewards[state, 0] = 0.0
        for action in range(actions):
            weight, row = probabilities[state, action], state * actions + action
            if weight > 0:
                chain.rewards[state, 0] += weight * model.rewards[state, action]
                start, stop = model.rows.extent(row)
                for position in range(start, stop):
                    successor, probability = model.rows.entry(row, position)
                    chain.rows.add(state, successor, weight * probability)


@kernel
def _backward_evaluation(
    model: Tabular, discount: float, probabilities: np.ndarray, values: np.ndarray
) -> None:
    states, actions = model.rewards.shape
    for stage in range(len(values) - 2, -1, -1):
        policy = probabilities[min(stage, len(probabilities) - 1)]
        for state in range(states):
            total = 0.0
            for action in range(actions):
                if policy[state, action] > 0:
                    later = discount * model.rows.expect(
                        state * actions + action, values[stage + 1]
                    )
                    total += policy[state, action] * (model.rewards[state, action] + later)
            values[stage, state] = total
