from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from gymnasium import spaces

import posterity as po
from posterity.agents.registry import AGENTS
from posterity.io.archive import read_archive, write_archive

TASK = {"states": 4, "actions": 3, "objective": po.Horizon(7), "reward_range": (0, 1), "rng": 0}


def play(agent, steps, seed):
    """The actions that it takes on a path which they do not change."""
    rng, states, actions = np.random.default_rng(seed), agent.task.space.states, []
    for _ in range(steps):
        state, after = (states[index] for index in rng.integers(len(states), size=2))
        actions.append(agent.act(state))
        agent.observe(state, actions[-1], rng.random(), after, *(rng.random(2) < 0.03))
    return actions


def assert_resumes(agent, path, before=45, **given_again):
    play(agent, before, seed=1)
    agent.save(path)
    resumed = po.load_agent(path, **given_again)
    assert play(resumed, 300, seed=2) == play(agent, 300, seed=2)
    assert str(resumed.rng.bit_generator.state) == str(agent.rng.bit_generator.state)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "agent.npz"


@pytest.mark.parametrize("name", [name for name in AGENTS if name != "oracle"])
@pytest.mark.parametrize(
    "objective", [po.Horizon(7), po.Discounted(0.9), po.UntilTerminal()], ids=str
)
@pytest.mark.parametrize("before", [0, 45])
def test_every_agent_resumes_exactly(name, objective, before, path):
    assert_resumes(po.agent(name, **TASK | {"objective": objective}), path, before)


@pytest.mark.parametrize(
    "changes",
    [
        {"states": ["low", 2, 2.5, ("a", 1)], "actions": ["é", "1", 1]},
        {"states": spaces.Discrete(4, start=3), "actions": spaces.MultiDiscrete([2, 2])},
        {"states": np.array(["a", "b"]), "actions": [False, True]},
        {"allowed": np.eye(4, 3) == 0},
        {"rewards": np.arange(12).reshape(4, 3) / 100},
        {"rewards": (np.arange(12).reshape(4, 3) / 100).tolist()},
        {"rewards": po.Beta(2, 3), "concentration": np.float32(0.1)},
        {"rewards": po.NormalGamma(0.5, rate=2), "schedule": "dynamic"},
        {"prior": po.Dirichlet(counts=np.arange(48).reshape(4, 3, 4))},
        {"exploration": "3*t^-0.5"},
        {"rng": np.random.Generator(np.random.MT19937(0))},
        {"rng": np.random.Generator(np.random.Philox(0))},
        {"rng": np.random.Generator(np.random.SFC64(0))},
    ],
    ids="-".join,
)
def test_labels_and_options_survive(changes, path):
    assert_resumes(po.agent("psrl", **TASK | changes), path)


@pytest.mark.parametrize("name", ["psrl", "ucrl2", "default"])
def test_counts_that_have_grown_survive(name, path):
    task = TASK | {"states": 40, "actions": 2, "objective": po.AverageReward()}
    assert_resumes(po.agent(name, **task), path, before=2500)


def test_saving_between_act_and_observe(path):
    agent = po.agent(**TASK)
    action = agent.act(0)
    agent.save(path)
    both = agent, po.load_agent(path)
    for each in both:
        each.observe(0, action, 1.0, 1)
    assert play(both[0], 50, seed=0) == play(both[1], 50, seed=0)


class EveryFifth(NamedTuple):
    steps: np.ndarray

    def is_due(self, transition, episode_ended):
        self.steps[0] += 1
        return self.steps[0] == 5

    def restart(self):
        self.steps[0] = 0


@pytest.mark.parametrize(
    "code", [{"exploration": lambda t: 1 / t**0.3}, {"schedule": EveryFifth(np.zeros(1))}], ids=min
)
def test_code_is_given_again(code, path):
    assert_resumes(po.agent(**TASK, **code), path, before=43, **code)
    with pytest.raises(po.InputError, match=f"Give it again, as {min(code)}="):
        po.load_agent(path)
    with pytest.raises(po.InputError, match="rewards cannot change"):
        po.load_agent(path, rewards="beta", **code)


def test_format_version_1_still_loads():
    """The file is never remade: it stands for those that users hold."""
    agent = po.load_agent(Path(__file__).with_name("version-1.npz"))
    assert (agent.spec.name, agent.task.objective) == ("tsde", po.Horizon(7))
    assert agent.posterior.space.actions == ["wait", "nudge"]
    assert agent.posterior.visits.tolist() == [[4, 8], [7, 10], [14, 2]]
    assert [agent.act(state) for state in ("low", "mid", "high")] == ["nudge", "nudge", "wait"]
    assert agent.rng.integers(10**6) == 459089


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("counts", lambda counts: counts + 1000),
        ("counts", lambda counts: counts[:, :2]),
        ("reward_means", lambda means: means[1:]),
        ("policy", lambda policy: policy + 5),
        ("progress", lambda progress: progress + 100),
    ],
)
def test_damaged_arrays_never_reach_a_kernel(name, damage, path):
    agent = po.agent(**TASK)
    play(agent, 20, seed=0)
    agent.save(path)
    version, document, arrays = read_archive(path, "agent", 99)
    write_archive(path, "agent", version, document, arrays | {name: damage(arrays[name])})
    with pytest.raises(po.InputError, match="not fit"):
        po.load_agent(path)


def test_other_files_are_refused(path):
    po.write_model(po.riverswim(), path)
    with pytest.raises(po.InputError, match="not a saved agent"):
        po.load_agent(path)
    write_archive(path, "agent", 99, {}, {}, force=True)
    with pytest.raises(po.InputError, match="Upgrade"):
        po.load_agent(path)
