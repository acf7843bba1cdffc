"""Runs that must be the very same: compiled and interpreted, and on any scale of reward."""

from functools import partial

import numpy as np
import pytest

import posterity as po
from posterity.agents import exploration

RIVER = po.riverswim()
NOISY = po.MDP(RIVER.transitions, RIVER.rewards, reward_noise=0.3)
LAKE = po.from_gymnasium("FrozenLake-v1")
CROWDED = po.random_mdp(30, 2, concentration=5)  # each pair has more successors than it has room


def assert_same_both_ways(mdp, name, objective, steps):
    agents = {"compiled": name, "by hand": partial(po.agent, name)}
    result = po.compare(mdp, agents, objective, steps=steps, runs=2)
    for curves in (result.regret_curves, result.reward_curves):
        np.testing.assert_array_equal(curves["compiled"], curves["by hand"])
    assert len(set(result.regret["compiled"])) == 2


@pytest.mark.parametrize(
    ("mdp", "name", "objective"),
    [
        (NOISY, "default", po.Horizon(20)),
        (NOISY, "psrl", po.Horizon(7)),
        (NOISY, "psrl", po.AverageReward()),
        (NOISY, "psrl", po.Discounted(0.95)),
        (LAKE, "psrl", po.UntilTerminal()),
        (NOISY, "ucrl2", po.Horizon(20)),
        (LAKE, "ucrl2", po.Horizon(20)),
        (NOISY, "ucrl2", po.AverageReward()),
        (LAKE, "ucrl2", po.UntilTerminal()),
        (NOISY, "epsilon-ts", po.Discounted(0.95)),
        (NOISY, "tsmdp", po.AverageReward()),
        (NOISY, "tsde", po.AverageReward()),
        (NOISY, "ds-psrl", po.Discounted(0.95)),
    ],
    ids=str,
)
def test_compiled_and_interpreted_runs_agree(mdp, name, objective):
    assert_same_both_ways(mdp, name, objective, 1500)


@pytest.mark.parametrize("name", ["psrl", "ucrl2", "default"])
def test_they_agree_while_the_counts_grow(name):
    made = []

    def kept(**task):
        made.append(po.agent(name, **task))
        return made[-1]

    agents = {"compiled": name, "by hand": kept}
    result = po.compare(CROWDED, agents, po.Discounted(0.9), steps=6000, runs=1)
    np.testing.assert_array_equal(*result.regret_curves.values())
    unused, used = (agent.learner.posterior.counts for agent in (made[0], made[-1]))
    assert len(used.listed()) > len(unused.entries)


def test_they_agree_from_one_stretch_of_exploration_rates_to_the_next():
    steps = exploration._STRETCH + 500
    assert_same_both_ways(RIVER, "epsilon-ts:exploration=2*t^-0.1", po.Discounted(0.9), steps)


@pytest.mark.parametrize("scale", [1e-6, 1000])
@pytest.mark.parametrize("objective", [po.Horizon(20), po.AverageReward()], ids=str)
def test_rescaling_rewards_and_range_changes_no_decision(scale, objective):
    scaled = po.MDP(RIVER.transitions, scale * RIVER.rewards, reward_noise=0.3 * scale)
    plain, rescaled = (po.compare(mdp, objective=objective, runs=5) for mdp in (NOISY, scaled))
    for name in ("psrl", "ucrl2"):
        np.testing.assert_array_equal(plain.mistake_curves[name], rescaled.mistake_curves[name])
        np.testing.assert_allclose(scale * plain.regret[name], rescaled.regret[name])


@pytest.mark.parametrize("objective", [po.Horizon(20), po.AverageReward()], ids=str)
def test_nor_does_it_where_rewards_are_constant_and_values_tie(objective):
    scaled = po.MDP(RIVER.transitions, 1000 * RIVER.rewards)
    plain, rescaled = (po.compare(mdp, objective=objective, runs=5) for mdp in (RIVER, scaled))
    for name in ("psrl", "ucrl2"):
        np.testing.assert_array_equal(plain.mistake_curves[name], rescaled.mistake_curves[name])
