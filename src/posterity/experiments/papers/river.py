"""Li and Laber's Table 1 and Figure 2: five ways of Thompson sampling in their RiverSwim."""

from functools import partial
from typing import Any

import numpy as np

from posterity._core.errors import whole_number
from posterity._core.work import job_count, tracked_job
from posterity.agents.loop import MISTAKES
from posterity.agents.problem import model_problem
from posterity.agents.registry import recipe
from posterity.environments.families import river
from posterity.experiments.compare import run_count
from posterity.experiments.papers.reproduction import Reproduction, Row, Settings
from posterity.experiments.watching import watch_runs
from posterity.inference.estimates import mean_band
from posterity.inference.reference import parameter_error

RUNS = 100

_CASES = {f"s{start}-theta{theta}": (start, theta) for start in (1, 3) for theta in (0.5, 0.9)}
_METHODS = {  # the agent, and its published row
    "epsilon-ts-0.05": ("epsilon-ts:exploration=0.05", (0.9628, 0.9747, 0.9622, 0.9748)),
    "epsilon-ts-1/t": ("epsilon-ts:exploration=1/t", (0.9836, 0.9993, 0.9846, 0.9993)),
    "tsmdp": ("tsmdp", (0.9872, 0.9998, 0.9998, 0.57)),
    "tsde": ("tsde", (0.9897, 0.9994, 0.9894, 0.9995)),
    "ds-psrl": ("ds-psrl", (0.9740, 0.9976, 0.9738, 0.9980)),
}
_CHECKPOINTS = np.array([10, 30, 100, 300, 1000, 3000, 10_000])

_NOTES = [
    "The share of optimal actions in 10,000 steps, with exact planning.",
    "A failed move right slips left. The paper's text says that it stays, but every method then "
    "scores about 1, and the table's pattern vanishes.",
    "At θ = 0.5 the optimal policy is close to switching, so the cells depend on how the paper "
    "planned, which it does not say.",
]


def reproduce(settings: Settings) -> Reproduction:
    runs, steps = run_count(settings.runs), int(_CHECKPOINTS[-1])
    seed, jobs = whole_number("seed", settings.seed, least=0), job_count(settings.jobs)
    agents = {method: recipe(name, prior="river") for method, (name, _) in _METHODS.items()}
    rows, errors = [], {}
    with tracked_job("Running", len(_CASES) * len(agents) * runs * steps, settings.progress) as job:
        for column, (case, (start, theta)) in enumerate(_CASES.items()):
            problem, measure = model_problem(river(theta, start), None), partial(_measure, theta)
            for method, agent in agents.items():
                measured, metrics_by_run = watch_runs(
                    agent, problem, _CHECKPOINTS, measure, runs=runs, seed=seed, jobs=jobs, job=job
                )
                optimal = 1 - metrics_by_run[MISTAKES, :, -1] / steps
                rows.append(Row.of_runs(case, method, _METHODS[method][1][column], optimal))
                errors[case, method] = measured["error"]
    figures = {"figure2": lambda: _figure(errors)}
    return Reproduction("RiverSwim (Li and Laber 2019)", runs, rows, _NOTES, figures)


def _measure(theta: float, running: Any, rng: np.random.Generator) -> dict[str, float]:
    return {"error": parameter_error(running, np.array([theta]))}


def _figure(errors: dict[tuple[str, str], np.ndarray]) -> Any:
    from posterity.report import curves, style

    figure, panels = style.panels(2, 2)
    for axes, (case, (start, theta)) in zip(panels, _CASES.items(), strict=True):
        bands = {method: mean_band(errors[case, method]) for method in _METHODS}
        curves.draw_decay(axes, _CHECKPOINTS, bands)
        style.label(axes, "Steps", "Mean |draw − θ|", f"From state {start}, θ = {theta}")
    return figure
