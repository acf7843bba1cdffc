"""A table's columns as arrays: numbers, flags and labels. Every cast is made here."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from posterity._core.errors import InputError, whole_number
from posterity.io.table import Table
from posterity.io.writing import as_meant
from posterity.mdp.labels import MAX_LABELS, WHOLE_IDENTIFIER, folded

_TRUE, _FALSE = r"true|t|yes|y|1([.,]0+)?", r"false|f|no|n|0([.,]0+)?"
_UNMARKED = ""  # for a column whose numbers are not written in digits
_WHOLE_NUMBER = re.compile(r"([+-]?[0-9]{1,20})(?:[.,]00?)?")
_DECIMAL = re.compile(r"[+-]?(\d{1,15}[.,]?\d*|[.,]\d+)(e[+-]?\d\d?)?", re.IGNORECASE)
_OF_A_PLAYER = re.compile(r"(action|reward)[\s_-]*([^\s_-].*)", re.IGNORECASE)
_PADDED = re.compile(r"[+-]?0\d.*")


def numbers(table: Table, *names: str) -> list[np.ndarray]:
    """Finite numbers, and NaN for an empty cell.

    The decimal mark is the one under which every cell of a column is a number. Where either would
    do, as for 1.234, the other columns named decide, or else the separator if it is the usual one.
    """
    names = tuple(map(table.as_quantity, names))
    readings = {name: _readings(table, name) for name in names}
    written = [fitting for fitting in readings.values() if _UNMARKED not in fitting]
    marks = {mark for fitting in written if len(fitting) == 1 for mark in fitting}
    arrays = []
    for name in names:
        fitting = readings[name]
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
    fitting, unfit = {}, {}
    for mark, thousands in (".,", ",."):
        for reading in _number(column, mark, thousands):
            unfit[mark] = f"{column} IS NOT NULL AND NOT coalesce(isfinite({reading}), false)"
            if not table.any(unfit[mark]):
                fitting[mark] = reading
                break
    if not fitting:
        table.refuse(
            min(unfit.values(), key=table.count),
            f"a {name} that is not a finite number",
            "Write plain numbers, with one decimal mark throughout.",
            show=name,
        )
    return fitting


def _number(column: str, decimal: str, thousands: str) -> tuple[str, str]:
    """SQL for a cell's number, or NULL.

    The first reads only the usual forms, such as 1234.5 and 1.2e3. The second is far slower, and
    also reads 1,234.5, 1 234.5, 12%, and (12) or 12- for −12.
    """
    cell = f"{column}::VARCHAR"
    usual = f"try_cast({cell} AS DOUBLE)"
    if decimal == ",":
        usual = f"try_cast(replace({cell}, ',', '.') AS DOUBLE)"
        usual = f"CASE WHEN NOT contains({cell}, '.') THEN {usual} END"
    text = f"translate({cell}, '−–－．０１２３４５６７８９', '---.0123456789')"
    text = rf"regexp_replace({text}, '^\((\d.*)\)$|^(\d.*)-$', '-\1\2')"
    gap = f"[{thousands} \u00a0\u202f''’]"
    whole = rf"[1-9]\d{{0,2}}({gap}\d{{3}})+|\d*"
    form = rf"[+-]?({whole})([{decimal}]\d*)?([eE][+-]?\d+|[ {chr(0xA0)}]?%)?"
    plain = f"replace(replace(regexp_replace({text}, '{gap}', '', 'g'), ',', '.'), '%', 'e-2')"
    other = f"CASE WHEN regexp_full_match({text}, '{form}') THEN try_cast({plain} AS DOUBLE) END"
    return usual, f"coalesce({usual}, {other})"


def flags(table: Table, name: str) -> np.ndarray:
    """True or false, yes or no, 1 or 0. An empty cell is false."""
    if not are_flags(table, name):
        name = table.as_quantity(name)
        table.refuse(
            f"NOT regexp_full_match({table.column(name)}::VARCHAR, '(?i){_TRUE}|{_FALSE}')",
            f"a {name} that is neither true nor false",
            "Write true or false, or 1 or 0.",
            show=name,
        )
    true = [text for text in table.distinct(name) if re.fullmatch(_TRUE, text.lower())]
    return table.array(
        f"coalesce(list_contains({true}::VARCHAR[], {table.column(name)}::VARCHAR), false)"
    )


def are_flags(table: Table, name: str) -> bool:
    return table.all_match(name, f"(?i){_TRUE}|{_FALSE}")


def labels(
    table: Table, *names: str, any_case: bool = True, decimals: bool = False
) -> tuple[list[Any], list[np.ndarray]]:
    """The labels that these columns share, and each column as indices, with −1 for an empty cell.

    If all are whole numbers, or with `decimals` any numbers, they are numbers, in order. Otherwise,
    or if they are codes such as 0 and 00, they are text, in order of first appearance, column by
    column. With `any_case`, spellings that differ only in letter case, spacing or a final full
    stop are one label, written the commonest way.
    """
    stacked = " UNION ALL ".join(
        f"SELECT {table.column(name)}::VARCHAR AS text, {at}::BIGINT AS source, position FROM cells"
        for at, name in enumerate(names)
    )
    [(count,)] = table.database.rows(
        f"""CREATE OR REPLACE TABLE spellings AS
        SELECT text, count(*) AS uses, bit_or(1 << source) AS sources,
            row_number() OVER (ORDER BY min((source << 40) + position)) - 1 AS id
        FROM ({stacked}) WHERE text IS NOT NULL GROUP BY text"""
    )
    whole_number(f"The number of labels in {names[0]!r}", count, least=0, most=MAX_LABELS)
    rows = table.database.rows("SELECT text, uses, sources FROM spellings ORDER BY id")
    uses = {text: count for text, count, _ in rows}
    values = {text: value for text in uses if (value := number_in(text)) is not None}
    if _are_codes(table, names, values, {text: sources for text, _, sources in rows}):
        values = {}
    meant: list[Any] = list(values.values())
    if len(meant) == len(uses) and (decimals or all(isinstance(value, int) for value in meant)):
        distinct = sorted(set(meant))
    else:
        meant = _commonest_spellings(
            uses, lambda text: values.get(text, loosely(text) if any_case else text)
        )
        meant = list(map(as_meant, meant))
        distinct = list(dict.fromkeys(meant))
    index = {label: at for at, label in enumerate(distinct)}
    indices = np.array([*(index[label] for label in meant), -1])
    joins = (f"LEFT JOIN spellings ON text = {table.column(name)}::VARCHAR" for name in names)
    return distinct, [indices[table.array("coalesce(id, -1)", join)] for join in joins]


def _are_codes(
    table: Table, names: Sequence[str], values: dict[str, float], sources: dict[str, int]
) -> bool:
    """Whether cells that look like numbers must be told apart by how they are written.

    `sources` has a bit for each column in which a spelling occurs. One column may write 1 where
    another writes 1.0, as pandas does once a cell is empty. Within a column, 1 and 01 are codes,
    and of 1.1 and 1.10 only the user can tell.
    """
    spellings: dict[float, list[str]] = defaultdict(list)
    for text, value in values.items():
        spellings[value].append(text)
    twins = [pair for texts in spellings.values() for pair in itertools.pairwise(texts)]
    twins = [(one, other) for one, other in twins if one.lstrip("-") != other.lstrip("-")]  # −0
    within = [(one, other) for one, other in twins if sources[one] & sources[other]]
    if any(map(table.is_categorical, names)):
        return bool(within) or any(map(_PADDED.fullmatch, values))
    if any(one.lstrip("0") == other.lstrip("0") and one.isdigit() for one, other in within):
        return True
    if unclear := within or [pair for pair in twins if any(map(_PADDED.fullmatch, pair))]:
        one, other = unclear[0]
        raise InputError(
            f"{table.name} has {one!r} and {other!r} in {' and '.join(names)}, which could be two "
            f"codes or one number. If they are codes, say --categorical {names[0]} (in Python, "
            f"categorical=[{names[0]!r}]). Otherwise write them alike."
        )
    return False


def number_in(text: str) -> float | None:
    """The number that a label spells, if any: an int if it is whole."""
    if whole := _WHOLE_NUMBER.fullmatch(text):
        return int(whole[1])
    if not _DECIMAL.fullmatch(text):
        return None
    number = float(text.replace(",", "."))
    return int(number) if number.is_integer() else number


def loosely(label: Any) -> str:
    """A label without its letter case, spacing or a full stop after a word."""
    return re.sub(r"(?<=[^\W\d])\.$", "", folded(label))


def natural_order(label: Any) -> tuple[list[Any], str]:
    """A key that sorts 'stage 2' before 'stage 10'."""
    parts = re.split(r"([0-9]{1,18})", folded(label))
    return [int(part) if at % 2 else part for at, part in enumerate(parts)], folded(label)


def ranks(table: Table, *names: str) -> np.ndarray:
    """For identifiers, which may number millions: their order, and −1 where a cell is empty.

    Letter case and spacing do not count, nor, unless the column is categorical, whether a whole
    number is written as 1 or 1.0.
    """
    texts = [f"{table.column(name)}::VARCHAR" for name in names]
    spaced = (
        rf"regexp_replace(lower(nfc_normalize(t{at})), '\s+', ' ', 'g')" for at in range(len(names))
    )
    keys = [
        text
        if table.is_categorical(name)
        else rf"regexp_replace({text}, '{WHOLE_IDENTIFIER}', '\1')"
        for name, text in zip(names, spaced, strict=True)
    ]
    order = ", ".join(f"length({key}), {key}" for key in keys)
    table.database.rows(
        f"""CREATE OR REPLACE TABLE ranked AS SELECT *, dense_rank() OVER (ORDER BY {order}) AS rank
        FROM (SELECT DISTINCT {", ".join(f"{text} AS t{at}" for at, text in enumerate(texts))}
            FROM cells)"""
    )
    matches = " AND ".join(f"t{at} = {text}" for at, text in enumerate(texts))
    return table.array("coalesce(rank, 0) - 1", f"LEFT JOIN ranked ON {matches}")


def _commonest_spellings(uses: dict[str, int], key: Callable[[str], Hashable]) -> list[str]:
    keys = {text: key(text) for text in uses}
    groups: dict[Hashable, Counter[str]] = defaultdict(Counter)
    for text in sorted(uses):  # so that ties do not depend on the order of rows
        groups[keys[text]][text] = uses[text]
    commonest = {shared: group.most_common(1)[0][0] for shared, group in groups.items()}
    return [commonest[keys[text]] for text in uses]


def players_named(columns: Sequence[str]) -> dict[str, dict[str, str]]:
    """For each NAME with a column action_NAME: that column and any reward_NAME, by role."""
    found: dict[str, dict[str, str]] = {}
    names = {}
    for match in filter(None, (_OF_A_PLAYER.fullmatch(name.strip()) for name in columns)):
        found.setdefault(folded(match[2]), {})[match[1].lower()] = match[0]
        if match[1].lower() == "action":
            names[folded(match[2])] = match[2]
    return {name: found[key] for key, name in names.items()}
