import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

import posterity as po
from posterity.cli.app import run
from posterity.experiments.suite import GROUPS


@pytest.mark.slow
def test_the_default_agent_has_about_half_the_best_peers_regret():
    result = po.suite(["default"], runs=20, seed=5)
    assert result.totals()["default"]["to_best_peer"] < 0.5


def test_scores_are_those_of_compare():
    agents, options = ["default:frontier=0", "default"], {"steps": 1000, "runs": 20}
    result = po.suite(agents, "traps", **options)
    curves = po.compare("door", agents, checkpoints=[800], **options).regret_curves[agents[0]]
    first = result.scores[0]
    assert first.mean == pytest.approx(curves[:, 1].mean())
    assert first.stuck == (curves[:, 1] - curves[:, 0] > 2).sum() > 0
    means = result.to_frame()["mean"].to_numpy().reshape(-1, 2)
    totals = result.totals()[agents[0]]
    assert np.log(totals["to_last_agent"]) == pytest.approx(-np.diff(np.log(means)).mean())
    assert totals["to_best_peer"] is None


@pytest.mark.parametrize("group", sorted(GROUPS.keys() - {"sepsis"}))
def test_the_command_runs_each_group(group, capsys):
    arguments = ["suite", group, "--agents", "default", "--steps", "50", "--runs", "1"]
    assert run([*arguments, "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["rows"]) == len(GROUPS[group])
    assert run(arguments) == 0
    assert "stuck runs" in capsys.readouterr().out


def test_the_lake_is_gymnasiums():
    ours, theirs = po.environment("lake"), po.from_gymnasium("FrozenLake-v1")
    assert_allclose(po.solve(ours).values, po.solve(theirs, ours.objective).values[:16], atol=1e-12)


@pytest.mark.parametrize(
    ("name", "gain"),
    [("door", 1), ("lottery", 1 / 3), ("chain", 2 * 0.2 + 10 * 0.8**5), ("lock", 0.7)],
)
def test_gains_have_their_closed_forms(name, gain):
    assert po.solve(po.environment(name), po.AverageReward()).gain == pytest.approx(gain)


def test_bold_play_gives_the_gamblers_value():
    """Staking 4 each time is a ruin problem on 0 to 3, started at 1."""
    assert po.solve(po.environment("gambler")).value == pytest.approx((1 - 1.5) / (1 - 1.5**3))


def test_unreachable_states_leave_the_river_as_it_was():
    padded = po.solve(po.riverswim(unreachable=4))
    assert_allclose(padded.values[:6], po.solve(po.riverswim()).values)
    assert len(padded.values) == 10
