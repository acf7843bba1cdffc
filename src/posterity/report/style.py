"""One look for every figure. Figures are made without pyplot, so they need no display."""

import io
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure as PlainFigure

# Okabe and Ito's colours survive colour blindness, and the dashes survive printing in grey.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES: tuple[Any, ...] = ("-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1)), (0, (8, 2)))
GUIDE = "#666666"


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


def legend(axes: Axes, entries: dict[str, Any], place: Any = "best") -> None:
    # Given outright, so that a name which starts with an underscore is shown too.
    axes.legend(entries.values(), map(plain, entries), loc=place, frameon=False, fontsize="small")
