"""What every reproduction takes and gives."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from posterity.inference.estimates import mean_over_runs
from posterity.io.files import PathLike

if TYPE_CHECKING:
    import pandas as pd


class Settings(NamedTuple):
    runs: int
    seed: int
    jobs: int | None
    progress: bool | None


class Row(NamedTuple):
    case: str
    method: str
    published: float | None
    mean: float
    se: float
    median: float | None = None

    @classmethod
    def of_runs(cls, case: str, method: str, published: float | None, values: np.ndarray) -> "Row":
        mean, se, _, _ = mean_over_runs(values)
        return cls(case, method, published, float(mean), float(se), float(np.median(values)))


@dataclass(frozen=True, eq=False)
class Reproduction:
    title: str
    runs: int
    rows: list[Row]
    notes: list[str]
    figures: dict[str, Callable[[], Any]] = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        """The document that `posterity reproduce --json` prints."""
        rows = [row._asdict() for row in self.rows]
        return {"title": self.title, "runs": self.runs, "rows": rows, "notes": self.notes}

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(self.rows)

    def plot(self) -> dict[str, Any]:
        """The Matplotlib figures, by name."""
        return {name: draw() for name, draw in self.figures.items()}

    def save(self, folder: PathLike, settings: dict[str, Any] | None = None) -> None:
        """Write the table as CSV, the figures as PNG and PDF, and `result.json`."""
        from posterity.io.results import write_results

        write_results(folder, settings, self.to_dict(), {"table": self.to_frame()}, self.plot())
