"""What every exact solver offers to agents, batches and posterior draws."""

from typing import Protocol

import numpy as np

from posterity._core.jit import compiled_protocol, kernel
from posterity._core.loops import copy_rows, fill
from posterity.mdp.tabular import Tabular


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
