"""An effect of each treatment on all the subject's later rewards, which never fades.

Randomisation says little of it: a trial of a hundred people measures a cost that outweighs the
treatment's benefit to about one standard error, and only by its end. But such a cost must also make
rewards fall in step with the treatments given, and that shows much sooner. So the ways in which
rewards may drift are weighed against each other, and a lasting effect counts while it is more
probable than not. Acting on it changes the rate of treatment, which then tests it.
"""

import numpy as np

from posterity.posteriors.mixed.regression import Coefficients, Likelihood, Priors, model_average
from posterity.posteriors.mixed.terms import NEGLIGIBLE, Terms

# Sizes are in standard deviations of the reward. The steady drift and the lasting effect are totals
# over all the rewards that a subject's first decision is judged by. The lasting effect's prior
# keeps away from 0, since one too small to change a decision is not worth the noise that it adds.
_WEIGHTS, _WANDERING, _STEADY, _NOVELTY, _MEANS, _SDS = np.transpose(
    [
        # prior probability; sd of each of three drifts; mean and sd of the lasting effect
        (0.290, 0.0, 0.00, 0.0, 0.0, 0.0),  # no drift
        (0.040, 0.0, 0.50, 0.0, 0.0, 0.0),  # a steady one
        (0.330, 0.0, 0.15, 0.3, 0.0, 0.0),  # the study's novelty wears off
        (0.020, 0.1, 0.50, 0.3, 0.0, 0.0),  # any shape
        (0.225, 0.0, 0.00, 0.0, -0.5, 0.2),  # a lasting cost
        (0.033, 0.0, 0.00, 0.0, -1.2, 0.5),
        (0.054, 0.0, 0.00, 0.0, 0.5, 0.2),  # a lasting gain
        (0.008, 0.0, 0.00, 0.0, 1.2, 0.5),
    ]
)


def lasting_effect(
    terms: Terms, values: np.ndarray, priors: Priors, found: Coefficients, reach: float
) -> float:
    """Of one treatment on each later reward, or 0 unless it is more probable than not.

    `found` is the fit of `values[term, row]`, and a first decision is judged by `reach` rewards.
    """
    steady, novelty, lasting = terms.among("drift")
    context, steps = terms.at["context"], values[steady]
    if not steps.any():
        return 0.0
    # A field such as the day of the study would explain any drift, so each loses its own.
    change = np.eye(len(found.sds))
    change[steady, context] = -(values[context] @ steps) / (steps @ steps)
    precision, shift = found.likelihood
    data = Likelihood(change.T @ precision @ change, change.T @ shift)

    sds = np.tile(found.sds * np.sqrt(found.weights @ priors.alternatives**2), (len(_WEIGHTS), 1))
    sds[:, terms.at["trend"]], sds[:, novelty] = _WANDERING[:, None], _NOVELTY
    sds[:, steady], sds[:, lasting] = _STEADY / reach, _SDS / reach
    means = np.tile(priors.means, (len(_WEIGHTS), 1))
    means[:, lasting] = _MEANS / reach
    weights, means, _ = model_average(data, _WEIGHTS, means, np.where(sds > 0, sds, NEGLIGIBLE))
    for side in (_MEANS < 0, _MEANS > 0):
        if weights[side].sum() > 0.5:
            return float(weights[side] @ means[side, lasting])
    return 0.0
