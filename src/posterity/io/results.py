"""A folder of results. It replaces only our own earlier results from the same input.

`result.json` holds the settings, which say what the input was, and a checksum of each file, which
tells our files from those that a user put there or has edited.
"""

import contextlib
import glob
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from posterity._core.errors import InputError
from posterity.io.files import (
    PathLike,
    atomic_path,
    checksum,
    draft_in,
    refusal_to_replace,
    user_path,
)
from posterity.io.loading import split_options
from posterity.io.writing import dump_csv, to_json

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

VERSION = 1
INPUT = "input_checksums"  # the setting that says what the input held; version 0.1.0 had none
RUNS_INDEX = "experiment.json"  # of stored runs, which may not yet have a result
_INDEX = "result.json"
_FIGURE_FORMATS = ("png", "pdf")
_ADDED_SINCE = (
    "iqm.",
    "tests.",
    "table.tex",
    "time-to-learn.",
    "scaling-",
    "sensitivity-",
)  # 0.1.0


def input_checksums(*sources: PathLike | None) -> list[str]:
    """For the settings: those of the files that these paths, folders or patterns name."""
    files: list[Path] = []
    for source in (user_path(str(split_options(one)[0])) for one in sources if one):
        matches = [source] if source.exists() else map(Path, glob.glob(str(source), recursive=True))  # noqa: PTH207
        for match in sorted(matches):
            files += sorted(match.rglob("*")) if match.is_dir() else [match]
    return [checksum(file) for file in files if file.is_file()]


def writable_folder(folder: PathLike) -> Path:
    """Make the folder, and check that it takes files."""
    path = user_path(folder)
    try:
        path.mkdir(parents=True, exist_ok=True)
        with draft_in(path):  # on Windows, `tempfile` would try other names for ever
            return path
    except OSError as error:
        raise InputError(
            f"Cannot use {folder} for the results: {error.strerror}. Name a folder that you can "
            "write to."
        ) from None


def claim_folder(
    folder: PathLike,
    settings: Any,
    tables: Iterable[str] = (),
    figures: Iterable[str] = (),
    pages: Iterable[str] = (),
    *,
    force: bool = False,
) -> Path:
    """Make the folder, unless writing these results there would fail or lose something.

    Call it before long work, so that a refusal does not come at the end.
    """
    path = writable_folder(folder)
    if force:
        return path
    settings = json.loads(to_json(settings))
    for index in (path / _INDEX, path / RUNS_INDEX):
        stored = _read_index(index).get("settings")
        if isinstance(stored, dict) and INPUT in settings:  # if it has none, the results will tell
            stored = {INPUT: settings[INPUT]} | stored
        if index.exists() and _given(stored) != _given(settings):
            raise _from_another_input(index)
    earlier = _read_index(path / _INDEX)
    names = [f"{name}.csv" for name in tables] + list(map(_page_file, pages))
    for name in [*names, *_images(figures)]:
        if (path / name).exists() and not _is_ours(path / name, earlier):
            raise refusal_to_replace(path / name, "an earlier result as posterity wrote it")
    return path


def write_results(
    folder: PathLike,
    settings: Any,
    document: dict[str, Any],
    tables: Mapping[str, "pd.DataFrame"],
    figures: Mapping[str, "Figure"],
    pages: Mapping[str, str] | None = None,
    *,
    force: bool = False,
    like: PathLike | None = None,
) -> None:
    """Write all the files or none. With no `settings`, only the very same result is replaced.

    `like` is a file that the results derive from, whose permissions they take.
    """
    settings, pages = settings or document, pages or {}
    path = claim_folder(folder, settings, tables, figures, pages, force=force)
    earlier, checksums = _read_index(path / _INDEX), {}
    if earlier and not force and INPUT in settings and INPUT not in earlier["settings"]:
        results = {
            key: earlier[key] for key in earlier.keys() - {"format", "posterity", "settings"}
        }
        is_same = _is_from_same_log if "transitions" in results else _has_same_numbers
        if not is_same(json.loads(to_json(document)), results):
            raise _from_another_input(path / _INDEX)
    with contextlib.ExitStack() as drafts:  # none takes its place until all are written

        @contextlib.contextmanager
        def opened(name: str) -> Iterator[IO[bytes]]:
            draft = drafts.enter_context(atomic_path(path / name, like))
            with draft.open("wb") as file:
                yield file
            checksums[name] = checksum(draft)

        for name, table in tables.items():
            with opened(f"{name}.csv") as file:
                dump_csv(table, file)
        for name, page in pages.items():
            with opened(_page_file(name)) as file:
                file.write(page.encode())
        for image, name in _images(figures).items():
            with opened(image) as file:
                _save_figure(figures[name], file, image.rpartition(".")[2])
        header = {"format": VERSION, "posterity": version("posterity"), "settings": settings}
        with opened(_INDEX) as file:
            file.write(to_json(header | document | {"files": checksums}).encode())
    for old in path.iterdir():  # what is left of the earlier results would pass for the new
        is_left = old.name in earlier.get("files", ()) and old.name not in checksums
        if is_left and _is_ours(old, earlier):
            old.unlink()


def _given(settings: Any) -> Any:
    """Without options that are not set, so that adding an option leaves old folders the same."""
    if not isinstance(settings, dict):
        return settings
    return {k: v for k, v in settings.items() if v is not False and v not in (None, [], {})}


def _from_another_input(index: Path) -> InputError:
    return InputError(
        f"{index.parent} already holds {index.name}, from another input or other settings. Choose "
        "another folder, or replace the results with --force (in Python, force=True)."
    )


def _is_from_same_log(new: dict[str, Any], old: dict[str, Any]) -> bool:
    """Whether a fit of version 0.1.0 counted the same rows, and found practice worth the same.

    Its other numbers came from another method.
    """
    counts = {key: old.get(key) for key in ("rows", "transitions", "subjects")}
    now, before = new.get("current"), old.get("current")
    if not (now and before):
        return _has_same_numbers(new, counts)
    leeway = 0.05 * (before["high"] - before["low"])
    is_close = math.isclose(now["estimate"], before["estimate"], rel_tol=1e-6, abs_tol=leeway)
    return is_close and _has_same_numbers(new, counts)


def _has_same_numbers(new: Any, old: Any) -> bool:
    """Whether a document has every number of an older one, up to rounding."""
    if isinstance(old, dict):
        return isinstance(new, dict) and all(_has_same_numbers(new.get(k), old[k]) for k in old)
    if isinstance(old, list):
        is_as_long = isinstance(new, list) and len(new) == len(old)
        return is_as_long and all(map(_has_same_numbers, new, old))
    if isinstance(old, int | float):
        return isinstance(new, int | float) and math.isclose(new, old, abs_tol=1e-12)
    return True


def _save_figure(figure: "Figure", file: IO[bytes], kind: str) -> None:
    from matplotlib import rc_context

    undated = {"CreationDate": None} if kind == "pdf" else None  # so that a result repeats exactly
    with rc_context({"pdf.fonttype": 42}):  # publishers refuse the default, Type 3
        figure.savefig(file, format=kind, dpi=200, metadata=undated)


def _page_file(name: str) -> str:
    return name if "." in name else f"{name}.html"


def _images(figures: Iterable[str]) -> dict[str, str]:
    return {f"{name}.{kind}": name for name in figures for kind in _FIGURE_FORMATS}


def _read_index(file: Path) -> dict[str, Any]:
    """Empty unless it is ours."""
    try:
        index = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return index if isinstance(index, dict) and {"format", "settings"} <= index.keys() else {}


def _is_ours(file: Path, index: dict[str, Any]) -> bool:
    if "files" not in index:  # results of version 0.1.0, or none at all
        return bool(index) and not file.name.startswith(_ADDED_SINCE)
    return file.is_file() and index["files"].get(file.name) == checksum(file)
