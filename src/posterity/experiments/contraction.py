"""How fast an agent's posterior closes in on a known truth (Theorems 2.2, 2.3 and 3.1)."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from posterity._core.errors import InputError, one_of, whole_number
from posterity._core.randomness import stream
from posterity._core.types import PolicyLike
from posterity._core.work import Job, job_count, tracked_job
from posterity.agents.exploration import Exploration, greedy_part
from posterity.agents.lineup import Lineup, LineupLearner
from posterity.agents.loop import EPISODES, MISTAKES, Pace, new_metrics
from posterity.agents.play import GameProblem, game_problem
from posterity.agents.problem import MEASURING, Problem, cohort_problem, model_problem
from posterity.agents.registry import spec_for
from posterity.agents.spec import AgentSpec
from posterity.experiments.runs import MAX_STEPS, defaults_for, run_count
from posterity.inference.distance import distance_weights
from posterity.inference.estimates import Rate, fitted_rate, mean_band, mean_over_runs
from posterity.inference.reference import GameReference, SimulatedReference, SolvedReference
from posterity.io.files import PathLike
from posterity.io.results import write_results
from posterity.io.sources import resolve_any_model, resolve_game
from posterity.mdp.columns import ColumnSpace
from posterity.mdp.continuous import ContinuousMDP
from posterity.mdp.finite import MDP, checked_model
from posterity.mdp.game import Game
from posterity.mdp.objectives import Objective, checked_objective
from posterity.posteriors.parametric.prior import Parametric
from posterity.report.notebook import Shown

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_TITLES = {
    "distance": "Distance from the truth, d_μ",
    "value_error": "Error in the optimal value",
    "regret": "Regret of a draw's policy",
    "unilateral_regret": "Regret (20), if one acts on a draw",
    "joint_regret": "Regret (21), if each acts on their own",
    "shared_regret": "Regret if all act on one draw",
    "exploitability": "Exploitability, if each acts on their own",
    "policy_value_error": "Error in the policy's value",
    "parameter_error": "Error in the parameters",
}
_REFERENCE_SLOPES = (-0.5, -0.25)
_EARLY_CHECKPOINTS, _FITTED_CHECKPOINTS = 7, 15
_FITTED_SPAN = 50  # by default, rates are fitted from 1/50 of the run to its end
_CHUNK = 1_000_000

# The errors of a learner's posterior, by name.
Measure = Callable[[Any, np.random.Generator], dict[str, float]]


@dataclass(frozen=True, eq=False)
class Contraction(Shown):
    """What `contraction` measured. Curves are `[run, checkpoint]`.

    Attributes:
        description: the agent, the model and the objective.
        against: "steps" or "episodes".
        times: at each checkpoint, the steps or the mean number of finished episodes.
        fitted: a mask of the checkpoints on which rates are fitted.
        curves: the posterior mean of each error, by its name.
        suboptimal: the number of suboptimal actions so far, or None if the optimum is unknown.
        exploration: Σ δ_t, the expected number of random actions so far.
    """

    description: str
    against: str
    times: np.ndarray = field(repr=False)
    fitted: np.ndarray = field(repr=False)
    curves: dict[str, np.ndarray] = field(repr=False)
    suboptimal: np.ndarray | None = field(repr=False)
    exploration: np.ndarray = field(repr=False)

    @property
    def rates(self) -> dict[str, Rate]:
        """Each error's log-log slope and its standard error. NaN for an error that reaches 0."""
        return {
            name: fitted_rate(self.times[self.fitted], curve[:, self.fitted])
            for name, curve in self.curves.items()
        }

    def to_dict(self) -> dict[str, Any]:
        """The document that `posterity contraction --json` prints."""
        errors, withheld = {}, {}
        for name, rate in self.rates.items():
            last = mean_over_runs(self.curves[name][:, -1])
            errors[name] = {"last": float(last.mean), "last_se": float(last.se)} | rate._asdict()
            if np.isnan(rate.slope):
                withheld[name] = "It is 0 or infinite at some checkpoint, so it has no rate."
        counted = None if self.suboptimal is None else mean_over_runs(self.suboptimal[:, -1])
        return {
            "description": self.description,
            "against": self.against,
            "fitted": self.times[self.fitted][[0, -1]].tolist(),
            "errors": errors,
            "suboptimal_actions": counted
            and {"mean": float(counted.mean), "se": float(counted.se)},
            "total_exploration": float(self.exploration[-1]),
            "withheld": withheld,
        }

    def summary(self) -> "pd.DataFrame":
        """A row for each error: its last value and its slope, with standard errors."""
        import pandas as pd

        return pd.DataFrame.from_dict(self.to_dict()["errors"], orient="index").rename_axis("error")

    def to_frame(self) -> "pd.DataFrame":
        """A row for each checkpoint: means over runs, and their standard errors."""
        import pandas as pd

        columns = {self.against: self.times}
        counts = {} if self.suboptimal is None else {"suboptimal_actions": self.suboptimal}
        for name, curve in (self.curves | counts).items():
            columns[name], columns[f"{name}_se"], _, _ = mean_over_runs(curve)
        return pd.DataFrame(columns | {"total_exploration": self.exploration})

    def plot(self) -> "Figure":
        """Log-log panels with 95% bands and reference slopes. Returns the Matplotlib figure."""
        from posterity.report import curves, style

        figure, panels = style.panel_grid(len(self.curves) + (self.suboptimal is not None))
        for axes, name in zip(panels, self.curves, strict=False):
            self.draw(axes, name)
        if self.suboptimal is not None:
            bands = {"suboptimal actions": mean_band(self.suboptimal)}
            if self.exploration.any():
                bands["Σ δ_t"] = curves.Band(*[self.exploration] * 3)
            curves.draw_totals(panels[-1], self.times, bands, log=bool(self.suboptimal.any()))
            style.label(panels[-1], self.against.capitalize(), "", "Actions that were not optimal")
        figure.suptitle(style.plain(self.description), fontsize="medium")
        return figure

    def draw(self, axes: "Axes", name: str, slopes: Sequence[float] = _REFERENCE_SLOPES) -> None:
        """Draw one error on `axes`, with reference lines of these `slopes`."""
        from posterity.report import curves, style

        rate, band = self.rates[name], mean_band(self.curves[name])
        fit = "mean" if np.isnan(rate.slope) else f"slope {rate.slope:.2f} ± {rate.se:.2f}"
        curves.draw_decay(
            axes, self.times, {fit.replace("-", "−"): band}, slopes, int(self.fitted.argmax())
        )
        style.label(axes, self.against.capitalize(), "", _TITLES.get(name, name))

    def save(
        self, folder: PathLike, settings: dict[str, Any] | None = None, *, force: bool = False
    ) -> None:
        """Write the tables as CSV, the plot as PNG and PDF, and `result.json`.

        A folder that holds other results is refused, unless they came from the same `settings` or
        `force` is true.
        """
        tables = {"rates": self.summary().reset_index(), "curves": self.to_frame()}
        write_results(
            folder, settings, self.to_dict(), tables, {"contraction": self.plot()}, force=force
        )

    def _shown(self) -> list[Any]:
        return [self.summary(), self.plot()]


def contraction(
    model: str | MDP | Game | ContinuousMDP,
    agent: str | AgentSpec = "epsilon-ts",
    objective: Objective | None = None,
    *,
    steps: int | None = None,
    runs: int | None = None,
    draws: int | None = None,
    against: Literal["steps", "episodes"] = "steps",
    fit_from: int | None = None,
    theta: ArrayLike | Mapping[str, float] | None = None,
    policy: PolicyLike | Sequence[PolicyLike] | None = None,
    seed: int = 0,
    jobs: int | None = None,
    progress: bool | None = None,
) -> Contraction:
    """Run an agent in a true model, and measure its posterior against that truth as data arrive.

    Args:
        model: an MDP, a Game, a ContinuousMDP with a density, or the name of a built-in, a file or
            a Gymnasium id.
        agent: the name or recipe of an agent that samples from a posterior. In a game, every player
            has it.
        objective: by default, the model's own.
        steps: by default, as for `compare`.
        runs: by default 50, or 10 with continuous states or a game.
        draws: at each checkpoint of each run; by default 20, or 5 in a game, or 3 with continuous
            states.
        against: "steps" or "episodes": what the rates are powers of.
        fit_from: the step from which rates are fitted; by default `steps` / 50.
        theta: the true parameters of a parametric or linear prior, to measure their error too.
        policy: a fixed policy, or one for each player, to measure the error in its value too.
        seed, jobs, progress: as for `compare`.

    Returns:
        The posterior mean of each error at each checkpoint, and its log-log slope.

    Example:
        >>> import posterity as po
        >>> study = po.contraction("toy", "epsilon-ts:prior=toy", steps=2000, runs=10)
        >>> -0.7 < study.rates["distance"].slope < -0.3  # theory gives −1/2
        True

    References:
        Li and Laber (2019), Theorems 2.2, 2.3 and 3.1, and Corollary 4.1.
    """
    truth = resolve_game(model) or resolve_any_model(model) if isinstance(model, str) else model
    problem: Problem | GameProblem
    if isinstance(truth, Game):
        problem, default_runs, default_draws = game_problem(truth, objective), 10, 5
    elif isinstance(truth, ContinuousMDP):
        problem, default_runs, default_draws = cohort_problem(truth, objective, None), 10, 3
    else:
        problem = model_problem(checked_model(truth), objective)
        default_runs, default_draws = 50, 20
    steps = whole_number(
        "steps", defaults_for(problem).steps if steps is None else steps, 10, MAX_STEPS
    )
    runs = run_count(default_runs if runs is None else runs)
    draws = whole_number("draws", default_draws if draws is None else draws)
    seed, objective = whole_number("seed", seed, least=0), problem.task.objective
    fit_from = max(steps // _FITTED_SPAN, 1) if fit_from is None else fit_from
    fit_from = whole_number("fit_from", fit_from, most=steps // 2)
    by_episode = one_of("axis", against, {"steps": False, "episodes": True})
    spec = spec_for(agent, problem.task.space)
    reference = _reference(truth, problem, spec, draws, theta, policy)

    early = np.geomspace(min(10, fit_from), fit_from, _EARLY_CHECKPOINTS)
    spread = np.append(early, np.geomspace(fit_from, steps, _FITTED_CHECKPOINTS))
    checkpoints = np.unique(spread.round()).astype(np.int64)
    mistakes = None
    with tracked_job("Running", runs * steps, progress) as job:
        options: dict[str, Any] = {"runs": runs, "seed": seed, "job": job}
        if isinstance(problem, GameProblem):
            curves, episodes = _measured_games(spec, problem, checkpoints, reference, **options)
        else:
            options["jobs"] = job_count(jobs)
            curves, totals = measured_runs(spec, problem, checkpoints, reference, **options)
            episodes, mistakes = (
                totals[EPISODES],
                None if problem.regret_withheld else totals[MISTAKES],
            )

    times = episodes.mean(axis=0) if by_episode else checkpoints.astype(float)
    if times[-1] < 2:
        raise InputError(
            "The runs finished hardly any episodes. Use --against steps (in Python, "
            "against='steps')."
        )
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
        suboptimal=None if mistakes is None else mistakes[:, kept],
        exploration=_total_exploration(spec.exploration_rule, checkpoints)[kept],
    )


def _reference(
    truth: Any, problem: Problem | GameProblem, spec: AgentSpec, draws: int, theta: Any, policy: Any
) -> Measure:
    task, objective = problem.task, checked_objective(problem.task.objective)
    if isinstance(task.space, ColumnSpace):
        weights = distance_weights(truth, objective)
        return SimulatedReference(truth, objective, draws, theta, policy, weights)
    prior = spec.posterior(task)
    if prior is None or (isinstance(truth, Game) and getattr(spec, "independent", False)):
        raise InputError(
            f"{spec.name} keeps no posterior of the model. Choose one that samples, such as psrl."
        )
    if theta is not None:
        if not isinstance(prior.prior, Parametric):
            raise InputError(
                "theta is the true value of a parametric prior's parameters, and this agent has "
                "no such prior. Leave it out."
            )
        theta = prior.prior.parameters.vector(theta)
    kind = GameReference if isinstance(truth, Game) else SolvedReference
    return kind(truth, objective, draws, theta, policy)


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


def measured_runs(
    agent: AgentSpec,
    problem: Problem,
    checkpoints: np.ndarray,
    measure: Measure,
    *,
    runs: int,
    seed: int,
    jobs: int,
    job: Job,
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The very runs that `compare` makes, paused at each checkpoint to measure the posterior.

    Returns:
        Each measure as `[run, checkpoint]`, and the runs' totals as `[quantity, run, checkpoint]`.
    """
    pace, measured, metrics_by_run = Pace(), {}, {}

    def run(index: int) -> None:
        metrics, rng = new_metrics(problem.gaps, checkpoints), stream(seed, index, MEASURING)
        running, found = problem.start_run(agent, metrics, seed, index), []
        for step in checkpoints.tolist():
            running.advance_to(step, job, pace)
            if job.stopped:
                return
            found.append(measure(greedy_part(running.learner).posterior, rng))
        measured[index], metrics_by_run[index] = found, metrics.curves

    job.run(run, runs, jobs if problem.trial_run(agent).is_compiled else 1)
    totals = np.stack([metrics_by_run[index] for index in range(runs)], axis=1)
    return _curves([measured[index] for index in range(runs)]), totals


def _measured_games(
    agent: AgentSpec,
    problem: GameProblem,
    checkpoints: np.ndarray,
    measure: Measure,
    *,
    runs: int,
    seed: int,
    job: Job,
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Each measure, and the number of finished episodes, as `[run, checkpoint]`."""
    lineup = Lineup.of(agent, problem.task)

    def run(index: int) -> tuple[list[dict[str, float]], np.ndarray]:
        found, rng = [], stream(seed, index, MEASURING)

        def watch(learner: LineupLearner) -> None:
            found.append(measure(learner.running_posterior, rng))

        steps = problem.play(lineup, checkpoints, [seed, index], job, watch).trajectories
        return found, np.cumsum(steps.terminated | steps.truncated)[checkpoints - 1]

    measured, episodes = zip(*map(run, range(runs)), strict=True)
    return _curves(measured), np.array(episodes)


def _curves(measured: Sequence[list[dict[str, float]]]) -> dict[str, np.ndarray]:
    return {
        name: np.array([[found[name] for found in run] for run in measured])
        for name in measured[0][0]
    }
