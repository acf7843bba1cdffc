import json
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import posterity as po
from posterity.agents.registry import AGENTS, DEFAULT
from posterity.cli.app import run
from posterity.experiments import leaderboard
from posterity.experiments.suite import Case

SMALL = {"steps": 200, "runs": 8}


@pytest.fixture(autouse=True)
def small(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(leaderboard, "AGENTS", dict.fromkeys(["psrl", "ucrl2", DEFAULT, "oracle"]))
    monkeypatch.setattr(leaderboard, "GROUPS", {"main": [Case("riverswim"), Case("random")]})


def test_ratios_are_to_the_best_baseline_and_the_best_of_all_and_losses_are_kept():
    board = po.leaderboard("ucrl2", **SMALL)
    agents, page = ["ucrl2", "psrl", "default"], board.to_markdown()
    means = [po.compare(env, agents, **SMALL).summary().regret for env in ("riverswim", "random")]
    for rival, among in {"baseline": ["psrl"], "other": ["psrl", "default"]}.items():
        ratios = [own["ucrl2"] / own[among].min() for own in means]
        assert board.to_frame()[f"{rival}_ratio"].tolist() == pytest.approx(ratios)
        overall = board.to_dict()["geometric_mean"][rival]["ratio"]
        assert overall == pytest.approx(stats.gmean(ratios))
        [line] = [line for line in page.splitlines() if line.startswith(f"- {overall:.2f} (")]
        assert f"loses on {np.greater(ratios, 1).sum()}" in line
        assert f"**{max(ratios):.2f} (" in page


def test_the_former_default_has_a_column_but_is_no_baseline(monkeypatch):
    monkeypatch.setattr(leaderboard, "AGENTS", dict.fromkeys(["ucrl2", "pooled-ucb"]))
    board = po.leaderboard("psrl", **SMALL)
    assert board.to_frame().loc[0, ["baseline", "other"]].tolist() == ["ucrl2", "pooled-ucb"]
    assert "| `pooled-ucb` |" in board.to_markdown()


@pytest.mark.parametrize("is_installed", [True, False])
def test_sepsis_has_shorter_runs_and_only_with_its_package(monkeypatch, is_installed):
    monkeypatch.setitem(leaderboard.GROUPS, "sepsis", [Case("lake")])
    monkeypatch.setattr(leaderboard, "icu_sepsis_assets", lambda: is_installed)
    board = po.leaderboard(**SMALL)
    assert board.to_frame()["steps"].tolist() == [200, 200] + [20] * is_installed
    assert ("200 steps (20 on `lake`)" in board.to_markdown()) == is_installed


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
