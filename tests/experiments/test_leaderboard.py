import json
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import posterity as po
from posterity.agents.registry import AGENTS, DEFAULT
from posterity.cli.app import run
from posterity.experiments import leaderboard
from posterity.experiments.suite import GROUPS, Case

SMALL = {"steps": 200, "runs": 8}


@pytest.fixture(autouse=True)
def small(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(leaderboard, "AGENTS", dict.fromkeys(["psrl", "ucrl2", DEFAULT, "oracle"]))
    monkeypatch.setattr(leaderboard, "_GROUPS", ["main"])
    monkeypatch.setitem(GROUPS, "main", [Case("riverswim"), Case("random")])


def test_ratios_are_to_the_best_other_agent_and_losses_are_kept():
    board = po.leaderboard("ucrl2", **SMALL)
    agents = ["ucrl2", "psrl", "default"]
    means = [po.compare(env, agents, **SMALL).summary().regret for env in ("riverswim", "random")]
    ratios = [own["ucrl2"] / own.drop("ucrl2").min() for own in means]
    assert board.to_frame()["ratio"].tolist() == pytest.approx(ratios)
    assert board.to_dict()["geometric_mean"]["ratio"] == pytest.approx(stats.gmean(ratios))
    assert f"loses on {np.greater(ratios, 1).sum()}" in board.to_markdown()
    assert f"**{max(ratios):.2f} (" in board.to_markdown()


def test_an_agent_that_is_not_run_somewhere_is_no_rival_there(monkeypatch):
    monkeypatch.setattr(leaderboard, "_TOO_SLOW", {"random": ("psrl", "default")})
    board = po.leaderboard(**SMALL)
    assert board.to_frame()["best_other"][1] == "ucrl2"
    assert board.to_markdown().count("not run") == 1
    assert np.isfinite([row["ratio"] for row in board.to_dict()["agents"]]).all()


@pytest.mark.slow
def test_the_command_rewrites_only_its_part_of_a_page(capsys, caplog):
    page, line = Path("page.md"), "leaderboard --steps 50 --runs 2 --out runs --page page.md --json"
    page.write_text("mine")
    assert run(line.split()) == 2
    assert not Path("runs").exists()
    page.write_text("mine\n<!-- leaderboard -->\nold\n<!-- end -->\nmine too")
    assert run(line.split()) == 0
    assert json.loads(capsys.readouterr().out)["agent"] == "default"
    text = page.read_text(encoding="utf-8")
    assert text.startswith("mine\n<!-- leaderboard -->\nMean regret")
    assert text.endswith("|\n\n<!-- end -->\nmine too")
    assert run(line.split()) == 0
    assert "Found 12 of 12" in caplog.text
    assert page.read_text(encoding="utf-8") == text


def test_the_published_page_has_every_agent():
    page = (Path(__file__).parents[2] / "docs/leaderboard.md").read_text(encoding="utf-8")
    assert [
        name for name in AGENTS.keys() - {DEFAULT, "oracle"} if f"| `{name}` |" not in page
    ] == []
