import os
import signal
import threading
import tracemalloc
from functools import partial
from typing import NamedTuple

import gymnasium
import numpy as np
import pytest
from scipy import stats

import posterity as po

RIVER = po.riverswim()


class Always:
    def __init__(self, action=1):
        self.action = action

    def act(self, state):
        return self.action

    def observe(self, state, action, reward, next_state, terminated=False, truncated=False):
        pass


def assert_same(first, second):
    np.testing.assert_array_equal(first, second)


def hidden_lake():
    """A wrapper could change anything, so the lake's table is not trusted."""
    return gymnasium.Wrapper(gymnasium.make("FrozenLake-v1"))


@pytest.mark.parametrize("env", ["riverswim", "random"])
def test_the_result_depends_on_the_seed_alone(env):
    run = partial(po.compare, env, steps=1000, runs=7)
    curves = run(jobs=1).reward_curves
    for jobs in (2, 5):
        for name, again in run(jobs=jobs).reward_curves.items():
            assert_same(curves[name], again)
    assert_same(curves["ucrl2"], run("ucrl2").reward_curves["ucrl2"])
    assert_same(curves["psrl"][:3], run(runs=3).reward_curves["psrl"])
    assert_same(curves["psrl"][:, 99], run(steps=500, checkpoints=1).reward["psrl"])
    assert (curves["psrl"] != run(seed=1).reward_curves["psrl"]).any()


def test_regret_has_the_mean_of_realised_regret():
    result = po.compare(RIVER, steps=2000, runs=400)
    for name in result.agents:
        realised = 100 * 3.397264 - result.reward[name]
        assert stats.ttest_rel(realised, result.regret[name]).pvalue > 1e-3
    assert result.regret["psrl"].std() < result.reward["psrl"].std()


@pytest.mark.slow
def test_so_it_has_for_average_reward_but_for_the_bias():
    result = po.compare(RIVER, "psrl", po.AverageReward(), steps=5000, runs=400)
    gap = 5000 * 0.42862243 - result.reward["psrl"] - result.regret["psrl"]
    assert abs(gap.mean()) < np.ptp(po.solve(RIVER, po.AverageReward()).values) + 3 * stats.sem(gap)


def test_a_plain_agent_is_judged_exactly():
    agents = {"left": partial(Always, action=0), "right": Always}
    episodic = po.compare(RIVER, agents, steps=200, runs=2)
    assert episodic.reward["left"] == pytest.approx(200 * 0.005)
    assert episodic.regret["left"] == pytest.approx(10 * 3.397264 - 200 * 0.005, abs=1e-4)
    continuing = po.compare(RIVER, agents, po.AverageReward(), steps=200, runs=2)
    assert continuing.regret["left"] == pytest.approx(200 * (0.42862243 - 0.005))
    assert not continuing.regret["right"].any()


def test_a_plain_agent_is_told_the_task_and_each_ending():
    told, flags = {}, []

    class Listener(Always):
        def __init__(self, **task):
            super().__init__()
            told.update(task)

        def observe(self, *step, terminated, truncated):
            flags.append((terminated, truncated))

    po.compare(RIVER, ["psrl", Listener], po.Horizon(2), steps=4, runs=1)
    assert (told["states"], told["actions"], told["reward_range"]) == (6, 2, (0, 1))
    assert flags == [(False, False), (False, True)] * 2
    po.compare(RIVER, partial(Listener, reward_range=(0, 9)), steps=1, runs=1)
    assert told["reward_range"] == (0, 9)


def schedule_of(period):
    class Periodic(NamedTuple):
        steps: np.ndarray

        def is_due(self, transition, episode_ended):
            self.steps[0] += 1
            return self.steps[0] == period

        def restart(self):
            self.steps[0] = 0

    return Periodic(np.zeros(1, np.int64))


class PlainPeriodic:
    steps = 0

    def is_due(self, transition, episode_ended):
        self.steps += 1
        return self.steps == 20

    def restart(self):
        self.steps = 0


@pytest.mark.slow
def test_a_users_schedule_runs_compiled_or_interpreted():
    agents = {
        "built in": "psrl",
        "compiled": po.recipe("psrl", schedule=schedule_of(20)),
        "interpreted": po.recipe("psrl", schedule=PlainPeriodic()),
    }
    curves = po.compare(RIVER, agents, steps=600, runs=3).regret_curves
    assert_same(curves["built in"], curves["compiled"])
    assert_same(curves["built in"], curves["interpreted"])


def test_a_schedule_that_cannot_be_compiled_says_what_to_do():
    class Opens(NamedTuple):
        steps: int = 0

        def is_due(self, transition, episode_ended):
            return os.getpid() > 0

        def restart(self):
            pass

    with pytest.raises(po.InputError, match="plain class"):
        po.compare(RIVER, po.recipe("psrl", schedule=Opens()), steps=5, runs=1)


@pytest.mark.parametrize("env", [hidden_lake(), hidden_lake], ids=["object", "maker"])
def test_an_unknown_model_gives_reward(env):
    run = partial(po.compare, env, [Always, "ucrl2"], po.Horizon(20), steps=1000, runs=3)
    result = run(reward_range=(0, 1))
    assert (result.regret, result.measure) == (None, "reward")
    assert "unknown" in result.to_dict()["withheld"]["regret"]
    assert list(result.summary()) == ["reward", "reward_se", "reward_median"]
    assert result.plot().axes[0].get_ylabel() == "Cumulative reward"
    assert len(set(result.reward["Always"])) > 1
    assert_same(result.reward["Always"], run(reward_range=(0, 1), jobs=2).reward["Always"])
    with pytest.raises(po.InputError, match="reward_range"):
        run()


def test_infinite_regret_is_withheld():
    transitions = np.zeros((3, 2, 3))
    transitions[0, 0, 2] = transitions[0, 1, 1] = transitions[1, :, 1] = 1
    trap = po.MDP(transitions, -np.ones((3, 2)), terminal=[2])
    result = po.compare(trap, Always, po.UntilTerminal(), steps=10, runs=1)
    assert result.regret is None
    assert "state 0, action 1" in result.regret_withheld


def test_regret_is_withheld_where_an_agent_avoids_it_by_never_finishing():
    def compared(moves, rewards):
        model = po.MDP(np.eye(2)[[moves, [1, 1]]], [rewards, [0, 0]], terminal=[1])
        return po.compare(model, Always, po.UntilTerminal(), steps=2000, runs=1)

    assert "Always wandered" in compared([1, 0], [1, 0]).regret_withheld
    assert compared([1, 1], [1, 0]).regret["Always"].tolist() == [2000]
    assert compared([1, 0], [-1, 0]).regret["Always"].tolist() == [0]  # it is best to stay


def test_an_agent_that_ends_episodes_and_waits_for_a_rare_reward_does_not_wander():
    transitions, rewards = np.zeros((2, 3, 2, 3))
    transitions[:, :, 1:], rewards[0, :, 2] = [1 - 1e-6, 1e-6], 1
    model = po.MDP(transitions, rewards, terminal=[1, 2])
    result = po.compare(model, Always, po.UntilTerminal(), steps=2000, runs=1)
    assert result.regret["Always"].tolist() == [0]


def test_a_batch_gives_each_run_its_model():
    batch = po.MDP(np.ones((3, 1, 2, 1)), [[[1, 0]], [[2, 0]], [[0, 5]]], objective=po.Horizon(1))
    assert po.compare(batch, Always, steps=10, runs=3).regret["Always"].tolist() == [10, 20, 0]
    with pytest.raises(po.InputError, match="The batch has 3 models"):
        po.compare(batch, Always, runs=4)


def test_a_maker_gives_each_run_a_model_that_all_agents_share():
    def bandit(rng):
        return po.MDP(np.ones((1, 2, 1)), [[0, rng.random()]], objective=po.Horizon(1))

    rewards = po.compare(bandit, {"a": Always, "b": Always}, steps=1, runs=4).reward
    assert len(set(rewards["a"])) == 4
    assert_same(rewards["a"], rewards["b"])


@pytest.mark.parametrize(
    ("env", "models"),
    [
        ("random:states=1", 3),
        ("random:states=1,seed=3", 1),
        (partial(po.random_mdp, states=1), 3),
        (partial(po.random_mdp, states=1, seed=3), 1),
    ],
)
def test_a_seed_that_the_user_fixes_stays_fixed(env, models):
    assert len(set(po.compare(env, Always, steps=1, runs=3).regret["Always"])) == models


def test_memory_does_not_grow_with_steps():
    def peak(steps):
        tracemalloc.start()
        po.compare(RIVER, "psrl", po.AverageReward(), steps=steps, runs=10, jobs=1)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    po.compare(RIVER, "psrl", po.AverageReward(), steps=1, runs=1)
    assert peak(1_000_000) < peak(1000) + 200_000


def test_checkpoints_always_include_the_last_step():
    result = po.compare(RIVER, partial(Always, 0), steps=10, runs=1, checkpoints=[4, 1, 4])
    assert result.checkpoints.tolist() == [1, 4, 10]
    assert result.reward_curves["Always"][0] == pytest.approx([0.005, 0.02, 0.05])


def test_ctrl_c_stops_every_thread():
    workers = set()

    def interrupting(rng):
        if threading.current_thread() is not threading.main_thread():
            workers.add(threading.current_thread())
            threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
        return RIVER

    po.compare(RIVER, "psrl", steps=1, runs=1)
    with pytest.raises(KeyboardInterrupt):
        po.compare(interrupting, "psrl", steps=10**12, runs=2, jobs=2)
    (worker,) = workers
    worker.join(60)
    assert not worker.is_alive()


def test_progress_goes_to_stderr(capsys):
    po.compare(RIVER, "psrl", steps=100, runs=2, progress=True)
    printed = capsys.readouterr()
    assert not printed.out
    assert "100%" in printed.err


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"steps": 0}, "steps must"),
        ({"runs": 2.5}, "runs must"),
        ({"runs": 10**7}, "over the limit"),
        ({"seed": -1}, "seed must"),
        ({"jobs": 0}, "jobs must"),
        ({"checkpoints": [0]}, "from 1 to 10"),
        ({"checkpoints": [np.nan]}, "from 1 to 10"),
        ({"agents": []}, "at least one"),
        ({"agents": ["psrl", "psrl"]}, "Two agents"),
        ({"agents": [Always()]}, "its class"),
        ({"agents": [object]}, "act and observe"),
        ({"agents": [lambda size: None]}, "functools.partial"),
        ({"agents": [partial(Always, 2)]}, "from 0 to 1"),
        ({"agents": [partial(Always, 0.5)]}, "from 0 to 1"),
        ({"agents": "psrl:rewards=beta", "reward_range": (0, 0.5)}, "Widen reward_range"),
        (
            {"agents": po.recipe("psrl", prior=po.Dirichlet(possible=RIVER.transitions[::-1]))},
            "rules out",
        ),
        ({"env": po.MDP([[[1]]], [[0]])}, "no objective"),
        ({"env": RIVER.transitions}, "Expected an MDP"),
        ({"env": "FrozenLake-v1", "objective": po.AverageReward()}, "never end"),
        ({"env": "Pendulum-v1", "objective": po.Horizon(5)}, "as a grid"),
    ],
)
def test_bad_input_is_refused(changes, message):
    with pytest.raises(po.InputError, match=message):
        po.compare(**{"env": RIVER, "steps": 10, "runs": 1} | changes)
