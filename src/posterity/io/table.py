"""The wanted columns of a user's table, held in DuckDB."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import duckdb
import numpy as np

from posterity._core.errors import InputError

_ROWS_NAMED = 5
_SPACES = "' \t\r\n\u00a0\u200b\ufeff'"


class Table:
    """The SQL table `cells`: `position` in the source, and each wanted column as `column(name)`.

    Text is trimmed, an empty cell is NULL, and blank rows are left out. Typed sources keep their
    types. Make one with `open_table`.
    """

    def __init__(self, database: duckdb.DuckDBPyConnection, name: str) -> None:
        self.database = database
        self.name = name
        self.separator: str | None = None
        self.row_numbers: Callable[[], Iterator[int]] = lambda: itertools.count(1)
        self._columns: dict[str, str] = {}
        self._types: dict[str, str] = {}

    def load(
        self,
        scan: str,
        positions: dict[str, int],
        parameters: dict[str, Any] | None = None,
        spare: Iterable[int] = (),
    ) -> None:
        """Fill `cells` from a scan. Its columns at `spare` have no name, and must be empty."""
        described = self.database.execute(f"DESCRIBE FROM {scan}", parameters).fetchall()
        self._columns = {name: f"c{at}" for at, name in enumerate(positions)}
        self._types = {name: described[at][1] for name, at in positions.items()}
        cells = [
            f"{_cleaned(f'#{at + 1}', self._types[name])} AS {self.column(name)}"
            for name, at in positions.items()
        ]
        surplus = ", ".join([*(_cleaned(f"#{at + 1}", "VARCHAR") for at in spare), "NULL"])
        filled = " OR ".join(f"{column} IS NOT NULL" for column in self._columns.values())
        self.database.execute(
            f"""CREATE TABLE cells AS FROM (
                SELECT row_number() OVER () - 1 AS position, {", ".join(cells)},
                    coalesce({surplus}) IS NOT NULL AS too_long
                FROM {scan}
            ) WHERE {filled}""",
            parameters,
        )
        self.refuse(
            "too_long", "more cells than the header", "Put quotes around a cell with a separator."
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
        numbered = zip(range(max(cells) + 1), self.row_numbers(), strict=False)
        rows = ", ".join(
            f"{number}" if show is None else f"{number} ({cells[position]!r})"
            for position, number in numbered
            if position in cells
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
    if _is_text(kind):
        text = f"{column}::VARCHAR"
        # Trimming every cell would take four times as long as reading it.
        return f"""CASE WHEN {text} BETWEEN '!' AND '~' AND ({text})[-1] BETWEEN '!' AND '~'
            THEN {text} ELSE nullif(trim({text}, {_SPACES}), '') END"""
    return f"nullif({column}, 'NaN')" if kind in ("FLOAT", "DOUBLE") else column
