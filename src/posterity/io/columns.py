"""A table's columns as arrays: numbers, flags and labels. Every cast is made here."""

import re
from collections import Counter, defaultdict
from typing import Any

import numpy as np

from posterity._core.errors import whole_number
from posterity.io.table import Table
from posterity.io.writing import as_meant
from posterity.mdp.labels import MAX_LABELS, WHOLE_IDENTIFIER, folded

_TRUE, _FALSE = "('true', 't', 'yes', 'y', '1', '1.0')", "('false', 'f', 'no', 'n', '0', '0.0')"
_UNMARKED = ""  # for a column whose numbers are not written in digits
_WHOLE_NUMBER = re.compile(r"([+-]?[0-9]{1,20})(?:[.,]00?)?")


def numbers(table: Table, *names: str) -> list[np.ndarray]:
    """Finite numbers, and NaN for an empty cell.

    The decimal mark is the one under which every cell of a column is a number. Where either would
    do, as for 1.234, the other columns named decide, or else the separator if it is the usual one.
    """
    readings = {name: _readings(table, name) for name in names}
    written = [fitting for fitting in readings.values() if _UNMARKED not in fitting]
    marks = {mark for fitting in written if len(fitting) == 1 for mark in fitting}
    arrays = []
    for name, fitting in readings.items():
        if len(fitting) == 1:
            [mark] = fitting
        elif len(marks) == 1:
            [mark] = marks
        else:
            mark, other = (",", ".") if table.separator == ";" else (".", ",")
            table.refuse(
                f"contains({table.column(name)}::VARCHAR, '{other}')",
                f"an ambiguous {name}",
                f"The {other!r} could mark decimals or thousands. Write numbers without marks for "
                f"thousands, and with {mark!r} before decimals.",
                show=name,
            )
        arrays.append(table.array(f"coalesce({fitting[mark]}, 'NaN')"))
    return arrays


def _readings(table: Table, name: str) -> dict[str, str]:
    """SQL for the column's numbers, under each decimal mark that fits all its cells."""
    column = table.column(name)
    if table.is_numeric(name):
        table.refuse(f"isinf({column}::DOUBLE)", f"an infinite {name}", "Give a finite number.")
        return {_UNMARKED: f"{column}::DOUBLE"}
    word = f"lower({column}::VARCHAR)"
    if not table.any(f"{word} NOT IN ('true', 'false')"):
        return {_UNMARKED: f"({word} = 'true')::DOUBLE"}
    readings = {".": _number(column, ".", ","), ",": _number(column, ",", ".")}
    unfit = {
        mark: f"{column} IS NOT NULL AND NOT coalesce(isfinite({reading}), false)"
        for mark, reading in readings.items()
    }
    fitting = {mark: readings[mark] for mark in readings if not table.any(unfit[mark])}
    if not fitting:
        table.refuse(
            min(unfit.values(), key=table.count),
            f"a {name} that is not a finite number",
            "Write plain numbers, with one decimal mark throughout.",
            show=name,
        )
    return fitting


def _number(column: str, decimal: str, thousands: str) -> str:
    """SQL for a cell's number, or NULL: 1234.5, 1,234.5, 1 234.5, 1.2e3 or 12%."""
    cell = f"{column}::VARCHAR"
    text = f"replace({cell}, '−', '-')"
    gap = f"[{thousands} \u00a0\u202f''’]"
    whole = rf"[1-9]\d{{0,2}}({gap}\d{{3}})+|\d*"
    form = rf"[+-]?({whole})([{decimal}]\d*)?([eE][+-]?\d+|[ {chr(0xA0)}]?%)?"
    plain = f"replace(replace(regexp_replace({text}, '{gap}', '', 'g'), ',', '.'), '%', 'e-2')"
    usual = f"replace({cell}, ',', '.')"
    return f"""coalesce(
        CASE WHEN NOT contains({cell}, '{thousands}') THEN try_cast({usual} AS DOUBLE) END,
        CASE WHEN regexp_full_match({text}, '{form}') THEN try_cast({plain} AS DOUBLE) END
    )"""


def flags(table: Table, name: str) -> np.ndarray:
    """True or false, yes or no, 1 or 0. An empty cell is false."""
    word = f"replace(lower(coalesce({table.column(name)}::VARCHAR, '0')), ',', '.')"
    table.refuse(
        f"{word} NOT IN {_TRUE} AND {word} NOT IN {_FALSE}",
        f"a {name} that is neither true nor false",
        "Write true or false, or 1 or 0.",
        show=name,
    )
    return table.array(f"{word} IN {_TRUE}")


def labels(table: Table, *names: str, any_case: bool = True) -> tuple[list[Any], list[np.ndarray]]:
    """The labels that these columns share, and each column as indices, with −1 for an empty cell.

    If all are whole numbers they are ints, in numeric order. Otherwise they are text, in order of
    first appearance, column by column. With `any_case`, spellings that differ only in letter case
    or spacing are one label, written the commonest way.
    """
    stacked = " UNION ALL ".join(
        f"SELECT {table.column(name)}::VARCHAR AS text, ({at}::BIGINT << 40) + position AS place "
        "FROM cells"
        for at, name in enumerate(names)
    )
    [(count,)] = table.database.execute(
        f"""CREATE OR REPLACE TABLE spellings AS
        SELECT text, count(*) AS uses, row_number() OVER (ORDER BY min(place)) - 1 AS id
        FROM ({stacked}) WHERE text IS NOT NULL GROUP BY text"""
    ).fetchall()
    whole_number(f"The number of labels in {names[0]!r}", count, least=0, most=MAX_LABELS)
    uses = dict(table.database.execute("SELECT text, uses FROM spellings ORDER BY id").fetchall())
    meant: list[Any] = [int(match[1]) for text in uses if (match := _WHOLE_NUMBER.fullmatch(text))]
    if len(meant) == len(uses):
        distinct = sorted(set(meant))
    else:
        meant = _commonest_spellings(uses) if any_case else list(uses)
        meant = list(map(as_meant, meant))
        distinct = list(dict.fromkeys(meant))
    index = {label: at for at, label in enumerate(distinct)}
    indices = np.array([*(index[label] for label in meant), -1])
    joins = (f"LEFT JOIN spellings ON text = {table.column(name)}::VARCHAR" for name in names)
    return distinct, [indices[table.array("coalesce(id, -1)", join)] for join in joins]


def ranks(table: Table, *names: str) -> np.ndarray:
    """For identifiers, which may number millions: their order, and −1 where a cell is empty.

    Letter case and spacing do not count, nor does the way in which a whole number is written.
    """
    texts = [f"{table.column(name)}::VARCHAR" for name in names]
    spaced = (
        rf"regexp_replace(lower(nfc_normalize(t{at})), '\s+', ' ', 'g')" for at in range(len(names))
    )
    keys = [rf"regexp_replace({text}, '{WHOLE_IDENTIFIER}', '\1')" for text in spaced]
    order = ", ".join(f"length({key}), {key}" for key in keys)
    table.database.execute(
        f"""CREATE OR REPLACE TABLE ranked AS SELECT *, dense_rank() OVER (ORDER BY {order}) AS rank
        FROM (SELECT DISTINCT {", ".join(f"{text} AS t{at}" for at, text in enumerate(texts))}
            FROM cells)"""
    )
    matches = " AND ".join(f"t{at} = {text}" for at, text in enumerate(texts))
    return table.array("coalesce(rank, 0) - 1", f"LEFT JOIN ranked ON {matches}")


def _commonest_spellings(uses: dict[str, int]) -> list[str]:
    groups: dict[str, Counter[str]] = defaultdict(Counter)
    for text in sorted(uses):  # so that ties do not depend on the order of rows
        groups[folded(text)][text] = uses[text]
    commonest = {key: group.most_common(1)[0][0] for key, group in groups.items()}
    return [commonest[folded(text)] for text in uses]
