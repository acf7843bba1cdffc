"""Policy evaluation, as planners that are given their policy."""

from typing import NamedTuple

import numpy as np

from posterity._core.jit import kernel
from posterity.mdp.tabular import DenseRows, Tabular, empty_rows
from posterity.solvers.planner import Planner


class HorizonEvaluator(NamedTuple):
    policy: np.ndarray  # unused
    values: np.ndarray
    probabilities: np.ndarray  # [stage, s, a]

    def solve(self, model: Tabular) -> bool:
        _backward_evaluation(model, self.probabilities, self.values)
        return True


class ChainEvaluator(NamedTuple):
    """A stationary policy makes a model with one action, which is then solved like any other."""

    policy: np.ndarray
    values: np.ndarray
    probabilities: np.ndarray  # [s, a]
    chain: Tabular
    planner: Planner

    def solve(self, model: Tabular) -> bool:
        _mix(model, self.probabilities, self.chain)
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
def _mix(model: Tabular, probabilities: np.ndarray, chain: Tabular) -> None:
    states, actions = model.rewards.shape
    for state in range(states):
        chain.rows.begin(state)
        chain.rewards[state, 0] = 0.0
        for action in range(actions):
            share, row = probabilities[state, action], state * actions + action
            if share > 0:
                chain.rewards[state, 0] += share * model.rewards[state, action]
                start, stop = model.rows.extent(row)
                for position in range(start, stop):
                    successor, probability = model.rows.entry(row, position)
                    chain.rows.add(state, successor, share * probability)


@kernel
def _backward_evaluation(model: Tabular, probabilities: np.ndarray, values: np.ndarray) -> None:
    states, actions = model.rewards.shape
    for stage in range(len(values) - 2, -1, -1):
        shares = probabilities[min(stage, len(probabilities) - 1)]
        for state in range(states):
            total = 0.0
            for action in range(actions):
                if shares[state, action] > 0:
                    later = model.rows.expect(state * actions + action, values[stage + 1])
                    total += shares[state, action] * (model.rewards[state, action] + later)
            values[stage, state] = total
