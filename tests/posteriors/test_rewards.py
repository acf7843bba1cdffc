import numpy as np
import pytest
from scipy import stats

import posterity as po


def drawn_means(prior, rewards, reward_range=None):
    """Of a pair that has seen `rewards`, and of one that has seen nothing."""
    posterior = po.Posterior(1, 2, rewards=prior, reward_range=reward_range)
    zeros = [0] * len(rewards)
    posterior.update(zeros, zeros, rewards, zeros)
    return posterior.sample(20_000, rng=0).mean_rewards[:, 0].T


def assert_follows(draws, law):
    assert stats.kstest(draws, law.cdf).pvalue > 1e-3


def student(rewards, mean, strength, shape, rate):
    """The marginal posterior of a Gaussian mean, by the textbook's formula."""
    n, average = len(rewards), np.mean(rewards)
    rate += n * np.var(rewards) / 2 + strength * n * (average - mean) ** 2 / (2 * (strength + n))
    centre, shape = (strength * mean + n * average) / (strength + n), shape + n / 2
    return stats.t(2 * shape, centre, np.sqrt(rate / (shape * (strength + n))))


def test_beta_is_stretched_over_the_range():
    tried, untried = drawn_means(po.Beta(2, 0.5), [-1, 3, 3, -1, -1], (-1, 3))
    assert_follows(tried, stats.beta(2 + 2, 0.5 + 3, loc=-1, scale=4))
    assert_follows(untried, stats.beta(2, 0.5, loc=-1, scale=4))


def test_beta_counts_a_reward_between_the_ends_in_part():
    assert_follows(drawn_means("beta", [0.25] * 4, (0, 1))[0], stats.beta(2, 4))


@pytest.mark.parametrize("offset", [0, 1e9])
def test_normal_gamma(offset):
    rewards = offset + np.array([0.3, -1.2, 4.0, 2.2])
    tried, untried = drawn_means(po.NormalGamma(offset - 3, 2, 1.5, 0.7), rewards)
    assert_follows(tried, student(rewards, offset - 3, 2, 1.5, 0.7))
    assert_follows(untried, stats.t(3, offset - 3, np.sqrt(0.7 / (1.5 * 2))))


def test_the_default_normal_gamma_takes_its_scale_from_the_range():
    tried, untried = drawn_means("normal-gamma", [12.0, 15.0], (10, 30))
    assert_follows(tried, student([12, 15], 30, 1, 0.5, 200))
    assert_follows(untried, stats.cauchy(30, 20))


def test_known_rewards_ignore_the_data():
    assert (drawn_means([[2, 5]], [100.0]).T == [2, 5]).all()


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: po.Beta(0, 1), "above 0"),
        (lambda: po.NormalGamma(mean=np.inf), "finite"),
        (lambda: po.NormalGamma(rate=-1), "above 0"),
        (lambda: drawn_means("beta", [0.5]), "reward_range"),
        (lambda: drawn_means("normal-gamma", [0.5]), "reward_range"),
        (lambda: drawn_means("beta", [1.5], (0, 1)), "one can be 1.5"),
        (lambda: drawn_means("gauss", [0.5]), "normal-gamma, beta"),
        (lambda: drawn_means([1, 2, 3], [0.5]), r"shape \(1, 2\)"),
    ],
)
def test_bad_input_is_refused(attempt, message):
    with pytest.raises(po.InputError, match=message):
        attempt()


@pytest.mark.parametrize("bounds", [(0, 1), (-2, 6)])
def test_a_model_drawn_under_a_beta_prior_has_rewards_at_the_two_ends(bounds, tmp_path):
    posterior = po.Posterior(1, 2, rewards=po.Beta(), reward_range=bounds)
    po.write_model(posterior.sample(rng=0), tmp_path / "drawn.npz")
    model = po.read_model(tmp_path / "drawn.npz")
    env = po.to_gymnasium(model)
    env.reset(seed=0)
    logged = po.simulate_log(model, [0], subjects=4000, steps=1).reward
    for rewards in (logged, [env.step(0)[1] for _ in range(4000)]):
        assert set(rewards) == set(bounds)
        assert np.mean(rewards) == pytest.approx(model.rewards[0, 0], abs=0.03 * np.ptp(bounds))


def test_a_model_drawn_under_a_normal_gamma_prior_has_its_posterior_noise():
    prior, rewards = po.NormalGamma(0, 2, 3, 4), np.array([1.0, 4.0, -2.0, 3.0])
    posterior = po.Posterior(1, 1, rewards=prior)
    posterior.update([0] * 4, [0] * 4, rewards, [0] * 4)
    models = posterior.sample(4000, rng=0)
    rate = 4 + 2 * rewards.var() + 2 * 4 * rewards.mean() ** 2 / (2 * 6)
    precisions, means = models.reward_noise.ravel() ** -2, models.rewards.ravel()
    assert stats.kstest(precisions, stats.gamma(5, scale=1 / rate).cdf).pvalue > 0.01
    assert stats.kstest((means - 1) * np.sqrt(6 * precisions), "norm").pvalue > 0.01
    assert models[7].reward_noise == models.reward_noise[7]


def test_bayesian_regret_is_that_of_noisy_rewards():
    prior = po.Posterior(10, 3, rewards=po.Beta(), reward_range=(0, 1))
    result = po.compare(prior.sample, "default", po.Horizon(10), steps=20_000, runs=30)
    assert 80 < result.regret["default"].mean() < 135  # with constant rewards it is near 31
