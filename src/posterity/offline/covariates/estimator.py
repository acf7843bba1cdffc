"""`DoublyRobust`: the estimator for a log whose state is a row of covariates.

Clusters are dealt into folds. Nuisance models (`nuisances`) predict each fold from the others. A
policy is learned without each fold (`learning`) and scored on it (`scores`), and the scores give
intervals (`intervals`). The policy that is handed over is learned from every fold.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from posterity._core.blas import one_blas_thread
from posterity._core.errors import InputError, whole_number
from posterity._core.memory import require_memory
from posterity._core.randomness import stream
from posterity._core.types import Range, Seed, TableLike
from posterity.io.logs.covariates import Covariate, CovariateLog, read_covariate_log
from posterity.io.logs.labels import text_of
from posterity.io.logs.reading import Reading
from posterity.io.logs.stages import read_stages
from posterity.mdp.continuous import Policy
from posterity.mdp.objectives import AverageReward, Objective, horizon_of
from posterity.offline.covariates.extrapolation import reason_against_tails, time_in_tails
from posterity.offline.covariates.features import MAIN, make_design, running_mean
from posterity.offline.covariates.intervals import MOST_UNSUPPORTED, interval, reason_against_log
from posterity.offline.covariates.learning import LearnedPolicy, learn_policy
from posterity.offline.covariates.losses import (
    allowance,
    loss_weights,
    restricted_survival,
)
from posterity.offline.covariates.nuisances import fit_nuisances
from posterity.offline.covariates.panel import (
    Panel,
    assign_folds,
    fold_count,
    make_panel,
    training_rows,
)
from posterity.offline.covariates.policy import (
    HistoryPolicy,
    StatePolicy,
    distil,
    importance,
    where_choices_were,
)
from posterity.offline.covariates.scores import Scores, importance_ratios, join_folds, score_policy
from posterity.offline.covariates.values import value_features
from posterity.offline.estimator import Allowance, Estimate, Estimator, Target
from posterity.offline.rules import Column, FoundRule, Tree, as_shares
from posterity.offline.sequences import RULE_KEEPS_TO_DESIGN

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator

    from posterity.agents.agent import Agent
    from posterity.posteriors.posterior import Posterior

_TREE_ROWS = 5000
_BYTES_PER_CELL = 100  # for a column's features, and those of the value function


class DoublyRobust(Estimator):
    """Learns a policy from covariates, and judges it by cross-fitted, doubly robust scores.

    `fit` chooses it by itself where states are too many to count. Pass one as `estimator` to insist
    on it, or to give it learners of your own. Those are cloned for each fold, and see standardised
    numbers and indicators, with no missing values.

    Args:
        outcome: a scikit-learn regressor for the reward that follows a state. By default, a sparse
            regression on features of the covariates and their products.
        propensity: a scikit-learn classifier for the action, used unless the log's probabilities
            settle those of every action. By default, the like logistic regression.
        folds: into which subjects or clusters are dealt. A very large log needs fewer.

    Example:
        >>> import numpy as np, pandas as pd, posterity as po
        >>> from sklearn.linear_model import LinearRegression
        >>> rng = np.random.default_rng(0)
        >>> log = pd.DataFrame({"age": rng.normal(size=500), "action": rng.integers(2, size=500)})
        >>> log["reward"] = rng.normal(log.action * log.age)
        >>> estimator = po.DoublyRobust(outcome=LinearRegression())
        >>> po.fit(log, po.Horizon(1), state="age", estimator=estimator).verdict
        'better'

    References:
        Chernozhukov et al. (2018) on cross-fitting; Nie and Wager (2021) on the R-learner; Kallus
        and Uehara (2020) on the scores; Wang et al. (2020) on the sparse regression.
    """

    data: CovariateLog

    def __init__(
        self,
        outcome: "BaseEstimator | None" = None,
        propensity: "BaseEstimator | None" = None,
        folds: int = 5,
    ) -> None:
        wanted = ("outcome", outcome, "predict"), ("propensity", propensity, "predict_proba")
        for name, learner, method in wanted:
            is_fit = all(hasattr(learner, one) for one in ("get_params", "fit", method))
            if learner is not None and (isinstance(learner, type) or not is_fit):
                raise InputError(
                    f"{name} must be an instance of a scikit-learn estimator that has {method}, "
                    f"not {learner!r}."
                )
        self._learners = {"outcome": outcome, "propensity": propensity}
        self._fold_count = whole_number("folds", folds, least=2, most=20)

    def read(self, log: TableLike, reading: Reading, objective: Objective) -> CovariateLog:
        """Read the log, with its state as columns."""
        if isinstance(objective, AverageReward):
            raise InputError(
                "The average reward is not available with covariates. Use a discount or a horizon."
            )
        if reading.event and horizon_of(objective) != 1:
            raise InputError("A time to an event follows one decision, so use a horizon of 1.")
        read = read_covariate_log if reading.stages is None else read_stages
        return read(log, reading, horizon_of(objective))

    @one_blas_thread
    def learn(self) -> Policy:
        """Fit the nuisance models, and then the policy."""
        self._panel = panel = self._laid_out()
        if (panel.offered != panel.offered[:, :1]).any():
            note = "Some actions never follow others, so the policy keeps to sequences that occur."
            self.data.account.notes.append(f"{note} {RULE_KEEPS_TO_DESIGN}")
        self._design = make_design(panel)
        if not self.data.is_whole.all() or panel.sequential:
            weights = loss_weights(panel, self._design, self.data.rows.terminated)
            panel = replace(panel, weights=weights)
        self._survival = None
        if self.data.events is not None:
            limit = self.data.reading.restricted_to
            panel, self._survival = restricted_survival(
                panel, self._design, self.data.events, limit, self.data.costs
            )
        self._panel, rng = panel, stream(self.seed, 4)
        count = fold_count(panel, self._fold_count)
        self._folds, halves = (assign_folds(panel.clusters, parts, rng) for parts in (count, 2))
        halves = self._folds if count == 2 else halves
        # The rows that policies learn from: all but one fold in turn, and then each half.
        self._samples = [self._folds != fold for fold in range(count)] + [halves == 0, halves == 1]
        self._features = value_features(panel, self._design)
        self._nuisances = fit_nuisances(
            panel, self._design, self._features, self._folds, **self._learners
        )
        self._reason = reason_against_log(panel)
        self._scores: dict[str | bytes, Scores] = {}

        self._learned, has_choice = self._learn(np.ones(len(panel), bool)), Tree(0)
        if self.data.is_forced.any():
            rows = self._some(self.data.is_forced | (self.data.available & (panel.actions >= 0)))
            is_choice = self.data.available[rows]
            has_choice = where_choices_were(self._columns(rows), self._kinds(), is_choice)
        self._handed_over = HistoryPolicy(self._learned, panel.offered, has_choice)
        return StatePolicy(self.steps.space, self._handed_over)

    def estimate(self, policy: Target, baseline: Target | None = None) -> Estimate:
        """A fixed policy is an action for each of the log's rows, with −1 for current practice."""
        if self._reason:
            return Estimate.withheld(self._reason)
        sides = [side for side in (policy, baseline) if side is not None]
        if reason := next(filter(None, map(self._reason_against, sides)), None):
            return Estimate.withheld(reason)
        return interval(self._panel, *map(self._scored, sides))

    def allowance(self, policy: Target, baseline: Target | None = None) -> Allowance:
        """For outcomes that some actions lose more often than others."""
        panel, rows = self._panel, self.data.rows
        lost = ~self.data.is_whole & (
            rows.terminated | (panel.steps <= panel.steps[self.data.is_whole].max())
        )
        if self._reason or not (lost & panel.choice).any():
            return Allowance()
        other = None if baseline is None else self._scored(baseline)
        whole = replace(panel, weights=1.0 * self.data.is_whole) if self._survival else panel
        return allowance(whole, lost, self._nuisances.taken, self._scored(policy), other)

    def arm(self, action: int) -> Target:
        """The policy that takes one action wherever it is allowed."""
        return np.full(len(self._panel), action)

    def _kinds(self) -> list[Column]:
        """Those of the state and, over several steps, summaries of the episode so far."""
        space, history = self.steps.space, self._design.history
        own = [Column(name, space.categories.get(name)) for name in space.variables.names]
        return own + (history.kinds(space.actions, self.data.costs) if history else [])

    def rule(self) -> FoundRule:
        """A small tree that stands in for the learned policy."""
        return self._rule

    @cached_property
    def _rule(self) -> FoundRule:
        panel, rows = self._panel, self._some(self._panel.choice)
        losses = importance(self._learned, self._columns(rows), panel.allowed[rows])
        tree = self._distilled(self._learned, panel.choice)
        return FoundRule(tree, self._kinds(), as_shares(self._kinds(), losses))

    def choices(self) -> np.ndarray:
        """The learned policy's action in each step, given the steps before it."""
        chosen = self._learned.choose(self._design.values, self._panel.allowed)
        return np.where(self.data.available, chosen, -1)[self.data.is_whole]

    def column_values(self) -> list[np.ndarray]:
        """The values of the rule's columns in each step."""
        return self._columns(self.data.is_whole)

    def propensities(self) -> np.ndarray:
        """`[step, action]`: as logged where those settle them, and otherwise held out."""
        return self._nuisances.propensities[self.data.is_whole]

    def further_columns(self, steps: np.ndarray) -> np.ndarray:
        """`[step, column]`: the summaries of earlier rows, and the columns adjusted for."""
        design, own = self._design, len(self._panel.levels)
        is_further = [f.column >= own and f.kind in MAIN for f in design.basis]
        return design.at(np.flatnonzero(is_further), np.flatnonzero(self.data.is_whole)[steps]).T

    def saved_policy(self) -> dict[str, Any]:
        """The learned policy as plain data."""
        return {"kind": "covariates"} | self._handed_over.to_data()

    def method(self) -> dict[str, Any]:
        """Plain data on how the estimates were made, for the report."""
        reading, panel = self.data.reading, self._panel
        unit = "subjects" if reading.subject or not panel.sequential else "episodes"
        is_markov = panel.sequential and (
            panel.horizon is None or (not self._reason and self._scored("learned").memory < 1)
        )
        return {
            "estimator": "covariates",
            "intervals": "confidence",
            "state": list(reading.state),
            "adjust": list(reading.adjust),
            "folds": int(self._folds.max()) + 1,
            "units": int(panel.clusters.max()) + 1,
            "unit": "clusters" if reading.cluster else unit,
            "logged_probabilities": panel.probabilities is not None,
            "history": self._design.history is not None,
            "markov": bool(is_markov),
            "weighted_for_losses": bool(((panel.weights > 0) & (panel.weights != 1)).any()),
            "learners": {
                name: None if learner is None else type(learner).__name__
                for name, learner in self._learners.items()
            },
            "survival": self._survival and {"event": reading.event} | self._survival,
        }

    def posterior(self) -> "Posterior":
        """A posterior that has seen the log; see `Fit.agent` for its model."""
        return self.agent(None, None, self.seed, {}).posterior

    def agent(
        self, name: str | None, reward_range: Range | None, rng: Seed, options: dict[str, Any]
    ) -> "Agent":
        """An online agent that has seen the log; see `Fit.agent`."""
        from posterity.offline.posterior import covariate_agent

        if self._survival:
            raise InputError("An agent learns from rewards that are seen, not from censored times.")
        return covariate_agent(
            self.data, self.propensities(), self.objective, name, reward_range, rng, options
        )

    def _reason_against(self, policy: Target) -> str | None:
        panel, actions = self._panel, self._scored(policy).actions
        if isinstance(policy, np.ndarray) and (policy >= 0).all() and (actions < 0).all():
            return "This policy's actions were never among the choices in the log."
        taken = np.where(actions < 0, panel.actions, actions)[panel.choice]
        is_unseen = ~np.isin(taken, panel.actions[panel.weights > 0])
        if is_unseen.sum() > MOST_UNSUPPORTED * len(taken):
            action = text_of(self.steps.space.actions[taken[is_unseen][0]])
            return f"The log shows no outcome of the action {action}."
        return None

    def _laid_out(self) -> Panel:
        data = self.data
        rows, count = data.rows, len(data.rows.space.actions)
        width = rows.states.shape[1] + len(data.adjust) + count
        parts = {"features": _BYTES_PER_CELL * rows.size * width}
        require_memory("A fit with covariates", parts, "Use fewer rows or columns.")
        panel = make_panel(data, self.objective)
        if not panel.clusters.any():
            raise InputError(
                "With covariates, a policy is judged on subjects that it was not learned from, and "
                "the log has only one. Name the subject's column. For one long run, cut the state "
                "into bins (--bins), or state a model (--model linear or gp; in Python, prior)."
            )
        assert rows.subjects is not None
        is_new = np.diff(rows.subjects, prepend=-1) > 0
        if panel.horizon == 1 and data.reading.time and panel.probabilities is None:
            # Each row is an episode, but whoever chose its action saw the subject's earlier ones.
            earlier = (rows.rewards - np.nanmean(rows.rewards), 1.0 * rows.actions)
            last = [np.where(is_new, np.nan, np.roll(values, 1)) for values in earlier]
            past = [] if is_new.all() else [*last, running_mean(earlier[0], is_new)]
            return replace(panel, adjust=[*panel.adjust, *(Covariate(x, None) for x in past)])
        return panel

    def _learn(self, sample: np.ndarray) -> LearnedPolicy:
        rows = training_rows(self._panel, sample)
        return learn_policy(self._panel, self._design, self._features, self._nuisances, rows)

    @cached_property
    def _policies(self) -> list[LearnedPolicy]:
        by_fold = [self._learn(sample) for sample in self._samples[:-2]]
        by_half = by_fold[::-1] if len(by_fold) == 2 else map(self._learn, self._samples[-2:])
        return [*by_fold, *by_half]

    @cached_property
    def _advantages(self) -> np.ndarray:
        """`[row, action]`, each from the policy that did not see the row."""
        held = np.empty(self._panel.allowed.shape)
        for fold, policy in enumerate(self._policies[:-2]):
            is_held = self._folds[:, None] == fold
            np.copyto(held, policy.advantages(self._design.values), where=is_held)
        return held

    def _some(self, rows: np.ndarray) -> np.ndarray:
        """The indices of enough of these rows to grow a tree on."""
        return np.sort(stream(0).permutation(np.flatnonzero(rows))[:_TREE_ROWS])

    def _columns(self, rows: np.ndarray | slice) -> list[np.ndarray]:
        return [column[rows] for column in self._design.columns[: self._design.policy_columns]]

    def _distilled(self, policy: LearnedPolicy, sample: np.ndarray) -> Tree:
        rows = self._some(sample & self._panel.choice)
        return distil(policy, self._columns(rows), self._kinds(), self._panel.allowed[rows])

    @one_blas_thread
    def _scored(self, policy: Any) -> Scores:
        key = policy if isinstance(policy, str) else policy.astype(np.int8).tobytes()
        if key not in self._scores:
            fixed = [known for known in self._scores if isinstance(known, bytes)]
            if len(fixed) > self._panel.action_count:  # keep the arms, and the latest other
                del self._scores[fixed[0]]
            scores = self._score(policy)
            self._scores[key] = replace(scores, too_far=self._too_far(scores))
        return self._scores[key]

    def _too_far(self, scores: Scores) -> str | None:
        """Exact weights count only the states that the log has, so they need no such check."""
        panel, data = self._panel, self.data
        is_exact = not panel.sequential or (panel.horizon is not None and scores.memory == 1)
        if is_exact or (scores.actions < 0).all():
            return None
        ratios = importance_ratios(panel, self._nuisances, scores.actions)
        excess = time_in_tails(panel, self._design, ratios) - self._usual_tails
        adjusted = [name for name in data.reading.adjust if name not in data.reading.state]
        names = dict(enumerate(self.steps.space.variables.names))
        names |= dict(enumerate(adjusted, self._design.policy_columns))
        return reason_against_tails(panel, excess, names)

    @cached_property
    def _usual_tails(self) -> np.ndarray:
        return time_in_tails(self._panel, self._design, np.ones(len(self._panel)))

    def _score(self, policy: Any) -> Scores:
        panel, values = self._panel, self._design.values
        chosen: Mapping[str, Callable[[int], np.ndarray]] = {
            "learned": lambda at: self._policies[at].choose(values, panel.allowed),
            "rule": lambda at: self._distilled(self._policies[at], self._samples[at]).choose(
                self._columns(slice(None))
            ),
        }
        if isinstance(policy, str) and policy in chosen:
            return self._score_chosen(chosen[policy])
        actions = np.full(len(panel), -1) if isinstance(policy, str) else policy
        shared = panel, self._features, self._nuisances
        scores = score_policy(*shared, self._advantages, actions, is_fixed=True)
        if scores.memory == 1:
            return scores
        gain = (scores.totals - self._scored("current").totals).sum() / scores.episodes.sum()
        return replace(scores, extrapolated=float(gain))

    def _score_chosen(self, choose: Callable[[int], np.ndarray]) -> Scores:
        """Score the policies that `choose` makes from each sample.

        Each fold's policy gets weights of its own. Weights shared by all folds would balance only
        the average policy, and leave each fold with the optimism of the model that chose it.
        """
        count, shared = len(self._samples) - 2, (self._panel, self._features, self._nuisances)
        parts = (
            score_policy(*shared, policy.advantages(self._design.values), choose(fold), fold)
            for fold, policy in enumerate(self._policies[:count])
        )
        if count == 2:  # the two folds are the halves
            halves = list(parts)
            return join_folds(self._panel, self._folds, halves, halves)
        halves = [score_policy(*shared, self._advantages, choose(at)) for at in (count, count + 1)]
        return join_folds(self._panel, self._folds, parts, halves)
