"""The results of `compare` and of an experiment: their tables, their plots and their files."""

import itertools
import textwrap
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from posterity.inference.estimates import mean_band, mean_over_runs
from posterity.io.files import PathLike
from posterity.io.results import write_results
from posterity.mdp.objectives import Objective, objective_text

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from posterity.report.curves import Band

Curves = dict[str, np.ndarray]

TABLES = ("summary", "differences", "runs", "curves")
_PANELS = 12  # in one saved figure


@dataclass(frozen=True, eq=False)
class Comparison:
    """What `compare` measured. Run k of one agent is paired with run k of every other.

    Each kind of curve is a dict by agent of running totals, as `[run, checkpoint]`.

    Attributes:
        environment: its name.
        objective: what regret is measured under.
        seed: the seed of the runs.
        checkpoints: the steps at which the curves have points.
        reward_curves: the reward so far.
        regret_curves: the regret so far, or None if it is withheld.
        mistake_curves: the number of suboptimal actions so far, or None likewise.
        regret_withheld: why there is no regret, if there is none.
        settings: what identifies the experiment, if its runs were kept in a folder.
        costs: whether the model has costs. Tables and plots then give cost in place of reward.

    Example:
        >>> import posterity as po
        >>> result = po.compare("riverswim", ["psrl", "ucrl2"], steps=1000, runs=5)
        >>> result.regret["psrl"].shape, result.regret_curves["psrl"].shape
        ((5,), (5, 200))
    """

    environment: str
    objective: Objective
    seed: int
    checkpoints: np.ndarray = field(repr=False)
    reward_curves: Curves = field(repr=False)
    regret_curves: Curves | None = field(repr=False)
    mistake_curves: Curves | None = field(repr=False)
    regret_withheld: str | None
    settings: dict[str, Any] | None = field(default=None, repr=False)
    costs: bool = False

    @property
    def agents(self) -> list[str]:
        """The agents' names."""
        return list(self.reward_curves)

    @property
    def title(self) -> str:
        """The environment and the objective."""
        is_named = f"({self.objective})" in self.environment  # as in a grid of objectives
        goal = objective_text(self.objective, self.costs)
        return self.environment if is_named else f"{self.environment}, {goal}"

    @property
    def steps(self) -> int:
        """The length of each run."""
        return int(self.checkpoints[-1])

    @property
    def runs(self) -> int:
        """The number of runs of each agent."""
        return len(self.reward_curves[self.agents[0]])

    @property
    def regret(self) -> Curves | None:
        """Each agent's total in each run, or None if regret is withheld."""
        return None if self.regret_curves is None else _totals(self.regret_curves)

    @property
    def reward(self) -> Curves:
        """Each agent's total in each run."""
        return _totals(self.reward_curves)

    @property
    def cost(self) -> Curves:
        """Each agent's total in each run, which is minus its reward."""
        return {name: -totals for name, totals in self.reward.items()}

    @property
    def measure(self) -> str:
        """What agents are judged by: regret or, where that is withheld, reward or cost."""
        return next(iter(self._measures))

    @property
    def _measures(self) -> dict[str, Curves]:
        regret = {} if self.regret_curves is None else {"regret": self.regret_curves}
        if self.costs:
            return regret | {"cost": {name: -own for name, own in self.reward_curves.items()}}
        return regret | {"reward": self.reward_curves}

    def to_dict(self) -> dict[str, Any]:
        """The document that `posterity compare --json` prints."""
        return {
            "environment": self.environment,
            "objective": str(self.objective),
            "steps": self.steps,
            "runs": self.runs,
            "seed": self.seed,
            "agents": {name: {"regret": None} | self._statistics(name) for name in self.agents},
            "differences": self._differences(),
            "withheld": {"regret": self.regret_withheld} if self.regret_withheld else {},
        }

    def summary(self) -> "pd.DataFrame":
        """A row for each agent: the mean, standard error and median of its totals."""
        rows = [
            {"agent": name}
            | {
                measure if statistic == "mean" else f"{measure}_{statistic}": value
                for measure, statistics in self._statistics(name).items()
                for statistic, value in statistics.items()
            }
            for name in self.agents
        ]
        return _frame(rows).set_index("agent")

    def differences(self) -> "pd.DataFrame":
        """For each two agents, the mean of `agent` − `minus` over paired runs, with 95% limits."""
        columns = ["agent", "minus", "measure", "mean", "se", "low", "high"]
        return _frame(self._differences(), columns=columns)

    def to_frame(self) -> "pd.DataFrame":
        """A row for each agent and run."""
        columns = {"agent": np.repeat(self.agents, self.runs)}
        columns["run"] = np.tile(np.arange(self.runs), len(self.agents))
        for measure, curves in self._measures.items():
            columns[measure] = np.concatenate(list(_totals(curves).values()))
        return _frame(columns)

    def curves(self) -> "pd.DataFrame":
        """A row for each agent and checkpoint: means over runs, and their standard errors."""
        columns = {"agent": np.repeat(self.agents, len(self.checkpoints))}
        columns["step"] = np.tile(self.checkpoints, len(self.agents))
        for measure, curves in self._measures.items():
            means, errors, _, _ = np.concatenate(
                [mean_over_runs(c) for c in curves.values()], axis=1
            )
            columns |= {measure: means, f"{measure}_se": errors}
        return _frame(columns)

    def bands(self) -> dict[str, "Band"]:
        """Each agent's mean curve, with its pointwise 95% confidence band."""
        return {name: mean_band(curves) for name, curves in self._measures[self.measure].items()}

    def plot(self, ax: "Axes | None" = None, log: bool = False) -> "Figure":
        """Draw the mean curves with 95% confidence bands, and return the Matplotlib figure."""
        from posterity.report import curves, style

        axes = style.panels()[1][0] if ax is None else ax
        curves.draw_totals(axes, self.checkpoints, self.bands(), log)
        spread = f"mean of {self.runs:,} runs, with 95% bands" if self.runs > 1 else "one run"
        title = "\n".join([*textwrap.wrap(self.title, 60 if ax is None else 40), spread])
        style.label(axes, "Step", f"Cumulative {self.measure}", title)
        return cast("Figure", axes.figure)

    def save(self, folder: PathLike, *, force: bool = False) -> None:
        """Write the tables as CSV, the plot as PNG and PDF, and `result.json`.

        A folder that holds other results is refused, unless `force` is true.
        """
        _save(self, folder, self.settings, {self.measure: self.plot()}, force)

    def _statistics(self, name: str) -> dict[str, dict[str, float]]:
        statistics = {}
        for measure, curves in self._measures.items():
            totals = curves[name][:, -1]
            mean, se, _, _ = map(float, mean_over_runs(totals))
            statistics[measure] = {"mean": mean, "se": se, "median": float(np.median(totals))}
        return statistics

    def _differences(self) -> list[dict[str, Any]]:
        totals = _totals(self._measures[self.measure])
        rows = []
        for first, second in itertools.combinations(totals, 2):
            difference = mean_over_runs(totals[first] - totals[second])
            statistics = {name: float(value) for name, value in difference._asdict().items()}
            rows.append({"agent": first, "minus": second, "measure": self.measure} | statistics)
        return rows


class Comparisons(Mapping[str, Comparison]):
    """What `run_experiment` measured: a `Comparison` for each environment, by its name.

    Its tables are those of `Comparison`, stacked, with a column for the environment.
    """

    def __init__(self, comparisons: list[Comparison]) -> None:
        self._by_name = {comparison.environment: comparison for comparison in comparisons}

    def __getitem__(self, environment: str) -> Comparison:
        return self._by_name[environment]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)

    def __repr__(self) -> str:
        return f"Comparisons({list(self)})"

    def to_dict(self) -> dict[str, Any]:
        """The document that `posterity run --json` prints."""
        return {"environments": {name: result.to_dict() for name, result in self.items()}}

    def summary(self) -> "pd.DataFrame":
        """A row for each environment and agent."""
        stacked = self._stacked(lambda result: result.summary().reset_index())
        return stacked.set_index(["environment", "agent"])

    def differences(self) -> "pd.DataFrame":
        """A row for each environment and pair of agents."""
        return self._stacked(Comparison.differences)

    def to_frame(self) -> "pd.DataFrame":
        """A row for each environment, agent and run."""
        return self._stacked(Comparison.to_frame)

    def curves(self) -> "pd.DataFrame":
        """A row for each environment, agent and checkpoint."""
        return self._stacked(Comparison.curves)

    def plot(self, log: bool = False) -> "Figure":
        """A Matplotlib figure with a panel for each environment."""
        from posterity.report.style import panel_grid

        figure, panels = panel_grid(len(self))
        for result, axes in zip(self.values(), panels, strict=True):
            result.plot(axes, log)
        return figure

    def save(self, folder: PathLike, *, force: bool = False) -> None:
        """Write the tables as CSV, the plots as PNG and PDF, and `result.json`.

        A folder that holds other results is refused, unless `force` is true.
        """
        results = list(self.values())
        figures = {
            name: Comparisons(results[page * _PANELS : (page + 1) * _PANELS]).plot()
            for page, name in enumerate(figure_names(len(self)))
        }
        _save(self, folder, results[0].settings, figures, force)

    def _stacked(self, table: Callable[[Comparison], "pd.DataFrame"]) -> "pd.DataFrame":
        import pandas as pd

        tables = {name: table(result) for name, result in self.items()}
        return pd.concat(tables, names=["environment"]).reset_index(0).reset_index(drop=True)


def figure_names(environments: int) -> list[str]:
    return ["curves", *(f"curves-{page + 1}" for page in range(1, -(-environments // _PANELS)))]


def _save(
    result: Comparison | Comparisons,
    folder: PathLike,
    settings: Any,
    figures: dict[str, "Figure"],
    force: bool,
) -> None:
    frames = (
        result.summary().reset_index(),
        result.differences(),
        result.to_frame(),
        result.curves(),
    )
    tables = dict(zip(TABLES, frames, strict=True))
    write_results(folder, settings, result.to_dict(), tables, figures, force=force)


def _totals(curves: Curves) -> Curves:
    return {name: curve[:, -1].copy() for name, curve in curves.items()}


def _frame(data: Any, **options: Any) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame(data, **options)
