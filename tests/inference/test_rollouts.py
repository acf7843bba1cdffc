"""Values by rollouts, d_μ and contraction, against closed forms and known models."""

import numpy as np
import pytest
from continuous_oracles import GLUCOSE_COEFFICIENTS
from scipy import integrate, stats

import posterity as po


def drift(mean, sd):
    return po.ContinuousMDP(
        po.Variables(1),
        2,
        dynamics=lambda states, actions, rng: rng.normal(mean * actions, sd),
        rewards=lambda states, actions, after: after[:, 0],
        start=[0],
        density=lambda states, actions: (mean * actions, sd**2),
    )


def test_value_and_regret_have_their_closed_form():
    rng, model = np.random.default_rng(0), drift(0.3, 1)
    posterior = po.Posterior(model.states, 2, prior=po.Linear(["action"]), rewards=model.rewards)
    seen = model.step(rng.normal(size=(80, 1)), np.arange(80) % 2, rng)
    posterior.update(*seen)
    found = po.infer(posterior, po.Horizon(3), policy=0, start=[0], draws=300, paths=100)
    # Each step earns the intercept under action 0, and the best policy adds any positive effect.
    intercept, effect = (row for _, row in posterior.parameters(0.8)[:2].iterrows())
    assert found.value.interval(0.8) == pytest.approx(
        (3 * intercept.low, 3 * intercept.high), abs=0.15
    )
    assert found.regret.quantile(0.9) == pytest.approx(3 * effect.high, abs=0.2)
    assert 0 < found.regret.interval(0.8)[0] < 3 * effect.low + 0.1
    assert found.regret.draws.min() >= 0
    # That of the mean model, and a little more, since draws differ in their noise too.
    assert 1 < found.monte_carlo_error["value"] / np.sqrt(3 / 5000) < 2
    assert found.summary().loc["value", "sd"] > 10 * found.monte_carlo_error["value"]
    assert len(found.plot().axes) >= 3


def test_values_are_withheld_if_an_action_was_never_tried():
    rng, model = np.random.default_rng(0), drift(0.3, 1)
    posterior = po.Posterior(model.states, 2, prior="linear")
    posterior.update(*model.step(rng.normal(size=(40, 1)), np.zeros(40, int), rng))
    document = po.infer(posterior, po.Horizon(2), draws=3).to_dict()
    assert document["optimal_value"] is None
    assert "1 has 0" in document["withheld"]["optimal_value"]


def learned_from_draws(mean, sd, reward, rows=8000):
    rng = np.random.default_rng(0)
    x, actions = rng.normal(size=(rows, 1)), np.arange(rows) % 2
    posterior = po.Posterior(po.Variables(1), 2, prior="linear", rewards=reward)
    posterior.update(x, actions, np.zeros(rows), rng.normal(mean(x), sd(x)))
    return po.infer(posterior, po.Horizon(1), policy=0, start=[2], draws=40, paths=200)


def test_a_slight_curve_is_allowed_for_and_a_plain_one_withholds_the_values():
    def value(bend):
        return learned_from_draws(lambda x: bend * x**2, np.ones_like, lambda s, a, n: n[:, 0])

    slight = value(0.07)  # the straight line gives about .07 at x = 2
    low, high = slight.value.interval()
    assert not slight.withheld
    assert 0.1 < low < 0.07 * 4 < high
    assert "squares and products" in value(0.5).withheld["value"]


def test_where_no_action_matters_the_regret_may_be_zero():
    found = learned_from_draws(np.zeros_like, np.ones_like, lambda s, a, n: n[:, 0], rows=100)
    assert found.regret.interval()[0] == 0 < found.regret.interval()[1]


def test_noise_that_grows_with_the_state_is_allowed_for():
    found = learned_from_draws(np.zeros_like, lambda x: np.exp(x / 8), lambda s, a, n: n[:, 0] ** 2)
    low, high = found.value.interval()
    assert 1.2 < low < np.exp(0.5) < high  # even noise would give about 1


def test_distance_is_the_integral():
    first, second = drift(1, 1), drift(2.5, 2)
    weights = po.distance_weights(first, po.Horizon(5), policy=1)
    p, q = stats.norm(1, 1).pdf, stats.norm(2.5, 2).pdf
    square, _ = integrate.quad(lambda x: (p(x) ** 0.5 - q(x) ** 0.5) ** 2, -30, 30)
    assert po.hellinger(first, second, weights) == pytest.approx(square**0.5)
    assert po.hellinger(first, first, weights) == pytest.approx(0, abs=1e-7)


@pytest.mark.slow
def test_the_posterior_contracts_at_the_parametric_rate():
    agent = po.recipe("ds-psrl", exploration=1)
    options = {"steps": 400, "runs": 4, "draws": 2, "fit_from": 20, "theta": GLUCOSE_COEFFICIENTS}
    study = po.contraction(po.glucose(20, 5), agent, **options)
    for name in ("distance", "parameter_error", "value_error"):
        assert study.rates[name].slope == pytest.approx(-0.5, abs=0.25)
