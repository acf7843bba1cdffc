"""From a file or a data frame to a `Table` of the wanted columns."""

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from posterity._core.errors import InputError
from posterity._core.types import TableLike
from posterity.io.delimited import scan_text
from posterity.io.files import readable_file
from posterity.io.table import Content, Database, Scan, Table, positions_of


@contextlib.contextmanager
def open_table(
    source: TableLike, required: Sequence[str], optional: Sequence[str] = ()
) -> Iterator[Table]:
    """Read these columns of a file, or of a pandas or Polars frame."""
    with _open_scan(source, required or optional) as (database, name, scan):
        positions = positions_of(scan.names, required, optional, name)
        positions = positions or positions_of(scan.names, optional, (), name)  # which names them
        table = Table(database, name, scan, positions)
        if not len(table):
            raise InputError(f"{name} has no rows below its header.")
        yield table


def column_names(source: TableLike, known: Sequence[str]) -> list[str]:
    """All the names in the header that holds the `known` ones."""
    with _open_scan(source, known) as (_, _, scan):
        return list(map(str, scan.names))


@contextlib.contextmanager
def _open_scan(source: TableLike, known: Sequence[str]) -> Iterator[tuple[Database, str, Scan]]:
    import duckdb

    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "The table"
    database, scan = Database(), None
    try:
        if not isinstance(source, str | os.PathLike):
            scan = _scan_frame(database, source)
        elif Path(source).suffix.lower() in (".parquet", ".pq"):
            scan = _scan_parquet(database, Content(readable_file(source)))
        else:
            scan = scan_text(database, Content(readable_file(source)), name, known)
        yield database, name, scan
    except duckdb.Error as error:  # its message may quote whole rows
        cause = scan and scan.explain(str(error))
        raise InputError(cause or f"{name} cannot be read. Save it again.") from None
    finally:
        database.connection.close()


def _scan_parquet(database: Database, content: Content) -> Scan:
    path = database.path_of(content)
    rows = f"read_parquet({path}, hive_partitioning = false, can_have_nan = true)"
    names = [name for name, *_ in database.rows(f"DESCRIBE FROM {rows}")]
    return Scan(names, lambda positions: _select(positions, rows))


def _select(positions: Sequence[int], rows: str) -> str:
    cells = (f"#{at + 1} AS c{place}" for place, at in enumerate(positions))
    return f"SELECT {', '.join(cells)} FROM {rows}"


def _scan_frame(database: Database, frame: Any) -> Scan:
    is_pandas = _is_frame(frame, "pandas")
    if not (is_pandas or _is_frame(frame, "polars")):
        raise InputError(
            f"Give a file's path, or a pandas or Polars DataFrame, not a {type(frame).__name__}."
        )
    if is_pandas and (named := [n for n in frame.index.names if n and n not in frame.columns]):
        frame = frame.reset_index(named)

    def select(positions: Sequence[int]) -> str:
        if is_pandas:
            columns = frame.iloc[:, list(positions)].set_axis(range(len(positions)), axis=1)
            for place in range(len(positions)):
                columns[place] = _in_plain_type(columns[place])
        else:
            chosen = frame.select(
                frame.to_series(at).alias(f"c{place}") for place, at in enumerate(positions)
            )
            # Given the frame itself, DuckDB would ask for PyArrow.
            columns = SimpleNamespace(__arrow_c_stream__=chosen.__arrow_c_stream__)
        # A type guessed from a sample of Python objects would fail on the odd one out, unnamed.
        database.connection.execute("SET pandas_analyze_sample = 0")
        database.connection.register("frame", columns)
        return _select(range(len(positions)), "frame")

    return Scan(list(frame.columns), select)


def _in_plain_type(column: Any) -> Any:
    """pandas' bins as text, its periods as dates, and its durations as days."""
    kind = getattr(column.dtype, "categories", column).dtype.name
    if kind.startswith(("interval", "period")):
        is_period = column.dtype.name.startswith("period")
        return column.dt.to_timestamp() if is_period else column.astype("string")
    return column.dt.total_seconds() / 86400 if kind.startswith("timedelta") else column


def _is_frame(source: Any, library: str) -> bool:
    return library in sys.modules and isinstance(source, sys.modules[library].DataFrame)
