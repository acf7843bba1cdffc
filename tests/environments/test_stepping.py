import gymnasium
import numpy as np
import pytest
from sample_models import as_sparse, random_arrays
from scipy import stats

import posterity as po
from posterity.environments.adapters import GymEnvironment
from posterity.environments.stepping import model_environment
from posterity.mdp.spaces import FiniteSpace


def first_steps(mdp, action, count=6000):
    """Columns of state, action, reward and next state."""
    environment, rng, steps = model_environment(mdp, None), np.random.default_rng(0), []
    for _ in range(count):
        environment.begin_episode(rng)
        steps.append(environment.take(action, rng)[:4])
    return np.array(steps).T


@pytest.mark.parametrize("stored", [np.asarray, as_sparse])
def test_starts_moves_and_rewards_follow_the_model(stored):
    transitions, _ = random_arrays(0, 4, 2, 5)
    transitions[1, 1] = 0, 0.3, 0, 0.7
    rewards, start = np.arange(32.0).reshape(4, 2, 4), np.array([0.2, 0.5, 0, 0.3])
    states, _, paid, successors = first_steps(po.MDP(stored(transitions), rewards, start), 1)

    assert (paid == 8 * states + 4 + successors).all()
    counts = np.bincount((4 * states + successors).astype(int), minlength=16)
    expected = (len(states) * start[:, None] * transitions[:, 1]).ravel()
    assert not counts[expected == 0].any()
    assert stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 0.001


def test_reward_noise_has_its_distribution():
    model = np.ones((1, 2, 1)), [[0.9, 0.3]]
    coins = first_steps(po.MDP(*model, reward_noise="bernoulli"), 1)[2]
    assert set(coins) == {0, 1}
    assert stats.binomtest(int(coins.sum()), len(coins), 0.3).pvalue > 0.001
    noisy = first_steps(po.MDP(*model, reward_noise=[[0, 2]]), 1)[2]
    assert stats.kstest(noisy, stats.norm(0.3, 2).cdf).pvalue > 0.001


def test_a_batch_or_a_terminal_start_cannot_be_stepped():
    with pytest.raises(po.InputError, match="single model"):
        model_environment(po.MDP(*random_arrays(0, 2, 2, batch=(3,))), None)
    with pytest.raises(po.InputError, match="cannot start in the terminal state 1"):
        model_environment(po.MDP(*random_arrays(0, 2, 2), start=1, terminal=[1]), None)


def test_a_gymnasium_environment_repeats_with_its_seed_and_varies_between_episodes():
    def hands(seed):
        env, rng = gymnasium.make("Blackjack-v1"), np.random.default_rng(seed)
        space = FiniteSpace.of(env.observation_space, env.action_space)
        environment = GymEnvironment(env, space, 0)
        return [environment.begin_episode(rng) or environment.take(0, rng) for _ in range(10)]

    assert hands(0) == hands(0) != hands(1)
    assert len(set(hands(0))) > 5
    assert all(step.terminated and not step.truncated for step in hands(0))
