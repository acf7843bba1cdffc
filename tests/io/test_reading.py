import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from posterity import InputError
from posterity.io.columns import flags, labels, numbers
from posterity.io.loading import open_table

CLEAN = "site name,dose\nNone,0.5\nNorth,1250.25\n"


@pytest.fixture
def save(tmp_path):
    def save(text, name="table.csv"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return save


def read(source):
    with open_table(source, ["site name", "dose"]) as table:
        names, (indices,) = labels(table, "site name")
        return [names[at] for at in indices], numbers(table, "dose")[0].tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.encode("utf-16"),
        "\ufeff\n" + CLEAN,
        f"```csv\n{CLEAN}```\n",
        CLEAN.replace("dose\n", "dose\n,(mg)\n") + "Total,\n",
        '  "site name"   dose\n  None    0.5\n  North 1250.25\n',
        '"site name" "dose" "note"\n"1" "None" 0.5 "a \\"b\\" c"\n"2" "North" 1250.25 NA\n',
        '\ufeff{"site name": "None", "dose": 0.5}\r\n{"dose": 1250.25, "site name": "North"}\r\n',
        ("Année\n" + CLEAN).encode("cp1252"),
        ("Title\n" + CLEAN).replace("\n", "\r\r\n"),
        'site name,dose\n  "None",0.5\nNorth,   "1,250.25"\n',
        pytest.param(f"site name,dose,note\nNone,0.5,{'x' * 140_000}\nNorth,1250.25,\n", id="long"),
        CLEAN.replace("\n", "\r\n", 1),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " | "),
        '\n"Doses" by site, 2020\n"a\nnote"\n\n' + CLEAN,
        'sep=;\nSite_Name; DOSE \n\n"None";0,5\n;\n  \nNorth;1.250,25',
        'id,Dose,x,site-name,\n1,50%,"a,\nb",None\n2,"1,250.25",,North,,,\n',
        "site name;dose\nNone;5e-1\nNorth;1\u202f250.25\n",
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(save, text):
    assert read(save(text)) == (["None", "North"], [0.5, 1250.25])


def test_frames_and_parquet_read_like_a_file(tmp_path):
    columns = {"Site Name": [" None", "North", None], "dose": [0.5, 1250.25, np.nan]}
    pl.DataFrame(columns).write_parquet(tmp_path / "t[1].parquet")
    frame = pd.DataFrame(columns)
    for source in (
        frame,
        frame.astype("category"),
        frame.set_index("Site Name"),
        pl.DataFrame(columns),
        tmp_path / "t[1].parquet",
    ):
        assert read(source) == (["None", "North"], [0.5, 1250.25])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Title\n\nsite name,dose\n\na,1\n\nb,high\n", r"row 7 \('high'\)"),
        ("site name,dose\na,-inf\nb,inf\nc,1\n", r"rows 2 \('-inf'\), 3 \('inf'\)\."),
        ("site name;dose\na;0,5\nb;0.5\nc;1,5\n", r"row 3 \('0.5'\).*one decimal mark"),
        ("site name;dose\na;1.234\n", "ambiguous dose in row 2"),
        ('site name,dose\na,"1,234"\n', "ambiguous dose in row 2"),
        ("site name,dose\na,1\nb,0,5\n", "more cells than the header in row 3"),
        ('site name,dose,note\na,1,"open\nb,2,x\n', "quote in row 2"),
        ('site name,dose,note\na,1,"\nb,2,x\n', "quote in row 2"),
        ('site name,dose,note\na,1,"""open\nb,2,""\n', "quote in row 2"),
        ('site name,dose\na,1\n"b" c,2\n', "quote in row 3"),
        ("site,dose\na,1\n", "no column 'site name'.*'site', 'dose'"),
        ("site name,dose,dose\na,1,2\n", "2 columns named 'dose'"),
        ("site name,dose\n,\n", "no rows"),
        ("", "no column"),
        ("site name,dose\ncafé,1\n".encode() + b"b\xff,2\n", "byte in line 3"),
    ],
)
def test_a_fault_is_named(save, text, message):
    with pytest.raises(InputError, match=message):
        read(save(text))


@pytest.mark.parametrize(("other", "expected"), [("0,5", 1234), ("0.5", 1.234)])
def test_another_column_settles_the_decimal_mark(save, other, expected):
    with open_table(save(f"a;b\n1.234;{other}\n"), ["a", "b"]) as table:
        assert numbers(table, "a", "b")[0].tolist() == [expected]


@pytest.mark.parametrize("label", ["é" * 499 + "日" * 400, "a,", "a\nb\n", 'say "a"'], ids=range(4))
def test_a_quoted_label_comes_back_whole(save, label):
    cell = label.replace('"', '""')
    assert read(save(f'dose,site name\n1,"{cell}"')) == ([label.strip()], [1])


def test_negative_numbers_as_accountants_write_them(save):
    with open_table(save('x\n(1.5)\n2.5-\n−3\n"(1,000.5)"\n１２\n'), ["x"]) as table:
        assert numbers(table, "x")[0].tolist() == [-1.5, -2.5, -3, -1000.5, 12]


def test_a_typed_column_says_nothing_of_the_decimal_mark():
    frame = pd.DataFrame({"a": ["1,234"], "b": [0.5]})
    with open_table(frame, ["a", "b"]) as table, pytest.raises(InputError, match="ambiguous"):
        numbers(table, "a", "b")


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=20, database=None)
@given(
    st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1), st.sampled_from(".,")
)
def test_numbers_are_read_to_the_last_digit(values, mark):
    frame = pd.DataFrame({"x": [repr(value).replace(".", mark) for value in [0.5, *values]]})
    with open_table(frame, ["x"]) as table:
        assert numbers(table, "x")[0].tolist() == [0.5, *values]


def test_paths_and_column_names_are_only_text(save):
    name = "x\"); DROP TABLE cells; --'"
    save("other\n1\n", "it's a1.csv")
    path = save('"' + name.replace('"', '""') + '"\n7\n', "it's a[1].csv")
    with open_table(path, [name]) as table:
        assert numbers(table, name)[0].tolist() == [7]
    for source in (path.with_name("*.csv"), path.parent):
        with pytest.raises(InputError, match="Cannot read"):
            read(source)


def test_labels_flags_and_empty_cells(save):
    path = save("n,word,done\n10,low,Yes\n9.0,HIGH,0\n-1,Low,\n,low,TRUE\n")
    with open_table(path, ["n", "word"], ["done", "absent"]) as table:
        assert "absent" not in table
        names, (indices,) = labels(table, "n")
        assert (names, indices.tolist()) == ([-1, 9, 10], [2, 1, 0, -1])
        assert labels(table, "word")[0] == ["low", "HIGH"]
        assert flags(table, "done").tolist() == [True, False, False, True]
        assert np.isnan(numbers(table, "n")[0][3])
        with pytest.raises(InputError, match="no n in row 5"):
            table.require("n")
        with pytest.raises(InputError, match="neither true nor false in rows 2"):
            flags(table, "word")
