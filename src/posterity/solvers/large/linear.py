"""Solve the linear equations of a policy's chain, by the cheapest method that makes headway.

A method only proposes steps. The residual is then worked out from the chain itself, and it alone
decides when to stop.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from posterity._core.errors import ConvergenceError
from posterity._core.jit import kernel
from posterity._core.prefetch import prefetch
from posterity.mdp.tabular import SparseRows, Tabular
from posterity.solvers.large.iterative import (
    BLOCK,
    Chain,
    GaussSeidel,
    Krylov,
    Preconditioner,
    Unpreconditioned,
    multiply,
    with_room,
)
from posterity.solvers.large.multigrid import Factorised, Multigrid
from posterity.solvers.large.workers import Workers


class Method(IntEnum):
    """From the cheapest to the surest."""

    UNPRECONDITIONED = 0
    GAUSS_SEIDEL = 1
    MULTIGRID = 2
    LONG_MULTIGRID = 3  # more Krylov steps, for a chain with sets of states that are hard to leave
    FACTORISATION = 4


AHEAD = 12  # states, for `prefetch_row`
_STEPS, _LONG_STEPS = 8, 32  # in a round
# A method is given up when a round leaves over this share of the residual, or for the last resort
# when several do.
_HEADWAY = {Method.UNPRECONDITIONED: 0.05, Method.GAUSS_SEIDEL: 0.15}
_USUAL_HEADWAY = 1 / 3
_LAST_HEADWAY, _LAST_ROUNDS = 0.8, 5
_STUCK = 0.5  # if unpreconditioned steps leave this share, sweeps are not worth trying


@dataclass
class Methods:
    """The method to start from, which one chain passes on to the next, and the last to try."""

    workers: Workers
    first: Method
    last: Method


def chain_of(
    model: Tabular,
    policy: np.ndarray,
    states: np.ndarray,
    discount: float,
    spare: SparseRows | None = None,
) -> Chain:
    """The chain among `states`, which are in rising order. A move to any other is a leak."""
    places = np.empty(0, np.int32)  # if all states are there
    if len(states) < len(policy):
        places = np.full(len(policy), -1, np.int32)
        places[states] = np.arange(len(states), dtype=np.int32)
    moves = with_room(spare, len(states), _count_entries(model, policy, states))
    chain = Chain(moves, np.empty(len(states)))
    _copy_moves(model, policy, states, places, discount, chain)
    return chain


class Equations:
    """Ax = b, for the chain that it last followed and any b. Each reuses the memory of the last."""

    def __init__(self, model: Tabular, methods: Methods) -> None:
        self._model, self._methods, self._workers = model, methods, methods.workers
        self.chain = Chain(with_room(None, 0, 0), np.empty(0))
        self._krylov = Krylov(0, 0)
        self._sweeps: GaussSeidel | None = None
        self._preconditioner: Preconditioner | None = None

    def follow(self, policy: np.ndarray, states: np.ndarray, discount: float) -> None:
        """Take up the chain of `policy` among `states`."""
        self.chain = chain_of(self._model, policy, states, discount, self.chain.moves)
        self._method, self._preconditioner = self._methods.first, None

    def image(self, values: np.ndarray) -> np.ndarray:
        """Ax."""
        image = np.empty(len(values))
        self._workers.each_block(len(values), BLOCK, multiply, self.chain, values, image)
        return image

    def refine(
        self, values: np.ndarray, residual: np.ndarray, goal: float, *, verify: bool = True
    ) -> None:
        """Improve `values`, whose `residual` is given and used up, until none is over `goal`.

        The residual follows the steps, so it can fall below the rounding of the values. Without
        `verify`, the Krylov method's word is taken for the last round.
        """

        def take(step: np.ndarray, claims_success: bool) -> None:
            np.add(values, step, out=values)
            if claims_success and not verify:
                residual[:] = 0
            else:
                np.subtract(residual, self.image(step), out=residual)

        self.reduce(residual, goal, take)

    def reduce(
        self, residual: np.ndarray, goal: float, take: Callable[[np.ndarray, bool], None]
    ) -> None:
        """Offer steps to `take`, which must update `residual`, until none of it is over `goal`."""
        step, best, idle = np.empty(len(residual)), _spread(residual), 0.0
        if largest(residual) <= goal:
            return
        while True:
            steps = _LONG_STEPS if self._method == Method.LONG_MULTIGRID else _STEPS
            if self._krylov.shape != (len(residual), steps):
                self._krylov = Krylov(len(residual), steps)
            count = self._krylov.solve(self.chain, self._built(), residual.copy(), step, 0.9 * goal)
            if np.isfinite(step.sum()):
                take(step, count < steps)
            if largest(residual) <= goal:
                return
            size, (headway, rounds) = _spread(residual), self._patience()
            if size < headway * best:
                best, idle = size, 0
                continue
            idle += 1 if count == steps else 0.5  # a short round was near the goal
            if idle >= rounds:
                self._escalate(size > _STUCK * best)
                best, idle = size, 0

    def _patience(self) -> tuple[float, int]:
        if self._method == self._methods.last >= Method.MULTIGRID:
            return _LAST_HEADWAY, _LAST_ROUNDS
        return _HEADWAY.get(self._method, _USUAL_HEADWAY), 1

    def _built(self) -> Preconditioner:
        if self._preconditioner is not None:
            return self._preconditioner
        if self._method == Method.UNPRECONDITIONED:
            self._preconditioner = Unpreconditioned(self.chain, self._workers)
        elif self._method == Method.FACTORISATION:
            self._preconditioner = Factorised(self.chain)
        else:
            self._sweeps = sweeps = GaussSeidel(self.chain, self._workers, self._sweeps)
            self._preconditioner = Multigrid(sweeps) if self._method >= Method.MULTIGRID else sweeps
        return self._preconditioner

    def _escalate(self, is_stuck: bool) -> None:
        following = max(self._method + 1, Method.MULTIGRID if is_stuck else 0)
        if following > self._methods.last:
            raise ConvergenceError("The residual stopped falling.")
        self._method = Method(following)
        if self._method != Method.LONG_MULTIGRID:
            self._preconditioner = None
        # What only the surer methods can solve is usually the chain of a poor, early policy.
        self._methods.first = min(self._method, Method.MULTIGRID)


def largest(vector: np.ndarray) -> float:
    """The largest absolute value."""
    return float(max(vector.max(initial=0), -vector.min(initial=0)))


def _spread(residual: np.ndarray) -> float:
    """The size of what is left of a residual once its constant part, which is easy, has gone."""
    return math.sqrt(max(residual @ residual - residual.sum() ** 2 / (len(residual) + 1), 0))


@kernel(inline=True)
def prefetch_row(rows: SparseRows, row: int) -> None:
    """A policy's rows lie far apart in a model, so each would otherwise be waited for."""
    start, stop = rows.extent(row)
    for position in range(start, min(stop + 7, start + 32), 8):
        prefetch(rows.successors, position)
        prefetch(rows.probabilities, position)


@kernel
def _count_entries(model: Tabular, policy: np.ndarray, states: np.ndarray) -> int:
    count = 0
    for state in states:
        start, stop = model.rows.extent(state * model.rewards.shape[1] + policy[state])
        count += stop - start
    return count


@kernel
def _copy_moves(
    model: Tabular,
    policy: np.ndarray,
    states: np.ndarray,
    places: np.ndarray,
    discount: float,
    chain: Chain,
) -> None:
    rows, moves, used = model.rows, chain.moves, np.uint64(0)
    is_whole = len(places) == 0
    for place in range(len(states)):
        ahead = states[min(place + AHEAD, len(states) - 1)]
        prefetch_row(rows, ahead * model.rewards.shape[1] + policy[ahead])
        state, leak = states[place], 0.0
        start, stop = rows.extent(state * model.rewards.shape[1] + policy[state])
        for position in range(np.uint64(start), np.uint64(stop)):
            successor, probability = rows.successors[position], rows.probabilities[position]
            target = np.int32(successor) if is_whole else places[successor]
            moves.successors[used], moves.probabilities[used] = target, discount * probability
            used += np.uint64((target >= 0) & (target != place))
            if target < 0:
                leak += probability
        moves.offsets[place + 1], chain.leaks[place] = used, 1 - discount + discount * leak
