"""The values and occupancies of a Markov chain that was estimated from a log."""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph, linalg

_DENSE_UP_TO = 200  # states
_TOLERANCE = 1e-10


class Chain:
    """`moves[s, s']` has an empty row where an episode ends, or where the log goes no further."""

    def __init__(self, moves: Any, discount: float) -> None:
        self.moves, self.discount = moves, discount

    def values(self, rewards: np.ndarray) -> np.ndarray:
        return self._solve(self.moves, rewards)

    def occupancy(self, start: np.ndarray) -> np.ndarray:
        """The discounted number of visits to each state."""
        return np.maximum(self._solve(self.moves.T, start), 0)

    def _solve(self, moves: Any, right: np.ndarray) -> np.ndarray:
        """x = right + discount · moves · x."""
        size, scale = len(right), np.abs(right).max()
        if size <= _DENSE_UP_TO:
            return np.linalg.solve(np.eye(size) - self.discount * moves.toarray(), right)
        if not scale:
            return np.zeros(size)
        # A chain that mixes quickly suits iteration, and one that does not has sparse factors.
        system = linalg.LinearOperator(
            moves.shape, lambda x: x - self.discount * (moves @ x), dtype=float
        )
        solution, failed = linalg.gmres(
            system, right / scale, rtol=_TOLERANCE, restart=40, maxiter=5
        )
        if not failed:
            return solution * scale
        return linalg.spsolve(
            sparse.csc_array(sparse.eye_array(size) - self.discount * moves), right
        )


def endless_states(moves: Any) -> np.ndarray:
    """The states from which no empty row can be reached, so that a total has no end."""
    links = sparse.csr_array(moves.T, copy=True)
    links.eliminate_zeros()
    exits = np.flatnonzero(moves.sum(axis=1) == 0)
    return np.isinf(csgraph.dijkstra(links, indices=exits, unweighted=True, min_only=True))
