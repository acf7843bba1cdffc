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
CHUNK = 2000  # rows held in double precision at once, which fit the processor's cache


@dataclass(frozen=True)
class ValueFeatures:
    """Features φ, in blocks [feature, row], and the ridge penalty of each.

    A feature that is `carried` is part of the value function. Any other predicts only the row's
    own temporal difference: the subject's level is one, since actions do not move it. `timed`
    lists those that grow with the steps that remain.
    """

    blocks: tuple[np.ndarray, ...]
    penalties: np.ndarray
    carried: np.ndarray
    timed: range = range(0)

    def take(self, rows: np.ndarray) -> "ValueFeatures":
        return replace(self, blocks=tuple(block.take(rows, axis=1) for block in self.blocks))

    def for_fixed_policy(self) -> "ValueFeatures":
        """It may lead far from the log, where shrinking timed terms hides its late effects."""
        penalties = self.penalties.copy()
        penalties[self.timed] = RIDGE_FIXED
        return replace(self, penalties=penalties)

    def plus(self, more: list[np.ndarray], *, carried: bool, penalty: float) -> "ValueFeatures":
        # Features in the units of rewards are standardised, to be held in single precision.
        scaled = np.array([(x - x.mean()) / (x.std() or 1.0) for x in more], np.float32)
        return ValueFeatures(
            (*self.blocks, scaled),
            np.r_[self.penalties, np.full(len(more), penalty)],
            np.r_[self.carried, np.full(len(more), carried)],
            self.timed,
        )

    def at(self, rows: np.ndarray | slice) -> np.ndarray:
        """`[feature, row]`, in double precision."""
        if isinstance(rows, slice):
            return np.concatenate([block[:, rows] for block in self.blocks], dtype=float)
        return np.concatenate([x.take(rows, axis=1, mode="clip") for x in self.blocks], dtype=float)

    def predict(self, coefficients: np.ndarray) -> np.ndarray:
        """`[..., row]`, from coefficients `[..., feature]`."""
        return np.concatenate([coefficients @ self.at(rows) for rows in self._chunks()], axis=-1)

    def total(self, weights: np.ndarray) -> np.ndarray:
        """Σ weights · φ, as `[..., feature]`, from weights `[..., row]`."""
        return np.sum([weights[..., rows] @ self.at(rows).T for rows in self._chunks()], axis=0)

    def _chunks(self) -> list[slice]:
        return [slice(at, at + CHUNK) for at in range(0, self.blocks[0].shape[1], CHUNK)]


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
    features = ValueFeatures(
        tuple(block for block, _ in blocks if len(block)),
        penalties,
        np.ones(len(penalties), bool),
        range(untimed, len(penalties)),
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
        p, count = len(features.penalties), self.folds.max() + 1
        self.grams, self.systems = np.zeros((2, count, p, p))
        spread = np.zeros(p)
        for fold in range(count):
            rows = np.flatnonzero((weights > 0) & (self.folds == fold))
            for start in range(0, len(rows), CHUNK):
                part = rows[start : start + CHUNK]
                root = np.sqrt(self.weights[part])
                now = step = features.at(part) * root
                if decay[part].any():
                    step = features.at(part + 1) * decay[part]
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
        coefficients = solver @ self.features.total(weights * rewards)
        return self._fitted(rewards, *self.features.predict(self._parts(coefficients)))

    def cross_fit(self, rewards: np.ndarray) -> LinearFit:
        """Predict each row from the other folds. No episode may span two folds."""
        folds = np.arange(len(self.grams))
        totals = self.features.total((self.folds == folds[:, None]) * (self.weights * rewards))
        coefficients = [self._solver(folds != k) @ totals[folds != k].sum(axis=0) for k in folds]
        by_fold = self.features.predict(self._parts(np.array(coefficients)))
        return self._fitted(rewards, *by_fold[:, self.folds, np.arange(len(rewards))])

    def balance(self, gap: np.ndarray) -> np.ndarray:
        """The linear u [row] for which Σ w u (φ − γ φ′) is near `gap` [feature]."""
        return self.features.predict(gap @ self.solver / self.unit)

    def _parts(self, coefficients: np.ndarray) -> np.ndarray:
        """Those of the value function, and those that are not carried."""
        carried = self.features.carried
        return np.stack([coefficients * carried, coefficients * ~carried])

    def _fitted(self, rewards: np.ndarray, value: np.ndarray, local: np.ndarray) -> LinearFit:
        return LinearFit(value, local, rewards - local + following(value, self.decay) - value)
