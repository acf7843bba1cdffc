import importlib
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import posterity as po
from posterity.cli.app import run
from posterity.experiments import provenance, store
from posterity.experiments.ownership import is_users_module
from posterity.experiments.provenance import fingerprint

pytestmark = pytest.mark.usefixtures("project")

GRID = {
    "steps": 60,
    "runs": 5,
    "horizon": 6,
    "environments": ["model.csv", "own.drawn"],
    "agents": ["psrl", "own.Wanderer"],
}


def begun():
    return Path("begun").stat().st_size


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("[!.]*") if file.is_file()}


def edit(file, old, new):
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new))
    sys.modules.pop("own", None)


def break_off(monkeypatch, grid=GRID, at=8):
    with monkeypatch.context() as patch:
        patch.setenv("BREAK_AT", str(at))
        with pytest.raises(RuntimeError, match="broken off"):
            po.run_experiment(grid, out="out")


def test_resuming_makes_only_the_missing_runs_and_gives_the_unbroken_result(monkeypatch):
    break_off(monkeypatch)
    with pytest.raises(po.InputError, match="holds 7 of 20 runs"):  # interpreted ones come first
        po.load_results("out")
    edit("own.py", "LEAN = 0.7", "# A comment changes nothing.\nLEAN = 0.7")
    resumed = po.run_experiment(GRID, out="out", jobs=3)
    assert begun() == 8 + 3 + 2  # and one stored run in each environment, as a check
    unbroken = po.run_experiment(GRID, jobs=1)
    for result in (resumed, po.load_results("out")):
        assert result.curves().equals(unbroken.curves())
        assert result.to_frame().equals(unbroken.to_frame())


def test_a_run_that_was_stopped_part_of_the_way_is_not_kept():
    def failing(rng):
        if threading.current_thread() is not threading.main_thread():
            time.sleep(0.1)  # in run 1, while run 0 is under way
            raise RuntimeError
        return po.riverswim()

    with pytest.raises(RuntimeError):
        po.compare(failing, "psrl", steps=10**8, runs=2, jobs=2, out="out")
    assert contents("out") == {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "old", "new", "change", "difference"),
    [
        ("model.csv", "a,1,2", "a,1,3", {}, "model of model.csv"),
        ("own.py", "LEAN = 0.7", "LEAN = 0.6", {}, "code or options"),
        ("own.py", "random() <", "random() >", {}, "code or options"),
        ("own.py", "[1, 0.5]", "[1, 0.4]", {}, "model of own.drawn"),
        ("own.py", "", "", {"seed": 1}, "seed"),
        ("own.py", "", "", {"checkpoints": 3}, "checkpoints"),
        ("own.py", "", "", {"horizon": 5}, "objective"),
        ("own.py", "", "", {"reward_range": [0, 9]}, "reward_range"),
        ("own.py", "", "", {"environments": ["model.csv"]}, "its environments"),
    ],
)
def test_another_experiment_is_refused(monkeypatch, file, old, new, change, difference):
    break_off(monkeypatch)
    before = contents("out")
    edit(file, old, new)
    with pytest.raises(po.InputError, match=f"differs in .*{difference}"):
        po.run_experiment(GRID | change, out="out")
    assert contents("out") == before


def test_a_file_that_a_users_function_reads_counts_too(monkeypatch):
    grid = GRID | {"environments": ["own.from_file"]}
    break_off(monkeypatch, grid, at=2)
    edit("model.csv", "a,1,2", "a,1,3")
    with pytest.raises(po.InputError, match="differs in the model"):
        po.run_experiment(grid, out="out")


class Reader:
    """An agent that takes the action that a file names, or with none a random one."""

    def __init__(self):
        self.action = Path("action.txt").read_text()

    def act(self, state):
        return int(self.action or np.random.default_rng().integers(2))

    def observe(self, *step, **flags):
        pass


def test_a_file_that_a_users_agent_reads_counts_too():
    settings = {"steps": 200, "runs": 2, "jobs": 1, "out": "out"}
    Path("action.txt").write_text("0")
    first = po.compare("riverswim", Reader, **settings)
    assert po.compare("riverswim", Reader, **settings).curves().equals(first.curves())
    Path("action.txt").write_text("1")
    with pytest.raises(po.InputError, match=r"depend on .*action\.txt, which has changed"):
        po.compare("riverswim", Reader, **settings)
    assert (
        not po.compare("riverswim", Reader, **settings, force=True).curves().equals(first.curves())
    )


def test_what_is_in_no_file_is_checked_by_repeating(monkeypatch):
    class Told(Reader):
        def __init__(self):
            self.action = os.getenv("ACTION")

    monkeypatch.setenv("ACTION", "0")
    po.compare("riverswim", Told, steps=200, runs=2, jobs=1, out="out")
    monkeypatch.setenv("ACTION", "1")
    with pytest.raises(po.InputError, match=r"runs of Told .* come out differently"):
        po.compare("riverswim", Told, steps=200, runs=2, jobs=1, out="out")


def test_an_agent_that_never_repeats_keeps_its_runs(caplog):
    settings = {"steps": 200, "runs": 2, "jobs": 1, "out": "out"}
    Path("action.txt").write_text("")
    first = po.compare("riverswim", Reader, **settings)
    assert po.compare("riverswim", Reader, **settings, force=True).curves().equals(first.curves())
    assert "cannot be checked" in caplog.text


def test_only_a_users_own_code_is_checked_by_repeating():
    assert not provenance.has_users_code((po.riverswim(), po.glucose(), po.recipe("psrl")))
    assert provenance.has_users_code(po.recipe("psrl", exploration=lambda t: 1 / t))


def test_other_results_stay_out_of_an_unfinished_folder(monkeypatch):
    break_off(monkeypatch)
    with pytest.raises(po.InputError, match="another folder"):
        po.compare("riverswim", "psrl", steps=5, runs=1).save("out")


def test_a_false_start_leaves_the_folder_free(monkeypatch):
    break_off(monkeypatch, GRID | {"agents": ["own.Wanderer"]}, at=1)
    assert contents("out") == {}


@pytest.mark.slow
def test_other_versions_may_report_runs_but_never_add_to_them(monkeypatch):
    break_off(monkeypatch)
    finished = po.compare("riverswim", "psrl", steps=20, runs=2, out="whole")
    monkeypatch.setitem(provenance.versions(), "numpy", "0.1")
    with pytest.raises(po.InputError, match=f"numpy 0.1 in place of {np.__version__}"):
        po.run_experiment(GRID, out="out")
    again = po.compare("riverswim", "psrl", steps=20, runs=2, out="whole")
    assert again.to_dict() == finished.to_dict() == po.load_results("whole").to_dict()


def test_another_posterity_goes_on_only_if_it_makes_the_same_runs(monkeypatch):
    break_off(monkeypatch)
    before = contents("out")
    monkeypatch.setitem(provenance.versions(), "posterity", "9.0")
    with monkeypatch.context() as patch:
        patch.setattr("posterity.agents.problem._ENVIRONMENT", 7)  # another random stream
        with pytest.raises(po.InputError, match=r"come out differently.*posterity 9\.0"):
            po.run_experiment(GRID, out="out")
    assert contents("out") == before
    assert po.run_experiment(GRID, out="out").curves().equals(po.run_experiment(GRID).curves())


@pytest.mark.slow
def test_scikit_learn_counts_only_with_continuous_states(monkeypatch):
    class Still:
        def act(self, states):
            return np.zeros(len(states), int)

        def observe(self, *step, **flags):
            pass

    break_off(monkeypatch)
    po.compare("glucose", Still, steps=2, runs=1, out="cohort")
    next(Path("cohort/finished-runs").iterdir()).unlink()
    monkeypatch.setitem(provenance.versions(), "scikit-learn", "0.1")
    assert len(po.run_experiment(GRID, out="out")) == 2
    with pytest.raises(po.InputError, match=r"scikit-learn 0\.1 in place of"):
        po.compare("glucose", Still, steps=2, runs=1, out="cohort")


def test_a_fingerprint_survives_moving_a_class_and_renaming_an_attribute(monkeypatch):
    model, prior = po.riverswim(), po.Dirichlet(2.0)
    before = fingerprint((model, prior))
    for cls in (po.MDP, po.Dirichlet):
        monkeypatch.setattr(cls, "__module__", "posterity.elsewhere")
    vars(model)["note"] = "new"
    renamed = {f"_{name}": value for name, value in vars(prior).items()}
    vars(prior).clear()
    vars(prior).update(renamed)
    assert fingerprint((model, prior)) == before != fingerprint((model, po.Dirichlet(3.0)))


def test_damaged_and_stray_chunks_are_named(monkeypatch):
    break_off(monkeypatch)
    shutil.move("out", "other")
    break_off(monkeypatch, GRID | {"seed": 1}, at=10)
    stray = Path(shutil.copy(next(Path("other/finished-runs").iterdir()), "out/finished-runs"))
    with pytest.raises(po.InputError, match=f"{stray.name} comes from another"):
        po.run_experiment(GRID | {"seed": 1}, out="out")
    stray.write_bytes(stray.read_bytes()[:100])
    with pytest.raises(po.InputError, match=f"{stray.name}. Delete it"):
        po.load_results("out")
    Path("out/experiment.json").write_text("[]")
    with pytest.raises(po.InputError, match="damaged"):
        po.load_results("out")


def test_a_full_disk_stops_the_work(monkeypatch):
    def full(*_):
        raise po.InputError("No space left on device")

    monkeypatch.setattr(store, "write_archive", full)
    monkeypatch.setattr(store, "_LEAST_SECONDS", 0.01)
    with pytest.raises(po.InputError, match="No space"):
        po.run_experiment(GRID | {"runs": 10_000}, out="out")
    assert begun() < 5000


@pytest.mark.slow
def test_a_killed_command_resumes_and_two_at_once_share_the_work(capsys):
    """Fingerprints must agree between processes, here with a parametric prior among the agents."""
    edit("own.py", "self.has_begun = True", "self.has_begun = not __import__('time').sleep(0.1)")
    agents = "own.Wanderer,psrl:prior=toy"
    line = f"compare toy --horizon 4 --steps 40 --runs 30 --json --agents {agents}".split()
    command = [sys.executable, "-m", "posterity", *line, "--out", "out"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as first:
        while not list(Path("out").glob("finished-runs/*.npz")):
            assert first.poll() is None
            time.sleep(0.02)
        first.kill()
    done, _ = store.RunStore.read("out").progress()
    assert 0 < done < 30
    Path("begun").unlink()
    rivals = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    printed = [rival.communicate()[0] for rival in rivals]
    assert begun() == 30 - done + 2  # each command repeats one stored run, to check it
    assert run(line) == 0
    assert printed == [capsys.readouterr().out] * 2


def test_a_fingerprint_ignores_what_was_only_worked_out():
    used, cycle = po.riverswim(40), []
    po.solve(used), used.reward_range
    cycle.append(cycle)
    assert fingerprint((used, cycle)) == fingerprint((po.riverswim(40), cycle))
    assert len({fingerprint(x) for x in (1, 1.0, "1", [1], [[1]], (1,), {1}, np.ones(1))}) == 8


def test_an_attribute_is_not_taken_for_a_global_of_its_name():
    def made(rng):
        namespace = {"rng": rng, "__name__": "__main__"}
        exec("def act(self): return self.rng", namespace)
        return fingerprint(namespace["act"])

    assert made(1) == made(2)


def test_a_library_that_was_installed_on_pythonpath_is_not_the_users_code(monkeypatch):
    """Sent to Dask's workers by value, a library's compiled parts would fail there."""
    for name in ("library/__init__.py", "library/part.py", "library-1.dist-info/RECORD"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("library/part.py,,\n" if name.endswith("RECORD") else "")
    monkeypatch.syspath_prepend(Path.cwd())
    for name in ("library", "library.part", "own"):
        monkeypatch.setitem(sys.modules, name, importlib.import_module(name))
        assert is_users_module(name) == (name == "own")
