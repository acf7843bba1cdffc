"""Swept options, their plots, and the table for a paper."""

import json
import shutil
import subprocess
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import posterity as po
from posterity.cli.app import run

GRID = {
    "steps": 300,
    "runs": 8,
    "environments": [{"name": "riverswim", "options": {"states": [3, 4, 8]}}],
    "agents": ["psrl", {"name": "ucrl2", "options": {"delta": [0.5, 0.001], "radius": "osband"}}],
}
AWKWARD = [r"a_b^{c} \input{x} $&#%~", "[1]", "*<>|\"`--''\nend"]


@pytest.fixture(scope="module")
def results():
    return po.run_experiment(GRID)


class Stubborn:
    def __init__(self, run=0, steps=0):
        self.action = run

    def act(self, state):
        return self.action

    def observe(self, *step, **flags):
        pass


def test_swept_options_are_columns(results):
    summary = results.summary()
    assert list(summary)[:3] == ["states", "delta", "regret"]
    assert summary["states"].tolist() == [3] * 3 + [4] * 3 + [8] * 3
    np.testing.assert_equal(summary["delta"].to_numpy(), [np.nan, 0.5, 0.001] * 3)
    runs = results.to_frame().query("states == 4 and delta == 0.001")["regret"]
    expected = results["riverswim:states=4"].regret["ucrl2:delta=0.001,radius=osband"]
    np.testing.assert_equal(runs.to_numpy(), expected)
    assert {"states", "delta"} <= set(results.curves()) & set(results.iqm())


def test_agents_of_one_algorithm_show_their_differences_and_defaults():
    result = po.compare("riverswim", ["ucrl2", "ucrl2:delta=0.5", "psrl"], steps=10, runs=1)
    np.testing.assert_equal(result.summary()["delta"].to_numpy(), [0.05, 0.5, np.nan])


def test_an_option_never_takes_another_column():
    agents = {"a": Stubborn, "b": partial(Stubborn, run=1)}
    runs = po.compare("riverswim", agents, steps=10, runs=2).to_frame()
    assert (runs["agent_run"].tolist(), runs["run"].tolist()) == ([0, 0, 1, 1], [0, 1, 0, 1])
    own = {"name": f"{__name__}.Stubborn", "options": {"steps": [1, 2]}}
    grid = {"environments": ["riverswim"], "agents": [own], "steps": [5, 9], "runs": 1}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("posterity.io.sources.imported", lambda *_: Stubborn)
        summary = po.run_experiment(grid).summary()
    assert summary[["steps", "agent_steps"]].to_numpy().tolist() == [[5, 1], [5, 2], [9, 1], [9, 2]]


def test_sensitivity_has_a_line_for_the_sweep_and_a_level_for_the_others(results):
    level, line = results.plot_sensitivity("delta").axes[1].lines
    means = results.summary().loc["riverswim:states=4", "regret"].to_numpy()
    assert level.get_ydata() == pytest.approx([means[0]] * 2)
    assert line.get_xydata() == pytest.approx(np.array([[0.001, means[2]], [0.5, means[1]]]))
    with pytest.raises(po.InputError, match="Choose from: states, delta"):
        results.plot_sensitivity("radius")


def test_scaling_gives_the_slope():
    """Random actions lose the same at every step."""
    blind = {"name": "random", "label": "it"}
    grid = {"environments": ["bandit:seed=1"], "agents": [blind], "steps": [1000, 10_000, 100_000]}
    (axes,) = po.run_experiment(grid | {"runs": 4}).plot_scaling("steps").axes
    assert axes.get_legend().texts[0].get_text() == "it, slope 1.00"
    assert (axes.get_xscale(), axes.get_yscale()) == ("log", "log")


@pytest.mark.slow
def test_the_command_stores_the_sweep_and_reports_on_it(results, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    po.run_experiment(GRID, out="out")
    assert po.load_results("out").summary().equals(results.summary())
    line = "report out --threshold 0.5 --baseline psrl"
    assert run([*line.split(), "--json", "--out", "paper"]) == 0
    document = json.loads(capsys.readouterr().out)
    assert [len(document[key]) for key in ("tests", "aggregate", "time_to_learn")] == [6, 3, 9]
    assert len(pd.read_csv("paper/time-to-learn.csv")) == 9
    for name in ("sensitivity-delta", "scaling-states", "scaling-states-time-to-learn"):
        assert Path(f"paper/{name}.pdf").exists()
    assert run(line.split()) == 0
    assert "corrected for 6 tests" in capsys.readouterr().out
    assert run(["report", "out", "--latex", "--measure", "reward"]) == 0
    assert capsys.readouterr().out == results.by("reward").to_latex()


def test_a_users_table_in_a_folder_of_the_first_release_is_kept(tmp_path):
    folder = tmp_path / "old"
    shutil.copytree(Path(__file__).parents[1] / "released/files/runs/compare-finished", folder)
    (folder / "table.tex").write_text("mine")
    with pytest.raises(po.InputError, match=r"table\.tex"):
        po.load_results(folder).save(folder)


def made_up(names):
    noise = np.random.default_rng(0).normal(size=(3, 30, 1))
    totals = (noise - noise.mean(axis=1, keepdims=True)) + np.reshape([5, 5.1, 2000], (3, 1, 1))
    curves = dict(zip(names, totals, strict=True))
    return po.Comparison("x_1", po.Horizon(1), 0, np.array([1]), curves, curves, None, None)


def test_the_table_marks_the_best_and_its_rivals():
    result = made_up("abc")
    first, second, third = result.to_latex().splitlines()[-5:-2]
    assert first == rf"a & $\mathbf{{5.00}} \pm {result.summary().regret_se['a']:.2f}$ \\"
    assert second.startswith(r"b & $\underline{5.10} \pm")
    assert third.startswith(r"c & $2{,}000.00 \pm")
    assert r"c & $\mathbf{2{,}000.00}" in result.by("reward").to_latex()


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="no LaTeX")
def test_names_stay_text_in_latex(tmp_path):
    table = made_up(AWKWARD).to_latex()
    opening = r"\documentclass{article}\usepackage{booktabs}\begin{document}\ttfamily"
    (tmp_path / "paper.tex").write_text(f"{opening}\n{table}\\end{{document}}")
    call = partial(subprocess.run, cwd=tmp_path, check=True, capture_output=True, text=True)
    call(["pdflatex", "-halt-on-error", "-interaction=batchmode", "paper.tex"])
    printed = call(["pdftotext", "-layout", "paper.pdf", "-"]).stdout
    assert [
        part for part in ("b^{c}", "input{x}", "$&#%~", "[1]", "--") if part not in printed
    ] == []


def test_names_are_escaped():
    assert (
        r"a\_b\textasciicircum{}\{c\} \textbackslash{}input\{x\} \$" in made_up(AWKWARD).to_latex()
    )
