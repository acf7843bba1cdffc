"""The poster's experiments, against implementations that share no code with ours."""

import numpy as np
import pytest
from scipy import stats

import posterity as po

RIVER = po.riverswim()

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def poster():
    return po.reproduce("psrl", runs=60)


@pytest.fixture(scope="module")
def cells(poster):
    return {(row.case, row.method): row for row in poster.rows}


def assert_agrees(mean, se, reference, reference_se):
    assert abs(mean - reference) < 3.5 * np.hypot(se, reference_se)


def numpy_psrl_regrets(runs, episodes, rng):
    """Episodic PSRL on RiverSwim from dense draws, with all runs at once."""
    truth, rewards, each = RIVER.transitions, RIVER.mean_rewards, np.arange(runs)
    gaps, values = [], np.zeros(6)
    for _ in range(20):
        q = rewards + truth @ values
        values = q.max(axis=1)
        gaps.insert(0, values[:, None] - q)
    counts, regrets = np.zeros((runs, 6, 2, 6)), np.zeros(runs)
    for _ in range(episodes):
        drawn, n = rng.gamma(counts + 1 / 6), counts.sum(axis=3)
        drawn /= drawn.sum(axis=3, keepdims=True)
        precision = rng.gamma((1 + n) / 2) / ((1 + n / (n + 1) * (rewards - 1) ** 2) / 2)
        means = rng.normal((1 + n * rewards) / (1 + n), ((1 + n) * precision) ** -0.5)
        policies, values = [], np.zeros((runs, 6))
        for _ in range(20):
            q = means + np.einsum("rsat,rt->rsa", drawn, values)
            values = q.max(axis=2)
            policies.insert(0, q.argmax(axis=2))
        state = np.zeros(runs, int)
        for policy, gap in zip(policies, gaps, strict=True):
            action = policy[each, state]
            after = (rng.random((runs, 1)) > truth[state, action, :5].cumsum(axis=1)).sum(axis=1)
            counts[each, state, action, after] += 1
            regrets += gap[state, action]
            state = after
    return regrets


def test_episodic_psrl_has_the_regret_of_a_numpy_implementation():
    theirs = numpy_psrl_regrets(600, 100, np.random.default_rng(0))
    ours = po.compare(RIVER, "psrl", steps=2000, runs=2000).regret["psrl"]
    assert_agrees(ours.mean(), stats.sem(ours), theirs.mean(), stats.sem(theirs))
    assert stats.ks_2samp(ours, theirs).pvalue > 1e-3


# Realised regret and its standard error, from independent code for the textbook algorithms.
@pytest.mark.parametrize(
    ("case", "method", "reference", "se"),
    [
        ("riverswim-episodic", "psrl", 52.1, 1.9),
        ("riverswim-continuing", "psrl", 88.0, 2.7),
        ("riverswim-episodic", "ucrl2", 928, 4),
        ("riverswim-continuing", "ucrl2", 3587, 15),
    ],
)
def test_the_riverswim_cells(cells, case, method, reference, se):
    assert_agrees(cells[case, method].mean, cells[case, method].se, reference, se)


@pytest.mark.parametrize(
    ("objective", "reference", "se"),
    [(po.Horizon(20), 1634, 1), (po.AverageReward(), 4247, 2)],
    ids=str,
)
def test_ucrl2_with_jakschs_radius(objective, reference, se):
    regrets = po.compare(RIVER, "ucrl2", objective, runs=60).regret["ucrl2"]
    assert_agrees(regrets.mean(), stats.sem(regrets), reference, se)


@pytest.mark.parametrize("case", ["random-episodic", "random-continuing"])
def test_psrl_beats_ucrl2_on_random_mdps(cells, case):
    assert 3 * cells[case, "psrl"].median < cells[case, "ucrl2"].median


def test_bayesian_regret_grows_no_faster_than_the_square_root(cells):
    slope = cells["bayesian-regret", "psrl-slope"]
    assert 0 < slope.mean + 2 * slope.se < 0.5


def test_a_misspecified_prior_is_soon_overcome(cells):
    total, late = (cells["misspecified-prior", part].mean for part in ("psrl", "psrl-second-half"))
    assert late < 0.1 * total
    assert total < cells["riverswim-episodic", "ucrl2"].mean


def test_the_published_figures_stand_beside_ours(poster, tmp_path):
    assert [row["published"] for row in poster.to_dict()["rows"][:4]] == [68.8, 1260, 106, 3640]
    axes = poster.plot()["regret"].axes[0]
    assert [text.get_text() for text in axes.figure.legends[0].texts] == ["psrl", "ucrl2"]
    assert [text.xy for text in axes.texts] == [(10_000, 68.8), (10_000, 1260)]
    poster.save(tmp_path)
    assert {"table.csv", "regret.pdf", "claims.png"} <= {file.name for file in tmp_path.iterdir()}
