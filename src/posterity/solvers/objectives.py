"""The planner that serves each objective."""

import numpy as np

from posterity.mdp.objectives import AverageReward, Discounted, Horizon, Objective
from posterity.mdp.tabular import Tabular
from posterity.solvers.average import AveragePlanner
from posterity.solvers.discounted import DiscountedPlanner, unset_policy
from posterity.solvers.fixed_policy import ChainEvaluator, HorizonEvaluator, empty_chain
from posterity.solvers.horizon import horizon_planner
from posterity.solvers.planner import Planner
from posterity.solvers.until_terminal import UntilTerminalPlanner


def planner_for(objective: Objective, states: int, actions: int) -> Planner:
    match objective:
        case Horizon(steps):
            return horizon_planner(steps, states, actions)
        case Discounted(discount):
            return DiscountedPlanner(unset_policy(states), np.zeros((1, states)), discount)
        case AverageReward():
            return AveragePlanner(unset_policy(states), np.zeros((2, states)))
    return UntilTerminalPlanner(unset_policy(states), np.zeros((1, states)))


def evaluator_for(objective: Objective, model: Tabular, probabilities: np.ndarray) -> Planner:
    """A planner that follows `probabilities[stage, s, a]` in models laid out like this one."""
    planner = planner_for(objective, len(model.rewards), 1)
    if isinstance(objective, Horizon):
        return HorizonEvaluator(planner.policy, planner.values, probabilities)
    chain = empty_chain(model)
    return ChainEvaluator(planner.policy, planner.values, probabilities[0], chain, planner)
