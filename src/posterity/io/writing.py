"""CSV and JSON that other programs read safely."""

import json
import math
from collections.abc import Mapping
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from posterity.io.files import PathLike, output_path

if TYPE_CHECKING:
    import pandas as pd

_FORMULA_SIGNS = ("=", "+", "-", "@")
_LINE_END = "\r\n"  # with it, a cell is quoted if it holds either of these characters


def write_csv(
    frame: "pd.DataFrame",
    path: PathLike,
    kind: str = "table",
    *,
    force: bool = False,
    like: PathLike | None = None,
) -> None:
    """Write `csv_text`. The other arguments are those of `output_path`."""
    with output_path(path, kind, force=force, like=like) as draft, draft.open("wb") as file:
        dump_csv(frame, file)


def dump_csv(frame: "pd.DataFrame", file: IO[bytes]) -> None:
    _inert_frame(frame).to_csv(file, index=False, lineterminator=_LINE_END)


def csv_text(frame: "pd.DataFrame") -> str:
    """Without the index. Text that a spreadsheet would run gets a leading apostrophe."""
    return _inert_frame(frame).to_csv(index=False, lineterminator=_LINE_END)


def _inert_frame(frame: "pd.DataFrame") -> "pd.DataFrame":
    safe = frame.rename(columns=_inert)
    for position, dtype in enumerate(frame.dtypes):
        if dtype.kind == "O":
            column = frame.iloc[:, position].astype(object)
            if any(map(_is_formula, set(column))):
                safe.isetitem(position, np.fromiter(map(_inert, column), object, len(column)))
    return safe


def _inert(cell: Any) -> Any:
    return f"'{cell}" if _is_formula(cell) else cell


def as_meant(text: str) -> str:
    """A cell without the apostrophe that `write_csv` puts before a formula."""
    return text[1:] if text.startswith("'") and _is_formula(text[1:]) else text


def _is_formula(cell: Any) -> bool:
    if not (isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_SIGNS)):
        return False
    try:
        return not math.isfinite(float(cell))
    except ValueError:
        return True


def to_json(document: Any, indent: int | None = 2) -> str:
    """Strict JSON: NaN and infinities become null, and keys become text."""
    return json.dumps(_strict(document), indent=indent, allow_nan=False)


def _strict(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {str(key): _strict(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(entry) for entry in value]
    return value
