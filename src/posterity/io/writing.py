"""CSV and JSON that other programs read safely."""

import json
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from posterity.io.files import PathLike, atomic_file

if TYPE_CHECKING:
    import pandas as pd

_FORMULA_SIGNS = ("=", "+", "-", "@")
_LINE_END = "\r\n"  # with it, a cell is quoted if it holds either of these characters


def write_csv(frame: "pd.DataFrame", path: PathLike) -> None:
    """Write without the index. Text that a spreadsheet would run gets a leading apostrophe."""
    with atomic_file(path) as file:
        _inert_frame(frame).to_csv(file, index=False, lineterminator=_LINE_END)


def csv_text(frame: "pd.DataFrame") -> str:
    """What `write_csv` writes."""
    return _inert_frame(frame).to_csv(index=False, lineterminator=_LINE_END)


def _inert_frame(frame: "pd.DataFrame") -> "pd.DataFrame":
    safe = frame.rename(columns=_inert)
    for position, dtype in enumerate(frame.dtypes):
        if dtype.kind == "O":
            column = frame.iloc[:, position].astype(object)
            if risky := {cell: _inert(cell) for cell in set(column) if _is_formula(cell)}:
                safe.isetitem(position, column.replace(risky).array)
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


def to_json(document: Any) -> str:
    """Strict JSON: NaN and infinities become null, and keys become text."""
    return json.dumps(_strict(document), indent=2, allow_nan=False)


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
