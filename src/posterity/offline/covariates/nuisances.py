"""Cross-fitted nuisance models: the propensities, and the value of the behaviour policy.

Each row's prediction comes from models that never saw its cluster (Chernozhukov et al. 2018).
The default learner is a sparse regression. Where propensities are estimated, and so bias is at
stake as well as noise, boosted trees are fitted to its residuals and kept if they predict them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit
from sklearn.base import clone

from posterity.offline.covariates.features import MAIN, Design, of_kind
from posterity.offline.covariates.panel import Panel, returns, training_rows
from posterity.offline.covariates.regression import fit_logistic, fit_sparse
from posterity.offline.covariates.values import TemporalDifferences, ValueFeatures

TRACE = 0.5  # λ of the returns that the outcome model predicts
RARE = 0.01  # with two actions, one less likely than this counts as never taken
LEAST_EXPECTED = 15  # times that an action should have been taken, for its absence to be no chance
FLOOR = 0.02  # the least estimated propensity that a row is weighted by, with two actions


@dataclass(frozen=True)
class Nuisances:
    """Held-out predictions for each row of a panel."""

    folds: np.ndarray
    propensities: np.ndarray  # [row, action], before any floor
    taken: np.ndarray  # the probability of the action taken: as logged, or estimated and floored
    values: np.ndarray  # of the behaviour policy; for one step, the expected reward
    outcome_fit: np.ndarray  # the part of `values` that came from the outcome learner
    confounding: np.ndarray  # [row, action]: what taking it there adds to `Scores.confounding`

    def rare(self, margin: float = 1.0) -> np.ndarray:
        """[row, action]: whether the behaviour policy almost never takes the action there."""
        return self.propensities < margin * 2 * RARE / max(self.propensities.shape[1], 2)


def fit_nuisances(
    panel: Panel,
    design: Design,
    features: ValueFeatures,
    folds: np.ndarray,
    outcome: Any = None,
    propensity: Any = None,
) -> Nuisances:
    """Fit both models in each fold. `outcome` and `propensity` are scikit-learn estimators."""
    propensities = _by_design(panel)
    if propensities is None:
        propensities = _fit_propensities(panel, design, folds, propensity)
    floor = 2 * FLOOR / max(panel.action_count, 2)
    taken = np.maximum(propensities[np.arange(len(panel)), panel.actions], floor)
    if panel.probabilities is not None:
        taken = np.where(np.isnan(panel.probabilities), taken, panel.probabilities)
    values, outcome_fit = _fit_values(panel, design, features, folds, outcome)
    taken, confounding = (
        np.where(panel.choice, taken, 1.0),
        _confounding(panel, propensities, values),
    )
    return Nuisances(folds, propensities, taken, values, outcome_fit, confounding)


def _confounding(panel: Panel, propensities: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Each row's term in the covariance of a state's value with each action's propensity."""
    if panel.probabilities is not None:
        return np.zeros(propensities.shape)
    offered = panel.allowed & panel.choice[:, None]
    shares = (propensities * offered).sum(axis=0) / offered.sum(axis=0).clip(1)
    stages = panel.steps * bool(panel.horizon)
    typical = np.bincount(stages, values) / np.bincount(stages).clip(1)
    surplus = panel.occupancy * (values - typical[stages]) / panel.first.sum()
    return (propensities / shares.clip(0.01) - 1) * surplus[:, None]


def _by_design(panel: Panel) -> np.ndarray | None:
    """The propensities of all actions, if they follow from those logged for the actions taken."""
    if panel.probabilities is None or np.isnan(panel.probabilities[panel.choice]).any():
        return None
    options = panel.allowed.sum(axis=1).clip(1)
    logged = np.where(panel.choice, panel.probabilities, 1 / options)
    if not ((options <= 2) | (np.abs(logged * options - 1) < 0.02)).all():
        return None
    propensities = panel.allowed * ((1 - logged) / np.maximum(options - 1, 1))[:, None]
    rows = np.flatnonzero(panel.actions >= 0)
    propensities[rows, panel.actions[rows]] = logged[rows]
    return propensities


def _fit_propensities(panel: Panel, design: Design, folds: np.ndarray, learner: Any) -> np.ndarray:
    count, choice = panel.action_count, panel.choice
    chances = np.zeros((len(panel), count))
    columns = range(len(design.columns))
    boosters = [_Booster(design, columns, panel.probabilities is None) for _ in range(count)]
    for fold in range(folds.max() + 1):
        train, test = training_rows(panel, choice & (folds != fold)), np.flatnonzero(folds == fold)
        if len(seen := np.unique(panel.actions[train])) < 2:
            chances[np.ix_(test, seen)] = 1
            continue
        if learner is not None:
            model = clone(learner).fit(_table(design, columns, train), panel.actions[train])
            chances[np.ix_(test, seen)] = model.predict_proba(_table(design, columns, test))
            continue
        # One action against the rest. Of two actions, the first gets what the second leaves.
        for action in seen[1:] if count == 2 else seen:
            rows, taken = train[panel.allowed[train, action]], panel.actions == action
            terms = fit_logistic(design.basis, design.values.take(rows, axis=1), taken[rows])
            fitted = expit(terms.predict(design.values)[0])
            held, residuals = fitted[test], taken[rows] - fitted[rows]
            known = choice[test] & panel.allowed[test, action]
            errors = np.where(known, taken[test] - held, np.nan)
            boosted = held + boosters[action].predict(rows, residuals, test, errors)
            chances[test, action] = np.clip(boosted, held / 2, (1 + held) / 2)
        if count == 2:
            chances[test, 0] = 1 - chances[test, 1]
    chances = np.maximum(chances * ~_never_taken(panel, design), 1e-9) * panel.allowed
    return chances / chances.sum(axis=1, keepdims=True).clip(1e-300)


def _never_taken(panel: Panel, design: Design) -> np.ndarray:
    """`[row, action]`: in a category, or on one side of a knot, that has none of the action.

    A regression on a small log would leave such an action a probability of a few per cent.
    """
    never = np.zeros(panel.allowed.shape, bool)
    taken = (panel.actions[:, None] == np.arange(panel.action_count)) & panel.choice[:, None]
    offered = panel.allowed & panel.choice[:, None]
    counted = np.hstack([taken, offered]).astype(np.float32)
    totals = counted.sum(axis=0)
    shares = taken.sum(axis=0) / offered.sum(axis=0).clip(1)
    for at in np.flatnonzero(of_kind(design.basis, "level", "missing", "above", "step")):
        inside = design.values[at] @ counted
        for side, counts in ((1, inside), (0, totals - inside)):
            takes, offers = np.split(counts, 2)
            if (is_absent := (takes == 0) & (offers * shares >= LEAST_EXPECTED)).any():
                never |= (design.values[at] == side)[:, None] & is_absent
    return never


def _fit_values(
    panel: Panel, design: Design, features: ValueFeatures, folds: np.ndarray, learner: Any
) -> tuple[np.ndarray, np.ndarray]:
    """A linear value function, and the outcome learner's fit to what its λ-returns leave over."""
    values, outcome_fit = np.zeros(len(panel)), np.zeros(len(panel))
    within = design.within(design.value_columns)
    basis = [design.basis[i] for i in within]
    booster = _Booster(design, design.value_columns, panel.probabilities is None)
    system = None
    if panel.sequential:
        system = TemporalDifferences(features, panel.decay, panel.weights, folds)
    for fold in range(folds.max() + 1):
        train, test = training_rows(panel, folds != fold), np.flatnonzero(folds == fold)
        target = panel.rewards
        if system is not None:
            value, _, errors = system.fit(panel.rewards, fold)
            target = returns(errors * (panel.weights > 0), TRACE * panel.decay)
            values[test] = value[test]
        train = train[panel.weights[train] > 0]
        if not len(train):
            continue
        if learner is not None:
            model = clone(learner).fit(_table(design, design.value_columns, train), target[train])
            outcome_fit[test] = model.predict(_table(design, design.value_columns, test))
            continue
        terms = fit_sparse(basis, design.at(within, train), target[train], panel.weights[train])
        fitted = terms.renumbered(within).predict(design.values)[0]
        residuals = np.where(panel.weights > 0, target - fitted, np.nan)
        boosted = booster.predict(train, residuals[train], test, residuals[test])
        outcome_fit[test] = fitted[test] + boosted
    return values + outcome_fit, outcome_fit


class _Booster:
    """Boosted trees for a model's residuals. The first fold decides whether they are of use."""

    def __init__(self, design: Design, columns: Sequence[int], wanted: bool) -> None:
        self.design, self.columns = design, columns
        self.useful: bool | None = None if wanted else False

    def predict(
        self, train: np.ndarray, residuals: np.ndarray, test: np.ndarray, errors: np.ndarray
    ) -> np.ndarray:
        """Predictions at `test`, where the model's own errors are `errors`, or NaN if unknown."""
        if self.useful is False or len(train) < 200:
            return np.zeros(len(test))
        from sklearn.ensemble import HistGradientBoostingRegressor

        trees = HistGradientBoostingRegressor(
            learning_rate=0.15,
            max_iter=30,
            max_leaf_nodes=12,
            max_bins=32,
            early_stopping=False,
            random_state=0,
        )
        trees.fit(_table(self.design, self.columns, train), residuals)
        predictions = trees.predict(_table(self.design, self.columns, test))
        if self.useful is None:
            self.useful = bool(np.nansum((errors - predictions) ** 2) < np.nansum(errors**2))
        return predictions * self.useful


def _table(design: Design, columns: Sequence[int], rows: np.ndarray) -> np.ndarray:
    """What a scikit-learn estimator sees: standardised numbers and indicators, with no NaN."""
    main = np.flatnonzero(of_kind(design.basis, *MAIN))
    chosen = np.intersect1d(main, design.within(columns))
    return design.at(chosen if len(chosen) else np.zeros(1, int), rows).T.astype(float)
