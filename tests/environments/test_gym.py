import collections
import gc
import pickle
import threading

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.toy_text import FrozenLakeEnv
from gymnasium.utils.env_checker import check_env
from numpy.testing import assert_allclose

import posterity as po
from posterity.environments.adapters import in_space
from posterity.environments.gym import EnvCopier
from posterity.mdp.labels import Labels


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["riverswim", "deepsea", "random"])
def test_built_ins_pass_gymnasiums_checker(name):
    check_env(po.to_gymnasium(po.environment(name)))


def test_frozen_lake_adds_up_repeated_outcomes():
    lake = po.from_gymnasium("FrozenLake-v1")
    assert_allclose(lake.matrix.toarray()[0, [0, 4]], [2 / 3, 1 / 3])
    assert np.flatnonzero(lake.terminal).tolist() == [5, 7, 11, 12, 15]
    assert lake.time_limit == 100
    assert po.solve(lake, po.Discounted(0.99)).value == pytest.approx(0.542026, abs=5e-7)
    assert po.solve(lake, po.Horizon(100)).value == pytest.approx(0.744190, abs=5e-7)
    assert po.solve(lake, po.UntilTerminal()).value == pytest.approx(14 / 17)


@pytest.mark.parametrize("name", ["CliffWalking-v1", "Taxi"])
@pytest.mark.filterwarnings("ignore:.*latest versioned")
def test_the_optimal_policy_earns_its_value_in_the_real_environment(name):
    env = gymnasium.make(name)
    solution = po.solve(po.from_gymnasium(env), po.UntilTerminal())
    assert solution.value == pytest.approx(7.93 if name == "Taxi" else -13)
    for seed in range(20):
        state, _ = env.reset(seed=seed)
        owed, ended, cut = solution.values[state], False, False
        while not (ended or cut):
            state, reward, ended, cut, _ = env.step(solution.policy[state])
            owed -= reward
        assert ended
        assert owed == pytest.approx(0)


def test_an_unknown_or_altered_model_is_not_imported():
    doubled = gymnasium.wrappers.TransformReward(gymnasium.make("FrozenLake-v1"), lambda r: 2 * r)
    for env in ("Blackjack-v1", doubled):
        with pytest.raises(po.InputError, match="model is unknown"):
            po.from_gymnasium(env)
    with pytest.raises(po.InputError, match="could not make"):
        po.from_gymnasium("Nowhere-v0")


def test_a_horizon_truncates_and_a_terminal_state_terminates():
    mdp = po.MDP(
        np.eye(2)[[[0, 1, 1], [1, 1, 1]]], np.ones((2, 3)), terminal=[1], allowed=[[1, 1, 0]] * 2
    )
    env = po.to_gymnasium(mdp, po.Horizon(2))
    env.reset()
    assert [env.step(0)[2:4] for _ in range(2)] == [(False, False), (False, True)]
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step(0)
    env.reset()
    with pytest.raises(po.InputError, match="Not allowed: state 0, action 2"):
        env.step(2)
    assert env.step(1)[2:4] == (True, False)


def test_a_subclass_keeps_its_table_only_if_it_keeps_its_step():
    class Renamed(FrozenLakeEnv):
        pass

    class Costly(FrozenLakeEnv):
        def step(self, action):
            state, reward, *rest = super().step(action)
            return state, reward - 1, *rest

    assert len(po.from_gymnasium(Renamed()).states) == 16
    with pytest.raises(po.InputError, match="model is unknown"):
        po.from_gymnasium(Costly())


def test_a_time_limit_around_our_own_model_is_kept():
    river = po.riverswim()
    limited = gymnasium.wrappers.TimeLimit(po.to_gymnasium(river), 5)
    assert (po.from_gymnasium(limited).time_limit, river.time_limit) == (5, None)


def test_a_tuples_parts_are_given_as_its_space_samples_them():
    spaces = gymnasium.spaces
    space = spaces.Tuple([spaces.Discrete(2), spaces.MultiDiscrete([2, 3])])
    first, second = in_space(Labels("action", space)[-1], space)
    assert (first, second.tolist(), second.dtype) == (1, [1, 2], space.sample()[1].dtype)


def test_a_horizon_never_overrides_a_time_limit():
    def lake():
        return gymnasium.make("FrozenLake-v1", is_slippery=False, max_episode_steps=3)

    for env in (lake, lake(), po.from_gymnasium(lake())):
        with pytest.raises(po.InputError, match="at step 3, before the horizon of 10"):
            po.compare(env, Uniform, po.Horizon(10), steps=100, runs=1)
    # With no model the environment itself is stepped, and its goal is six steps away.
    unknown = gymnasium.Wrapper(lake())
    result = po.compare(unknown, Uniform, po.Horizon(10), steps=5000, runs=1)
    assert result.reward["Uniform"] == 0


class Uniform:
    def __init__(self, actions, rng):
        self.actions, self.rng = actions, rng

    def act(self, state):
        return self.rng.integers(self.actions)

    def observe(self, *step, **flags):
        pass


class Payer(gymnasium.Env, gymnasium.utils.EzPickle):
    """It pays `pay` at each step, and counts the instances that are open."""

    observation_space = action_space = gymnasium.spaces.Discrete(2)
    opened = 0

    def __init__(self, pay=1.0, has_lock=False):
        gymnasium.utils.EzPickle.__init__(self, pay, has_lock)
        self.pay, self.lock = pay, threading.Lock() if has_lock else None
        Payer.opened += 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, self.pay, False, False, {}

    def close(self):
        Payer.opened -= 1


@pytest.fixture
def payer_id(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Payer-v0", entry_point=Payer)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    return spec.id


def earned(env, **options):
    return po.compare(env, Uniform, po.Horizon(5), steps=10, runs=3, **options).reward["Uniform"]


@pytest.mark.slow
def test_changes_to_an_environment_hold_in_its_copies(tmp_path):
    env = gymnasium.wrappers.TimeLimit(Payer(), 5)
    env.unwrapped.pay = 7.0
    assert earned(env, out=tmp_path).tolist() == [70] * 3
    assert pickle.loads(pickle.dumps(EnvCopier(env)))().unwrapped.pay == 7  # as on a cluster
    env.unwrapped.pay = 8.0
    with pytest.raises(po.InputError, match="differs in the model"):
        earned(env, out=tmp_path)


def test_an_environment_that_cannot_be_copied_is_given_by_id_or_by_function(payer_id):
    with pytest.raises(po.InputError, match="Give its id, or a function"):
        earned(Payer(has_lock=True))
    for env in (f"{payer_id}:has_lock=true", lambda: Payer(has_lock=True)):
        assert earned(env).tolist() == [10] * 3


@pytest.mark.slow
def test_every_environment_that_we_make_is_closed_and_the_users_is_not(payer_id):
    own = Payer()
    for env in (own, payer_id, Payer, lambda rng: Payer(rng.random())):
        gc.collect()
        before = Payer.opened
        earned(env)
        gc.collect()
        assert Payer.opened == before


def test_options_are_refused_with_an_environment_that_is_already_made():
    with pytest.raises(po.InputError, match="is_slippery cannot change"):
        po.from_gymnasium(gymnasium.make("FrozenLake-v1"), is_slippery=False)


def test_an_action_that_a_mask_forbids_is_never_played():
    """Action 2 would pay most, and the model's environment raises if it is played."""
    mdp = po.MDP(np.ones((1, 3, 1)), [[0, 1, 5]], allowed=[[1, 1, 0]])
    unknown = gymnasium.Wrapper(po.to_gymnasium(mdp))
    agents = {"uniform": Uniform, "psrl": "psrl"}
    result = po.compare(unknown, agents, po.Horizon(1), steps=1000, runs=2, reward_range=(0, 1))
    assert_allclose(result.reward["uniform"], 500, atol=60)
    assert (result.reward["psrl"] > 950).all()


def test_a_mask_over_a_table_counts_unless_it_only_marks_useless_actions():
    class NeverDown(FrozenLakeEnv):
        def action_mask(self, state):
            return np.array([1, 0, 1, 1], np.int8)

    masked = po.from_gymnasium(NeverDown(is_slippery=False))
    assert not masked.allowed[:, 1].any()
    assert po.solve(masked, po.Horizon(20)).value == 0
    assert po.from_gymnasium(gymnasium.envs.toy_text.TaxiEnv()).allowed[1].all()


def test_outcomes_with_one_next_state_keep_their_own_rewards(tmp_path):
    """Walking right from the start falls off the cliff or slips, and either can end there."""
    po.write_model(po.from_gymnasium("CliffWalking-v1", is_slippery=True), tmp_path / "cliff.npz")
    cliff = po.read_model(tmp_path / "cliff.npz")
    env, steps = po.to_gymnasium(cliff), []
    for seed in range(900):
        env.reset(seed=seed)
        steps.append(env.step(1)[:2])
    counts = collections.Counter(steps)
    assert set(counts) == {(24, -1), (36, -1), (36, -100)}
    assert_allclose(list(counts.values()), 300, atol=50)
    assert cliff.mean_rewards[36, 1] == pytest.approx(-34)
