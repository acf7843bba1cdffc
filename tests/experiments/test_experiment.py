import json
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import posterity as po
from posterity.cli.app import run

pytestmark = pytest.mark.usefixtures("project")

GRID = """
steps = 100
runs = 3
seed = 5
horizon = 10

[[environments]]
name = "riverswim"
options = { states = [3, 4] }
horizon = [5, 10]

[[environments]]
name = "model.csv"
start = "b"

[[environments]]
name = "own.model"
label = "mine"
options = { slip = 0.3 }
steps = 50

[[agents]]
name = "psrl"
options = { concentration = [0.5, 2] }

[[agents]]
name = "own.Wanderer"
options = { offset = 1 }
"""
SMALL = {"steps": 20, "runs": 2, "environments": ["riverswim"], "agents": ["psrl"]}


def test_each_point_of_the_grid_is_the_comparison_that_it_names(project, monkeypatch):
    Path("grid.toml").write_text(GRID, encoding="utf-8-sig")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")  # files and modules are found beside the experiment
    result = po.run_experiment("../grid.toml")
    own = sys.modules["own"]
    agents = {f"psrl:concentration={c}": po.recipe("psrl", concentration=c) for c in (0.5, 2)}
    agents["own.Wanderer:offset=1"] = partial(own.Wanderer, offset=1)
    cases = {
        f"riverswim:states={states} (horizon {horizon})": (po.riverswim(states), horizon, 100)
        for states in (3, 4)
        for horizon in (5, 10)
    }
    cases["model.csv"] = po.read_model(project / "model.csv", start="b"), 10, 100
    cases["mine"] = own.model(0.3), 10, 50
    assert list(result) == list(cases)
    for name, (model, horizon, steps) in cases.items():
        expected = po.compare(model, agents, po.Horizon(horizon), steps=steps, runs=3, seed=5)
        pd.testing.assert_frame_equal(result[name].curves(), expected.curves(), check_exact=True)
        assert (
            result.summary()
            .drop(columns=["states", "horizon"])
            .loc[name]
            .equals(expected.summary())
        )


@pytest.mark.slow
def test_stored_results_are_reported_without_the_model_or_the_agents(capsys):
    Path("grid.toml").write_text(GRID)
    assert run(["run", "grid.toml", "--out", "out", "--json"]) == 0
    first = capsys.readouterr().out
    for name in ("grid.toml", "own.py", "model.csv", "begun", "out/curves.png"):
        Path(name).unlink()
    for out in ("out", "copy"):
        assert run(["report", "out", "--json", "--out", out]) == 0
        assert capsys.readouterr().out == first
        assert Path(out, "curves.png").exists()
    assert not Path("begun").exists()
    runs = pd.read_csv("copy/runs.csv").groupby(["environment", "agent"]).regret.mean()
    stored = json.loads(first)["environments"]["mine"]["agents"]["psrl:concentration=2"]
    assert runs["mine", "psrl:concentration=2"] == pytest.approx(stored["regret"]["mean"])
    assert len(po.load_results("out").plot().axes) == 6


def test_an_environments_objective_overrides_another_kind():
    entry = {"name": "riverswim", "average": True}
    result = po.run_experiment(SMALL | {"horizon": 3, "environments": [entry, "deepsea"]})
    assert [one.objective for one in result.values()] == [po.AverageReward(), po.Horizon(3)]


@pytest.mark.slow
def test_regret_may_be_withheld_in_one_environment_alone():
    unknown = {"name": "Blackjack-v1", "horizon": 3, "reward_range": [-1, 1]}
    grid = SMALL | {"environments": ["riverswim", unknown], "agents": ["ucrl2"]}
    po.run_experiment(grid, out="out")
    result = po.load_results("out")
    assert np.isnan(result.summary().regret).tolist() == [False, True]
    assert "unknown" in result["Blackjack-v1"].regret_withheld


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"step": 5}, "no setting 'step'"),
        ({"format": 2}, "Upgrade"),
        ({"agents": []}, "List the agents"),
        ({"agents": [3]}, r"agents\[1\] must be a table"),
        ({"agents": ["psrl", "psrl"]}, "Two agents"),
        ({"agents": [{"name": "ucrl2", "delta": 0.1}]}, "options = "),
        ({"agents": [{"name": "ucrl2", "options": {"delta": [0.1, 2]}}]}, "In ucrl2:delta=2"),
        ({"agents": [{"name": "ucrl2", "options": {"delta": []}}]}, "empty list"),
        ({"agents": ["own.Absent"]}, "Cannot import"),
        ({"agents": ["own.Wanderer:colour=red"]}, "colour"),
        ({"environments": ["own.LEAN"]}, "Expected an MDP"),
        ({"environments": ["absent.csv"]}, "Cannot read"),
        ({"environments": ["riverswim", "model.csv"]}, "In model.csv.*horizon, discount"),
        ({"environments": [{"name": "random", "start": 1}]}, "one fixed model"),
        ({"horizon": 3, "average": True}, "only one"),
        ({"average": "false"}, "true or false"),
        ({"horizon": list(range(1, 200)), "steps": list(range(1, 200))}, "over the limit"),
    ],
)
def test_a_fault_is_named_before_anything_runs(change, message):
    with pytest.raises(po.InputError, match=message):
        po.run_experiment(SMALL | change, out="out")
    assert not Path("out").exists()


def test_a_file_that_is_not_toml():
    with pytest.raises(po.InputError, match=r"not TOML.*line 1"):
        po.run_experiment("model.csv")
