"""A versioned JSON document and its arrays, in one `.npz`. Nothing is ever pickled."""

import json
import zipfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import IO, Any

import numpy as np

from posterity._core.errors import InputError
from posterity.io.files import PathLike, output_path, readable_file

MAX_BYTES = 4 * 2**30  # unpacked
_HEADER = "posterity.json"


def write_archive(
    path: PathLike,
    kind: str,
    version: int,
    document: dict[str, Any],
    arrays: dict[str, np.ndarray],
    *,
    force: bool = False,
) -> None:
    """Write to `path` under the rule of `output_path`. `kind` is a noun, such as "model"."""
    header = json.dumps({"kind": kind, "version": version, "document": document})
    entries = {**arrays, _HEADER: np.frombuffer(header.encode(), np.uint8)}
    with (
        output_path(path, kind, force=force, kind_of=_kind_of) as draft,
        draft.open("wb") as file,
        zipfile.ZipFile(file, "w") as archive,
    ):
        for name, array in entries.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, array, allow_pickle=False)
        _check_size(path, archive)  # so that what is written can be read


def _kind_of(path: Path) -> str | None:
    """What a file's header says that it holds, if it is one of our archives."""
    try:
        with zipfile.ZipFile(path) as archive, archive.open(f"{_HEADER}.npy") as entry:
            _check_size(path, archive)
            return json.loads(np.lib.format.read_array(entry).tobytes())["kind"]
    except Exception:  # any other file shows as almost any error
        return None


def read_archive(
    path: PathLike, kind: str, newest_version: int
) -> tuple[int, dict[str, Any], dict[str, np.ndarray]]:
    """The version, document and arrays of an archive of this kind."""
    return open_archive(path, read_arrays(path), kind, newest_version)


def is_archive(arrays: Collection[str]) -> bool:
    """Whether `write_archive` wrote these arrays, rather than a plain `numpy.savez`."""
    return _HEADER in arrays


def open_archive(
    path: PathLike, arrays: dict[str, np.ndarray], kind: str, newest_version: int
) -> tuple[int, dict[str, Any], dict[str, np.ndarray]]:
    """`read_archive`, for arrays that have been read."""
    arrays = dict(arrays)
    try:
        header = json.loads(arrays.pop(_HEADER).tobytes())
        found, version, document = header["kind"], int(header["version"]), dict(header["document"])
    except (KeyError, TypeError, ValueError, OverflowError, RecursionError):
        raise InputError(
            f"{path} is not a saved {kind}. Name a file that posterity saved."
        ) from None
    if found != kind:
        raise InputError(f"{path} holds a saved {found}, not a saved {kind}.")
    if version > newest_version:
        raise InputError(
            f"{path} has format version {version}, and this posterity reads up to "
            f"{newest_version}. Upgrade posterity."
        )
    return version, document, arrays


def read_arrays(path: PathLike) -> dict[str, np.ndarray]:
    """Every array of an `.npz`."""
    return _read_entries(path, np.lib.format.read_array)


def read_shapes(path: PathLike) -> dict[str, tuple[int, ...]]:
    """The shape of every array of an `.npz`, from its header alone."""

    def shape(entry: IO[bytes]) -> tuple[int, ...]:
        npy = np.lib.format
        is_short = npy.read_magic(entry) == (1, 0)
        return (npy.read_array_header_1_0 if is_short else npy.read_array_header_2_0)(entry)[0]

    return _read_entries(path, shape)


def _read_entries(path: PathLike, read: Callable[[IO[bytes]], Any]) -> dict[str, Any]:
    file = readable_file(path)
    try:
        with zipfile.ZipFile(file) as archive:
            _check_size(path, archive)
            return {
                name.removesuffix(".npy"): read(archive.open(name)) for name in archive.namelist()
            }
    except InputError:
        raise
    except Exception as error:  # damage shows as almost any error of zipfile, zlib or NumPy
        if "allow_pickle" in str(error):
            raise InputError(
                f"{path} holds pickled objects, which are unsafe to load. Save only arrays of "
                "numbers or text; save a sparse model with write_model."
            ) from None
        raise InputError(
            f"{path} is damaged, or is not an .npz of arrays ({error}). Save it again."
        ) from None


def _check_size(path: PathLike, archive: zipfile.ZipFile) -> None:
    size = sum(entry.file_size for entry in archive.infolist())
    if size > MAX_BYTES:
        raise InputError(
            f"The arrays of {path} take {size / 2**30:,.1f} GiB, which is over the limit of "
            f"{MAX_BYTES / 2**30:g} GiB. Use sparse transitions, or a smaller batch."
        )
