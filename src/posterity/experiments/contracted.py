"""The result of a contraction study: its rates, its plot and its files."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from posterity.inference.estimates import Rate, fitted_rate, mean_band, mean_over_runs
from posterity.io.files import PathLike

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

_TITLES = {
    "distance": "Distance from the truth, d_μ",
    "value_error": "Error in the optimal value",
    "regret": "Regret of a draw's policy",
    "policy_value_error": "Error in the policy's value",
    "parameter_error": "Error in the parameters",
}
_REFERENCE_SLOPES = (-0.5, -0.25)


@dataclass(frozen=True, eq=False)
class Contraction:
    """Curves are posterior means of each error, as `[run, checkpoint]`."""

    description: str
    against: str
    times: np.ndarray = field(repr=False)  # steps, or the mean number of finished episodes
    fitted: np.ndarray = field(repr=False)  # a mask of the checkpoints that rates are fitted on
    curves: dict[str, np.ndarray] = field(repr=False)
    suboptimal: np.ndarray | None = field(repr=False)  # the running count of such actions
    exploration: np.ndarray = field(repr=False)  # Σ δ_t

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

    def plot(self) -> Any:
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
        """One error's panel."""
        from posterity.report import curves, style

        rate, band = self.rates[name], mean_band(self.curves[name])
        fit = "mean" if np.isnan(rate.slope) else f"slope {rate.slope:.2f} ± {rate.se:.2f}"
        curves.draw_decay(
            axes, self.times, {fit.replace("-", "−"): band}, slopes, int(self.fitted.argmax())
        )
        style.label(axes, self.against.capitalize(), "", _TITLES.get(name, name))

    def save(self, folder: PathLike, settings: dict[str, Any] | None = None) -> None:
        """Write the tables as CSV, the plot as PNG and PDF, and `result.json`."""
        from posterity.io.results import write_results

        tables = {"rates": self.summary().reset_index(), "curves": self.to_frame()}
        write_results(folder, settings, self.to_dict(), tables, {"contraction": self.plot()})
