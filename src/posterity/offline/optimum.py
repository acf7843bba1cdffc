"""How much better than the learned policy any policy could be, where every action was tried.

The posterior of an optimum is biased upwards when actions nearly tie, so it gives only the upper
limit. The lower one is the learned policy's.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from posterity._core.errors import ConvergenceError
from posterity.offline.evidence import Evidence
from posterity.offline.findings import Finding, Optimum
from posterity.offline.intervals import Interval
from posterity.offline.log import Log

LEAST_DRAWS = 100  # whose "95%" interval holds 94% of the posterior, on average
USUAL_DRAWS = 1000
_MOST_WORK = 200_000_000  # draws × stages × distinct transitions, unless draws are asked for


class Drawing(NamedTuple):
    draws: int | None
    seed: int
    jobs: int | None


NO_DRAWS = Drawing(0, 0, 1)


def bounded_optimum(
    evidence: Evidence, policy: np.ndarray, learned: Finding, drawing: Drawing
) -> Optimum:
    if isinstance(learned, str):
        return _withheld(learned)
    if drawing.draws == 0:
        return _withheld("It needs posterior draws, and none were asked for.")
    work = USUAL_DRAWS * evidence.stages * (len(evidence.cell_pair) + 20 * evidence.log.visits.size)
    if reason := _too_thin(evidence.log):
        return _withheld(reason)
    if _is_confounded(evidence.log):
        return _withheld(
            "The logged probabilities show that more than the state bore on both the choice of "
            "action and its reward, which a posterior over these states cannot allow for."
        )
    if drawing.draws is None and work > _MOST_WORK:
        return _withheld("Posterior draws would be slow at this size. Ask for them: --draws 1000.")

    from posterity.inference.infer import infer
    from posterity.offline.beliefs import log_posterior

    log = evidence.log
    try:
        inference = infer(
            log_posterior(log, evidence.objective),
            policy=completed(policy, log),
            start=log.start,
            draws=drawing.draws or USUAL_DRAWS,
            keep_q=False,
            seed=drawing.seed,
            jobs=drawing.jobs,
        )
    except ConvergenceError as error:
        return _withheld(str(error))
    assert inference.regret is not None
    regret = Interval(float(inference.regret.median), 0.0, inference.regret.interval()[1])
    high = max(inference.optimal_value.interval()[1], learned.high)
    optimal = Interval(min(learned.estimate + regret.estimate, high), learned.low, high)
    if not np.isfinite([*regret, *optimal]).all():
        return _withheld("Under some models that fit the log, a policy could gain for ever.")
    return Optimum(optimal, regret, inference.withheld.get("best_action", inference.best_action))


def completed(policy: np.ndarray, log: Log) -> np.ndarray:
    """As `evaluate` and `infer` take it, with any allowed action where it has none."""
    whole = np.where(policy.any(axis=-1, keepdims=True), policy, log.space.uniform_policy())
    return whole[0] if len(whole) == 1 else whole


def _too_thin(log: Log) -> str | None:
    """Judged before any posterior is built, since most logs stop here."""
    from posterity.inference.trust import VISITS_FOR_VALUES, thinness

    met = np.bincount(log.outcome, minlength=len(log.start) + 1)[:-1] + log.start > 0
    thin = log.space.allowed & met[:, None] & (log.visits < VISITS_FOR_VALUES)
    return thinness(log.space, thin, log.visits, VISITS_FOR_VALUES) if thin.any() else None


def _is_confounded(log: Log) -> bool:
    """Whether, within a pair, rewards go with the probabilities at which it was chosen."""
    if log.probability is None:
        return False
    means = np.bincount(log.pair, log.reward) / np.maximum(np.bincount(log.pair), 1)
    shifts = np.bincount(log.pair, terms := (log.weight - 1) * (log.reward - means[log.pair]))
    variances = np.bincount(log.pair, terms**2)
    varies = variances > 1e-20 * (log.reward**2).mean()
    score = (shifts[varies] ** 2 / variances[varies]).sum()
    return bool(varies.any() and special.chdtrc(varies.sum(), score) < 0.01)


def _withheld(reason: str) -> Optimum:
    return Optimum(reason, reason, reason)
