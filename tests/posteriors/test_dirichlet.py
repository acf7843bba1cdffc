import numpy as np
import pytest
from scipy import sparse, stats

import posterity as po
from posterity.mdp.tabular import DenseRows
from posterity.posteriors.dirichlet import ROUGH
from posterity.posteriors.tabular import ACTING_TOLERANCE

SEEN = [0, 1, 1, 1, 2, 2]  # the successors of the first pair


def posterior(states, prior=None, seen=(), **space):
    made = po.Posterior(states, 1, rewards=np.zeros((states, 1)), prior=prior, **space)
    zeros = [0] * len(seen)
    made.update(zeros, zeros, zeros, list(seen))
    return made


def drawn_row(rows, row, states):
    if isinstance(rows, DenseRows):
        return rows.probabilities[row, :states].copy()
    within = slice(*rows.extent(row))
    return np.bincount(rows.successors[within], rows.probabilities[within], states)


def assert_dirichlet(draws, concentrations):
    """Any set of cells has a Beta total. Bins leave the far tails, which may be cut, untested."""
    np.testing.assert_allclose(draws.sum(axis=1), 1)
    assert draws.min() >= 0
    size = len(concentrations)
    for cells in ([0], [1], [size - 1], [0, size - 1], list(range(size // 2, size))):
        inside = concentrations[cells].sum()
        law = stats.beta(inside, concentrations.sum() - inside)
        edges = law.ppf(np.linspace(0, 1, 21))
        edges = np.r_[0, edges[(edges > 1e-4) & (edges < 1 - 1e-4)], 2]
        observed, _ = np.histogram(draws[:, cells].sum(axis=1), edges)
        assert stats.chisquare(observed, len(draws) * np.diff(law.cdf(edges))).pvalue > 1e-4, cells


@pytest.mark.parametrize(("states", "concentration"), [(4, None), (4, 0.05), (4, 3), (20, None)])
def test_exact_draws(states, concentration):
    draws = posterior(states, po.Dirichlet(concentration), SEEN).sample(10_000, rng=0).transitions
    prior = np.full(states, concentration or 1 / states)
    assert_dirichlet(draws[:, 0, 0], prior + np.bincount(SEEN, minlength=states))
    assert_dirichlet(draws[:, 1, 0], prior)
    assert abs(np.corrcoef(draws[:, 0, 0, 0], draws[:, 1, 0, 0])[0, 1]) < 0.04


@pytest.mark.parametrize("states", [5, 40], ids=["dense", "sparse"])
@pytest.mark.parametrize("mass", [0.3, 1, 2])
@pytest.mark.parametrize("counted", [0, 1.5])
def test_draws_by_stick_breaking(states, mass, counted, monkeypatch):
    monkeypatch.setattr("posterity.posteriors.dirichlet._SPREAD_DENSE_UP_TO", 16)
    counts = np.zeros((states, 1, states))
    counts[0, 0, [1, -1]] = counted
    prior = po.Dirichlet(mass / states, counts if counted else None)
    running, rng = (
        posterior(states, prior, SEEN).running(ACTING_TOLERANCE),
        np.random.default_rng(0),
    )
    assert running.spread.most_sticks > 0
    assert isinstance(running.model.rows, DenseRows) == (states == 5)
    models = (running.sample(rng) for _ in range(3000))
    draws = np.array([[drawn_row(model.rows, row, states) for row in (0, 1)] for model in models])
    even = np.full(states, mass / states)
    assert_dirichlet(draws[:, 0], even + counts[0, 0] + np.bincount(SEEN, minlength=states))
    assert_dirichlet(draws[:, 1], even)


@pytest.mark.parametrize("states", [5, 60], ids=["dense", "sparse"])
def test_a_rough_draw_gives_the_next_value_its_distribution(states):
    running, rng = posterior(states, seen=SEEN).running(ROUGH), np.random.default_rng(0)
    assert running.spread.is_rough
    models = (running.sample(rng) for _ in range(6000))
    draws = np.array([[drawn_row(model.rows, row, states) for row in (0, 1)] for model in models])
    np.testing.assert_allclose(draws.sum(axis=2), 1)
    for row, counts in enumerate([np.bincount(SEEN, minlength=states), np.zeros(states)]):
        exact = rng.dirichlet(counts + 1 / states, 50_000)
        for values in (np.linspace(0, 1, states), rng.standard_normal(states)):
            # Noise far below the posterior's spread hides only what a rough draw may misplace.
            found, due = (p @ values + rng.normal(0, 0.01, len(p)) for p in (draws[:, row], exact))
            assert stats.ks_2samp(found, due).pvalue > 1e-3


@pytest.mark.parametrize("states", [4, 20], ids=["dense", "sparse"])
def test_prior_counts_on_possible_transitions(states):
    possible, counts = np.zeros((2, states, 1, states))
    possible[..., :3], counts[0, 0, 2] = 1, 4
    prior = po.Dirichlet(counts=sparse.csr_array(counts[:, 0]), possible=possible)
    draws = posterior(states, prior, SEEN).sample(5000, rng=0).transitions[:, :, 0]
    assert not draws[..., 3:].any()
    assert_dirichlet(draws[:, 0, :3], np.array([1, 3, 2 + 4]) + 1 / 3)
    assert_dirichlet(draws[:, 1, :3], np.full(3, 1 / 3))


def test_tiny_concentrations_do_not_underflow():
    draws = posterior(3, po.Dirichlet(0.001)).sample(10_000, rng=0).transitions[:, 0, 0]
    np.testing.assert_allclose(draws.sum(axis=1), 1)
    np.testing.assert_allclose(draws.mean(axis=0), 1 / 3, atol=0.02)


def test_zero_concentrations_give_exact_zeros():
    prior = po.Dirichlet(0, np.tile([0.05, 0.02, 0, 0], (4, 1, 1)))
    draws = posterior(4, prior).sample(10_000, rng=0).transitions[:, 0, 0]
    assert not draws[:, 2:].any()
    assert draws[:, 0].mean() == pytest.approx(5 / 7, abs=0.02)


def test_a_large_model_is_drawn_sparsely():
    model = posterior(4000, seen=[7] * 1000).sample(rng=0)
    assert model.transitions.nnz < 50 * 4000
    assert model.transitions[0, 7] > 0.99


def test_terminal_states_and_barred_actions_get_no_row():
    allowed = [[True, False], [True, True], [True, True]]
    made = po.Posterior(3, 2, rewards=np.ones((3, 2)), terminal=[2], allowed=allowed)
    assert made.sample(rng=0).transitions.sum(axis=2).round(9).tolist() == [[1, 0], [1, 1], [0, 0]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"concentration": 0, "counts": [[[1, 1]], [[0, 0]]]}, "state 1, action 0 no possible"),
        ({"concentration": 0}, "no possible next state"),
        ({"concentration": -1}, "at least 0"),
        ({"concentration": np.nan}, "finite"),
        ({"concentration": [1, 1]}, "use counts="),
        ({"counts": [[[1, -1]], [[1, 1]]]}, "at least 0"),
        ({"counts": np.ones((3, 1, 3))}, r"shape \(2, 1, 2\)"),
        ({"counts": np.ones((2, 2))}, "state, action, next state"),
        ({"counts": np.ones((2, 1, 2)), "possible": [[[1, 1]], [[1, 0]]]}, "impossible.*state 1"),
    ],
)
def test_bad_priors_are_refused(options, message):
    with pytest.raises(po.InputError, match=message):
        posterior(2, po.Dirichlet(**options))
