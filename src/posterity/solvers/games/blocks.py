"""The linear systems of Newton's method in a game, solved state by state.

A state's equations hold unknowns of its own, which no other state's do, and shared ones: the values
of the states that it leads to, and the path's parameter. Gaussian elimination of its own leaves one
equation for each player. Only those are solved together.
"""

import math
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from posterity._core.jit import compiled_protocol, kernel
from posterity._core.loops import fill

_ROUGH, _ITERATIONS = 1e-3, 100  # of BiCGSTAB, after which the system is factorised
_LEAST_PIVOT = 1e-3  # in the preconditioner


class Blocks(NamedTuple):
    """A square system, whose last equation, the border, may hold every state's own unknowns.

    The unknowns are each state's own, then the values `[s, k]`, then the parameter. A state has a
    range of columns: its own unknowns, its values, those of the states that it leads to, the
    parameter, and its residuals. The last row is its part of the border.
    """

    entries: np.ndarray  # [row, column]
    offsets: np.ndarray  # of each state's columns
    unknowns: np.ndarray  # of each column; for the residuals, one past the last
    own: int  # how many unknowns each state has to itself
    solved: np.ndarray  # [side, unknown]: for the residuals, and for a 1 in the border


@kernel
def _number_columns(
    offsets: np.ndarray, neighbours: np.ndarray, own: int, starts: np.ndarray, unknowns: np.ndarray
) -> None:
    states, column = len(offsets) - 1, 0
    players = (len(unknowns) - states * (own + 2)) // (len(neighbours) + states)
    for state in range(states):
        for slot in range(own):
            unknowns[column + slot] = state * own + slot
        column += own
        for position in range(offsets[state] - 1, offsets[state + 1]):
            other = state if position < offsets[state] else neighbours[position]
            for player in range(players):
                unknowns[column + player] = states * own + other * players + player
            column += players
        unknowns[column], unknowns[column + 1] = (
            states * (own + players),
            states * (own + players) + 1,
        )
        starts[state + 1] = column = column + 2


def empty_blocks(offsets: np.ndarray, neighbours: np.ndarray, own: int, players: int) -> Blocks:
    """For states that lead to the other states `neighbours[offsets[s]:offsets[s + 1]]`."""
    states = len(offsets) - 1
    columns = states * (own + players + 2) + players * len(neighbours)
    starts, unknowns = np.zeros(states + 1, np.int64), np.empty(columns, np.int64)
    _number_columns(offsets, neighbours, own, starts, unknowns)
    entries, solved = (
        np.zeros((own + players + 1, columns)),
        np.zeros((2, states * (own + players) + 1)),
    )
    return Blocks(entries, starts, unknowns, own, solved)


def assembled(blocks: Blocks, rows: range, *, dense: bool = False) -> Any:
    """These rows of each state in turn, as a matrix. Its last column holds the residuals."""
    states = len(blocks.offsets) - 1
    owners = np.arange(states).repeat(np.diff(blocks.offsets))
    entries = blocks.entries[rows.start : rows.stop]
    row, column = entries.nonzero()
    places = owners[column] * len(rows) + row, blocks.unknowns[column]
    shape = states * len(rows), blocks.solved.shape[1] + 1
    if not dense:
        return sparse.csr_array((entries[row, column], places), shape)
    matrix = np.zeros(shape)
    matrix[places] = entries[row, column]
    return matrix


@compiled_protocol
class BlockSolver(Protocol):
    def solve_blocks(self, blocks: Blocks, border: np.ndarray) -> bool:
        """Fill `blocks.solved` and spoil the entries. Return False if the system is singular."""


class DenseSolver(NamedTuple):
    shared: np.ndarray  # the equations in the shared unknowns, and then the two sides

    def solve_blocks(self, blocks: Blocks, border: np.ndarray) -> bool:
        return _solve_dense(blocks, border, self.shared)


@kernel
def _solve_dense(blocks: Blocks, border: np.ndarray, shared: np.ndarray) -> bool:
    if not _eliminate_own(blocks, border):
        return False
    _gather(blocks, border, shared)
    size, first = len(shared), blocks.solved.shape[1] - len(shared)
    if not eliminate(shared, size, size, 0, size + 2):
        return False
    for side in range(2):
        for row in range(size - 1, -1, -1):
            total = shared[row, size + side]
            for column in range(row + 1, size):
                total -= shared[row, column] * blocks.solved[side, first + column]
            blocks.solved[side, first + row] = total / shared[row, row]
    _substitute_own(blocks)
    return True


@kernel
def _gather(blocks: Blocks, border: np.ndarray, shared: np.ndarray) -> None:
    players, last = len(blocks.entries) - blocks.own - 1, len(shared) - 1
    first = blocks.solved.shape[1] - len(shared)
    for row in range(len(shared)):
        fill(shared[row], 0.0)
    shared[last, last], shared[last, last + 2] = border[-1], 1.0
    for state in range(len(blocks.offsets) - 1):
        for part in range(players + 1):
            row = shared[state * players + part if part < players else last]
            for column in range(blocks.offsets[state] + blocks.own, blocks.offsets[state + 1]):
                row[blocks.unknowns[column] - first] += blocks.entries[blocks.own + part, column]


@kernel
def _eliminate_own(blocks: Blocks, border: np.ndarray) -> bool:
    entries, own = blocks.entries, blocks.own
    fill(entries[-1], 0.0)
    for state in range(len(blocks.offsets) - 1):
        start, stop = blocks.offsets[state], blocks.offsets[state + 1]
        for slot in range(own):
            entries[-1, start + slot] = border[state * own + slot]
        if not eliminate(entries, own, len(entries) - 1, start, stop):
            return False
    return True


@kernel
def eliminate(entries: np.ndarray, pivots: int, candidates: int, start: int, stop: int) -> bool:
    """With partial pivoting among the first `candidates` rows, in a range of columns."""
    for pivot in range(pivots):
        at, best = start + pivot, pivot
        for row in range(pivot + 1, candidates):
            if abs(entries[row, at]) > abs(entries[best, at]):
                best = row
        if not abs(entries[best, at]) > 0:
            return False
        top, other = entries[pivot], entries[best]
        if best != pivot:
            for column in range(np.uint64(at), np.uint64(stop)):
                top[column], other[column] = other[column], top[column]
        for row in range(pivot + 1, len(entries)):
            other = entries[row]
            share, other[at] = other[at] / top[at], 0.0
            if share != 0:
                for column in range(np.uint64(at + 1), np.uint64(stop)):
                    other[column] -= share * top[column]
    return True


@kernel(vectorise=True)
def _substitute_own(blocks: Blocks) -> None:
    own, (steps, tangent) = blocks.own, (blocks.solved[0], blocks.solved[1])
    for state in range(len(blocks.offsets) - 1):
        start, last = blocks.offsets[state], blocks.offsets[state + 1] - 1
        for slot in range(own - 1, -1, -1):
            row = blocks.entries[slot]
            first, second = row[last], 0.0
            for column in range(np.uint64(start + slot + 1), np.uint64(last)):
                unknown = np.uint64(blocks.unknowns[column])
                first -= row[column] * steps[unknown]
                second -= row[column] * tangent[unknown]
            steps[state * own + slot] = first / row[start + slot]
            tangent[state * own + slot] = second / row[start + slot]


class SparseSolver:
    def solve_blocks(self, blocks: Blocks, border: np.ndarray) -> bool:
        if not _eliminate_own(blocks, border):
            return False
        first = (len(blocks.offsets) - 1) * blocks.own
        last_row = np.bincount(blocks.unknowns, blocks.entries[-1])
        last_row[-2] += border[-1]
        rows = assembled(blocks, range(blocks.own, len(blocks.entries) - 1))
        system = sparse.vstack([rows, last_row[None]], format="csc")[:, first:]
        sides = np.zeros((2, system.shape[0]))
        sides[0], sides[1, -1] = system[:, [-1]].toarray()[:, 0], 1
        if (shared := solved_directly(system[:, :-1], sides)) is None:
            return False
        blocks.solved[:, first:] = shared
        _substitute_own(blocks)
        return True


def solved_directly(matrix: Any, sides: np.ndarray) -> np.ndarray | None:
    """For each row of `sides`; or None if the matrix is singular."""
    if isinstance(matrix, np.ndarray):
        *_, solved, is_singular = lapack.dgesv(matrix, sides.T)
        return None if is_singular else solved.T
    from scipy.sparse import linalg

    try:
        return linalg.splu(matrix.tocsc()).solve(sides.T).T
    except RuntimeError:
        return None


def rough_step(blocks: Blocks) -> np.ndarray | None:
    """Newton's step with the parameter held, to a few digits. It spoils the entries.

    BiCGSTAB finds the values, preconditioned by a Gauss-Seidel sweep.
    """
    from scipy.sparse import linalg

    work = np.zeros(blocks.solved.shape[1] + 1)
    if not _eliminate_own(blocks, work[:-1]):
        return None
    _triangulate(blocks)
    values = slice((len(blocks.offsets) - 1) * blocks.own, len(work) - 2)

    def swept(vector: np.ndarray, residuals: float = 0.0) -> np.ndarray:
        image = np.empty(len(vector))
        work[values], work[-1] = vector, residuals
        _sweep(blocks.entries, blocks.offsets, blocks.unknowns, blocks.own, work, image)
        return image

    side = swept(work[values], 1.0)
    length = np.linalg.norm(side) or 1.0  # SciPy's tests for a breakdown are absolute
    operator = linalg.LinearOperator((len(side), len(side)), swept, dtype=float)
    with np.errstate(all="ignore"):
        found, failed = linalg.bicgstab(operator, side / length, rtol=_ROUGH, maxiter=_ITERATIONS)
    found *= length
    if failed:
        system = assembled(blocks, range(blocks.own, len(blocks.entries) - 1))
        found = solved_directly(system[:, values], system[:, [-1]].toarray()[:, 0])
    if found is None:
        return None
    blocks.solved[0, values], blocks.solved[0, -1] = found, 0
    _substitute_own(blocks)
    return blocks.solved[0, :-1]


@kernel
def _triangulate(blocks: Blocks) -> None:
    """Make each state's remaining equations triangular in its own values."""
    remaining, offsets = blocks.entries[blocks.own : -1], blocks.offsets
    for state in range(len(offsets) - 1):
        start = offsets[state] + blocks.own
        eliminate(remaining, len(remaining), len(remaining), start, offsets[state + 1])


@kernel(vectorise=True)
def _sweep(
    entries: np.ndarray,
    offsets: np.ndarray,
    unknowns: np.ndarray,
    own: int,
    work: np.ndarray,
    image: np.ndarray,
) -> None:
    """Write to `image` what one sweep takes from the values in `work`."""
    players, first = len(entries) - own - 1, len(work) - 2 - len(image)
    for state in range(len(offsets) - 1):
        start = offsets[state] + own
        for player in range(players - 1, -1, -1):
            row, total = entries[own + player], 0.0
            for column in range(np.uint64(start), np.uint64(offsets[state + 1])):
                total += row[column] * work[np.uint64(unknowns[column])]
            pivot, at = row[start + player], state * players + player
            image[at] = total / math.copysign(max(abs(pivot), _LEAST_PIVOT), pivot)
            work[first + at] -= image[at]
