"""The result of an experiment: a comparison for each environment."""

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from posterity.experiments.comparison import TABLES, Comparison
from posterity.io.files import PathLike

if TYPE_CHECKING:
    import pandas as pd

_PANELS = 12  # in one saved figure


class Comparisons(Mapping[str, Comparison]):
    """By environment. Its tables are those of `Comparison`, with a column for the environment."""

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
        stacked = self._stacked(lambda result: result.summary().reset_index())
        return stacked.set_index(["environment", "agent"])

    def differences(self) -> "pd.DataFrame":
        return self._stacked(Comparison.differences)

    def to_frame(self) -> "pd.DataFrame":
        return self._stacked(Comparison.to_frame)

    def curves(self) -> "pd.DataFrame":
        return self._stacked(Comparison.curves)

    def plot(self, log: bool = False) -> Any:
        """A Matplotlib figure with a panel for each environment."""
        from posterity.report.style import panel_grid

        figure, panels = panel_grid(len(self))
        for result, axes in zip(self.values(), panels, strict=True):
            result.plot(axes, log)
        return figure

    def save(self, folder: PathLike) -> None:
        """Write the tables as CSV, the plots as PNG and PDF, and `result.json`."""
        from posterity.io.results import write_results

        frames = self.summary().reset_index(), self.differences(), self.to_frame(), self.curves()
        results = list(self.values())
        figures = {
            name: Comparisons(results[page * _PANELS : (page + 1) * _PANELS]).plot()
            for page, name in enumerate(figure_names(len(self)))
        }
        tables = dict(zip(TABLES, frames, strict=True))
        write_results(folder, results[0].settings, self.to_dict(), tables, figures)

    def _stacked(self, table: Callable[[Comparison], "pd.DataFrame"]) -> "pd.DataFrame":
        import pandas as pd

        tables = {name: table(result) for name, result in self.items()}
        return pd.concat(tables, names=["environment"]).reset_index(0).reset_index(drop=True)


def figure_names(environments: int) -> list[str]:
    return ["curves", *(f"curves-{page + 1}" for page in range(1, -(-environments // _PANELS)))]
