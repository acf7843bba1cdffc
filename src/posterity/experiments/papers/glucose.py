"""Li and Laber's Table 2: insulin for 70 simulated patients."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from posterity._core.work import tracked_job
from posterity.agents.loop import REWARD, Pace, new_metrics
from posterity.agents.plain import PlainAgent
from posterity.agents.problem import cohort_problem
from posterity.agents.registry import recipe
from posterity.agents.spec import AgentSpec
from posterity.environments.families import NOISE_SD, glucose
from posterity.experiments.reproduce import Reproduction, Row, RunOptions
from posterity.inference.estimates import mean_band
from posterity.mdp.continuous import Policy
from posterity.mdp.objectives import Discounted, Horizon, Objective
from posterity.mdp.trajectories import History, Trajectories
from posterity.posteriors.linear import Linear
from posterity.solvers.fitted_q import FittedQ

_HORIZONS = (30, 50)
_PUBLISHED = {
    "epsilon-ts": (-27.68, -38.91),
    "ds-psrl": (-28.17, -46.05),
    "gold": (-18.48, -23.18),
    "naive-fqi": (-34.72, -41.68),
}
_COHORT = glucose()
_FQI, _FQI_OBJECTIVE = FittedQ(iterations=5, tuples=2100, trees=10), Discounted(0.9)
_THEIR_OPTIONS = {"prior": Linear(prior_sd=0.5, noise_sd=NOISE_SD), "planner": _FQI}

_NOTES = [
    "Total reward per patient after 30 and 50 steps. It is a simulation, and not dosing advice.",
    "The paper's four rows plan by fitted Q iteration, with 10 trees and a discount of 0.9. Its "
    "Bayesian rows have its prior, N(0, I/4), which lies 20 standard deviations from the truth.",
    "default is Algorithm 1 with our prior and planner, and the paper's δ = 0.05; default-greedy "
    "has δ = 0.",
    "gold knows the dynamics. The optimum, by dynamic programming, is about −17.8 and −22.3.",
]


class _Gold:
    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng
        self._policy: Policy | None = None

    def act(self, states: np.ndarray) -> np.ndarray:
        self._policy = self._policy or _FQI.plan(_COHORT, _FQI_OBJECTIVE, self._rng)
        return self._policy(states)

    def observe(self, *_: Any, **__: Any) -> None:
        """It has nothing to learn."""


class _NaiveFittedQ:
    """With no model, it fits Q to the history at every step."""

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng, self._history = rng, History(_COHORT.space.no_steps())

    def act(self, states: np.ndarray) -> np.ndarray:
        if not (seen := self._history.seen).size:
            return self._rng.integers(2, size=len(states))
        return _FQI.from_transitions(_COHORT.space, seen, _FQI_OBJECTIVE, self._rng)(states)

    def observe(self, *columns: np.ndarray, terminated: np.ndarray, truncated: bool) -> None:
        self._history.add(Trajectories(_COHORT.space, *(*columns, terminated)))


THEIRS: dict[str, AgentSpec] = {
    "epsilon-ts": recipe("epsilon-ts", **_THEIR_OPTIONS),
    "ds-psrl": recipe("ds-psrl", **_THEIR_OPTIONS),
    "gold": PlainAgent(make=_Gold),
    "naive-fqi": PlainAgent(make=_NaiveFittedQ),
}
OURS: dict[str, AgentSpec] = {
    "default": recipe("epsilon-ts"),
    "default-greedy": recipe("epsilon-ts", exploration=0),
}


def reproduce(settings: RunOptions) -> Reproduction:
    runs, seed = settings.runs, settings.seed
    # A discounted plan does not depend on the horizon, so one run serves for both.
    cells: list[tuple[str, Objective, int]] = [(m, _FQI_OBJECTIVE, max(_HORIZONS)) for m in THEIRS]
    cells += [(method, Horizon(steps), steps) for steps in _HORIZONS for method in OURS]
    curves = {(method, steps): np.empty((runs, steps)) for method, _, steps in cells}

    with tracked_job("Running", runs * sum(cell[2] for cell in cells), settings.progress) as job:

        def run(index: int) -> None:
            number, (method, objective, steps) = index // len(cells), cells[index % len(cells)]
            problem = cohort_problem(_COHORT, objective, None)
            metrics = new_metrics(problem.gaps, np.arange(1, steps + 1))
            running = problem.start_run((THEIRS | OURS)[method], metrics, seed, number)
            running.advance_to(steps, job, Pace())
            curves[method, steps][number] = metrics.curves[REWARD]

        # Threads pay here, since trees are grown and matrices multiplied without the GIL.
        job.run(run, runs * len(cells), settings.jobs)

    def totals(method: str, steps: int) -> np.ndarray:
        return curves[method, steps if method in OURS else max(_HORIZONS)][:, :steps]

    rows = [
        Row.of_runs(
            f"T{steps}",
            method,
            _PUBLISHED[method][case] if method in _PUBLISHED else None,
            totals(method, steps)[:, -1],
        )
        for case, steps in enumerate(_HORIZONS)
        for method in THEIRS | OURS
    ]
    title = "The glucose study (Li and Laber 2019, Table 2)"
    return Reproduction(title, runs, rows, _NOTES, {"reward": partial(_figure, totals)})


def _figure(totals: Callable[[str, int], np.ndarray]) -> Any:
    from posterity.report import curves, style

    figure, (axes,) = style.panels(width=6.5, height=4.2)
    steps = max(_HORIZONS)
    bands = {method: mean_band(totals(method, steps)) for method in THEIRS | OURS}
    curves.draw_totals(axes, np.arange(1, steps + 1), bands, log=False)
    style.label(axes, "Step", "Cumulative reward per patient", "Glucose (mean, 95% band)")
    return figure
