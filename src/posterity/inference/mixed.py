"""The posterior of policies' values under a mixed-effects model.

A value is a new subject's. Policies see the context and the step, and not who the subject is.
"""

from functools import partial
from typing import Any

import numpy as np

from posterity._core.blas import one_blas_thread
from posterity._core.errors import whole_number
from posterity._core.randomness import stream
from posterity._core.work import tracked_job
from posterity.inference.draws import Draws
from posterity.inference.result import Inference, value_by_repeating
from posterity.inference.rollouts import DRAWS
from posterity.inference.ties import DRAWS_BIAS_PER_GAP, limiting_gap
from posterity.inference.trust import too_few_uses
from posterity.mdp.continuous import rollout_steps
from posterity.mdp.objectives import Objective, discount_of
from posterity.posteriors.mixed.prior import MixedPosterior

MAX_DRAWS = 100_000


@one_blas_thread
def infer_mixed(
    posterior: MixedPosterior,
    objective: Objective,
    policy: Any,
    *,
    start: Any,
    draws: int | None,
    seed: int,
    progress: bool | None,
) -> Inference:
    """The arguments are those of `infer`."""
    draws = whole_number("draws", DRAWS if draws is None else draws, least=2, most=MAX_DRAWS)
    steps, discount = rollout_steps(objective), discount_of(objective)
    mean = posterior.mean(start)
    plan = mean.plan(steps, discount)[0]
    planned_usage = mean.population.usage_of(plan, steps)
    usage = planned_usage if policy is None else mean.population.usage_of(policy, steps)
    values, planned, optimal = np.empty((3, draws))
    with tracked_job("Solving", draws, progress) as job:
        for draw, model in enumerate(posterior.sample(draws, stream(seed))):
            values[draw] = model.value(usage, discount)
            planned[draw] = model.value(planned_usage, discount)
            optimal[draw] = max(model.plan(steps, discount)[1], values[draw])
            job.report(1)
    bias = DRAWS_BIAS_PER_GAP * limiting_gap(optimal - planned)
    found = {"optimal_value": Draws(optimal, below=bias)}
    if policy is not None:
        found |= {"value": Draws(values), "regret": Draws(optimal - values, below=bias, least=0.0)}
    reason = too_few_uses(posterior, each_action=True)
    if posterior.fitted.mediated.any():
        reason = reason or (
            "The actions change later contexts, and this model's values do not allow for that. "
            "Use fit on the log."
        )
    if posterior.fitted.lasting and steps > 1:
        reason = reason or (
            "Rewards drift in step with the treatments given, as if each had an effect that never "
            "fades, and this model's values do not allow for that. Use fit on the log."
        )
    options: dict[str, Any] = {"start": start, "draws": draws, "seed": seed, "progress": progress}
    return Inference(
        posterior,
        objective,
        dict.fromkeys(found, reason) if reason else {},
        partial(value_by_repeating, partial(infer_mixed, posterior, objective, **options)),
        optimal_value=found["optimal_value"],
        value=found.get("value"),
        regret=found.get("regret"),
        plan=plan,
    )
