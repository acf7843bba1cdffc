"""`pooled-ucb`, against its formula written out in NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import posterity as po
from posterity.agents.registry import SAMPLING_DEFAULT
from posterity.io.archive import read_archive, write_archive


def values_by_formula(steps, states, actions, horizon):
    """From the raw steps, for rewards in (0, 1) and every pair tried."""
    pairs, t = states * actions, len(steps)
    own = [steps[steps[:, 0] * actions + steps[:, 1] == pair] for pair in range(pairs)]
    n = np.array([len(rows) for rows in own])

    def summary(samples):
        squares = n * [np.var(sample) for sample in samples]
        pooled = squares.sum() / (n - 1).sum()
        return np.array([np.mean(x) for x in samples]), (squares + 4 * pooled) / (n + 4), pooled

    observed, reward_variance, noise = summary([rows[:, 2] for rows in own])
    mean = np.maximum((n * observed + 6 * noise) / (n + 12 * noise), np.minimum(observed, 1))
    imagined = min((10 + t / 2000) / pairs, 1) * np.log1p(t / pairs / n) ** 2 / 16
    reward = (n * mean + imagined) / (n + imagined)
    in_state = np.repeat(n.reshape(states, actions).mean(axis=1), actions)
    z = 0.4 * np.log1p((2 * in_state + t / pairs / 10) / n)
    values = np.zeros(states)
    for _ in range(horizon):
        ahead, variance, _ = summary([values[rows[:, 3].astype(int)] for rows in own])
        q = reward + ahead + z * np.sqrt(reward_variance / (n + 12 * noise) + variance / n)
        values = np.minimum(q, max(1, mean.max()) + values.max()).reshape(states, -1).max(axis=1)
    return values


@pytest.mark.parametrize("seed", range(5))
def test_the_bounds_follow_the_formula(seed):
    rng = np.random.default_rng(seed)
    states, actions, after = rng.integers((5, 3, 5), size=(150, 3)).T
    rewards = rng.normal(states / 4, 0.3)
    agent = po.agent(
        "pooled-ucb", states=5, actions=3, objective=po.Horizon(3), reward_range=(0, 1)
    )
    for step in zip(states, actions, rewards, after, strict=True):
        agent.observe(*step)
    agent.act(0)
    expected = values_by_formula(np.column_stack([states, actions, rewards, after]), 5, 3, 3)
    assert_allclose(agent.learner.posterior.values[:5], expected)


def test_bad_constants_and_damaged_values_are_refused(tmp_path):
    with pytest.raises(po.InputError, match="width must be from 0"):
        po.recipe("pooled-ucb:width=-1")
    with pytest.raises(po.InputError, match="It has: exploration, schedule, width, neglect"):
        po.recipe("pooled-ucb:radius=osband")
    path = tmp_path / "agent.npz"
    po.agent(
        "pooled-ucb", states=2, actions=2, objective=po.Discounted(0.9), reward_range=(0, 1)
    ).save(path)
    version, document, arrays = read_archive(path, "agent", 99)
    write_archive(
        path, "agent", version, document, arrays | {"posterior.values": np.full(3, np.nan)}
    )
    with pytest.raises(po.InputError, match="not fit"):
        po.load_agent(path)


def test_the_agent_for_studies_randomises_and_beats_psrl_on_any_scale():
    task = {"states": 1, "actions": 2, "objective": po.Discounted(0.9), "reward_range": (0, 1)}
    assert po.agent(SAMPLING_DEFAULT, **task).probabilities(0)[0] == pytest.approx(0.5, abs=0.05)
    mdp = po.random_mdp()
    plain, scaled = (
        po.compare(model, [SAMPLING_DEFAULT, "psrl"], mdp.objective, steps=3000, runs=20).regret
        for model in (po.MDP(mdp.transitions, k * mdp.rewards, reward_noise=k / 4) for k in (1, 50))
    )
    assert_allclose(scaled[SAMPLING_DEFAULT], 50 * plain[SAMPLING_DEFAULT])
    assert plain[SAMPLING_DEFAULT].mean() < 0.8 * plain["psrl"].mean()
