"""`fit`: a log in, a decision out."""

import inspect
from dataclasses import replace
from typing import Any

from posterity._core.errors import InputError, whole_number
from posterity._core.work import job_count
from posterity.io.logs.reader import read_log
from posterity.io.logs.reading import Reading
from posterity.mdp.objectives import Objective, checked_objective, horizon_of
from posterity.offline.evidence import Evidence
from posterity.offline.log import Log
from posterity.offline.model_free import ModelFree
from posterity.offline.optimum import LEAST_DRAWS, Drawing
from posterity.offline.result import Fit
from posterity.posteriors.priors import names_function_prior


def fit(
    log: Any,
    objective: Objective | None = None,
    *,
    prior: Any = None,
    policy: Any = None,
    lags: int = 0,
    inputs: Any = (),
    draws: int | None = None,
    seed: int = 0,
    jobs: int | None = None,
    **reading: Any,
) -> Fit:
    """Learn a policy from a log, and say whether it beats current practice.

    Args:
        log: a CSV, TSV or Parquet file, or a pandas or Polars frame.
        objective: what to maximise. Values are from the states in which the log's episodes began.
        prior: a model of the dynamics, such as `Increments` or `Parametric`. With one, intervals
            are those of its posterior. Without, they are confidence intervals that need no model.
            With `Linear` or `GaussianProcess` the states are real numbers, and a function given as
            the reward is as for `ContinuousMDP`.
        lags, inputs: for those two, as for `Variables`.
        policy: one of your own to evaluate as well; see `Fit.evaluate`.
        draws: from the posterior, at least 100. By default, a number that suits the size of the
            log. Without a model, 0 does without them.
        seed: for the folds and the draws. The order of rows and `jobs` change nothing.
    """
    objective = checked_objective(objective)
    drawing = Drawing(
        None if draws is None else _checked_draws(draws, prior),
        whole_number("seed", seed, least=0),
        job_count(jobs),
    )
    check_reading_options("fit", reading)
    if names_function_prior(prior):
        from posterity.offline.continuous.result import fit_continuous

        variables = {"lags": lags, "inputs": inputs}
        found = fit_continuous(log, Reading(**reading), objective, prior, drawing, **variables)
        return found.with_policy(policy)
    if lags or inputs:
        raise InputError("lags and inputs are for a linear or Gaussian-process model. Name one.")
    if prior is not None:
        return _fit_model(log, reading, objective, prior, drawing).with_policy(policy)
    how = Reading(**reading)
    steps = Log.of(read_log(log, how, horizon_of(objective)))
    findings = ModelFree(Evidence(steps, objective, drawing.seed)).findings(drawing)
    return Fit(steps, how, objective, None, findings).with_policy(policy)


fit.__doc__ = f"{inspect.getdoc(fit)}\n\n{inspect.getdoc(Reading)}"


def check_reading_options(caller: str, options: Any) -> None:
    known = inspect.signature(Reading).parameters
    if unknown := [name for name in options if name not in known]:
        raise InputError(
            f"{caller} has no option {unknown[0]!r}. For the log, it has: {', '.join(known)}."
        )


def _checked_draws(draws: Any, prior: Any) -> int:
    count = whole_number("draws", draws, least=0)
    if count < LEAST_DRAWS and (count or prior is not None):
        raise InputError(
            f"A 95% interval needs at least {LEAST_DRAWS} posterior draws, not {count}. "
            "Ask for more, or leave draws out."
        )
    return count


def _fit_model(
    log: Any, reading: dict[str, Any], objective: Objective, prior: Any, drawing: Drawing
) -> Fit:
    from posterity.offline import ordered
    from posterity.offline.model_based import ModelBased
    from posterity.posteriors.dirichlet import Dirichlet
    from posterity.posteriors.increments import Increments
    from posterity.posteriors.priors import checked_prior

    if checked_prior(prior).supplies_rewards:
        if reading.get("reward_table") is not None or callable(reading.get("reward")):
            raise InputError("The model's function returns the rewards, so give no other rule.")
        if reading.get("reward") is None and prior.reward_noise in (None, "ignore"):
            reading = reading | {"reward": lambda state, action: 0.0}  # the model's take its place
    how, horizon = Reading(**reading), horizon_of(objective)
    if not isinstance(prior, Dirichlet):  # only it can explain an ending in no terminal state
        horizon = int(horizon == 1)
    steps = Log.of(read_log(log, how, horizon))
    if isinstance(prior, Increments):
        if states := ordered.ordered_states(steps, how):
            steps = Log.of(read_log(log, replace(how, states=states), horizon))
        prior = ordered.fitted_increments(prior, steps)
    analysis = ModelBased(steps, objective, prior, drawing)
    return Fit(analysis.log, how, objective, prior, analysis.findings())
