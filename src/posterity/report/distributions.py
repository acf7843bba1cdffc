"""Pictures of posterior draws."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from posterity._core.formatting import interval_text
from posterity.report.style import label, line_style, plain

_BINS = 30


def draw_histogram(
    axes: Axes, draws: np.ndarray, interval: tuple[float, float], level: float, name: str
) -> None:
    """With the interval shaded. The outermost draws are left out, since tails can be very long."""
    finite, colour = draws[np.isfinite(draws)], line_style(0)["color"]
    low, high = interval
    if len(finite):
        first, last = np.quantile(finite, [0.002, 0.998])
        if last - first <= 1e-9 * abs(last):
            axes.axvline(first, color=colour)
        else:
            axes.hist(finite, _bin_edges(finite, first, last), density=True, color=colour)
            axes.axvspan(max(low, first), min(high, last), color=colour, alpha=0.15, linewidth=0)
    axes.set_yticks([])
    axes.locator_params(axis="x", nbins=5)
    label(axes, name, "Posterior density", f"{level:.0%} interval: {interval_text(low, high)}")


def _bin_edges(draws: np.ndarray, first: float, last: float) -> Any:
    """Draws from a grid take few values, which even bins would cut into a comb."""
    values = np.unique(draws[(draws >= first) & (draws <= last)])
    if not 2 < len(values) < min(10 * _BINS, len(draws) / 2):
        return np.linspace(first, last, min(_BINS, math.isqrt(len(draws)) + 1) + 1)
    halfway = (values[1:] + values[:-1]) / 2
    edges = np.r_[2 * first - halfway[0], halfway, 2 * last - halfway[-1]]
    return edges[:: max(len(values) // _BINS, 1)]


def draw_shares(axes: Axes, shares: np.ndarray, across: Sequence[Any], up: Sequence[Any]) -> None:
    """`shares[across, up]`, from 0 to 1, as shades."""
    shades = axes.imshow(shares.T, cmap="Blues", vmin=0, vmax=1, origin="lower", aspect="auto")
    axes.figure.colorbar(shades, ax=axes)
    for axis, labels in ((axes.xaxis, across), (axes.yaxis, up)):
        stride = -(-len(labels) // 10)
        names = [plain(name) for name in labels[::stride]]
        crowded = axis is axes.xaxis and sum(map(len, names)) > 30
        axis.set_ticks(range(0, len(labels), stride), names, rotation=45 * crowded)
    axes.grid(visible=False)
