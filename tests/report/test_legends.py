import numpy as np
import pytest
from matplotlib.figure import Figure

import posterity as po


def made_up(agents, name="it"):
    totals = np.random.default_rng(0).random((agents, 3, 5)).cumsum(axis=2)
    curves = {f"agent:option={k}" + ",long=1" * (k % 9): own for k, own in enumerate(totals)}
    return po.Comparison(name, po.Horizon(1), 0, np.arange(1, 6), curves, curves, None, None)


def in_a_users_figure(agents):
    axes = Figure(figsize=(7, 14)).subplots(2)
    return made_up(agents).plot(axes[0])


FIGURES = {
    "alone": lambda agents: made_up(agents).plot(log=True),
    "panels": lambda agents: po.Comparisons([made_up(agents, name) for name in "abcde"]).plot(),
    "a user's": in_a_users_figure,
}


@pytest.mark.parametrize("agents", [2, 16])
@pytest.mark.parametrize("kind", FIGURES)
def test_a_legend_is_whole_and_clear_of_every_panel(kind, agents):
    figure = FIGURES[kind](agents)
    figure.draw_without_rendering()
    [legend] = [*figure.legends, *filter(None, (axes.get_legend() for axes in figure.axes))]
    box = legend.get_window_extent()
    assert len(legend.texts) == agents
    assert all(figure.bbox.contains(*corner) for corner in box.corners())
    for axes in figure.axes:
        assert not box.overlaps(axes.bbox)
        assert not box.overlaps(axes.xaxis.label.get_window_extent())
        assert axes.bbox.height > 1.2 * figure.dpi
