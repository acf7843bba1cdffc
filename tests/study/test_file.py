import contextlib
import multiprocessing
import os
import shutil
import sqlite3
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PureWindowsPath

import pytest
from study import killed_writers

import posterity as po
from posterity.io.files import create_file
from posterity.study import decisions, learning, store

on_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and resource limits")


def edit(path, script):
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.executescript(script)


@pytest.mark.slow
@on_posix
def test_killed_writers_lose_nothing(tmp_path):
    result = killed_writers(tmp_path, 20)
    assert result["acknowledged values"] > 0
    faults = ("lost or changed", "writers that failed", "audit faults", "outcomes miscounted")
    assert [result[name] for name in faults] == [0] * 4


def test_threads_that_race_for_the_same_keys_agree(create):
    study = create(update_every=5)

    def work(_):
        made = [study.decide(key, key % 3, "low") for key in range(20)]
        for key in range(20):
            study.record(key, key / 20, "high")
            made.append(study.decide(20 + key, key % 3, "low"))
        return made

    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(work, range(3))
    assert others == [first, first]
    assert len(study.history()) == 20
    assert study.audit()


def test_others_write_while_an_update_is_worked_out(create, monkeypatch):
    study, draft = create(update_every="manual"), learning.draft
    monkeypatch.setattr(store, "PATIENCE", 0)
    study.record(study.decide("a", "p1", "low").key, 1.0, "low")

    def interrupted(*arguments):
        monkeypatch.setattr(learning, "draft", draft)
        study.record(study.decide("b", "p1", "low").key, 1.0, "low")
        assert study.update() == 1
        return draft(*arguments)

    monkeypatch.setattr(learning, "draft", interrupted)
    assert study.update() == 1
    assert sum(row["transitions"] for row in study.status()["policy"]) == 2


@on_posix
@pytest.mark.parametrize("limit", ["pages", "file size"])
def test_a_full_disk_is_a_clear_error_and_loses_nothing(create, monkeypatch, limit):
    import resource

    study, made = create(), []
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill():
        for key in range(1000):
            made.append(study.decide(key, key, "low"))

    with monkeypatch.context() as patch:
        if limit == "pages":
            patch.setattr(store, "DURABILITY", "PRAGMA max_page_count = 1")
        else:
            resource.setrlimit(resource.RLIMIT_FSIZE, (study.path.stat().st_size, usual[1]))
        try:
            with pytest.raises(po.StorageError, match="disk is full"):
                fill()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert len(study.export()) == len(made) > 0
    assert [study.decide(key, key, "low") for key in range(len(made) + 1)][:-1] == made
    assert study.audit()


def test_a_study_in_use_is_one_file_that_can_be_copied(create, tmp_path):
    study = create("a study?#%20.db")
    decision = study.decide("k", "p1", "low")
    assert list(tmp_path.iterdir()) == [study.path]
    shutil.copy(study.path, tmp_path / "copy")
    study.backup(tmp_path / "backup")
    for name in ("copy", "backup"):
        assert po.Study(tmp_path / name).export()["action"].tolist() == [decision.action]


def test_commits_wait_for_the_disk(tmp_path):
    po.Study.create(
        tmp_path / "s", states=1, actions=2, objective=po.Horizon(1), reward_range=(0, 1)
    )
    with store.Store(tmp_path / "s").writing() as database:
        assert store.single(database, "PRAGMA synchronous") == 3
        assert store.single(database, "PRAGMA journal_mode") == "delete"


def test_nothing_is_overwritten(create, tmp_path):
    study = create()
    before = study.path.read_bytes()
    (tmp_path / "lost-journal").touch()
    for attempt in (create, lambda: study.backup(study.path), lambda: create("lost")):
        with pytest.raises(po.InputError, match="already exists"):
            attempt()
    with pytest.raises(po.InputError, match="exists"):  # as when another process wins the race
        create_file(study.path, b"")
    assert study.path.read_bytes() == before
    assert len(list(tmp_path.iterdir())) == 2


def test_other_files_are_refused_and_left_untouched(create, tmp_path):
    edit(create("newer").path, "PRAGMA user_version = 3")
    (tmp_path / "cut").write_bytes(create().path.read_bytes()[:6000])
    (tmp_path / "text").write_text("state,action\n" * 50)
    (tmp_path / "empty").touch()
    with contextlib.closing(sqlite3.connect(tmp_path / "live")) as other:
        other.executescript("PRAGMA journal_mode = WAL; CREATE TABLE t (x)")
        for suffix in ("", "-wal"):  # as a crash leaves them
            shutil.copy(tmp_path / f"live{suffix}", tmp_path / f"foreign{suffix}")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    messages = dict.fromkeys(("text", "empty", "foreign"), "not a study")
    for name, message in (
        messages | {"newer": "Upgrade", "cut": "damaged", "no": "no study"}
    ).items():
        with pytest.raises(po.PosterityError, match=message):
            po.Study(tmp_path / name)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.fixture
def first_format(tmp_path):
    edit(tmp_path / "old.db", (Path(__file__).parent / "format-1.sql").read_text())
    return po.Study(tmp_path / "old.db")


def test_a_study_of_format_1_opens_audits_and_goes_on(first_format):
    assert first_format.audit().to_dict() == {
        "passed": True,
        "decisions": 4,
        "faults": {},
        "outcomes": 5,
    }
    assert first_format.export()["reward"].fillna(-1).tolist() == [0.5, 0, -1, 1]
    assert first_format.decide("new", "p1", "low").version == 3
    assert first_format.audit()


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ("UPDATE decisions SET action = 1 - action", "action does not follow"),
        ("UPDATE decisions SET uniform = uniform / 2", "from the seed"),
        ("UPDATE decisions SET probability = 0.5001", "not that of its action"),
        ("UPDATE decisions SET chance_best = '[0.001, 0.999]'", "not those of its version"),
        ("UPDATE decisions SET probabilities = 'x'", "cannot be read"),
        ("UPDATE versions SET exploration = 0.9", "exploration and limits"),
        ("DELETE FROM decisions", "is missing"),
    ],
)
def test_an_audit_finds_what_was_changed(first_format, change, fault):
    edit(first_format.path, f"{change} WHERE id = 1")
    [found, *_] = first_format.audit().faults.values()
    assert fault in found


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ("UPDATE outcomes SET reward = -reward WHERE reward = 1", "outcome was changed"),
        ("UPDATE outcomes SET decision = 3 WHERE id = 1", "outcome was changed"),
        ("UPDATE decisions SET subject = subject + 7 WHERE id = 2", "was changed"),
        ("DELETE FROM outcomes WHERE id = 2", "is missing"),
        ("DELETE FROM outcomes WHERE id = (SELECT max(id) FROM outcomes)", "is missing"),
        ("DELETE FROM outcomes", "is missing"),
        ("UPDATE subjects SET name = 'p9' WHERE id = 1", "name was changed"),
        ("DELETE FROM subjects WHERE id = 2", "is missing"),
        ("DELETE FROM decisions WHERE id = (SELECT max(id) FROM decisions)", "is missing"),
    ],
)
def test_an_audit_covers_outcomes_and_the_last_records(first_format, change, fault):
    edit(first_format.path, change)
    [found, *_] = first_format.audit().faults.values()
    assert fault in found


def test_an_old_study_that_cannot_be_written_is_read_without_a_change(tmp_path, monkeypatch):
    edit(path := tmp_path / "old.db", (Path(__file__).parent / "format-1.sql").read_text())
    before = path.read_bytes()
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write to any file
    study = po.Study(path)
    assert study.audit().decisions == len(study.export()) == 4
    with pytest.raises(po.StorageError, match="cannot be opened or written"):
        study.record(study.export()["key"][0], dropout=True)
    assert path.read_bytes() == before


@on_posix
def test_a_child_forked_during_another_threads_transaction_can_write(create, monkeypatch):
    study, is_open = create(update_every="manual"), threading.Event()
    monkeypatch.setattr(store, "PATIENCE", 1)

    def hold():
        with study._store.writing():
            is_open.set()
            time.sleep(0.2)

    threading.Thread(target=hold).start()
    is_open.wait()
    child = multiprocessing.get_context("fork").Process(target=study.decide, args=("k", 1, "low"))
    child.start()
    child.join(30)
    assert child.exitcode == 0
    assert study.export()["key"].tolist() == ["k"]


def test_a_refusal_within_a_shared_commit_undoes_only_itself(create, monkeypatch):
    study = create(update_every="manual")
    with study._store.writing():
        study.decide("a", "p1", "low")
        with monkeypatch.context() as patch:
            patch.setattr(decisions, "uniform_draw", lambda *_: 1 / 0)  # after enrolment
            with pytest.raises(ZeroDivisionError):
                study.decide("b", "p2", "low")
        study.decide("c", "p3", "low")
        assert po.Study(study.path).export().empty
    assert study.export()["key"].tolist() == ["a", "c"]
    assert study.status()["subjects"] == 2


def test_a_unc_path_has_no_host_in_its_uri():
    assert store.sqlite_uri(PureWindowsPath(r"\\lab\share\a b.db")) == "file:////lab/share/a%20b.db"
    assert store.sqlite_uri(PureWindowsPath(r"C:\trials\s.db")) == "file:///C:/trials/s.db"
