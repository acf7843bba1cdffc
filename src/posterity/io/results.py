"""A folder of results. It never takes the place of another experiment's, or of a user's files."""

import json
import tempfile
from collections.abc import Iterable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from posterity._core.errors import InputError
from posterity.io.files import PathLike, atomic_file, user_path
from posterity.io.writing import to_json, write_csv

VERSION = 1
RUNS_INDEX = "experiment.json"  # of stored runs, which may not yet have a result
_INDEX = "result.json"
_FIGURE_FORMATS = ("png", "pdf")


def writable_folder(folder: PathLike) -> Path:
    """Make the folder, and check that it takes files."""
    path = user_path(folder)
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise InputError(
            f"Cannot use {folder} for the results: {error.strerror}. Name a folder that you can "
            "write to."
        ) from None
    return path


def claim_folder(
    folder: PathLike,
    settings: Any,
    tables: Iterable[str] = (),
    figures: Iterable[str] = (),
    pages: Iterable[str] = (),
) -> Path:
    """Make the folder, unless writing there would fail, or lose what other settings produced."""
    path = writable_folder(folder)
    names = [
        _INDEX,
        *(f"{name}.csv" for name in tables),
        *_images(figures),
        *(f"{name}.html" for name in pages),
    ]
    taken = [name for name in names if (path / name).exists()]
    begun = [RUNS_INDEX] if (path / RUNS_INDEX).exists() else []
    for index, files in ((_INDEX, taken), (RUNS_INDEX, begun)):
        if files and _stored_settings(path / index) != json.loads(to_json(settings)):
            raise InputError(
                f"{path} already holds {files[0]}, which this experiment did not write. Choose "
                "another folder, or empty this one."
            )
    return path


def write_results(
    folder: PathLike,
    settings: Any,
    document: dict[str, Any],
    tables: Mapping[str, Any],
    figures: Mapping[str, Any],
    pages: Mapping[str, str] | None = None,
) -> None:
    """With no `settings`, only the very same result may be written over."""
    settings = settings or document
    path = claim_folder(folder, settings, tables, figures, pages or ())
    index = {"format": VERSION, "posterity": version("posterity"), "settings": settings} | document
    with atomic_file(path / _INDEX) as file:  # first, so that a broken-off write can be repeated
        file.write(to_json(index).encode())
    for name, table in tables.items():
        write_csv(table, path / f"{name}.csv")
    for name, page in (pages or {}).items():
        with atomic_file(path / f"{name}.html") as file:
            file.write(page.encode())
    for image, name in _images(figures).items():
        from matplotlib import rc_context

        # Publishers refuse the Type 3 fonts that Matplotlib embeds by default.
        with rc_context({"pdf.fonttype": 42}), atomic_file(path / image) as file:
            figures[name].savefig(file, format=image.rpartition(".")[2], dpi=200)


def _images(figures: Iterable[str]) -> dict[str, str]:
    return {f"{name}.{kind}": name for name in figures for kind in _FIGURE_FORMATS}


def _stored_settings(index: Path) -> Any:
    try:
        return json.loads(index.read_bytes())["settings"]
    except (OSError, ValueError, KeyError, TypeError):
        return None
