import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import posterity as po
from posterity.experiments.statistics import (
    holm,
    interquartile_mean,
    last_crossings,
    median,
    paired_p,
)

NOISES = {
    "normal": lambda rng, size: rng.normal(size=size),
    "skewed": lambda rng, size: np.exp(1.5 * rng.normal(size=size)),
    "sticking": lambda rng, size: rng.normal(size=size) + 1000 * (rng.random(size) < 0.4),
}


def comparison(totals, name="made up"):
    curves = {str(agent): np.asarray(own, float)[:, None] for agent, own in totals.items()}
    return po.Comparison(name, po.Horizon(1), 0, np.array([1]), curves, curves, None, None)


@given(st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=7))
def test_the_iqm_is_scipys_and_has_no_interval_from_few_runs(values):
    centre, low, high = interquartile_mean(np.array(values))
    assert centre == pytest.approx(stats.trim_mean(values, 0.25), abs=1e-6)
    assert np.isnan([low, high]).all()


@pytest.mark.parametrize("noise", NOISES)
def test_intervals_cover(noise):
    rng = np.random.default_rng(1)
    population, samples = NOISES[noise](rng, 400_000), NOISES[noise](rng, (200, 12))
    truths = {interquartile_mean: stats.trim_mean(population, 0.25), median: np.median(population)}
    for summary, truth in truths.items():
        _, low, high = np.transpose(list(map(summary, samples)))
        assert 0.9 <= np.mean((low <= truth) & (truth <= high)) < 1


def test_the_pooled_interval_covers_where_environments_share_their_luck():
    rng, covered = np.random.default_rng(2), []

    def drawn(runs):
        luck = rng.normal(size=(2, runs, 1)) + 0.2 * rng.normal(size=(2, runs, 4))
        return np.exp(0.4 * luck) * [1, 10, 100, 1000] * np.reshape([2, 1], (2, 1, 1))

    ours, baseline = drawn(100_000)
    truth = stats.trim_mean((ours / baseline.mean(axis=0)).ravel(), 0.25)
    for ours, baseline in (drawn(15) for _ in range(100)):
        parts = [comparison({"a": ours[:, k], "b": baseline[:, k]}, str(k)) for k in range(4)]
        row = po.Comparisons(parts).aggregate("b").loc["a"]
        covered.append(row.low <= truth <= row.high)
    assert 0.88 <= np.mean(covered) < 1


def test_p_is_that_of_the_t_test_but_for_a_floor():
    first, second = np.random.default_rng(0).normal(size=(2, 20))
    assert paired_p(first, second) == pytest.approx(stats.ttest_rel(first, second).pvalue)
    assert paired_p(first[:5] + 1, first[:5]) == 2 / 4**5
    assert paired_p(first * (1 + 1e-13), first) == 1


@given(st.lists(st.floats(0, 1), max_size=6))
def test_holm_is_the_closed_bonferroni_test(p):
    sets = [s for k in range(len(p)) for s in itertools.combinations(range(len(p)), k + 1)]
    closed = [
        max(min(1, len(s) * min(p[j] for j in s)) for s in sets if i in s) for i in range(len(p))
    ]
    np.testing.assert_allclose(holm(np.array([*p, np.nan])), [*closed, np.nan])


@pytest.mark.slow
@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("runs", [3, 12])
def test_agents_that_do_not_differ_are_seldom_said_to(noise, runs):
    totals = NOISES[noise](np.random.default_rng(3), (300, 5, runs))
    alarms = [comparison(dict(enumerate(one))).paired_tests()["differs"].any() for one in totals]
    assert np.mean(alarms) <= 0.07


def test_an_experiment_is_corrected_as_a_whole_and_a_baseline_makes_fewer_tests():
    rng = np.random.default_rng(4)
    parts = [comparison(dict(enumerate(rng.normal([[0], [0], [2]], 1, (3, 40)))), k) for k in "xy"]
    every, some = po.Comparisons(parts).paired_tests(), po.Comparisons(parts).paired_tests("2")
    assert every["differs"].tolist() == [False, True, True] * 2
    assert every["p_adjusted"].min() == 6 * every["p"].min()
    assert some["p_adjusted"].min() == 4 * some["p"].min()
    assert (some["minus"] == "2").all()
    with pytest.raises(po.InputError, match="No agent is named 'z'"):
        parts[0].paired_tests("z")


def test_a_crossing_is_the_last_one():
    excess = np.array([[1, -1, 3, -1], [-1, -1, -1, -1], [-1, -1, -1, 1], [1, 0, 0, 0]])
    found = last_crossings(np.array([10, 20, 30, 40]), excess + 2, 2, sums=False)
    np.testing.assert_array_equal(found.step, [37.5, np.nan, np.inf, 20])
    assert found.earliest.tolist() == [30, 1, np.inf, 10]
    assert found.latest.tolist() == [40, 10, np.inf, 20]


@pytest.mark.parametrize("level", [0.02, 0.1, 0.5])
@pytest.mark.parametrize("spacing", [7, 50, 250])
def test_checkpoints_bound_the_step_that_the_whole_curve_shows(level, spacing):
    rng, steps = np.random.default_rng(spacing), np.arange(1, 1001)
    regret = (rng.random((300, 1000)) < rng.uniform(0, 9, (300, 1)) / steps).cumsum(axis=1)
    last_over = np.where(regret > level * steps, steps, 0).max(axis=1)
    seen = np.unique([*steps[spacing - 1 :: spacing], 1000])
    found = last_crossings(seen, regret[:, seen - 1], level, sums=True)
    ends = last_over < 1000
    assert (np.isfinite(found.latest) == ends).all()
    assert (found.earliest[ends] <= last_over[ends] + 1 + 1e-9).all()
    assert (found.latest[ends] >= last_over[ends]).all()


def test_the_time_to_learn_of_an_agent_that_errs_a_known_number_of_times():
    class Slow:
        steps = 0

        def act(self, state):
            self.steps += 1
            return int(self.steps > 12)

        def observe(self, *step, **flags):
            pass

    bandit = po.MDP(np.ones((1, 2, 1)), [[0, 1]])
    result = po.compare(bandit, Slow, po.Horizon(2), steps=300, runs=6, checkpoints=7)
    row = result.time_to_learn(0.1).loc["Slow"]  # a regret of 12 is 0.1 for each of 120 episodes
    assert row[["learned", "median", "low", "high"]].tolist() == pytest.approx([6, 240, 240, 240])
    assert result.time_to_learn(0.01).loc["Slow", ["learned", "median"]].tolist() == [0, np.inf]
    early = result.time_to_learn(0.8).loc["Slow"]  # at step 30, and the first checkpoint is 43
    assert early[["learned", "low", "high"]].tolist() == pytest.approx([6, 1, 30])
    assert np.isnan(early["median"])
    assert "first checkpoint, step 43" in early["withheld"]
