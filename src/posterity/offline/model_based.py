"""The analysis under a model that the user states: its posterior, checked against the log."""

from dataclasses import replace
from typing import Any

import numpy as np

from posterity.inference.draws import Draws
from posterity.inference.infer import infer
from posterity.mdp.objectives import AverageReward, Discounted, Objective
from posterity.offline import model_checks, ordered
from posterity.offline.beliefs import log_posterior
from posterity.offline.evidence import Evidence
from posterity.offline.findings import Appraisal, Finding, Findings, Optimum
from posterity.offline.flattery import Flattery
from posterity.offline.intervals import Interval
from posterity.offline.log import Log
from posterity.offline.model_free import ModelFree
from posterity.offline.optimum import NO_DRAWS, USUAL_DRAWS, Drawing, completed
from posterity.posteriors.dirichlet import Dirichlet
from posterity.posteriors.increments import Increments
from posterity.posteriors.parametric.prior import Parametric
from posterity.solvers.exact import evaluate, solve


class ModelBased:
    """The policy is the best one for the posterior's mean model."""

    def __init__(self, log: Log, objective: Objective, prior: Any, drawing: Drawing) -> None:
        self.posterior = log_posterior(log, objective, prior)
        self.mean = self.posterior.mean()
        if prior.supplies_rewards and log.reward_rule is not None:
            log = replace(log, reward=self.mean.mean_rewards.ravel()[log.pair])
        self.log, self.objective, self.prior = log, objective, prior
        states, actions = log.space.shape
        self.solution = solve(self.mean, objective)
        choices = np.atleast_2d(self.solution.policy)[:, :states, None]
        self.policy = ((choices == np.arange(actions)) & log.space.allowed).astype(float)
        self.inference = infer(
            self.posterior,
            policy=completed(self.policy, log),
            start=log.start,
            draws=drawing.draws or 2 * USUAL_DRAWS,
            keep_q=False,
            seed=drawing.seed,
            jobs=drawing.jobs,
        )
        practice = ordered.nearest_practice(log) if isinstance(prior, Increments) else log.practice
        self.practice = practice[None]
        self._model_free = (
            None
            if isinstance(objective, AverageReward)
            else ModelFree(Evidence(log, objective, drawing.seed))
        )
        self._current = self._draws(self.practice)
        self.checks = self._checks()
        failures = [check.detail for check in self.checks if check.decisive and not check.passed]
        self.misfit = f"The model does not fit the log. {failures[0]}" if failures else None

    def findings(self) -> Findings:
        inference, withheld = self.inference, self.inference.withheld
        assert inference.regret is not None
        optimum = Optimum(
            self._finding(withheld.get("optimal_value", inference.optimal_value)),
            self._finding(withheld.get("regret", inference.regret)),
            self.misfit or withheld.get("best_action", inference.best_action),
        )
        learned = self.compare(self.policy)
        allowance = {}
        if not isinstance(self.prior, Dirichlet):
            flattery = Flattery.of(inference.regret)
            learned = Appraisal(*map(flattery.taken_from, learned))
            optimum = optimum._replace(optimal=flattery.taken_from(optimum.optimal))
            allowance = {"flattery": 0.0 if self.misfit else flattery.estimate}
        elif learned.verdict == "better":
            learned = self._if_held_out(learned)
        unsure = (1 - inference.best_action.max(axis=1)) * ~self.log.space.terminal
        return Findings(
            self.policy,
            np.zeros(self.policy.shape[:2], bool),
            self._finding(self._current),
            learned,
            optimum,
            unsure / (unsure.sum() or 1),
            self,
            self._method(learned.value) | allowance,
        )

    def compare(self, policy: np.ndarray) -> Appraisal:
        value, current = self._draws(policy), self._current
        if isinstance(value, str) or isinstance(current, str):
            gain = value if isinstance(value, str) else current
        else:
            with np.errstate(invalid="ignore"):
                difference = value.draws - current.draws
            gain = Draws(np.where(np.isclose(value.draws, current.draws, 1e-9, 0), 0, difference))
        return Appraisal(self._finding(value), self._finding(gain))

    def _draws(self, policy: np.ndarray) -> Draws | str:
        if (policy.any(axis=0) & ~self.log.space.allowed).any():
            return "The log has actions that are not allowed, and the model leaves those out."
        return self.inference.value_of(completed(policy, self.log))

    def _finding(self, draws: Draws | str) -> Finding:
        if self.misfit or isinstance(draws, str):
            return self.misfit or str(draws)
        interval = Interval(**draws.to_dict())
        return interval if np.isfinite(interval).all() else "Under the model it may have no end."

    def _if_held_out(self, learned: Appraisal) -> Appraisal:
        """An unstructured posterior flatters the policy that was chosen from it."""
        if self._model_free and self._model_free.findings(NO_DRAWS).learned.verdict == "better":
            return learned
        reason = (
            "Under a Dirichlet prior, a policy chosen from this log looks better than it is, and "
            "rows held out from its choice do not confirm a gain."
        )
        return Appraisal(reason, reason)

    def _checks(self) -> list[model_checks.Check]:
        log = self.log
        checks = [
            model_checks.check_transitions(log, self.mean.matrix),
            model_checks.check_returns(log, self.solution),
        ]
        if self._model_free is not None:
            if not isinstance(self._current, str):
                modelled, observed = self._mean_value(self.practice), self._model_free.current
                checks += model_checks.check_value("current practice", modelled, observed)
            modelled, observed = (
                self._mean_value(self.policy),
                self._model_free.compare(self.policy)[0],
            )
            checks += model_checks.check_value("the learned policy", modelled, observed)
        return checks

    def _mean_value(self, policy: np.ndarray) -> float:
        whole, states = completed(policy, self.log), len(self.log.start)
        added = [(0, 0)] * (whole.ndim - 2) + [(0, len(self.mean.states) - states), (0, 0)]
        values = evaluate(self.mean, np.pad(whole, added), self.objective).values
        return float(values[self.log.starts].mean())

    def _method(self, learned: Finding) -> dict[str, Any]:
        method: dict[str, Any] = {
            "intervals": "credible",
            "model": type(self.prior).__name__,
            "draws": len(self.inference.optimal_value),
            "checks": [check._asdict() for check in self.checks],
        }
        if self.misfit:
            return method
        if isinstance(self.objective, Discounted) and isinstance(learned, Interval):
            per_step = Interval(*(value * (1 - self.objective.discount) for value in learned))
            method["per_step"] = per_step._asdict()
        if isinstance(self.prior, Parametric):
            parameters = self.inference.parameters
            method["parameters"] = {name: draws.to_dict() for name, draws in parameters.items()}
        if isinstance(self.prior, Increments):
            method["thresholds"] = ordered.thresholds(
                self.log.space, self.policy[0], self.inference.best_action
            )
        return method
