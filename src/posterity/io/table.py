"""The wanted columns of a user's table, held in DuckDB."""

import re
import string
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from posterity._core.errors import InputError
from posterity._core.options import converted
from posterity.io.frames import as_text
from posterity.io.scans import Database, Scan, name_key, positions_of, quoted
from posterity.io.value_labels import doubtful_codes
from posterity.mdp.labels import as_list

_ROWS_NAMED = 5
_CODES_NAMED = 12
_OWN_MARKER = re.compile(r"(\w[^=<>]*)=")  # "x<=5" is a marker for every column
_OWN_CODE = re.compile(_OWN_MARKER.pattern + r" *-?[\d.]+ *")
_SPACES = "' \t\r\n\u00a0\u200b\ufeff'"
# How R, spreadsheets, databases, pandas, SAS and Stata write a missing value. "None" is a label.
_MISSING = (
    *("NA", "<NA>", "NaN", "-NaN", "nan", "-nan", "Nan", "NAN", "NaT", "<missing>", "<undefined>"),
    *("N/A", "n/a", "N/a", "n.a.", "N.A.", "#NA", "#N/A", "#n/a", "#N/A N/A", "(blank)"),
    *("#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?", "#NULL!", "#SPILL!", "#CALC!", "#ERROR!"),
    *("#NV", "#N/D", "#N/B", "#WERT!", "#VALEUR!", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"),
    *("NULL", "Null", "null", "(null)", "(NULL)", "<null>", "[NULL]", "\\N"),
    *("__HIVE_DEFAULT_PARTITION__", ".", "._", *(f".{letter}" for letter in string.ascii_letters)),
)


@dataclass(frozen=True)
class TableOptions:
    """What a user may say about any table.

    Attributes:
        sheet: a workbook's sheet, by name or counted from 1; or a file within a zip archive.
        categorical: the columns whose cells are codes, so that 1.1 and 1.10 are two labels.
        missing: what else stands for an empty cell; or, as "pain=99", in one column only.
        not_missing: usual markers, such as NA, that are labels here; and, as "pain=5" or
            "pain=all", labelled codes that are real values.
    """

    sheet: str | int | None = None
    categorical: Sequence[str] = ()
    missing: Sequence[Any] = ()
    not_missing: Sequence[str] = ()

    def __post_init__(self) -> None:
        categorical = [str(name).strip() for name in as_list(self.categorical)]
        object.__setattr__(self, "categorical", categorical)
        for name in ("missing", "not_missing"):
            object.__setattr__(self, name, as_markers(getattr(self, name)))


def as_markers(given: Any) -> list[str]:
    """From a marker, several, or a mapping from columns to theirs, as pandas takes."""
    if isinstance(given, Mapping):
        return [f"{name}={_marker(one)}" for name, own in given.items() for one in as_list(own)]
    markers: list[str] = []
    for text in map(_marker, as_list(given)):
        is_several = _OWN_CODE.fullmatch(text.partition(",")[0])  # as on the command line
        markers += map(str.strip, text.split(",")) if is_several else [text]
    return markers


def _marker(given: Any) -> str:
    """The number 9.0 is written as 9, which also matches the cells 9.0 and 9.00."""
    text = str(given).strip()
    return text.removesuffix(".0") if isinstance(given, float | np.floating) else text


def refuse_stray_codes(markers: Sequence[str]) -> None:
    """In `pain=8,9`, the 9 would empty cells of every column, such as subject 9 and day 9."""
    for own, code in pairwise(markers):
        if (match := _OWN_CODE.fullmatch(own)) and _numbers([code]):
            raise InputError(
                f"It is unclear whether {code} is missing only in {match[1]}. If so, write "
                f"{own},{match[1]}={code}. If it is missing in every column, put it first."
            )


def _for_column(markers: Sequence[str], name: str) -> list[str]:
    return [*markers, *_only_for(markers, name)]


def _only_for(markers: Sequence[str], name: str) -> list[str]:
    """The value of each marker that is written as `name=value`."""
    parts = (marker.partition("=") for marker in markers)
    return [
        value.strip() for key, is_own, value in parts if is_own and name_key(key) == name_key(name)
    ]


PLAIN = TableOptions()


class Table:
    """The SQL table `cells`: `position` in the source, and each wanted column as `column(name)`.

    Text is trimmed, an empty or missing cell is NULL, and blank rows are left out. Typed sources
    keep their types, with durations as days. Make one with `open_table`.
    """

    def __init__(
        self,
        database: Database,
        name: str,
        scan: Scan,
        positions: dict[str, int],
        options: TableOptions,
    ) -> None:
        self.database = database
        self.name = name
        self.separator = scan.separator
        self.header = scan.names
        self.has_sheets = scan.has_sheets
        self._first_row = scan.first_row
        self._options = options
        self._counts: dict[str, tuple[int, int]] = {}
        self._columns = {name: f"c{at}" for at, name in enumerate(positions)}
        self._value_labels = {
            name: scan.value_labels.get(str(scan.names[at]), {}) for name, at in positions.items()
        }
        query = scan.select(list(positions.values()))
        kinds = {column: kind for column, kind, *_ in database.rows(f"DESCRIBE {query}")}
        cells = ", ".join(f"{_cleaned(column, kind)} AS {column}" for column, kind in kinds.items())
        filled = " OR ".join(f"{column} IS NOT NULL" for column in self._columns.values())
        self.database.rows(
            f"""CREATE TABLE cells AS
            FROM (SELECT row_number() OVER () - 1 AS position, {cells} FROM ({query}))
            WHERE {filled}"""
        )
        self._types = {column: kind for column, kind, *_ in database.rows("DESCRIBE cells")}
        self._drop_units_and_totals()
        if "surplus" in kinds:
            self.refuse(
                "surplus IS NOT NULL",
                "more cells than the header",
                "Put quotes around a cell with a separator.",
            )
        self.markers: dict[str, list[str]] = {}  # the usual ones that each column held
        for name, column in list(self._columns.items()):
            if f"{column}_codes" in kinds:
                self._columns[_codes_of(name)] = f"{column}_codes"
            self._empty_missing_cells(name, options)

    def _drop_units_and_totals(self) -> None:
        """Drop a first row of units in brackets, and a last row that says Total.

        Each must have an empty cell, so that no whole record is taken for one.
        """
        columns = self._columns.values()
        units = (
            rf"regexp_full_match(coalesce({c}::VARCHAR, '-'), '[-–]|[(\[]\D+[)\]]')"
            for c in columns
        )
        says = " OR ".join(
            f"regexp_full_match({c}::VARCHAR, '(?i)(grand )?totals?:?')" for c in columns
        )
        lacks = " OR ".join(f"{column} IS NULL" for column in columns)
        [(last,)] = self.database.rows("SELECT coalesce(max(position), 0) FROM cells")
        is_units = f"position = 0 AND {' AND '.join(units)} AND ({lacks})"
        if self.any(is_units):
            self.database.rows(f"DELETE FROM cells WHERE {is_units}")
        is_total = f"position = {last} AND ({says}) AND ({lacks})"
        if self.any(is_total) and self.count(says) == 1:
            self.database.rows(f"DELETE FROM cells WHERE {is_total}")

    def _empty_missing_cells(self, name: str, options: TableOptions) -> None:
        columns = [self.column(one) for one in (name, _codes_of(name)) if one in self]
        conditions = []
        if self.is_text(name):
            kept = _for_column(options.not_missing, name)
            usual = ", ".join(quoted(text) for text in _MISSING if text not in kept)
            is_marker = f"{self.column(name)} IN ({usual})"
            if found := self.distinct(name, is_marker):
                self.markers[name] = found
                conditions.append(is_marker)
        if given := ", ".join(map(quoted, _for_column(options.missing, name))):
            for text in (f"{column}::VARCHAR" for column in columns):
                conditions += [
                    f"{text} IN ({given})",
                    f"regexp_replace({text}, '[.,]0+$', '') IN ({given})",
                ]
        if conditions:
            emptied = ", ".join(f"{column} = NULL" for column in columns)
            self.database.rows(f"UPDATE cells SET {emptied} WHERE {' OR '.join(conditions)}")

    def refuse_misspelt_options(self) -> None:
        """Each column that `categorical` or `missing` names must be in the header."""
        own = [match[1].strip() for match in map(_OWN_MARKER.match, self._options.missing) if match]
        names = list(dict.fromkeys([*self._options.categorical, *own]))
        positions_of(self.header, names, (), self.name)

    def __len__(self) -> int:
        return self.count("true")

    def __contains__(self, name: str) -> bool:
        return name in self._columns

    def column(self, name: str) -> str:
        """A column's name in SQL."""
        return self._columns[name]

    def as_quantity(self, name: str, are_amounts: bool = False) -> str:
        """The column to read for numbers or times, among which NA is never a label.

        Under value labels that are words, it is the column of their codes. Any that may stand
        for no answer are refused, unless the caller can tell that all `are_amounts`.
        """
        if self._options.not_missing:
            self._empty_missing_cells(name, PLAIN)
        codes = _codes_of(name)
        is_word = (
            f"{self.column(name)} IS NOT NULL AND try_cast({self.column(name)} AS DOUBLE) IS NULL"
        )
        if not (codes in self and self.any(is_word)):
            return name
        is_odd_no = (
            f"lower({self.column(name)}) = 'no' AND {self.column(codes)}::VARCHAR NOT LIKE '0%'"
        )
        if self.all_match(name, "(?i)yes|no") and self.any(is_odd_no):
            raise InputError(
                f"{self.name} has a {name} of yes or no, whose code for no is not 0. Recode it "
                "as 1 for yes and 0 for no."
            )
        if not are_amounts:
            self._refuse_doubtful_codes(name)
        return codes

    def _refuse_doubtful_codes(self, name: str) -> None:
        if "all" in (real := _only_for(self._options.not_missing, name)):
            return
        labels = self._value_labels[name]
        labels = {number: labels[code] for code in labels for number in _numbers([code])}
        values = _numbers(self.distinct(_codes_of(name)))
        given = _only_for(self._options.missing, name)
        missing = _numbers(given) | {code for code in labels if labels[code] in given}
        doubtful = doubtful_codes(values, set(labels), missing) - _numbers(real)
        if codes := sorted(doubtful):
            listed = [f"{as_text(code)} {labels[code]!r}" for code in codes]
            if len(listed) > _CODES_NAMED:
                listed[_CODES_NAMED // 2 : -_CODES_NAMED // 2] = ["..."]
            example = [as_text(codes[0])] if len(codes) == 1 else ["CODE", "CODE"]
            markers = [f"{name}={code}" for code in example]
            raise InputError(
                f"{self.name} has labelled codes in {name}, which is used as a number: "
                f"{', '.join(listed)}. If these are all real values of {name}, say --not-missing "
                f"{name}=all (in Python, not_missing={name + '=all'!r}). If any stand for no "
                f"answer, say --missing {','.join(markers)} (missing={markers})."
            )

    def has_value_labels(self, name: str) -> bool:
        return _codes_of(name) in self

    def is_numeric(self, name: str) -> bool:
        kind = self._types[self.column(name)]
        return kind.endswith(("INT", "INTEGER")) or kind in ("FLOAT", "DOUBLE", "BOOLEAN")

    def is_text(self, name: str) -> bool:
        return self._types[self.column(name)] == "VARCHAR"

    def is_date(self, name: str) -> bool:
        return self._types[self.column(name)].startswith(("DATE", "TIMESTAMP"))

    def is_categorical(self, name: str) -> bool:
        """Whether the user has said that its cells are codes."""
        return name_key(name) in map(name_key, self._options.categorical)

    def all_match(self, name: str, pattern: str) -> bool:
        """Whether every cell that is not empty matches a regular expression, from end to end."""
        return not self.any(
            f"NOT regexp_full_match({self.column(name)}::VARCHAR, {quoted(pattern)})"
        )

    def distinct(self, name: str, condition: str = "true") -> list[str]:
        """The texts in a column, sorted."""
        query = f"""SELECT DISTINCT {self.column(name)}::VARCHAR AS text FROM cells
            WHERE {condition} AND {self.column(name)} IS NOT NULL ORDER BY text"""
        return [text for (text,) in self.database.rows(query)]

    def count(self, condition: str) -> int:
        query = f"SELECT count(*) FROM cells WHERE {condition}"
        return self.database.rows(query)[0][0]

    def counts(self, name: str) -> tuple[int, int]:
        """How many of a column's cells are filled, and how many of those differ."""
        if name not in self._counts:
            query = (
                f"SELECT count({self.column(name)}), count(DISTINCT {self.column(name)}) FROM cells"
            )
            [self._counts[name]] = self.database.rows(query)
        return self._counts[name]

    def any(self, condition: str) -> bool:
        return bool(self.database.rows(f"FROM cells WHERE {condition} LIMIT 1"))

    def array(self, expression: str, joined: str = "") -> np.ndarray:
        """An expression that is never NULL, for each row in the source's order."""
        order = "ORDER BY position" if joined else ""  # only a join disturbs it
        query = f"SELECT {expression} FROM cells {joined} {order}"
        return self.database.array(query)

    def require(self, *names: str) -> None:
        """Refuse empty cells in these columns."""
        for name in names:
            remedy = f"Fill it in, or drop the row. {self.about_markers(name)}".strip()
            self.refuse(f"{self.column(name)} IS NULL", f"no {name}", remedy)

    def about_markers(self, name: str) -> str:
        """A sentence on the markers for missing that a column held, if it held any."""
        markers = self.markers.get(name)
        if not markers or self.all_match(name, r"[-+−.,]?\d.*"):  # among numbers there is no doubt
            return ""
        return (
            f"In {name}, {' and '.join(markers[:3])} counts as missing. If it is a label, say "
            f"--not-missing {markers[0]} (not_missing in Python)."
        )

    def refuse(self, condition: str, fault: str, remedy: str, show: str | None = None) -> None:
        """If any row meets the SQL condition, name the first few, with their cells of `show`."""
        count = self.count(condition)
        if not count:
            return
        cell = "NULL" if show is None else f"{self.column(show)}::VARCHAR"
        query = f"SELECT position, {cell} FROM cells WHERE {condition} ORDER BY 1 LIMIT ?"
        cells = dict(self.database.rows(query, [_ROWS_NAMED]))
        rows = ", ".join(
            f"{self._first_row + position}" + ("" if show is None else f" ({_shown(text)})")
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
            self.database.connection.register("faulty", {"place": self.array("position")[rows]})
            self.refuse("position IN (SELECT place FROM faulty)", fault, remedy, show)


def _codes_of(name: str) -> str:
    """The name of the column that holds the codes behind this one's value labels."""
    return f"{name} (as a code)"


def _numbers(codes: Iterable[Any]) -> set[float]:
    """Those that are numbers, even if they are kept as text."""
    found = (converted(str(code)) for code in codes)
    return {float(number) for number in found if not isinstance(number, str)}


def _shown(cell: str | None) -> str:
    """A stray quote may have joined other cells, and whole rows, to one of several lines."""
    return "a cell of several lines" if cell and "\n" in cell else repr(cell and cell[:40])


def _cleaned(column: str, kind: str) -> str:
    """SQL for a column in one of a few plain types."""
    if column == "surplus":
        return f"CASE WHEN surplus != '' THEN nullif(trim(surplus, {_SPACES}), '') END"
    if kind in ("VARCHAR", "BLOB") or kind.startswith("ENUM"):
        text = f"{column}::VARCHAR"
        if kind == "BLOB":  # what is not UTF-8 keeps its bytes, written as \\xE9
            text = f"coalesce(try(decode({column})), {text})"
        # Trimming every cell would take four times as long as reading it.
        return f"""CASE WHEN {text} BETWEEN '!' AND '~' AND ({text})[-1] BETWEEN '!' AND '~'
            THEN {text} ELSE nullif(trim({text}, {_SPACES}), '') END"""
    if kind == "INTERVAL":
        return f"epoch({column}) / 86400"
    if re.fullmatch(r"DECIMAL\(\d+,\s*\d+\)", kind):
        return f"{column}::{'HUGEINT' if kind.endswith(',0)') else 'DOUBLE'}"
    if kind == "DOUBLE":  # pandas.read_sas gives 2⁻²⁶⁰ for a zero
        return f"CASE WHEN {column} = {2.0**-260} THEN 0 ELSE nullif({column}, 'NaN') END"
    return f"nullif({column}, 'NaN')" if kind == "FLOAT" else column
