"""A test of the Markov assumption: given the state and action, does the past predict what follows?

It is the generalised covariance measure of Shah and Peters (2020). Each outcome (the reward, and
features of the next state) and each feature of the past is regressed on the state and action, and
the products of their residuals are tested for a mean of 0. The two regressions are fitted on
different thirds of the log and used on the last (Newey and Robins 2018), because one row's outcome
is the next row's past, so that residuals from shared rows are correlated even in a Markov chain.

That test needs the regressions to be right. With measured states they may not be, and the past then
stands in for what they miss of the state. It cannot explain more than is missed, so it counts
against the assumption only if it explains more than an estimate of that.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy import special

from posterity.mdp.columns import ColumnSpace, Variables
from posterity.mdp.spaces import FiniteSpace
from posterity.mdp.trajectories import Trajectories
from posterity.report.diagnostics import MARKOV_LEVEL

LEAST_ROWS = 100
_WINDOW = 20  # earlier rows of the subject, whose mean is one feature of the past
_DOSE = "the subject's earlier actions"
_BLOCKS = 12
_LEAST_IN_CELL = 5  # rows of a state and action, in each third
_COMMON_LEVELS = 4  # of a category, which get an indicator each
_MOST_COLUMNS = 20
# Of an outcome's variance. A regression on measured states is never exact, so with enough rows its
# errors would always be significant.
_LEAST_EXPLAINED = {"finite": 0.001, "measured": 0.01}
_NEIGHBOURS, _MOST_ASKED, _MOST_COMPARED = 5, 2000, 6000  # rows
_DEGREE = 7  # k, which was set by simulation
_NOISE_COLUMNS = 20

Named = list[tuple[str, np.ndarray]]
Smoother = Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray], np.ndarray]
"""From values v and three sets of rows, X[target] (X[train]'X[train])⁻¹ X[source]' v[source].

If the source is the training rows, that is a regression's prediction. It is NaN for want of data.
"""


def markov_test(
    steps: Trajectories, seed: int = 0, further: np.ndarray | None = None
) -> dict[str, Any]:
    """The strongest sign that the past matters, with a p-value that allows for the search.

    Its `strength` is the largest partial correlation of any sign that fails.
    `further` `[row, column]` are numbers that count as part of the state, but are not predicted.
    """
    rows = np.flatnonzero(follows(steps))
    too_few = f"The test needs at least {LEAST_ROWS} pairs of consecutive steps in common states."
    if len(rows) < LEAST_ROWS:
        return untested(too_few)
    now, after = _state_features(steps)
    actions, earlier = indicators(steps.actions), _earlier_rows(steps)[rows]
    past = [
        ("the last reward", steps.rewards[rows - 1]),
        *(("the last action", taken[rows - 1]) for taken in actions),
        *((_DOSE, earlier * _earlier_mean(steps, x - x.mean())[rows]) for x in actions),
        *((f"the last {name}", values[rows - 1]) for name, values in now),
        ("the subject's earlier rewards", _earlier_mean(steps, steps.rewards)[rows]),
        *((f"the subject's earlier {name}", _earlier_mean(steps, x)[rows]) for name, x in now),
    ]
    # An ending may hide where it led, so only the other rows are evidence on the next state.
    goes_on = np.flatnonzero(~steps.terminated[rows] | _is_named_ending(steps)[rows])
    given = steps if further is None or not further.size else _with_columns(steps, further)
    groups = [
        (given.rows(rows), [("the reward", steps.rewards[rows])], past),
        (
            given.rows(rows[goes_on]),
            [(f"the next {name}", values[rows[goes_on]]) for name, values in after],
            [(name, values[goes_on]) for name, values in past],
        ),
    ]
    by_group = [_tests(*group, seed) for group in groups]
    if not (tests := [test for own in by_group for test in own]):
        return untested(too_few)
    is_finite = isinstance(steps.space, FiniteSpace)
    least = _LEAST_EXPLAINED["finite" if is_finite else "measured"]
    for test in tests:
        test["p_value"] = min(1.0, len(tests) * test["p_value"])  # Bonferroni
        test["passed"] = test["p_value"] >= MARKOV_LEVEL or test["explained"] < least
    for (some, outcomes, _), own in zip(groups, by_group, strict=True):
        if not is_finite and (failed := [test for test in own if not test["passed"]]):
            missed = _missed_shares(some, outcomes, seed)
            for test in failed:
                test["passed"] = None if test["explained"] < missed[test["outcome"]] else False
    order = [False, None, True].index
    strongest = min(tests, key=lambda x: (order(x["passed"]), x["p_value"], -x["explained"]))
    if strongest["passed"] is None:
        return untested(
            f"The test predicts {strongest['outcome']} from the state, and that prediction is too "
            "rough to show whether earlier rows matter."
        )
    # A policy that keeps to one action moves a sum of n actions by √n of its standard deviations.
    strengths = [
        test["strength"] * (earlier.mean() ** 0.5 if test["past"] == _DOSE else 1)
        for test in tests
        if test["passed"] is False
    ]
    return strongest | {"strength": float(max(strengths, default=0)), "withheld": None}


def follows(steps: Trajectories) -> np.ndarray:
    """Whether each row is the step after the row above."""
    assert steps.episodes is not None
    assert steps.steps is not None
    led_to, states = steps.next_states[:-1], steps.states[1:]
    is_same = (led_to == states) | (np.isnan(led_to) & np.isnan(states))
    is_next = (np.diff(steps.episodes) == 0) & (np.diff(steps.steps) == 1)
    return np.append(False, is_next & (is_same if states.ndim == 1 else is_same.all(axis=1)))


def _with_columns(steps: Trajectories, further: np.ndarray) -> Trajectories:
    space, states = steps.space, np.hstack([steps.states, further])
    names = [f"column {at}" for at in range(states.shape[1])]
    own = zip(names, space.variables.columns, strict=False)
    categories = {new: space.categories[old] for new, old in own if old in space.categories}
    wider = ColumnSpace.of(Variables(names), space.actions, categories, allows_missing=True)
    return replace(steps, space=wider, states=states)


def untested(reason: str) -> dict[str, Any]:
    unknown = ("outcome", "past", "p_value", "explained", "strength", "rows", "passed")
    return dict.fromkeys(unknown) | {"withheld": reason}


def indicators(
    codes: np.ndarray, most: int = _COMMON_LEVELS, every: bool = False
) -> list[np.ndarray]:
    """For the commonest of the codes. Unless `every` is asked for, the rest imply the last."""
    levels, counts = np.unique(codes[~np.isnan(codes)], return_counts=True)
    commonest = levels[np.argsort(-counts, kind="stable")][: min(most, len(levels) - (not every))]
    return [(codes == level).astype(float) for level in commonest]


def _is_named_ending(steps: Trajectories) -> np.ndarray:
    if not isinstance(steps.space, FiniteSpace):
        return np.zeros(steps.size, bool)
    return steps.outcomes < len(steps.space.states)


def _state_features(steps: Trajectories) -> tuple[Named, Named]:
    """The same few numbers for each row's state, and for its next state."""
    space, both = steps.space, np.concatenate([steps.states, steps.next_states])
    if isinstance(space, FiniteSpace):  # labels are sorted, so the index often means something
        features = [("state", values) for values in (both.astype(float), *indicators(both))]
    else:
        features = []
        for name, column in zip(space.variables.names[:_MOST_COLUMNS], both.T, strict=False):
            parts = indicators(column) if name in space.categories else [standardised(column)]
            features += [(name, values) for values in parts]
    return (
        [(name, values[: steps.size]) for name, values in features],
        [(name, values[steps.size :]) for name, values in features],
    )


def standardised(column: np.ndarray) -> np.ndarray:
    """With a mean of 0 and a standard deviation of 1, and 0 where it is missing."""
    known = column[~np.isnan(column)]
    if not len(known) or known.min() == known.max():
        return np.zeros(len(column))
    return np.nan_to_num((column - known.mean()) / known.std())


def _earlier_rows(steps: Trajectories) -> np.ndarray:
    """How many of its subject's rows are in each row's window."""
    assert steps.subjects is not None
    return np.minimum(np.arange(steps.size) - steps.subjects.searchsorted(steps.subjects), _WINDOW)


def _earlier_mean(steps: Trajectories, values: np.ndarray) -> np.ndarray:
    row, count, totals = np.arange(steps.size), _earlier_rows(steps), np.append(0, values.cumsum())
    return (totals[row] - totals[row - count]) / np.maximum(count, 1)


def _tests(steps: Trajectories, outcomes: Named, past: Named, seed: int) -> list[dict[str, Any]]:
    """One for each outcome and feature of the past, if the state leaves either anything to tell."""
    if steps.size < LEAST_ROWS or not outcomes:
        return []
    y, h = (np.transpose([standardised(x) for _, x in named]) for named in (outcomes, past))
    smooth, third = smoother(steps, seed), _thirds(steps.size)
    parts = [np.flatnonzero(third == part) for part in range(3)]
    turns = [(parts[at], parts[at - 1], parts[at - 2]) for at in range(3)]
    errors, surprises = np.empty(y.shape), np.empty(h.shape)
    for test, one, other in turns:
        errors[test] = y[test] - smooth(y, one, one, test)
        surprises[test] = h[test] - smooth(h, other, other, test)
    is_known = ~np.isnan(errors[:, :1] + surprises[:, :1])
    if (count := int(is_known.sum())) < LEAST_ROWS:
        return []
    errors, surprises = (
        np.where(is_known, x - x[is_known[:, 0]].mean(axis=0), 0) for x in (errors, surprises)
    )
    # An outcome enters the sum of products twice: in its own row, and through the regression.
    loadings = surprises.copy()
    for test, one, _ in turns:
        loadings[one] -= np.nan_to_num(smooth(surprises, one, test, one))
    spreads = (errors**2).sum(axis=0) / count, (surprises**2).sum(axis=0) / count
    # In a Markov process the terms are martingale differences, so rows need no clustering. The
    # variance under independence is a floor, for rare events that happen never to coincide.
    products, floor = errors.T @ surprises, np.outer(spreads[0], (loadings**2).sum(axis=0))
    variances = np.maximum((errors**2).T @ loadings**2, floor)
    correlations = products / count / np.sqrt(np.outer(*spreads) + 1e-300)
    return [
        {
            "outcome": outcomes[i][0],
            "past": past[j][0],
            "p_value": float(special.chdtrc(1, products[i, j] ** 2 / variances[i, j])),
            "explained": float(min((products[i, j] / count) ** 2 / spreads[1][j], 1)),
            "strength": float(abs(correlations[i, j])),
            "rows": count,
        }
        for i in np.flatnonzero(spreads[0] > 1e-9)
        for j in np.flatnonzero(spreads[1] > 0.01)
    ]


def _missed_shares(steps: Trajectories, outcomes: Named, seed: int) -> dict[str, float]:
    """Of each outcome's variance, what the state and action explain and the regression misses.

    What is missed is shared by rows with like states, even those of different subjects, and memory
    is not. So it shows in the covariance of residuals with those of their nearest neighbours. If
    neighbours' columns have correlation ρ, then ρᵏ of an interaction of k columns shows.
    """
    rng, every = np.random.default_rng(seed), np.arange(steps.size)
    noise = rng.normal(size=(_NOISE_COLUMNS, steps.size))
    y = np.transpose([*(standardised(values) for _, values in outcomes), *noise])
    residuals = y - smoother(steps, seed)(y, every, every, every)
    asked, compared = (rng.permutation(every)[:most] for most in (_MOST_ASKED, _MOST_COMPARED))
    x, third = main_effects(steps), _thirds(steps.size)
    distances = (x[compared] ** 2).sum(axis=1) - 2 * x[asked] @ x[compared].T
    distances += 1e3 * x.shape[1] * (steps.actions[asked, None] != steps.actions[compared])
    distances[third[asked, None] == third[compared]] = np.inf
    nearest = compared[np.argpartition(distances, _NEIGHBOURS)[:, :_NEIGHBOURS]]
    spread = 2 * x.var(axis=0).sum() or 1
    likeness = max(1 - ((x[asked, None] - x[nearest]) ** 2).sum(axis=2).mean() / spread, 0.1)

    products, variances = residuals[asked] * residuals[nearest].mean(axis=1), residuals.var(axis=0)
    # Noise shows how far fitting alone lowers that covariance, and how large its error is. The less
    # alike neighbours are, the more could hide within that error.
    by_noise = (products.mean(axis=0) / variances.clip(1e-300))[len(outcomes) :]
    hidden = 2 * (1 - likeness) * by_noise.std()
    shared = products.mean(axis=0) - variances * (by_noise.mean() - hidden)
    return {name: shared[at] / likeness**_DEGREE for at, (name, _) in enumerate(outcomes)}


def _thirds(rows: int) -> np.ndarray:
    """Long runs of rows in turn, so that few subjects are in two and each has early and late."""
    return np.arange(rows) * _BLOCKS // rows % 3


def explained_share(steps: Trajectories, values: np.ndarray, seed: int, by_action: bool) -> float:
    """The held-out R² of `[row, column]` on the state, and perhaps the action."""
    blind = steps if by_action else replace(steps, actions=np.zeros_like(steps.actions))
    smooth = smoother(blind, seed)
    third = np.random.default_rng(seed).permutation(steps.size) % 3
    errors = (values := values - values.mean(axis=0)).copy()
    for part in range(3):
        train, test = np.flatnonzero(third != part), np.flatnonzero(third == part)
        errors[test] -= np.nan_to_num(smooth(values, train, train, test))
    return max(0.0, float(1 - (errors**2).sum() / (values**2).sum())) if values.any() else 0.0


def smoother(steps: Trajectories, seed: int) -> Smoother:
    """On the state and action: means if states are finite, and otherwise a smooth ridge fit."""
    if isinstance(steps.space, FiniteSpace):
        return partial(_cell_means, np.unique(steps.pairs, return_inverse=True)[1])
    return partial(_ridge, _basis(steps, seed))


def _cell_means(
    cells: np.ndarray, values: np.ndarray, train: np.ndarray, source: np.ndarray, target: np.ndarray
) -> np.ndarray:
    counts = np.bincount(cells[train], minlength=cells.max() + 1)
    totals = np.array([np.bincount(cells[source], x, len(counts)) for x in values[source].T])
    return (totals / np.where(counts < _LEAST_IN_CELL, np.nan, counts)).T[cells[target]]


def _ridge(
    basis: np.ndarray, values: np.ndarray, train: np.ndarray, source: np.ndarray, target: np.ndarray
) -> np.ndarray:
    x = basis[train]
    gram = x.T @ x + np.eye(x.shape[1])
    return basis[target] @ np.linalg.solve(gram, basis[source].T @ values[source])


def main_effects(steps: Trajectories) -> np.ndarray:
    """Standardised numbers, indicators of categories, and indicators of what is missing."""
    columns = [np.zeros(steps.size)]
    for name, column in zip(steps.space.variables.columns, steps.states.T, strict=True):
        has_levels = name in steps.space.categories
        columns += indicators(column, most=30) if has_levels else [standardised(column)]
        columns += [np.isnan(column) * 1.0] if np.isnan(column).any() else []
    return np.transpose(columns[1:] or columns)


def _basis(steps: Trajectories, seed: int) -> np.ndarray:
    """Linear terms for each action and, as the rows allow, hinges and random Fourier features."""
    assert steps.steps is not None
    main, rng = main_effects(steps), np.random.default_rng(seed)
    actions = np.transpose([np.ones(steps.size), *indicators(steps.actions, most=30)])
    stages = indicators(steps.steps, most=10) if steps.steps.max() <= 10 else []
    room = min(steps.size // 30, 300)
    by_action = [main * taken[:, None] for taken in actions.T[1 : 1 + room // main.shape[1]]]
    knots = np.linspace(-2, 2, min(room // main.shape[1], 9) + 2)[1:-1]
    hinges = [np.maximum(main - knot, 0) for knot in knots]
    inputs = np.hstack([main, actions[:, 1:]])
    directions = rng.normal(size=(inputs.shape[1], room // 2)) * 1.5 / np.sqrt(inputs.shape[1])
    waves = np.cos(inputs @ directions + rng.uniform(0, 2 * np.pi, room // 2))
    return np.column_stack([10 * actions, 10 * main, *stages, *by_action, *hinges, waves])
