"""Files that version 0.1.0 wrote still open, hold what they held, and can be gone on with."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from released import uses
from released.command_line import posterity

import posterity as po

FILES = Path(__file__).with_name("files")
EXPECTED = json.loads((FILES / "expected.json").read_text())
RUNS = {"compare": uses.compare, "experiment": uses.experiment}


@pytest.fixture(autouse=True)
def _among_copies(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FILES, tmp_path / "files"))
    shutil.unpack_archive("studies.zip")


def assert_same(found, expected, where="it"):
    """Up to rounding. A document may have gained keys."""
    if where == "it":
        found = uses.plain(found)
    if isinstance(expected, dict):
        for key, part in expected.items():
            assert key in found, f"{where} lacks {key}"
            assert_same(found[key], part, f"{where}[{key!r}]")
    elif isinstance(expected, list):
        assert len(found) == len(expected), where
        for index, part in enumerate(expected):
            assert_same(found[index], part, f"{where}[{index}]")
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=1e-7, abs=1e-10), where
    else:
        assert found == expected, where


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("[!.]*") if file.is_file()}


@pytest.mark.parametrize("name", EXPECTED["models"])
def test_a_model_is_read_solved_and_saved_again(name):
    assert_same(uses.model(f"models/{name}"), EXPECTED["models"][name])
    po.write_model(po.read_model(f"models/{name}"), "again.npz")
    assert_same(uses.model("again.npz"), EXPECTED["models"][name])


@pytest.mark.parametrize("name", EXPECTED["games"])
def test_a_game_is_read_and_solved(name):
    assert_same(uses.game(f"games/{name}"), EXPECTED["games"][name])


@pytest.mark.parametrize("name", EXPECTED["agents"])
def test_an_agent_holds_what_it_learned(name):
    agent = po.load_agent(f"agents/{name}.npz", **uses.code_for(name))
    assert_same(uses.agent_holds(agent, name), EXPECTED["agents"][name]["holds"])


@pytest.mark.parametrize("name", EXPECTED["agents"])
def test_an_agent_goes_on_as_it_would_have_and_can_be_saved_again(name):
    agent = po.load_agent(f"agents/{name}.npz", **uses.code_for(name))
    agent.save("again.npz")
    for resumed in (agent, po.load_agent("again.npz", **uses.code_for(name))):
        assert uses.agent_goes_on(resumed, name) == EXPECTED["agents"][name]["goes on"]


@pytest.mark.parametrize("name", RUNS)
def test_finished_runs_are_loaded_and_reported(name):
    folder = f"runs/{name}-finished"
    assert_same(uses.results(po.load_results(folder)), EXPECTED["runs"][name])
    posterity(f"report {folder} --out again")
    for table in Path(folder).glob("*.csv"):
        pd.testing.assert_frame_equal(pd.read_csv(Path("again", table.name)), pd.read_csv(table))


@pytest.mark.parametrize("name", RUNS)
def test_repeating_a_finished_call_finds_its_runs(name):
    folder = f"runs/{name}-finished"
    before = contents(f"{folder}/finished-runs")
    assert_same(uses.results(RUNS[name](folder)), EXPECTED["runs"][name])
    assert contents(f"{folder}/finished-runs") == before


@pytest.mark.parametrize("name", RUNS)
def test_unfinished_runs_are_counted_and_other_versions_leave_them_alone(name):
    folder = Path(f"runs/{name}-unfinished")
    with pytest.raises(po.InputError, match=r"holds (3 of 6|6 of 12) runs"):
        po.load_results(folder)
    mark_as_made_by(folder, stored_versions(folder) | {"numpy": "0.1"})
    before = contents(folder)
    with pytest.raises(po.InputError, match="versions"):
        RUNS[name](folder)
    assert contents(folder) == before


@pytest.mark.parametrize("name", RUNS)
def test_unfinished_runs_resume_to_the_unbroken_result(name):
    """The folder is marked with the libraries that are installed, but keeps its own posterity."""
    folder = Path(f"runs/{name}-unfinished")
    po.compare("riverswim:states=3", ["psrl"], steps=5, runs=1, out="now")
    released = {"posterity": stored_versions(folder)["posterity"]}
    mark_as_made_by(folder, stored_versions(Path("now")) | released)
    before = contents(folder / "finished-runs")
    assert_same(uses.results(RUNS[name](folder)), EXPECTED["runs"][name])
    assert before.items() < contents(folder / "finished-runs").items()


@pytest.mark.parametrize("changed", ["model", "agent"])
def test_another_model_or_agent_under_the_same_name_does_not_take_the_runs(changed):
    grid = Path("runs/grid.toml")
    old = 'name = "psrl"' if changed == "agent" else "options = { states = 3, actions = 2 }"
    new = {
        "agent": 'name = "tsde"\nlabel = "psrl"',
        "model": 'options = { states = 4, actions = 2 }\nlabel = "random:states=3,actions=2"',
    }[changed]
    grid.write_text(grid.read_text().replace(old, new))
    folder = Path("runs/experiment-finished")
    before = contents(folder / "finished-runs")
    with pytest.raises(po.InputError, match="come out differently"):
        uses.experiment(folder)
    assert contents(folder / "finished-runs") == before


def stored_versions(folder):
    return json.loads((folder / "experiment.json").read_text())["versions"]


def mark_as_made_by(folder, versions):
    index = folder / "experiment.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"versions": versions}))
    for chunk in folder.glob("finished-runs/*.npz"):
        with np.load(chunk) as archive:
            arrays = dict(archive)
        header = json.loads(arrays["posterity.json"].tobytes())
        header["document"]["origin"]["versions"] = versions
        arrays["posterity.json"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
        np.savez(chunk, **arrays)


def assert_same_fit(found, expected):
    """The intervals have another method now, and are narrower. All else is as it was."""
    of_the_method = {"headline", "method", "more_data", "own_policy", "current", "learned", "gain"}
    assert_same(found, {key: expected[key] for key in expected.keys() - of_the_method})
    assert found["current"]["estimate"] == pytest.approx(expected["current"]["estimate"])
    for name in ("current", "learned", "gain"):
        now, before = found[name], expected[name]
        assert now["estimate"] == pytest.approx(before["estimate"], abs=0.01)
        assert before["low"] < now["low"] < before["estimate"] < now["high"] < before["high"]


def value_in_the_logs_own_model(policy):
    log = pd.read_csv("fit/log.csv")
    taken = log[log["action"] == log["state"].map(policy)]
    moves = pd.crosstab(taken["state"], taken["next_state"], normalize="index")
    moves = moves.reindex(columns=moves.index, fill_value=0)
    rewards = taken.groupby("state")["reward"].mean()
    values = pd.Series(np.linalg.solve(np.eye(len(moves)) - 0.8 * moves, rewards), moves.index)
    return values[log["state"][log["time"] == 0]].mean()


def test_the_policy_that_a_fit_wrote_is_read_back():
    found, expected = json.loads(posterity(EXPECTED["fit"]["line"])), EXPECTED["fit"]["document"]
    assert_same_fit(found, expected)
    own, written = found["own_policy"], pd.read_csv("fit/out/policy.csv", index_col="state")
    assert own["verdict"] == expected["own_policy"]["verdict"]
    assert own["value"]["estimate"] == pytest.approx(found["learned"]["estimate"])
    value = value_in_the_logs_own_model(written["action"])
    assert own["value"]["estimate"] == pytest.approx(value, abs=0.01)


def test_repeating_a_fit_may_write_over_its_own_folder():
    before = json.loads(Path("fit/out/result.json").read_text())
    del before["posterity"]
    posterity("fit fit/log.csv --discount 0.8 --draws 0 --out fit/out")
    after = json.loads(Path("fit/out/result.json").read_text())
    assert "input_checksums" in after["settings"]
    assert_same_fit(after, before)


def test_a_fit_of_another_log_of_the_same_name_leaves_the_folder_alone():
    log, before = pd.read_csv("fit/log.csv"), contents("fit/out")
    log.assign(reward=log["reward"] + 1).to_csv("fit/log.csv", index=False)
    with pytest.raises(AssertionError, match="status 2"):
        posterity("fit fit/log.csv --discount 0.8 --draws 0 --out fit/out")
    assert contents("fit/out") == before


@pytest.mark.parametrize("name", EXPECTED["studies"])
def test_a_study_holds_its_design_decisions_and_outcomes(name):
    held = EXPECTED["studies"][name]["holds"]
    assert_same(uses.study_holds(po.Study(f"studies/{name}.db")), held)
    assert json.loads(posterity(f"study audit studies/{name}.db --json"))["passed"]
    posterity(f"study export studies/{name}.db --out export.csv")
    assert pd.read_csv("export.csv")["action"].tolist() == held["export"]["action"]


@pytest.mark.parametrize("name", EXPECTED["studies"])
def test_a_study_goes_on_as_it_would_have(name):
    study = po.Study(f"studies/{name}.db")
    assert_same(uses.study_goes_on(study, name), EXPECTED["studies"][name]["goes on"])
