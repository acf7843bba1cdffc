"""UCRL2 (Jaksch, Ortner and Auer 2010): act optimally for the best model that the data allow."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from posterity._core.errors import InputError, finite_number, one_of
from posterity._core.jit import kernel
from posterity.agents.learner import Rule, planning_discount, require_plan
from posterity.agents.spec import CountBasedSpec
from posterity.mdp.objectives import Horizon, checked_objective, discount_of
from posterity.mdp.tabular import Tabular, empty_rows
from posterity.mdp.task import Task
from posterity.mdp.trajectories import Transition
from posterity.posteriors.counts import CAN_END, MEAN, STEPS, VISITS, Arrays, Counts, read_estimate
from posterity.solvers.discounted import unset_policy
from posterity.solvers.optimistic import OptimisticRows, extended_value_iteration
from posterity.solvers.planners import Planner, planner_for

# Osband, Russo and Van Roy's radius lacks the factor S, and so lacks Jaksch's guarantee.
_RADII = {
    "jaksch": lambda states, actions: (14.0 * states, 2.0 * actions),
    "osband": lambda states, actions: (14.0, 2.0 * states * actions),
}

_WIDEST = 2.0  # the greatest L1 distance between distributions


class Widths(NamedTuple):
    """After n visits by step t, with L = log(t/δ):

    the L1 radius is √(`radius_scale` (L + log `radius_count`)/n), and a mean reward's bonus is
    `reward_width` √(3.5 (L + log 2SA)/n). An untried pair's mean is `lowest_reward`.
    """

    delta: float
    radius_scale: float
    radius_count: float
    reward_width: float
    lowest_reward: float


class ConfidenceSet(NamedTuple):
    """The plausible models, given the counts."""

    counts: Counts
    widths: Widths
    model: Tabular

    def update(self, transition: Transition) -> bool:
        return self.counts.update(transition)


@kernel
def _refresh(plausible: ConfidenceSet) -> bool:
    """Return whether any pair's radius is small enough to rule a distribution out."""
    counts, widths, model = plausible
    estimates, states, actions = model.rows.estimates, len(counts.terminal), counts.actions
    log_time = math.log((counts.totals[STEPS] + 1) / widths.delta)
    radius = math.sqrt(widths.radius_scale * (log_time + math.log(widths.radius_count)))
    bonus = widths.reward_width * math.sqrt(3.5 * (log_time + math.log(2 * states * actions)))
    model.rows.reach[0] = states + counts.totals[CAN_END]
    is_bounded = False
    for state in range(states):
        for action in range(actions):
            pair = state * actions + action
            visits = counts.pairs[pair, VISITS]
            shrink = 1 / math.sqrt(max(visits, 1.0))
            model.rows.radii[pair] = radius * shrink
            mean = counts.pairs[pair, MEAN] if visits else widths.lowest_reward
            model.rewards[state, action] = mean + bonus * shrink
            if radius * shrink < _WIDEST:
                read_estimate(counts, pair, estimates)
                is_bounded = True
            else:
                estimates.begin(pair)
    return is_bounded


class SolveOptimistically(NamedTuple):
    policy: np.ndarray
    planner: Planner

    def plan(self, posterior: ConfidenceSet, rng: np.random.Generator) -> None:
        _refresh(posterior)
        require_plan(self.planner.solve(posterior.model))


class SolveOptimisticallyAhead(NamedTuple):
    """For objectives with no horizon."""

    policy: np.ndarray
    discount: float

    def plan(self, posterior: ConfidenceSet, rng: np.random.Generator) -> None:
        is_bounded, counts = _refresh(posterior), posterior.counts
        discount = planning_discount(self.discount, counts)
        accuracy = posterior.widths.reward_width / math.sqrt(counts.totals[STEPS] + 1)
        if not is_bounded:  # any pair may lead to the best state, so only the rewards differ
            accuracy = math.inf
        require_plan(extended_value_iteration(posterior.model, discount, accuracy, self.policy[0]))


@dataclass(frozen=True, eq=False, kw_only=True)
class UCRL2(CountBasedSpec):
    """`delta` is the probability that the confidence set fails, and `radius` names its formula."""

    delta: float = 0.05
    radius: str = "jaksch"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < finite_number("delta", self.delta) < 1:
            raise InputError(f"delta must be between 0 and 1, not {self.delta}.")
        one_of("radius", self.radius, _RADII)

    def parts(self, task: Task, counts: Counts, stored: Arrays) -> tuple[ConfidenceSet, Rule]:
        states, actions = task.space.shape
        low, high = task.reward_range
        scale, count = one_of("radius", self.radius, _RADII)(states, actions)
        widths = Widths(float(self.delta), scale, count, high - low, low)
        allowed = task.space.with_end.allowed.copy()
        rows = OptimisticRows(
            empty_rows(allowed.size, len(counts.entries)),
            np.zeros(allowed.size),
            np.zeros(1, np.int64),
            np.zeros(1),
        )
        plausible = ConfidenceSet(counts, widths, Tabular(rows, np.zeros(allowed.shape), allowed))
        objective = checked_objective(task.objective)
        if isinstance(objective, Horizon):
            planner = planner_for(objective, *allowed.shape)
            return plausible, SolveOptimistically(planner.policy, planner)
        return plausible, SolveOptimisticallyAhead(unset_policy(states + 1), discount_of(objective))
