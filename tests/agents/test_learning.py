"""Agents learn, under every objective."""

import gymnasium
import numpy as np
import pytest

import posterity as po


def late_rate(curves):
    """The last tenth of a run, scaled to a whole one. A median, as some schedules can stick."""
    return 10 * np.median(curves[:, -1] - curves[:, -21])


class Uniform:
    def __init__(self, actions, rng):
        self.actions, self.rng = actions, rng

    def act(self, state):
        return self.rng.integers(self.actions)

    def observe(self, *transition, **flags):
        pass


def share_of_blind_regret(env, name, objective, steps):
    """Late regret a step, over that of acting at random."""
    blind = po.compare(env, Uniform, objective, steps=4000, runs=2).regret["Uniform"].mean() / 4000
    curves = po.compare(env, name, objective, steps=steps, runs=5).regret_curves[name]
    return late_rate(curves) / steps / blind


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "objective", "steps", "share"),
    [
        ("riverswim", po.Horizon(20), 10_000, 0.02),
        ("deepsea:size=5", po.Horizon(5), 5_000, 0.05),
        ("riverswim", po.Discounted(0.95), 10_000, 0.02),
        ("riverswim", po.AverageReward(), 10_000, 0.02),
        ("FrozenLake-v1", po.Discounted(0.95), 60_000, 0.2),
        ("FrozenLake-v1", po.UntilTerminal(), 60_000, 0.1),
        ("CliffWalking-v1", po.UntilTerminal(), 100_000, 0.02),
    ],
    ids=str,
)
def test_psrl_learns(env, objective, steps, share):
    assert share_of_blind_regret(env, "psrl", objective, steps) < share


@pytest.mark.parametrize("name", ["tsmdp", "tsde", "ds-psrl"])
def test_other_schedules_learn(name):
    assert share_of_blind_regret("riverswim", name, po.AverageReward(), 20_000) < 0.05


@pytest.mark.slow
@pytest.mark.parametrize(
    "objective",
    [po.Horizon(5), po.Discounted(0.9), po.AverageReward(), po.UntilTerminal()],
    ids=str,
)
def test_ucrl2_learns_to_pass_up_a_small_reward(objective):
    transitions = np.zeros((3, 2, 3))
    transitions[0, 0, 2] = transitions[0, 1, 1] = transitions[1, :, 2] = transitions[2, :, 0] = 1
    terminal = [2] if isinstance(objective, po.UntilTerminal) else []
    mdp = po.MDP(transitions, [[0.2, 0], [0, 1], [0, 0]], terminal=terminal)
    assert share_of_blind_regret(mdp, "ucrl2", objective, 300_000) < 0.1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "reward_range", "least"),
    [("FrozenLake-v1", (0, 1), 0.55), ("CliffWalking-v1", (-100, -1), -20)],
)
@pytest.mark.parametrize("kind", ["psrl", "default"])
def test_episodes_are_finished_with_no_word_of_the_terminal_states(kind, name, reward_range, least):
    """Lingering costs no regret on the lake, so only returns show that it gets across."""
    env = gymnasium.make(name, max_episode_steps=200)
    agent = po.agent(
        kind,
        states=env.observation_space,
        actions=env.action_space,
        objective=po.UntilTerminal(),
        reward_range=reward_range,
        rng=0,
    )
    returns, (state, _) = [0.0], env.reset(seed=0)
    for _ in range(60_000):
        action = agent.act(state)
        after, reward, terminated, truncated, _ = env.step(action)
        agent.observe(state, action, reward, after, terminated, truncated)
        state, returns[-1] = after, returns[-1] + reward
        if terminated or truncated:
            state, _ = env.reset()
            returns.append(0.0)
    assert np.mean(returns[-201:-1]) > least
