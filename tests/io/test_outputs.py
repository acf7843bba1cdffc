"""An output replaces only our own earlier output of the same kind, and is whole or not there."""

import errno
import os
import stat
from pathlib import Path

import pandas as pd
import pytest

import posterity as po
from posterity.cli.app import run
from posterity.io.files import create_file, read_toml
from posterity.io.results import input_checksums, write_results
from posterity.io.writing import write_csv

posix_only = pytest.mark.skipif(os.name != "posix", reason="for POSIX")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def posterity(line):
    return run(line.split())


def contents():
    return {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}


def new_study(path="trial.db"):
    study = po.Study.create(
        path, states=1, actions=2, objective=po.Horizon(1), reward_range=(0, 1), seed=0
    )
    study.decide("first", "ann", 0)
    return study


def command(line):
    def write(path, variant, force=False):
        if posterity(f"{line(variant)} {path}" + " --force" * force):
            raise po.InputError("refused: force")

    return write


def export(variant):
    po.Study("trial.db").decide(f"key {variant}", f"subject {variant}", 0)
    return "study export trial.db --out"


def backup(path, variant, **options):
    study = po.Study("trial.db")
    study.decide(f"key {variant}", f"subject {variant}", 0)
    study.backup(path, **options)


def save_agent(path, variant, **options):
    told = {"states": 2 + variant, "actions": 2, "reward_range": (0, 1)}
    po.agent("ucrl2", objective=po.Horizon(2), **told).save(path, **options)


WRITERS = {
    "policy.csv": command(lambda variant: f"solve riverswim --horizon {variant + 1} --out"),
    "export.csv": command(export),
    "backup.db": backup,
    "agent.npz": save_agent,
    "model.npz": lambda path, variant, **how: po.write_model(
        po.riverswim(3 + variant), path, **how
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_replaces_its_own_kind_and_nothing_else_unless_forced(name):
    new_study()
    write, path = WRITERS[name], Path(name)
    write(path, 0)
    first = path.read_bytes()
    write(path, 1)
    assert path.read_bytes() != first

    path.write_text("a user's own")
    with pytest.raises(po.InputError, match="force"):
        write(path, 2)
    assert path.read_text() == "a user's own"
    write(path, 2, force=True)
    write(path, 3)
    assert sorted(os.listdir()) == sorted([name, "trial.db"])  # noqa: PTH208


@pytest.mark.parametrize(
    ("earlier", "later"),
    [("policy.csv", "export.csv"), ("model.npz", "agent.npz"), ("backup.db", "agent.npz")],
)
def test_our_own_output_of_another_kind_is_kept(earlier, later):
    new_study()
    WRITERS[earlier](earlier, 0)
    before = Path(earlier).read_bytes()
    with pytest.raises(po.InputError, match="force"):
        WRITERS[later](earlier, 0)
    assert Path(earlier).read_bytes() == before


def test_a_table_with_the_very_same_header_is_the_users_once_copied_or_edited():
    new_study()
    WRITERS["export.csv"]("export.csv", 0)
    ours = Path("export.csv").read_bytes()
    Path("pilot.csv").write_bytes(ours)
    Path("export.csv").write_bytes(ours.replace(b"ann", b"bob"))
    for name in ("pilot.csv", "export.csv"):
        before = Path(name).read_bytes()
        with pytest.raises(po.InputError):
            WRITERS["export.csv"](name, 1)
        assert Path(name).read_bytes() == before


def test_a_backup_never_replaces_a_study_that_is_in_use():
    study = new_study()
    study.backup("copy.db")
    po.Study("copy.db").decide("second", "bob", 0)
    new_study("other.db").backup("other-copy.db")
    before = contents()
    for path in ("copy.db", "other.db", "other-copy.db"):
        with pytest.raises(po.InputError, match="already exists"):
            study.backup(path)
    with pytest.raises(po.InputError, match="itself"):
        study.backup("trial.db", force=True)
    assert contents() == before


def test_with_nowhere_to_keep_records_only_an_empty_or_identical_file_is_replaced(monkeypatch):
    Path("table.csv").touch()
    monkeypatch.setenv("POSTERITY_CACHE", "table.csv")
    for _ in range(2):
        write_csv(pd.DataFrame({"x": [1]}), "table.csv")
    with pytest.raises(po.InputError, match="force"):
        write_csv(pd.DataFrame({"x": [2]}), "table.csv")


@posix_only
@pytest.mark.parametrize("mode", [0o600, 0o640])
@pytest.mark.parametrize("name", ["export.csv", "backup.db"])
def test_what_derives_from_a_study_has_its_permissions(name, mode):
    new_study()
    Path("trial.db").chmod(mode)
    for variant in range(2):
        WRITERS[name](name, variant)
        assert stat.S_IMODE(Path(name).stat().st_mode) == mode
        Path(name).chmod(0o666)


def test_a_disk_with_no_hard_links_works_and_replaces_nothing(monkeypatch):
    def unsupported(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(Path, "hardlink_to", unsupported)
    create_file("new", b"first")
    with pytest.raises(po.InputError, match="exists"):
        create_file("new", b"second")
    assert contents() == {Path("new"): b"first"}


def save(settings, value, names=("a", "b"), figures=None, **options):
    tables = {name: pd.DataFrame({"x": [value]}) for name in names}
    write_results("out", settings, {"value": value}, tables, figures or {}, **options)


def test_a_folder_is_replaced_only_from_the_same_input():
    Path("log.csv").write_text("first")
    save({"input": input_checksums("log.csv")}, 1)
    Path("out/notes.txt").write_text("mine")
    save({"input": input_checksums("*.csv")}, 2)
    Path("log.csv").write_text("second")
    other, before = {"input": input_checksums("log.csv")}, contents()
    with pytest.raises(po.InputError, match="another input"):
        save(other, 3)
    assert contents() == before
    save(other, 3, names=["a"], force=True)
    assert sorted(file.name for file in Path("out").iterdir()) == [
        "a.csv",
        "notes.txt",
        "result.json",
    ]


@pytest.mark.parametrize("has_results", [False, True])
def test_a_users_file_in_a_folder_is_kept(has_results):
    Path("out").mkdir()
    if has_results:
        save("same", 1)
    Path("out/b.csv").write_text("x\n7\n")
    before = contents()
    with pytest.raises(po.InputError, match=r"b\.csv already exists"):
        save("same", 2)
    assert contents() == before


def test_a_folder_is_written_whole_or_not_at_all():
    class TooLarge:
        def savefig(self, *_, **__):
            raise OSError(errno.ENOSPC, "No space left on device")

    save("same", 1)
    before = contents()
    with pytest.raises(po.InputError, match=r"No space left on device\. Make room"):
        save("same", 2, figures={"plot": TooLarge()})
    assert contents() == before


def test_an_unwritable_folder_is_tried_once(monkeypatch):
    """On Windows, `tempfile` takes a refusal for a clash of names and tries again for ever."""
    tries = []

    def denied(path, *_, **__):
        tries.append(path)
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr(Path, "touch", denied)
    with pytest.raises(po.InputError, match="Cannot use out for the results: Permission denied"):
        save("same", 1)
    assert len(tries) == 1


@pytest.mark.parametrize(
    "line",
    ["compare riverswim --agents psrl --steps 20", "contraction toy --steps 20", "reproduce toy"],
)
@pytest.mark.slow
def test_a_command_writes_before_it_prints_and_can_be_forced(line, monkeypatch):
    def closed(_):
        assert Path("out/result.json").exists()

    monkeypatch.setattr("posterity.cli.output._write", closed)
    assert posterity(f"{line} --runs 2 --out out") == 0
    before = contents()
    assert posterity(f"{line} --runs 2 --out out --seed 1") == 2
    assert contents() == before
    assert posterity(f"{line} --runs 2 --out out --seed 1 --force") == 0
    assert contents() != before
    if line.startswith("compare"):
        assert po.load_results("out").seed == 1


@pytest.mark.slow
def test_a_fit_is_written_before_it_is_printed_and_never_over_that_of_another_log(monkeypatch):
    def closed(_):
        assert Path("out/report.html").exists()

    monkeypatch.setattr("posterity.cli.output._write", closed)
    line = "fit log.csv --subject subject --reward reward --horizon 1 --draws 100 --out out"
    log = pd.DataFrame({"subject": range(80), "state": "s", "action": [0, 1] * 40})
    log.assign(reward=[0, 1, 1, 1] * 20).to_csv("log.csv", index=False)
    assert posterity(line) == posterity(line) == 0
    log.assign(reward=[1, 0, 1, 1] * 20).to_csv("log.csv", index=False)
    before = contents()
    assert posterity(line) == 2
    assert contents() == before
    assert posterity(f"{line} --force") == 0
    assert contents() != before


@pytest.mark.parametrize(
    "text",
    [
        "x = " + "[" * 5000 + "]" * 5000,
        "x = " + "{y = " * 100 + "1" + "}" * 100,
        "x." * 3000 + "x = 1",
    ],
    ids=["lists", "tables", "keys"],
)
def test_deeply_nested_toml_is_refused(text):
    Path("deep.toml").write_text(text)
    with pytest.raises(po.InputError, match="deep"):
        read_toml("deep.toml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_toml_is_read_as_any_editor_saves_it(encoding, line_end):
    Path("grid.toml").write_text('a = "é"\nb = 1\n', encoding, newline=line_end)
    assert read_toml("grid.toml") == {"a": "é", "b": 1}


@pytest.mark.slow
def test_the_fit_of_a_study_takes_its_permissions(tmp_path):
    study = po.Study.create(
        tmp_path / "t.db",
        states=1,
        actions=2,
        objective=po.Horizon(1),
        reward_range=(0, 1),
        update_every="manual",
        seed=0,
    )
    for at in range(20):
        study.decide(f"k{at}", at, 0)
        study.record(f"k{at}", at % 2, 0)
    study.fit(draws=0).save(tmp_path / "fit")
    assert {file.stat().st_mode for file in (tmp_path / "fit").iterdir()} == {
        study.path.stat().st_mode
    }
