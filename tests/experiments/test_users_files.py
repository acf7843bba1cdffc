"""Each change here leaves the repeated run alike, so only the record of files can see it."""

import contextlib
import json
import logging
import os
import shutil
import sqlite3
import sys
from pathlib import Path

import numpy as np
import pytest

import posterity as po
from posterity.experiments import users_files

AGENT = """
import functools, importlib, os, sqlite3, time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import posterity as po
{top}

def read():
    return Path("data", "rates" + os.extsep + "txt").read_text()  # no text names the file

cached = functools.cache(read)

def river(rng):
    if rng.random() > 0.5:  # not in run 0
        read()
    return po.riverswim(3)

class Agent:
    def __init__(self):
        {made}

    def act(self, state):
        {acting}
        return 1

    def observe(self, *step, **flags):
        pass
"""
MODULES = "reader", "helper", "deeper", "folder", "folder.part"


@pytest.fixture(autouse=True)
def files(project):
    for folder in ("data", "folder"):
        Path(folder).mkdir()
    Path("data/rates.txt").write_text("1")
    Path("deeper.py").write_text("RATE = 1")
    Path("folder/part.py").write_text("RATE = 1")
    Path("helper.py").write_text(
        "import pathlib\nfrom deeper import RATE\n"
        "TABLE = pathlib.Path('data/rates.txt').read_text()"
    )
    yield
    forget()


def forget():
    for name in MODULES:
        sys.modules.pop(name, None)


def write(top="", made="pass", acting="pass"):
    Path("reader.py").write_text(AGENT.format(top=top, made=made, acting=acting))


def run(environment="riverswim", agent="reader.Agent", runs=2, **options):
    """As a new process would."""
    forget()
    grid = {"environments": [environment], "agents": [agent], "steps": 5, "runs": runs}
    return po.run_experiment(grid, out="out", **{"jobs": 1} | options)


def change(file):
    Path(file).write_text(Path(file).read_text() + "0")


@pytest.mark.parametrize(
    ("code", "file", "named"),
    [
        ({"acting": "read()"}, "data/rates.txt", "rates.txt"),
        ({"made": "cached()"}, "data/rates.txt", "rates.txt"),
        ({"made": "ThreadPoolExecutor().submit(read).result()"}, "data/rates.txt", "rates.txt"),
        ({"acting": "import deeper"}, "deeper.py", "deeper.py"),
        ({"acting": "importlib.import_module('helper')"}, "deeper.py", "deeper.py"),
        ({"top": "import deeper", "acting": "import deeper as d"}, "deeper.py", "deeper.py"),
        ({"top": "import folder.part", "acting": "folder.part.RATE"}, "folder/part.py", "part.py"),
        ({"top": "import helper", "acting": "helper.RATE"}, "deeper.py", "agents' code"),
        ({"top": "import helper", "acting": "helper.TABLE"}, "data/rates.txt", "agents' code"),
        ({"acting": "from helper import TABLE"}, "data/rates.txt", "agents' code"),
    ],
)
def test_a_changed_file_is_refused(code, file, named):
    write(**code)
    first = run()
    assert run().curves().equals(first.curves())
    change(file)
    with pytest.raises(po.InputError, match=named):
        run()


@pytest.mark.slow
def test_a_file_that_only_some_runs_of_an_environment_read():
    write()
    run("reader.river", "random", runs=8)
    Path("data/rates.txt").unlink()
    with pytest.raises(po.InputError, match=r"rates\.txt, which has changed"):
        run("reader.river", "random", runs=8)


def test_a_file_that_a_compiled_library_opens():
    write(made="sqlite3.connect('rates.db').close()")
    with contextlib.closing(sqlite3.connect("rates.db")) as database:
        run()
        database.execute("CREATE TABLE rates (rate)")
    with pytest.raises(po.InputError, match=r"rates\.db"):
        run()


def test_outputs_comments_and_other_files_may_change():
    write(
        top="import helper",
        made="import colorsys, tempfile; tempfile.TemporaryFile().close(); read()",
        acting="Path('log.txt').write_text(str(time.time())); Path('log.txt').read_text()",
    )
    first = run()
    for file in ("log.txt", "deeper.py", "helper.py"):
        Path(file).write_text(Path(file).read_text() + "\n# new")
    Path("reader.py").write_text("# A comment.\n" + Path("reader.py").read_text())
    os.utime("data/rates.txt", (0, 0))
    assert run().curves().equals(first.curves())


def test_a_copied_project_is_judged_by_its_own_files(monkeypatch, tmp_path_factory):
    write(acting="read()")
    run()
    monkeypatch.chdir(shutil.copytree(".", tmp_path_factory.mktemp("other") / "copy"))
    run()
    change("data/rates.txt")
    with pytest.raises(po.InputError, match=r"copy.data.rates\.txt"):
        run()


def stored_files():
    documents = []
    for chunk in Path("out").glob("finished-runs/*.npz"):
        with np.load(chunk) as archive:
            documents.append(archive["posterity.json"].tobytes().decode())
    return " ".join(documents)


@pytest.mark.parametrize(
    "acting",
    [
        "d = sqlite3.connect('log.db'); d.execute(f'CREATE TABLE t{time.time_ns()}(x)'); d.close()",
        "f = open('log.db', 'r+'); f.read(); f.write('more'); f.close()",
    ],
)
def test_an_output_that_python_does_not_open_for_writing_may_change(acting):
    Path("log.db").touch()
    write(acting=acting)
    run()
    run()


def test_a_scripts_settings_may_name_its_logs_and_figures(monkeypatch):
    names = ["progress.txt", "job.log", "regret.pdf"]
    write(top=f"SETTINGS = {{'rate': 1, 'outputs': {names}}}", acting="SETTINGS['rate']")
    with contextlib.closing(logging.FileHandler(names[0])) as handler:
        monkeypatch.setattr(logging.getLogger("script"), "handlers", [handler])
        for name in names:
            Path(name).touch()
        first = run()
        for name in names:
            change(name)
        assert run().curves().equals(first.curves())


def test_a_figure_that_a_run_reads_is_an_input():
    Path("maze.png").touch()
    write(made="Path('maze.png').read_bytes()")
    run()
    change("maze.png")
    with pytest.raises(po.InputError, match=r"maze\.png"):
        run()


def test_a_file_that_is_edited_during_a_run_is_still_an_input():
    edit = "os.write(sys.editor, b'0')"
    write(top="import sys", made="Path('data/rates.txt').read_text()", acting=edit)
    with Path("data/rates.txt").open("ab") as file, pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "editor", file.fileno(), raising=False)
        run()
        with pytest.raises(po.InputError, match=r"rates\.txt"):
            run()


def test_a_module_may_gain_a_comment():
    write(top="import deeper", acting="deeper.RATE")
    run()
    Path("deeper.py").write_text("# A comment.\n\nRATE = 1  # another\n")
    run()


def test_a_project_that_finds_its_data_beside_its_code_may_move(monkeypatch, tmp_path_factory):
    write(top="DATA = Path(__file__).parent / 'data'", acting="(DATA / 'rates.txt').read_text()")
    run()
    sys.path.remove(str(Path.cwd()))
    monkeypatch.chdir(shutil.copytree(".", tmp_path_factory.mktemp("other") / "copy"))
    run()
    change("data/rates.txt")
    with pytest.raises(po.InputError, match=r"copy.data.rates\.txt"):
        run()


def test_only_inputs_are_stored_and_not_where_they_lay(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("HOME", str(home := tmp_path_factory.mktemp("alice")))
    for name in (".netrc", "prices.txt"):
        (home / name).touch()
    reads = "[file.read_text() for file in Path.home().iterdir()]"
    write(made=f"read(); {reads}; Path('log.txt').write_text('')")
    run()
    assert "rates.txt" in stored_files()
    assert "prices.txt" in stored_files()
    for private in (".netrc", "log.txt", home.name, Path.cwd().name):
        assert private not in stored_files()
    change(home / "prices.txt")
    with pytest.raises(po.InputError, match=r"prices\.txt"):
        run()


def test_runs_of_format_3_resume_and_new_ones_are_watched():
    write(acting="read()")
    first, index = run(runs=2), Path("out/experiment.json")
    index.write_text(json.dumps(json.loads(index.read_text()) | {"format": 3}))
    for chunk in Path("out").glob("finished-runs/*.npz"):
        with np.load(chunk) as archive:
            header = json.loads(archive["posterity.json"].tobytes()) | {"version": 3}
            kept = {name: archive[name][archive["runs"] == 0] for name in ("runs", "curves")}
        del header["document"]["files"]
        np.savez(
            chunk, **kept, **{"posterity.json": np.frombuffer(json.dumps(header).encode(), "u1")}
        )
    assert run().curves().equals(first.curves())
    change("data/rates.txt")
    with pytest.raises(po.InputError, match=r"rates\.txt"):
        run()


@pytest.mark.slow
def test_a_file_that_only_a_worker_reads():
    here = f"os.getpid() == {os.getpid()}"
    waiting = f"while {here} and not os.path.exists('joined'): time.sleep(0.05)"
    write(acting=f"{here} or (read(), Path('joined').touch())\n        {waiting}")
    run(jobs=2)
    change("data/rates.txt")
    with pytest.raises(po.InputError, match=r"rates\.txt"):
        run(jobs=2)


def test_only_a_users_code_with_runs_to_keep_is_watched(monkeypatch):
    monkeypatch.setattr(users_files, "_add_hook", None)
    run(agent="random")
    po.run_experiment(
        {"environments": ["riverswim"], "agents": ["own.Wanderer"], "runs": 1, "steps": 2}
    )
