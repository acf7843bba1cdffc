"""What `fit` returns."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from posterity._core.errors import InputError
from posterity.io.files import PathLike
from posterity.io.logs.reading import Reading
from posterity.io.logs.rules import is_table, stated_policy
from posterity.mdp.objectives import Horizon, Objective, horizon_of
from posterity.mdp.policies import policy_probabilities
from posterity.offline.document import appraisal_document, fit_document, support
from posterity.offline.findings import Appraisal, Finding, Findings
from posterity.offline.intervals import Interval
from posterity.offline.log import Log
from posterity.report import wording

if TYPE_CHECKING:
    import pandas as pd

    from posterity.agents.agent import Agent
    from posterity.inference.result import Inference
    from posterity.posteriors.posterior import Posterior


@dataclass(frozen=True, eq=False)
class Fit:
    """A learned policy and what is known of it. An interval is None if it is `withheld`."""

    log: Log
    reading: Reading
    objective: Objective
    prior: Any
    findings: Findings
    own: Appraisal | None = None

    @property
    def verdict(self) -> str:
        """Whether the learned policy is "better" than current practice, or "inconclusive"."""
        return self.findings.learned.verdict

    @property
    def current(self) -> Interval | None:
        return _given(self.findings.current)

    @property
    def learned(self) -> Interval | None:
        return _given(self.findings.learned.value)

    @property
    def gain(self) -> Interval | None:
        return _given(self.findings.learned.gain)

    @property
    def optimal(self) -> Interval | None:
        return _given(self.findings.optimum.optimal)

    @property
    def regret(self) -> Interval | None:
        return _given(self.findings.optimum.regret)

    @property
    def withheld(self) -> dict[str, str]:
        return self.to_dict()["withheld"]

    @property
    def policy(self) -> dict[Any, dict[Any, float]]:
        """`{state: {action: probability}}` in the log's labels; for a horizon, the first step's."""
        space = self.log.space
        return {
            state: {space.actions[at]: float(shares[at]) for at in np.flatnonzero(shares)}
            for state, shares in zip(space.states, self.findings.policy[0], strict=True)
            if shares.any()
        }

    def policy_table(self) -> "pd.DataFrame":
        """Each state's action and the rows behind it; for a horizon, at each step from 0."""
        import pandas as pd

        staged = isinstance(self.objective, Horizon)
        rows = [
            {"step": step} | row if staged else row
            for step in range(len(self.findings.policy))
            for row in support(self.log, self.findings, step)
        ]
        return pd.DataFrame(rows).astype({"action_rows": "Int64"})

    def evaluate(self, policy: Any) -> dict[str, Any]:
        """The `value`, `gain` and `verdict` of a policy that was not chosen by looking at this log.

        It is a dict or a function from a state to an action or to `{action: probability}`, a table
        of state, action and perhaps probability, or an array. Other states keep current practice.
        """
        return appraisal_document(self._compared(policy))

    def with_policy(self, policy: Any) -> "Fit":
        """This fit, with a policy of the user's own in its document and report."""
        return self if policy is None else replace(self, own=self._compared(policy))

    @property
    def posterior(self) -> "Posterior":
        """Given the log, under the stated model or else a Dirichlet prior."""
        from posterity.offline.beliefs import log_posterior

        return log_posterior(self.log, self.objective, self.prior)

    @property
    def inference(self) -> "Inference":
        """The posterior draws behind a fit under a model."""
        if self.prior is None:
            raise InputError("This fit has no model. For draws, use infer(fit.posterior).")
        return self.findings.judge.inference  # type: ignore[attr-defined]

    def agent(
        self, name: str | None = None, *, reward_range: Any = None, rng: Any = None, **options: Any
    ) -> "Agent":
        """An online agent that has seen the log.

        By default it samples, so as to keep the fit's prior, and `reward_range` is the log's.
        """
        from posterity.agents.registry import SAMPLING_DEFAULT
        from posterity.offline.beliefs import log_agent

        name = name or SAMPLING_DEFAULT
        return log_agent(self.log, self.objective, self.prior, name, reward_range, rng, options)

    def to_dict(self) -> dict[str, Any]:
        """As `posterity fit --json` prints it."""
        return fit_document(self.log, self.objective, self.findings, self.own)

    def save(self, folder: PathLike, settings: dict[str, Any] | None = None) -> None:
        """Write `policy.csv`, `result.json` and `report.html`.

        A folder that holds other results is refused, unless they came from the same `settings`.
        """
        from posterity.io.results import write_results
        from posterity.report.page import fit_page

        document = self.to_dict()
        pages = {"report": fit_page(document)}
        write_results(folder, settings, document, {"policy": self.policy_table()}, {}, pages)

    def __repr__(self) -> str:
        document = self.to_dict()
        lines = [f"{row.title}: {row.text}" for row in wording.quantities(document)]
        return "\n".join([document["headline"], *lines, *wording.rows_used(document)])

    def _compared(self, policy: Any) -> Appraisal:
        space, horizon = self.log.space, horizon_of(self.objective)
        if not (isinstance(policy, Mapping) or callable(policy) or is_table(policy)):
            return self.findings.judge.compare(policy_probabilities(policy, space, horizon))
        stated = stated_policy(policy, self.reading, space)
        any_allowed = (space.actions[action] for action in space.allowed.argmax(axis=1))
        whole = policy_probabilities(
            dict(zip(space.states, any_allowed, strict=True)) | stated, space
        )
        is_stated = np.array([state in stated for state in space.states])
        return self.findings.judge.compare(np.where(is_stated[:, None], whole, self.log.practice))


def _given(finding: Finding) -> Interval | None:
    return None if isinstance(finding, str) else finding
