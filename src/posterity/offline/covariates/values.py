"""Linear value functions by least-squares temporal differences (Bradtke and Barto 1996)."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from posterity.offline.covariates.features import MAIN, Design, of_kind
from posterity.offline.covariates.panel import Panel, following

# Each penalty is the number of rows at which a coefficient is shrunk by half.
# A policy can move its own history far from any in the log, where weak terms would only add noise.
RIDGE_MAIN, RIDGE_HINGE, RIDGE_OTHER = 10.0, 400.0, 2000.0
RIDGE_FIXED = 200.0
CHUNK = 20_000  # rows held in double precision at once


@dataclass(frozen=True)
class ValueFeatures:
    """Features φ [feature, row], and the ridge penalty of each.

    A feature that is `carried` is part of the value function. Any other predicts only the row's
    own temporal difference: the subject's level is one, since actions do not move it. `timed`
    lists those that grow with the steps that remain.
    """

    values: np.ndarray
    penalties: np.ndarray
    carried: np.ndarray
    timed: range = range(0)

    def take(self, rows: np.ndarray) -> "ValueFeatures":
        return replace(self, values=self.values.take(rows, axis=1))

    def for_fixed_policy(self) -> "ValueFeatures":
        """It may lead far from the log, where shrinking timed terms hides its late effects."""
        penalties = self.penalties.copy()
        penalties[self.timed] = RIDGE_FIXED
        return replace(self, penalties=penalties)

    def plus(self, more: list[np.ndarray], *, carried: bool, penalty: float) -> "ValueFeatures":
        # Features in the units of rewards are standardised, to be held in single precision.
        scaled = [((x - x.mean()) / (x.std() or 1.0)).astype(np.float32) for x in more]
        return ValueFeatures(
            np.vstack([self.values, *scaled]),
            np.r_[self.penalties, np.full(len(more), penalty)],
            np.r_[self.carried, np.full(len(more), carried)],
            self.timed,
        )

    def predict(self, coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The value function [row], and the part of the prediction that is not carried [row]."""
        both = np.stack([coefficients * self.carried, coefficients * ~self.carried])
        starts = range(0, self.values.shape[1], CHUNK)
        value, local = np.hstack([both @ self.values[:, i : i + CHUNK] for i in starts])
        return value, local

    def total(self, weights: np.ndarray) -> np.ndarray:
        """Σ weights · φ, as [feature]."""
        starts = range(0, len(weights), CHUNK)
        return np.sum([self.values[:, i : i + CHUNK] @ weights[i : i + CHUNK] for i in starts], 0)


def value_features(panel: Panel, design: Design) -> ValueFeatures:
    """Main terms and hinges. Under a horizon, also main terms times the steps that remain."""
    within = np.isin(np.arange(len(design.basis)), design.within(design.value_columns))
    main = within & of_kind(design.basis, *MAIN)
    hinges = within & of_kind(design.basis, "hinge")
    lines = design.values[main]
    lines -= lines.mean(axis=1, keepdims=True)
    history = range(len(panel.levels), design.policy_columns)
    past = np.array([feature.column in history for feature in design.basis])
    blocks = [(design.values[:1], 0.0), (lines, RIDGE_MAIN)]
    blocks += [(design.values[hinges & ~past], RIDGE_HINGE)]
    blocks += [(design.values[hinges & past], RIDGE_OTHER)]
    untimed = sum(len(block) for block, _ in blocks) + 1
    if panel.sequential and (horizon := panel.horizon) is not None:
        remaining = np.cumsum(panel.discount ** np.arange(horizon))[::-1]
        remaining = ((remaining - 1) / remaining[0]).astype(np.float32)[panel.steps]
        blocks += [(remaining[None], 0.0), (lines * remaining, RIDGE_OTHER)]
    penalties = np.concatenate([np.full(len(block), penalty) for block, penalty in blocks])
    values = np.vstack([block for block, _ in blocks])
    features = ValueFeatures(
        values, penalties, np.ones(len(values), bool), range(untimed, len(values))
    )
    if design.history is None:
        return features
    level = design.columns[design.policy_columns - 1]
    return features.plus([level], carried=False, penalty=RIDGE_MAIN)


class LinearFit(NamedTuple):
    """Three arrays [row], with r + γ V′ = V + local + errors."""

    value: np.ndarray
    local: np.ndarray
    errors: np.ndarray


class TemporalDifferences:
    """Solves Σ w φ (r + γ V′ − V) = 0 for V = θ·φ, as ridge two-stage least squares.

    `decay` [row] is γ, or 0 at the end of an episode, and `weights` [row] is w. Given `folds`
    [row], it can also solve with one fold left out. The same matrix, transposed, gives the linear
    weights that balance the features (Uehara, Huang and Jiang 2020).
    """

    def __init__(
        self,
        features: ValueFeatures,
        decay: np.ndarray,
        weights: np.ndarray,
        folds: np.ndarray | None = None,
    ) -> None:
        self.features, self.decay = features, decay
        self.folds = np.zeros(len(weights), int) if folds is None else folds
        # In this unit the weights add up to the effective sample size, which the ridge is set by.
        self.unit = max((weights @ weights) / max(weights.sum(), 1e-300), 1e-300)
        self.weights = weights / self.unit
        p, count = len(features.values), self.folds.max() + 1
        self.grams, self.systems = np.zeros((2, count, p, p))
        spread = np.zeros(p)
        for fold in range(count):
            rows = np.flatnonzero((weights > 0) & (self.folds == fold))
            for start in range(0, len(rows), CHUNK):
                part = rows[start : start + CHUNK]
                root = np.sqrt(self.weights[part])
                now = step = features.values.take(part, axis=1) * root
                if decay[part].any():
                    step = features.values.take(part + 1, axis=1, mode="clip") * decay[part]
                    step[~features.carried] = 0
                    step = now - step * root
                square = now @ now.T
                self.grams[fold] += square
                self.systems[fold] += square if step is now else now @ step.T
                spread += np.einsum("fr,fr->f", step, step)
        # Each penalty is relative to how far its feature moves in a step, whatever its units.
        self.ridge = (features.penalties + 1e-9) * spread / max(self.weights.sum(), 1) + 1e-12
        self.solver = self._solver(np.ones(count, bool))

    def _solver(self, folds: np.ndarray) -> np.ndarray:
        gram, system = self.grams[folds].sum(axis=0), self.systems[folds].sum(axis=0)
        first_stage = np.linalg.solve(gram + np.diag(1e-6 * gram.diagonal() + 1e-9), system)
        return np.linalg.solve(system.T @ first_stage + np.diag(self.ridge), first_stage.T)

    def fit(self, rewards: np.ndarray, without: int | None = None) -> LinearFit:
        """Fit to these rewards [row], leaving out a fold if one is named, and predict every row."""
        solver, weights = self.solver, self.weights
        if without is not None:
            solver = self._solver(np.arange(len(self.grams)) != without)
            weights = weights * (self.folds != without)
        value, local = self.features.predict(solver @ self.features.total(weights * rewards))
        return LinearFit(value, local, rewards - local + following(value, self.decay) - value)

    def cross_fit(self, rewards: np.ndarray) -> LinearFit:
        """Predict each row from the other folds."""
        held = np.empty((3, len(rewards)))
        for fold in range(len(self.grams)):
            np.copyto(held, self.fit(rewards, fold), where=self.folds == fold)
        return LinearFit(*held)

    def balance(self, gap: np.ndarray) -> np.ndarray:
        """The linear u [row] for which Σ w u (φ − γ φ′) is near `gap` [feature]."""
        return np.add(*self.features.predict(gap @ self.solver / self.unit))
