"""The tables, tests and files that one comparison and an experiment's many have in common."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from posterity._core.errors import InputError
from posterity.experiments import figures
from posterity.experiments.statistics import LEVEL, holm, interquartile_mean, paired_p
from posterity.inference.estimates import mean_over_runs
from posterity.io.files import PathLike
from posterity.io.results import claim_folder, write_results
from posterity.report import latex
from posterity.report.notebook import Shown

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from posterity.experiments.comparison import Comparison

Row = dict[str, Any]

_TABLES = ("summary", "differences", "runs", "curves", "iqm", "tests")
_LATEX = "table.tex"


class Results(Shown, ABC):
    """Tables have a column for each swept option and, in an experiment, for the environment."""

    @property
    @abstractmethod
    def _parts(self) -> list["Comparison"]: ...

    @abstractmethod
    def _place(self, part: "Comparison") -> Row:
        """The columns that say which comparison a row belongs to."""

    @abstractmethod
    def _document(self) -> dict[str, Any]: ...

    @abstractmethod
    def _curve_drawings(self) -> figures.Drawings: ...

    def to_dict(self) -> dict[str, Any]:
        """The document that `--json` prints."""
        return self._document() | {"iqm": self._iqm_rows(), "tests": self._test_rows(None)}

    def summary(self) -> "pd.DataFrame":
        """A row for each agent: the mean, standard error and median of its totals."""

        def columns(part: "Comparison", agent: str) -> Row:
            return {
                measure if statistic == "mean" else f"{measure}_{statistic}": value
                for measure, statistics in part._statistics(agent).items()
                for statistic, value in statistics.items()
            }

        return _indexed(self._rows(columns))

    def differences(self) -> "pd.DataFrame":
        """For each two agents, the mean of `agent` − `minus` over paired runs, with 95% limits."""
        rows = [self._place(part) | row for part in self._parts for row in part._differences()]
        return self._pair_frame(rows, "se", "low", "high")

    def to_frame(self) -> "pd.DataFrame":
        """A row for each agent and run."""

        def columns(part: "Comparison", agent: str) -> Row:
            totals = {measure: own[agent][:, -1] for measure, own in part._measures.items()}
            return {"run": np.arange(part.runs)} | totals

        return self._long_frame(columns)

    def curves(self) -> "pd.DataFrame":
        """A row for each agent and checkpoint: means over runs, and their standard errors."""

        def columns(part: "Comparison", agent: str) -> Row:
            found = {"step": part.checkpoints}
            for measure, curves in part._measures.items():
                found[measure], found[f"{measure}_se"], _, _ = mean_over_runs(curves[agent])
            return found

        return self._long_frame(columns)

    def iqm(self) -> "pd.DataFrame":
        """A row for each agent: the mean of the middle half of its totals, with 95% limits.

        The limits are from the bootstrap, and need 8 runs.

        References:
            Agarwal, Schwarzer, Castro, Courville and Bellemare (2021), Deep reinforcement learning
            at the edge of the statistical precipice.
        """
        return _indexed(self._iqm_rows())

    def paired_tests(self, baseline: str | None = None) -> "pd.DataFrame":
        """Test whether each two agents differ in their mean, or each from one `baseline`.

        Returns:
            A row for each test. `p` is that of a paired t test, but at least 2 / 4ⁿ for n runs.
            `p_adjusted` is Holm's correction over the whole table, and `differs` says that it is at
            most 0.05.

        Example:
            >>> import posterity as po
            >>> result = po.compare("riverswim", ["psrl", "ucrl2"], steps=2000, runs=10)
            >>> result.paired_tests()["differs"].tolist()
            [True]
        """
        return self._pair_frame(self._test_rows(baseline), "p", "p_adjusted", "differs")

    def time_to_learn(self, threshold: float = 0.1) -> "pd.DataFrame":
        """A row for each agent: the step from which its average regret stays within `threshold`.

        Args:
            threshold: regret for each episode with a horizon, and otherwise for each step. In a
                game it is exploitability.

        Returns:
            How many runs `learned`, and the `median` step with its 95% limits, which need 6 runs.
            A step is infinite if it lies beyond the end of the runs. If half of the runs had
            learned by the first checkpoint, the median is NaN, and a column `withheld` says so.

        References:
            Osband and Van Roy (2017), Why is posterior sampling better than optimism?
        """
        crossings = {part: part._crossings(threshold) for part in self._parts}

        def columns(part: "Comparison", agent: str) -> Row:
            own = crossings[part][agent]
            centre, low, high = own.median()
            row = {"threshold": threshold, "runs": part.runs, "learned": (own.step != np.inf).sum()}
            row |= {"median": centre, "low": low, "high": high}
            reason = f"Before the first checkpoint, step {part.checkpoints[0]:,}. Add earlier ones."
            return row | ({"withheld": reason} if np.isnan(centre) else {})

        return _indexed(self._rows(columns))

    def to_latex(self) -> str:
        """A table of means ± standard errors, as a `tabular` for the package booktabs.

        In each environment the best mean is bold. Those that `paired_tests` of that environment
        cannot tell from it are underlined.
        """
        is_mixed = len(measures := dict.fromkeys(part.measure for part in self._parts)) > 1
        rows = {
            part.environment + is_mixed * f" ({part.measure})": _latex_cells(part)
            for part in self._parts
        }
        notes = [
            f"Mean {' or '.join(measures)} at the last step, with its standard error.",
            "Bold is the best. Underlined is not significantly worse (paired tests, Holm, 5%).",
        ]
        if len(rows) >= len(agents := self._agents):  # a page is taller than it is wide
            return latex.table("Environment", rows, notes)
        turned = {a: {name: row[a] for name, row in rows.items() if a in row} for a in agents}
        return latex.table("Agent", turned, notes)

    def plot_sensitivity(self, option: str, threshold: float | None = None) -> "Figure":
        """Draw each agent's mean total against a swept option, of agents or of environments.

        An agent that lacks the option is a level line. With a `threshold`, `time_to_learn` is
        drawn in place of the total.
        """
        panels = figures.sweep_panels(self._parts, option)
        return figures.sweep_figure(panels, option, threshold, scaling=False)

    def plot_scaling(self, option: str, threshold: float | None = None) -> "Figure":
        """As `plot_sensitivity`, on logarithmic axes, with the slope of each line."""
        panels = figures.sweep_panels(self._parts, option)
        return figures.sweep_figure(panels, option, threshold, scaling=True)

    def save(
        self, folder: PathLike, *, threshold: float | None = None, force: bool = False
    ) -> None:
        """Write the tables as CSV and LaTeX, the plots as PNG and PDF, and `result.json`.

        With a `threshold`, `time_to_learn` is written and drawn too. A folder that holds other
        results is refused, unless `force` is true.
        """
        made = self.summary(), self.differences(), self.to_frame(), self.curves(), self.iqm()
        tables = dict(zip(_TABLES, [*made, self.paired_tests()], strict=True))
        if threshold is not None:
            tables["time-to-learn"] = self.time_to_learn(threshold)
        tables = {name: t.reset_index(drop=not any(t.index.names)) for name, t in tables.items()}
        drawn = {name: draw() for name, draw in self._drawings(threshold).items()}
        settings, pages = self._parts[0].settings or self._document(), {_LATEX: self.to_latex()}
        write_results(folder, settings, self.to_dict(), tables, drawn, pages, force=force)

    def _claim(self, folder: PathLike, force: bool) -> None:
        """Refuse now a folder that `save` would, whichever measure the runs turn out to have."""
        names = [*self._drawings(None), "regret", "reward", "cost"]
        claim_folder(folder, self._parts[0].settings, _TABLES, names, [_LATEX], force=force)

    def _drawings(self, threshold: float | None) -> figures.Drawings:
        return self._curve_drawings() | figures.sweep_drawings(self._parts, threshold)

    @property
    def _agents(self) -> list[str]:
        return list(dict.fromkeys(agent for part in self._parts for agent in part.agents))

    def _labels(self, part: "Comparison") -> Iterator[Row]:
        for agent, variant in zip(part.agents, part.variants.agents, strict=True):
            yield self._place(part) | {"agent": agent} | variant.options

    def _rows(self, columns: Callable[["Comparison", str], Row]) -> list[Row]:
        return [
            labels | columns(part, labels["agent"])
            for part in self._parts
            for labels in self._labels(part)
        ]

    def _long_frame(self, columns: Callable[["Comparison", str], Row]) -> "pd.DataFrame":
        """`columns` gives arrays of one length, so each agent has many rows."""
        import pandas as pd

        labels = pd.DataFrame([row for part in self._parts for row in self._labels(part)])
        frames, lengths = [], []
        for part in self._parts:
            found = [columns(part, agent) for agent in part.agents]
            joined = {name: np.concatenate([own[name] for own in found]) for name in found[0]}
            frames.append(pd.DataFrame(joined))
            lengths += [len(frames[-1]) // len(found)] * len(found)
        repeated = labels.loc[labels.index.repeat(lengths)].reset_index(drop=True)
        return pd.concat([repeated, pd.concat(frames, ignore_index=True)], axis=1)

    def _pair_frame(self, rows: list[Row], *last: str) -> "pd.DataFrame":
        import pandas as pd

        first = [*self._place(self._parts[0]), "agent", "minus", "measure", "mean"]
        return pd.DataFrame(rows, columns=[*first, *last])

    def _iqm_rows(self) -> list[Row]:
        def columns(part: "Comparison", agent: str) -> Row:
            centre, *limits = interquartile_mean(part.totals[agent])
            low, high = (None if np.isnan(limit) else limit for limit in limits)
            return {"measure": part.measure, "iqm": centre, "low": low, "high": high}

        return self._rows(columns)

    def _test_rows(self, baseline: str | None) -> list[Row]:
        if baseline is not None and baseline not in self._agents:
            raise InputError(f"No agent is named {baseline!r}. There are {self._agents}.")
        rows = []
        for part in self._parts:
            pairs: Any = itertools.combinations(totals := part.totals, 2)
            if baseline is not None:
                others = [agent for agent in totals if agent != baseline]
                pairs = itertools.product(others, [baseline] if baseline in totals else [])
            for agent, other in pairs:
                named = {"agent": agent, "minus": other, "measure": part.measure}
                first, second = totals[agent], totals[other]
                found = {"mean": float((first - second).mean()), "p": paired_p(first, second)}
                rows.append(self._place(part) | named | found)
        adjusted = holm(np.array([row["p"] for row in rows])).tolist()
        return [
            row | {"p_adjusted": p, "differs": p <= LEVEL}
            for row, p in zip(rows, adjusted, strict=True)
        ]


def _latex_cells(part: "Comparison") -> dict[str, latex.Cell]:
    means = {agent: mean_over_runs(totals) for agent, totals in part.totals.items()}
    best = (max if part.measure.startswith("reward") else min)(means, key=lambda a: means[a].mean)
    pairs = [{row["agent"], row["minus"]} for row in part._test_rows(None) if not row["differs"]]
    rivals = set().union(*(pair for pair in pairs if best in pair and part.runs > 1))
    return {
        agent: latex.Cell(float(mean), float(se), mean == means[best].mean, agent in rivals)
        for agent, (mean, se, _, _) in means.items()
    }


def _indexed(rows: list[Row]) -> "pd.DataFrame":
    import pandas as pd

    frame = pd.DataFrame(rows)
    frame = frame.astype(dict.fromkeys(frame.columns.intersection(["low", "high"]), float))
    return frame.set_index([name for name in ("environment", "agent") if name in frame])
