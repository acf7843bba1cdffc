"""The default agent, which acts on the upper bounds of `agents.hierarchy`.

Here are the allowances for what no variance can show (a reward, or a state, never yet seen), and
the choice of how much to plan. `docs/choosing.md` gives the evidence.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from posterity._core.errors import InputError, finite_number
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
from posterity.agents.spec import CountBasedSpec
from posterity.mdp.objectives import checked_objective, discount_of, horizon_of
from posterity.mdp.task import Task
from posterity.mdp.trajectories import Trajectories, Transition
from posterity.posteriors.counts import (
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
_HORIZON_ACCURACY, _ACCURACY = 10, 40
_DAMPING = 0.9  # so that periodic chains settle
# Beside rewards of variance v, a uniform prior on the range is worth 12v visits to its middle.
# That raises the lowest mean about as far as half as many visits to its top.
_TOP_VISITS = 6
_LEAST_SD = 1e-6  # so that sure rewards have equal shares

# Of `Estimates.status`. Stages before FIRST_STAGE share its policy.
LAST_STATE, PLANNED_AT, FIRST_STAGE, CREDIT, REWARD_NOISE, UNSEEN_WORTH = range(6)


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
    surprises: np.ndarray  # [a]: the outcomes that its pairs have had, beyond the first of each
    status: np.ndarray

    def update(self, transition: Transition) -> bool:
        state, action, reward, next_state, terminated, _ = transition
        counts, used = self.counts, self.counts.totals[USED]
        is_full = counts.update(transition)
        self.is_reached[state] = self.is_reached[next_state] = True
        self.surprises[action] += counts.totals[USED] - used
        self.status[LAST_STATE] = state
        if reward:
            outcome = outcome_of(counts.terminal, next_state, terminated)
            entry = _entry(counts.entries, state * counts.actions + action, outcome)
            self.model.outcome_rewards[entry] += reward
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
    counts, model, _, _, status = estimates
    steps = counts.totals[STEPS]
    if status[PLANNED_AT] == steps:  # planning twice at a step must not move the values on
        return
    # Where the prior is worth many visits, one more step changes little.
    prior_visits = mean_of(model.actions[int(status[FIRST_STAGE]), PRIOR_VISITS])
    status[CREDIT] += (steps - status[PLANNED_AT]) * _WORK_A_STEP / (1 + prior_visits)
    status[PLANNED_AT] = steps
    # Looking further than this, the agent would chase states that it can hardly ever reach.
    reach = len(model.allowed) + math.sqrt(steps)
    discount = 1 - 1 / reach if rule.discount == 1 and not rule.has_horizon else rule.discount
    if status[CREDIT] > 0:
        _sweep_all(rule, estimates, discount, int(reach))
        return
    state, first = int(status[LAST_STATE]), int(status[FIRST_STAGE])
    _write_allowances(rule, estimates, state, state + 1)
    for stage in range(len(rule.policy) - 1, -1, -1):
        if stage >= first:
            rule.policy[stage, state] = back_up(model, stage, discount, state)
        else:
            rule.policy[stage, state] = rule.policy[first, state]


@kernel(inline=True)
def _sweep_all(rule: PlanBounds, estimates: Estimates, discount: float, most_sweeps: int) -> None:
    counts, model, _, _, status = estimates
    steps, cost = counts.totals[STEPS], counts.totals[USED]
    steps_left = discount / (1 - discount) if discount < 1 else np.inf
    if rule.has_horizon:
        steps_left = min(steps_left, len(rule.policy) - 1)
    status[UNSEEN_WORTH] = min(math.log(steps + 1), steps_left) * _has_unseen_state(estimates)
    status[REWARD_NOISE] = _pooled_variance(counts.pairs) / model.scale**2
    highest = _write_allowances(rule, estimates, 0, len(counts.terminal))
    status[CREDIT] -= cost
    stage, step_size = len(rule.policy) - 1, 1.0 if rule.has_horizon else _DAMPING
    accuracy = (_HORIZON_ACCURACY if rule.has_horizon else _ACCURACY) / (steps + 1)
    for _ in range(len(rule.policy) if rule.has_horizon else most_sweeps):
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
    counts, model, _, surprises, status = estimates
    width, neglect, _, doubt, frontier = rule.constants
    seen, pairs, steps = counts.pairs, model.pairs, counts.totals[STEPS]
    prior_visits = model.actions[int(status[FIRST_STAGE]), PRIOR_VISITS]
    doubt *= math.sqrt(steps + 1) / rule.pair_count
    frontier *= status[UNSEEN_WORTH] / rule.pair_count
    usual_surprises = 1 + mean_of(surprises)
    neglect *= steps / rule.pair_count
    highest = rule.top_reward
    for state in range(first, stop):
        state_visits, all_sds = 0.0, 0.0
        for action in range(counts.actions):
            if model.allowed[state, action]:
                pair = np.uint64(state * counts.actions + action)
                state_visits += seen[pair, VISITS]
                all_sds += _write_rewards(rule, estimates, pair)
        for action in range(counts.actions if state_visits else 0):
            pair = np.uint64(state * counts.actions + action)
            visits, sd = max(seen[pair, VISITS], 1.0), pairs.reward_sds[pair]
            # Neyman's allocation: a pair's fair share of the visits follows its noise.
            due = 2 * state_visits * sd / all_sds + neglect
            pairs.widths[pair] = width * math.log(1 + due / visits)
            variety = (1 + surprises[action]) / usual_surprises
            pairs.frontiers[pair] = frontier * variety
            pairs.imagined[pair] = doubt * (1 + variety) / 2 / math.sqrt(visits)
            if seen[pair, VISITS]:
                pairs.imagined[pair] += _TOP_VISITS * sd**2 / (1 + prior_visits[action])
                highest = max(highest, pairs.rewards[pair])
    return highest


@kernel(inline=True)
def _write_rewards(rule: PlanBounds, estimates: Estimates, pair: np.uint64) -> float:
    """Summarise a pair's rewards, and return a standard deviation that errs on the high side."""
    seen, pairs, scale = estimates.counts.pairs, estimates.model.pairs, estimates.model.scale
    visits, pooling = seen[pair, VISITS], rule.constants.pooling
    mean, squares = seen[pair, MEAN] / scale, seen[pair, SQUARES] / scale**2
    variance = (squares + pooling * estimates.status[REWARD_NOISE]) / (visits + pooling)
    if visits:
        # A mean below the range shows noise, even after one visit.
        squares += visits * max(rule.top_reward - 1 - mean, 0.0) ** 2
        variance = max(variance, squares / visits)
    pairs.rewards[pair], pairs.reward_squares[pair] = mean, squares
    pairs.shortfalls[pair] = max(rule.top_reward - mean, 0.0)
    pairs.reward_sds[pair] = max(math.sqrt(variance), _LEAST_SD)
    return pairs.reward_sds[pair]


@kernel(inline=True)
def _has_unseen_state(estimates: Estimates) -> bool:
    for state in range(len(estimates.is_reached)):
        if not (estimates.is_reached[state] or estimates.counts.terminal[state]):
            return True
    return False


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
        width: the bound is `width` · ln(1 + (2M + `neglect` · t/K)/n) standard errors up: wide for
            a pair that is passed over and narrow for a favourite, like a Gittins index.
        neglect: the weight of time, without which a state that once looked bad is never revisited.
        pooling: each level of the hierarchy counts as this many members of the level below.
        doubt: each pair is credited with `doubt` · √(t/n)/K imagined highest rewards, in case its
            reward only looks certain. Half of them are shared out as `frontier`'s are.
        frontier: while a state is unseen, the pairs share this many imagined visits to it, each
            worth ln t steps of reward. Most go to the actions whose outcomes have varied.
    """

    schedule: Any = "quarter"
    width: float = 0.4
    neglect: float = 0.08
    pooling: float = 6.0
    doubt: float = 0.35
    frontier: float = 7.0

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in Constants._fields:
            value, least = getattr(self, name), 0.01 if name == "pooling" else 0
            if not least <= finite_number(name, value) <= 1e6:
                raise InputError(f"{name} must be from {least} to a million, not {value}.")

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
            np.zeros(len(policy)),
            np.zeros((horizon + 1, len(allowed))),
            np.zeros((4, counts.actions)),
            constants.pooling,
            highest - lowest,
        )
        visits, actions = counts.visits(), counts.listed()[:, 0] % counts.actions
        surprises = np.bincount(actions, minlength=counts.actions) - (visits > 0).sum(axis=0)
        estimates = Estimates(counts, model, visits.sum(axis=1) > 0, surprises, np.zeros(6))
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
    held = {"actions": model.actions, "caps": model.caps, "values": model.values}
    return held | {"is_reached": estimates.is_reached, "status": estimates.status}


def _restore(estimates: Estimates, stored: Arrays) -> None:
    """Compiled code checks no bounds, so what a file holds is checked here."""
    counts, model, _, _, status = estimates
    if stored:
        model.outcome_rewards[_listed_entries(counts)] = stored["outcome_rewards"]
    if "status" in stored:
        for name, array in _plan_arrays(estimates).items():
            array[...] = stored[name].reshape(array.shape)
    if not (
        all(np.isfinite(array).all() for array in stored.values())
        and (model.actions[:, [SPREAD, PRIOR_VISITS]] > 0).all()
        and 0 <= status[LAST_STATE] < len(counts.terminal)
        and 0 <= status[FIRST_STAGE] < len(model.caps)
    ):
        raise ValueError("the last plan is not one for this task")
