"""A fit with continuous states. Its document and report sum the policy up over bands of states."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from posterity._core.errors import InputError
from posterity.agents.agent import Agent
from posterity.agents.registry import recipe, spec_for
from posterity.io.logs.labels import binned
from posterity.io.logs.reader import read_log
from posterity.io.logs.reading import Reading
from posterity.mdp.columns import Variables
from posterity.mdp.objectives import Objective, horizon_of
from posterity.mdp.spaces import FiniteSpace
from posterity.mdp.task import Task, checked_range
from posterity.offline.continuous.analysis import ContinuousAnalysis
from posterity.offline.findings import Appraisal, Findings
from posterity.offline.log import ContinuousLog, Log
from posterity.offline.optimum import Drawing
from posterity.offline.result import Fit
from posterity.posteriors.regression import CHUNK

if TYPE_CHECKING:
    import pandas as pd

_BANDS = 6


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ContinuousFit(Fit):
    analysis: ContinuousAnalysis

    @property
    def policy(self) -> Any:
        """The plan for the posterior mean: call it on a state, or on a row for each subject."""
        return self.analysis.valued.plan

    def policy_table(self) -> "pd.DataFrame":
        """Each logged state, with the action taken and the policy's; for a horizon, its first."""
        import pandas as pd

        space, seen = self.analysis.log.space, self.analysis.log.transitions
        return pd.DataFrame(seen.states, columns=list(space.variables.columns)).assign(
            logged_action=space.labels[seen.actions], action=space.labels[_choices(self.analysis)]
        )

    @property
    def posterior(self) -> Any:
        return self.analysis.posterior.copy()

    @property
    def inference(self) -> Any:
        raise InputError("For draws with continuous states, use infer(fit.posterior).")

    def agent(
        self, name: str | None = None, *, reward_range: Any = None, rng: Any = None, **options: Any
    ) -> Any:
        posterior, log = self.analysis.posterior, self.analysis.log
        stated = {"prior": posterior.prior, "rewards": posterior.rewards}
        chosen = spec_for(name or "default", log.space, **options)
        task = Task(log.space, self.objective, checked_range(reward_range))
        return Agent(recipe(chosen.name, **stated | chosen.options), task, rng, log.transitions)

    def _compared(self, policy: Any) -> Appraisal:
        return self.analysis.compare(policy)


def fit_continuous(
    source: Any, reading: Reading, objective: Objective, prior: Any, drawing: Drawing, **lags: Any
) -> ContinuousFit:
    log = ContinuousLog.of(read_log(source, reading, variables=Variables(reading.state, **lags)))
    rewards = None if reading.reward_columns else reading.reward
    analysis = ContinuousAnalysis(log, objective, prior, rewards, drawing)
    banded, shares = _banded(log, _choices(analysis), horizon_of(objective))
    findings = Findings(
        shares[None],
        np.zeros((1, len(shares)), bool),
        analysis.current,
        analysis.learned,
        analysis.optimum,
        np.zeros(len(shares)),
        analysis,
        analysis.method,
    )
    return ContinuousFit(banded, reading, objective, prior, findings, analysis=analysis)


def _choices(analysis: ContinuousAnalysis) -> np.ndarray:
    states, plan = analysis.log.transitions.states, analysis.valued.plan
    starts = range(0, len(states), CHUNK)
    return np.concatenate([plan.choose(states[at : at + CHUNK], 0) for at in starts])


def _banded(log: ContinuousLog, choices: np.ndarray, horizon: int) -> tuple[Log, np.ndarray]:
    """The log in bands of the variable that best tells the choices apart, and each band's."""
    seen, actions, candidates = log.transitions, log.space.actions, []
    for column, name in enumerate(log.space.variables.names):
        labels, (band,) = binned(name, [seen.states[:, column]], _BANDS)
        counts = np.zeros((len(labels), len(actions)))
        np.add.at(counts, (band, choices), 1)
        shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
        candidates.append(((counts * shares).sum(), [f"{name} {x}" for x in labels], band, shares))
    _, labels, band, shares = max(candidates, key=lambda candidate: candidate[0])
    log.account.notes.append(
        "The policy depends on the whole state: a band shows only its commonest action there. "
        "policy.csv has its action in every logged state."
        + (" Both are for the first step." if horizon > 1 else "")
    )
    commonest = np.eye(len(actions))[shares.argmax(axis=1)] * shares.any(axis=1, keepdims=True)
    step = np.arange(seen.size) - log.firsts[log.episode]
    columns = log.subject, log.episode, step, band, seen.actions, seen.rewards, band
    return Log(
        FiniteSpace.of(labels, actions), *columns, None, band[log.firsts], log.account
    ), commonest
