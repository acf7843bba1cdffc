"""How fast an agent's posterior closes in on a known truth (Theorems 2.2, 2.3 and 3.1)."""

from typing import Any

import numpy as np

from posterity._core.errors import InputError, one_of, whole_number
from posterity._core.work import job_count, tracked_job
from posterity.agents.exploration import Exploration
from posterity.agents.loop import EPISODES, MISTAKES
from posterity.agents.problem import Problem, cohort_problem, model_problem
from posterity.agents.registry import recipe
from posterity.agents.spec import AgentSpec
from posterity.experiments.compare import MAX_STEPS, run_count, usual_size
from posterity.experiments.contracted import Contraction
from posterity.experiments.watching import Measure, watch_runs
from posterity.inference.distance import distance_weights
from posterity.inference.reference import SimulatedReference, SolvedReference
from posterity.io.sources import resolve_any_model
from posterity.mdp.columns import ColumnSpace
from posterity.mdp.continuous import ContinuousMDP
from posterity.mdp.finite import checked_model
from posterity.mdp.objectives import Objective, checked_objective
from posterity.posteriors.parametric.prior import Parametric

_EARLY_CHECKPOINTS, _FITTED_CHECKPOINTS = 7, 15
_FITTED_SPAN = 50  # by default, rates are fitted from 1/50 of the run to its end
_CHUNK = 1_000_000


def contraction(
    model: Any,
    agent: str | AgentSpec = "epsilon-ts",
    objective: Objective | None = None,
    *,
    steps: int | None = None,
    runs: int | None = None,
    draws: int | None = None,
    against: str = "steps",
    fit_from: int | None = None,
    theta: Any = None,
    policy: Any = None,
    seed: int = 0,
    jobs: int | None = None,
    progress: bool | None = None,
) -> Contraction:
    """Run an agent in a true model, and measure its posterior against that truth as data arrive.

    Args:
        model: an MDP, a ContinuousMDP with a density, or the name of a built-in, a file or a
            Gymnasium id.
        agent: the name or recipe of an agent that samples from a posterior.
        steps: by default, as for `compare`.
        runs: by default 50, or 10 with continuous states.
        draws: at each checkpoint of each run; by default 20, or 3 with continuous states.
        against: "steps" or "episodes": what the rates are powers of.
        fit_from: the step from which rates are fitted; by default `steps` / 50.
        theta: the true parameters of a parametric or linear prior, to measure their error too.
        policy: a fixed policy, to measure the error in its value too.
    """
    truth = resolve_any_model(model) if isinstance(model, str) else model
    if isinstance(truth, ContinuousMDP):
        problem, usual_runs, usual_draws = cohort_problem(truth, objective, None), 10, 3
    else:
        problem, usual_runs, usual_draws = model_problem(checked_model(truth), objective), 50, 20
    steps = whole_number(
        "steps", usual_size(problem).steps if steps is None else steps, 10, MAX_STEPS
    )
    runs = run_count(usual_runs if runs is None else runs)
    draws = whole_number("draws", usual_draws if draws is None else draws)
    seed, objective = whole_number("seed", seed, least=0), problem.task.objective
    fit_from = max(steps // _FITTED_SPAN, 1) if fit_from is None else fit_from
    fit_from = whole_number("fit_from", fit_from, most=steps // 2)
    by_episode = one_of("axis", against, {"steps": False, "episodes": True})
    spec = agent if isinstance(agent, AgentSpec) else recipe(agent)
    reference = _reference(truth, problem, spec, draws, theta, policy)

    early = np.geomspace(min(10, fit_from), fit_from, _EARLY_CHECKPOINTS)
    spread = np.append(early, np.geomspace(fit_from, steps, _FITTED_CHECKPOINTS))
    checkpoints = np.unique(spread.round()).astype(np.int64)
    with tracked_job("Running", runs * steps, progress) as job:
        settings = {"runs": runs, "seed": seed, "jobs": job_count(jobs)}
        curves, metrics_by_run = watch_runs(
            spec, problem, checkpoints, reference, job=job, **settings
        )

    times = metrics_by_run[EPISODES].mean(axis=0) if by_episode else checkpoints.astype(float)
    if times[-1] < 2:
        raise InputError("The runs finished hardly any episodes. Measure against steps.")
    kept = (times >= 1) & ~np.isnan(curves["distance"]).any(axis=0)
    if not kept.any():
        raise InputError("The runs gave the posterior too few transitions. Take more steps.")
    return Contraction(
        description=f"{agent if isinstance(agent, str) else spec.name} on "
        f"{model if isinstance(model, str) else truth}, {objective}",
        against="episodes" if by_episode else "steps",
        times=times[kept],
        fitted=(checkpoints >= fit_from)[kept],
        curves={name: curve[:, kept] for name, curve in curves.items()},
        suboptimal=None if problem.regret_withheld else metrics_by_run[MISTAKES][:, kept],
        exploration=_total_exploration(spec.exploration_rule, checkpoints)[kept],
    )


def _reference(
    truth: Any, problem: Problem, spec: AgentSpec, draws: int, theta: Any, policy: Any
) -> Measure:
    task, objective = problem.task, checked_objective(problem.task.objective)
    if isinstance(task.space, ColumnSpace):
        weights = distance_weights(truth, objective)
        return SimulatedReference(truth, objective, draws, theta, policy, weights)
    prior = spec.posterior(task)
    if prior is None:
        raise InputError(f"{spec.name} keeps no posterior. Choose one that samples, such as psrl.")
    if theta is not None:
        if not isinstance(prior.prior, Parametric):
            raise InputError("theta is for an agent with a parametric prior.")
        theta = prior.prior.parameters.vector(theta)
    return SolvedReference(truth, objective, draws, theta, policy)


def _total_exploration(exploration: Exploration | None, checkpoints: np.ndarray) -> np.ndarray:
    """Σ δ_t up to each checkpoint."""
    if exploration is None:
        return np.zeros(len(checkpoints))
    return np.cumsum(
        [
            sum(
                exploration.rates(first + 1, min(_CHUNK, stop - first)).sum()
                for first in range(start, stop, _CHUNK)
            )
            for start, stop in zip([0, *checkpoints], checkpoints, strict=False)
        ]
    )
