"""Curves over time, with bands."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from posterity.report.style import GUIDE, legend, line_style, plain

_MOST_TICKS = 8
_MARKERS = "os^Dv"


class Band(NamedTuple):
    centre: np.ndarray
    low: np.ndarray
    high: np.ndarray


def draw_bands(
    axes: Axes, times: np.ndarray, bands: Mapping[str, Band], order: Sequence[str] = ()
) -> dict[str, Any]:
    """Return the lines by name. A line's look follows from its place in `order`, or in `bands`."""
    lines, styles = {}, _styles(order or list(bands))
    for name, band in bands.items():
        (lines[name],) = axes.plot(times, band.centre, linewidth=1.6, **styles[name])
        colour = styles[name]["color"]
        axes.fill_between(times, band.low, band.high, color=colour, alpha=0.2, linewidth=0)
    axes.margins(x=0)
    return lines


def _plain_numbers() -> StrMethodFormatter:
    return StrMethodFormatter("{x:,.10g}")


def _styles(names: Sequence[str]) -> dict[str, dict[str, Any]]:
    return {name: line_style(index) for index, name in enumerate(names)}


def _draw_log_bands(
    axes: Axes, times: np.ndarray, bands: Mapping[str, Band], order: Sequence[str] = ()
) -> dict[str, Any]:
    """A band that reaches 0 runs off the bottom, and a curve has a gap wherever it is 0."""
    shown = {name: Band(*np.where(band.centre > 0, band, np.nan)) for name, band in bands.items()}
    lines = draw_bands(axes, times, shown, order)
    axes.set_xscale("log")
    axes.set_yscale("log", nonpositive="clip")
    if times[0] < times[-1]:
        axes.set_xlim(times[0], times[-1])
    return lines


def draw_over_time(
    axes: Axes,
    times: np.ndarray,
    bands: Mapping[str, Band],
    log: bool,
    are_totals: bool = True,
    order: Sequence[str] = (),
) -> dict[str, Any]:
    """On plain or logarithmic axes, with no legend. Running totals start from 0."""
    if log:
        return _draw_log_bands(axes, times, bands, order)
    if are_totals:
        bands = {name: Band(*np.pad(band, ((0, 0), (1, 0)))) for name, band in bands.items()}
    lines = draw_bands(axes, np.append(0, times) if are_totals else times, bands, order)
    axes.locator_params(axis="x", nbins=5, integer=True)
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.yaxis.set_major_formatter(_plain_numbers())
    if all(band.centre.min() >= 0 for band in bands.values()):
        axes.set_ylim(bottom=0)
    return lines


def draw_totals(
    axes: Axes, times: np.ndarray, bands: Mapping[str, Band], log: bool
) -> dict[str, Any]:
    """Running totals, with their legend."""
    lines = draw_over_time(axes, times, bands, log)
    legend(axes, lines)
    return lines


def draw_sweep(
    axes: Axes, points: Mapping[str, list[tuple[Any, ...]]], order: Sequence[str], scaling: bool
) -> dict[str, Any]:
    """Each line's points are (an option's value, centre, low, high). One alone is a level line.

    For `scaling` both axes are logarithmic, and a legend gives the slopes. Otherwise an axis is
    logarithmic if its numbers are far apart.
    """
    values = list(dict.fromkeys(p[0] for own in points.values() if len(own) > 1 for p in own))
    is_numeric = all(type(value) in (int, float) for value in values)
    places = {value: value if is_numeric else at for at, value in enumerate(values)}
    centres = np.array([point[1] for own in points.values() for point in own])
    centres = centres[np.isfinite(centres)]
    is_log = (centres > 0).any() if scaling else _is_far_apart(centres)
    lines, styles = {}, _styles(order)
    for name, own in points.items():
        look: dict[str, Any] = styles[name] | {"linewidth": 1.6}
        if len(own) == 1:
            [(_, centre, low, high)] = own
            lines[name] = axes.axhline(centre, **look)
            if np.isfinite([centre, low, high]).all():
                axes.axhspan(low, high, color=look["color"], alpha=0.15, linewidth=0)
            continue
        x, centre, low, high = np.array(sorted((places[p[0]], *p[1:]) for p in own), float).T
        centre = np.where(centre > 0, centre, np.nan) if is_log else centre
        axes.vlines(x, np.where(np.isnan(centre), np.nan, low), high, color=look["color"], lw=1)
        marker = _MARKERS[order.index(name) % len(_MARKERS)]
        [line] = axes.plot(x, centre, marker=marker, markersize=4, **look)
        lines[name + _slope_text(x, centre) if scaling else name] = line
    if is_log:
        axes.set_yscale("log")
        shown = centres[centres > 0]
        axes.set_ylim(bottom=max(axes.get_ylim()[0], shown.min() / 4))  # an interval may reach 0
        ratio = shown.max() / shown.min()
        axes.yaxis.set_major_locator(LogLocator(subs=(1,) if ratio > 300 else (1, 2, 5)))
        axes.yaxis.set_minor_formatter(NullFormatter() if ratio > 3 else _plain_numbers())
    elif len(centres) and centres.min() >= 0:
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    axes.yaxis.set_major_formatter(_plain_numbers())
    if is_numeric and values and (scaling or _is_far_apart(np.array(values))):
        axes.set_xscale("log")
    if not is_numeric or len(values) <= _MOST_TICKS:
        names = [plain("default" if value is None else value) for value in values]
        axes.set_xticks(list(places.values()), names, rotation=30 * (len("".join(names)) > 40))
        axes.set_xticks([], minor=True)
    if scaling:
        legend(axes, lines)
    return lines


def _is_far_apart(numbers: np.ndarray) -> bool:
    return bool(len(numbers) and 0 < 16 * numbers.min() <= numbers.max())


def _slope_text(x: np.ndarray, y: np.ndarray) -> str:
    """Of the least-squares line through the logarithms of the points that are drawn."""
    drawn = y > 0
    if len(set(x[drawn])) < 2:
        return ""
    return f", slope {np.polyfit(np.log(x[drawn]), np.log(y[drawn]), 1)[0]:z.2f}".replace("-", "−")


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
