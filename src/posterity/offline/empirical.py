"""A log with finite states as an empirical MDP: its counts, propensities, clusters and folds."""

import itertools
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph, linalg

from posterity._core.errors import InputError, whole_number
from posterity._core.randomness import stream
from posterity.io.logs.reader import Dataset
from posterity.mdp.objectives import (
    AverageReward,
    Objective,
    UntilTerminal,
    discount_of,
    horizon_of,
)
from posterity.mdp.trajectories import Trajectories
from posterity.offline.missing import lost_decisions

FOLDS = 5  # more would learn a little more in each, but their scores would covary more
BLOCKS = 50
MAX_STAGED_ROWS = 1_000_000_000
MAX_STAGED_PAIRS = 20_000_000
_LARGEST_SUBJECT = 0.1  # of the rows; beyond it, subjects are too few to give a standard error
_ROWS_TO_NORMALISE = 30  # for each action of a state
_DENSE_UP_TO = 200  # states
_TOLERANCE = 1e-10


def visit_counts(steps: Trajectories) -> np.ndarray:
    """`[s, a]`: how often each pair was tried."""
    return np.bincount(steps.pairs, minlength=steps.space.allowed.size).reshape(steps.space.shape)


def behaviour_counts(data: Dataset) -> np.ndarray:
    """`[s, a]`: the times that each action is chosen, with lost outcomes counted."""
    seen = visit_counts(data.choices())
    return seen + visit_counts(lost_decisions(data)) * (seen > 0)


def behaviour_policy(data: Dataset) -> np.ndarray:
    """`[s, a]`: the share of choices that each action has. 0 in a state with none."""
    return normalised(behaviour_counts(data))


def start_distribution(steps: Trajectories) -> np.ndarray:
    """`[s]`: the share of episodes that began in each state."""
    assert steps.starts is not None
    return np.bincount(steps.starts, minlength=len(steps.space.states)) / len(steps.starts)


def normalised(counts: np.ndarray) -> np.ndarray:
    """Counts as shares of their row, or all 0 if it is empty."""
    return counts / np.maximum(counts.sum(axis=-1, keepdims=True), 1)


def ratio(top: Any, bottom: Any, otherwise: float = 0.0) -> np.ndarray:
    """With `otherwise` where there is nothing to divide by."""
    result = np.full(np.broadcast(top, bottom).shape, otherwise)
    return np.divide(top, bottom, out=result, where=bottom > 0)


class Groups(NamedTuple):
    """Rows that differ only in reward and cluster, in order of fold.

    A score is linear in the reward, so it is worked out once for each group, not for each row.
    """

    fold: np.ndarray
    cell: np.ndarray
    pair: np.ndarray
    state: np.ndarray
    outcome: np.ndarray
    weight: np.ndarray  # as `EmpiricalMDP.weights`
    thin_weight: np.ndarray
    size: np.ndarray
    reward: np.ndarray  # the mean
    squares: np.ndarray  # of the rewards, about their mean


class EmpiricalMDP:
    """A log's steps, indexed for one objective.

    Arrays by action have one more column, the last, for the rows in which there was no choice. A
    *cell* is a distinct state, action and outcome. Values have S + 1 entries, the last being 0 for
    an episode that ended in no terminal state.

    Attributes:
        visits, lost: `[s, a]`, the decisions whose outcome is known, and the others.
        behaviour: `[s, a]`, from both, so that the known outcomes stand for the lost ones.
        forced: `[s]`, the share of rows in which there was no choice.
        weights: each row's inverse logged propensity, scaled to a mean of 1 within its pair.
        clusters: each row's independent unit: the user's, a subject or, where subjects are few, a
            block of consecutive rows.
        folds: each row's fold. A cluster lies within one.
        groups, fold_groups: the rows as `Groups`, and the slice of them that each fold holds.
    """

    def __init__(self, data: Dataset, objective: Objective, seed: int) -> None:
        steps = data.trajectories
        _check_objective(steps, objective)
        assert steps.starts is not None
        assert steps.episodes is not None
        self.steps, self.space, self.starts = steps, steps.space, steps.starts
        self.discount, self.horizon = discount_of(objective), horizon_of(objective)
        self.stages, self.start = self.horizon or 1, start_distribution(steps)
        self.states, self.actions = len(self.space.states), len(self.space.actions) + 1
        self.allowed = np.pad(self.space.allowed, [(0, 0), (0, 1)])
        self.pairs = steps.states * self.actions + np.where(
            data.is_choice, steps.actions, self.actions - 1
        )
        self.visits = np.bincount(self.pairs, minlength=self.allowed.size).reshape(self.states, -1)
        self.lost = np.pad(visit_counts(lost_decisions(data)), [(0, 0), (0, 1)])
        self.behaviour = normalised(self.visits + self.lost * (self.visits > 0))
        self.forced = self.behaviour[:, -1]
        self._usual = ratio(kept := (self.behaviour * self.allowed)[:, :-1], kept.sum(1)[:, None])
        self.weights, thin_weights = self._inverse_propensities(data.is_choice)

        self.cluster_kind, self.clusters, order = _clusters(data, seed)
        self.cluster_count = len(order)
        self.fold_count = min(FOLDS, self.cluster_count)
        self.folds = (order * self.fold_count // len(order)).astype(np.int8)[self.clusters]
        first_rows = steps.episodes.searchsorted(np.arange(len(self.starts)))
        self.start_clusters = self.clusters[np.minimum(first_rows, steps.size - 1)]

        width = self.states + 1
        keys = self.pairs.astype(np.int64) * width + steps.outcomes
        cells, cell = _distinct(keys)
        self.cell_pair, self.cell_outcome = (x.astype(np.int32) for x in np.divmod(cells, width))
        self._cell_move = (
            self.cell_pair.astype(np.int64) // self.actions * width + self.cell_outcome
        )
        self._pair_offsets = self.cell_pair.searchsorted(np.arange(self.visits.size + 1))
        self._group_rows(cell, thin_weights)

    def _group_rows(self, cell: np.ndarray, thin_weights: np.ndarray) -> None:
        steps, keys = self.steps, self.folds * np.int64(len(self.cell_pair)) + cell
        if steps.probabilities is not None:
            levels, level = np.unique(steps.probabilities, return_inverse=True)
            keys = keys * len(levels) + level
        distinct, group = _distinct(keys)
        row, size = np.empty(len(distinct), np.intp), np.bincount(group)
        row[group] = np.arange(steps.size)
        reward = np.bincount(group, steps.rewards) / size
        deviations = steps.rewards - reward[group]
        shared = self.folds, cell, self.pairs, steps.states, steps.outcomes
        columns = [column[row] for column in (*shared, self.weights, thin_weights)]
        self.groups = Groups._make([*columns, size, reward, np.bincount(group, deviations**2)])
        edges = self.groups.fold.searchsorted(np.arange(self.fold_count + 1))
        self.fold_groups = [slice(*ends) for ends in itertools.pairwise(edges)]
        self._sizes, self._deviations = (
            sparse.coo_array((terms, (self.clusters, group)))
            for terms in (np.ones(steps.size), deviations)
        )

    def policy_of(self, choices: np.ndarray) -> np.ndarray:
        """Probabilities of the true actions. A choice of −1 keeps what is allowed of behaviour."""
        chosen = choices[:, None] == np.arange(self.actions - 1)
        return np.where(choices[:, None] < 0, self._usual, chosen)

    def with_forced(self, policy: np.ndarray) -> np.ndarray:
        """What happens under a policy, which acts only where there is a choice."""
        return np.column_stack([policy * (1 - self.forced[:, None]), self.forced])

    def row_weights(self, policy: np.ndarray, groups: slice, are_logged: bool = True) -> np.ndarray:
        """Importance weights, which sum to about 1 over a state's rows if its actions occur."""
        pairs = self.groups.pair[groups]
        weights = ratio(policy, self.visits).ravel()[pairs]
        if not are_logged or self.steps.probabilities is None:
            return weights
        # Leaving a choice to the behaviour policy takes no weighting, since it made the log.
        shared = ratio(policy, self.behaviour, otherwise=np.inf)[:, :-1].min(axis=1)
        deferred = self.behaviour * np.where(np.isfinite(shared), shared, 0)[:, None]
        plain = ratio(deferred, self.visits).ravel()[pairs]
        return plain + (weights - plain) * self.groups.thin_weight[groups]

    def reachable(self) -> np.ndarray | None:
        """`[stage, s]`: under a horizon, the states that the log's transitions can lead to."""
        if not self.horizon:
            return None
        return reachable(self.state_matrix(np.ones(len(self.cell_pair))), self.start, self.horizon)

    def _inverse_propensities(self, is_choice: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Self-normalised within each pair; and the same, but for pairs too thin to normalise.

        With a few rows that would undo the weighting, so they take their expected total instead.
        """
        if self.steps.probabilities is None:
            return (np.broadcast_to(1.0, self.steps.size),) * 2
        inverse, pairs = np.where(is_choice, 1 / self.steps.probabilities, 1), self.pairs
        weights = inverse / ratio(np.bincount(pairs, inverse), np.bincount(pairs))[pairs]
        expected = inverse * ratio(self.behaviour, 1 - self.forced[:, None]).ravel()[pairs]
        is_thin = self.visits.sum(axis=1) < _ROWS_TO_NORMALISE * (self.visits > 0).sum(axis=1)
        return weights, np.where(is_thin[self.steps.states] & is_choice, expected, weights)

    def by_cell(self, groups: np.ndarray) -> np.ndarray:
        return np.bincount(self.groups.cell, groups, len(self.cell_pair))

    def by_pair(self, cells: np.ndarray) -> np.ndarray:
        """Totals `[s, a]` of a number for each cell."""
        return np.bincount(self.cell_pair, cells, self.visits.size).reshape(-1, self.actions)

    def by_state(self, groups: np.ndarray) -> np.ndarray:
        return np.bincount(self.groups.state, groups, self.states)

    def by_cluster(self, means: np.ndarray, slopes: np.ndarray) -> np.ndarray:
        """Totals of a score, from its mean in each group and its slope in the reward."""
        return self._sizes @ means + self._deviations @ slopes

    def state_matrix(self, cells: np.ndarray) -> Any:
        """A number for each cell, as a matrix from states to outcomes; sparse unless small."""
        if (size := self.states + 1) <= _DENSE_UP_TO:
            return np.bincount(self._cell_move, cells, size**2).reshape(size, size)
        offsets = self._pair_offsets[:: self.actions].astype(np.int32)
        parts = cells, self.cell_outcome, np.append(offsets, offsets[-1])
        return sparse.csr_array(parts, (size, size))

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


def _distinct(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct keys in order, and each one's place. Small keys are counted, not sorted."""
    if keys.max() > 4 * len(keys):
        distinct, places = np.unique(keys, return_inverse=True)
        return distinct, places.astype(np.int32)
    occurs = np.zeros(keys.max() + 1, bool)
    occurs[keys] = True
    return np.flatnonzero(occurs), (occurs.cumsum(dtype=np.int32) - 1)[keys]


def _check_objective(steps: Trajectories, objective: Objective) -> None:
    if isinstance(objective, AverageReward):
        raise InputError(
            "Without a model, a log cannot show the long-run average reward. Use a discount or a "
            "horizon, or state a model."
        )
    if isinstance(objective, UntilTerminal) and not steps.terminated.any():
        raise InputError(
            "No episode in the log ends, so it cannot show a total until the end. Mark the endings "
            "with --terminal-states or --terminated. Or use a discount or a horizon."
        )
    if horizon := horizon_of(objective):
        whole_number("The horizon × the log's rows", horizon * steps.size, most=MAX_STAGED_ROWS)
        whole_number(
            "The horizon × states × actions",
            horizon * steps.space.allowed.size,
            most=MAX_STAGED_PAIRS,
        )


def _clusters(data: Dataset, seed: int) -> tuple[str, np.ndarray, np.ndarray]:
    """What the clusters are, each row's cluster, and each cluster's place when folds are dealt."""
    kind, clusters = independent_units(data)
    count = int(clusters.max()) + 1
    return kind, clusters, np.arange(count) if "blocks" in kind else stream(seed).permutation(count)


def independent_units(data: Dataset) -> tuple[str, np.ndarray]:
    """What is taken to be independent, and each row's unit, counted from 0."""
    subjects, size = data.trajectories.subjects, data.trajectories.size
    assert subjects is not None
    if data.clusters is not None:
        return "clusters", np.unique(data.clusters, return_inverse=True)[1]
    if np.bincount(subjects).max() <= _LARGEST_SUBJECT * size:
        return "subjects", np.cumsum(np.diff(subjects, prepend=subjects[0]) > 0, dtype=np.int32)
    blocks = np.arange(size) * min(BLOCKS, size) // size
    return "blocks of consecutive rows", blocks.astype(np.int32)


def reachable(moves: Any, start: np.ndarray, horizon: int) -> np.ndarray:
    """`[stage, s]`: whether each state can occur, if `moves[s, s']` is positive for any step."""
    occurs = np.zeros((horizon, moves.shape[0]), bool)
    occurs[0, : len(start)] = start > 0
    for stage in range(1, horizon):
        occurs[stage] = moves.T @ occurs[stage - 1].astype(float) > 0
    return occurs[:, : len(start)]


class Sample:
    """The transitions and mean rewards that the rows of some folds show.

    Attributes:
        visits, size: `[s, a]`, the rows, and how many equally weighted ones they are worth.
        is_known: `[s]`, whether these rows leave the state and, if totals need one, reach an end.
    """

    def __init__(self, mdp: EmpiricalMDP, folds: np.ndarray) -> None:
        self.mdp, self.folds, groups = mdp, folds, mdp.groups
        weight = folds[groups.fold] * groups.weight
        mass = mdp.by_cell(weight * groups.size)
        self._cell_reward = ratio(mdp.by_cell(weight * groups.size * groups.reward), mass)
        between = groups.size * (groups.reward - self._cell_reward[groups.cell]) ** 2
        self._reward_squares = mdp.by_state(weight * (between + groups.squares))
        self.size = self.visits = totals = mdp.by_pair(mass)
        self._transitions = ratio(mass, totals.ravel()[mdp.cell_pair])
        self.rewards = mdp.by_pair(self._transitions * self._cell_reward)
        if mdp.steps.probabilities is not None:
            self.visits = mdp.by_pair(mdp.by_cell(folds[groups.fold] * groups.size))
            self.size = ratio(totals**2, mdp.by_pair(mdp.by_cell(weight**2 * groups.size)))
        self.behaviour = normalised(self.visits)
        self.is_known = self.visits.sum(axis=1) > 0
        if mdp.discount == 1 and not mdp.horizon:
            self.is_known &= ~endless_states(self.chain(self.behaviour).moves)[:-1]

    def chain(self, policy: np.ndarray) -> "Chain":
        cells = self._transitions * policy.ravel()[self.mdp.cell_pair]
        return Chain(self.mdp.state_matrix(cells), self.mdp.discount)

    def following(self, policy: np.ndarray, prior_rows: float) -> np.ndarray:
        """The policy, leaning on these rows' behaviour where they say little of its actions."""
        kept = policy * self.visits / (self.visits + prior_rows)
        return (kept + (1 - kept.sum(axis=1))[:, None] * self.behaviour) * self.is_known[:, None]

    def means(self, values: np.ndarray) -> np.ndarray:
        """`[s, a]`: the mean of y = r + γV(s′)."""
        later = self.mdp.by_pair(self._transitions * values[self.mdp.cell_outcome])
        return self.rewards + self.mdp.discount * later

    def state_means(self, means: np.ndarray) -> np.ndarray:
        return (self.behaviour * means).sum(axis=1)

    def squares(self, values: np.ndarray) -> np.ndarray:
        """`[s]`: the sum of the squares of y about the state's mean."""
        mdp, centre = self.mdp, self.state_means(self.means(values))
        targets = self._cell_reward + mdp.discount * values[mdp.cell_outcome]
        deviations = targets - centre[mdp.cell_pair // mdp.actions]
        squares = (self.visits * mdp.by_pair(self._transitions * deviations**2)).sum(axis=1)
        return squares + self._reward_squares

    def prior_rows(self, values: np.ndarray) -> tuple[float, float]:
        """By how many rows to shrink a state's mean of y, and a pair's, towards the level above.

        Each is the variance within groups over that between them, from an analysis of variance.
        """
        means, rows = self.means(values), self.visits.sum(axis=1)
        centres, within = self.state_means(means), self.squares(values).sum()
        total, states, pairs = rows.sum(), np.count_nonzero(rows), np.count_nonzero(self.visits)
        of_states = rows @ (centres - ratio(rows @ centres, total)) ** 2
        of_pairs = (self.visits * (means - centres[:, None]) ** 2).sum()

        state_noise = within / max(total - states, 1)
        pair_noise = ratio(within - of_pairs, total - pairs, otherwise=state_noise)
        return (
            _prior_rows(of_states, states - 1, state_noise, total - ratio(rows @ rows, total)),
            _prior_rows(
                of_pairs, pairs - states, pair_noise, total - (self.visits * self.behaviour).sum()
            ),
        )

    def prior_rows_of_moves(self) -> float:
        """The same for a pair's distribution of next states (Light and Margolin 1971)."""
        moves = sparse.csr_array(self.chain(self.behaviour).moves, copy=True)
        moves.sum_duplicates()
        total, rows, pairs = (
            self.visits.sum(),
            self.visits.sum(axis=1),
            np.count_nonzero(self.visits),
        )
        of_pairs = (self.visits * self.mdp.by_pair(self._transitions**2)).sum()
        between = of_pairs - rows @ moves.power(2).sum(axis=1)[:-1]
        noise = ratio(total - of_pairs, total - pairs, otherwise=1.0)
        size = total - (self.visits * self.behaviour).sum()
        return _prior_rows(between, pairs - np.count_nonzero(rows), noise, size)


def _prior_rows(between: Any, groups: Any, noise: Any, size: Any) -> float:
    return float(ratio(max(noise, 0) * size, between - groups * noise, otherwise=np.inf))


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
            return np.linalg.solve(np.eye(size) - self.discount * moves, right)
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
