"""Held-out scores for measured states, which confirm a model's verdict without resting on it.

With G a row's observed return, b the propensity and V a regression of G on the state, a policy π
scores

    γᵗ (π(a|s) / b(a|s) − 1) (G − V(s))

at step t. The sum over an episode estimates π's advantage in the states that the log visits, which
is its gain to first order (Kakade and Langford 2002). Where no action matters its mean is 0,
whether or not the state is Markov. V, an estimated b and a learned π come from the other folds, and
a learned policy adds to the variance as it does in `tabular`.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from scipy import sparse, special
from scipy.sparse import linalg
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.tree import DecisionTreeClassifier

from posterity._core.randomness import stream
from posterity.io.logs.reader import Dataset
from posterity.mdp.continuous import Chooser
from posterity.mdp.objectives import Objective, discount_of, horizon_of
from posterity.mdp.trajectories import Trajectories
from posterity.offline.empirical import FOLDS, independent_units, ratio
from posterity.offline.estimator import Allowance, Estimate, Target, is_learned
from posterity.offline.markov import follows
from posterity.offline.missing import allowance_for_losses, excess_loss, lost_decisions
from posterity.offline.plans import choose_by_stage
from posterity.offline.tabular import LEAST_CLUSTERS, MOST_UNSUPPORTED, margin
from posterity.posteriors.conjugate import Moments

_LEAST_PROPENSITY = 0.02  # with two actions, one less likely than this counts as never taken
_MOST_ROWS = 20_000
_REFITS = 40
_LEAF = 20
_SPREAD = 10  # of the inputs: it weakens the penalty, whose option scikit-learn is renaming


class HeldOutScores:
    """Each of the `learners`, "learned" and "rule", gives a policy from a mask of the rows."""

    def __init__(
        self,
        data: Dataset,
        objective: Objective,
        learners: Mapping[str, Callable[[np.ndarray], Chooser]],
        seed: int,
    ) -> None:
        self.steps, self.is_choice, self.learners = data.trajectories, data.is_choice, learners
        self._learned: dict[str, tuple[np.ndarray, float]] = {}
        steps, horizon = self.steps, horizon_of(objective)
        assert steps.steps is not None
        _, self.clusters = independent_units(data)
        self.count = int(self.clusters.max()) + 1
        if self.count < LEAST_CLUSTERS:
            return
        order = stream(seed, 3).permutation(self.count)[self.clusters]
        self.folds, self.halves = order % FOLDS, order % 2

        self.stages = stages_of(steps, objective)
        discount, continues = discount_of(objective), follows(steps)
        if horizon:
            continues &= self.stages > 0
            occupancy = discount**self.stages / max(np.count_nonzero(self.stages == 0), 1)
        else:
            occupancy = np.full(steps.size, 1 / (1 - discount * ~steps.terminated).sum())
        self._follows_choice = continues & data.is_choice & np.roll(data.is_choice, 1)
        returns = _returns(steps.rewards, discount * np.roll(continues, -1))

        self.residuals, self.propensities = (
            np.empty(steps.size),
            np.empty((steps.size, len(steps.space.actions))),
        )
        points = steps.space.with_indicators(steps.states)
        features = _features(np.column_stack([points, steps.steps, self.stages]))
        for held in (self.folds == fold for fold in range(FOLDS)):
            values = RidgeCV(np.logspace(-2, 4, 7)).fit(features[~held], returns[~held])
            self.residuals[held] = returns[held] - values.predict(features[held])
            behaviour = BehaviourPolicy(steps.rows(_or_all(~held & data.is_choice)), seed, refits=0)
            self.propensities[held] = behaviour.propensities(steps.states[held])
        self.floor = 2 * _LEAST_PROPENSITY / len(steps.space.actions)
        taken = np.maximum(self.propensities[np.arange(steps.size), steps.actions], self.floor)
        if steps.probabilities is not None:
            taken = np.where(np.isnan(steps.probabilities), taken, steps.probabilities)

        complete, lost = _complete_and_lost(data)
        if steps.probabilities is not None:  # estimated ones already describe the rows that remain
            weights = ratio(complete + lost, complete)[0, steps.actions]
            weights = np.where(data.is_choice, weights, 1)
            occupancy = occupancy * weights / weights.mean()
        self.occupancy, self.taken = occupancy, taken

    def estimate(self, policy: Target, baseline: Target) -> Estimate:
        """The gain to first order."""
        if self.count < LEAST_CLUSTERS:
            return Estimate.withheld(f"It has fewer than {LEAST_CLUSTERS} clusters.")
        sides = [self._choices(side) for side in (policy, baseline)]
        for choices in (side for side in sides if side is not None):
            is_rare = self.propensities[self.is_choice, choices[self.is_choice]] < self.floor
            if is_rare.mean() > MOST_UNSUPPORTED:
                reason = (
                    f"In {is_rare.mean():.0%} of decisions the policy takes an action that the "
                    "log almost never took in such a state."
                )
                return Estimate.withheld(reason)
            if self._switches(choices) > MOST_UNSUPPORTED and not self._switches(
                self.steps.actions
            ):
                return Estimate.withheld("The policy switches between actions, and nobody did.")
        shift = self._weights(sides[0]) - self._weights(sides[1])
        gain, variance = float(shift @ self.residuals), self._variance(shift)
        t = float(special.stdtrit(self.count - 1, 0.975))
        added = [self._learn(side)[1] for side in (policy, baseline) if is_learned(side)]
        below, above = (margin(x, variance, t, sum(added), bool(added)) for x in (-gain, gain))
        return Estimate(gain, gain - below, gain + above)

    def allowance(self, policy: Target, baseline: Target | None, excess: np.ndarray) -> Allowance:
        """For the `excess` of each action's lost outcomes."""
        if self.count < LEAST_CLUSTERS:
            return Allowance()
        shift = self._weights(self._choices(policy))
        shift = shift if baseline is None else shift - self._weights(self._choices(baseline))
        extremes = self.residuals.min(), self.residuals.max()
        # Row by row, since an action may lose its outcomes in some states and not in others.
        return allowance_for_losses(shift, excess[self.steps.actions] * self.is_choice, extremes)

    def _switches(self, actions: np.ndarray) -> float:
        """The share of choices that differ from the one a step before."""
        differs = (actions != np.roll(actions, 1))[self._follows_choice]
        return float(differs.mean()) if len(differs) else 0.0

    def _choices(self, policy: Any) -> np.ndarray | None:
        """Each row's action under a policy, or None for the behaviour policy."""
        if isinstance(policy, str):
            return None if policy == "current" else self._learn(policy)[0]
        return choose_by_stage(policy, self.steps.states, self.stages)

    def _learn(self, name: Any) -> tuple[np.ndarray, float]:
        """Each row's action under the policy of the other folds, and the variance that adds."""
        if name not in self._learned:
            learner, choices = self.learners[name], np.empty(self.steps.size, int)
            for held in (self.folds == fold for fold in range(FOLDS)):
                rows = self.steps.states[held], self.stages[held]
                choices[held] = choose_by_stage(learner(~held), *rows)
            one, other = (self._choices(learner(self.halves == half)) for half in (0, 1))
            instability = self._variance(self._weights(one) - self._weights(other)) / 2
            self._learned[name] = choices, instability
        return self._learned[name]

    def _weights(self, choices: np.ndarray | None) -> np.ndarray:
        if choices is None:
            return self.occupancy
        ratios = (choices == self.steps.actions) / self.taken
        return self.occupancy * np.where(self.is_choice, ratios, 1)

    def _variance(self, weights: np.ndarray) -> float:
        return self.count * float(np.bincount(self.clusters, weights * self.residuals).var(ddof=1))


def stages_of(steps: Trajectories, objective: Objective) -> np.ndarray:
    """Under a horizon, a long episode counts as several. Otherwise all steps count alike."""
    assert steps.steps is not None
    return steps.steps % (horizon_of(objective) or 1)


def excess_by_action(data: Dataset) -> np.ndarray:
    return excess_loss(*_complete_and_lost(data))[0]


def _complete_and_lost(data: Dataset) -> list[np.ndarray]:
    count, both = len(data.trajectories.space.actions), (data.choices(), lost_decisions(data))
    return [np.bincount(rows.actions, minlength=count)[None] for rows in both]


def _or_all(rows: np.ndarray) -> np.ndarray:
    return rows | ~rows.any()


def _returns(rewards: np.ndarray, decay: np.ndarray) -> np.ndarray:
    """G[t] = rewards[t] + decay[t] · G[t + 1]."""
    system = sparse.diags_array([np.ones(len(rewards)), -decay[:-1]], offsets=[0, 1], format="csr")
    return linalg.spsolve_triangular(system, rewards, lower=False)


def _features(columns: np.ndarray) -> np.ndarray:
    moments = Moments.of(columns)
    plain = (columns - moments.mean) / moments.scales()
    return np.hstack([plain, np.abs(plain)])


class BehaviourPolicy:
    """A logistic regression or a tree, whichever better predicts rows that are held out.

    Called with a draw's number it gives a Bayesian bootstrap of itself, and with −1 the plain fit.
    """

    def __init__(self, steps: Trajectories, seed: int, refits: int = _REFITS) -> None:
        rng, self._seed = stream(seed, 1), seed
        self._space, self._actions = steps.space, len(steps.space.actions)
        rows = steps.rows(rng.permutation(steps.size)[:_MOST_ROWS])
        moments = Moments.of(steps.space.with_indicators(rows.states))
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
        weights = [*rng.exponential(size=(refits, rows.size)), None]
        self._fits = [clone(best).fit(inputs, rows.actions, weight) for weight in weights]

    def __call__(self, draw: int) -> Chooser:
        def choose(states: np.ndarray, stage: int) -> np.ndarray:
            return self.sample(states, stream(self._seed, 2, stage), draw)

        return choose

    def sample(self, states: np.ndarray, rng: np.random.Generator, draw: int) -> np.ndarray:
        """An action for each state."""
        fitted = self._fits[draw if draw < 0 else draw % _REFITS]
        totals = fitted.predict_proba(self._scaled(states)).cumsum(axis=1)
        return fitted.classes_[(rng.random((len(states), 1)) > totals[:, :-1]).sum(axis=1)]

    def propensities(self, states: np.ndarray) -> np.ndarray:
        """`[row, a]`, from the plain fit."""
        fitted, propensities = self._fits[-1], np.zeros((len(states), self._actions))
        propensities[:, fitted.classes_] = fitted.predict_proba(self._scaled(states))
        return propensities

    def _scaled(self, states: np.ndarray) -> np.ndarray:
        return _SPREAD * (self._space.with_indicators(states) - self._centre) / self._scales
