"""From a file or a data frame to a `Table` of the wanted columns.

Columns enter SQL by position and values as parameters, so no text of the user's becomes a query.
"""

import contextlib
import glob
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import duckdb

from posterity._core.errors import InputError
from posterity.io.files import readable_file
from posterity.io.header import check_quotes, find_header, positions_of, row_numbers
from posterity.io.table import Table

PARQUET_SUFFIXES = (".parquet", ".pq")
_OFFLINE: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "temp_directory": "",  # private data is never spilled to disk
}
_SAVE_AS_CSV = "Save it as CSV in UTF-8, or as Parquet."

Locate = Callable[[Sequence[Any]], dict[str, int]]


@contextlib.contextmanager
def open_table(
    source: Any, required: Sequence[str], optional: Sequence[str] = ()
) -> Iterator[Table]:
    """Read these columns of a CSV, TSV or Parquet file, or of a pandas or Polars frame."""
    is_file = isinstance(source, str | os.PathLike)
    name = os.fspath(source) if is_file else "The table"

    def locate(names: Sequence[Any]) -> dict[str, int]:
        positions = positions_of(names, required, optional, name)
        return positions or positions_of(names, optional, (), name)  # which then names them

    with duckdb.connect(config=_OFFLINE) as database:
        database.execute("SET enable_progress_bar = false")
        table = Table(database, name)
        try:
            if not is_file:
                _load_frame(table, source, locate)
            elif Path(source).suffix.lower() in PARQUET_SUFFIXES:
                _load_parquet(table, readable_file(source), locate)
            else:
                _load_text(table, readable_file(source), required or optional, locate)
        except UnicodeDecodeError:
            raise InputError(f"{name} is not UTF-8 text. {_SAVE_AS_CSV}") from None
        except duckdb.Error as error:
            raise InputError(f"{name} cannot be read. {_cause(error)} {_SAVE_AS_CSV}") from None
        if not len(table):
            raise InputError(f"{name} has no rows below its header.")
        yield table


def column_names(source: Any, known: Sequence[str]) -> list[str]:
    """All the names in the header that holds the `known` ones, or none if it cannot be read."""
    if not isinstance(source, str | os.PathLike):
        return list(map(str, getattr(source, "columns", ())))
    with contextlib.suppress(UnicodeDecodeError, duckdb.Error):  # `open_table` will say why
        if Path(source).suffix.lower() not in PARQUET_SUFFIXES:
            return find_header(readable_file(source), known).names
        with duckdb.connect(config=_OFFLINE) as database:
            return database.read_parquet(glob.escape(str(readable_file(source)))).columns
    return []


def _load_text(table: Table, file: Path, required: Sequence[str], locate: Locate) -> None:
    header = find_header(file, required)
    positions = locate(header.names)
    check_quotes(file, header, table.name)
    width = max(at for at, name in enumerate(header.names) if name.strip()) + 1
    # One spare column catches a row that a stray separator has shifted.
    columns = {f"c{at}": "VARCHAR" for at in range(len(header.names) + 1)}
    table.separator = header.separator
    table.row_numbers = lambda: row_numbers(file, header)
    table.load(
        """read_csv($path, columns = $columns, delim = $separator, skip = $skip, header = false,
            auto_detect = false, quote = '"', escape = '"', null_padding = true, parallel = false,
            strict_mode = false, compression = 'none', hive_partitioning = false)""",
        positions,
        {
            "path": glob.escape(str(file)),
            "columns": columns,
            "separator": header.separator,
            "skip": header.rows_above + 1,
        },
        spare=range(width, len(columns)),
    )


def _load_parquet(table: Table, file: Path, locate: Locate) -> None:
    scan = "read_parquet($path, hive_partitioning = false, can_have_nan = true)"
    path = {"path": glob.escape(str(file))}
    names = [row[0] for row in table.database.execute(f"DESCRIBE FROM {scan}", path).fetchall()]
    table.load(scan, locate(names), path)


def _load_frame(table: Table, frame: Any, locate: Locate) -> None:
    if _is_frame(frame, "pandas"):
        if named := [name for name in frame.index.names if name and name not in frame.columns]:
            frame = frame.reset_index(named)
        positions = locate(list(frame.columns))
        columns = frame.iloc[:, list(positions.values())].set_axis(range(len(positions)), axis=1)
        for at in range(len(positions)):
            columns[at] = _in_plain_type(columns[at])
    elif _is_frame(frame, "polars"):
        positions = locate(frame.columns)
        chosen = frame.select(frame.to_series(at).alias(name) for name, at in positions.items())
        # Given the frame itself, DuckDB would ask for PyArrow.
        columns = SimpleNamespace(__arrow_c_stream__=chosen.__arrow_c_stream__)
    else:
        raise InputError(
            f"Give a file's path, or a pandas or Polars DataFrame, not a {type(frame).__name__}."
        )
    # A type guessed from a sample of Python objects would fail on the odd one out, unnamed.
    table.database.execute("SET pandas_analyze_sample = 0")
    table.database.register("frame", columns)
    table.load("frame", {name: at for at, name in enumerate(positions)})


def _in_plain_type(column: Any) -> Any:
    """pandas' bins as text, its periods as dates, and its durations as days."""
    kind = getattr(column.dtype, "categories", column).dtype.name
    if kind.startswith(("interval", "period")):
        is_period = column.dtype.name.startswith("period")
        return column.dt.to_timestamp() if is_period else column.astype("string")
    return column.dt.total_seconds() / 86400 if kind.startswith("timedelta") else column


def _is_frame(source: Any, library: str) -> bool:
    return library in sys.modules and isinstance(source, sys.modules[library].DataFrame)


def _cause(error: duckdb.Error) -> str:
    """DuckDB's message, without its advice on options that are not the user's to set."""
    message = re.split(r"\n\s*(?:\n|Possible|file =|The search space)", str(error))[0]
    lines = message.partition("Error: ")[2].splitlines()
    return " ".join(f"{line.strip()[:200].rstrip('.')}." for line in lines[:4] if line.strip())
