import bz2
import datetime
import decimal
import gzip
import lzma
import pickle
import signal
import threading
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyreadstat
import pytest
import xlwt

import posterity as po
from posterity import InputError
from posterity.io import formats
from posterity.io.loading import open_table
from posterity.io.logs.reader import read_log
from posterity.io.logs.reading import Reading
from posterity.io.sources import resolve_model

SHARED = Path(__file__).parents[3] / "shared" / "data"
STATES = ["low", "très haut", "None", "a, b"]


def random_log(seed):
    rng = np.random.default_rng(seed)
    subjects, visits = rng.integers(2, 6), rng.integers(12, 20)
    rows = subjects * visits
    days = [datetime.date(2023, 12, 25) + datetime.timedelta(day) for day in range(visits)]
    return pd.DataFrame(
        {
            "subject": np.repeat([f"p{at}" for at in range(subjects)], visits),
            "time": days * subjects,
            "state": np.where(rng.random(rows) < 0.1, None, rng.choice(STATES, rows)),
            "action": rng.integers(3, size=rows),
            "reward": np.where(rng.random(rows) < 0.1, np.nan, rng.integers(-9999, 9999, rows) / 8),
        }
    )


def listed_steps(frame):
    """What the log holds, worked out row by row."""
    after = frame.groupby("subject")["state"].shift(-1)
    whole = frame.assign(after=after).dropna()
    return list(zip(whole.state, whole.action, whole.reward, whole.after, strict=True))


def read_steps(source, **options):
    steps = read_log(source, Reading(**options)).trajectories
    states, actions = steps.space.states, steps.space.actions
    columns = zip(steps.states, steps.actions, steps.rewards, steps.next_states, strict=True)
    return [(states[s], actions[a], r, states[after]) for s, a, r, after in columns]


def polars_of(frame):
    return pl.DataFrame(frame.astype(object).where(frame.notna(), None).to_dict("list"))


def write_parts(frame, path):
    path.mkdir()
    (path / "_SUCCESS").touch()
    for at, suffix in enumerate((".parquet", ".parq", ".snappy.parquet", "")):
        polars_of(frame)[at::4].write_parquet(path / f"part-{at}{suffix}")


def write_partitions(frame, path):
    for (action,), part in polars_of(frame).group_by("action"):
        (path / f"action={action}").mkdir(parents=True)
        part.drop("action").write_parquet(path / f"action={action}" / "0.parquet")


def write_zip(frame, path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("data/README.txt", "A log.")
        archive.writestr("__MACOSX/data/._log.csv", b"\0\5")
        archive.writestr("data/log.csv", frame.to_csv())


def write_table(frame, path, separator=" "):
    """As R does, with a name for each row and none for their column."""

    def cell(value):
        return "NA" if pd.isna(value) else f'"{value}"' if isinstance(value, str) else str(value)

    rows = [frame.columns, *([str(at + 1), *row] for at, row in enumerate(frame.to_numpy()))]
    path.write_text("".join(separator.join(map(cell, row)) + "\n" for row in rows), "utf-8")


def with_value_labels(write):
    def write_coded(frame, path):
        codes = frame.state.map({state: at + 1 for at, state in enumerate(STATES)})
        labels = {"state": dict(enumerate(STATES, 1))}
        write(frame.assign(state=codes), path, variable_value_labels=labels)

    return write_coded


def write_xls(frame, path):
    book, date = xlwt.Workbook(), xlwt.easyxf(num_format_str="DD/MM/YYYY")
    book.add_sheet("Empty")
    sheet = book.add_sheet("Log")
    for row, cells in enumerate([frame.columns, *frame.to_numpy()]):
        for column, cell in enumerate(cells):
            if not pd.isna(cell):
                sheet.write(row, column, cell, *[date] * isinstance(cell, datetime.date))
    book.save(path)


def write_xport_in_windows_1252(frame, path):
    pyreadstat.write_xport(frame, path)
    path.write_bytes(path.read_bytes().replace("très haut".encode(), b"tr\xe8s haut "))


def packed(compress):
    return lambda frame, path: path.write_bytes(compress(frame.to_csv().encode()))


WRITERS = {
    "log.csv": lambda frame, path: frame.to_csv(path, na_rep="#N/A"),
    "windows.csv": lambda frame, path: frame.to_csv(path, sep=";", decimal=",", encoding="cp1252"),
    "unicode.txt": lambda frame, path: frame.to_csv(path, sep="\t", encoding="utf-16"),
    "r.txt": write_table,
    "r.csv": lambda frame, path: write_table(frame, path, ","),
    "log.csv.gz": packed(gzip.compress),
    "log.csv.bz2": packed(bz2.compress),
    "log.csv.xz": packed(lzma.compress),
    "log.zip": write_zip,
    "log.xlsx": lambda frame, path: frame.to_excel(path, startrow=2, startcol=1),
    "log.xls": write_xls,
    "log.ods": lambda frame, path: frame.to_excel(path, startrow=2),
    "windows.xpt": write_xport_in_windows_1252,
    "log.dta": with_value_labels(pyreadstat.write_dta),
    "log.sav": with_value_labels(pyreadstat.write_sav),
    "log.xpt": pyreadstat.write_xport,
    "log.jsonl": lambda frame, path: polars_of(frame).write_ndjson(path),
    "log.json": lambda frame, path: polars_of(frame).write_json(path),
    "log.pqt": lambda frame, path: polars_of(frame).write_parquet(path),
    "parts": write_parts,
    "partitions": write_partitions,
}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", WRITERS)
def test_a_random_log_comes_back_from_every_format(tmp_path, name, seed):
    frame = random_log([seed, *name.encode()])
    WRITERS[name](frame.sample(frac=1, random_state=seed), tmp_path / name)
    assert read_steps(tmp_path / name) == listed_steps(frame)


@pytest.mark.parametrize("separator", ", ")
def test_the_header_that_savetxt_writes(tmp_path, separator):
    header = separator.join(["subject", "time", "state", "action", "reward", "age"])
    rows = [[1, 0, 5, 0, 7, 60], [1, 1, 6, 0, 8, 60], [2, 0, 6, 1, 9, 70], [2, 1, 5, 1, 3, 70]]
    np.savetxt(tmp_path / "log.txt", rows, "%d", separator, header=header)
    assert read_steps(tmp_path / "log.txt") == [(5, 0, 7, 6), (6, 1, 9, 5)]


def test_a_number_in_a_sheet_never_has_a_mark_for_thousands(tmp_path):
    frame = pd.DataFrame({"time": [1, 2], "state": "s", "action": "a", "reward": [1.234, "2,5"]})
    frame.to_excel(tmp_path / "log.xlsx")
    with pytest.raises(InputError, match="one decimal mark"):
        read_steps(tmp_path / "log.xlsx")


def labelled(path, **labels):
    frame = pd.DataFrame({"time": [1, 2, 3], "state": [8, 9, 8], "action": 0, "reward": [1, 2, 1]})
    pyreadstat.write_sav(frame, path / "log.sav", variable_value_labels=labels)
    return path / "log.sav"


def test_codes_that_share_a_value_label_stay_apart(tmp_path):
    steps = read_steps(labelled(tmp_path, state={8: "other", 9: "other"}))
    assert [state for state, *_ in steps] == ["other (8)", "other (9)"]


def test_no_is_not_a_greater_reward_than_yes(tmp_path):
    with pytest.raises(InputError, match="code for no is not 0"):
        read_steps(labelled(tmp_path, reward={1: "Yes", 2: "No"}))


POOR_TO_EXCELLENT = dict(enumerate(["poor", "fair", "good", "very good", "excellent"], 1))


def rewarded(path, rewards, labels, write=pyreadstat.write_sav, **options):
    """The last row has no next state, so it only repeats a reward."""
    frame = pd.DataFrame({"subject": 99, "state": 1, "action": 0, "reward": [*rewards, rewards[0]]})
    path /= "log.sav" if write is pyreadstat.write_sav else "log.dta"
    write(frame.assign(time=frame.index), path, variable_value_labels={"reward": labels}, **options)
    return path


def rewards_in(path, **options):
    return read_log(path, Reading(**options)).trajectories.rewards.tolist()


@pytest.mark.parametrize("write", [pyreadstat.write_sav, pyreadstat.write_dta])
@pytest.mark.parametrize(
    ("rewards", "labels"),
    [
        ([3, 12, 99], {99: "refused"}),
        ([60, 140, 99], {99: "ei vastausta"}),
        ([900, 5000, -1], {0: "none", -1: "ei vastausta"}),
        ([3, 20, 999], {0: "none", 999: "999. ei vastausta"}),
        ([1, 5, 9], POOR_TO_EXCELLENT | {9: "ei vastausta"}),
        ([1, 5, 6], POOR_TO_EXCELLENT | {6: "Don't know"}),
        ([1, 5, 6], POOR_TO_EXCELLENT | {6: "en osaa sanoa"}),
        ([1, 5, 0], POOR_TO_EXCELLENT | {0: "ei koske"}),
        ([1, 2, 5, 6], {6: "en osaa sanoa"}),
        ([1, 2, 5, 3], {3: "3 en osaa sanoa"}),
        ([1, 2, 5, 6], {1: "huono", 5: "hyvä", 6: "en osaa sanoa"}),
        ([1, 2, 5, 7], {1: "huono", 5: "hyvä", 7: "en osaa sanoa"}),
        ([2, 3, 7], {1: "huono", 4: "hyvä", 7: "en osaa sanoa"}),
        ([0, 1, 2], {0: "ei", 1: "kyllä", 2: "en osaa sanoa"}),
        ([3, 12, 10], {0: "ei yhtään", 10: "en osaa sanoa"}),
    ],
)
def test_a_code_that_may_be_no_number_is_asked_about(tmp_path, write, rewards, labels):
    path, marker = rewarded(tmp_path, rewards, labels, write), f"reward={rewards[-1]}"
    with pytest.raises(InputError, match=f"{rewards[-1]} .{labels[rewards[-1]]}.*say --missing"):
        rewards_in(path)
    assert rewards_in(path, missing=marker) == rewards[:-1]  # and subject 99 is not missing
    assert rewards_in(path, not_missing="reward=all") == rewards


@pytest.mark.parametrize(
    ("rewards", "labels"),
    [
        ([1, 2, 5], POOR_TO_EXCELLENT | {9: "refused"}),
        ([1, 7, 9], dict(zip(range(1, 10), "abcdefghi", strict=True))),
        ([-1, 0, 2], {-1: "worse", 0: "no response", 1: "better", 2: "cured"}),
        ([3, 12, 99], {99: "99 or more"}),
        ([0, 900, 5000], {0: "none"}),
        ([1, 5, 1], {1: "ja", 5: "nein"}),
    ],
)
def test_a_scale_that_looks_like_one_with_a_missing_code_needs_a_word(tmp_path, rewards, labels):
    path = rewarded(tmp_path, rewards, labels)
    for unrelated in ({}, {"not_missing": ["all", *map(str, rewards)], "missing": "-99"}):
        with pytest.raises(InputError, match="--not-missing reward=all"):
            rewards_in(path, **unrelated)
    assert rewards_in(path, not_missing="reward=all") == rewards
    assert rewards_in(path, not_missing=[f"reward={code}" for code in labels]) == rewards


def test_naming_one_missing_code_does_not_pass_another_off_the_scale(tmp_path):
    path = rewarded(tmp_path, [1, 5, 8, 9], POOR_TO_EXCELLENT | {8: "eos", 9: "ei vastausta"})
    with pytest.raises(InputError, match="8 'eos'"):
        rewards_in(path, missing="reward=9")
    assert rewards_in(path, missing=["reward=9", "reward=eos"]) == [1, 5]


def test_several_missing_codes_of_one_column(tmp_path):
    path = rewarded(tmp_path, [1, 5, 8, 9], POOR_TO_EXCELLENT | {8: "eos", 9: "ei vastausta"})
    for missing in ({"reward": [8, 9]}, "reward=8,reward=9", [9, "reward=8"]):
        assert rewards_in(path, missing=missing, not_missing={"reward": "all"}) == [1, 5]
    for missing in ("reward=8,9", ["reward=8", "9"]):
        with pytest.raises(InputError, match="write reward=8,reward=9"):
            rewards_in(path, missing=missing)


@pytest.mark.parametrize("missing", [9.0, {"reward": 9.0}, {"reward": np.array([8.0, 9.0])}])
def test_a_missing_code_may_be_given_as_a_float(missing):
    log = pd.DataFrame({"state": 1, "action": 0, "reward": [1, 9, 5], "next_state": 1})
    assert rewards_in(log, missing=missing) == [1, 5]


def test_a_misspelt_column_of_missing_codes_is_refused():
    log = pd.DataFrame({"state": 1, "action": [0, 1] * 2, "reward": [1, 9, 5, "x<=0"], "age": 9})
    stages = [{"state": ["state"], "action": "action", "reward": "reward"}]
    for read in (po.effects, partial(po.fit, stages=stages), rewards_in):
        with pytest.raises(InputError, match="no column 'rewrad'"):
            read(log, missing={"rewrad": 9})
    assert rewards_in(log.assign(next_state=1), missing=["x<=0", "Reward=9", "age=9"]) == [1, 5]


def test_codes_that_are_kept_as_text_are_asked_about_too(tmp_path):
    path = rewarded(tmp_path, ["1", "5", "6"], {"6": "en osaa sanoa"})
    with pytest.raises(InputError, match="say --missing reward=6 "):
        rewards_in(path)
    assert rewards_in(path, missing="reward=6") == [1, 5]


def test_a_labelled_time_may_be_no_time(tmp_path):
    with pytest.raises(InputError, match="3 'tuntematon'"):
        read_steps(labelled(tmp_path, time={1: "Visit 1", 2: "Visit 2", 3: "tuntematon"}))


@pytest.mark.parametrize(
    ("rewards", "labels"),
    [
        ([1, 2, 5], {1: "poor", 5: "excellent", 9: "refused"}),
        ([0, 3, 10], {0: "no pain", 5: "moderate", 10: "worst pain"}),
        ([1, 3, 5, 7], {1: "disagree", 7: "agree"}),
        ([2, 3, 7], {1: "disagree", 7: "agree"}),
        ([0, 35, 100], {0: "worst", 100: "best"}),
        ([-5, 0, 1], {-5: "much worse", 5: "much better"}),
        ([0, 1, 1], {0: "Refused", 1: "Vaccinated"}),
        ([1, 0, 0], {0: "Not reported", 1: "Reported"}),
    ],
)
def test_scales_and_their_end_points_are_numbers(tmp_path, rewards, labels):
    assert rewards_in(rewarded(tmp_path, rewards, labels)) == rewards


def test_what_the_file_declares_missing_is_missing(tmp_path):
    declared = {"reward": [-1, {"lo": 97, "hi": 99}]}
    path = rewarded(tmp_path, [3, 98, -1, 4], {98: "refused"}, missing_ranges=declared)
    assert rewards_in(path) == [3, 4]
    declared = {"missing_user_values": {"reward": ["a"]}}
    path = rewarded(tmp_path, [3, "a", 4], {"a": "refused"}, pyreadstat.write_dta, **declared)
    assert rewards_in(path) == [3, 4]


def test_a_transport_file_that_is_cut_short_is_refused(tmp_path):
    pyreadstat.write_xport(random_log(0), path := tmp_path / "log.xpt")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match="cut short"):
        read_steps(path)


def test_rows_that_stray_quotes_have_joined_are_not_quoted(tmp_path):
    (tmp_path / "log.csv").write_text('state,action,reward,name\nx,a,"1,Ann\nx,b,2",Bob\n')
    with pytest.raises(InputError, match=r"row 2 \(a cell of several lines\)"):
        read_steps(tmp_path / "log.csv")


def test_the_columns_that_an_error_lists_are_not_the_title(tmp_path):
    (tmp_path / "log.csv").write_text("A trial\narm,y\na,1\n")
    with pytest.raises(InputError, match="its columns are: 'arm', 'y'"):
        read_steps(tmp_path / "log.csv")


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["dta", "json", "SAV", "csv.xz", "zip", "xls", "pq", "rds"])
def test_a_missing_data_file_imports_nothing(tmp_path, monkeypatch, suffix):
    (tmp_path / "trial.py").write_text("raise SystemExit")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="Cannot read trial"):
        resolve_model(f"trial.{suffix}")
    with pytest.raises(InputError, match="Cannot read"):
        po.run_experiment({"environments": [f"trial.{suffix}"], "agents": ["psrl"], "horizon": 2})


def test_a_glob_of_parts_and_a_packed_parquet_file(tmp_path):
    frame = random_log(0)
    write_parts(frame, tmp_path / "action=9")
    assert read_steps(tmp_path / "action=9" / "part-*") == listed_steps(frame)
    assert read_steps(tmp_path / "action=9") == listed_steps(frame)
    polars_of(frame).write_parquet(tmp_path / "log")
    (tmp_path / "log.gz").write_bytes(gzip.compress((tmp_path / "log").read_bytes()))
    assert read_steps(tmp_path / "log.gz") == listed_steps(frame)


def test_a_frame_of_bytes_is_text(tmp_path):
    frame = random_log(1).dropna().assign(subject="p")
    frame["time"] = range(len(frame))
    for encoding in ("utf-8", "cp1252"):
        encoded = frame.assign(state=[state.encode(encoding) for state in frame.state])
        assert read_steps(encoded) == listed_steps(frame)


def test_a_frame_from_read_sas(tmp_path):
    frame = random_log(2).dropna().replace("très haut", "high").assign(subject="p")
    frame["time"] = range(len(frame))
    pyreadstat.write_xport(frame, tmp_path / "log.xpt", file_format_version=5)
    assert read_steps(pd.read_sas(tmp_path / "log.xpt")) == listed_steps(frame)


def test_value_labels_name_states_and_their_codes_are_numbers(tmp_path):
    frame = pd.DataFrame({"time": [0, 4, 8], "state": [1, 2, 3], "action": 0, "reward": [1, 0, 1]})
    labels = {
        "time": {0: "Baseline", 4: "Week 4", 8: "Week 8"},
        "state": {1: "low", 2: "high"},
        "reward": {0: "no", 1: "yes"},
    }
    pyreadstat.write_sav(frame, tmp_path / "log.sav", variable_value_labels=labels)
    assert read_steps(tmp_path / "log.sav") == [("low", 0, 1, "high"), ("high", 0, 0, "3")]


def test_durations_and_decimals_through_parquet(tmp_path):
    frame = pl.DataFrame(
        {
            "time": [datetime.timedelta(day) for day in (0, 1, 3, 4)],
            "state": list("wxyz"),
            "action": "a",
            "reward": [decimal.Decimal("1.250")] * 4,
            "terminated": [decimal.Decimal(flag) for flag in ("0.00", "0.00", "0.00", "1.00")],
        }
    )
    frame.write_parquet(tmp_path / "log.parquet")
    for source in (frame, tmp_path / "log.parquet"):
        steps = read_log(source, Reading(max_gap=2)).trajectories
        assert steps.rewards.tolist() == [1.25] * 4
        assert steps.terminated.tolist() == [False, False, False, True]
        assert read_log(source, Reading(max_gap=1.5)).account.unused["the next visit was missed"]


@pytest.fixture
def workbook(tmp_path):
    def save(**sheets):
        with pd.ExcelWriter(tmp_path / "book.xlsx") as book:
            for name, frame in sheets.items():
                frame.to_excel(book, sheet_name=name, index=False)
        return tmp_path / "book.xlsx"

    return save


def test_the_sheet_is_the_one_with_the_columns_or_the_one_named(workbook):
    first, second, notes = random_log(0), random_log(1), pd.DataFrame({"state": ["a note"]})
    assert read_steps(workbook(Notes=notes, Log=first)) == listed_steps(first)
    book = workbook(Notes=notes, Pilot=first, Main=second)
    with pytest.raises(InputError, match=r"several sheets: \['Pilot', 'Main'\].*--sheet"):
        read_steps(book)
    assert read_steps(book, sheet="main") == read_steps(book, sheet=3) == listed_steps(second)
    assert read_steps(f"{book}:sheet=Pilot") == listed_steps(first)
    with pytest.raises(InputError, match=r"no sheet 'Log'.*'Notes', 'Pilot'"):
        read_steps(book, sheet="Log")


def test_a_merged_cell_applies_to_each_of_its_rows(tmp_path):
    frame = random_log(0)
    frame.set_index(["subject", "time"]).to_excel(tmp_path / "log.xlsx", merge_cells=True)
    assert read_steps(tmp_path / "log.xlsx") == listed_steps(frame)


def test_a_log_and_its_rules_in_one_workbook(workbook):
    log = pd.DataFrame({"time": range(3), "state": list("xyx"), "action": list("aba")})
    costs = pd.DataFrame({"action": ["a", "b"], "reward": [-1, -2]})
    book = workbook(Log=log, Costs=costs, Allowed=pd.DataFrame({"state": ["x"], "action": ["a"]}))
    reading = Reading(sheet="Log", reward_table=book, allowed=f"{book}:sheet=Allowed")
    steps = read_log(book, reading).trajectories
    assert steps.rewards.tolist() == [-1, -2]
    assert steps.space.allowed.tolist() == [[True, False], [True, True]]


def test_models_and_games_from_a_workbook(workbook):
    model = pd.DataFrame({"state": [1], "action": "go", "next_state": 1, "probability": 1})
    game = model.drop(columns="action").assign(action_a=0, action_b=0, reward_a=1, reward_b=2)
    book = workbook(Low=model.assign(reward=1), High=model.assign(reward=2), Game=game)
    assert po.read_model(book, sheet="High").rewards.max() == 2
    assert po.read_game(book, sheet="Game").rewards.ravel().tolist() == [1, 2]


@pytest.mark.parametrize("name", ["log.csv.gz", "log.csv.xz", "log.zip", "log.xlsx"])
def test_what_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch, name):
    WRITERS[name](random_log(0), tmp_path / name)
    monkeypatch.setattr(formats, "MAX_UNPACKED", 500)
    with pytest.raises(InputError, match="unpacks to more than the limit"):
        read_steps(tmp_path / name)


def test_a_sheet_with_a_far_stray_cell_is_refused(tmp_path):
    book = openpyxl.Workbook()
    book.active["A1"] = book.active["XFD1048576"] = "state"
    book.save(tmp_path / "log.xlsx")
    with pytest.raises(InputError, match="reaches to cell XFD1048576"):
        read_steps(tmp_path / "log.xlsx")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("log.rds", gzip.compress(b"X\n\0\0\0\3"), "an R data file"),
        ("log.csv", b"ARROW1\0\0", "Arrow or Feather"),
        ("log.pkl", pickle.dumps(list(range(9)), 4), "a pickle"),
        ("log.fst", bytes(range(40)), r"a binary \.fst file"),
        ("log.csv.gz", gzip.compress(b"state,action,reward\n" * 99)[:-20], "cut short"),
        ("log.xlsx", b"PK\3\4 and no more", "damaged"),
        ("log.parquet", b"PAR1 and no more", "damaged"),
        ("log.dta", b"<stata_dta> and no more", "damaged"),
        ("log.jsonl", b'{"state": 1}\n{"state": }\n', "not valid JSON"),
        (
            "log.jsonl",
            b'{"action":1,"reward":1,"state":' + b"[" * 9999 + b"]" * 9999 + b"}",
            "nested",
        ),
        ("log.tgz", gzip.compress(bytes(257) + b"ustar"), "a tar archive"),
        ("log.json", b"[" * 200_000, "not valid JSON"),
        ("log.json", b"[" * 200_000 + b"]" * 200_000, "no column"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unknown_or_damaged_format_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_steps(tmp_path / name)


@pytest.mark.parametrize(
    "fault", [b"x,\x81,1", b"x,a,1,2,3,4,5,6", b'"x" y,a,1', b'"x,a,1', b"x,a,high"]
)
def test_an_error_gives_the_row_and_none_of_its_other_cells(tmp_path, fault):
    rows = b"name,state,action,reward\n" + b"someone,x,a,1\n" * 5000 + b"\nprivate," + fault
    (tmp_path / "log.csv").write_bytes(rows + b"\nprivate,x,a,1\n")
    with pytest.raises(InputError, match=r"(row|line) 5003\b") as refusal:
        read_steps(tmp_path / "log.csv")
    assert "private" not in str(refusal.value).replace(str(tmp_path), "")


def test_a_record_in_place_of_the_header_is_not_quoted(tmp_path):
    (tmp_path / "log.csv").write_text("private,1970-01-31,x,a,1\n")
    with pytest.raises(InputError, match="its first row seems to hold data"):
        read_steps(tmp_path / "log.csv")


@pytest.mark.parametrize("condition", ["true", "hash(i) = 1"], ids=["rows", "no rows"])
def test_ctrl_c_within_a_query_is_a_keyboard_interrupt(condition):
    def query_at_length():
        with open_table(random_log(0), ["state"]) as table:
            threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
            table.database.rows(f"SELECT max(hash(i)) FROM range({10**15}) r(i) WHERE {condition}")

    with pytest.raises(KeyboardInterrupt):
        query_at_length()


@pytest.mark.parametrize(
    ("name", "action", "reward", "rows", "arms"),
    [
        ("actg175.txt", "arms", "cd496", 2139, 4),
        ("bmi.csv", "A1", "month12BMI", 210, 2),
        ("hillstrom.csv.gz", "treatment", "spend", 64_000, 3),
        ("mimic_heartsteps.csv.gz", "intervention", "logstep_30min", 7770, 2),
        ("rust_bus.csv", "action", "odometer", 15_568, 2),
    ],
)
def test_published_data(name, action, reward, rows, arms):
    if not (SHARED / name).exists():
        pytest.skip("the reference data is not beside this checkout")
    log = read_log(SHARED / name, Reading(action=action, reward=reward), horizon=1)
    truth = pd.read_csv(SHARED / name, sep=" " if name.endswith(".txt") else ",")
    assert (log.account.rows, len(log.trajectories.space.actions)) == (rows, arms)
    assert log.trajectories.rewards.sum() == pytest.approx(
        truth.dropna(subset=action)[reward].sum()
    )
