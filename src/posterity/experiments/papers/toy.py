"""Li and Laber's Figure 1: how fast the toy's posterior contracts."""

from typing import Any

from posterity.experiments.contracted import Contraction
from posterity.experiments.contraction import contraction
from posterity.experiments.papers.reproduction import Reproduction, Row, Settings

RUNS = 100

_AGENTS = {
    "uniform": "epsilon-ts:prior=toy,exploration=1",
    "epsilon-ts": "epsilon-ts:prior=toy,exploration=t^-0.25",
}
_SLOPES = {"parameter-slope": "parameter_error", "value-slope": "value_error"}
_PAPERS_GUIDES = (-0.5, -0.45, -0.25)

_NOTES = [
    "Log-log slopes from step 100 to 5,000. The paper prints none; its theorems promise nearly "
    "−1/2 for uniform actions and −1/4 for epsilon-ts.",
    "Both reach −1/2, because each parameter is learned whichever action is taken.",
    "One policy is optimal for every θ, so the regret is exactly 0.",
]


def reproduce(settings: Settings) -> Reproduction:
    options: dict[str, Any] = {
        "steps": 5000,
        "fit_from": 100,
        "theta": (0.2, 0.4),
    } | settings._asdict()
    studies = {case: contraction("toy", agent, **options) for case, agent in _AGENTS.items()}
    rows = [
        Row(case, method, None, *study.rates[error])
        for case, study in studies.items()
        for method, error in _SLOPES.items()
    ]
    figures = {"figure1": lambda: _figure(studies)}
    return Reproduction("The toy example (Li and Laber 2019)", settings.runs, rows, _NOTES, figures)


def _figure(studies: dict[str, Contraction]) -> Any:
    from posterity.report import style

    figure, panels = style.panels(3, 2, height=2.6)
    for row, error in enumerate([*_SLOPES.values(), "regret"]):
        for axes, (case, study) in zip(panels[2 * row :], studies.items(), strict=False):
            study.draw(axes, error, _PAPERS_GUIDES)
            style.label(axes, "Steps", "", f"{axes.get_title('left')}: {case}")
    return figure
