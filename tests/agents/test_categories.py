"""States that mix numbers and categories, against a model whose answers are known."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import posterity as po

MODES = ["calm", "storm", "wind"]  # the one in the middle is the odd one out
VARIABLES = po.Variables(["level", "mode"], categories={"mode": MODES})
CHAIN = np.array([[0.7, 0.3, 0], [0.1, 0.5, 0.4], [0.5, 0, 0.5]])


def weather(states, actions, rng):
    modes = states[:, 1].astype(int)
    push = (actions == "sail") * np.where(modes == 1, -1, 1)
    after = (CHAIN.cumsum(axis=1)[modes] < rng.random((len(modes), 1))).sum(axis=1)
    return np.column_stack([rng.normal(0.5 * states[:, 0] + push, 0.2), after])


BOAT = po.ContinuousMDP(
    VARIABLES,
    ["moor", "sail"],
    weather,
    rewards=lambda states, actions, after: after[:, 0],
    start=lambda count, rng: np.column_stack([rng.normal(size=count), np.arange(count) % 3]),
    objective=po.Horizon(4),
    subjects=30,
)
EACH_MODE = {"level": [0, 0, 0], "mode": MODES}


@pytest.mark.parametrize("planner", [None, po.FittedQ(iterations=2, tuples=400, trees=3)])
def test_a_plan_tells_the_categories_apart(planner):
    policy = po.plan(BOAT, planner=planner)
    assert policy(EACH_MODE).tolist() == ["sail", "moor", "sail"]
    for state in ({"level": 0, "mode": "storm"}, (0, "storm"), [0, "storm"], np.array([0, 1])):
        assert policy(state) == "moor"


@pytest.mark.parametrize("prior", ["linear", po.GaussianProcess(40)])
def test_the_chain_and_a_value_are_learned(prior):
    rng = np.random.default_rng(0)
    seen = BOAT.step(BOAT.first_states(900, rng), rng.integers(2, size=900), rng)
    posterior = po.Posterior(VARIABLES, BOAT.actions, prior=prior, rewards=BOAT.rewards)
    posterior.add(seen)
    states = BOAT.first_states(9000, rng)
    after = posterior.mean().step(states, np.zeros(9000, int), rng).next_states[:, 1]
    shares = [np.bincount(after[mode::3].astype(int), minlength=3) / 3000 for mode in range(3)]
    assert np.array(shares) == pytest.approx(CHAIN, abs=0.09)

    # Sailing from a calm gains 1, and then half of that and 1 − 2 P(storm).
    asked = {"start": (0, "calm"), "policy": "sail", "draws": 30, "paths": 50}
    low, high = po.infer(posterior, po.Horizon(2), **asked).value.interval(0.99)
    assert low < 1 + 0.5 + 0.4 < high < low + 0.8


def test_features_name_labels_and_a_fixed_category_stays_fixed():
    rng, told = np.random.default_rng(0), {"x": "number", "site": [30, 10, 20]}
    states = {"x": rng.normal(size=60), "site": [10, 20, 30] * 20}
    after = states | {"x": states["x"] + 2 * (np.array(states["site"]) == 10)}
    posterior = po.Posterior(told, 1, prior=po.Linear(["x", "site=10"]))
    posterior.update(states, [0] * 60, after["x"], after)
    assert posterior.parameters().estimate["x", "site=10"] == pytest.approx(2, abs=1e-3)
    step = posterior.sample(rng=0).step(posterior.seen.states, posterior.seen.actions, rng)
    assert (step.next_states[:, 1] == step.states[:, 1]).all()
    with pytest.raises(po.InputError, match="needs every value"):
        posterior.update({"x": None, "site": 10}, 0, 0, {"x": 1, "site": 10})


class Lamp(gymnasium.Env):
    """An action pays if it matches the colour's oddness."""

    action_space = spaces.Discrete(2)

    def __init__(self, kind):
        parts = {"place": spaces.Box(-1, 1, (2,)), "colour": spaces.Discrete(3, start=5)}
        self.observation_space = (
            spaces.Dict(parts) if kind is dict else spaces.Tuple(parts.values())
        )

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**32)))
        self.seen = self.observation_space.sample()
        return self.seen, {}

    def step(self, action):
        colour = self.seen["colour" if isinstance(self.seen, dict) else 1]
        self.seen = self.observation_space.sample()
        return self.seen, float(action == colour % 2), False, False, {}


@pytest.mark.parametrize("kind", [dict, tuple])
def test_gymnasium_spaces_that_mix_them(kind, tmp_path):
    env, objective = Lamp(kind), po.Horizon(2)
    result = po.compare(env, "ds-psrl:prior=linear", objective, steps=128, runs=1)
    assert result.reward["ds-psrl:prior=linear"][0] > 100

    agent = po.agent(states=env.observation_space, actions=2, objective=objective, prior="linear")
    state, _ = env.reset(seed=0)
    agent.observe(state, agent.act(state), 0.0, state)
    agent.save(tmp_path / "agent")
    resumed = po.load_agent(tmp_path / "agent")
    assert resumed.act(state) in (0, 1)
    names = ("colour", "place0", "place1") if kind is dict else ("x0", "x1", "x2")
    assert resumed.task.space.variables.names == names
    assert list(resumed.task.space.variables.categories.values()) == [(5, 6, 7)]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: BOAT.space.encode("state", (0, "fog")), "Unknown mode 'fog'"),
        (lambda: BOAT.space.encode("state", [0, 0.5]), "index of one of"),
        (lambda: BOAT.space.encode("state", [0, 3]), "index of one of"),
        (lambda: po.Variables(["x"], categories={"y": 2}), "Unknown variable 'y'"),
        (lambda: po.Posterior(VARIABLES, 2, prior=po.Linear(["mode"])), "write mode=wind"),
        (lambda: po.Posterior(po.Variables(["x"], categories={"x": 2}), 2), "list the states"),
        (lambda: po.hellinger(BOAT, BOAT, po.distance_weights(BOAT)), "categor"),
    ],
)
def test_what_does_not_fit_is_refused(make, message):
    with pytest.raises(po.InputError, match=message):
        make()
