"""What a continuous model says of a log: current practice, a plan, and the gain between them."""

from typing import Any

import numpy as np

from posterity.inference.draws import Draws
from posterity.inference.rollouts import Valued, rollout_steps, simulate_values
from posterity.inference.trust import too_few_uses
from posterity.mdp.continuous import chooser
from posterity.mdp.objectives import Objective
from posterity.mdp.task import Task
from posterity.offline.continuous import checks
from posterity.offline.continuous.practice import Practice
from posterity.offline.findings import Appraisal, Finding, Optimum
from posterity.offline.flattery import Flattery
from posterity.offline.intervals import Interval
from posterity.offline.log import ContinuousLog
from posterity.offline.model_checks import Check
from posterity.offline.optimum import Drawing
from posterity.posteriors.gaussian_process import GaussianProcess
from posterity.posteriors.linear import Linear
from posterity.posteriors.priors import posterior_of
from posterity.posteriors.regression import RegressionPosterior

_BEST_ACTION = "It varies within each band. For a state, see fit.agent().probabilities(state)."
_EXACT = 1e-3  # a residual this small beside its target's spread is the prior's shrinkage


class ContinuousAnalysis:
    def __init__(
        self, log: ContinuousLog, objective: Objective, prior: Any, rewards: Any, drawing: Drawing
    ) -> None:
        self.log, self._objective, self._drawing = log, objective, drawing
        steps = rollout_steps(objective)
        self.posterior = self._posterior(prior, rewards)
        is_linear = isinstance(self.posterior.prior, Linear)
        if rewards is None and is_linear and not self._curvature("rewards").passed:
            log.account.notes.append("Rewards are not linear, so a Gaussian process models them.")
            self.posterior = self._posterior(prior, GaussianProcess())

        self._starts = log.transitions.states[log.firsts]
        self._practice = Practice(log.transitions, drawing.seed)
        self.checks = [
            *([self._curvature("dynamics")] if is_linear else []),
            checks.check_memory(log, self._residuals("dynamics")),
            checks.check_practice(
                log, self.posterior.mean(self._starts), self._practice(-1), steps
            ),
        ]
        failed = [check.detail for check in self.checks if check.decisive and not check.passed]
        self._reason = too_few_uses(self.posterior) or (
            f"The model does not fit the log: {failed[0]}" if failed else None
        )
        self.valued = self._simulate({})
        self._flattery = Flattery.of(self.valued.shortfall("learned")[1])

    @property
    def current(self) -> Finding:
        return self._finding(self.valued.by_name["current"].draws)

    @property
    def learned(self) -> Appraisal:
        found = self._against_practice(self.valued, "learned")
        return Appraisal(*map(self._flattery.taken_from, found))

    @property
    def optimum(self) -> Optimum:
        optimal, regret = map(self._finding, self.valued.shortfall("learned"))
        return Optimum(self._flattery.taken_from(optimal), regret, self._reason or _BEST_ACTION)

    @property
    def method(self) -> dict[str, Any]:
        current, learned = (self.valued.by_name[name] for name in ("current", "learned"))
        is_linear = isinstance(self.posterior.prior, Linear)
        return {
            "model": "linear" if is_linear else "Gaussian process",
            "intervals": "credible",
            "draws": len(current.changes),
            "flattery": 0.0 if self._reason else self._flattery.estimate,
            "monte_carlo_error": {
                "current": current.error,
                "learned": learned.error,
                "gain": learned.minus(current).error,
            },
            "parameters": {
                f"{row['target']}, {row['term']}": {key: row[key] for key in Interval._fields}
                for row in self.posterior.parameter_rows()
                if row["identified"] and not self._reason
            },
            "checks": [check._asdict() for check in self.checks],
        }

    def compare(self, policy: Any) -> Appraisal:
        choose = chooser(self.log.space, policy)
        return self._against_practice(self._simulate({"own": lambda _: choose}), "own")

    def _posterior(self, prior: Any, rewards: Any) -> RegressionPosterior:
        earned = self.log.transitions.rewards
        task = Task(self.log.space, self._objective, (earned.min(), earned.max()))
        posterior: Any = posterior_of(task, prior, rewards)
        posterior.add(self.log.transitions)
        return posterior

    def _residuals(self, name: str) -> np.ndarray:
        residuals, seen = self.posterior.residuals(name), self.log.transitions
        targets = seen.rewards if name == "rewards" else seen.next_states[:, self.log.space.outputs]
        return residuals * (np.nanstd(residuals, axis=0) > _EXACT * targets.std(axis=0))

    def _curvature(self, name: str) -> Check:
        return checks.check_curvature(self.log, self._residuals(name), name)

    def _simulate(self, policies: dict[str, Any]) -> Valued:
        return simulate_values(
            self.posterior,
            self._objective,
            {"current": self._practice} | policies,
            self._starts,
            starts_are_a_sample=True,
            draws=2 if self._reason else self._drawing.draws,  # then only the plan is of use
            paths=None,
            planner=None,
            seed=self._drawing.seed,
            progress=None,
        )

    def _against_practice(self, valued: Valued, name: str) -> Appraisal:
        own = valued.by_name[name]
        gain = own.minus(valued.by_name["current"])
        return Appraisal(self._finding(own.draws), self._finding(gain.draws))

    def _finding(self, draws: Draws) -> Finding:
        return self._reason or Interval(**draws.to_dict())
