"""What an agent asks of a planner, and how far a planner looks."""

import math
from typing import Any, Protocol, runtime_checkable

import numpy as np

from posterity.mdp.continuous import Policy, Simulator
from posterity.mdp.objectives import Objective, discount_of, horizon_of


@runtime_checkable
class SimulationPlanner(Protocol):
    def plan(
        self, model: Simulator, objective: Objective, rng: np.random.Generator, earlier: Any = None
    ) -> Policy:
        """`earlier` is this planner's policy for some other model, which it may start from."""

    def replan(
        self, model: Simulator, objective: Objective, rng: np.random.Generator, earlier: Any
    ) -> Policy:
        """Plan for a model so like that of `earlier` that its work may be reused."""


def plan_index(horizon: int, stage: int, count: int) -> int:
    """Which to follow of `count` plans for 1, 2, … steps left. The last serves for any more."""
    return min(max(horizon - stage, 1), count) - 1 if horizon else count - 1


def steps_that_matter(objective: Objective, neglected: float, most: int) -> int:
    """The horizon, or the steps after which the discount leaves only the share `neglected`."""
    discount = discount_of(objective)
    if discount == 1:
        return min(horizon_of(objective) or most, most)
    return min(math.ceil(math.log(neglected) / math.log(max(discount, neglected))), most)
