"""Discounted reward and finite horizons in a large model.

Policy iteration is Newton's method on the Bellman equation, so each policy need only be evaluated
roughly until the last (Dembo, Eisenstat and Steihaug 1982). It stops as the solver for small models
does: when the values are exact, and no action wins by more than rounding.
"""

import math
from typing import NamedTuple

import numpy as np

from posterity._core.errors import ConvergenceError
from posterity._core.jit import kernel
from posterity.mdp.objectives import Horizon
from posterity.mdp.tabular import Tabular
from posterity.solvers.bellman import TIE, backup_states, first_backup, horizon_planner
from posterity.solvers.large.linear import AHEAD, Equations, Methods, largest, prefetch_row
from posterity.solvers.large.workers import Workers

EXACT_RESIDUAL, EXACT_VALUES = 2e-14, 1e-10  # both relative to the largest value
_ENTRIES_IN_A_BLOCK = 2**19
_ROUGH, _NEARLY_SETTLED = 0.03, 1e-3  # the share of its residual that an evaluation leaves
_FINER = 0.3
_STALE = 100
_TINY = 1e-300


class Answer(NamedTuple):
    """Arrays laid out as a `Planner`'s, and a bound on their error: 0 if they are exact."""

    policy: np.ndarray
    values: np.ndarray
    error_bound: float = 0.0


class Greedy:
    """A policy, which each Bellman backup improves."""

    def __init__(self, model: Tabular, discount: float, workers: Workers) -> None:
        self.model, self.discount, self._workers = model, discount, workers
        states = len(model.rewards)
        self.policy, self.backed_up = np.empty(states, np.int32), np.empty(states)
        self._ceilings, self._earlier = np.empty(model.rewards.shape), np.zeros(states)
        self._rise, self._block = (
            0.0,
            -(-states * _ENTRIES_IN_A_BLOCK // len(model.rows.successors)),
        )
        self._peak = 0.0
        first_backup(model, self._ceilings, self.policy, self.backed_up)

    def improve(self, values: np.ndarray) -> int:
        """Back up `values` into `backed_up`, and count the states whose action changes."""
        self._rise += self.discount * np.subtract(values, self._earlier, out=self._earlier).max()
        self._earlier[:] = values
        self._peak = max(self._peak, abs(self._rise), size := largest(values))
        if self._peak > _STALE * size:  # the ceilings hold the rounding of far larger values
            self._ceilings[self.model.allowed], self._rise, self._peak = np.inf, 0.0, 0.0
        arguments = self.model, self.discount, self._earlier, self._rise, TIE * size
        arrays = self._ceilings, self.policy, self.backed_up
        return sum(self._workers.each_block(len(values), self._block, _backup, *arguments, *arrays))


@kernel
def _backup(
    model: Tabular,
    discount: float,
    values: np.ndarray,
    rise: float,
    tie: float,
    ceilings: np.ndarray,
    policy: np.ndarray,
    backed_up: np.ndarray,
    first: int,
    stop: int,
) -> int:
    """`backup_states`, with the rows that it will want fetched ahead."""
    actions, switched = model.rewards.shape[1], 0
    for state in range(first, stop):
        ahead = min(state + AHEAD, stop - 1)
        if policy[ahead] >= 0:
            prefetch_row(model.rows, ahead * actions + policy[ahead])
        switched += backup_states(
            model,
            discount,
            values,
            rise,
            tie,
            ceilings,
            policy,
            policy,
            backed_up,
            state,
            state + 1,
        )
    return switched


def backward_induction(model: Tabular, horizon: Horizon, workers: Workers) -> Answer:
    """The numbers of `HorizonPlanner`, with each backup shared among the threads."""
    policy, values, *_ = horizon_planner(horizon.steps, horizon.discount, *model.rewards.shape)
    greedy = Greedy(model, horizon.discount, workers)
    for done, stage in enumerate(reversed(range(horizon.steps))):
        if done:
            greedy.improve(values[stage + 1])
        policy[stage], values[stage] = greedy.policy, greedy.backed_up
        workers.report((done + 1) / horizon.steps)
    return Answer(policy, values)


def policy_iteration(
    model: Tabular,
    discount: float,
    start: np.ndarray | None,
    methods: Methods,
    most: int,
    *,
    tolerance: float = 0.0,
    rough: bool = False,
) -> Answer:
    """From the values `start`, in at most `most` iterations.

    With `rough` it stops once the policy has about settled, and certifies nothing.
    """
    greedy, equations = Greedy(model, discount, methods.workers), Equations(model, methods)
    live = np.flatnonzero(greedy.policy >= 0)
    own = live if len(live) < len(greedy.policy) else slice(None)  # which spares some copying
    values = np.zeros(len(greedy.policy)) if start is None else start
    switched = len(values) if start is None else max(greedy.improve(values), 1)
    exact_share = min(EXACT_RESIDUAL, EXACT_VALUES * (1 - discount))
    is_exact, exact_goal, least, idle, before = False, 0.0, np.inf, 0, 0
    for _ in range(most):
        changes, size = greedy.backed_up - values, largest(values)
        low, high = float(changes.min()), float(changes.max())
        # The last goal was set from the values before, which may have been far larger.
        is_solved = is_exact and not switched and exact_goal <= exact_share * size
        if is_solved or max(high, -low) <= exact_share * size:
            return Answer(greedy.policy[None], values[None])
        # MacQueen's (1966) bounds hold both the optimal values and those of the greedy policy.
        if (bound := (discount * (high - low) + 2 * TIE * size) / (1 - discount)) <= tolerance:
            values[own] = greedy.backed_up[own] + discount * (low + high) / (2 - 2 * discount)
            return Answer(greedy.policy[None], values[None], bound)
        if rough and not switched:
            return Answer(greedy.policy[None], values[None], bound)

        # Rough evaluations can diverge, so they grow finer for as long as the residual is no less.
        least, idle = (high - low, 0) if high - low < least else (least, idle + 1)
        methods.workers.report(math.log(least / max(size, least, _TINY) + TIE) / math.log(TIE))
        # Falling at this rate, would only a few states switch next time?
        shrink = _NEARLY_SETTLED if switched**2 < 10 * before else _ROUGH
        goal = shrink * least / 2 * _FINER**idle if switched else 0.0
        if (enough := tolerance * (1 - discount) / 4 - TIE * size) < least / 4:
            goal = max(goal, enough)
        exact_goal = exact_share * max(size, largest(greedy.backed_up)) / 2
        is_exact, before = goal <= exact_goal, switched

        if switched:
            equations.follow(greedy.policy, live, discount)
        current, residual = values[own], changes[own]
        if is_exact:
            rewards = model.rewards[live, greedy.policy[live]]
            current *= rewards.any()  # steps would only ever approach values of 0
            residual = rewards - equations.image(current)
        equations.refine(current, residual, max(goal, exact_goal), verify=is_exact)
        values[own] = current
        switched = greedy.improve(values)
    raise ConvergenceError("The policy did not settle.")
