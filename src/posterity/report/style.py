"""One look for every figure. Figures are made without pyplot, so they need no display."""

import base64
import io
import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure as PlainFigure
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.transforms import ScaledTranslation

# Okabe and Ito's colours survive colour blindness, and the dashes survive printing in grey.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES: tuple[Any, ...] = ("-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1)), (0, (8, 2)))
GUIDE = "#666666"
_STYLES = len(_COLOURS) * len(_DASHES)
_AXIS_ROOM = 0.52  # inches, for the ticks and the label of an axis
_MOST_COLUMNS = 6
_LETTERS_AN_INCH = 14


class Figure(PlainFigure):
    def _repr_png_(self) -> bytes:
        """Show in a notebook that has not imported pyplot."""
        image = io.BytesIO()
        self.savefig(image, format="png", dpi=120)
        return image.getvalue()


def panels(
    rows: int = 1, columns: int = 1, width: float = 0, height: float = 0
) -> tuple[Figure, Any]:
    """A figure and a flat list of its axes. `width` and `height` are inches for each."""
    alone = rows == columns == 1
    size = columns * (width or (5.5 if alone else 4.0)), rows * (height or (3.6 if alone else 3.0))
    figure = Figure(figsize=size, layout="constrained")
    return figure, list(map(styled, np.ravel(figure.subplots(rows, columns, squeeze=False))))


def panel_grid(count: int) -> tuple[Figure, Any]:
    """`count` panels, at most three abreast."""
    columns = 2 if count == 4 else min(count, 3)
    figure, every = panels(-(-count // columns), columns)
    for spare in every[count:]:
        spare.remove()
    return figure, every[:count]


def data_uri(figure: Any) -> str:
    """The figure as an image that a page holds in itself."""
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


def styled(axes: Axes) -> Axes:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#E6E6E6", linewidth=0.6)
    axes.set_axisbelow(True)
    return axes


def line_style(index: int) -> dict[str, Any]:
    return {"color": _COLOURS[index % len(_COLOURS)], "linestyle": _DASHES[index % len(_DASHES)]}


def plain(text: object) -> str:
    """Users' text as it is, never as mathematics."""
    return str(text).replace("$", r"\$")


def label(axes: Axes, x: str = "", y: str = "", title: str = "") -> None:
    axes.set(xlabel=plain(x), ylabel=plain(y))
    axes.set_title(plain(title), loc="left", fontsize="medium")


def legend(axes: Axes, entries: Mapping[str, Any]) -> None:
    """Beneath the axes, where it can cover no curve. It takes the place of any earlier one."""
    figure: Any = axes.figure.figure  # the whole of it, if the axes are in a subfigure
    before = _legends_height(figure)
    grid = axes.get_gridspec()
    width = axes.bbox.width
    if isinstance(figure, Figure) and grid:  # it has not been laid out yet
        width = figure.bbox.width / grid.ncols - 1.5 * _AXIS_ROOM * figure.dpi
    beneath = axes.transAxes + ScaledTranslation(0, -_AXIS_ROOM, figure.dpi_scale_trans)
    placing = {"loc": "upper left", "bbox_to_anchor": (0, 0), "bbox_transform": beneath}
    made = _fitted_legend(axes, entries, width, borderaxespad=0, **placing)
    if isinstance(figure, Figure):
        _grow(figure, _legends_height(figure) - before)
    elif figure.get_layout_engine() is None:  # a user's own, whose size is theirs to choose
        box, room = axes.get_position(), made.get_window_extent().height + 0.15 * figure.dpi
        taken = min(room / axes.figure.bbox.height, 0.8 * box.height)
        axes.set_position((box.x0, box.y0 + taken, box.width, box.height - taken))


def share_legend(figure: Figure, entries: Mapping[str, Any]) -> None:
    """One legend beneath all the panels, in place of their own."""
    before = _legends_height(figure)
    for axes in figure.axes:
        if own := axes.get_legend():
            own.remove()
    made = _fitted_legend(figure, entries, 0.97 * figure.bbox.width, loc="outside lower center")
    _grow(figure, made.get_window_extent().height - before)


def _fitted_legend(owner: Any, entries: Mapping[str, Any], width: float, **placing: Any) -> Legend:
    """With as many columns as fit in `width` pixels."""
    listed = list(entries.items())
    if len(listed) > _STYLES:  # lines then look alike, and the tables tell them apart
        listed[_STYLES:] = [(f"and {len(listed) - _STYLES:,} more", Line2D([], [], linestyle=""))]
    # Given outright, so that a name which starts with an underscore is shown too.
    letters = max(20, int(_LETTERS_AN_INCH * (width / owner.figure.dpi - 0.5)))
    names = [plain(textwrap.fill(name, letters)) for name, _ in listed]
    look = {"frameon": False, "fontsize": "small", "handlelength": 2.8, "columnspacing": 1.2}
    for columns in range(min(len(listed), _MOST_COLUMNS), 0, -1):
        made = owner.legend([line for _, line in listed], names, ncols=columns, **look, **placing)
        if columns == 1 or made.get_window_extent().width <= width:
            break
        made.remove()
    return made


def _legends_height(figure: Any) -> float:
    """The pixels that the panels' own legends need: the tallest of each row."""
    rows: dict[int, float] = {}
    for axes in figure.axes:
        if (own := axes.get_legend()) and (place := axes.get_subplotspec()):
            row = place.rowspan.stop
            rows[row] = max(rows.get(row, 0), own.get_window_extent().height)
    return sum(rows.values())


def _grow(figure: Figure, pixels: float) -> None:
    figure.set_figheight(figure.get_figheight() + pixels / figure.dpi)
