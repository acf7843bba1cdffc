"""A Markov chain's linear equations, and sweeps and Krylov steps towards their solution."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from scipy import sparse

from posterity._core.jit import kernel
from posterity._core.loops import fill
from posterity.mdp.tabular import SparseRows, empty_rows
from posterity.solvers.large.workers import Workers

BLOCK = 2**15  # states
_SWEEP_BLOCK = 2**18  # a sweep reads older values outside its block, so blocks can run at once
_SAMPLE = 500  # states


class Chain(NamedTuple):
    """The matrix A with (Ax)(s) = leak(s) x(s) + Σ p(s, s') (x(s) − x(s')).

    For a policy, A is I − γP. Written so, a tiny leak is not lost in a difference from 1.
    """

    moves: SparseRows  # p, between different states. Its arrays may have room to spare.
    leaks: np.ndarray

    @property
    def entries(self) -> int:
        return int(self.moves.offsets[-1])

    def graph(self) -> sparse.csr_array:
        """p, in the same memory."""
        offsets, successors, probabilities = self.moves
        parts = probabilities[: self.entries], successors[: self.entries].view(np.int32)
        shape = len(self.leaks), len(self.leaks)
        return sparse.csr_array((*parts, offsets.astype(np.int32)), shape)


class Preconditioner(Protocol):
    def apply(self, residual: np.ndarray, step: np.ndarray, image: np.ndarray) -> None:
        """Write a `step` near A⁻¹ `residual`, and its `image` under A."""


def with_room(rows: SparseRows | None, states: int, entries: int) -> SparseRows:
    """`rows` if they are large enough, since fresh memory is slow to touch, and else new ones."""
    if rows is None or len(rows.successors) <= entries:
        return empty_rows(states, entries + entries // 4 + 1)
    return rows._replace(offsets=np.zeros(states + 1, np.int64))


class Unpreconditioned:
    """The residual as it is, which is the step of value iteration."""

    def __init__(self, chain: Chain, workers: Workers) -> None:
        self._chain, self._workers = chain, workers

    def apply(self, residual: np.ndarray, step: np.ndarray, image: np.ndarray) -> None:
        step[:] = residual
        self._workers.each_block(len(step), BLOCK, multiply, self._chain, step, image)


@kernel
def multiply(chain: Chain, values: np.ndarray, image: np.ndarray, first: int, stop: int) -> None:
    """Write Ax from the differences between values, which keep their digits however large x is."""
    offsets, successors, probabilities = chain.moves
    for state in range(np.uint64(first), np.uint64(stop)):
        value, total = values[state], 0.0
        for position in range(np.uint64(offsets[state]), np.uint64(offsets[1:][state])):
            total += probabilities[position] * (value - values[successors[position]])
        image[state] = total + chain.leaks[state] * value


class _Split(NamedTuple):
    """A = D − F − S, where a sweep has fresh values for the moves of F and stale ones for S."""

    fresh: SparseRows
    stale: SparseRows
    inverses: np.ndarray  # of D
    is_ascending: bool


class GaussSeidel:
    """Sweeps in whichever direction meets more successors before their states.

    It takes over the memory of `earlier`, if that is given.
    """

    def __init__(
        self, chain: Chain, workers: Workers, earlier: "GaussSeidel | None" = None
    ) -> None:
        self.chain, self.workers, states = chain, workers, len(chain.leaks)
        self.is_ascending = _mostly_descends(chain.moves)
        spare = earlier._split[:2] if earlier else (None, None)
        fresh, stale = (with_room(rows, states, chain.entries) for rows in spare)
        self._split: _Split = _Split(fresh, stale, np.empty(states), self.is_ascending)
        _split_moves(chain, self._split)

    def apply(self, residual: np.ndarray, step: np.ndarray, image: np.ndarray) -> None:
        self._run(_SWEEP_BLOCK, _sweep_from_zero, residual, step)
        self._run(BLOCK, _subtract_stale, residual, step, image)

    def apply_from(
        self, start: np.ndarray, right: np.ndarray, values: np.ndarray, image: np.ndarray
    ) -> None:
        """Write the `values` after one sweep from `start`, and their `image` under A."""
        self._run(_SWEEP_BLOCK, _sweep, start, right, values, image)
        self._run(BLOCK, _subtract_stale, image, values, image)

    def _run(self, block: int, function: Callable[..., None], *arrays: np.ndarray) -> None:
        self.workers.each_block(len(self.chain.leaks), block, function, self._split, *arrays)


@kernel
def _mostly_descends(moves: SparseRows) -> bool:
    """Whether a sample of the states move more to lower numbers than to higher."""
    states, balance = len(moves.offsets) - 1, 0.0
    for state in range(0, states, states // _SAMPLE | 1):
        for position in range(moves.offsets[state], moves.offsets[state + 1]):
            successor, probability = moves.entry(state, position)
            balance += probability if successor < state else -probability
    return balance >= 0


@kernel
def _split_moves(chain: Chain, split: _Split) -> None:
    offsets, successors, probabilities = chain.moves
    fresh, stale, inverses, is_ascending = split
    fresh_count = stale_count = np.uint64(0)
    for state in range(len(inverses)):
        first, total = state - state % _SWEEP_BLOCK, chain.leaks[state]
        low, high = (first, state) if is_ascending else (state, first + _SWEEP_BLOCK)
        for position in range(np.uint64(offsets[state]), np.uint64(offsets[state + 1])):
            successor, probability = successors[position], probabilities[position]
            # Writing to both spares a branch that could not be predicted.
            fresh.successors[fresh_count] = stale.successors[stale_count] = successor
            fresh.probabilities[fresh_count] = stale.probabilities[stale_count] = probability
            is_fresh = (successor >= low) & (successor < high)
            fresh_count += np.uint64(is_fresh)
            stale_count += np.uint64(not is_fresh)
            total += probability
        fresh.offsets[state + 1], stale.offsets[state + 1] = fresh_count, stale_count
        inverses[state] = 1 / total


@kernel
def _sweep_from_zero(
    split: _Split, right: np.ndarray, values: np.ndarray, first: int, stop: int
) -> None:
    for index in range(first, stop):
        state = max(index if split.is_ascending else first + stop - 1 - index, 0)
        values[state] = (right[state] + split.fresh.expect(state, values)) * split.inverses[state]


@kernel
def _sweep(
    split: _Split,
    start: np.ndarray,
    right: np.ndarray,
    values: np.ndarray,
    known: np.ndarray,
    first: int,
    stop: int,
) -> None:
    """Solve (D − F) `values` = `right` + S `start`, and leave that side in `known`."""
    for index in range(first, stop):
        state = max(index if split.is_ascending else first + stop - 1 - index, 0)
        known[state] = total = right[state] + split.stale.expect(state, start)
        values[state] = (total + split.fresh.expect(state, values)) * split.inverses[state]


@kernel
def _subtract_stale(
    split: _Split, known: np.ndarray, values: np.ndarray, image: np.ndarray, first: int, stop: int
) -> None:
    """From `known`, which is (D − F) `values`, write A `values`."""
    for state in range(max(first, 0), stop):
        image[state] = known[state] - split.stale.expect(state, values)


class Krylov:
    """The combination of a few preconditioned steps that leaves the least residual.

    It is the generalised conjugate residual method (Eisenstat, Elman and Schultz 1983), which lets
    the preconditioner vary. A constant is always among the steps, since a chain with little leak is
    slowest to lose that error.
    """

    def __init__(self, states: int, steps: int) -> None:
        self.shape = states, steps
        self._steps, self._images = np.empty((2, 1 + steps, states))
        self._steps[0] = 1

    def solve(
        self,
        chain: Chain,
        preconditioner: Preconditioner,
        residual: np.ndarray,
        solution: np.ndarray,
        goal: float,
    ) -> int:
        """Stop early if no residual is over `goal`. Update `residual`, and count the steps."""
        steps, images, most = self._steps, self._images, len(self._steps)
        overlaps, (squares, weights) = np.empty((most, most)), np.empty((2, most))
        images[0] = chain.leaks
        _minimise(images, 0, overlaps, squares, weights, residual, goal)
        for count in range(1, most):
            preconditioner.apply(residual, steps[count], images[count])
            if _minimise(images, count, overlaps, squares, weights, residual, goal) == 0:
                break
        _combine(steps, count + 1, overlaps, weights, solution)
        return count


@kernel(vectorise=True)
def _minimise(
    images: np.ndarray,
    index: int,
    overlaps: np.ndarray,
    squares: np.ndarray,
    weights: np.ndarray,
    residual: np.ndarray,
    goal: float,
) -> int:
    """Make an image orthogonal to those before it, and take it out of the residual.

    Count the residuals that are still over `goal`.
    """
    image, states = images[index], len(residual)
    for earlier in range(index):
        other, product = images[earlier], 0.0
        for state in range(states):
            product += other[state] * image[state]
        overlaps[earlier, index] = overlap = product / squares[earlier]
        for state in range(states):
            image[state] -= overlap * other[state]
    square = product = 0.0
    for state in range(states):
        square += image[state] * image[state]
        product += image[state] * residual[state]
    squares[index] = square if square > 0 else 1.0
    weights[index] = weight = product / squares[index]
    over = 0
    for state in range(states):
        residual[state] -= weight * image[state]
        over += abs(residual[state]) > goal
    return over


@kernel
def _combine(
    steps: np.ndarray, count: int, overlaps: np.ndarray, weights: np.ndarray, solution: np.ndarray
) -> None:
    """Add up the steps, given the `weights` of their orthogonalised images."""
    fill(solution, 0.0)
    for index in range(count - 1, -1, -1):
        weight, step = weights[index], steps[index]
        for earlier in range(index):
            weights[earlier] -= overlaps[earlier, index] * weight
        for state in range(len(solution)):
            solution[state] += weight * step[state]
