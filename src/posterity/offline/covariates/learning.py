"""Learning a policy: policy iteration, with advantages fitted by an R-learner.

Each round adds to every reward the regret of the action taken, so that the logged returns stand
for those of the current policy with no importance weights (Murphy 2003; Robins 2004). Their
λ-returns, less a value function, are regressed on the actions less their propensities
(Nie and Wager 2021). For one step this is the R-learner, and nothing more.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from posterity.offline.covariates.features import Design, Episodes, Feature, History
from posterity.offline.covariates.nuisances import Nuisances
from posterity.offline.covariates.panel import Panel, following, returns
from posterity.offline.covariates.regression import SparseRegression, Terms, fit_logistic
from posterity.offline.covariates.values import TemporalDifferences, ValueFeatures

ROUNDS = 4
TRACE = 0.35  # λ: returns lean on the value function by 1 − λ at each step
LEAST_TRIALS = 5  # an action taken less often than this is never recommended
TAIL_CAUTION = 4.0  # heavy tails make standard errors too small, so what is left is shrunk harder
TAIL = 0.025  # the share of targets that are winsorised where tails are heavy


@dataclass(frozen=True)
class LearnedPolicy:
    """Takes the allowed action with the largest advantage, a sum of products of features."""

    basis: list[Feature]
    history: History | None
    terms: Terms
    contrasts: np.ndarray  # [contrast, action]
    tried: np.ndarray  # [action]
    untried: dict[int, Terms]  # for some actions, above 0 in states where the log lacks them

    def advantages(self, features: np.ndarray) -> np.ndarray:
        """[row, action], up to a constant in each row, from the basis's values [feature, row]."""
        return self.terms.predict(features, len(self.contrasts)).T @ self.contrasts

    def choose(self, features: np.ndarray, allowed: np.ndarray | None = None) -> np.ndarray:
        """An action [row], from the basis's values [feature, row]."""
        return greedy(self.advantages(features), self.options(features, allowed))

    def options(self, features: np.ndarray, allowed: np.ndarray | None = None) -> np.ndarray:
        """[row, action]: the allowed actions that the log has tried in such a state."""
        return _options(self.tried, self.untried, features, allowed)

    def columns(self, rows: Episodes) -> list[np.ndarray]:
        """The columns that it sees: the state's, and then the history's."""
        return [*rows.states.T, *(self.history.columns(rows) if self.history else ())]

    def to_data(self) -> dict[str, Any]:
        """Lists, numbers and text, ready for JSON."""
        return {
            "basis": [feature._asdict() for feature in self.basis],
            "history": self.history and self.history.to_data(),
            "terms": self.terms.to_data(),
            "contrasts": self.contrasts.tolist(),
            "tried": self.tried.tolist(),
            "untried": {str(action): terms.to_data() for action, terms in self.untried.items()},
        }

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "LearnedPolicy":
        return cls(
            [Feature(**feature) for feature in data["basis"]],
            data["history"] and History.from_data(data["history"]),
            Terms.from_data(data["terms"]),
            np.array(data["contrasts"]),
            np.array(data["tried"]),
            {int(action): Terms.from_data(terms) for action, terms in data["untried"].items()},
        )


def _options(
    tried: np.ndarray, untried: dict[int, Terms], features: np.ndarray, allowed: np.ndarray | None
) -> np.ndarray:
    options = np.tile(tried, (features.shape[1], 1))
    for action, terms in untried.items():
        options[:, action] &= terms.predict(features)[0] < 0
    return options if allowed is None else options & allowed


def greedy(advantages: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    """The best allowed action in each row, or -1 if there is none."""
    return np.where(allowed.any(axis=1), np.where(allowed, advantages, -np.inf).argmax(axis=1), -1)


def learn_policy(
    panel: Panel, design: Design, features: ValueFeatures, nuisances: Nuisances, rows: np.ndarray
) -> LearnedPolicy:
    """Learn from the given rows, which are whole episodes."""
    basis = design.policy_basis
    x = design.values[: len(basis)].take(rows, axis=1)
    actions, decay, weights = panel.actions[rows], panel.decay[rows], panel.weights[rows]
    propensities, index = nuisances.propensities[rows], np.arange(len(rows))
    choice = panel.choice[rows] & (weights > 0)
    tried = np.bincount(actions[weights > 0], minlength=panel.action_count) >= LEAST_TRIALS
    # A saved policy cannot hold the propensity model, so it learns where that model is near 0.
    allowed, rare, untried = panel.allowed[rows], nuisances.rare(margin=2)[rows], {}
    for action in np.flatnonzero(tried).tolist():
        offered = choice & allowed[:, action]
        if rare[offered, action].sum() > 0.02 * offered.sum():
            untried[action] = fit_logistic(basis, x[:, offered], rare[offered, action])
    options = _options(tried, untried, x, allowed)
    contrasts = _contrasts(np.flatnonzero(allowed[choice].any(axis=0)), len(tried))
    centred = (contrasts[:, actions] - contrasts @ propensities.T) * choice

    # The outcome model has seen how actions turned out in every fold. As V′ it would pass that on
    # to this policy, so it serves only to take noise out of the row's own return.
    features = features.take(rows)
    richer = features.plus([nuisances.outcome_fit[rows]], carried=True, penalty=0)
    noise = TemporalDifferences(richer, np.zeros(len(rows)), weights)
    critic = _Critic(basis, x, features, decay, weights) if decay.any() else None
    # Where the logged probability differs from the model's, weights make the two agree.
    weights = weights * np.minimum(propensities[index, actions] / nuisances.taken[rows], 20)
    regression = SparseRegression(basis, x, centred, weights)

    advantages = np.zeros(propensities.shape)
    for turn in range(ROUNDS if critic else 2):
        effects = advantages[index, actions] - (advantages * propensities).sum(axis=1)
        if critic is None:
            surprises = panel.rewards[rows] - effects
        else:
            best = greedy(advantages, options)
            regrets = np.where(best < 0, 0, advantages[index, best] - advantages[index, actions])
            surprises = critic.errors(panel.rewards[rows] + regrets)
        target = noise.fit(surprises).errors + effects
        body = _body(target, choice)
        if turn == 0:
            regression.fit(body, screen=False)
        terms = regression.fit(body)
        advantages = terms.predict(x, len(contrasts)).T @ contrasts
    if body is not target:
        # What winsorising left out gets a fit of its own, in case an action works through it.
        regression.fitted[:] = 0
        terms = terms.plus(regression.fit(target - body, caution=TAIL_CAUTION))
    return LearnedPolicy(basis, design.history, terms, contrasts, tried, untried)


class _Critic:
    """A value function that is linear in the value features, plus a sparse sum of products."""

    def __init__(
        self,
        basis: list[Feature],
        x: np.ndarray,
        features: ValueFeatures,
        decay: np.ndarray,
        weights: np.ndarray,
    ) -> None:
        self.linear = TemporalDifferences(features, decay, weights)
        self.sparse = SparseRegression(basis, x, np.ones((1, len(decay))), weights)
        self.x, self.decay, self.observed = x, decay, weights > 0
        self.products = np.zeros(len(decay))
        # Over few steps the whole return is hardly noisier than a part, and needs no model.
        self.trace = max(TRACE, np.mean(decay == 0) / np.mean(decay > 0))

    def errors(self, rewards: np.ndarray) -> np.ndarray:
        """Improve the fit to these rewards [row], and give each λ-return less its state's value."""
        self.products = self.sparse.fit(self._errors(rewards) + self.products).predict(self.x)[0]
        return self._errors(rewards)

    def _errors(self, rewards: np.ndarray) -> np.ndarray:
        fit = self.linear.fit(rewards + following(self.products, self.decay) - self.products)
        return returns(fit.errors * self.observed, min(self.trace, 1) * self.decay)


def _contrasts(offered: np.ndarray, actions: int) -> np.ndarray:
    """[contrast, action]: each action against the rest, and a trend in case they are doses."""
    each = np.eye(actions)[offered]
    if len(offered) <= 2:
        return each[-1:] if len(offered) else np.zeros((1, actions))
    return np.vstack([each, np.linspace(-0.6, 0.6, len(offered)) @ each])


def _body(target: np.ndarray, choice: np.ndarray) -> np.ndarray:
    """The target itself, or if a few rows hold much of its variance, a winsorised version."""
    seen = target[choice]
    if not seen.any():
        return target
    bound = np.quantile(np.abs(seen), 1 - TAIL)
    held = seen.clip(-bound, bound)
    if not 0 < (held @ seen) ** 2 < 0.85 * (held @ held) * (seen @ seen):
        return target
    return target.clip(-bound, bound) * (held @ seen / (held @ held))
