"""`Fit`: what an estimator found in a log, for Python, for JSON and for the report."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from posterity._core.types import PolicyLike, Range, Seed, TableLike
from posterity.io.files import PathLike
from posterity.mdp.objectives import Horizon, Objective, objective_to_json
from posterity.offline.estimator import Estimate, Estimator, Interval
from posterity.offline.policies import (
    Summary,
    decode_policy,
    encode_policy,
    policy_table,
    summarise,
)
from posterity.report import wording

if TYPE_CHECKING:
    import pandas as pd

    from posterity.agents.agent import Agent
    from posterity.inference.result import Inference
    from posterity.posteriors.posterior import Posterior

VERSION = 1


class Fit:
    """A policy learned from a log, and what is known of it. `fit` makes one.

    Each number is an `Interval` of `estimate`, `low` and `high`. It is None if the log cannot
    support it, and `withheld` then gives the reason.

    Attributes:
        estimator: the fitted `Estimator`, whose `steps` are the log's trajectories.
    """

    def __init__(self, estimator: Estimator, policy: PolicyLike | TableLike | None = None) -> None:
        self.estimator = estimator
        self._own = None if policy is None else self.evaluate(policy)
        optimal, regret, self._best_action = estimator.optimum()
        self._estimates = {
            "current": estimator.estimate("current"),
            "learned": estimator.estimate("learned"),
            "gain": estimator.estimate("learned", "current"),
            "optimal": optimal,
            "regret": regret,
        }

    @property
    def objective(self) -> Objective:
        """What a policy's value is."""
        return self.estimator.objective

    @property
    def verdict(self) -> str:
        """Whether the learned policy is "better" than current practice, or "inconclusive"."""
        return _verdict(self._estimates["gain"])

    @property
    def current(self) -> Interval | None:
        """The value of current practice: the behaviour policy, which made the log."""
        return self._estimates["current"].interval

    @property
    def learned(self) -> Interval | None:
        """The value of the learned policy."""
        return self._estimates["learned"].interval

    @property
    def gain(self) -> Interval | None:
        """The value of the learned policy, less that of current practice."""
        return self._estimates["gain"].interval

    @property
    def optimal(self) -> Interval | None:
        """The best value that any policy could have."""
        return self._estimates["optimal"].interval

    @property
    def regret(self) -> Interval | None:
        """How far the learned policy falls short of the optimal value."""
        return self._estimates["regret"].interval

    @property
    def withheld(self) -> dict[str, str]:
        """For each quantity that the log cannot support, the reason."""
        best = self._best_action
        return _reasons(self._estimates) | ({"best_action": best} if isinstance(best, str) else {})

    @property
    def policy(self) -> Any:
        """The learned policy.

        With finite states it is `{state: {action: probability}}` in the log's labels; for a
        horizon, the first step's. Otherwise call it on a state, or on a row for each subject.
        """
        return decode_policy(self.estimator)

    def policy_table(self) -> "pd.DataFrame":
        """Each state's action and the rows behind it; for a horizon, at each step from 0.

        With continuous states it has each logged state, the action taken, and the policy's first.
        """
        return policy_table(self.estimator, self._summary)

    def evaluate(self, policy: PolicyLike | TableLike) -> dict[str, Any]:
        """The `value`, `gain` and `verdict` of a policy that was not chosen by looking at this log.

        Args:
            policy: a dict or a function from a state to an action or to `{action: probability}`, a
                table of state, action and perhaps probability, or an array. States that it omits
                keep current practice. With continuous states it is one action, or a function of a
                row for each subject.
        """
        target = encode_policy(policy, self.estimator)
        found = {
            "value": self.estimator.estimate(target),
            "gain": self.estimator.estimate(target, "current"),
        }
        return {"verdict": _verdict(found["gain"]), **_numbers(found), "withheld": _reasons(found)}

    @property
    def posterior(self) -> "Posterior":
        """Given the log, under the stated model or else a Dirichlet prior."""
        return self.estimator.posterior()

    @property
    def inference(self) -> "Inference":
        """The posterior draws behind a fit under a model with finite states."""
        return self.estimator.inference()

    def agent(
        self,
        name: str | None = None,
        *,
        reward_range: Range | None = None,
        rng: Seed = None,
        **options: Any,
    ) -> "Agent":
        """An online agent that has seen the log.

        Args:
            name: by default one that samples, so as to keep the fit's prior.
            reward_range: the lowest and highest mean reward; by default, the log's.
            rng: a seed or a NumPy Generator.
            options: the named agent's options.
        """
        return self.estimator.agent(name, reward_range, rng, options)

    def to_dict(self) -> dict[str, Any]:
        """As `posterity fit --json` prints it. A report draws on nothing else."""
        estimator, summary = self.estimator, self._summary
        steps, account, best = estimator.steps, estimator.data.account, summary.best_action
        assert steps.subjects is not None
        assert steps.starts is not None
        policies = [summary.by_label(policy) for policy in summary.policy]
        document = {
            "format": VERSION,
            "verdict": self.verdict,
            "headline": "",
            "objective": str(self.objective),
            "objective_fields": objective_to_json(self.objective),
            "transitions": steps.size,
            "subjects": int(np.count_nonzero(np.bincount(steps.subjects))),
            "episodes": len(steps.starts),
            "rows": account.to_dict(),
            "notes": [*account.notes, *summary.notes],
            **_numbers(self._estimates),
            "best_action": None if best is None else summary.by_label(best),
            "withheld": self.withheld,
            "own_policy": self._own,
            "method": estimator.method(),
            "policy": policies[0],
            **({"policy_by_step": policies} if isinstance(self.objective, Horizon) else {}),
            "support": summary.support(),
            "more_data": summary.priorities(estimator.uncertainty_by_state()),
        }
        return document | {"headline": wording.headline(document)}

    def save(
        self, folder: PathLike, settings: dict[str, Any] | None = None, *, force: bool = False
    ) -> None:
        """Write `policy.csv`, `result.json` and `report.html`.

        A folder that holds other results is refused, unless they came from the same `settings` or
        `force` is true.
        """
        from posterity.io.results import write_results
        from posterity.report.page import fit_page

        document = self.to_dict()
        pages = {"report": fit_page(document)}
        write_results(
            folder, settings, document, {"policy": self.policy_table()}, {}, pages, force=force
        )

    def __repr__(self) -> str:
        document = self.to_dict()
        lines = [f"{row.title}: {row.text}" for row in wording.quantities(document)]
        return "\n".join([document["headline"], *lines, *wording.rows_used(document)])

    @cached_property
    def _summary(self) -> Summary:
        return summarise(self.estimator, self._best_action)


def _verdict(gain: Estimate) -> str:
    return "better" if gain.low > 0 else "inconclusive"


def _numbers(estimates: dict[str, Estimate]) -> dict[str, dict[str, float] | None]:
    return {name: found.interval and found.interval._asdict() for name, found in estimates.items()}


def _reasons(estimates: dict[str, Estimate]) -> dict[str, str]:
    return {name: found.reason for name, found in estimates.items() if found.reason}
