"""A policy as the share that each logged row takes of its state."""

from typing import NamedTuple

import numpy as np

from posterity.offline.evidence import FOLDS, Evidence
from posterity.offline.learning import learn

LEAST_UNITS = 3
_PRACTICE_ROWS = 0.1  # mixed into each state, so that no chain is cut short by a thin one


class Shares(NamedTuple):
    """Within a state, rows' shares sum to 1, less the chance of an action that was never tried."""

    followed: np.ndarray  # [fold, stage, s, a]: for a row of weight 1; one fold stands for all
    practised: np.ndarray  # [stage, s]: what goes to `practice` instead
    practice: np.ndarray  # [s, a]

    def of_rows(self, evidence: Evidence, stage: int) -> np.ndarray:
        log, stage = evidence.log, min(stage, len(self.practised) - 1)
        each = self.practised[stage][:, None] * self.practice / np.maximum(log.visits, 1)
        followed = self.followed[:, stage].reshape(len(self.followed), -1)
        fold = evidence.fold if len(followed) > 1 else 0
        return followed[fold, log.pair] * log.weight + each.ravel()[log.pair]


class CrossFitted(NamedTuple):
    policy: np.ndarray  # [stage, s, a], learned from all rows; all 0 where there is no action
    keeps_practice: np.ndarray  # [stage, s]
    shares: Shares


def practice_shares(evidence: Evidence) -> Shares:
    practice = evidence.log.practice
    return Shares(np.zeros((1, 1, *practice.shape)), np.ones((1, len(practice))), practice)


def stated_shares(evidence: Evidence, policy: np.ndarray) -> Shares:
    """For a policy `[stage, s, a]` that was fixed before the log was seen."""
    visits = evidence.log.visits
    tried = policy * (visits > 0)
    practised = _PRACTICE_ROWS / (((tried > 0) * visits).sum(axis=2) + _PRACTICE_ROWS)
    followed = (1 - practised[..., None]) * tried / np.maximum(visits, 1)
    return Shares(followed[None], practised * tried.sum(axis=2), evidence.log.practice)


def cross_fitted(evidence: Evidence) -> CrossFitted:
    """A row counts if it agrees with the policy learned without its fold."""
    log = evidence.log
    chosen = np.array([learn(evidence, evidence.fold != fold) for fold in range(FOLDS)])
    keys = evidence.fold.astype(np.int64) * log.visits.size + log.pair
    rows, mass = (
        np.bincount(keys, weights, FOLDS * log.visits.size).reshape(FOLDS, *log.visits.shape)
        for weights in (None, log.weight)
    )

    def agreeing(by_fold: np.ndarray) -> np.ndarray:
        return np.einsum("ftsa,fsa->ts", chosen, by_fold)

    keeps = agreeing(evidence.units_by_fold) < LEAST_UNITS
    practised = np.where(keeps, 1.0, _PRACTICE_ROWS / (agreeing(rows) + _PRACTICE_ROWS))
    inverse = 1 / np.maximum(log.visits, 1)  # ∝ 1 / b(a|s)
    scale = (1 - practised) / np.where(keeps, 1.0, agreeing(mass * inverse))
    allowed = log.visits * log.space.allowed
    practice = allowed / np.maximum(allowed.sum(axis=1, keepdims=True), 1)
    policy = np.where(keeps[..., None], practice, learn(evidence, np.ones(len(log), bool)))
    return CrossFitted(
        policy, keeps, Shares(chosen * (scale[..., None] * inverse), practised, practice)
    )
