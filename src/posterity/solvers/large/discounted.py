"""Policy iteration and backward induction in a large model.

Policy iteration is Newton's method on the Bellman equation, so each policy need only be evaluated
roughly until the last (Dembo, Eisenstat and Steihaug 1982). It stops as the solver for small models
does: when the values are exact, and no action wins by more than rounding.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from posterity._core.errors import ConvergenceError
from posterity._core.jit import kernel
from posterity.mdp.objectives import Horizon
from posterity.mdp.tabular import Tabular
from posterity.solvers.average import NEARLY_UNDISCOUNTED
from posterity.solvers.bellman import TIE, backup_states, first_backup, horizon_planner
from posterity.solvers.large.linear import AHEAD, Equations, Methods, largest, prefetch_row
from posterity.solvers.large.ordering import sweep_in_order
from posterity.solvers.large.workers import Workers

EXACT_RESIDUAL, EXACT_VALUES = 2e-14, 1e-10  # both relative to the largest value
_ENTRIES_IN_A_BLOCK = 2**19
_ROUGH, _NEARLY_SETTLED = 0.03, 1e-3  # the share of its residual that an evaluation leaves
_FINER = 0.3
_MOST_IDLE = 10  # steps that leave the residual no less than it has been
_STALE = 100  # times the size of the values
_USUAL_STEPS, _MORE_SWEEPS, _MOST_SWEEPS = 6, 4, 40  # each later step is followed by more sweeps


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


class PolicyIteration:
    """Values and their greedy policy, which each step brings nearer to the optimal ones.

    With no discount, a step is still solved for under one near 1, so that it exists for any policy.

    Args:
        start: the first values, if the states are in `likely_order`. Otherwise they are 0.
    """

    def __init__(
        self, model: Tabular, discount: float, start: np.ndarray | None, methods: Methods
    ) -> None:
        self._model, self.discount, self._workers = model, discount, methods.workers
        self._greedy, self._equations = (
            Greedy(model, discount, self._workers),
            Equations(model, methods),
        )
        self.policy, self._start, self._methods = self._greedy.policy, start, methods
        self._live = np.flatnonzero(self.policy >= 0)
        self.is_closed = len(self._live) == len(self.policy)
        self.values = np.zeros(len(self.policy)) if start is None else start.copy()
        self.switched = len(self.values) if start is None else max(self._greedy.improve(start), 1)
        self._steps = self.idle = self._switched_before = 0
        self._least = np.inf
        self._measure()

    def restarted(self, discount: float) -> "PolicyIteration":
        """Another, from the same start."""
        return PolicyIteration(self._model, discount, self._start, self._methods)

    def _measure(self) -> None:
        """Find the range of the Bellman residual, and the size of the values."""
        self._residual = self._greedy.backed_up - self.values
        self.low, self.high = float(self._residual.min()), float(self._residual.max())
        self.span, self.size = self.high - self.low, largest(self.values)
        self.idle = 0 if self.span < self._least else self.idle + 1
        self._least = min(self._least, self.span)
        share = self._least / (max(self.size, self._least) or 1)
        self._workers.report(math.log(share + TIE) / math.log(TIE))

    def step(self, exact_share: float, enough: float = 0.0) -> bool:
        """Evaluate the policy, improve it, and return whether the evaluation was exact.

        Args:
            exact_share: the residual, relative to the values, at which they are exact.
            enough: a residual that the caller would be content with.
        """
        model, equations, live = self._model, self._equations, self._live
        own = slice(None) if self.is_closed else live  # which spares some copying
        exact_goal = exact_share * max(self.size, largest(self._greedy.backed_up)) / 2
        goal = max(self._rough_goal(), exact_goal, enough if enough < self._least / 4 else 0.0)
        if self.switched:
            discount = self.discount if self.discount < 1 else NEARLY_UNDISCOUNTED
            equations.follow(self.policy, live, discount)
        values, residual, is_exact = self.values[own], self._residual[own], goal == exact_goal
        if is_exact and self.discount < 1:
            rewards = model.rewards[live, self.policy[live]]
            values *= rewards.any()  # steps would only ever approach values of 0
            residual = rewards - equations.image(values)
        is_relative = self.discount == 1 and self.is_closed  # only differences in value matter
        if is_relative:
            residual -= (self.low + self.high) / 2
        equations.refine(values, residual, goal, verify=is_exact)
        self.values[own] = values - values.mean() if is_relative else values

        self._steps, self._switched_before = self._steps + 1, self.switched
        sweeps = min(_MORE_SWEEPS * (self._steps - _USUAL_STEPS), _MOST_SWEEPS)
        if sweeps > 0 and self._start is not None and self.switched:
            self._sweep(sweeps, self._gain() if is_relative else 0.0)
            is_exact = False
        self.switched = self._greedy.improve(self.values)
        self._measure()
        return is_exact and exact_goal <= exact_share * self.size  # the values may have shrunk

    def _rough_goal(self) -> float:
        if not self.switched:
            return 0.0
        # Falling at this rate, would only a few states switch next time?
        shrink = _NEARLY_SETTLED if self.switched**2 < 10 * self._switched_before else _ROUGH
        # Rough evaluations can diverge, so they grow finer for as long as the residual is no less.
        return shrink * self._least / 2 * _FINER**self.idle

    def _sweep(self, sweeps: int, gain: float) -> None:
        """A change of action may spread by one state in a step. Sweeps spread it more cheaply."""
        for _ in range(sweeps):
            self._workers.check()
            sweep_in_order(self._model, self.discount, gain, self.values)

    def _gain(self) -> float:
        """An estimate of the policy's, from r + Ph − h."""
        equations, rewards = self._equations, self._model.rewards[self._live, self.policy]
        falls = equations.image(self.values) - equations.chain.leaks * self.values
        return float(np.median(rewards - falls / NEARLY_UNDISCOUNTED))

    def answer(self, error_bound: float = 0.0) -> Answer:
        return Answer(self.policy[None], self.values[None], error_bound)

    def bounded_answer(self, tolerance: float) -> Answer | None:
        """MacQueen's (1966) bounds hold both the optimal values and those of the greedy policy."""
        discount = self.discount
        bound = (discount * self.span + 2 * TIE * self.size) / (1 - discount)
        if not bound <= tolerance:
            return None
        shift = discount * (self.low + self.high) / 2 / (1 - discount)
        self.values[self._live] = self._greedy.backed_up[self._live] + shift
        return self.answer(bound)


def discounted(iteration: PolicyIteration, tolerance: float, most: int) -> Answer:
    """The optimal values, exactly or to within `tolerance`, in at most `most` steps."""
    discount = iteration.discount
    exact_share = min(EXACT_RESIDUAL, EXACT_VALUES * (1 - discount))
    for _ in range(most):
        if max(iteration.high, -iteration.low) <= exact_share * iteration.size:
            return iteration.answer()
        if answer := iteration.bounded_answer(tolerance):
            return answer
        enough = tolerance * (1 - discount) / 4 - TIE * iteration.size
        if iteration.step(exact_share, enough) and not iteration.switched:
            return iteration.answer()
    raise ConvergenceError("The policy did not settle.")


def settled(
    iteration: PolicyIteration, most: int, is_done: Callable[[PolicyIteration], bool]
) -> PolicyIteration:
    """Step until `is_done` or the policy stays, in at most `most` steps.

    With no discount the steps may cycle, or the values grow without end. Then it begins again under
    a discount near 1, where neither can happen, and returns that iteration.
    """
    growing = 0
    for _ in range(most):
        if iteration.discount == 1 and is_done(iteration):
            return iteration
        size, span = iteration.size, iteration.span
        iteration.step(EXACT_RESIDUAL)
        has_grown = iteration.size - size > 0.1 * span / (1 - NEARLY_UNDISCOUNTED)
        growing = growing + 1 if has_grown else 0
        if iteration.discount == 1 and (growing == 3 or iteration.idle > _MOST_IDLE):
            iteration = iteration.restarted(NEARLY_UNDISCOUNTED)
        elif not iteration.switched and not (iteration.discount == 1 and growing):
            return iteration
    raise ConvergenceError("The policy did not settle.")
