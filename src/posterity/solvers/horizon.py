"""Finite horizon: backward induction, V_t = max_a r + P V_{t+1} from V_H = 0."""

from typing import NamedTuple

import numpy as np

from posterity._core.errors import whole_number
from posterity._core.jit import kernel
from posterity.mdp.tabular import Tabular
from posterity.solvers.bellman import backup, first_backup

MAX_STAGE_PAIRS = 500_000_000


class HorizonPlanner(NamedTuple):
    policy: np.ndarray
    values: np.ndarray  # [stage, s], and a last row of zeros
    ceilings: np.ndarray

    def solve(self, model: Tabular) -> bool:
        _backward_induction(model, self.policy, self.values, self.ceilings)
        return True


def stage_policy(horizon: int, states: int, actions: int) -> np.ndarray:
    whole_number("Horizon × states × actions", horizon * states * actions, most=MAX_STAGE_PAIRS)
    return np.zeros((horizon, states), np.int32)


def horizon_planner(horizon: int, states: int, actions: int) -> HorizonPlanner:
    return HorizonPlanner(
        stage_policy(horizon, states, actions),
        np.zeros((horizon + 1, states)),
        np.empty((states, actions)),
    )


@kernel
def _backward_induction(
    model: Tabular, policy: np.ndarray, values: np.ndarray, ceilings: np.ndarray
) -> None:
    last = len(policy) - 1
    first_backup(model, ceilings, policy[last], values[last])
    rise = 0.0
    for stage in range(last - 1, -1, -1):
        rise, _ = backup(
            model,
            1.0,
            values[stage + 2],
            values[stage + 1],
            rise,
            ceilings,
            policy[stage + 1],
            policy[stage],
            values[stage],
        )
