"""How much better than the learned policy any policy could be, where every action was tried.

The posterior of an optimum is biased upwards when actions nearly tie, so it gives only the upper
limit. The lower one is the learned policy's.
"""

import numpy as np
from scipy import special

from posterity._core.errors import ConvergenceError
from posterity.offline.empirical import EmpiricalMDP
from posterity.offline.estimator import Estimate, Estimator, Optimum

DRAWS = 1000
NOT_ALWAYS_A_CHOICE = "These are not computed if some rows had no choice of action."
_MOST_WORK = 200_000_000  # draws × stages × distinct transitions, unless draws are asked for


def bounded_optimum(estimator: Estimator, mdp: EmpiricalMDP) -> Optimum:
    learned = estimator.estimate("learned")
    if reason := learned.reason or _reason_not_to_draw(mdp, estimator.draws):
        return Optimum.withheld(reason)

    from posterity.offline.posterior import finite_posterior, infer_policy

    posterior = finite_posterior(estimator.data, estimator.objective)
    try:
        inference = infer_policy(estimator, posterior, estimator.policy, DRAWS)
    except ConvergenceError as error:
        return Optimum.withheld(str(error))
    assert inference.regret is not None
    regret = Estimate(float(inference.regret.median), 0.0, inference.regret.interval()[1])
    high = max(inference.optimal_value.interval()[1], learned.high)
    optimal = Estimate(min(learned.estimate + regret.estimate, high), learned.low, high)
    if not np.isfinite([*regret[:3], *optimal[:3]]).all():
        return Optimum.withheld(
            "Under some models that fit the log, a policy could earn for ever. Use a discount."
        )
    return Optimum(optimal, regret, inference.withheld.get("best_action", inference.best_action))


def _reason_not_to_draw(mdp: EmpiricalMDP, draws: int | None) -> str | None:
    """Judged before any posterior is built, since most logs stop here."""
    if draws == 0:
        return "It needs posterior draws, and none were asked for."

    from posterity.inference.trust import VISITS_FOR_VALUES, thinness

    if mdp.forced.any():
        return NOT_ALWAYS_A_CHOICE
    visits = mdp.visits[:, :-1]
    is_met = np.bincount(mdp.steps.outcomes, minlength=mdp.states + 1)[:-1] + mdp.start > 0
    is_thin = mdp.space.allowed & is_met[:, None] & (visits < VISITS_FOR_VALUES)
    if is_thin.any():
        return thinness(mdp.space, is_thin, visits, VISITS_FOR_VALUES)
    if _is_confounded(mdp):
        return (
            "Within a state, rewards vary with the logged probabilities. So something outside the "
            "state affected both the action and the reward. The other estimates allow for that by "
            "weighting, but these cannot."
        )
    work = DRAWS * (mdp.horizon or 1) * (len(mdp.cell_pair) + 20 * mdp.visits.size)
    if draws is None and work > _MOST_WORK:
        return "This needs posterior draws, which are slow here. To make them, say --draws 1000."
    return None


def _is_confounded(mdp: EmpiricalMDP) -> bool:
    """Whether, within a pair, rewards go with the probabilities at which it was chosen."""
    steps = mdp.steps
    if steps.probabilities is None:
        return False
    means = np.bincount(steps.pairs, steps.rewards) / np.maximum(np.bincount(steps.pairs), 1)
    terms = (mdp.weights - 1) * (steps.rewards - means[steps.pairs])
    shifts = np.bincount(steps.pairs, terms)
    variances = np.bincount(steps.pairs, terms**2)
    varies = variances > 1e-20 * (steps.rewards**2).mean()
    score = (shifts[varies] ** 2 / variances[varies]).sum()
    return bool(varies.any() and special.chdtrc(varies.sum(), score) < 0.01)
