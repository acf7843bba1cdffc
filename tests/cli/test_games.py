import inspect
import json
from pathlib import Path

import pandas as pd
import pytest

import posterity as po
from posterity.cli.app import run

ODD = "<b>$x$"
PENALTY = f"""\
state,action_kicker,action_{ODD},next_state,probability,reward_kicker,reward_{ODD},terminated
kick,left,left,over,1,0.6,-0.6,true
kick,left,right,over,1,0.9,-0.9,true
kick,right,left,over,1,0.95,-0.95,true
kick,right,right,over,1,0.7,-0.7,true
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("penalty.csv").write_text(PENALTY)


def printed(capsys, *arguments):
    assert run([*arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_play_gives_what_python_does(capsys):
    document = printed(capsys, "play", "random-game", "--agent", "psrl vs ucrl2", "--steps", "40")
    expected = po.play("random-game", ["psrl", "ucrl2"], steps=40)
    assert document["agents"] == {"0": "psrl", "1": "ucrl2"}
    assert list(document["reward"].values()) == pytest.approx(expected.rewards.mean(axis=0))
    assert list(document["exploitability"].values()) == pytest.approx(expected.exploitability[-1])


def test_a_solved_games_policies_can_be_the_opponents(capsys):
    assert run(["solve", "penalty.csv", "--horizon", "1", "--out", "policies.csv"]) == 0
    capsys.readouterr()
    options = "--horizon", "1", "--opponents", "policies.csv", "--steps", "2000"
    document = printed(capsys, "play", "penalty.csv", *options)
    assert document["exploitability"]["kicker"] == pytest.approx(0, abs=1e-9)
    assert document["reward"]["kicker"] == pytest.approx(0.435 / 0.55, abs=0.01)


@pytest.mark.slow
def test_from_play_to_a_fit_with_reports(capsys):
    play = ["play", "penalty.csv", "--horizon", "1", "--agent", "random", "--out", "run"]
    assert run(play) == run(play) == 0
    assert run([*play, "--seed", "1"]) == 2
    capsys.readouterr()
    Path("left.csv").write_text(f"state,player,action\nkick,kicker,left\nkick,{ODD},left\n")
    options = "--horizon", "1", "--policies", "left.csv", "--draws", "100", "--out", "fit"
    document = printed(capsys, "fit-game", "run/log.csv", *options)
    value, exploitability = document["equilibrium_value"]["kicker"], document["exploitability"]
    assert value["low"] < 0.435 / 0.55 < value["high"]
    assert exploitability["low"] < 0.95 - 0.6 < exploitability["high"]
    assert len(pd.read_csv("fit/policies.csv")) == 4
    for name in ("run", "fit"):
        page = Path(name, "report.html").read_text(encoding="utf-8")
        assert "&lt;b&gt;$x$" in page
        assert ODD not in page


def test_a_thin_log_is_reported_without_numbers(capsys):
    po.play("random-game", "random", steps=30).to_frame().to_csv("log.csv", index=False)
    assert run(["fit-game", "log.csv", "--horizon", "2", "--draws", "100", "--out", "fit"]) == 0
    text = capsys.readouterr().out
    assert "Withheld" in text
    assert "95% interval" not in text + Path("fit/report.html").read_text(encoding="utf-8")


def test_a_users_own_game_and_agent(capsys):
    Path("own_game.py").write_text(
        "import posterity as po\n\ngame = po.coordination()\n\n"
        "class Left:\n    def act(self, state): return 0\n"
        "    def observe(self, *step, **flags): pass\n"
    )
    document = printed(capsys, "play", "own_game.game", "--agent", "own_game.Left", "--steps", "9")
    assert document["policy"]["1"]["hunt"] == {"left": 1}
    assert printed(capsys, "check", "own_game.game")["best-responses"]["holds"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["play", "penalty.csv"], "Give --horizon"),
        (["play", "riverswim"], "has one player"),
        (["play", "socer"], "soccer"),
        (["play", "coordination", "--agent", "psrl vs psrl vs psrl"], "each of the players"),
        (["play", "coordination", "--opponents", "penalty.csv"], "player"),
        (["fit-game", "penalty.csv"], "Give --horizon"),
    ],
)
def test_bad_input(arguments, message, capsys):
    assert run(arguments) == 2
    assert message in capsys.readouterr().err


def test_fit_and_fit_game_share_their_reading_options():
    ones, others = (inspect.signature(function).parameters for function in (po.fit, po.fit_game))
    by_player = {"action", "reward", "actions", "allowed", "prior", "draws"}
    shared = sorted((ones.keys() & others.keys()) - by_player)
    assert len(shared) > 15
    assert [ones[name] for name in shared] == [others[name] for name in shared]
