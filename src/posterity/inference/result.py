"""What `infer` returns: draws, their summary, their plot, and their export."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from posterity._core.errors import InputError
from posterity._core.types import Label, PolicyLike
from posterity.inference.draws import Draws
from posterity.io.files import PathLike
from posterity.mdp.continuous import Policy
from posterity.mdp.objectives import Objective, objective_text
from posterity.posteriors.parametric.prior import Parametric
from posterity.posteriors.posterior import Posterior
from posterity.report.notebook import Shown
from posterity.report.origin import Origin
from posterity.solvers.games.profile import Equilibrium

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

GAME_REGRETS = ("unilateral_regret", "joint_regret", "shared_regret")
_SUMMARISED = ("optimal_value", "value", "regret", "equilibrium_value", "exploitability")
_BY_STATE = {"optimal_values": ["state"], "values": ["state"], "q": ["state", "action"]}
# A user's parameter may not take these names, which our documents and ArviZ's axes use.
_RESERVED = {*_SUMMARISED, *_BY_STATE, "objective", "draws", "draw", "chain", "state", "action"}
_PANELS = 15


@dataclass(frozen=True, eq=False, repr=False)
class Inference(Shown):
    """Posterior draws of values and regrets. Draw k of every quantity comes from the same model.

    A value is from the start. It is the gain for average reward, and has an entry for each player
    in a game. A quantity that does not apply, or was not asked for, is None. The draws are always
    those of the posterior; `summary`, `to_dict`, `plot` and `print` leave out what is `withheld`.

    Attributes:
        posterior, objective: what the draws are from, and how they are valued.
        withheld: for each quantity that the data cannot support, the reason.
        optimal_value: that of the best policy. With continuous states it is the best that the
            planner found, so it and the regret may be a little low.
        value, regret: those of the policy, if one was given. In a game the policies are by default
            those of `equilibrium`.
        failed: the share of draws that were left out, since they had no certified solution.
        costs: whether values are costs, as where a parametric prior's models have them.
        optimal_values, values, q: in a finite MDP, the same by state, and the optimum's Q-values.
        best_action, best_candidate: the probability that each is best, with ties shared.
        plan: with continuous states, the policy for the posterior mean.
        monte_carlo_error: with continuous states, the standard error in one draw of each quantity.
        equilibrium: that of the posterior-mean game. It is the one followed across draws.
        equilibrium_value: each player's, at the draw's equilibrium.
        exploitability: the most that any player could gain by leaving the policies alone.
        unilateral_regret: Li and Laber's (20). The player acts on another draw, and the rest keep
            to this one's equilibrium.
        joint_regret: (21), before its maximum over players. Each acts on a draw of their own.
        shared_regret: the same, if all act on one draw.
        switched: the share of draws whose equilibrium plays other actions than `equilibrium`.
        selected_by: the share of draws whose equilibrium each rule found.
        rows: from `fit_game`, what became of the log's rows.
        own_policies: in a game, whether the user gave the policies.
        origin: the command that made it, for its report.
    """

    posterior: Posterior
    objective: Objective
    withheld: dict[str, str]
    _value_of: Callable[[Any], Draws | str]
    _parameters: Callable[[], dict[str, Draws]] = dict
    # With Any in place of None, a type checker does not make every use test for None.
    optimal_value: Draws | Any = None
    value: Draws | Any = None
    regret: Draws | Any = None
    failed: float = 0.0
    costs: bool = False

    optimal_values: Draws | None = None
    values: Draws | None = None
    q: Draws | None = None
    best_action: np.ndarray | Any = None
    best_candidate: dict[Any, float] | None = None

    plan: Policy | None = None
    monte_carlo_error: dict[str, float] = field(default_factory=dict)

    equilibrium: Equilibrium | None = None
    equilibrium_value: Draws | None = None
    exploitability: Draws | None = None
    unilateral_regret: Draws | None = None
    joint_regret: Draws | None = None
    shared_regret: Draws | None = None
    switched: float | None = None
    selected_by: dict[str, float] = field(default_factory=dict)
    rows: dict[str, Any] | None = None
    own_policies: bool = False
    origin: Origin | None = None

    @cached_property
    def parameters(self) -> dict[str, Draws]:
        """With finite states, θ by name or, if there is none, `transitions` and `rewards`."""
        return self._parameters()

    def value_of(self, policy: PolicyLike | Label) -> Draws | str:
        """Another policy's value in the same drawn models, or why the data cannot support it."""
        found = self._value_of(policy)
        return -found if self.costs and isinstance(found, Draws) else found

    def speaking_of(self, *, costs: bool) -> "Inference":
        """The same draws, with values as costs or as rewards. A regret is a loss either way."""
        if costs == self.costs:
            return self
        values = self._present(("optimal_value", "value", *_BY_STATE))
        negated: dict[str, Any] = {name: -own for name, own in values.items()}
        return replace(self, costs=costs, **negated)

    @property
    def selection(self) -> str | None:
        """In a game, the rules that selected the draws' equilibria."""
        if self.equilibrium is None:
            return None
        rules = [f"In {share:.1%} of draws, {rule}." for rule, share in self.selected_by.items()]
        return " ".join([f"In the posterior-mean game, {self.equilibrium.selection}.", *rules])

    def summary(self, level: float = 0.95) -> "pd.DataFrame":
        """A row for each quantity: its draws' moments, interval and estimate, or why not."""
        import pandas as pd

        rows = {
            name: [draws.mean, draws.sd, draws.median, *draws.interval(level), draws.estimate]
            for name, draws in self._scalars().items()
        }
        columns = ["mean", "sd", "median", "low", "high", "estimate"]
        table = pd.DataFrame.from_dict(rows, orient="index", columns=columns)
        if reasons := {name: why for name, why in self.withheld.items() if name != "best_action"}:
            table = pd.concat([table, pd.Series(reasons, name="withheld")], axis=1)
        if self.monte_carlo_error:
            table["monte_carlo_error"] = pd.Series(self.monte_carlo_error)
        return table

    def to_dict(self, level: float = 0.95) -> dict[str, Any]:
        """The summary as a document, with each quantity's estimate and interval."""
        space, draws = self.posterior.task.space, len(self.optimal_value or self.value)
        objective = objective_text(self.objective, self.costs)
        document: dict[str, Any] = {"objective": objective, "draws": draws}
        document |= dict.fromkeys(self.withheld)
        for name, own in self._supported().items():
            by_player = {player: part.to_dict(level) for player, part in self._by_player(own)}
            document[name] = by_player or own.to_dict(level)
        if (best := self._best_action) is not None:
            document["best_action"] = {
                state: dict(zip(space.actions, shares, strict=True))
                for state, shares in zip(space.states, best.tolist(), strict=True)
                if any(shares)
            }
            if self.best_candidate is not None:
                document["best_candidate"] = self.best_candidate
        if self.costs:
            document["costs"] = True
        if self.monte_carlo_error:
            document["monte_carlo_error"] = self.monte_carlo_error
        if self.equilibrium is not None:
            document |= {"kind": self.equilibrium.game.kind, "policy": self.equilibrium.labelled()}
            names = "selection", "switched", "failed", "rows", "own_policies"
            document |= {name: getattr(self, name) for name in names}
        return document | {"withheld": self.withheld}

    def plot(self, level: float = 0.95) -> "Figure":
        """Histograms with their intervals, and the probability that each action is best."""
        from posterity.report import distributions, style

        shown = list(self._scalars(without=GAME_REGRETS).items())[:_PANELS]
        if (best := self._best_action) is None and not shown:
            raise InputError(f"There is nothing to plot. {next(iter(self.withheld.values()))}")
        figure, panels = style.panel_grid(len(shown) + (best is not None))
        for axes, (name, draws) in zip(panels, shown, strict=False):
            distributions.draw_histogram(axes, draws.draws, draws.interval(level), level, name)
        if best is not None:
            space = self.posterior.task.space
            live = np.flatnonzero(~space.terminal)
            states = [space.states[state] for state in live]
            distributions.draw_shares(panels[-1], best[live], states, space.actions)
            style.label(panels[-1], "State", "Action", "Probability of being best")
        return figure

    def save(
        self, folder: PathLike, settings: dict[str, Any] | None = None, *, force: bool = False
    ) -> None:
        """Write the summary, the plot and `result.json`; for a game, its policies and a report too.

        A folder that holds other results is refused, unless they came from the same `settings` or
        `force` is true.
        """
        from posterity.io.results import write_results
        from posterity.report.games import game_page

        document, pages = self.to_dict(), {}
        tables = {"summary": self.summary().rename_axis("quantity").reset_index()}
        has_plot = self._scalars(without=GAME_REGRETS) or self._best_action is not None
        figures = {"posterior": self.plot()} if has_plot else {}
        if found := self.equilibrium:
            tables["policies"] = found.to_frame().drop(columns="value")
            pages["report"] = game_page(document, figures.get("posterior"), self.origin)
        write_results(folder, settings, document, tables, figures, pages, force=force)

    def to_arviz(self) -> Any:
        """All the draws as one chain. They are independent, given the posterior's atoms."""
        try:
            import arviz
        except ImportError:
            raise InputError("to_arviz needs ArviZ: pip install arviz.") from None

        found = self._named_parameters() | self._present((*_SUMMARISED, *GAME_REGRETS, *_BY_STATE))
        group = {name: draws.draws[None] for name, draws in found.items()}
        if len({draws.shape[1] for draws in group.values()}) > 1:
            raise InputError("ArviZ needs as many draws of each quantity, and some draws failed.")
        dims = {n: _BY_STATE.get(n, ["player"]) for n, draws in group.items() if draws.ndim > 2}
        space = self.posterior.task.space
        coords = {
            axis: [_coordinate(label) for label in getattr(space, f"{axis}s")]
            for axes in dims.values()
            for axis in axes
        }
        if arviz.__version__.startswith("0."):
            return arviz.from_dict(posterior=group, coords=coords, dims=dims)
        return arviz.from_dict({"posterior": group}, coords=coords, dims=dims)

    def __repr__(self) -> str:
        lines = []
        for name, draws in self._scalars().items():
            error = self.monte_carlo_error.get(name)
            note = "" if error is None else f"; Monte Carlo error {error:.2g}"
            lines.append(f"{name}: {draws}{note}")
        for reason in dict.fromkeys(self.withheld.values()):
            names = [name for name, why in self.withheld.items() if why == reason]
            lines.append(f"{', '.join(names)}: withheld. {reason}")
        if self.equilibrium is not None:
            heading = f"{self.posterior}, {self.equilibrium.game.kind}, {self.objective}"
            outcome = (
                f"{self.switched:.1%} of draws switched actions, and {self.failed:.1%} failed."
            )
            lines = [heading, *lines, str(self.selection), outcome]
        return "\n".join(lines)

    @property
    def _best_action(self) -> np.ndarray | None:
        return None if "best_action" in self.withheld else self.best_action

    def _present(self, names: tuple[str, ...]) -> dict[str, Draws]:
        return {name: draws for name in names if (draws := getattr(self, name)) is not None}

    def _named_parameters(self) -> dict[str, Draws]:
        if not isinstance(self.posterior.prior, Parametric):
            return {}
        reserved = _RESERVED | ({"cost", "costs", "optimal_cost"} if self.costs else set())
        named = self.parameters.items()
        return {f"parameter {name}" if name in reserved else name: draws for name, draws in named}

    def _supported(self) -> dict[str, Draws]:
        found = self._present((*_SUMMARISED, *GAME_REGRETS))
        supported = {name: draws for name, draws in found.items() if name not in self.withheld}
        return supported | ({} if "parameters" in self.withheld else self._named_parameters())

    def _by_player(self, draws: Draws) -> list[tuple[Any, Draws]]:
        """Empty for a quantity that has one number in each draw."""
        if draws.draws.ndim == 1:
            return []
        return [(name, draws.entry(k)) for k, name in enumerate(self.posterior.task.space.players)]

    def _scalars(self, without: tuple[str, ...] = ()) -> dict[str, Draws]:
        """The supported quantities, player by player."""
        found: dict[str, Draws] = {}
        for name, draws in self._supported().items():
            if name not in without:
                is_cost = self.costs and name in ("optimal_value", "value")
                name = name.replace("value", "cost") if is_cost else name
                by_player = {f"{name} of {player}": own for player, own in self._by_player(draws)}
                found |= by_player or {name: draws}
        return found

    def _shown(self) -> list[Any]:
        has_plot = self._best_action is not None or self._scalars(without=GAME_REGRETS)
        return [self.summary(), *([self.plot()] if has_plot else [])]


def value_by_repeating(infer_again: Callable[[Any], Inference], policy: Any) -> Draws | str:
    """The same seed draws the same models."""
    found = infer_again(policy)
    return found.withheld.get("value", found.value)


def _coordinate(label: Any) -> Any:
    return str(label) if isinstance(label, tuple) else label
