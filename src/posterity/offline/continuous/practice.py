"""Current practice as a policy: the chance of each action, learned from the log."""

from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeClassifier

from posterity._core.randomness import stream
from posterity.mdp.continuous import Chooser
from posterity.mdp.trajectories import Trajectories
from posterity.posteriors.conjugate import Moments

_MOST_ROWS = 20_000
_REFITS = 40
_LEAF = 20
_SPREAD = 10  # of the inputs: it weakens the penalty, whose option scikit-learn is renaming


class Practice:
    """A logistic regression or a tree, whichever better predicts rows that are held out.

    Called with a draw's number it gives a Bayesian bootstrap of itself, and with −1 the plain fit.
    """

    def __init__(self, seen: Trajectories, seed: int) -> None:
        rng, self._seed = stream(seed, 1), seed
        rows = seen.rows(rng.permutation(seen.size)[:_MOST_ROWS])
        moments = Moments.of(rows.states)
        self._centre, self._scales = moments.mean, moments.scales()
        inputs, half = self._scaled(rows.states), rows.size // 2

        def loss(model: Any) -> float:
            fitted = clone(model).fit(inputs[:half], rows.actions[:half])
            taken = fitted.classes_ == rows.actions[half:, None]
            return -np.log((fitted.predict_proba(inputs[half:]) * taken).sum(axis=1) + 1e-3).sum()

        models = [
            DecisionTreeClassifier(min_samples_leaf=_LEAF, max_leaf_nodes=leaves, random_state=0)
            for leaves in (2, 4, 8, 16, 64)
        ]
        if len(set(rows.actions[:half])) > 1:
            models.append(LogisticRegression(max_iter=1000))
        best = min(models, key=loss) if half else models[0]
        weights = [*rng.exponential(size=(_REFITS, rows.size)), None]
        self._fits = [clone(best).fit(inputs, rows.actions, weight) for weight in weights]

    def __call__(self, draw: int) -> Chooser:
        fitted = self._fits[draw if draw < 0 else draw % _REFITS]

        def choose(states: np.ndarray, stage: int) -> np.ndarray:
            totals = fitted.predict_proba(self._scaled(states)).cumsum(axis=1)
            coins = stream(self._seed, 2, stage).random((len(states), 1))
            return fitted.classes_[(coins > totals[:, :-1]).sum(axis=1)]

        return choose

    def _scaled(self, states: np.ndarray) -> np.ndarray:
        return _SPREAD * (states - self._centre) / self._scales
