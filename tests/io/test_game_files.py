import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import posterity as po
from posterity.cli.app import run
from posterity.io.sources import resolve_game

# The Big Match: the row player may stop the game, and then wins for ever or never.
ROWS = """state,action_row,action_column,next_state,probability,reward_row,reward_column,terminated
open,wait,left,open,1,1,-1,false
open,wait,right,open,1,0,0,false
open,stop,left,open,1,0,0,true
open,stop,right,won,1,1,-1,false
won,wait,left,won,0.25,4,-4,false
won,wait,left,won,0.75,0,0,false
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("match.csv").write_text(ROWS)


def solved(capsys, *arguments):
    assert run(["solve", *arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_a_table(capsys):
    document = solved(capsys, "match.csv", "--discount", ".9", "--start", "WON")
    assert document["kind"] == "zero-sum"
    assert document["values"]["row"] == pytest.approx({"open": 5, "won": 10})
    assert document["value"] == pytest.approx({"row": 10, "column": -10})
    assert document["policy"]["row"]["open"] == pytest.approx({"wait": 10 / 11, "stop": 1 / 11})
    assert document["exploitability"] < 1e-12


def test_a_table_as_a_spreadsheet_saves_it(capsys):
    header, body = ROWS.replace(",", ";").replace(".", ",").split("\n", 1)
    header = header.replace("action_", "Action ").replace("reward_row", "REWARD ROW")
    Path("messy.csv").write_text(f"The Big Match\n\n{header}\n\n{body}")
    clean = solved(capsys, "match.csv", "--horizon", "3")
    assert solved(capsys, "messy.csv", "--horizon", "3") == clean


def test_a_frame_and_parquet(capsys):
    import polars as pl

    pl.read_csv("match.csv").write_parquet("match.parquet")
    found = po.solve(po.read_game(pd.read_csv("match.csv")), po.Discounted(0.9))
    assert solved(capsys, "match.parquet", "--discount", ".9") == found.to_dict()


def test_arrays(capsys):
    game = po.random_game()
    np.savez("game.npz", transitions=game.transitions, rewards=game.rewards)
    document = solved(capsys, "game.npz", "--discount", ".95")
    assert list(document["value"].values()) == pytest.approx(po.solve(game).value)
    assert solved(capsys, "random-game")["value"] == pytest.approx(document["value"])


def test_printing_and_out(capsys):
    assert run(["solve", "match.csv", "--discount", ".9", "--out", "policy.csv"]) == 0
    assert "wait (0.909), stop (0.0909)" in capsys.readouterr().out
    totals = pd.read_csv("policy.csv").groupby(["state", "player"]).probability.sum()
    assert totals.tolist() == pytest.approx([1] * 4)


@pytest.mark.parametrize(
    ("text", "objective", "message"),
    [
        (
            ROWS.replace("open,wait,right,open,1,0,0,false\n", ""),
            "--horizon=2",
            "('wait', 'right')",
        ),
        (ROWS.replace("reward_column", "cost"), "--horizon=2", "no column 'reward_column'"),
        (ROWS.replace("0.25", "0.2"), "--horizon=2", "sum to 0.95"),
        (ROWS, "--average", "a discount or a horizon"),
    ],
)
def test_bad_tables(capsys, text, objective, message):
    Path("bad.csv").write_text(text)
    assert run(["solve", "bad.csv", objective]) == 2
    assert message in capsys.readouterr().err


def test_arrays_are_read_once(capsys, monkeypatch):
    game, read, calls = po.random_game(), np.lib.format.read_array, []
    np.savez("game.npz", transitions=game.transitions, rewards=game.rewards)
    monkeypatch.setattr(np.lib.format, "read_array", lambda entry: calls.append(1) or read(entry))
    solved(capsys, "game.npz", "--discount", ".95")
    assert len(calls) == 2


@pytest.mark.parametrize("source", ["match.csv", "soccer", "random-game:players=3"])
def test_a_written_game_is_read_whole(source):
    game = resolve_game(source)
    po.write_model(game, "saved.npz")
    again = resolve_game("saved.npz")
    assert abs(again.matrix - game.matrix).max() < 1e-15
    for name in ("payoffs", "start"):
        np.testing.assert_allclose(getattr(again, name), getattr(game, name))
    assert (again.space.allowed == game.space.allowed).all()
    for name in ("states", "players", "actions", "objective"):
        assert repr(getattr(again, name)) == repr(getattr(game, name))
    with pytest.raises(po.InputError, match="game"):
        po.read_model("saved.npz")


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (po.to_gymnasium, "Gymnasium has one player"),
        (lambda game: po.simulate_log(game, [[0, 0]] * 2, subjects=1, steps=1), "use play"),
        (lambda game: po.environment("soccer"), "po.soccer"),
        (lambda game: po.play(game.mdp()), "one player"),
    ],
)
def test_what_is_for_one_player_refuses_a_game_with_the_reason(attempt, message):
    with pytest.raises(po.InputError, match=message):
        attempt(po.coordination())
