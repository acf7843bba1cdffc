"""What `compare` measured, and what an experiment did: a comparison for each environment."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np

from posterity._core.errors import InputError, positive_number
from posterity.experiments import figures
from posterity.experiments.results import Results, Row
from posterity.experiments.statistics import Crossings, interquartile_mean, last_crossings
from posterity.experiments.sweeps import Sweep, Variant
from posterity.inference.estimates import mean_band, mean_over_runs
from posterity.mdp.objectives import Objective, horizon_of, objective_text

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from posterity.report.curves import Band

Curves = dict[str, np.ndarray]
_PANELS_SHOWN = 12


@dataclass(frozen=True, eq=False)
class Comparison(Results):
    """What `compare` measured. Run k of one agent is paired with run k of every other.

    Each kind of curve is a dict by agent, as `[run, checkpoint]`.

    Attributes:
        environment: its name.
        objective: what regret is measured under.
        seed: the seed of the runs.
        checkpoints: the steps at which the curves have points.
        reward_curves: the reward so far; in a game, `[run, player, checkpoint]`.
        regret_curves: the regret so far, or None if it is withheld.
        mistake_curves: the number of suboptimal actions so far, or None likewise.
        regret_withheld: why there is no regret, if there is none.
        settings: what identifies the experiment, if its runs were kept in a folder.
        costs: whether the model has costs. Tables and plots then give cost in place of reward.
        players: their names, in a game.
        exploitability_curves: in a `Game`, the most that any player could gain alone, from any
            state, with the policies then in use.
        exploitability_from_start_curves: the same, from the game's start.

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
    players: tuple[str, ...] = field(default=(), repr=False)
    exploitability_curves: Curves | None = field(default=None, repr=False)
    exploitability_from_start_curves: Curves | None = field(default=None, repr=False)
    _sweep: Sweep | None = field(default=None, repr=False)
    _chosen_measure: str | None = field(default=None, repr=False)

    @property
    def agents(self) -> list[str]:
        """The agents' names."""
        return list(self.reward_curves)

    @property
    def variants(self) -> Sweep:
        """The swept options of the environment, and of each agent."""
        unswept = Sweep(Variant(self.environment, {}), [Variant(name, {}) for name in self.agents])
        return self._sweep or unswept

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
        return self.regret_curves and _last(self.regret_curves)

    @property
    def reward(self) -> Curves:
        """Each agent's total in each run; in a game, `[run, player]`."""
        return _last(self.reward_curves)

    @property
    def cost(self) -> Curves:
        """Each agent's total in each run, which is minus its reward."""
        return {name: -totals for name, totals in self.reward.items()}

    @property
    def exploitability(self) -> Curves | None:
        """Each agent's at the end of each run, or None if the environment is no `Game`."""
        return self.exploitability_curves and _last(self.exploitability_curves)

    @property
    def measure(self) -> str:
        """What agents are judged by: regret or exploitability where known, else reward or cost."""
        return self._chosen_measure or next(iter(self._measures))

    @cached_property
    def totals(self) -> Curves:
        """Each agent's `measure` at the end of each run."""
        return _last(self._measures[self.measure])

    def by(self, measure: str) -> Self:
        """The same runs, judged by another measure, such as "reward" or a player's "reward_0"."""
        if measure not in self._measures:
            known = ", ".join(self._measures)
            raise InputError(f"{self.environment} has no measure {measure!r}. It has: {known}.")
        return replace(self, _chosen_measure=measure)

    def learning_times(self, threshold: float = 0.1) -> Curves:
        """Each agent's `time_to_learn` in each run.

        It is infinite if the run never learned, and NaN if it had learned by the first checkpoint.
        """
        return {name: own.step for name, own in self._crossings(threshold).items()}

    def _crossings(self, threshold: float) -> dict[str, Crossings]:
        level = positive_number("threshold", threshold)
        measure = next(iter(self._measures))
        if self.regret_curves is not None:
            level /= horizon_of(self.objective) or 1
        elif self.exploitability_curves is None:
            raise InputError(
                f"The time to learn needs regret, which is withheld for {self.environment}. "
                f"{self.regret_withheld}"
            )
        return {
            name: last_crossings(self.checkpoints, curves, level, sums=measure == "regret")
            for name, curves in self._measures[measure].items()
        }

    def bands(self) -> dict[str, "Band"]:
        """Each agent's mean curve, with its pointwise 95% confidence band."""
        return {name: mean_band(curves) for name, curves in self._measures[self.measure].items()}

    def plot(self, ax: "Axes | None" = None, log: bool = False) -> "Figure":
        """Draw the mean curves with 95% confidence bands, and return the Matplotlib figure.

        A game has a panel for each player's reward too, unless `ax` is given.
        """
        from posterity.report import style

        if ax is None and self.players:
            return figures.game_figure(self, log)
        axes = style.panels()[1][0] if ax is None else ax
        style.legend(axes, figures.draw_curves(axes, self, log, alone=ax is None))
        return cast("Figure", axes.figure)

    @cached_property
    def _measures(self) -> dict[str, Curves]:
        """By the names of their columns, with the default one first."""
        known = {
            "regret": self.regret_curves,
            "exploitability": self.exploitability_curves,
            "exploitability_from_start": self.exploitability_from_start_curves,
        }
        # Under a horizon, the worst state is often one that no episode starts in.
        order = reversed(known) if horizon_of(self.objective) else iter(known)
        measures = {name: curves for name in order if (curves := known[name])}
        for at, player in enumerate(self.players):
            measures[f"reward_{player}"] = {a: own[:, at] for a, own in self.reward_curves.items()}
        if self.costs:
            return measures | {"cost": {name: -own for name, own in self.reward_curves.items()}}
        return measures if self.players else measures | {"reward": self.reward_curves}

    @property
    def _parts(self) -> list["Comparison"]:
        return [self]

    def _place(self, part: "Comparison") -> Row:
        return {}

    def _document(self) -> dict[str, Any]:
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

    def _curve_drawings(self) -> figures.Drawings:
        name = self.measure.partition("_")[0]  # a player's name may be no name for a file
        return {name: self.plot}

    def _statistics(self, name: str) -> dict[str, dict[str, float]]:
        statistics = {}
        for measure, curves in self._measures.items():
            totals = curves[name][:, -1]
            mean, se, _, _ = map(float, mean_over_runs(totals))
            statistics[measure] = {"mean": mean, "se": se, "median": float(np.median(totals))}
        return statistics

    def _differences(self) -> list[Row]:
        rows = []
        for first, second in itertools.combinations(self.totals, 2):
            difference = mean_over_runs(self.totals[first] - self.totals[second])
            statistics = {name: float(value) for name, value in difference._asdict().items()}
            rows.append({"agent": first, "minus": second, "measure": self.measure} | statistics)
        return rows

    def _shown(self) -> list[Any]:
        return [self.summary(), self.plot()]


class Comparisons(Results, Mapping[str, Comparison]):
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

    def by(self, measure: str) -> "Comparisons":
        """The same runs, judged by another measure, such as "reward"."""
        return Comparisons([part.by(measure) for part in self._parts])

    def aggregate(self, baseline: str) -> "pd.DataFrame":
        """A row for each agent: its regret over all the environments, as a ratio to `baseline`'s.

        Returns:
            The interquartile mean over all runs and environments, of each run's regret divided by
            the baseline's mean in that environment. Its 95% bootstrap limits need 8 runs, and hold
            for these environments only.
        """
        import pandas as pd

        if reason := self._why_no_aggregate(baseline):
            raise InputError(reason)
        parts, rows = self._parts, {}
        scale = np.column_stack([part.totals[baseline] for part in parts])
        for agent in self._agents:
            if all(agent in part.totals for part in parts):
                totals = np.column_stack([part.totals[agent] for part in parts])
                rows[agent] = interquartile_mean(totals, scale)
        return pd.DataFrame(list(rows.values()), pd.Index(rows, name="agent")).rename(
            columns={"centre": "iqm"}
        )

    def _why_no_aggregate(self, baseline: str) -> str | None:
        for part in self._parts:
            if baseline not in part.agents:
                return f"No agent is named {baseline!r}. There are {part.agents}."
            is_loss = part.measure.startswith(("regret", "exploitability"))
            if not (is_loss and part.totals[baseline].mean() > 0):
                return f"A ratio needs {baseline} to have regret on {part.environment}."
        is_even = len({part.runs for part in self._parts}) == 1
        return None if is_even else "To be pooled, the environments need equal numbers of runs."

    def plot(self, log: bool = False) -> "Figure":
        """A Matplotlib figure with a panel for each environment."""
        return figures.curves_figure(self._parts, log)

    @property
    def _parts(self) -> list[Comparison]:
        return list(self.values())

    def _place(self, part: Comparison) -> Row:
        return {"environment": part.environment} | part.variants.environment.options

    def _document(self) -> dict[str, Any]:
        return {"environments": {name: part._document() for name, part in self.items()}}

    def _curve_drawings(self) -> figures.Drawings:
        return figures.paged("curves", self._parts, figures.curves_figure)

    def _shown(self) -> list[Any]:
        return [self.summary(), *([self.plot()] if len(self) <= _PANELS_SHOWN else [])]


def _last(curves: Curves) -> Curves:
    return {name: curve[..., -1].copy() for name, curve in curves.items()}
