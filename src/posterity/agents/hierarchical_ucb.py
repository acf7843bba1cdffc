"""The default agent, which acts on the upper bounds of `agents.hierarchy`.

Here are the allowances for what no variance can show (a reward, move or state never yet seen), and
the choice of how much to plan. `docs/choosing.md` gives the evidence.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from posterity._core.jit import kernel, portable
from posterity._core.loops import copy_into
from posterity.agents.hierarchy import (
    PRIOR_VISITS,
    SPREAD,
    Hierarchy,
    PairSummaries,
    back_up,
    first_actions,
    mean_of,
    sweep,
)
from posterity.agents.learner import ModelLearner, Rule
from posterity.agents.spec import CountBasedSpec, require_constants
from posterity.mdp.objectives import checked_objective, discount_of, horizon_of
from posterity.mdp.task import Task
from posterity.mdp.trajectories import Trajectories, Transition
from posterity.posteriors.counts import (
    CAN_END,
    MEAN,
    NEXT,
    OUTCOME,
    SQUARES,
    STEPS,
    USED,
    VISITS,
    Arrays,
    Counts,
    counts_to_arrays,
    no_counts,
    outcome_of,
)
from posterity.solvers.bellman import stage_policy

_WORK_A_STEP = 8000  # transitions that sweeps may read, on average
# Sweeps stop once the changes in value span less than this, over the steps taken. With no horizon
# it can be coarser, since the next plan goes on from there.
_HORIZON_ACCURACY, _ACCURACY = 10, 150
_DAMPING = 0.9  # so that periodic chains settle
_LEAST_SD = 1e-6  # so that sure rewards have equal shares

# How many visits are imagined; see `_write_allowances`. These were tuned with the options.
_FIRST_DOUBT, _EXTRA_PAIRS = 90, 10
_MOVE_DOUBT = 0.2  # of the doubt about its reward, for a pair that goes somewhere
_NEAR_VISITS = 0.18  # for each outcome seen
_TOP_VISITS, _TOP_GROWTH, _MIDDLE_VISITS = 5, 0.25, 12  # for each unit of a reward's variance
_PRIOR_SURPRISES = 0.25

# Of `Estimates.status`. Stages before FIRST_STAGE share its policy. UNENDED counts the steps since
# the last plan or termination.
LAST_STATE, PLANNED_AT, FIRST_STAGE, CREDIT, REWARD_NOISE, UNENDED = range(6)


class Constants(NamedTuple):
    """Those of `HierarchicalUCB`, as compiled code takes them."""

    width: float
    neglect: float
    pooling: float
    doubt: float
    frontier: float


class Estimates(NamedTuple):
    """What the bounds are worked out from."""

    counts: Counts
    model: Hierarchy
    is_reached: np.ndarray  # [s], even if only as an episode ended
    outcomes: np.ndarray  # [pair]: how many it has had, or 1 if none
    surprises: np.ndarray  # [a]: the outcomes that its pairs have had, beyond the first of each
    status: np.ndarray

    def update(self, transition: Transition) -> bool:
        state, action, reward, next_state, terminated, _ = transition
        counts, used = self.counts, self.counts.totals[USED]
        is_full = counts.update(transition)
        self.is_reached[state] = self.is_reached[next_state] = True
        pair = state * counts.actions + action
        self.outcomes[pair] += counts.totals[USED] - used
        self.surprises[action] += counts.totals[USED] - used
        self.status[LAST_STATE] = state
        self.status[UNENDED] = 0 if terminated else self.status[UNENDED] + 1
        if reward:
            outcome = outcome_of(counts.terminal, next_state, terminated)
            self.model.outcome_rewards[_entry(counts.entries, pair, outcome)] += reward
        return is_full


@portable
def _entry(entries: np.ndarray, pair: int, outcome: int) -> int:
    """Where the counts hold an outcome that the pair has had."""
    entry = pair
    while entries[entry, OUTCOME] != outcome:
        entry = entries[entry, NEXT]
    return entry


class PlanBounds(NamedTuple):
    policy: np.ndarray
    constants: Constants
    top_reward: float  # in widths of the range
    discount: float
    has_horizon: bool
    pair_count: int  # of those allowed

    def plan(self, posterior: Estimates, rng: np.random.Generator) -> None:
        _plan(self, posterior)


@kernel
def _plan(rule: PlanBounds, estimates: Estimates) -> None:
    """Sweep on from the last plan or, if that is more than the steps have paid for, back up."""
    counts, model, status = estimates.counts, estimates.model, estimates.status
    steps = counts.totals[STEPS]
    if status[PLANNED_AT] == steps:  # planning twice at a step must not move the values on
        return
    # Where the prior is worth many visits, one more step changes little.
    prior_visits = mean_of(model.actions[int(status[FIRST_STAGE]), PRIOR_VISITS])
    status[CREDIT] += (steps - status[PLANNED_AT]) * _WORK_A_STEP / (1 + prior_visits)
    unended, status[UNENDED], status[PLANNED_AT] = status[UNENDED], 0, steps
    # Looking further than this, the agent would chase states that it can hardly ever reach.
    reach = len(model.allowed) + math.sqrt(steps)
    discount, can_end = rule.discount, counts.totals[CAN_END] > 0
    if not rule.has_horizon and (discount == 1 or can_end):
        discount = min(discount, 1 - 1 / reach)
    if status[CREDIT] <= 0:
        state, first = int(status[LAST_STATE]), int(status[FIRST_STAGE])
        _write_allowances(rule, estimates, state, state + 1)
        for stage in range(len(rule.policy) - 1, -1, -1):
            if stage >= first:
                rule.policy[stage, state] = back_up(model, stage, discount, state)
            else:
                rule.policy[stage, state] = rule.policy[first, state]
        return

    # The sweeps stay in this function, since each level of calls compiles them again.
    model.frontier[0] = rule.constants.frontier * _unseen_worth(rule, estimates, discount)
    status[REWARD_NOISE] = _pooled_variance(counts.pairs) / model.scale**2
    highest = _write_allowances(rule, estimates, 0, len(counts.terminal))
    cost = counts.totals[USED]
    status[CREDIT] -= cost
    stage, step_size = len(rule.policy) - 1, 1.0 if rule.has_horizon else _DAMPING
    accuracy = (_HORIZON_ACCURACY if rule.has_horizon else _ACCURACY) / (steps + 1)
    if can_end and not rule.has_horizon:
        # A sweep takes only 1 − γ off the stale value of a loop that avoids every ending. An agent
        # in such a loop seldom plans, so the longer it has gone round, the further this plan goes.
        accuracy *= max(1 / max(unended, 1.0), 1 - discount)
    for _ in range(len(rule.policy) if rule.has_horizon else int(reach)):
        span = sweep(model, stage, discount, highest, step_size, rule.policy[stage])
        status[CREDIT] -= cost
        status[FIRST_STAGE] = stage
        if span < accuracy or (status[CREDIT] < 0 and not rule.has_horizon):
            break
        stage = max(stage - 1, 0)
    for earlier in range(stage):
        copy_into(rule.policy[earlier], rule.policy[stage])


@kernel
def _write_allowances(rule: PlanBounds, estimates: Estimates, first: int, stop: int) -> float:
    """For some states. Return the highest reward, raised if a mean is above the range."""
    counts, model, _, outcomes, surprises, status = estimates
    width, neglect, _, doubt, _ = rule.constants
    seen, pairs, steps = counts.pairs, model.pairs, counts.totals[STEPS]
    prior_visits = model.actions[int(status[FIRST_STAGE]), PRIOR_VISITS]
    width *= math.log(steps + 2)
    neglect *= steps / rule.pair_count
    # Among K pairs, each is less likely to be the one that misleads, and all cost more to check.
    first_doubt = doubt * (_FIRST_DOUBT / (rule.pair_count + _EXTRA_PAIRS)) ** 2
    later_doubt = doubt / rule.pair_count
    per_surprise = 1 / (_PRIOR_SURPRISES + mean_of(surprises))
    highest = rule.top_reward
    for state in range(first, stop):
        state_visits, all_sds = 0.0, 0.0
        for action in range(counts.actions):
            if model.allowed[state, action]:
                pair = np.uint64(state * counts.actions + action)
                state_visits += seen[pair, VISITS]
                all_sds += _write_rewards(rule, estimates, pair)
        # Neyman's allocation: a pair's fair share of the visits follows its noise.
        visits_per_sd = 2 * state_visits / all_sds if state_visits else 0.0
        for action in range(counts.actions if state_visits else 0):
            pair = np.uint64(state * counts.actions + action)
            visits, sd, kinds = seen[pair, VISITS], pairs.reward_sds[pair], outcomes[pair]
            per_visit = 1 / max(visits, 1.0)
            passed_over = math.log(1 + (visits_per_sd * sd + neglect) * per_visit)
            wait = math.sqrt(steps * per_visit)  # it has no limit, so no pair is given up for good
            variety = (_PRIOR_SURPRISES + surprises[action]) * per_surprise
            doubted = variety * (first_doubt / kinds**2 + later_doubt * wait)
            pairs.widths[pair], pairs.doubts[pair] = width * passed_over, doubted
            if not visits:
                continue
            mean, count = pairs.rewards[pair], visits + prior_visits[action]
            # A move that has only ever failed is the likeliest to work at last.
            stays = kinds == 1 and counts.entries[pair, OUTCOME] == state
            moves = doubted if stays else _MOVE_DOUBT * doubted
            pairs.best_shares[pair] = moves / (count + moves)
            if surprises[action]:
                # As in a Chinese restaurant process, a pair with many outcomes will have more.
                near = _NEAR_VISITS * passed_over * kinds * surprises[action] * per_surprise
                pairs.near_shares[pair] = near / (count + near)
            tops, lift = doubted, 0.0
            if sd > _LEAST_SD:
                tops += (_TOP_VISITS + _TOP_GROWTH * wait) * sd**2 / (1 + prior_visits[action])
                # A high mean is not lowered to the middle, lest its pair never be tried again.
                middles = _MIDDLE_VISITS * sd**2
                lift = max(rule.top_reward - 0.5 - mean, 0.0) * middles / (visits + middles)
                lift *= visits / count
            shortfall = max(rule.top_reward - mean, 0.0)
            pairs.reward_bonuses[pair] = lift + shortfall * tops / (count + tops)
            highest = max(highest, mean)
    return highest


@kernel(inline=True)
def _write_rewards(rule: PlanBounds, estimates: Estimates, pair: np.uint64) -> float:
    """Summarise a pair's rewards, and return a standard deviation that errs on the high side."""
    seen, pairs, unit = estimates.counts.pairs, estimates.model.pairs, 1 / estimates.model.scale
    visits, pooling = seen[pair, VISITS], rule.constants.pooling
    mean, squares = seen[pair, MEAN] * unit, seen[pair, SQUARES] * unit**2
    variance = (squares + pooling * estimates.status[REWARD_NOISE]) / (visits + pooling)
    if visits:
        # A mean below the range shows noise, even after one visit.
        squares += visits * max(rule.top_reward - 1 - mean, 0.0) ** 2
        variance = max(variance, squares / visits)
    pairs.rewards[pair], pairs.reward_squares[pair] = mean, squares
    pairs.reward_sds[pair] = max(math.sqrt(variance), _LEAST_SD)
    return pairs.reward_sds[pair]


@kernel(inline=True)
def _unseen_worth(rule: PlanBounds, estimates: Estimates, discount: float) -> float:
    """In steps of reward, or 0 if every state has been seen."""
    steps_left = discount / (1 - discount) if discount < 1 else np.inf
    if rule.has_horizon:
        steps_left = min(steps_left, len(rule.policy) - 1)
    for state in range(len(estimates.is_reached)):
        if not (estimates.is_reached[state] or estimates.counts.terminal[state]):
            return min(math.log(estimates.counts.totals[STEPS] + 1), steps_left)
    return 0.0


@kernel(inline=True)
def _pooled_variance(seen: np.ndarray) -> float:
    """Of rewards within pairs, as in an analysis of variance."""
    squares, freedom = 0.0, 0.0
    for pair in range(len(seen)):
        squares, freedom = squares + seen[pair, SQUARES], freedom + max(seen[pair, VISITS] - 1, 0)
    return squares / max(freedom, 1.0)


@dataclass(frozen=True, eq=False, kw_only=True)
class HierarchicalUCB(CountBasedSpec):
    """For a pair with n visits at step t, of K pairs in all.

    M is its fair share of its state's visits, in proportion to the standard deviation of its
    reward.

    Attributes:
        width: the bound is `width` · ln t · ln(1 + (2M + `neglect` · t/K)/n) standard errors up:
            wide for a pair that is passed over and narrow for a favourite, like a Gittins index.
        neglect: the weight of time, without which a state that once looked bad is never revisited.
        pooling: each level of the hierarchy counts as this many members of the level below.
        doubt: in case it only looks certain, a pair with m outcomes is credited with about
            `doubt` · ((90/(m(K + 10)))² + √(t/n)/K) imagined highest rewards, and with fewer moves
            to the best state. Most go to the actions whose outcomes have varied.
        frontier: while a state is unseen, each of those rewards comes with this many imagined
            visits to it, each worth ln t steps of reward.
    """

    schedule: Any = "quarter"
    width: float = 0.022
    neglect: float = 0.1
    pooling: float = 5.0
    doubt: float = 0.14
    frontier: float = 0.25

    def __post_init__(self) -> None:
        super().__post_init__()
        require_constants(self, Constants._fields)
        require_constants(self, ["pooling"], least=0.01)

    def learned_from(self, task: Task, seen: Trajectories | Arrays | None) -> ModelLearner:
        if isinstance(seen, Trajectories):
            self.require_finite_states(task)
            counts = no_counts(task).with_steps(seen)
            entries = _entries(counts, seen.pairs, seen.outcomes)
            sums = np.bincount(entries, seen.rewards, len(counts.entries))
            seen = counts_to_arrays(counts, {"outcome_rewards": sums[_listed_entries(counts)]})
        return super().learned_from(task, seen)

    def parts(self, task: Task, counts: Counts, stored: Arrays) -> tuple[Estimates, Rule]:
        constants = Constants(*(float(getattr(self, name)) for name in Constants._fields))
        objective, allowed = checked_objective(task.objective), task.space.with_end.allowed.copy()
        horizon, (lowest, highest) = horizon_of(objective), task.reward_range
        policy = stage_policy(max(horizon, 1), *allowed.shape)
        model = Hierarchy(
            counts,
            np.zeros(len(counts.entries)),
            PairSummaries(*np.zeros((len(PairSummaries._fields), allowed.size))),
            allowed,
            first_actions(len(policy), counts.actions),
            np.zeros((len(policy), 2)),
            np.zeros((horizon + 1, len(allowed))),
            np.zeros(1),
            np.zeros((4, counts.actions)),
            constants.pooling,
            highest - lowest,
        )
        outcomes = np.bincount(counts.listed()[:, 0], minlength=allowed.size).clip(1)
        surprises = (outcomes - 1).reshape(allowed.shape).sum(axis=0)
        is_reached = counts.visits().sum(axis=1) > 0
        estimates = Estimates(counts, model, is_reached, outcomes, surprises, np.zeros(6))
        estimates.status[PLANNED_AT] = -1
        _restore(estimates, stored)
        top, discount = highest / model.scale, discount_of(objective)
        return estimates, PlanBounds(
            policy, constants, top, discount, horizon > 0, int(allowed.sum())
        )

    def stored(self, estimates: Estimates) -> Arrays:
        sums = estimates.model.outcome_rewards[_listed_entries(estimates.counts)]
        return _plan_arrays(estimates) | {"outcome_rewards": sums}

    def _service_greedy(self, learner: ModelLearner, task: Task) -> ModelLearner:
        model, counts = learner.posterior.model, learner.posterior.counts.with_room()
        sums = np.pad(model.outcome_rewards, (0, len(counts.entries) - len(model.outcome_rewards)))
        model = model._replace(counts=counts, outcome_rewards=sums)
        return learner._replace(posterior=learner.posterior._replace(counts=counts, model=model))


def _entries(counts: Counts, pairs: np.ndarray, outcomes: np.ndarray) -> np.ndarray:
    """`_entry` for many at once."""
    entries, pending = pairs.astype(np.int64), np.arange(len(pairs))
    while len(pending := pending[counts.entries[entries[pending], OUTCOME] != outcomes[pending]]):
        entries[pending] = counts.entries[entries[pending], NEXT]
    return entries


def _listed_entries(counts: Counts) -> np.ndarray:
    """Entries move when counts are loaded, so files follow the order of `Counts.listed`."""
    return _entries(counts, *counts.listed().T[:2])


def _plan_arrays(estimates: Estimates) -> Arrays:
    model = estimates.model
    held = {"actions": model.actions, "tops": model.tops, "values": model.values}
    held |= {"frontier": model.frontier, "is_reached": estimates.is_reached}
    return held | {"status": estimates.status}


def _restore(estimates: Estimates, stored: Arrays) -> None:
    """Compiled code checks no bounds, so what a file holds is checked here."""
    counts, model, status = estimates.counts, estimates.model, estimates.status
    if stored:
        model.outcome_rewards[_listed_entries(counts)] = stored["outcome_rewards"]
    if "status" in stored:
        for name, array in _plan_arrays(estimates).items():
            array[...] = stored[name].reshape(array.shape)
    if not (
        all(np.isfinite(array).all() for array in stored.values())
        and (model.actions[:, [SPREAD, PRIOR_VISITS]] > 0).all()
        and 0 <= status[LAST_STATE] < len(counts.terminal)
        and 0 <= status[FIRST_STAGE] < len(model.tops)
    ):
        raise ValueError("the last plan is not one for this task")
