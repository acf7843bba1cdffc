"""Curves over time, with bands."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import StrMethodFormatter

from posterity.report.style import GUIDE, legend, line_style, plain


class Band(NamedTuple):
    centre: np.ndarray
    low: np.ndarray
    high: np.ndarray


def draw_bands(axes: Axes, times: np.ndarray, bands: Mapping[str, Band]) -> dict[str, Any]:
    """Return the lines by name."""
    lines = {}
    for index, (name, band) in enumerate(bands.items()):
        style = line_style(index)
        (lines[name],) = axes.plot(times, band.centre, linewidth=1.6, **style)
        axes.fill_between(times, band.low, band.high, color=style["color"], alpha=0.2, linewidth=0)
    axes.margins(x=0)
    return lines


def _draw_log_bands(axes: Axes, times: np.ndarray, bands: Mapping[str, Band]) -> dict[str, Any]:
    """A band that reaches 0 runs off the bottom, and a curve has a gap wherever it is 0."""
    shown = {name: Band(*np.where(band.centre > 0, band, np.nan)) for name, band in bands.items()}
    lines = draw_bands(axes, times, shown)
    axes.set_xscale("log")
    axes.set_yscale("log", nonpositive="clip")
    if times[0] < times[-1]:
        axes.set_xlim(times[0], times[-1])
    return lines


def draw_totals(
    axes: Axes, times: np.ndarray, bands: Mapping[str, Band], log: bool
) -> dict[str, Any]:
    """Running totals, which start from 0, on plain or logarithmic axes."""
    if log:
        lines = _draw_log_bands(axes, times, bands)
    else:
        from_zero = {name: Band(*np.pad(band, ((0, 0), (1, 0)))) for name, band in bands.items()}
        lines = draw_bands(axes, np.append(0, times), from_zero)
        axes.locator_params(axis="x", nbins=5, integer=True)
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))
        if all(band.centre.min() >= 0 for band in bands.values()):
            axes.set_ylim(bottom=0)
    legend(axes, lines)
    return lines


def draw_decay(
    axes: Axes,
    times: np.ndarray,
    bands: Mapping[str, Band],
    slopes: Sequence[float] = (),
    anchor: int = 0,
) -> dict[str, Any]:
    """Errors on log-log axes, with reference slopes that leave the first curve at `anchor`."""
    axes.set_xscale("log")
    first = next(iter(bands.values())).centre
    if not any(band.centre.any() for band in bands.values()):
        axes.set(xlim=times[[0, -1]], yticks=[])
        axes.text(0.5, 0.5, "exactly 0 throughout", ha="center", transform=axes.transAxes)
        return {}
    lines = _draw_log_bands(axes, times, bands)
    if not first.all():
        next(iter(lines.values())).set(marker="o", markersize=3)  # a lone point draws no line
        note = "0 where no point is drawn"
        axes.text(1, 0.95, note, ha="right", size="small", color=GUIDE, transform=axes.transAxes)
    if 0 < first[anchor] < np.inf:
        for slope, dashes in zip(slopes, (":", "--", "-."), strict=False):
            name = f"slope {slope:g}".replace("-", "−")
            lines[name] = draw_slope(axes, times[anchor:], first[anchor], slope, dashes)
    legend(axes, lines)
    return lines


def draw_slope(axes: Axes, times: np.ndarray, first: float, slope: float, dashes: str = ":") -> Any:
    """A power of time from the height `first`, to read a log-log plot against."""
    heights = first * (times / times[0]) ** slope
    return axes.plot(times, heights, color=GUIDE, linestyle=dashes, linewidth=1)[0]


def mark_point(axes: Axes, time: float, height: float, text: str, colour: Any) -> None:
    """A dot that is labelled in place, since one in a legend would look like data."""
    axes.plot(time, height, "o", color=colour, clip_on=False)
    placing: dict[str, Any] = {"textcoords": "offset points", "ha": "right", "va": "bottom"}
    axes.annotate(plain(text), (time, height), (-3, 4), color=colour, size="small", **placing)
