import gymnasium
import numpy as np
import pytest
from gymnasium.envs.toy_text import FrozenLakeEnv
from gymnasium.utils.env_checker import check_env
from numpy.testing import assert_allclose

import posterity as po
from posterity.environments.adapters import in_space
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
