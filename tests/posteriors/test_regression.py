"""Linear and Gaussian-process posteriors, against closed forms and simulation."""

import numpy as np
import pytest
from continuous_oracles import GLUCOSE_COEFFICIENTS
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats

import posterity as po
from posterity.mdp.columns import ColumnSpace
from posterity.mdp.continuous import continuing_rollout
from posterity.posteriors.gaussian_process import MarginalLikelihood

GLUCOSE = po.glucose()


def no_reward(states, actions, next_states):
    return np.zeros(len(states))


def glucose_steps(patients, steps, seed):
    rng = np.random.default_rng(seed)
    return continuing_rollout(
        GLUCOSE, lambda *_: rng.integers(2, size=patients), patients, steps, rng
    )


def glucose_posterior(seen, **prior):
    linear = po.Linear(GLUCOSE.features, **prior)
    posterior = po.Posterior(GLUCOSE.states, 2, prior=linear, rewards=GLUCOSE.rewards)
    posterior.update(*seen)
    return posterior


def design(seen):
    return np.column_stack([np.ones(seen.size), seen.states, seen.actions]), seen.next_states[:, 0]


def test_default_intervals_are_those_of_least_squares():
    seen = glucose_steps(10, 4, 0)
    x, y = design(seen)
    estimate, squares, *_ = np.linalg.lstsq(x, y)
    margin = stats.t(31).ppf(0.975) * np.sqrt(squares / 31 * np.linalg.inv(x.T @ x).diagonal())
    table = glucose_posterior(seen).parameters()[:-1]
    assert np.abs(table.low - (estimate - margin)).max() < 0.01 * margin.max()
    assert (table.high - table.low).to_numpy() == pytest.approx(2 * margin, rel=0.005)


def test_the_papers_prior_has_its_closed_form():
    seen = glucose_steps(10, 4, 1)
    x, y = design(seen)
    covariance = np.linalg.inv(x.T @ x / 25 + 4 * np.eye(9))
    table = glucose_posterior(seen, prior_sd=0.5, noise_sd=5).parameters()[:-1]
    assert table.estimate.to_numpy() == pytest.approx(covariance @ x.T @ y / 25)
    margin = stats.norm.ppf(0.975) * np.sqrt(covariance.diagonal())
    assert (table.high - table.estimate).to_numpy() == pytest.approx(margin)


def test_intervals_cover():
    truth = [*GLUCOSE_COEFFICIENTS, 5]
    tables = [glucose_posterior(glucose_steps(8, 3, seed)).parameters() for seed in range(150)]
    covered = np.mean([(t.low <= truth) & (t.high >= truth) for t in tables], axis=0)
    assert covered.min() >= 0.9
    assert covered.mean() <= 0.97


def test_draws_of_correlated_outputs_match_the_intervals():
    rng = np.random.default_rng(0)
    states = rng.normal(size=(14, 2))
    after = states @ [[1, 0.5], [0, 2]] + rng.normal(size=(14, 2)) @ [[1, 90], [0, 30]]
    posterior = po.Posterior(po.Variables(2), 1, prior="linear", rewards=no_reward)
    posterior.update(states, [0] * 14, np.zeros(14), after)
    fits = [posterior.model(states, rng).dynamics.fitted for _ in range(4000)]
    drawn = np.array([np.vstack([c, np.linalg.norm(noise, axis=1)]).T.ravel() for c, noise in fits])
    table = posterior.parameters(0.8)
    assert (drawn < table.low.to_numpy()).mean(axis=0) == pytest.approx(0.1, abs=0.02)
    assert (drawn > table.high.to_numpy()).mean(axis=0) == pytest.approx(0.1, abs=0.02)
    assert np.corrcoef(drawn[:, 1], drawn[:, 5])[0, 1] > 0.8


@settings(derandomize=True, max_examples=15, deadline=None)
@given(st.integers(1, 59), st.integers(-6, 6), st.integers(0, 4))
def test_batches_units_and_origin_change_nothing(cut, power, shift):
    rng, unit = np.random.default_rng(0), 10.0**power
    states, actions = rng.normal(size=(60, 1)), rng.integers(2, size=60)
    after = 0.5 * states + actions[:, None] + rng.normal(size=(60, 1))
    whole, parts = (
        po.Posterior(po.Variables(1), 2, prior=po.Linear(["x0", "action"])) for _ in range(2)
    )
    whole.update(states, actions, states[:, 0], after)
    for rows in (slice(cut), slice(cut, None)):
        before, moved = (unit * (x[rows] + 10**shift) for x in (states, after))
        parts.update(before, actions[rows], states[rows, 0], moved)
        assert parts.is_ready or parts.transitions < 6
    expected, found = (p.parameters().loc["x0"].high.to_numpy()[1:] for p in (whole, parts))
    assert found == pytest.approx(expected * [1, unit, unit], rel=1e-6)


def test_named_features_and_lags():
    variables = po.Variables(["x", "y"], lags=2)
    assert variables.columns[2:] == ("x[-1]", "y[-1]", "x[-2]", "y[-2]", "action[-1]", "action[-2]")
    space, rng = ColumnSpace.of(variables, ["rest", "walk", "run"]), np.random.default_rng(0)
    moved = space.advance(np.arange(8.0)[None], np.array([2]), np.array([[8.0, 9]]))
    assert moved.tolist() == [[8, 9, 0, 1, 2, 3, 2, 6]]

    def wave(states, actions):
        return np.sin(states[:, 1]) * (actions == "walk")

    states = np.hstack([rng.normal(size=(50, 6)), rng.integers(3, size=(50, 2))])
    actions = rng.choice(space.labels, 50)
    x = 2 * states[:, 0] ** 2 + 3 * states[:, 5] * (actions == "run") + 4 * (states[:, 6] == 1)
    after = np.column_stack([x + 5 * wave(states, actions), states[:, 1:]])
    prior = po.Linear(["x^2", "y[-2] * action=run", "action[-1]=walk", wave])
    posterior = po.Posterior(variables, space.actions, prior=prior, rewards=no_reward)
    posterior.update(states, actions, np.zeros(50), after)
    assert posterior.parameters().loc["x"].estimate[1:5].tolist() == pytest.approx(
        [2, 3, 4, 5], 1e-4
    )


def test_inputs_are_drawn_from_those_seen():
    model = glucose_posterior(glucose_steps(200, 10, 2)).sample(rng=0)
    rng = np.random.default_rng(0)
    diet = model.step(model.first_states(20_000, rng), np.zeros(20_000, int), rng).next_states[:, 1]
    assert np.mean(diet == 0) == pytest.approx(0.4, abs=0.04)
    assert diet.std() == pytest.approx(60**0.5, rel=0.08)


def test_gaussian_process_learns_a_curve_its_noise_and_what_is_irrelevant():
    rng = np.random.default_rng(0)

    def steps(count):
        states, actions = rng.uniform(-3, 3, (count, 3)), rng.integers(2, size=count)
        means = states + np.outer(np.sin(2 * states[:, 0]) + actions, [1, 0, 0])
        return states, actions, np.cos(states[:, 1]), means

    states, actions, rewards, means = steps(300)
    posterior = po.Posterior(po.Variables(3), 2)
    posterior.update(states, actions, rewards, means + rng.normal(0, 0.1, means.shape))
    states, actions, rewards, means = steps(300)
    model = posterior.mean()
    law = model.normal(states, actions)
    assert np.std(law.means[:, 0] - means[:, 0]) < 0.07
    assert law.covariance[0, 0] ** 0.5 == pytest.approx(0.1, rel=0.2)
    assert np.abs(model.step(states, actions, rng).rewards - rewards).mean() < 0.01
    drawn = [posterior.sample(rng=rng).normal(states, actions).means[:, 0] for _ in range(200)]
    low, high = np.quantile(drawn, [0.025, 0.975], axis=0)
    assert np.mean((low < means[:, 0]) & (means[:, 0] < high)) > 0.85


def test_evidence_and_its_gradient():
    rng, space = np.random.default_rng(0), ColumnSpace.of(po.Variables(2), 1)
    inputs = rng.normal(size=(40, 3))
    y = np.sin(inputs[:, :1]) + rng.normal(0, 0.2, (40, 1))
    basis = po.GaussianProcess(30).choose(space, space.no_steps(), y[:0])
    evidence, points = MarginalLikelihood(inputs, y, basis), np.array([[0.2, 0.5, 1], [1, 0, 0.3]])

    def exact(logs):
        features = basis.height * np.cos(inputs / np.exp(logs) @ basis.frequencies + basis.phases)
        features, centred = features - features.mean(axis=0), y[:, 0] - y.mean()
        kernel = features @ features.T / evidence(logs)[2] + np.eye(40)
        squares = centred @ np.linalg.solve(kernel, centred)
        return (39 * np.log(squares) + np.linalg.slogdet(kernel)[1]) / 2

    assert np.diff([evidence(p)[0] for p in points]) == pytest.approx(
        np.diff([*map(exact, points)])
    )
    slopes = optimize.approx_fprime(points[0], exact, 1e-6)
    assert evidence(points[0])[1] == pytest.approx(slopes, rel=1e-3, abs=1e-3)


def test_endings_are_learned_and_an_unseen_next_state_is_left_out():
    rng = np.random.default_rng(0)
    states, actions = rng.normal(size=(2000, 1)), rng.integers(2, size=2000)
    ends = rng.random(2000) < 0.1 + 0.5 * actions
    posterior = po.Posterior(po.Variables(1), 2, prior=po.Linear(["x0", "action"]))
    posterior.update(states, actions, np.ones(2000), np.where(ends[:, None], states, -states), ends)
    estimates = posterior.parameters().estimate
    assert estimates["x0", "x0"] == pytest.approx(-1, abs=1e-4)
    assert posterior.mean().step(
        states, np.ones(2000, int), rng
    ).terminated.mean() == pytest.approx(0.6, abs=0.05)


@pytest.mark.parametrize("prior", ["linear", "gp", po.Linear(prior_sd=1e3, noise_sd=1)])
def test_exploding_collinear_and_constant_data_stay_finite(prior):
    rng = np.random.default_rng(0)
    x = rng.normal(size=12)
    states = np.column_stack([x, 2 * x, np.full(12, 0.1), np.zeros(12)])
    posterior = po.Posterior(po.Variables(4), 2, prior=prior)
    posterior.update(states, [0] * 12, x**2, states * [1e3, 1e3, 1, 1])
    model = posterior.sample(rng=rng)
    policy = po.plan(model, po.Horizon(20))
    assert np.isfinite(policy.coefficients).all()
    path = continuing_rollout(model, policy.choose, 5, 400, rng)
    assert np.isfinite(path.next_states).all()
    assert np.isfinite(path.rewards).all()
    if prior == "linear":
        table = posterior.parameters().loc["x0"]
        assert np.isfinite(table[["estimate", "low", "high"]]).all(axis=None)
        assert not table.identified[["x0", "x1", "x2", "x3", "action=1"]].any()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda p: p.update([1, 2], 0, 0, [1]), "must hold 1 numbers"),
        (lambda p: p.update([np.nan], 0, 0, [1]), "finite"),
        (lambda p: p.update([1], 5, 0, [1]), "Unknown action"),
        (lambda p: p.update([[1], [2]], [0], [0, 0], [[1], [2]]), "same length"),
        (lambda p: p.sample(start=[0]), "too few"),
        (lambda p: po.Posterior(po.Variables(1), 2, prior=po.Linear(["y"])), "Use x0"),
        (lambda p: po.Linear(prior_sd=1), "both"),
        (lambda p: po.Variables(["x"], inputs=["x"]), "no dynamics"),
        (lambda p: po.Variables(["x"], low=1, high=0), "low"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_learned(make, message):
    posterior = po.Posterior(po.Variables(1), 2, prior="linear")
    with pytest.raises(po.InputError, match=message):
        make(posterior)
    assert posterior.transitions == 0
