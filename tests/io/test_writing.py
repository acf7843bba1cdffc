import csv
import json

import numpy as np
import pandas as pd
import pytest

from posterity import InputError
from posterity.io.writing import to_json, write_csv


@pytest.mark.parametrize("dtype", [object, "string", "category"])
def test_text_never_becomes_a_formula_and_numbers_are_untouched(tmp_path, dtype):
    labels = pd.Series(["=1+1", " @x", "-1", "-1+A1", "a\r=b", "None"], dtype=dtype)
    frame = pd.DataFrame({"=name": labels, "value": -0.1})
    write_csv(frame, tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(newline="") as file:
        names, values = zip(*csv.reader(file), strict=True)
    assert names == ("'=name", "'=1+1", "' @x", "-1", "'-1+A1", "a\r=b", "None")
    assert set(values[1:]) == {"-0.1"}
    assert frame.iloc[0, 0] == "=1+1"


def test_writing_keeps_a_link_and_private_permissions(tmp_path):
    target, link = tmp_path / "target.csv", tmp_path / "link.csv"
    target.touch(mode=0o600)
    link.symlink_to(target)
    write_csv(pd.DataFrame({"x": [1]}), link)
    assert target.read_text() == "x\n1\n"
    assert target.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("name", ["", "missing/out.csv"])
def test_an_unwritable_path_is_named(tmp_path, name):
    with pytest.raises(InputError, match="Cannot write"):
        write_csv(pd.DataFrame({"x": [1]}), tmp_path / name)


def test_json_is_strict():
    document = {(0, 1): np.array([np.nan, -np.inf, 1.5]), np.int64(2): np.bool_(True)}
    assert json.loads(to_json(document)) == {"(0, 1)": [None, None, 1.5], "2": True}
