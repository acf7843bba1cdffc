"""The default agent, against its formula written out in NumPy and against known optima."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import posterity as po
from posterity.agents.registry import SAMPLING_DEFAULT
from posterity.io.archive import read_archive, write_archive

EACH_OBJECTIVE = ["clinic", "inventory", "repair", "marsh"]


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
    agent = po.agent(states=5, actions=3, objective=po.Horizon(3), reward_range=(0, 1))
    for step in zip(states, actions, rewards, after, strict=True):
        agent.observe(*step)
    agent.act(0)
    expected = values_by_formula(np.column_stack([states, actions, rewards, after]), 5, 3, 3)
    assert_allclose(agent.learner.posterior.values[:5], expected)


@pytest.mark.parametrize("name", EACH_OBJECTIVE)
def test_it_learns_under_each_objective_and_does_the_same_by_hand(name):
    curves = po.compare(name, ["default"], steps=50_000, runs=10, checkpoints=50).regret_curves
    regret = curves["default"].mean(axis=0)
    assert regret[-1] - regret[-2] < regret[0] / 5
    both = po.compare(name, {"compiled": "default", "by hand": po.agent}, steps=1500, runs=2)
    assert_array_equal(*both.regret_curves.values())


@pytest.mark.parametrize("name", [*EACH_OBJECTIVE, "rooms", "lake", "deepsea"])
@pytest.mark.parametrize("scale", [1e-6, 1000])
def test_rescaling_rewards_and_range_changes_no_decision(name, scale):
    mdp = po.environment(name)
    noise = None if mdp.reward_noise is None else scale * mdp.reward_noise
    known = {"terminal": mdp.terminal, "allowed": mdp.allowed, "reward_noise": noise}
    scaled = po.MDP(mdp.transitions, scale * mdp.rewards, mdp.start, **known)
    run = partial(po.compare, agents="default", objective=mdp.objective, steps=3000, runs=3)
    assert_allclose(run(scaled).regret["default"], scale * run(mdp).regret["default"])


@pytest.mark.parametrize("objective", [po.Discounted(0.9), po.UntilTerminal()], ids=str)
@pytest.mark.parametrize(("rewards", "best"), [((-0.5, -1), "end"), ((0.5, 1), "stay")])
def test_an_ending_is_learned_and_is_worth_nothing_more(objective, rewards, best):
    task = {"objective": objective, "reward_range": (-1, 1)}
    agent = po.agent(states=2, actions=["stay", "end"], **task)
    for _ in range(500):
        agent.observe(0, "stay", rewards[0], 0)
        agent.observe(0, "end", rewards[1], 1, terminated=True)
    assert agent.act(0) == best


@pytest.mark.parametrize("objective", [po.Horizon(20), po.AverageReward()], ids=str)
def test_it_keeps_knocking_at_the_door(objective):
    result = po.compare("door", ["default", "default:frontier=0"], objective, runs=50)
    assert result.regret["default"].mean() < result.regret["default:frontier=0"].mean() / 5


@pytest.mark.parametrize(("name", "final"), [("default", 1), ("default:doubt=0", 0)])
def test_doubt_finds_a_better_reward_that_first_pays_nothing(name, final):
    agent = po.agent(name, states=1, actions=2, objective=po.Horizon(1), reward_range=(0, 1))
    coin = iter([0] * 4 + [1] * 1000)
    for _ in range(1000):
        action = agent.act(0)
        agent.observe(0, action, next(coin) if action else 0.2, 0)
    assert agent.act(0) == final


def test_rewards_above_the_stated_range_are_still_told_apart():
    bandit = po.MDP(np.ones((1, 3, 1)), [[2, 4, 3]])
    result = po.compare(bandit, "default", po.Horizon(1), reward_range=(0, 1), runs=1)
    assert result.reward["default"][0] > 3.9 * result.steps


def test_its_probabilities_are_its_actions_and_asking_changes_nothing():
    task = {"states": 4, "actions": 3, "objective": po.AverageReward(), "reward_range": (0, 1)}
    asked, unasked, rng = po.agent(**task), po.agent(**task), np.random.default_rng(0)
    for state, after in rng.integers(4, size=(200, 2)):
        action, reward = unasked.act(state), rng.random()
        assert asked.probabilities(state, draws=20)[action] == 1
        assert asked.act(state) == action
        for agent in (asked, unasked):
            agent.observe(state, action, reward, after)


def test_bad_constants_and_damaged_values_are_refused(tmp_path):
    with pytest.raises(po.InputError, match="width must be from 0"):
        po.recipe("default:width=-1")
    with pytest.raises(po.InputError, match="It has: exploration, schedule, width, neglect"):
        po.recipe("default:radius=osband")
    path = tmp_path / "agent.npz"
    po.agent(states=2, actions=2, objective=po.Discounted(0.9), reward_range=(0, 1)).save(path)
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
