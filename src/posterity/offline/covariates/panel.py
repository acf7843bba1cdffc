"""A log laid out for estimation: each row is followed by the state that it led to.

A row that is no whole step keeps its place, and has no weight. The value of the next state is then
always the value of the next row, so that returns, histories and products of importance ratios are
all first-order recurrences down a column.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from posterity.io.logs.covariates import Covariate, CovariateLog
from posterity.mdp.objectives import Objective, discount_of, horizon_of

MOST_TRAINING_ROWS = 200_000  # or half as many over several steps, where each costs more
_MOST_STAGES = 10  # with more, all steps after the first are taken to offer the same actions
_MOVED = 3.0  # standard errors
_LEAST_EXPECTED = 10  # times that an action should have been taken, for its absence to be by design


@dataclass(frozen=True)
class Panel:
    """Each array has an entry for each row of a log's episodes."""

    horizon: int | None
    discount: float
    states: np.ndarray  # [row, column]
    levels: list[int]  # for each column its number of categories, or 0 if it is numeric
    adjust: list[Covariate]
    actions: np.ndarray  # −1 where there is none
    outcomes: np.ndarray  # the rewards, NaN where missing
    weights: np.ndarray  # the inverse of the probability of a whole step, or 0 if it is not one
    offered: np.ndarray  # [stage, last choice + 1, action]: what the design permits
    allowed: np.ndarray  # [row, action]
    probabilities: np.ndarray | None
    steps: np.ndarray
    first: np.ndarray  # whether the row starts an episode
    decay: np.ndarray  # the discount, or 0 where the next row belongs to another episode
    clusters: np.ndarray  # numbered from 0

    def __len__(self) -> int:
        return len(self.actions)

    @property
    def action_count(self) -> int:
        return self.allowed.shape[1]

    @cached_property
    def sequential(self) -> bool:
        return not self.first.all()

    @property
    def most_training_rows(self) -> int:
        return MOST_TRAINING_ROWS // (1 + self.sequential)

    @cached_property
    def rewards(self) -> np.ndarray:
        """0 where the weight is 0."""
        return np.where(self.weights > 0, self.outcomes, 0.0)

    @cached_property
    def choice(self) -> np.ndarray:
        """The rows in which one of several actions was chosen."""
        return (self.actions >= 0) & (self.allowed.sum(axis=1) > 1)

    @cached_property
    def has_outside_states(self) -> bool:
        """Whether logged probabilities show no effect of any action on the next state."""
        rows = np.flatnonzero(self.choice & (self.decay > 0))
        if self.probabilities is None or not len(rows):
            return False
        taken = self.actions[rows, None] == np.arange(self.action_count)
        surprises = taken / self.probabilities[rows, None] - self.allowed[rows]  # their mean is 0
        after = np.ma.masked_invalid(self.states[rows + 1]).anom(axis=0).filled(0)
        errors = np.sqrt((surprises**2).T @ after**2)
        return bool((np.abs(surprises.T @ after) <= _MOVED * errors).all())

    @cached_property
    def occupancy(self) -> np.ndarray:
        """How much each row counts towards the value of the behaviour policy.

        Without a horizon every row is evidence on the same stationary process, so all count
        alike, and together they stand for the discounted length of the episodes.
        """
        if self.horizon is not None:
            return self.discount**self.steps
        length = self.first.sum() / max((self.weights * (1 - self.decay)).sum(), 1)
        return np.full(len(self), length)


def make_panel(log: CovariateLog, objective: Objective) -> Panel:
    """Every whole step has a weight of 1, until `losses` sets another."""
    rows, horizon, discount = log.rows, horizon_of(objective), discount_of(objective)
    assert rows.steps is not None
    assert rows.episodes is not None
    first, count = np.diff(rows.episodes, prepend=-1) > 0, len(rows.space.actions)
    chosen = np.where(log.available, rows.actions, -1)
    stages = horizon if 0 < horizon <= _MOST_STAGES else 2
    offered = _offered(
        np.minimum(rows.steps, stages - 1), first, chosen, (stages, count + 1, count)
    )
    allowed = allowed_by_design(offered, rows.steps, first, chosen)
    is_forced = ~log.available & (rows.actions >= 0)
    allowed[is_forced] = rows.actions[is_forced, None] == np.arange(count)
    return Panel(
        horizon=horizon or None,
        discount=discount,
        states=rows.states,
        levels=[len(rows.space.categories.get(name, ())) for name in rows.space.variables.names],
        adjust=log.adjust,
        actions=rows.actions.astype(np.int64),
        outcomes=rows.rewards,
        weights=1.0 * log.is_whole,
        offered=offered,
        allowed=allowed,
        probabilities=rows.probabilities,
        steps=rows.steps,
        first=first,
        decay=discount * ~np.roll(first, -1),
        clusters=np.unique(log.units, return_inverse=True)[1],
    )


def _offered(
    stages: np.ndarray, first: np.ndarray, chosen: np.ndarray, shape: tuple[int, int, int]
) -> np.ndarray:
    """The actions of each stage, less those that never follow some choice where they should."""
    seen, rows = np.zeros(shape), chosen >= 0
    np.add.at(seen, (stages[rows], last_choices(chosen, first)[rows] + 1, chosen[rows]), 1)
    by_stage = seen.sum(axis=1, keepdims=True)
    shares = by_stage / by_stage.sum(axis=2, keepdims=True).clip(1)
    is_absent = (seen == 0) & (seen.sum(axis=2, keepdims=True) * shares >= _LEAST_EXPECTED)
    # Where every choice so far was repeated, the design assigns each subject once.
    repeats = np.trace(seen[:, 1:].sum(axis=0))
    if repeats == seen[:, 1:].sum() >= _LEAST_EXPECTED:
        is_absent[:, 1:] = ~np.eye(shape[2], dtype=bool)
    return ((by_stage > 0) | ~by_stage.any(axis=2, keepdims=True)) & ~is_absent


def allowed_by_design(
    offered: np.ndarray, steps: np.ndarray, first: np.ndarray, chosen: np.ndarray
) -> np.ndarray:
    """`[row, action]`, given the actions `chosen`, which are −1 where there was no choice."""
    return offered[np.minimum(steps, len(offered) - 1), last_choices(chosen, first) + 1]


def last_choices(chosen: np.ndarray, first: np.ndarray) -> np.ndarray:
    """The latest action that was chosen earlier in each row's episode, or −1."""
    before = np.where(first, -1, np.roll(chosen, 1))
    return before[np.maximum.accumulate(np.where(first | (before >= 0), np.arange(len(first)), 0))]


def accumulate(terms: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Solve x[t] = terms[t] + factors[t] x[t - 1] along the last axis.

    Recursive doubling (Kogge and Stone 1973) takes log2 of the longest episode's length in passes.
    """
    total, factors, lag = np.array(terms, float), np.array(factors, float), 1
    factors[0] = 0
    while lag < len(factors) and np.abs(factors).max() > 1e-12:
        total[..., lag:] += factors[lag:] * total[..., :-lag]
        factors[lag:] = factors[lag:] * factors[:-lag]
        lag *= 2
    return total


def returns(rewards: np.ndarray, decay: np.ndarray) -> np.ndarray:
    """Solve x[t] = rewards[t] + decay[t] x[t + 1]."""
    return accumulate(rewards[::-1], decay[::-1])[::-1]


def previous(values: np.ndarray, first: np.ndarray) -> np.ndarray:
    """Each row's value one step earlier, and 0 at the start of an episode."""
    return np.where(first, 0, np.roll(values, 1, axis=-1))


def following(values: np.ndarray, decay: np.ndarray) -> np.ndarray:
    """Each row's discounted value one step later, and 0 at the end of an episode."""
    return decay * np.roll(values, -1, axis=-1)


def fold_count(panel: Panel, most: int) -> int:
    """More folds serve only to give each model more rows, so a very large log needs fewer."""
    clusters, rows = int(panel.clusters.max()) + 1, len(panel)
    suffice = (k for k in range(2, most) if rows * (k - 1) / k >= panel.most_training_rows)
    return min(next(suffice, most), clusters)


def assign_folds(clusters: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """A fold for each row, with whole clusters dealt out at random."""
    return (rng.permutation(clusters.max() + 1) % count)[clusters]


def training_rows(panel: Panel, chosen: np.ndarray) -> np.ndarray:
    """The indices of the chosen rows. Of a very large log, those of a random set of clusters."""
    most = panel.most_training_rows
    if chosen.sum() > most:
        sizes = np.bincount(panel.clusters, chosen)
        order = np.random.default_rng(0).permutation(len(sizes))
        kept = np.empty(len(sizes), bool)
        kept[order] = sizes[order].cumsum() - sizes[order] < most
        chosen = chosen & kept[panel.clusters]
    return np.flatnonzero(chosen)
