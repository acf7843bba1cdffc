from dataclasses import dataclass

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import posterity as po
from posterity.agents.registry import AGENTS
from posterity.agents.ucrl2 import UCRL2

TASK = {"states": 3, "actions": 2, "objective": po.Discounted(0.9), "reward_range": (0, 1)}


def agent(name="psrl", **changes):
    return po.agent(name, **{"rng": 0} | TASK | changes)


@pytest.mark.parametrize("name", ["psrl", "ucrl2", "default"])
@pytest.mark.parametrize(("flag", "best"), [("truncated", "more"), ("terminated", "less")])
def test_termination_forfeits_the_future_and_truncation_does_not(name, flag, best):
    learner = agent(name, states=1, actions=["less", "more"])
    for _ in range(5000):
        learner.observe(0, "less", 0.5, 0)
        learner.observe(0, "more", 1.0, 0, **{flag: True})
    assert learner.act(0) == best


def test_the_plan_follows_the_steps_left_and_either_flag_starts_them_again():
    transitions = np.zeros((2, 2, 2))
    transitions[0, 0, 0] = transitions[0, 1, 1] = transitions[1, :, 1] = 1
    known = {"rewards": [[0.1, 0], [1, 1]], "prior": po.Dirichlet(possible=transitions)}
    learner = agent(states=2, objective=po.Horizon(2), terminal=[], **known)
    actions = []
    for truncated in (False, False, True, False, False):
        actions.append(learner.act(0))
        learner.observe(0, 0, 0.1, 0, truncated=truncated)
    assert actions == [1, 0, 1, 1, 0]


def test_the_action_really_played_is_the_one_learned_from():
    learner = agent()
    other = 1 - learner.act(0)
    learner.observe(0, other, 1.0, 2)
    assert learner.posterior.visits[0].tolist() == [1 - other, other]


def test_the_posterior_is_a_copy():
    learner = agent()
    earlier = learner.posterior
    learner.observe(0, 0, 1.0, 2)
    learner.posterior.update(1, 1, 0.0, 0)
    assert (earlier.transitions, learner.posterior.transitions) == (0, 1)


@pytest.mark.parametrize("name", [name for name in AGENTS if name != "oracle"])
@pytest.mark.parametrize("objective", [po.Horizon(4), po.AverageReward()], ids=str)
def test_only_allowed_actions_are_chosen(name, objective):
    allowed = np.array([[0, 1, 1], [0, 0, 1], [1, 1, 0]], bool)
    learner = agent(name, actions=3, allowed=allowed, objective=objective, reward_range=(-2, -1))
    chosen = np.zeros((3, 3), bool)
    for step in range(600):
        action = learner.act(step % 3)
        chosen[step % 3, action] = True
        learner.observe(step % 3, action, -2.0, (step + 1) % 3)
    assert (chosen == allowed).all()


class Matching(gymnasium.Env):
    """Pays for the action that equals the state."""

    def __init__(self, space):
        self.observation_space = self.action_space = space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**32)))
        self.state = self.observation_space.sample()
        return self.state, {}

    def step(self, action):
        assert self.action_space.contains(action)
        reward = float(np.array_equal(action, self.state))
        self.state = self.observation_space.sample()
        return self.state, reward, False, False, {}


def rewards_of_stepping(env, steps, **task):
    learner = agent(states=env.observation_space, actions=env.action_space, **task)
    rewards, (state, _) = [], env.reset(seed=0)
    for _ in range(steps):
        action = learner.act(state)
        after, reward, terminated, truncated, _ = env.step(action)
        learner.observe(state, action, reward, after, terminated, truncated)
        rewards.append(reward)
        state = env.reset()[0] if terminated or truncated else after
    return np.array(rewards)


@pytest.mark.slow
@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(3, start=-1),
        spaces.Discrete(3, start=5),
        spaces.MultiDiscrete([2, 2], start=[1, -3]),
        spaces.MultiBinary(2),
        spaces.MultiDiscrete([[2], [2]]),
        spaces.Tuple([spaces.Discrete(2), spaces.Discrete(2, start=4)]),
    ],
    ids=str,
)
def test_discrete_spaces(space):
    assert rewards_of_stepping(Matching(space), 1000, objective=po.Horizon(1))[500:].mean() > 0.9
    result = po.compare(
        Matching(space), "psrl", po.Horizon(1), steps=1000, runs=1, reward_range=(0, 1)
    )
    assert result.reward["psrl"][0] > 850


def test_blackjack():
    task = {"objective": po.Horizon(4), "reward_range": (-1, 1)}
    env = gymnasium.make("Blackjack-v1")
    learner = agent(states=env.observation_space, actions=env.action_space, **task)
    state, _ = env.reset(seed=0)
    for _ in range(300):
        action = learner.act(state)
        after, reward, terminated, truncated, _ = env.step(action)
        learner.observe(state, action, reward, after, terminated, truncated)
        state = env.reset()[0] if terminated else after
    posterior = learner.posterior
    tried = [posterior.space.states[index] for index in posterior.visits.any(axis=1).nonzero()[0]]
    assert posterior.transitions == 300
    assert all(4 <= total <= 21 and 1 <= dealer <= 10 for total, dealer, _ in tried)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("prsl", {}, "Unknown agent 'prsl'. Choose from: psrl"),
        ("psrl:delta=0.1", {}, "no option 'delta'"),
        ("psrl:rewards", {}, "name:key=value"),
        ("psrl:schedule=often", {}, "Unknown schedule"),
        ("psrl:exploration=2", {}, "from 0 to 1"),
        ("psrl:exploration=t", {}, "Cannot read exploration"),
        ("psrl:rewards=known", {}, "known rewards"),
        ("psrl", {"exploration": lambda t: -1}, "negative"),
        ("psrl", {"prior": "flat"}, "prior"),
        ("psrl", {"prior": po.Dirichlet}, "prior"),
        ("psrl", {"rewards": po.Beta}, "rewards"),
        ("psrl", {"prior": po.Dirichlet(), "concentration": 1}, "prior or concentration"),
        ("psrl", {"reward_range": None}, "Give reward_range"),
        ("ucrl2", {"reward_range": None}, "Give reward_range"),
        ("psrl", {"reward_range": (1, 1)}, "low to high"),
        ("psrl", {"objective": 0.9}, "no objective"),
        ("psrl", {"states": 0}, "at least 1"),
        ("psrl", {"actions": spaces.Box(0, 1)}, "Box"),
        ("psrl", {"rng": -1}, "seed"),
        ("ucrl2:delta=1", {}, "between 0 and 1"),
        ("ucrl2:radius=wide", {}, "jaksch, osband"),
    ],
)
def test_bad_specifications_are_refused(name, changes, message):
    with pytest.raises(po.InputError, match=message):
        agent(name, **changes)


@pytest.mark.parametrize(
    ("transition", "message"),
    [
        ((3, 0, 0, 0), "Unknown state 3"),
        ((0, 0, 0, -1), "Unknown state -1"),
        ((0.5, 0, 0, 0), "Unknown state 0.5"),
        (((0, {}), 0, 0, 0), "Unknown state"),
        ((0, "left", 0, 0), "Unknown action 'left'"),
        ((0, 0, np.nan, 0), "finite"),
        ((0, 0, None, 0), "finite"),
        ((0, 0, "1", 0), "finite"),
        ((0, 0, 2, 0), "Widen reward_range"),
        ((1, 1, 0, 0), "Not allowed"),
        ((2, 0, 0, 0), "Not allowed"),
    ],
)
def test_nothing_is_learned_from_a_bad_step(transition, message):
    learner = agent(rewards="beta", terminal=[2], allowed=[[1, 1], [1, 0], [1, 1]])
    with pytest.raises(po.InputError, match=message):
        learner.observe(*transition)
    assert learner.posterior.transitions == 0


@pytest.mark.parametrize(
    ("state", "message"), [(2, "terminal"), (7, "Unknown state"), ((0, {}), "Unknown state")]
)
def test_there_is_no_action_in_a_terminal_or_unknown_state(state, message):
    with pytest.raises(po.InputError, match=message):
        agent(terminal=[2]).act(state)


GAME = {"actions": [2, 2], "players": 2}
CONTINUOUS = {"states": po.Variables(["x"])}


class First:
    def act(self, state, rng):
        return np.zeros(len(state), int)

    def observe(self, transition):
        return False


@dataclass(frozen=True, kw_only=True)
class Own(po.AgentSpec):
    def greedy_learner(self, task, rng):
        return First()


def test_an_agent_of_ones_own_explores_with_continuous_states():
    learner = agent(Own(exploration=0.5), terminal=lambda x: x[:, 0] > 1, **CONTINUOUS)
    assert learner.act(np.zeros((1000, 1))).mean() == pytest.approx(0.25, abs=0.05)
    assert learner.task.terminal(np.array([[2.0]]))
    with pytest.raises(po.InputError, match=r"Own\(exploration=\.\.\.\)"):
        agent(Own(), exploration=0.5)


def test_an_agent_that_could_not_be_loaded_is_not_saved(tmp_path):
    with pytest.raises(po.InputError, match="no name that load_agent"):
        agent(UCRL2(delta=0.5)).save(tmp_path / "agent.npz")


@pytest.mark.parametrize(
    ("kind", "step"), [(GAME, (0, (0, 1), (1, 0), 0)), (CONTINUOUS, ([0.0], 0, 1, [1.0]))]
)
def test_interpreted_agents_ask_for_each_rate_of_exploration_in_its_turn(kind, step):
    asked = set()
    learner = agent("default", exploration=lambda t: asked.add(t) or 1 - t / 4, **kind)
    for _ in range(3):
        learner.observe(*step)
    assert asked == {1, 2, 3, 4}


def test_a_game_refuses_a_flag_for_each_player():
    with pytest.raises(po.InputError, match="one flag each"):
        agent(**GAME).observe(0, (0, 1), (1, 0), 0, [False, False])


def test_a_prior_that_needs_what_was_not_kept_is_refused():
    learner = agent(rewards=np.ones((2, 3, 2, 2)), **GAME)
    learner.observe(0, (0, 1), (1, 1), 0)
    with pytest.raises(po.InputError, match="did not keep"):
        learner.replace_prior(None, rewards=po.NormalGamma())
    assert learner.posterior.transitions == 1
