import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse, stats

import posterity as po
from posterity.agents.sampling import named_prior
from posterity.inference.distance import guaranteed_visits
from posterity.inference.estimates import fitted_rate

TOY, RIVER = po.environment("toy"), po.environment("river")


def test_the_papers_models_have_their_known_values():
    assert po.solve(TOY).q == pytest.approx(np.array([[82, 67], [31, 52]]) / 33)
    assert po.solve(RIVER).policy.tolist() == [0, 1, 1, 1, 1, 1]
    assert po.solve(RIVER).value == pytest.approx(200)
    assert po.solve(po.environment("river:theta=0.9")).value == pytest.approx(837.5014, abs=1e-4)


def test_hellinger_has_no_factor_of_a_half():
    stay, swap = (po.MDP(rows[:, None], np.zeros((2, 1))) for rows in (np.eye(2), 1 - np.eye(2)))
    assert po.hellinger(stay, swap, [[0.25], [0.75]]) == pytest.approx(2**0.5)


@settings(derandomize=True, deadline=None, max_examples=20)
@given(st.integers(0, 10**6))
def test_hellinger_is_a_distance_in_any_storage(seed):
    rng = np.random.default_rng(seed)
    first, second, third = (po.random_mdp(4, 2, seed=rng) for _ in range(3))
    weights = rng.random((4, 2))
    distance = po.hellinger(first, second, weights)
    affinity = np.sqrt(first.transitions * second.transitions).sum(axis=2)
    assert distance**2 == pytest.approx((weights * (2 - 2 * affinity)).sum())
    assert distance <= po.hellinger(first, third, weights) + po.hellinger(third, second, weights)
    stored = (po.MDP(sparse.csr_array(mdp.matrix), mdp.rewards) for mdp in (first, second))
    assert po.hellinger(*stored, weights) == pytest.approx(distance)


def test_guaranteed_visits_are_the_least_over_all_exploring_policies():
    ring = np.roll(np.eye(3), 1, axis=1)
    mdp = po.MDP(np.stack([np.eye(3), 0.7 * ring + 0.3 * np.eye(3)], axis=1), np.zeros((3, 2)))
    visits, steps = guaranteed_visits(mdp, 0.2)
    least = np.full((3, 2), np.inf)
    for plan in itertools.product(range(2), repeat=3 * steps):
        states, total = mdp.matrix, 0  # a row for each pair before
        for actions in np.reshape(plan, (steps, 3)):
            pairs = states[:, :, None] * (0.8 * np.eye(2)[actions] + 0.1)
            states, total = pairs.reshape(6, 6) @ mdp.matrix, total + pairs
        least = np.minimum(least, total.min(axis=0) / steps)
    assert steps == 3
    assert visits == pytest.approx(least)


@pytest.mark.parametrize("name", ["riverswim", "queue", "gambler", "lake"])
def test_guaranteed_visits_are_the_same_however_many_pairs_are_counted_at_once(name, monkeypatch):
    visits, steps = guaranteed_visits(po.environment(name), 0.2)
    monkeypatch.setattr("posterity.inference.distance._COUNTED", 1)
    assert guaranteed_visits(po.environment(name), 0.2) == (
        pytest.approx(visits, rel=1e-9, abs=0),
        steps,
    )


def test_episodic_weights_are_the_discounted_occupancy():
    lake = po.from_gymnasium("FrozenLake-v1")
    policy = lake.allowed / 4
    chain = np.einsum("sa,sat->st", policy, lake.matrix.toarray().reshape(16, 4, 16))
    exact = np.linalg.solve(np.eye(16) - 0.9 * chain.T, lake.start)[:, None] * policy
    assert po.distance_weights(lake, decay=0.9) == pytest.approx(exact / exact.sum())


def test_the_toys_assumptions_hold_with_their_known_constants():
    found = po.check_assumptions(TOY, prior=named_prior("toy"))
    assert all(finding.holds for finding in found.findings)
    assert found["action-gap"].numbers["gap"] == pytest.approx(5 / 11)
    assert found["bounded-ratio"].numbers == pytest.approx({"c": 0.01 / 0.8, "d": 0.99 / 0.2})


def test_assumption_2_3_is_about_every_parameter():
    toy = po.environment("toy")  # its own highest probability is .8
    for prior, highest in [(named_prior("toy"), 0.99), (po.Dirichlet(), 1)]:
        found = po.check_assumptions(toy, prior=prior)["smooth-values"]
        assert found.numbers["product"] == pytest.approx(0.25 * highest * 4)
        assert ("< 1 holds" in found.explanation) == (highest < 1)


def test_the_papers_smoothness_inequality_fails_in_its_own_river():
    found = po.check_assumptions(RIVER)
    assert found["smooth-values"].numbers["product"] == pytest.approx(11.88)
    assert not found["bounded-ratio"].holds


def test_a_prior_that_reaches_a_probability_of_0_is_named():
    prior = po.Parametric(named_prior("river").function, stats.uniform())
    finding = po.check_assumptions(RIVER, prior=prior)["bounded-ratio"]
    assert not finding.holds
    assert "action 'right'" in finding.explanation


def test_an_unreachable_state_and_tied_actions_are_named():
    transitions = np.tile([0.0, 1.0], (2, 2, 1))
    labels = {"states": ["new", "worn"], "actions": ["run", "rest"]}
    found = po.check_assumptions(
        po.MDP(transitions, [[1, 0], [2, 2]], **labels), po.Discounted(0.9)
    )
    assert "'new' cannot be reached from state 'worn'" in found["connected"].explanation
    assert "state 'worn', actions 'run' and 'rest' tie" in found["action-gap"].explanation
    assert not any(found[name].holds for name in ("connected", "recurrent", "action-gap"))


def test_a_posterior_is_also_checked_on_what_was_seen():
    posterior = po.Posterior(3, 1, rewards=np.zeros((3, 1)))
    posterior.update([0, 1, 2], [0, 0, 0], [0, 0, 0], [1, 0, 0])
    found = po.check_assumptions(posterior, po.Discounted(0.9))
    assert found["connected"].holds
    assert "state 2 cannot be reached" in found["connected-in-data"].explanation


def test_a_fitted_rates_standard_error_is_its_spread():
    rng, times = np.random.default_rng(0), np.geomspace(10, 1000, 8)
    noise = np.exp(0.2 * rng.normal(size=(400, 40, 8)).cumsum(axis=2) - 0.02 * np.arange(1, 9))
    slopes, errors = np.transpose([fitted_rate(times, runs * times**-0.5) for runs in noise])
    assert slopes.mean() == pytest.approx(-0.5, abs=0.004)
    assert errors.mean() == pytest.approx(slopes.std(), rel=0.12)


def test_a_band_that_reaches_zero_still_holds_its_curve_on_log_axes():
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    from posterity.report import curves, style

    figure, [axes] = style.panels()
    centre = np.array([0.0, 1, 2, 40])
    band = curves.Band(centre, np.array([0, -1, -1, 0.5]), 2 * centre)
    curves.draw_totals(axes, 10.0 ** np.arange(4), {"count": band}, log=True)
    (canvas := FigureCanvasAgg(figure)).draw()
    x, y = axes.transData.transform((30, 0.8)).astype(int)
    assert np.asarray(canvas.buffer_rgba())[-y, x, 0] < 220  # shaded


def test_a_few_distinct_draws_get_even_bins():
    from posterity.report import distributions, style

    _, [axes] = style.panels()
    distributions.draw_histogram(axes, np.random.default_rng(0).normal(size=200), (-2, 2), 0.95, "")
    assert np.ptp([bar.get_width() for bar in axes.containers[0]]) < 1e-12


def test_few_draws_get_few_bins():
    from posterity.report import distributions, style

    _, (axes,) = style.panels()
    distributions.draw_histogram(axes, np.random.default_rng(0).normal(size=20), (-2, 2), 0.95, "")
    assert len(axes.containers[0]) == 5
