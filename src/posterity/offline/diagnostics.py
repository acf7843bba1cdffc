"""Checks on what a verdict rests on: overlap, weights, balance, memory and hidden confounding.

They describe the log and the learned policy, so they serve every estimator. A failure of balance or
of the Markov assumption can bias a gain, so it withholds the verdict and widens the intervals. Poor
overlap and a small effective sample only leave few rows, and the intervals are as wide as those
rows make them.
"""

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from posterity.io.logs.covariates import CovariateLog
from posterity.io.logs.labels import text_of
from posterity.mdp.objectives import horizon_of
from posterity.mdp.spaces import FiniteSpace
from posterity.mdp.trajectories import Trajectories
from posterity.offline import markov
from posterity.offline.empirical import normalised, ratio, visit_counts
from posterity.offline.estimator import Allowance, Estimate, Estimator
from posterity.offline.policies import first_choices
from posterity.offline.sequences import WithLastAction, as_read
from posterity.report.diagnostics import doubts, findings
from posterity.report.terminal import wrapped

_RARE = 0.1  # of an equal share: a probability of 0.05, with two actions
_IMPOSSIBLE = 0.2  # of that: below it, an action counts as never taken
_MOST_RARE = 0.05  # of the decisions, in which the learned policy may take a rare action
_LEAST_EFFECTIVE = 30  # rows
_IMBALANCE = 0.1  # standard deviations (Austin and Stuart 2015)
_BALANCE_LEVEL = 0.01
_MOST_LEVELS = 12  # of a category, that are checked for balance
_MOST_ROWS = 40_000  # in a check: enough to find the least fault that fails it
_MOST_MEASURED_ROWS = 20_000
_LAST_REWARD = "the last reward"


class Diagnostics(dict[str, Any]):
    """`overlap`, `effective_sample_size`, `balance`, `markov` and `sensitivity`, as plain data."""

    def __repr__(self) -> str:
        return "\n".join(wrapped(finding.line for finding in findings(self)))


class _Choices(NamedTuple):
    """The steps in which there was a choice. Steps in one finite state share a cell."""

    rows: np.ndarray
    actions: np.ndarray
    cells: np.ndarray
    propensities: np.ndarray  # [cell, action]
    weights: np.ndarray  # 1 / the probability of the action taken
    allowed: np.ndarray  # [cell, action]


class Checks:
    """The checks of one fit. Each is made when it is first needed."""

    def __init__(self, estimator: Estimator) -> None:
        self.estimator = estimator

    def doubts(self) -> list[str]:
        """Why no gain from this log can be taken at its word."""
        gaps = self.estimator.data.account.doubts
        return [*gaps, *doubts({"balance": self._balance, "markov": self._markov})]

    @property
    def has_failed(self) -> bool:
        """Whether the check of balance or of the Markov assumption did."""
        return False in (self._balance["passed"], self._markov["passed"])

    def allowance(self, found: Estimate) -> Allowance:
        """For the bias that a fault of that size could cause.

        Something that has a correlation r with the residuals, and tells as much about the weights
        as the state does, shifts an estimate by at most se·√rows · r (Chernozhukov et al. 2022).
        An imbalance in the state or `adjust` adds nothing to r, as the outcome model corrects it.
        One standard error is added for that model's misfit, and since r is itself an estimate.
        """
        if not self.has_failed:
            return Allowance()
        failed = {x["column"]: x["after"] for x in self._balance["columns"] if not x["passed"]}
        correlation = (self._markov["strength"] or 0) + failed.get(_LAST_REWARD, 0) / 2
        se, rows = (found.high - found.low) / (2 * 1.96), self.estimator.steps.size
        bias = se * (math.sqrt(rows) * correlation + 1)
        return Allowance(below=bias, above=bias)

    def diagnostics(self, gain: Estimate, is_better: bool) -> Diagnostics:
        """`gain` is the learned policy's, and `is_better` says that it is endorsed."""
        estimator, choices, steps = self.estimator, self._choices, self.estimator.steps
        labels = list(map(text_of, steps.space.actions))
        learned = _learned_probabilities(estimator, choices)
        unused = dict.fromkeys(["learned", "passed"] if estimator.policy_withheld else [])
        return Diagnostics(
            overlap=_overlap(choices, learned, labels, steps.probabilities is not None) | unused,
            effective_sample_size=_effective_sizes(choices, learned, labels) | unused,
            balance=self._balance,
            markov=self._markov,
            sensitivity=_sensitivity(estimator, choices, gain, is_better),
        )

    @cached_property
    def _choices(self) -> _Choices:
        return _choices(self.estimator)

    @cached_property
    def _balance(self) -> dict[str, Any]:
        is_logged = self.estimator.steps.probabilities is not None
        return _balance(self.estimator, self._choices) | {"is_logged": is_logged}

    @cached_property
    def _markov(self) -> dict[str, Any]:
        estimator, method = self.estimator, self.estimator.method()
        if horizon_of(estimator.objective) == 1:
            found = markov.untested("It is not needed for a single step.")
        elif method.get("markov") is False:
            found = markov.untested("These estimates do not need it.")
        else:
            rows = _sample(estimator.steps, estimator.seed)
            further = estimator.further_columns(rows)
            found = markov.markov_test(estimator.steps.rows(rows), estimator.seed, further)
        return found | {"is_partly_modelled": bool(method.get("history"))}


def _sample(steps: Trajectories, seed: int, most: int | None = None) -> np.ndarray:
    """The rows of a small log, or those of random subjects of a large one, in order."""
    most = most or (_MOST_ROWS if isinstance(steps.space, FiniteSpace) else _MOST_MEASURED_ROWS)
    if steps.size <= most:
        return np.arange(steps.size)
    assert steps.subjects is not None
    sizes = np.bincount(steps.subjects)
    order = np.random.default_rng(seed).permutation(len(sizes))
    is_kept = np.empty(len(sizes), bool)
    is_kept[order] = sizes[order].cumsum() - sizes[order] < most
    return np.flatnonzero(is_kept[steps.subjects])[:most]


# Overlap, and the weights


def _choices(estimator: Estimator) -> _Choices:
    """Probabilities are the logged ones where those settle them, and are otherwise estimated."""
    rows, steps = np.flatnonzero(estimator.data.is_choice), estimator.data.choices()
    space, actions, logged = steps.space, steps.actions, steps.probabilities
    is_finite, count = isinstance(space, FiniteSpace), len(space.actions)
    cells = steps.states if is_finite else np.arange(steps.size)
    allowed = space.allowed if is_finite else np.ones((steps.size, count), bool)
    if logged is not None and count == 2:
        first = np.where(actions == 0, logged, 1 - logged)
        cells, allowed = np.arange(steps.size), allowed[cells]
        propensities = np.column_stack([first, 1 - first])
    elif logged is not None and (constant := _constant_probabilities(steps)) is not None:
        propensities = np.broadcast_to(constant, allowed.shape)
    elif is_finite:
        propensities = normalised(visit_counts(steps))
    elif (own := estimator.propensities()) is not None:
        propensities = own[rows]
    else:
        propensities = _logistic_propensities(steps, estimator.seed)
    taken = propensities[cells, actions] if logged is None else logged
    return _Choices(rows, actions, cells, propensities, 1 / np.maximum(taken, 1e-6), allowed)


def _constant_probabilities(steps: Trajectories) -> np.ndarray | None:
    assert steps.probabilities is not None
    of_action = np.zeros(len(steps.space.actions))
    of_action[steps.actions] = steps.probabilities
    is_constant = np.allclose(of_action[steps.actions], steps.probabilities)
    return of_action if is_constant and abs(of_action.sum() - 1) < 0.05 else None


def _logistic_propensities(steps: Trajectories, seed: int) -> np.ndarray:
    from sklearn.linear_model import LogisticRegression

    propensities, train = np.zeros((steps.size, len(steps.space.actions))), _sample(steps, seed)
    if len(seen := np.unique(steps.actions[train])) < 2:
        propensities[:, seen] = 1
    else:
        features = markov.main_effects(steps)
        model = LogisticRegression(max_iter=1000).fit(features[train], steps.actions[train])
        propensities[:, seen] = model.predict_proba(features)
    return propensities


def _learned_probabilities(estimator: Estimator, choices: _Choices) -> list[np.ndarray]:
    """For each row, the chance that the learned policy takes the logged action, and a rare one.

    Where it keeps current practice it needs no overlap, and its importance weight is 1.
    """
    steps, rare = estimator.steps, _is_rare(choices)
    if isinstance(steps.space, FiniteSpace):
        assert steps.steps is not None
        stage = np.minimum(steps.steps[choices.rows], len(estimator.policy) - 1)
        place = stage, steps.states[choices.rows]
        agrees, keeps = estimator.policy[*place, choices.actions], estimator.keeps_current
        keeps = np.zeros(len(stage), bool) if keeps is None else keeps[place]
        strays = np.zeros(len(stage))
        for action in np.flatnonzero(rare.any(axis=0)):
            strays += estimator.policy[*place, action] * rare[choices.cells, action]
    else:
        chosen = first_choices(estimator)[choices.rows]
        agrees, strays, keeps = chosen == choices.actions, rare[choices.cells, chosen], chosen < 0
    return [np.where(keeps, 1 / choices.weights, agrees), strays * ~keeps]


def _rare_below(choices: _Choices) -> float:
    return _RARE / max(len(np.unique(choices.actions)), 2)


def _is_rare(choices: _Choices) -> np.ndarray:
    return choices.allowed & (choices.propensities < _rare_below(choices) - 1e-9)


def _overlap(
    choices: _Choices, learned: list[np.ndarray], labels: list[str], is_logged: bool
) -> dict[str, Any]:
    """The share of decisions in which each action, and the learned policy's, is rarely taken."""
    in_cell = np.bincount(choices.cells, minlength=len(choices.allowed))
    shares = in_cell @ _is_rare(choices) / max(len(choices.rows), 1)
    strays = float(learned[1].sum() / max(len(choices.rows), 1))
    return {
        "probabilities": "logged" if is_logged else "estimated",
        "rare_below": _rare_below(choices),
        "actions": dict(zip(labels, shares.tolist(), strict=True)),
        "learned": strays,
        "passed": strays <= _MOST_RARE,
    }


def _effective_sizes(
    choices: _Choices, learned: list[np.ndarray], labels: list[str]
) -> dict[str, Any]:
    """(Σw)²/Σw²: the number of unweighted rows that would give as precise a mean (Kish 1965)."""
    weights = choices.weights
    rows, totals, squares = (
        np.bincount(choices.actions, weights**power, len(labels)) for power in range(3)
    )
    following = learned[0] * weights
    size = float(following.sum() ** 2 / ((following**2).sum() or 1))
    return {
        "rows": len(weights),
        "actions": {
            label: {"rows": int(count), "effective": float(total**2 / (square or 1))}
            for label, count, total, square in zip(labels, rows, totals, squares, strict=True)
        },
        "learned": size,
        "passed": size >= _LEAST_EFFECTIVE,
    }


# Balance


def _balance(estimator: Estimator, choices: _Choices) -> dict[str, Any]:
    """For each column, the widest gap between two actions' means, in standard deviations.

    A gap counts against the log if, after weighting, it is both large and more than chance. Each
    action's mean is taken from that of the rows in which it was possible. So an action that some
    states never get is a matter of overlap, and no imbalance.
    """
    steps = estimator.steps
    sample = _sample(estimator.data.choices(), estimator.seed, _MOST_ROWS)
    if steps.probabilities is not None or isinstance(estimator.data, WithLastAction):
        sample = sample[choices.weights[sample] > 1]  # where the design left the action open
    rows, weights, actions = (x[sample] for x in (choices.rows, choices.weights, choices.actions))
    used, cells = np.unique(choices.cells[sample], return_inverse=True)
    chances, count = choices.propensities[used], choices.propensities.shape[1]
    is_possible = chances >= _rare_below(choices) * _IMPOSSIBLE
    odds = is_possible * (1 / chances.clip(1e-6) - 1)
    is_counted, possible = is_possible[cells, actions], np.bincount(cells) @ is_possible
    is_compared = np.bincount(actions, is_counted, count) >= 2
    units = steps.subjects if estimator.data.clusters is None else estimator.data.clusters
    assert units is not None
    keys, groups = np.unique(units[rows].astype(int) * count + actions, return_inverse=True)

    def gaps(values: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
        """The widest gap, and the largest z of an action's mean against that of all rows."""
        weights = weights * is_counted
        totals, sums = np.bincount(actions, weights, count), np.bincount(cells, values)
        means = ratio(np.bincount(actions, weights * values, count), totals)
        usual, scores = ratio(sums @ is_possible, possible), weights * (values - means[actions])
        by_unit = np.bincount(keys % count, np.bincount(groups, scores) ** 2, count)
        seen = ratio(np.maximum(by_unit, np.bincount(actions, weights**2, count)), totals**2)
        # A log may lack its heaviest weights by chance, so the propensities give a floor.
        squares = np.bincount(cells, values**2) @ odds - 2 * usual * (sums @ odds)
        expected = ratio(squares + usual**2 * (np.bincount(cells) @ odds), possible**2)
        gap, variance = (means - usual)[is_compared], np.maximum(seen, expected)[is_compared]
        return max(np.ptp(gap), np.abs(gap).max()), np.abs(gap / np.sqrt(variance)).max()

    found, stages = {}, _stages(estimator)[rows]
    for name, features in _covariates(estimator, rows) if is_compared.sum() > 1 else ():
        within = (markov.standardised(_within(stages, values)) for values in features)
        if scaled := [values for values in within if values.any()]:
            before = max(gaps(values, np.ones(len(rows)))[0] for values in scaled)
            found[name] = before, np.array([gaps(values, weights) for values in scaled])
    tests = is_compared.sum() * sum(len(after) for _, after in found.values())
    limit = -special.ndtri(_BALANCE_LEVEL / 2 / max(tests, 1))
    columns = [
        {
            "column": name,
            "before": float(before),
            "after": float(after[:, 0].max()),
            "passed": not (after > [_IMBALANCE, limit]).all(axis=1).any(),
        }
        for name, (before, after) in found.items()
    ]
    passed = all(column["passed"] for column in columns) if columns else None
    return {"columns": columns, "rows": len(rows), "passed": passed}


def _covariates(estimator: Estimator, rows: np.ndarray) -> list[tuple[str, list[np.ndarray]]]:
    """The state's columns, those adjusted for, and the last reward. Categories are indicators."""
    steps = as_read(estimator.data).trajectories
    if isinstance(space := steps.space, FiniteSpace):
        names = list(estimator.data.reading.state)
        columns = [
            (name, _part(space, at)[steps.states[rows]], True) for at, name in enumerate(names)
        ]
    else:
        columns = [
            (name, steps.states[rows, at], name in space.categories)
            for at, name in enumerate(space.variables.columns)
        ]
    if isinstance(data := estimator.data, CovariateLog):
        names = [name for name in data.reading.adjust if name not in data.reading.state]
        columns += [
            (name, one.values[data.is_whole][rows], one.levels is not None)
            for name, one in zip(names, data.adjust, strict=True)
        ]
    if horizon_of(estimator.objective) != 1:
        last = np.where(markov.follows(steps)[rows], _beside_action(estimator)[rows - 1], np.nan)
        columns.append((_LAST_REWARD, last, False))
    covariates = []
    for name, values, has_levels in columns:
        levels = markov.indicators(values, _MOST_LEVELS, every=True) if has_levels else []
        # Many finite states are likely to be in order, and their commonest few would tell little.
        is_ordered = isinstance(space, FiniteSpace) and len(levels) == _MOST_LEVELS
        covariates.append((name, [*levels, values] if is_ordered or not has_levels else levels))
    return covariates


def _stages(estimator: Estimator) -> np.ndarray:
    """Each step's stage, if stages may offer different actions, and otherwise 0."""
    steps = estimator.steps.steps
    assert steps is not None
    return steps * (
        isinstance(estimator.data, CovariateLog) and horizon_of(estimator.objective) > 1
    )


def _within(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Each value less the mean of its group. What is missing stays so."""
    is_known = ~np.isnan(values)
    means = np.bincount(groups, np.nan_to_num(values)) / np.maximum(
        np.bincount(groups, is_known), 1
    )
    return np.where(
        np.isclose(values, means[groups], rtol=1e-12, atol=0), 0, values - means[groups]
    )


def _beside_action(estimator: Estimator) -> np.ndarray:
    """Each reward, less the mean for its action and stage."""
    steps = estimator.steps
    return _within(_stages(estimator) * len(steps.space.actions) + steps.actions, steps.rewards)


def _part(space: FiniteSpace, column: int) -> np.ndarray:
    """For each state, a code for its label in one of the columns that make it."""
    codes: dict[Any, int] = {}
    parts = (label[column] if isinstance(label, tuple) else label for label in space.states)
    return np.array([codes.setdefault(part, len(codes)) for part in parts], float)


# Hidden confounding


def robustness_value(estimate: Estimate, rows: int) -> tuple[float, float]:
    """How strong a confounder must be to bring a gain's lower limit to 0, and its estimate.

    A confounder that explains a share r of the variance left in both the action and the outcome
    biases the gain by at most se·√rows · r/√(1 − r) (Cinelli and Hazlett 2020; Chernozhukov et al.
    2022). This solves for r. The standard error is read off the interval, so whatever widens the
    interval lowers r.
    """
    se = max(estimate.estimate - estimate.low, (estimate.high - estimate.low) / 2) / 1.96

    def share(bias: float) -> float:
        return 2 / (1 + math.sqrt(1 + 4 * rows * (se / bias) ** 2))

    return share(estimate.low), share(max(estimate.estimate, estimate.low))


def _sensitivity(
    estimator: Estimator, choices: _Choices, gain: Estimate, is_better: bool
) -> dict[str, Any]:
    reason = None
    if estimator.steps.probabilities is not None:
        reason = "There can be none, if the actions were randomised with the logged probabilities."
    elif not is_better:
        reason = 'Not assessed, since the verdict is not "better".'
    names = "to_change_verdict", "to_remove_gain", "state_explains_action", "state_explains_reward"
    if reason:
        return dict.fromkeys(names) | {"withheld": reason}
    shares = *robustness_value(gain, len(choices.rows)), *_explained_by_state(estimator)
    return dict(zip(names, shares, strict=True)) | {"withheld": None}


def _explained_by_state(estimator: Estimator) -> tuple[float, float]:
    """For comparison: the held-out R² of the state for the action and, beside it, the reward."""
    sample = _sample(estimator.data.choices(), estimator.seed)
    rows = np.flatnonzero(estimator.data.is_choice)[sample]
    steps, stages = estimator.steps.rows(rows), _stages(estimator)[rows]
    chosen = markov.indicators(steps.actions, _MOST_LEVELS, every=True)
    taken = np.column_stack([_within(stages, column) for column in chosen])
    return (
        markov.explained_share(steps, taken, estimator.seed, by_action=False),
        markov.explained_share(
            steps, _beside_action(estimator)[rows, None], estimator.seed, by_action=True
        ),
    )
