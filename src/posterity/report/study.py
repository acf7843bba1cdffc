"""A running study as one HTML page, with no script and nothing to fetch."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.ticker import MaxNLocator, PercentFormatter

from posterity.report import curves, style
from posterity.report.page import template

Document = dict[str, Any]
_BINS = 20


def study_page(document: Document) -> str:
    charts = {name: style.data_uri(axes.figure) for name, axes in _charts(document)}
    return template("study.html").render(study=document, charts=charts)


def _charts(document: Document) -> Iterator[tuple[str, Axes]]:
    if "dates" not in document:
        return
    axes = _lines(document, {"enrolled": "Enrolled so far", "active": "With a decision"})
    style.label(axes, y="Subjects")
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    yield "recruitment", axes
    yield "decisions", _histogram(document["decisions_each"], "Decisions so far")
    yield "missing", _shares(document, {"missing": "Rewards missing", "unavailable": "Unavailable"})
    yield "fallbacks", _shares(document, {"fallbacks": "Made by a fallback"})
    if document["unblind"]:
        axes = _calendar(document["dates"])
        bands = {str(name): curves.Band(*band) for name, band in document["probabilities"].items()}
        lines = curves.draw_bands(axes, document["dates"], bands)
        for line in lines.values():
            line.set(marker=".")
        style.legend(axes, lines)
        style.label(axes, y="Probability")
        axes.set_ylim(0, 1)
        yield "probabilities", axes
        yield "treatments", _histogram(document["treatments_each"], "Treatments so far")


def _calendar(dates: np.ndarray) -> Axes:
    axes, locator = (
        style.panels(width=4.4, height=2.7)[1][0],
        AutoDateLocator(minticks=3, maxticks=6),
    )
    # By default a day is a bare number, and the corner names only the last month.
    formats = ["%Y", "%b", "%d %b", "%H:%M", "%H:%M", "%M:%S"]
    zeros = ["%Y", "%Y", "%d %b", "%d %b", "%H:%M", "%H:%M"]
    formatter = ConciseDateFormatter(
        locator, formats=formats, zero_formats=zeros, show_offset=False
    )
    axes.xaxis.set(major_locator=locator, major_formatter=formatter)
    margin = max((dates[-1] - dates[0]) // 20, np.timedelta64(3, "m"))
    axes.set_xlim(dates[0] - margin, dates[-1] + margin)
    return axes


def _lines(document: Document, names: dict[str, str]) -> Axes:
    axes, lines, dates = _calendar(document["dates"]), {}, document["dates"]
    for at, (key, name) in enumerate(names.items()):
        [lines[name]] = axes.plot(dates, document[key], marker=".", **style.line_style(at))
    style.legend(axes, lines)
    top = max(np.nanmax(document[key], initial=0.1) for key in names)
    axes.set_ylim(-0.03 * top, 1.3 * top)
    return axes


def _shares(document: Document, names: dict[str, str]) -> Axes:
    axes = _lines(document, names)
    style.label(axes, y="Share of decisions")
    axes.yaxis.set(
        major_locator=MaxNLocator(5, steps=[1, 2, 5]), major_formatter=PercentFormatter(1, 0)
    )
    return axes


def _histogram(counts: np.ndarray, name: str) -> Axes:
    axes, width = style.panels(width=4.4, height=2.7)[1][0], counts.max() // _BINS + 1
    edges = np.arange(0, counts.max() + width + 1, width) - 0.5
    axes.hist(counts, edges, color=style.line_style(0)["color"], rwidth=0.9)
    style.label(axes, name, "Subjects")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(5, integer=True))
    return axes
