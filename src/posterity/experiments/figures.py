"""The figures of comparisons: curves over time, and results against a swept option."""

import math
import re
import textwrap
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from posterity._core.errors import InputError
from posterity.experiments.statistics import Summary
from posterity.experiments.sweeps import Value, Variant, varied, with_options
from posterity.inference.estimates import mean_over_runs

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from posterity.experiments.comparison import Comparison

_PANELS = 12  # in one saved figure


def draw_curves(
    axes: "Axes", result: "Comparison", log: bool, order: Sequence[str] = (), alone: bool = False
) -> dict[str, Any]:
    """`order` is the agents of all the panels, so that each has one look. Return the lines."""
    from posterity.report import curves, style

    is_total = not result.measure.startswith("exploitability")
    lines = curves.draw_over_time(axes, result.checkpoints, result.bands(), log, is_total, order)
    style.label(axes, "Step", _axis_name(result), _title(result.title, _spread(result), alone))
    return lines


def curves_figure(results: Sequence["Comparison"], log: bool = False) -> "Figure":
    from posterity.report import style

    figure, panels = style.panel_grid(len(results))
    order = list(dict.fromkeys(name for result in results for name in result.agents))
    lines: dict[str, Any] = {}
    for axes, result in zip(panels, results, strict=True):
        lines |= draw_curves(axes, result, log, order, alone=len(results) == 1)
    style.share_legend(figure, lines)
    return figure


def game_figure(result: "Comparison", log: bool) -> "Figure":
    """The measure that agents are judged by, and each player's reward."""
    from posterity.report import style

    measures = dict.fromkeys([result.measure, *(f"reward_{name}" for name in result.players)])
    figure = curves_figure(list(map(result.by, measures)), log)
    for axes in figure.axes:
        axes.set_title(axes.get_ylabel(), loc="left", fontsize="medium")
        axes.set_ylabel("")
    figure.suptitle(style.plain(f"{result.title}: {_spread(result)}"), fontsize="medium", wrap=True)
    return figure


def _spread(result: "Comparison") -> str:
    return f"mean of {result.runs:,} runs, with 95% bands" if result.runs > 1 else "one run"


def _title(name: str, method: str, alone: bool) -> str:
    return "\n".join([*textwrap.wrap(name, 60 if alone else 40, break_on_hyphens=False), method])


def _axis_name(result: "Comparison") -> str:
    kind, _, rest = result.measure.partition("_")
    if kind == "exploitability":
        return f"Exploitability{' from the start' if rest else ''}"
    return f"Cumulative {kind}" + (f" of player {rest}" if rest else "")


class _Point(NamedTuple):
    value: Value
    result: "Comparison"
    agent: str


class _Panel(NamedTuple):
    title: str
    lines: dict[str, list[_Point]]  # one point alone is an agent that lacks the option


def sweep_panels(results: Sequence["Comparison"], option: str) -> list[_Panel]:
    """A line joins the points that differ in nothing but `option`."""
    of_environments, of_agents = swept_options(results)
    if option not in of_environments + of_agents:
        known = ", ".join(of_environments + of_agents)
        raise InputError(
            f"No option {option!r} was swept. "
            + (f"Choose from: {known}." if known else "Give an option a list of values, and run.")
        )
    panels: dict[tuple[str, str], dict[str, list[_Point]]] = defaultdict(lambda: defaultdict(list))
    families = varied(result.variants.environment for result in results)
    for result in results:
        environment, agents = result.variants
        algorithms = varied(agents)
        for name, agent in zip(result.agents, agents, strict=True):
            if option in of_agents:
                is_swept = option in algorithms[agent.family]
                line = _without(option, agent, algorithms) if is_swept else name
                point = _Point(agent.options.get(option), result, name)
                panels[result.title, result.measure][line].append(point)
            elif option in families[environment.family]:
                title = _without(option, environment, families)
                point = _Point(environment.options[option], result, name)
                panels[title, result.measure][name].append(point)
    return [_Panel(title, lines) for (title, _), lines in panels.items()]


def swept_options(results: Sequence["Comparison"]) -> tuple[list[str], list[str]]:
    """Those of the environments, and those of the agents."""
    sweeps = [result.variants for result in results]
    of_agents = dict.fromkeys(key for sweep in sweeps for key in sweep.agents[0].options)
    return list(sweeps[0].environment.options), list(of_agents)


def _without(option: str, variant: Variant, families: dict[str, list[str]]) -> str:
    others = {key: variant.options[key] for key in families[variant.family] if key != option}
    return with_options(variant.family, {k: v for k, v in others.items() if v is not None})


def sweep_figure(
    panels: list[_Panel], option: str, threshold: float | None, scaling: bool
) -> "Figure":
    """For `scaling`, the axes are logarithmic and each line's legend gives its slope."""
    from posterity.report import curves, style

    if scaling and not _is_scale(panels, float):
        raise InputError(
            f"A scaling plot has logarithmic axes, so the values of {option} must be numbers "
            "above 0. Use a sensitivity plot instead."
        )
    figure, every = style.panel_grid(len(panels))
    order = list(dict.fromkeys(name for panel in panels for name in panel.lines))
    lines: dict[str, Any] = {}
    for axes, panel in zip(every, panels, strict=True):
        summaries = {
            name: [(point.value, *_summary(point, threshold)) for point in points]
            for name, points in panel.lines.items()
        }
        lines |= curves.draw_sweep(axes, summaries, order, scaling)
        result = next(iter(panel.lines.values()))[0].result
        name, spread = _axis_name(result), "mean at the last step, with 95% intervals"
        if threshold is not None:
            name, spread = "Steps to learn", "median, 95% intervals; none if never or too soon"
        style.label(axes, option, name, _title(panel.title, spread, len(panels) == 1))
    if not scaling:
        style.share_legend(figure, lines)
    return figure


def _summary(point: _Point, threshold: float | None) -> Summary:
    _, result, agent = point
    if threshold is None:
        mean, _, low, high = map(float, mean_over_runs(result.totals[agent]))
        return Summary(mean, low, high)
    centre, low, high = result._crossings(threshold)[agent].median()
    return Summary(centre if centre < math.inf else math.nan, low, np.minimum(high, result.steps))


def _is_scale(panels: list[_Panel], kind: type) -> bool:
    """Whether every value is above 0, and a whole number or else of this kind."""
    lines = (line for panel in panels for line in panel.lines.values() if len(line) > 1)
    values: list[Any] = [point.value for line in lines for point in line]
    return all(type(value) in (int, kind) and value > 0 for value in values)


Drawings = dict[str, Callable[[], "Figure"]]


def paged(name: str, panels: Sequence[Any], draw: Callable[[Any], "Figure"]) -> Drawings:
    """By the name of each file, the function that draws its share of the panels."""
    return {
        f"{name}-{page + 1}" if page else name: partial(draw, panels[first : first + _PANELS])
        for page, first in enumerate(range(0, len(panels), _PANELS))
    }


def sweep_drawings(results: Sequence["Comparison"], threshold: float | None) -> Drawings:
    """Scaling for the sizes of environments, and sensitivity for every other swept option."""
    of_environments, of_agents = swept_options(results)
    drawings: Drawings = {}
    for option in of_environments + of_agents:
        panels = sweep_panels(results, option)
        is_size = option in of_environments and option not in ("seed", "start")
        scaling = is_size and _is_scale(panels, int)
        name = ("scaling-" if scaling else "sensitivity-") + re.sub(r"\W", "_", option)
        draw = partial(sweep_figure, option=option, scaling=scaling)
        drawings |= paged(name, panels, partial(draw, threshold=None))
        if threshold is not None:
            drawings |= paged(f"{name}-time-to-learn", panels, partial(draw, threshold=threshold))
    return drawings
