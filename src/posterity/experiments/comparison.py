"""The result of `compare`: its tables, its plot and its files."""

import itertools
import textwrap
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from posterity.inference.estimates import mean_band, mean_over_runs
from posterity.io.files import PathLike
from posterity.mdp.objectives import Objective

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

    from posterity.report.curves import Band

Curves = dict[str, np.ndarray]

TABLES = ("summary", "differences", "runs", "curves")
MEASURES = ("regret", "reward")


@dataclass(frozen=True, eq=False)
class Comparison:
    """Curves are running totals by agent, as `[run, checkpoint]`. Run k is paired across agents."""

    environment: str
    objective: Objective
    seed: int
    checkpoints: np.ndarray = field(repr=False)
    reward_curves: Curves = field(repr=False)
    regret_curves: Curves | None = field(repr=False)
    mistake_curves: Curves | None = field(repr=False)  # suboptimal actions
    regret_withheld: str | None  # why there are no regrets, if there are none
    settings: dict[str, Any] | None = field(default=None, repr=False)  # of stored runs

    @property
    def agents(self) -> list[str]:
        return list(self.reward_curves)

    @property
    def title(self) -> str:
        is_named = f"({self.objective})" in self.environment  # as in a grid of objectives
        return self.environment if is_named else f"{self.environment}, {self.objective}"

    @property
    def steps(self) -> int:
        return int(self.checkpoints[-1])

    @property
    def runs(self) -> int:
        return len(self.reward_curves[self.agents[0]])

    @property
    def regret(self) -> Any:
        """Each agent's total in each run, or None if regret is withheld."""
        return None if self.regret_curves is None else _totals(self.regret_curves)

    @property
    def reward(self) -> Curves:
        """Each agent's total in each run."""
        return _totals(self.reward_curves)

    @property
    def measure(self) -> str:
        """What agents are judged by: regret, or reward where that is withheld."""
        return next(iter(self._measures))

    @property
    def _measures(self) -> dict[str, Curves]:
        regret = {} if self.regret_curves is None else {"regret": self.regret_curves}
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
        return {name: mean_band(curves) for name, curves in self._measures[self.measure].items()}

    def plot(self, ax: "Axes | None" = None, log: bool = False) -> Any:
        """Draw the mean curves with 95% confidence bands, and return the Matplotlib figure."""
        from posterity.report import curves, style

        axes = style.panels()[1][0] if ax is None else ax
        curves.draw_totals(axes, self.checkpoints, self.bands(), log)
        spread = f"mean of {self.runs:,} runs, with 95% bands" if self.runs > 1 else "one run"
        title = "\n".join([*textwrap.wrap(self.title, 60 if ax is None else 40), spread])
        style.label(axes, "Step", f"Cumulative {self.measure}", title)
        return axes.figure

    def save(self, folder: PathLike) -> None:
        """Write the tables as CSV, the plot as PNG and PDF, and `result.json`.

        A folder that holds other results is refused.
        """
        from posterity.io.results import write_results

        frames = self.summary().reset_index(), self.differences(), self.to_frame(), self.curves()
        tables = dict(zip(TABLES, frames, strict=True))
        write_results(folder, self.settings, self.to_dict(), tables, {self.measure: self.plot()})

    def _statistics(self, name: str) -> dict[str, dict[str, float]]:
        statistics = {}
        for measure, curves in self._measures.items():
            totals = curves[name][:, -1]
            mean, se, _, _ = map(float, mean_over_runs(totals))
            statistics[measure] = {"mean": mean, "se": se, "median": float(np.median(totals))}
        return statistics

    def _differences(self) -> list[dict[str, Any]]:
        totals = _totals(self._measures[self.measure])
        return [
            {"agent": first, "minus": second, "measure": self.measure}
            | {
                statistic: float(value)
                for statistic, value in mean_over_runs(totals[first] - totals[second])
                ._asdict()
                .items()
            }
            for first, second in itertools.combinations(totals, 2)
        ]


def _totals(curves: Curves) -> Curves:
    return {name: curve[:, -1].copy() for name, curve in curves.items()}


def _frame(data: Any, **options: Any) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame(data, **options)
