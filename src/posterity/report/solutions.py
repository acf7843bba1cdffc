"""A policy and its values, drawn over one or two components of the state."""

import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator

from posterity._core.errors import whole_number
from posterity.report import style

if TYPE_CHECKING:
    import pandas as pd

_ACTIONS_NAMED = 12
_MAX_CELLS = 25_000_000


def solution_figure(
    places: "pd.DataFrame",
    choices: np.ndarray,
    actions: Sequence[Any],
    values: np.ndarray,
    measure: str,
    title: str,
) -> style.Figure:
    """`places` has a row for each state, whose action is `actions[choices]`."""
    figure, (left, right) = style.panels(1, 2, width=4.8, height=3.8)
    used, choices = np.unique(choices, return_inverse=True)
    labels = [actions[action] for action in used]
    axes = [_axis(places[name]) for name in places.columns]
    values = np.where(np.isfinite(values), values, np.nan)
    if len(axes) == 1:
        _draw_lines(left, right, *axes[0], choices, labels, values)
        names = [(places.columns[0], "action"), (places.columns[0], measure)]
    else:
        colours = colormaps["viridis"].resampled(len(labels))
        image = _draw_grid(left, axes, choices, cmap=colours, vmin=-0.5, vmax=len(labels) - 0.5)
        _name_ticks(figure.colorbar(image, label="action").ax.yaxis, labels, _ACTIONS_NAMED)
        figure.colorbar(_draw_grid(right, axes, values, cmap="cividis"), label=measure)
        names = [(places.columns[0], places.columns[1])] * 2
    for panel, (x, y), heading in zip((left, right), names, ("policy", measure), strict=True):
        style.label(panel, x, y, f"Optimal {heading}")
    figure.suptitle(style.plain(title), fontsize="medium")
    return figure


def _axis(column: "pd.Series[Any]") -> tuple[np.ndarray, list[Any]]:
    """Each state's place, and the labels of the places. Numbers are put in order."""
    import pandas as pd

    places, labels = pd.factorize(column, sort=pd.api.types.is_numeric_dtype(column))
    return places, labels.tolist()


def _draw_lines(
    left: Axes,
    right: Axes,
    places: np.ndarray,
    states: list[Any],
    choices: np.ndarray,
    actions: list[Any],
    values: np.ndarray,
) -> None:
    order, are_numbers = places.argsort(), all(isinstance(s, numbers.Real) for s in states)
    x = np.array(states)[places[order]] if are_numbers else places[order]
    look: dict[str, Any] = style.line_style(0) | {
        "marker": "o" if len(x) <= 60 else "",
        "markersize": 3,
    }
    look["linestyle"] = "-" if are_numbers else ""
    left.plot(x, choices[order], drawstyle="steps-mid", **look)
    right.plot(x, values[order], **look)
    _name_ticks(left.yaxis, actions, _ACTIONS_NAMED)
    for panel in (left, right):
        if not are_numbers:
            _name_ticks(panel.xaxis, states)
        elif x.dtype.kind == "i":
            panel.xaxis.set_major_locator(MaxNLocator(integer=True))


def _draw_grid(panel: Axes, axes: list[Any], entries: np.ndarray, **options: Any) -> Any:
    """Cells that are no state stay blank."""
    (x, across), (y, up) = axes
    whole_number("The number of cells in the plot", len(across) * len(up), most=_MAX_CELLS)
    grid = np.full((len(up), len(across)), np.nan)
    grid[y, x] = entries
    panel.grid(False)
    image = panel.imshow(grid, origin="lower", aspect="auto", interpolation="nearest", **options)
    _name_ticks(panel.xaxis, across)
    _name_ticks(panel.yaxis, up)
    return image


def _name_ticks(axis: Any, labels: list[Any], most: int = 8) -> None:
    def name(place: float, _: Any) -> str:
        return style.plain(labels[round(place)]) if 0 <= round(place) < len(labels) else ""

    axis.set_major_locator(MaxNLocator(most, integer=True, min_n_ticks=1))
    axis.set_major_formatter(FuncFormatter(name))
