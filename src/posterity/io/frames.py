"""Data frames: a user's own, and those that pyreadstat makes of Stata, SPSS and SAS files."""

import io
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from posterity._core.errors import InputError
from posterity.io.delimited import encoding_of
from posterity.io.scans import Content, Database, Scan, unless_damaged
from posterity.mdp.labels import folded

if TYPE_CHECKING:
    import pandas as pd

_XPORT_RECORD_BYTES = 80


def scan_frame(database: Database, frame: Any) -> Scan:
    """A pandas or Polars frame."""
    if _is_frame(frame, "pandas"):
        if named := [name for name in frame.index.names if name and name not in frame.columns]:
            frame = frame.reset_index(named)

        def select(positions: Sequence[int]) -> str:
            columns = {f"c{to}": frame.iloc[:, at] for to, at in enumerate(positions)}
            return select_frame(database, columns)

    elif _is_frame(frame, "polars"):

        def select(positions: Sequence[int]) -> str:
            chosen = frame.select(
                frame.to_series(at).alias(f"c{to}") for to, at in enumerate(positions)
            )
            # Given the frame itself, DuckDB would ask for PyArrow.
            stream = SimpleNamespace(__arrow_c_stream__=chosen.__arrow_c_stream__)
            database.connection.register("frame", stream)
            return "FROM frame"

    else:
        raise InputError(
            f"Give a file's path, or a pandas or Polars DataFrame, not a {type(frame).__name__}."
        )
    return Scan(list(frame.columns), select)


def _is_frame(source: Any, library: str) -> bool:
    return library in sys.modules and isinstance(source, sys.modules[library].DataFrame)


def select_frame(database: Database, columns: Mapping[str, "pd.Series"]) -> str:
    import pandas as pd

    plain = {
        name: _in_plain_type(column).reset_index(drop=True) for name, column in columns.items()
    }
    # A type guessed from a sample of Python objects would fail on the odd one out, unnamed.
    database.connection.execute("SET pandas_analyze_sample = 0")
    database.connection.register("frame", pd.DataFrame(plain, copy=False))
    return "FROM frame"


def _in_plain_type(column: Any) -> Any:
    """pandas' bins and bytes as text, its periods as dates, and its durations as days."""
    kind = getattr(column.dtype, "categories", column).dtype.name
    if kind.startswith(("interval", "period")):
        is_period = column.dtype.name.startswith("period")
        return column.dt.to_timestamp() if is_period else column.astype("string")
    if kind.startswith(("timedelta", "duration")):
        return column.astype(kind).dt.total_seconds() / 86400
    if kind.startswith(("object", "bytes")) and bytes in set(map(type, column)):
        encoded = {cell for cell in column if isinstance(cell, bytes)}
        encoding = encoding_of(io.BytesIO(b"\n".join(sorted(encoded))))
        return column.astype(object).map(
            lambda cell: (
                cell.decode(encoding, "backslashreplace") if isinstance(cell, bytes) else cell
            )
        )
    return column


def as_text(cell: Any) -> str:
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def scan_statistical(database: Database, content: Content, name: str, kind: str) -> Scan:
    """A column with value labels is read as those labels, and as its codes beside them.

    pyreadstat empties the cells that the file declares to be missing.
    """
    import pyreadstat

    def read(**options: Any) -> tuple["pd.DataFrame", Any]:
        with unless_damaged(name, "a Stata, SPSS or SAS file"), content.open() as file:
            reader = _read_xport if kind == "xport" else getattr(pyreadstat, f"read_{kind}")
            return reader(file, **options)

    _, metadata = read(metadataonly=True)
    value_labels = metadata.variable_value_labels or _sas_labels(content, metadata, name)

    def select(positions: Sequence[int]) -> str:
        names = [metadata.column_names[at] for at in positions]
        frame, _ = read(usecols=list(set(names)), dates_as_pandas_datetime=True)
        columns = {f"c{place}": frame[column] for place, column in enumerate(names)}
        for place, column in enumerate(names):
            if labels := value_labels.get(column):
                codes = frame[column]
                texts = _distinct_labels(codes.dropna().unique(), labels)
                columns |= {f"c{place}": codes.map(texts).astype(object), f"c{place}_codes": codes}
        return select_frame(database, columns)

    return Scan(metadata.column_names, select, value_labels=value_labels)


def _read_xport(file: Any, **options: Any) -> tuple["pd.DataFrame", Any]:
    """SAS's transport file records neither its length nor its encoding."""
    import pyreadstat

    if file.seek(0, io.SEEK_END) % _XPORT_RECORD_BYTES:
        raise EOFError
    try:
        file.seek(0)
        return pyreadstat.read_xport(file, **options)
    except UnicodeDecodeError:
        file.seek(0)
        return pyreadstat.read_xport(file, encoding="WINDOWS-1252", **options)


def _distinct_labels(codes: Iterable[Any], labels: Mapping[Any, str]) -> dict[Any, str]:
    """Codes that share a value label stay apart, as "other (8)" and "other (9)"."""
    texts = {code: labels.get(code) or as_text(code) for code in codes}
    uses = Counter(map(folded, texts.values()))
    return {
        code: text if uses[folded(text)] == 1 else f"{text} ({as_text(code)})"
        for code, text in texts.items()
    }


def _sas_labels(content: Content, metadata: Any, name: str) -> dict[str, dict[Any, str]]:
    """SAS keeps value labels in a catalogue beside the data."""
    import pyreadstat

    if metadata.file_format != "sas7bdat" or not isinstance(file := content.place, Path):
        return {}
    for catalogue in (file.with_suffix(".sas7bcat"), file.with_name("formats.sas7bcat")):
        if catalogue.is_file():
            with unless_damaged(f"The catalogue of {name}", "a SAS catalogue"):
                formats = pyreadstat.read_sas7bcat(str(catalogue))[1].value_labels
            return {
                column: formats.get(key, {}) for column, key in metadata.variable_to_label.items()
            }
    return {}
