"""The wanted columns of a user's table, held in DuckDB, and how they are found by name.

Columns enter SQL by position, and text through `quoted`, so nothing of the user's becomes a query.
"""

import glob
import io
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from posterity._core.errors import InputError

MAX_TITLE_ROWS = 100
_ROWS_NAMED = 5
_SPACES = "' \t\r\n\u00a0\u200b\ufeff'"
_OFFLINE: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "temp_directory": "",  # private data is never spilled to disk
}


class Content(NamedTuple):
    """A file's bytes: on disk, or in memory once they have been unpacked or decoded."""

    place: Path | bytes

    def open(self) -> IO[bytes]:
        return self.place.open("rb") if isinstance(self.place, Path) else io.BytesIO(self.place)


class Database:
    """A DuckDB connection in memory, which never reaches the network or writes a file."""

    def __init__(self) -> None:
        import duckdb

        self.connection = duckdb.connect(config=_OFFLINE)
        self.connection.execute("SET enable_progress_bar = false")

    def rows(self, query: str) -> list[tuple[Any, ...]]:
        return self.connection.execute(query).fetchall()

    def path_of(self, content: Content) -> str:
        """SQL for the path by which DuckDB reads this content."""
        if isinstance(content.place, Path):
            return quoted(glob.escape(str(content.place)))
        from fsspec import AbstractFileSystem

        scheme = f"content{len(self.connection.list_filesystems())}"

        class Memory(AbstractFileSystem):
            protocol = scheme
            cachable = False

            def info(self, path: str, **_: Any) -> dict[str, Any]:
                return {"name": path, "size": content.open().seek(0, io.SEEK_END), "type": "file"}

            def _open(self, *_: Any, **__: Any) -> IO[bytes]:
                return content.open()

        self.connection.register_filesystem(Memory())
        return f"'{scheme}://table'"


class Scan(NamedTuple):
    """What the reader of a format has found, before it reads the rows."""

    names: Sequence[Any]
    select: Callable[[Sequence[int]], str]  # a query for the columns at these places, as c0, c1, …
    first_row: int = 1  # its number, as a spreadsheet shows it
    separator: str | None = None
    explain: Callable[[str], str | None] = lambda message: None  # DuckDB's error, in our words


class Header(NamedTuple):
    names: list[str]
    rows_above: int
    matches: int  # how many of the wanted names it holds

    @property
    def rank(self) -> tuple[int, int, int]:
        return self.matches, -self.rows_above, len(self.names)


def find_header(rows: Iterable[Sequence[Any]], known: Sequence[str]) -> Header:
    """The first row that holds the most of the known names."""
    wanted = set(map(_key, known))
    headers = (
        Header(list(map(str, row)), above, len(wanted & set(map(_key, row))))
        for above, row in enumerate(rows)
        if any(str(cell).strip() for cell in row)
    )
    return max(headers, key=lambda header: header.rank, default=Header([], 0, 0))


def positions_of(
    names: Sequence[Any], required: Sequence[str], optional: Sequence[str], source: str
) -> dict[str, int]:
    """Where each wanted column is. Letter case, spaces, hyphens and underscores do not count."""
    positions = {}
    for wanted in (*required, *optional):
        found = [at for at, name in enumerate(names) if _key(name) == _key(wanted)]
        if len(found) > 1:
            found = [at for at in found if names[at] == wanted] or found
        if len(found) > 1:
            raise InputError(f"{source} has {len(found)} columns named {wanted!r}. Keep one.")
        if found:
            positions[wanted] = found[0]
    if missing := [name for name in required if name not in positions]:
        shown = ", ".join(repr(str(name)[:40]) for name in names[:20]) or "none"
        raise InputError(
            f"{source} has no column {' or '.join(map(repr, missing))}. It needs a header row "
            f"with {', '.join(required)}; its columns are: {shown}."
        )
    return positions


def _key(name: Any) -> str:
    return re.sub(r"[\s_\ufeff-]", "", str(name)).casefold()


def quoted(text: str) -> str:
    """Text as an SQL literal."""
    return "'" + text.replace("'", "''") + "'"


class Table:
    """The SQL table `cells`: `position` in the source, and each wanted column as `column(name)`.

    Text is trimmed, an empty cell is NULL, and blank rows are left out. Typed sources keep their
    types. Make one with `open_table`.
    """

    def __init__(
        self, database: Database, name: str, scan: Scan, positions: dict[str, int]
    ) -> None:
        self.database = database.connection
        self.name = name
        self.separator = scan.separator
        self._first_row = scan.first_row
        self._columns = {name: f"c{at}" for at, name in enumerate(positions)}
        query = scan.select(list(positions.values()))
        kinds = {column: kind for column, kind, *_ in database.rows(f"DESCRIBE {query}")}
        self._types = {name: kinds[column] for name, column in self._columns.items()}
        cells = ", ".join(f"{_cleaned(column, kind)} AS {column}" for column, kind in kinds.items())
        filled = " OR ".join(f"{column} IS NOT NULL" for column in self._columns.values())
        self.database.execute(
            f"""CREATE TABLE cells AS
            FROM (SELECT row_number() OVER () - 1 AS position, {cells} FROM ({query}))
            WHERE {filled}"""
        )
        if "surplus" in kinds:
            self.refuse(
                "surplus IS NOT NULL",
                "more cells than the header",
                "Put quotes around a cell with a separator.",
            )

    def __len__(self) -> int:
        return self.count("true")

    def __contains__(self, name: str) -> bool:
        return name in self._columns

    def column(self, name: str) -> str:
        """A column's name in SQL."""
        return self._columns[name]

    def is_numeric(self, name: str) -> bool:
        kind = self._types[name]
        return kind.endswith(("INT", "INTEGER")) or kind in ("FLOAT", "DOUBLE", "BOOLEAN")

    def is_text(self, name: str) -> bool:
        return _is_text(self._types[name])

    def count(self, condition: str) -> int:
        query = f"SELECT count(*) FROM cells WHERE {condition}"
        return self.database.execute(query).fetchall()[0][0]

    def any(self, condition: str) -> bool:
        return bool(self.database.execute(f"FROM cells WHERE {condition} LIMIT 1").fetchall())

    def array(self, expression: str, joined: str = "") -> np.ndarray:
        """An expression that is never NULL, for each row in the source's order."""
        query = f"SELECT {expression} AS value FROM cells {joined} ORDER BY position"
        return np.asarray(self.database.execute(query).fetchnumpy()["value"])

    def require(self, *names: str) -> None:
        """Refuse empty cells in these columns."""
        for name in names:
            self.refuse(
                f"{self.column(name)} IS NULL", f"no {name}", "Fill it in, or drop the row."
            )

    def refuse(self, condition: str, fault: str, remedy: str, show: str | None = None) -> None:
        """If any row meets the SQL condition, name the first few, with their cells of `show`."""
        count = self.count(condition)
        if not count:
            return
        cell = "NULL" if show is None else f"left({self.column(show)}::VARCHAR, 40)"
        query = f"SELECT position, {cell} FROM cells WHERE {condition} ORDER BY 1 LIMIT ?"
        cells = dict(self.database.execute(query, [_ROWS_NAMED]).fetchall())
        rows = ", ".join(
            f"{self._first_row + position}" + ("" if show is None else f" ({text!r})")
            for position, text in cells.items()
        )
        more = f" and {count - len(cells):,} more" if count > len(cells) else ""
        raise InputError(
            f"{self.name} has {fault} in {'row' if count == 1 else 'rows'} {rows}{more}. {remedy}"
        )

    def refuse_rows(
        self, rows: np.ndarray, fault: str, remedy: str, show: str | None = None
    ) -> None:
        """Like `refuse`, for indices into this table's arrays."""
        if len(rows):
            self.database.register("faulty", {"place": self.array("position")[rows]})
            self.refuse("position IN (SELECT place FROM faulty)", fault, remedy, show)


def _is_text(kind: str) -> bool:
    return kind == "VARCHAR" or kind.startswith("ENUM")


def _cleaned(column: str, kind: str) -> str:
    if column == "surplus":
        return f"CASE WHEN surplus != '' THEN nullif(trim(surplus, {_SPACES}), '') END"
    if _is_text(kind):
        text = f"{column}::VARCHAR"
        # Trimming every cell would take four times as long as reading it.
        return f"""CASE WHEN {text} BETWEEN '!' AND '~' AND ({text})[-1] BETWEEN '!' AND '~'
            THEN {text} ELSE nullif(trim({text}, {_SPACES}), '') END"""
    return f"nullif({column}, 'NaN')" if kind in ("FLOAT", "DOUBLE") else column
