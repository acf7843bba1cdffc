"""From a file or a data frame to a `Table` of the wanted columns. Every table is read here."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from posterity._core.errors import InputError
from posterity._core.types import TableLike
from posterity.io.columns import players_named
from posterity.io.formats import scan_path
from posterity.io.frames import scan_frame
from posterity.io.scans import Database, Scan, name_key, positions_of
from posterity.io.table import PLAIN, Table, TableOptions

_OPTION = r"(sheet|categorical|not[-_]missing)="


@contextlib.contextmanager
def open_table(
    source: TableLike,
    required: Sequence[str],
    optional: Sequence[str] = (),
    options: TableOptions = PLAIN,
) -> Iterator[Table]:
    """Read these columns of a file, or of a pandas or Polars frame."""
    source, options = split_options(source, options)
    with _open_scan(source, required, optional, options.sheet) as (database, name, scan):
        if "action" in required:
            _refuse_game(list(map(str, scan.names)), name)
        positions = positions_of(scan.names, required, optional, name)
        positions = positions or positions_of(scan.names, optional, (), name)  # which names them
        table = Table(database, name, scan, positions, options)
        if not len(table):
            raise InputError(f"{name} has no rows below its header.")
        yield table


def _refuse_game(columns: list[str], source: str) -> None:
    players = [name for name, own in players_named(columns).items() if "reward" in own]
    if len(players) > 1 and "action" not in map(name_key, columns):
        raise InputError(
            f"{source} has no column 'action', but an action and a reward for each of the players "
            f"{', '.join(players)}. Read a game's log with fit_game (posterity fit-game), and a "
            "game's model with read_game."
        )


def column_names(
    source: TableLike, known: Sequence[str], options: TableOptions = PLAIN
) -> list[str]:
    """All the names in the header that holds the `known` ones."""
    source, options = split_options(source, options)
    with _open_scan(source, known, (), options.sheet) as (_, _, scan):
        return list(map(str, scan.names))


def split_options(
    source: TableLike, options: TableOptions = PLAIN
) -> tuple[TableLike, TableOptions]:
    """A path may carry options of its own, as an environment's name does: book.xlsx:sheet=Costs."""
    if not isinstance(source, str | os.PathLike):
        return source, options
    path, *listed = re.split(f"[:,]{_OPTION}", os.fspath(source))
    for key, value in zip(listed[::2], listed[1::2], strict=True):
        if key == "sheet":
            options = replace(options, sheet=value)
        elif key == "categorical":
            options = replace(options, categorical=[*options.categorical, *value.split(",")])
        else:
            options = replace(options, not_missing=[*options.not_missing, *value.split(",")])
    return path, options


@contextlib.contextmanager
def _open_scan(
    source: TableLike, required: Sequence[str], optional: Sequence[str], sheet: str | int | None
) -> Iterator[tuple[Database, str, Scan]]:
    import duckdb

    name = source if isinstance(source, str) else "The table"
    database = Database()
    try:
        if isinstance(source, str):
            scan = scan_path(database, source, required, optional, sheet)
        else:
            scan = scan_frame(database, source)
        yield database, name, scan
    except duckdb.Error as error:
        if isinstance(error, duckdb.OutOfMemoryException):
            raise InputError(f"{name} is too large for this computer's memory.") from None
        cause = database.explain(str(error))
        raise InputError(cause or f"{name} is damaged or cut short. Save it again.") from None
    finally:
        database.close()
