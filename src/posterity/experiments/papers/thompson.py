"""Li and Laber's finite examples: the toy (Figure 1), and RiverSwim (Table 1 and Figure 2)."""

from functools import partial
from typing import Any

import numpy as np

from posterity._core.work import tracked_job
from posterity.agents.loop import MISTAKES
from posterity.agents.problem import model_problem
from posterity.agents.registry import recipe
from posterity.environments.families import river
from posterity.experiments.contraction import Contraction, contraction, measured_runs
from posterity.experiments.reproduce import Reproduction, Row, RunOptions
from posterity.inference.estimates import mean_band
from posterity.inference.reference import parameter_error

_TOY_AGENTS = {
    "uniform": "epsilon-ts:prior=toy,exploration=1",
    "epsilon-ts": "epsilon-ts:prior=toy,exploration=t^-0.25",
}
_SLOPES = {"parameter-slope": "parameter_error", "value-slope": "value_error"}
_PAPERS_GUIDES = (-0.5, -0.45, -0.25)

_TOY_NOTES = [
    "Log-log slopes from step 100 to 5,000. The paper prints none; its theorems promise nearly "
    "−1/2 for uniform actions and −1/4 for epsilon-ts.",
    "Both reach −1/2, because each parameter is learned whichever action is taken.",
    "One policy is optimal for every θ, so the regret is exactly 0.",
]


def reproduce_toy(settings: RunOptions) -> Reproduction:
    options: dict[str, Any] = {
        "steps": 5000,
        "fit_from": 100,
        "theta": (0.2, 0.4),
    } | settings._asdict()
    studies = {case: contraction("toy", agent, **options) for case, agent in _TOY_AGENTS.items()}
    rows = [
        Row(case, method, None, *study.rates[error])
        for case, study in studies.items()
        for method, error in _SLOPES.items()
    ]
    figures = {"figure1": lambda: _toy_figure(studies)}
    return Reproduction(
        "The toy example (Li and Laber 2019)", settings.runs, rows, _TOY_NOTES, figures
    )


def _toy_figure(studies: dict[str, Contraction]) -> Any:
    from posterity.report import style

    figure, panels = style.panels(3, 2, height=2.6)
    for row, error in enumerate([*_SLOPES.values(), "regret"]):
        for axes, (case, study) in zip(panels[2 * row :], studies.items(), strict=False):
            study.draw(axes, error, _PAPERS_GUIDES)
            style.label(axes, "Steps", "", f"{axes.get_title('left')}: {case}")
    return figure


_CASES = {f"s{start}-theta{theta}": (start, theta) for start in (1, 3) for theta in (0.5, 0.9)}
_METHODS = {  # the agent, and its published row
    "epsilon-ts-0.05": ("epsilon-ts:exploration=0.05", (0.9628, 0.9747, 0.9622, 0.9748)),
    "epsilon-ts-1/t": ("epsilon-ts:exploration=1/t", (0.9836, 0.9993, 0.9846, 0.9993)),
    "tsmdp": ("tsmdp", (0.9872, 0.9998, 0.9998, 0.57)),
    "tsde": ("tsde", (0.9897, 0.9994, 0.9894, 0.9995)),
    "ds-psrl": ("ds-psrl", (0.9740, 0.9976, 0.9738, 0.9980)),
}
_CHECKPOINTS = np.array([10, 30, 100, 300, 1000, 3000, 10_000])

_RIVER_NOTES = [
    "The share of optimal actions in 10,000 steps, with exact planning.",
    "A failed move right slips left. The paper's text says that it stays, but every method then "
    "scores about 1, and the table's pattern vanishes.",
    "At θ = 0.5 the optimal policy is close to switching, so the cells depend on how the paper "
    "planned, which it does not say.",
]


def reproduce_riverswim(settings: RunOptions) -> Reproduction:
    runs, steps = settings.runs, int(_CHECKPOINTS[-1])
    seed, jobs = settings.seed, settings.jobs
    agents = {method: recipe(name, prior="river") for method, (name, _) in _METHODS.items()}
    rows, errors = [], {}
    with tracked_job("Running", len(_CASES) * len(agents) * runs * steps, settings.progress) as job:
        for column, (case, (start, theta)) in enumerate(_CASES.items()):
            problem, measure = model_problem(river(theta, start), None), partial(_measure, theta)
            for method, agent in agents.items():
                measured, metrics_by_run = measured_runs(
                    agent, problem, _CHECKPOINTS, measure, runs=runs, seed=seed, jobs=jobs, job=job
                )
                optimal = 1 - metrics_by_run[MISTAKES, :, -1] / steps
                rows.append(Row.of_runs(case, method, _METHODS[method][1][column], optimal))
                errors[case, method] = measured["error"]
    figures = {"figure2": lambda: _river_figure(errors)}
    return Reproduction("RiverSwim (Li and Laber 2019)", runs, rows, _RIVER_NOTES, figures)


def _measure(theta: float, posterior: Any, rng: np.random.Generator) -> dict[str, float]:
    return {"error": parameter_error(posterior, np.array([theta]))}


def _river_figure(errors: dict[tuple[str, str], np.ndarray]) -> Any:
    from posterity.report import curves, style

    figure, panels = style.panels(2, 2)
    for axes, (case, (start, theta)) in zip(panels, _CASES.items(), strict=True):
        bands = {method: mean_band(errors[case, method]) for method in _METHODS}
        lines = curves.draw_decay(axes, _CHECKPOINTS, bands)
        style.label(axes, "Steps", "Mean |draw − θ|", f"From state {start}, θ = {theta}")
    style.share_legend(figure, lines)
    return figure
