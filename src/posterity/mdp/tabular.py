"""A finite model as kernels see it: one row of next-state probabilities for each pair.

The row of state s and action a is s·A + a. Solvers use rows only through `Rows`, so their memory
follows the transitions that exist.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy import sparse

from posterity._core.arrays import thawed
from posterity._core.jit import compiled_protocol, kernel


@compiled_protocol
class Expectations(Protocol):
    def prepare(self, values: np.ndarray) -> None:
        """Hear of new values before a sweep of `expect`."""

    def expect(self, row: int, values: np.ndarray) -> float:
        """The expected value of the next state."""


@compiled_protocol
class Rows(Expectations, Protocol):
    def extent(self, row: int) -> tuple[int, int]:
        """The range of positions that `entry` takes for this row."""

    def entry(self, row: int, position: int) -> tuple[int, float]:
        """A next state and its probability. A state may recur, and a probability may be 0."""

    def begin(self, row: int) -> None:
        """Empty a row to write it. Rows are written in order, and none is skipped."""

    def add(self, row: int, successor: int, probability: float) -> None: ...


@kernel(inline=True, vectorise=True)
def _dot(matrix: np.ndarray, row: int, values: np.ndarray) -> float:
    total = 0.0
    for column in range(matrix.shape[1]):
        total += matrix[np.uint64(row), np.uint64(column)] * values[np.uint64(column)]
    return total


class DenseRows(NamedTuple):
    probabilities: np.ndarray  # [row, next state]

    def prepare(self, values: np.ndarray) -> None:
        pass

    def expect(self, row: int, values: np.ndarray) -> float:
        return _dot(self.probabilities, row, values)

    def extent(self, row: int) -> tuple[int, int]:
        return 0, self.probabilities.shape[1]

    def entry(self, row: int, position: int) -> tuple[int, float]:
        return position, self.probabilities[row, position]

    def begin(self, row: int) -> None:
        for successor in range(self.probabilities.shape[1]):
            self.probabilities[row, successor] = 0.0

    def add(self, row: int, successor: int, probability: float) -> None:
        self.probabilities[np.uint64(row), np.uint64(successor)] += probability


class SparseRows(NamedTuple):
    """Compressed rows. Indices are unsigned, which spares each look-up a test for negatives."""

    offsets: np.ndarray
    successors: np.ndarray
    probabilities: np.ndarray

    def prepare(self, values: np.ndarray) -> None:
        pass

    def expect(self, row: int, values: np.ndarray) -> float:
        total = 0.0
        start, stop = self.offsets[np.uint64(row)], self.offsets[np.uint64(row + 1)]
        for position in range(np.uint64(start), np.uint64(stop)):
            total += self.probabilities[position] * values[self.successors[position]]
        return total

    def extent(self, row: int) -> tuple[int, int]:
        return self.offsets[row], self.offsets[row + 1]

    def entry(self, row: int, position: int) -> tuple[int, float]:
        return int(self.successors[position]), self.probabilities[position]

    def begin(self, row: int) -> None:
        self.offsets[row + 1] = self.offsets[row]

    def add(self, row: int, successor: int, probability: float) -> None:
        position = self.offsets[np.uint64(row + 1)]
        self.successors[np.uint64(position)] = successor
        self.probabilities[np.uint64(position)] = probability
        self.offsets[np.uint64(row + 1)] = position + 1


def empty_rows(rows: int, capacity: int) -> SparseRows:
    return SparseRows(
        np.zeros(rows + 1, np.int64), np.empty(capacity, np.uint32), np.empty(capacity)
    )


def rows_of(matrix: Any) -> SparseRows:
    """A SciPy CSR matrix as rows, which share its entries."""
    successors = matrix.indices.astype(np.int32, copy=False).view(np.uint32)
    probabilities = thawed(matrix.data.astype(float, copy=False))
    return SparseRows(matrix.indptr.astype(np.int64), successors, probabilities)


def as_rows(matrix: Any) -> Rows:
    """A dense or a CSR matrix, without a copy of its entries."""
    return DenseRows(thawed(matrix)) if isinstance(matrix, np.ndarray) else rows_of(matrix)


class Tabular(NamedTuple):
    """A state with no allowed action is terminal, and worth 0."""

    rows: Any  # Rows; backward induction needs only Expectations
    rewards: np.ndarray  # [s, a], the mean
    allowed: np.ndarray  # [s, a]


def state_graph(matrix: Any, used: np.ndarray) -> Any:
    """From an (S·A, S) matrix, the (S, S) graph of its positive entries in pairs `used[s, a]`."""
    states, actions = used.shape
    pairs, successors = sparse.csr_array(matrix).nonzero()
    kept = used.ravel()[pairs]
    edges = pairs[kept] // actions, successors[kept]
    return sparse.csr_array((np.ones(kept.sum()), edges), (states, states))


def reachable(matrix: Any, start: np.ndarray, used: np.ndarray) -> np.ndarray:
    """A mask of the states that those pairs can lead to from where `start` is positive."""
    from scipy.sparse import csgraph

    graph, origins = state_graph(matrix, used), np.flatnonzero(start)
    return np.isfinite(csgraph.dijkstra(graph, indices=origins, min_only=True))
