"""What `simulate_study` returns: reward, power, false alarms, coverage, and subjects needed."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import special

from posterity._core.errors import InputError, finite_number
from posterity.inference.estimates import mean_over_runs
from posterity.io.files import PathLike
from posterity.io.results import write_results
from posterity.report.notebook import Shown
from posterity.study.trial import Findings

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

UNIFORM = "uniform"
_MEASURES = {
    "reward": "Gain in reward for each decision",
    "power": "Power",
    "false_alarms": "False alarms",
    "coverage": "Coverage of 95% intervals",
}
_FARTHEST = 4  # times a simulated size, beyond which the subjects needed are not extrapolated
_MOST_WITHHELD = 0.1


@dataclass(frozen=True, eq=False, repr=False)
class StudySimulation(Shown):
    """Simulated runs of a study's design at some sizes and floors, and of uniform randomisation.

    Attributes:
        settings: the design, and all that was assumed.
        sizes, floors: those that were tried.
        effects: the true average effect of each action but the first.
        gains: `[run, size, design]`, in mean reward over never treating. The last design is
            uniform.
        findings: `[run, size, design, with the effect or with none, finding, action]`, where the
            findings begin with the estimate, its standard error and its 95% limits.
    """

    settings: dict[str, Any]
    sizes: list[int]
    floors: list[float]
    effects: np.ndarray
    gains: np.ndarray
    findings: np.ndarray

    def summary(self) -> "pd.DataFrame":
        """A row for each design and size, with the Monte Carlo standard error of each measure.

        `reward` is the gain for each decision over never treating. `power` is the share of the
        actions with an effect whose interval leaves out 0, `false_alarms` the same where nothing
        has any effect, and `coverage` the share of intervals that hold the true effect. `withheld`
        is the share of analyses that gave no interval.
        """
        import pandas as pd

        return pd.DataFrame(self._rows()).set_index(["design", "subjects"])

    def subjects_needed(self, power: float = 0.8) -> dict[str, int | None]:
        """For each design, how many subjects give this power for every action with an effect.

        Standard errors are scaled from the nearest size that was simulated. It is None where there
        is no effect, or where the answer is more than four times away from every such size.
        """
        if not 0.05 < finite_number("power", power) < 1:
            raise InputError(f"power must be between 0.05 and 1, not {power}.")
        needed = {}
        for at, name in enumerate(self._designs):
            found = [(self._needed(size, at, power), n) for size, n in enumerate(self.sizes)]
            near = [(abs(math.log(count / n)), count) for count, n in found if count]
            needed[name] = min(near)[1] if near else None
        return needed

    def plot(self) -> "Figure":
        """Each measure against the number of subjects, with 95% Monte Carlo intervals."""
        from posterity.report import style

        table, (figure, panels) = self.summary(), style.panels(2, 2)
        step = 0.02 * (np.ptp(self.sizes) or self.sizes[0])
        for axes, (measure, title) in zip(panels, _MEASURES.items(), strict=True):
            lines = {}
            for at, name in enumerate(self._designs):
                rows = table.loc[name]
                places = rows.index + step * (at - len(self.floors) / 2)
                errors: Any = 1.96 * rows[f"{measure}_se"]
                if measure != "reward":
                    errors = _wilson_margins(rows[measure].to_numpy(), len(self.gains))
                look = style.line_style(at)
                lines[name] = axes.errorbar(places, rows[measure], errors, marker="o", **look)
            aim = {"power": 0.8, "false_alarms": 0.05, "coverage": 0.95}.get(measure, 0)
            axes.axhline(aim, color=style.GUIDE, linewidth=0.8)
            axes.set(xticks=self.sizes, xlim=(self.sizes[0] - 6 * step, self.sizes[-1] + 6 * step))
            style.label(axes, "Subjects", title=title)
        panels[1].set_ylim(0, 1.03)
        style.share_legend(figure, lines)
        return figure

    def to_dict(self) -> dict[str, Any]:
        """The settings, the summary, and the subjects needed for 80% power."""
        needed = self.subjects_needed()
        return {"settings": self.settings, "summary": self._rows(), "subjects_needed": needed}

    def save(self, folder: PathLike, *, force: bool = False) -> None:
        """Write `summary.csv`, the plot as PNG and PDF, and `result.json`.

        A folder that holds other results is refused, unless `force` is true.
        """
        tables, figures = {"summary": self.summary().reset_index()}, {"simulation": self.plot()}
        write_results(folder, self.settings, self.to_dict(), tables, figures, force=force)

    def __repr__(self) -> str:
        table = self.summary()
        shown = table[[*_MEASURES, *["withheld"] * bool(table["withheld"].any())]]
        formats: Any = dict.fromkeys(shown, "{:.1%}".format) | {"reward": "{:.4g}".format}
        text = shown.reset_index().to_string(index=False, formatters=formats, na_rep="–")
        return "\n".join([*self._assumptions(), "", text, "", *self._conclusions()])

    @property
    def _designs(self) -> list[str]:
        return [*(f"floor {floor:g}" for floor in self.floors), UNIFORM]

    def _findings(self, size: int, design: int, is_null: bool = False) -> Findings:
        """Each is `[run, action]`."""
        return Findings(*self.findings[:, size, design, int(is_null)].swapaxes(0, 1))

    def _rows(self) -> list[dict[str, Any]]:
        return [
            {"design": name, "subjects": subjects} | self._measures(size, at)
            for at, name in enumerate(self._designs)
            for size, subjects in enumerate(self.sizes)
        ]

    def _measures(self, size: int, design: int) -> dict[str, float]:
        found, null = self._findings(size, design), self._findings(size, design, is_null=True)
        truth = self.effects + found.shift
        covers = ((found.low <= truth) & (truth <= found.high))[np.isfinite(found.se).all(axis=1)]
        by_run = {
            "reward": self.gains[:, size, design, None],
            "power": ((found.low > 0) | (found.high < 0))[:, self.effects != 0],
            "false_alarms": ((null.low > 0) | (null.high < 0))[np.isfinite(null.se).all(axis=1)],
            "coverage": covers,
        }
        row: dict[str, float] = {}
        for name, values in by_run.items():
            mean, se = mean_over_runs(values.mean(axis=1))[:2] if values.size else (np.nan, np.nan)
            row |= {name: float(mean), f"{name}_se": float(se)}
        return row | {"withheld": float(np.isnan(found.se).mean())}

    def _needed(self, size: int, design: int, power: float) -> int | None:
        """From the noncentral t distribution, with standard errors that fall as 1/√subjects."""
        errors, subjects = self._findings(size, design).se[:, self.effects != 0], self.sizes[size]
        if not errors.size or np.isnan(errors).mean(axis=0).max() > _MOST_WITHHELD:
            return None
        ratios = np.abs(self.effects[self.effects != 0]) / np.sqrt(np.nanmean(errors**2, axis=0))
        counts = np.arange(
            max(subjects // _FARTHEST, len(self.effects) + 2), subjects * _FARTHEST + 1
        )
        freedom, centres = counts - len(self.effects) - 1, ratios.min() * np.sqrt(counts / subjects)
        misses = special.nctdtr(freedom, centres.clip(max=30), special.stdtrit(freedom, 0.975))
        is_enough = ~(misses > 1 - power)
        return (
            int(counts[is_enough.argmax()]) if is_enough[-1:].any() and not is_enough[0] else None
        )

    def _assumptions(self) -> Iterator[str]:
        given = self.settings
        effects = ", ".join(f"{name} {size:.3g}" for name, size in given["effect"].items())
        source = f"resampled from a pilot of {given['pilot']:,}" if given["pilot"] else "invented"
        reward = "sd {sd:.3g}" if given["rate"] is None else "binary, with a rate of {rate:.2g}"
        yield f"{given['runs']:,} runs of {given['decisions']:,} decisions; people {source}."
        if "context" not in given["design"]:
            yield "Actions change their rewards, and not their states."
        yield (
            f"Reward: {reward}. Available: {{availability:.0%}}. Missing: {{missing:.0%}}."
        ).format(**given)
        yield (
            f"Effect: {effects or 'none'}. Between subjects: sd {given['heterogeneity']:.3g}. "
            f"Burden: {given['burden']:g}."
        )

    def _conclusions(self) -> Iterator[str]:
        error = 1.96 * math.sqrt(0.05 * 0.95 / self.settings["runs"])
        yield "Reward is the gain for each decision over never treating."
        yield f"By chance alone, false alarms and coverage may be {100 * error:.1f} points off."
        if self.effects.any():
            needed = self.subjects_needed()
            listed = "; ".join(f"{name}: {count or '–'}" for name, count in needed.items())
            yield f"Subjects for 80% power. {listed}."
            if None in needed.values():
                yield "A dash is too far from these sizes to tell. Try sizes with power nearer 80%."

    def _shown(self) -> list[Any]:
        return [*self._assumptions(), self.summary(), *self._conclusions(), self.plot()]


def _wilson_margins(shares: np.ndarray, runs: int) -> np.ndarray:
    """How far each share's 95% interval reaches below it and above it (Wilson 1927)."""
    pull = 1.96**2 / runs
    centres = (shares + pull / 2) / (1 + pull)
    halves = np.sqrt(pull * shares * (1 - shares) + pull**2 / 4) / (1 + pull)
    return np.abs([centres - halves - shares, centres + halves - shares])
