"""Comparisons on games, and on models that are drawn from a prior."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import posterity as po
from posterity.cli.app import run

# One state. The row player earns 1 for a match, and the column player for a mismatch.
MATCHES = np.eye(2)[None]
PENNIES = po.Game(np.ones((1, 2, 2, 1)), [MATCHES, 1 - MATCHES], objective=po.Discounted(0.5))
HEADS, FAIR = [[1, 0]], [[0.5, 0.5]]


class First:
    def act(self, state):
        return 0

    def observe(self, *step, **flags):
        pass


def test_fixed_strategies_have_their_known_rewards_and_exploitability():
    lineups = {"heads": [HEADS, First], "fair": [FAIR, FAIR]}
    result = po.compare(PENNIES, lineups, steps=40, runs=3)
    assert result.reward["heads"].tolist() == [[40, 0]] * 3
    assert result.reward["fair"].sum(axis=1).tolist() == [40] * 3
    assert result.exploitability["heads"] == pytest.approx(1 / (1 - 0.5))
    assert result.exploitability["fair"] == pytest.approx(0)
    assert (result.regret, result.measure) == (None, "exploitability")
    assert result.summary().loc["heads", ["reward_0", "reward_1"]].tolist() == [40, 0]
    assert result.time_to_learn()["learned"].tolist() == [0, 3]
    assert r"heads & $\mathbf{40" in result.by("reward_0").to_latex()
    assert len(result.plot().axes) == 3


def test_under_a_horizon_a_game_is_judged_from_its_start():
    result = po.compare(PENNIES, [[HEADS, HEADS]], po.Horizon(3), steps=3, runs=1)
    assert result.measure == "exploitability_from_start"
    assert result.totals["fixed strategy vs fixed strategy"] == pytest.approx(3)


def test_a_games_runs_depend_on_the_seed_alone():
    compare = partial(po.compare, "random-game:states=2,actions=2,kind=zero-sum", steps=30, runs=3)
    rewards = compare(["ds-psrl", ("ds-psrl", First)], jobs=1).reward["ds-psrl vs First"]
    np.testing.assert_equal(compare({"it": ["ds-psrl", First]}).reward["it"], rewards)
    assert len(set(rewards[:, 0])) == 3


def test_each_players_options_may_be_swept():
    swept = {"name": "q-learning vs random", "options": {"exploration": [0.1, 0.5]}}
    agents = [swept, "random vs q-learning:exploration=0.2", "random vs q-learning:exploration=1"]
    grid = {"environments": ["coordination"], "agents": agents, "steps": 2, "runs": 1}
    summary = po.run_experiment(grid).summary().loc["coordination"]
    assert summary.loc["q-learning:exploration=0.5 vs random", "exploration"] == 0.5
    assert summary["exploration_1"].tolist()[2:] == [0.2, 1]


@pytest.mark.slow
def test_a_game_is_stored_resumed_and_reported(project, capsys, monkeypatch):
    line = ["compare", "coordination", "--agents", "ds-psrl,own.Wanderer vs random", "--json"]
    line += ["--steps", "20", "--runs", "4"]
    with monkeypatch.context() as patch:
        patch.setenv("BREAK_AT", "3")
        with pytest.raises(RuntimeError, match="broken off"):
            run([*line, "--out", "out"])
    assert run([*line, "--out", "out"]) == 0
    assert Path("begun").stat().st_size == 3 + 2 + 1  # one stored run is repeated, to check it
    assert Path("out/exploitability.png").exists()
    resumed = json.loads(capsys.readouterr().out)
    for again in (line, ["report", "out", "--json"]):
        assert run(again) == 0
        assert json.loads(capsys.readouterr().out) == resumed
    line[3] = "ds-psrl,own.Wanderer vs ucrl2"
    assert run([*line, "--out", "out"]) == 2


@pytest.mark.slow
def test_a_game_with_no_model_is_judged_by_reward():
    rps = pytest.importorskip("pettingzoo.classic.rps.rps").parallel_env(max_cycles=5)
    compare = partial(po.compare, rps, [(First, "random")], po.Horizon(5), reward_range=(-1, 1))
    result = compare(steps=30, runs=3)
    assert (result.exploitability, result.measure) == (None, "reward_player_0")
    assert not result.reward["First vs random"].sum(axis=1).any()
    assert result.summary().equals(compare(steps=30, runs=3).summary())
    with pytest.raises(po.InputError, match="time to learn needs regret"):
        result.time_to_learn()


def test_bayesian_regret_has_its_closed_form():
    """For two uniform means, the better exceeds the first by 1/6 on average."""
    posterior = po.Posterior(1, 2, rewards=po.Beta(), reward_range=(0, 1))
    both = {"first": stats.uniform(), "second": stats.uniform()}
    bandit = po.Parametric(lambda first, second: (np.ones((1, 2, 1)), [[first, second]]), both)
    for prior in (posterior, bandit):
        regret = po.compare(prior, First, po.Horizon(1), steps=1, runs=300).regret["First"]
        assert regret.mean() == pytest.approx(1 / 6, abs=3 * stats.sem(regret))


def test_draws_from_a_prior_are_shared_by_agents_and_resumed(tmp_path):
    prior = po.Posterior(3, 2, rewards=po.NormalGamma(), reward_range=(0, 1))
    compare = partial(
        po.compare, prior, {"a": "psrl", "b": "psrl"}, po.Horizon(3), steps=30, runs=5
    )
    first = compare(out=tmp_path).regret
    np.testing.assert_equal(first["a"], compare(jobs=1).regret["b"])
    np.testing.assert_equal(first, compare(out=tmp_path).regret)


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (po.Dirichlet(), {}, "po.Posterior"),
        ("riverswim", {"agents": [["psrl", "psrl"]]}, "needs a game"),
        ("riverswim", {"reward_range": [[0, 1], [0, 1]]}, "for a game"),
        (PENNIES, {"agents": ["psrl vs psrl vs psrl"]}, "each of the players"),
        (PENNIES, {"objective": po.AverageReward()}, "discount"),
        (PENNIES, {"steps": 10**8}, "over the limit"),
    ],
)
def test_bad_input_is_refused(env, options, message):
    with pytest.raises(po.InputError, match=message):
        po.compare(env, **options)
