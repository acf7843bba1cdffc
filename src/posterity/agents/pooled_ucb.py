"""Act on an upper confidence bound for each Q-value, with the noise pooled over all pairs.

Pooling lets one agent be quick where nothing is random and patient where much is. Two small
allowances cover what no variance can show: a reward, or a state, that has never yet been seen.
Rewards are measured in widths of their range.

It was the first default, which saved agents and stored runs name. `hierarchical_ucb` has less
regret.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from posterity._core.jit import kernel, portable
from posterity._core.loops import fill
from posterity.agents.learner import Rule
from posterity.agents.spec import CountBasedSpec, require_constants
from posterity.mdp.objectives import checked_objective, discount_of, horizon_of
from posterity.mdp.tabular import empty_rows
from posterity.mdp.task import Task
from posterity.mdp.trajectories import Transition
from posterity.posteriors.counts import (
    CAN_END,
    MEAN,
    SQUARES,
    STEPS,
    VISITS,
    Arrays,
    Counts,
    read_estimate,
)
from posterity.solvers.bellman import stage_policy
from posterity.solvers.optimistic import (
    Bounds,
    Outlook,
    empty_bounds,
    induct_bounds,
    iterate_bounds,
    pooled_variance,
)

_UNIFORM_VARIANCE = 1 / 12


class Constants(NamedTuple):
    """Those of `PooledUCB`, as compiled code takes them."""

    width: float
    neglect: float
    pooling: float
    shrinkage: float
    doubt: float
    doubted_pairs: float
    doubt_growth: float
    frontier: float


class PooledEstimates(NamedTuple):
    """What the bounds are worked out from."""

    counts: Counts
    is_reached: np.ndarray  # [s], even if only as an episode ended
    values: np.ndarray  # of the last plan, from which the next goes on
    bounds: Bounds

    def update(self, transition: Transition) -> bool:
        self.is_reached[transition.state] = self.is_reached[transition.next_state] = True
        return self.counts.update(transition)


class SolveBounds(NamedTuple):
    policy: np.ndarray
    constants: Constants
    lowest: float
    highest: float
    discount: float
    has_horizon: bool
    planned_at: np.ndarray  # one number: planning twice at a step must not move the values on

    def plan(self, posterior: PooledEstimates, rng: np.random.Generator) -> None:
        steps = posterior.counts.totals[STEPS]
        if self.planned_at[0] != steps:
            self.planned_at[0] = steps
            _plan(self, posterior)


@kernel
def _plan(rule: SolveBounds, pooled: PooledEstimates) -> None:
    counts, _, values, bounds = pooled
    steps, discount = counts.totals[STEPS], rule.discount
    # Looking further than this, the agent would chase states that it can hardly ever reach.
    reach = len(values) + math.sqrt(steps)
    if not rule.has_horizon and discount == 1:
        discount = 1 - 1 / reach
    steps_left = discount / (1 - discount) if discount < 1 else np.inf
    if rule.has_horizon:
        steps_left = min(steps_left, len(rule.policy) - 1)
    unseen_worth = min(math.log(steps + 1), steps_left) if _has_unseen_state(pooled) else 0.0
    highest = _refresh(rule, counts, bounds, unseen_worth)
    outlook = Outlook(discount, highest, counts.totals[CAN_END] > 0, 1 / (steps + 1))
    if rule.has_horizon:
        fill(values, 0.0)
        induct_bounds(bounds, outlook, values, rule.policy)
    else:
        iterate_bounds(bounds, outlook, int(reach), values, rule.policy[0])


@portable
def _has_unseen_state(pooled: PooledEstimates) -> bool:
    for state in range(len(pooled.is_reached)):
        if not (pooled.is_reached[state] or pooled.counts.terminal[state]):
            return True
    return False


@kernel(inline=True)
def _count_allowed(allowed: np.ndarray, first: int, stop: int) -> int:
    count = 0
    for state in range(first, stop):
        for action in range(allowed.shape[1]):
            count += allowed[state, action]
    return count


@kernel
def _refresh(rule: SolveBounds, counts: Counts, bounds: Bounds, unseen_worth: float) -> float:
    """Bring `bounds` up to date. Return the highest reward, raised if a mean is above the range."""
    constants, pairs, steps = rule.constants, counts.pairs, counts.totals[STEPS]
    states, actions = len(counts.terminal), counts.actions
    scale = rule.highest - rule.lowest
    best = highest = rule.highest / scale
    pair_count = _count_allowed(bounds.allowed, 0, states)
    noise = pooled_variance(pairs[:, SQUARES], pairs[:, VISITS]) / scale**2
    prior_visits = constants.shrinkage * noise / _UNIFORM_VARIANCE
    doubted = constants.doubted_pairs + constants.doubt_growth * steps
    doubt = constants.doubt * min(doubted / pair_count, 1.0)
    even_share = steps / pair_count
    frontier = constants.frontier / pair_count * unseen_worth

    for state in range(states):
        first, state_visits = state * actions, 0.0
        for pair in range(first, first + actions):
            read_estimate(counts, pair, bounds.estimates)
            bounds.visits[pair] = pairs[pair, VISITS]
            state_visits += pairs[pair, VISITS]
        choices = max(_count_allowed(bounds.allowed, state, state + 1), 1)
        fair_share = 2 * (state_visits / choices + constants.neglect * even_share)
        for pair in range(first, first + actions):
            visits = pairs[pair, VISITS]
            if visits == 0:
                continue
            observed = pairs[pair, MEAN] / scale
            mean = max(_blend(observed, visits, best - 0.5, prior_visits), min(observed, best))
            highest = max(highest, mean)
            squares = pairs[pair, SQUARES] / scale**2 + constants.pooling * noise
            variance = squares / (visits + constants.pooling)
            imagined = doubt * math.log(1 + even_share / visits) ** 2
            bounds.widths[pair] = constants.width * math.log(1 + fair_share / visits)
            bounds.rewards[pair] = _blend(mean, visits, best, imagined) + frontier / visits
            bounds.reward_variances[pair] = variance / (visits + prior_visits)
    return highest


@portable
def _blend(mean: float, visits: float, imagined: float, imagined_visits: float) -> float:
    return mean + (imagined - mean) * imagined_visits / (visits + imagined_visits)


@dataclass(frozen=True, eq=False, kw_only=True)
class PooledUCB(CountBasedSpec):
    """For a pair with n visits at step t, of K pairs in all, in a state of N visits and A actions.

    Attributes:
        width: the bound is z = `width` · ln(1 + 2(N/A + `neglect` · t/K)/n) standard errors up:
            wide for a pair that is passed over and narrow for a favourite, like a Gittins index.
        neglect: the weight of time, without which a state that once looked bad is never revisited.
        pooling: the pooled variance counts as this many of a pair's own visits.
        shrinkage: a low mean reward is raised towards the middle of the range: at 1, as far as a
            uniform prior would raise it. A high one is not lowered, lest it never be tried again.
        doubt: each pair is credited with up to `doubt` · ln²(1 + t/Kn) imagined highest rewards.
        doubted_pairs: that credit is thinned, to add up to only this many pairs' worth at first,
        doubt_growth: and this many more for each step, so that in the end none is thinned.
        frontier: while a state is unseen, the pairs share this many imagined visits to it, each
            worth ln t steps of reward.
    """

    schedule: Any = "quarter"
    width: float = 0.4
    neglect: float = 0.05
    pooling: float = 4.0
    shrinkage: float = 1.0
    doubt: float = 0.0625
    doubted_pairs: float = 10.0
    doubt_growth: float = 0.0005
    frontier: float = 7.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_constants(self, Constants._fields)

    def parts(self, task: Task, counts: Counts, stored: Arrays) -> tuple[PooledEstimates, Rule]:
        constants = Constants(*(float(getattr(self, name)) for name in Constants._fields))
        allowed = task.space.with_end.allowed.copy()
        is_reached, values = counts.visits().sum(axis=1) > 0, np.zeros(len(allowed))
        if stored:
            is_reached[:], values[:] = stored["is_reached"], stored["values"]
            if not np.isfinite(values).all():
                raise ValueError("the values are not finite")
        estimates = empty_rows(allowed.size, len(counts.entries))
        bounds = empty_bounds(estimates, allowed, constants.pooling)
        objective = checked_objective(task.objective)
        horizon = horizon_of(objective)
        rule = SolveBounds(
            stage_policy(max(horizon, 1), *allowed.shape),
            constants,
            *task.reward_range,
            discount_of(objective),
            horizon > 0,
            np.full(1, -1),
        )
        return PooledEstimates(counts, is_reached, values, bounds), rule

    def stored(self, estimates: PooledEstimates) -> Arrays:
        return {"is_reached": estimates.is_reached, "values": estimates.values}
