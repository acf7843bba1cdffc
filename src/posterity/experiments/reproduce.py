"""`reproduce`, and what every reproduction of a paper takes and gives."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from posterity._core.errors import one_of, whole_number
from posterity._core.work import job_count
from posterity.experiments.runs import run_count
from posterity.inference.estimates import mean_over_runs
from posterity.io.files import PathLike
from posterity.io.results import write_results
from posterity.report.notebook import Shown

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

# The module in `papers`, its function, and the default number of runs.
_EXPERIMENTS = {
    "psrl": ("psrl", "reproduce", 100),
    "toy": ("thompson", "reproduce_toy", 100),
    "riverswim": ("thompson", "reproduce_riverswim", 100),
    "glucose": ("glucose", "reproduce", 50),
    "games": ("games", "reproduce", 100),
}


class RunOptions(NamedTuple):
    """The checked arguments of `reproduce`."""

    runs: int
    seed: int
    jobs: int
    progress: bool | None


class Row(NamedTuple):
    """One cell of a paper's table: the published number, if there is one, and ours."""

    case: str
    method: str
    published: float | None
    mean: float
    se: float
    median: float | None = None

    @classmethod
    def of_runs(cls, case: str, method: str, published: float | None, values: np.ndarray) -> "Row":
        """From the value of each run."""
        mean, se, _, _ = mean_over_runs(values)
        return cls(case, method, published, float(mean), float(se), float(np.median(values)))


@dataclass(frozen=True, eq=False)
class Reproduction(Shown):
    """A published experiment, run again.

    Attributes:
        title: the experiment and its paper.
        runs: the number behind each row.
        rows: the published numbers beside ours.
        notes: how to read the rows, and where we depart from the paper.
        figures: the function that draws each figure, by name.
    """

    title: str
    runs: int
    rows: list[Row]
    notes: list[str]
    figures: dict[str, Callable[[], "Figure"]] = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        """The document that `posterity reproduce --json` prints."""
        rows = [row._asdict() for row in self.rows]
        return {"title": self.title, "runs": self.runs, "rows": rows, "notes": self.notes}

    def to_frame(self) -> "pd.DataFrame":
        """The rows."""
        import pandas as pd

        return pd.DataFrame(self.rows)

    def plot(self) -> dict[str, "Figure"]:
        """The Matplotlib figures, by name."""
        return {name: draw() for name, draw in self.figures.items()}

    def save(
        self, folder: PathLike, settings: dict[str, Any] | None = None, *, force: bool = False
    ) -> None:
        """Write the table as CSV, the figures as PNG and PDF, and `result.json`.

        A folder that holds other results is refused, unless they came from the same `settings` or
        `force` is true.
        """
        write_results(
            folder, settings, self.to_dict(), {"table": self.to_frame()}, self.plot(), force=force
        )

    def _shown(self) -> list[Any]:
        return [self.title, self.to_frame(), *self.notes, *self.plot().values()]


def reproduce(
    name: str,
    runs: int | None = None,
    *,
    seed: int = 0,
    jobs: int | None = None,
    progress: bool | None = None,
) -> Reproduction:
    """Run a published experiment again, and set its numbers beside ours.

    Args:
        name: "psrl", from Osband et al.; or "toy", "riverswim", "glucose" or "games", from Li and
            Laber.
        runs: for each cell of the table. By default 100, or 50 for glucose.
        seed, jobs, progress: as for `compare`.

    Returns:
        The table, notes on how to read it, and the figures.

    Example:
        >>> import posterity as po
        >>> po.reproduce("toy", runs=2).to_frame().columns.tolist()
        ['case', 'method', 'published', 'mean', 'se', 'median']

    References:
        Osband, Russo and Van Roy (2013); Li and Laber (2019).
    """
    module, function, default_runs = one_of("experiment", name, _EXPERIMENTS)
    runs = run_count(default_runs if runs is None else runs)
    options = RunOptions(runs, whole_number("seed", seed, least=0), job_count(jobs), progress)
    paper = importlib.import_module(f"posterity.experiments.papers.{module}")
    return getattr(paper, function)(options)
