import zipfile

import numpy as np
import pytest

from posterity import InputError
from posterity.io import archive
from posterity.io.archive import read_archive, write_archive


@pytest.fixture
def saved(tmp_path):
    path = tmp_path / "agent.state"
    write_archive(path, "agent", 2, {"seed": 2**100}, {"file": np.eye(2), "a/b": np.array(3)})
    return path


def test_round_trip_to_exactly_the_path(saved):
    version, document, arrays = read_archive(saved, "agent", 2)
    assert (version, document) == (2, {"seed": 2**100})
    assert {name: array.tolist() for name, array in arrays.items()} == {
        "file": [[1, 0], [0, 1]],
        "a/b": 3,
    }
    assert list(saved.parent.iterdir()) == [saved]


def test_other_kinds_and_newer_versions_are_refused(saved, tmp_path):
    with pytest.raises(InputError, match="Upgrade"):
        read_archive(saved, "agent", 1)
    with pytest.raises(InputError, match="not a saved model"):
        read_archive(saved, "model", 2)
    np.savez(tmp_path / "plain.npz", x=1)
    with pytest.raises(InputError, match="not a saved agent"):
        read_archive(tmp_path / "plain.npz", "agent", 2)


def test_a_failed_write_keeps_the_old_file(saved):
    before = saved.read_bytes()
    with pytest.raises(ValueError, match="allow_pickle"):
        write_archive(saved, "agent", 2, {}, {"x": np.array([{}])})
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


def test_pickles_are_never_loaded(tmp_path):
    np.savez(tmp_path / "pickled.npz", x=np.array([{}]))
    with pytest.raises(InputError, match="pickled"):
        read_archive(tmp_path / "pickled.npz", "agent", 1)


def test_a_file_cut_short_gives_one_error(saved):
    whole = saved.read_bytes()
    for length in range(0, len(whole), 37):
        saved.write_bytes(whole[:length])
        with pytest.raises(InputError, match="damaged"):
            read_archive(saved, "agent", 2)


def test_an_array_that_overstates_its_size_gives_one_error(tmp_path):
    header = {"descr": "<f8", "fortran_order": False, "shape": (10**7, 10**7)}
    with zipfile.ZipFile(tmp_path / "x.npz", "w") as file, file.open("x.npy", "w") as entry:
        np.lib.format.write_array_header_1_0(entry, header)
    with pytest.raises(InputError, match="damaged"):
        read_archive(tmp_path / "x.npz", "agent", 1)


def test_the_size_limit_holds_both_ways(saved, monkeypatch):
    monkeypatch.setattr(archive, "MAX_BYTES", 100)
    with pytest.raises(InputError, match="over the limit"):
        write_archive(saved, "agent", 2, {}, {})
    with pytest.raises(InputError, match="over the limit"):
        read_archive(saved, "agent", 2)
