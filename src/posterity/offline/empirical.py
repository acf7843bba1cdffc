"""A log with finite states as an empirical MDP: its counts, propensities, clusters and folds."""

from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph, linalg

from posterity._core.errors import InputError, whole_number
from posterity._core.randomness import stream
from posterity.mdp.objectives import (
    AverageReward,
    Objective,
    UntilTerminal,
    discount_of,
    horizon_of,
)
from posterity.mdp.spaces import FiniteSpace
from posterity.mdp.trajectories import Trajectories

FOLDS = 5
BLOCKS = 50
MAX_STAGED_ROWS = 1_000_000_000
MAX_STAGED_PAIRS = 20_000_000
_LARGEST_SUBJECT = 0.1  # of the rows; beyond it, subjects are too few to give a standard error
_DENSE_UP_TO = 200  # states
_TOLERANCE = 1e-10


def visit_counts(steps: Trajectories) -> np.ndarray:
    """`[s, a]`: how often each pair was tried."""
    return np.bincount(steps.pairs, minlength=steps.space.allowed.size).reshape(steps.space.shape)


def behaviour_policy(steps: Trajectories) -> np.ndarray:
    """`[s, a]`: each action's frequency in each state. All 0 for a state never left."""
    return normalised(visit_counts(steps))


def start_distribution(steps: Trajectories) -> np.ndarray:
    """`[s]`: the share of episodes that began in each state."""
    assert steps.starts is not None
    return np.bincount(steps.starts, minlength=len(steps.space.states)) / len(steps.starts)


def normalised(counts: np.ndarray) -> np.ndarray:
    """Counts as shares of their row, or all 0 if it is empty."""
    return counts / np.maximum(counts.sum(axis=-1, keepdims=True), 1)


class EmpiricalMDP:
    """A log's steps, indexed for one objective.

    A *cell* is a distinct state, action and outcome. Values have S + 1 entries, the last being 0
    for an episode that ended in no terminal state.

    Attributes:
        weights: each row's inverse logged propensity, scaled to a mean of 1 within its pair.
        clusters: each row's independent unit: a subject or, where subjects are few, a block of
            consecutive rows.
        folds: each row's fold. A cluster lies within one.
    """

    def __init__(self, steps: Trajectories[FiniteSpace], objective: Objective, seed: int) -> None:
        _check_objective(steps, objective)
        assert steps.starts is not None
        assert steps.episodes is not None
        self.steps, self.space, self.starts = steps, steps.space, steps.starts
        self.discount, self.horizon = discount_of(objective), horizon_of(objective)
        self.states, self.actions = steps.space.shape
        self.visits, self.start = visit_counts(steps), start_distribution(steps)
        self.behaviour = normalised(self.visits)
        self.weights = _inverse_propensities(steps)

        self.cluster_kind, self.clusters, self._cluster_folds = _clusters_and_folds(steps, seed)
        self.cluster_count = len(self._cluster_folds)
        self.folds = self._cluster_folds.astype(np.int8)[self.clusters]
        first_rows = steps.episodes.searchsorted(np.arange(len(self.starts)))
        self.start_clusters = self.clusters[np.minimum(first_rows, steps.size - 1)]

        width = self.states + 1
        keys = steps.pairs.astype(np.int64) * width + steps.outcomes
        cells, cell = np.unique(keys, return_inverse=True)
        self.cell = cell.astype(np.int32)
        self.cell_pair, self.cell_outcome = (x.astype(np.int32) for x in np.divmod(cells, width))
        self._pair_offsets = self.cell_pair.searchsorted(np.arange(self.visits.size + 1))

    def by_cell(self, weights: np.ndarray) -> np.ndarray:
        return np.bincount(self.cell, weights, len(self.cell_pair))

    def by_pair(self, cells: np.ndarray) -> np.ndarray:
        """Totals `[s, a]` of a number for each cell."""
        return np.bincount(self.cell_pair, cells, self.visits.size).reshape(-1, self.actions)

    def by_state(self, rows: np.ndarray) -> np.ndarray:
        return np.bincount(self.steps.states, rows, self.states)

    def state_matrix(self, cells: np.ndarray) -> Any:
        """A number for each cell, as a sparse matrix from states to outcomes."""
        offsets = self._pair_offsets[:: self.actions].astype(np.int32)
        parts = cells, self.cell_outcome, np.append(offsets, offsets[-1])
        return sparse.csr_array(parts, (self.states + 1, self.states + 1))

    def clusters_by_fold(self) -> np.ndarray:
        """`[fold, s, a]`: how many clusters tried each pair."""
        size = self.visits.size
        keys = np.sort(self.clusters.astype(np.int64) * size + self.steps.pairs)
        cluster, pair = np.divmod(keys[np.diff(keys, prepend=-1) > 0], size)
        counts = np.bincount(self._cluster_folds[cluster] * size + pair, minlength=FOLDS * size)
        return counts.reshape(FOLDS, self.states, self.actions)

    def value_range(self, stage: int = 0) -> tuple[float, float]:
        """The least and most that a state could be worth, going by the rewards seen."""
        if self.horizon:
            steps: float = self.horizon - stage
            if self.discount < 1:
                steps = (1 - self.discount**steps) / (1 - self.discount)
        else:
            steps = 1 / (1 - self.discount) if self.discount < 1 else self._long_episode
        going, ending = self._reward_ranges
        if ending is None:
            return going[0] * steps, going[1] * steps
        low, high = min(going[0], 0) * steps, max(going[1], 0) * steps
        return low + min(ending[0], 0), high + max(ending[1], 0)

    def value_limits(self) -> tuple[float, float]:
        """What no value can pass. Until terminal, a policy may outlast every episode logged."""
        low, high = self.value_range()
        if self.horizon or self.discount < 1:
            return low, high
        least, most = self._reward_ranges[0]
        return -np.inf if least < 0 else low, np.inf if most > 0 else high

    @cached_property
    def _long_episode(self) -> float:
        """The longest seen or, where follow-up is short, the steps for each ending."""
        assert self.steps.steps is not None
        endings = int(self.steps.terminated.sum())
        return max(int(self.steps.steps.max()) + 1, self.steps.size / endings)

    @cached_property
    def _reward_ranges(self) -> tuple[Any, Any]:
        """Of steps that go on, and of those that end an episode, which come only once."""
        ends = self.steps.terminated
        going, ending = self.steps.rewards[~ends], self.steps.rewards[ends]
        return (
            (float(going.min()), float(going.max())) if len(going) else (0.0, 0.0),
            (float(ending.min()), float(ending.max())) if len(ending) else None,
        )


def _check_objective(steps: Trajectories, objective: Objective) -> None:
    if isinstance(objective, AverageReward):
        raise InputError(
            "A log alone cannot support a reward per step in the long run. Use a discount or a "
            "horizon, or state a model."
        )
    if isinstance(objective, UntilTerminal) and not steps.terminated.any():
        raise InputError(
            "No episode in the log ends. Name its terminal states or its terminated column, or "
            "use a discount or a horizon."
        )
    if horizon := horizon_of(objective):
        whole_number("The horizon × the log's rows", horizon * steps.size, most=MAX_STAGED_ROWS)
        whole_number(
            "The horizon × states × actions",
            horizon * steps.space.allowed.size,
            most=MAX_STAGED_PAIRS,
        )


def _inverse_propensities(steps: Trajectories) -> np.ndarray:
    if steps.probabilities is None:
        return np.broadcast_to(1.0, steps.size)
    inverse, pairs = 1 / steps.probabilities, steps.pairs
    return inverse * np.bincount(pairs)[pairs] / np.bincount(pairs, inverse)[pairs]


def _clusters_and_folds(steps: Trajectories, seed: int) -> tuple[str, np.ndarray, np.ndarray]:
    """What the clusters are, each row's cluster, and each cluster's fold."""
    subjects = steps.subjects
    assert subjects is not None
    if np.bincount(subjects).max() <= _LARGEST_SUBJECT * steps.size:
        clusters = np.cumsum(np.diff(subjects, prepend=subjects[0]) > 0, dtype=np.int32)
        return "subjects", clusters, stream(seed).permutation(clusters[-1] + 1) % FOLDS
    blocks = min(BLOCKS, steps.size)
    clusters = (np.arange(steps.size) * blocks // steps.size).astype(np.int32)
    return "blocks of consecutive rows", clusters, np.arange(blocks) * FOLDS // blocks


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
