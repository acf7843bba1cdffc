"""A log's rows in order of subject and time, and which of them follow one another by one step."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from posterity._core.errors import InputError, one_of, positive_number
from posterity.io.columns import numbers, ranks
from posterity.io.logs.reading import Account, Reading
from posterity.io.table import Table

_LATE = 1.5  # usual gaps
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
# Two-digit years come first, since %Y would read 24 as the year 24.
_ORDERS = {"dmy": ("%d %m %y", "%d %m %Y"), "mdy": ("%m %d %y", "%m %d %Y")}
_YEAR_FIRST = ("%Y %m %d", "%Y %m", "%Y %b %d", "%Y %b", "%Y%m%d", "%Y%m")
_NAMED_MONTHS = tuple(
    f"{weekday}{start} {year}"
    for weekday in ("", "%a ", "%A ")
    for start in ("%d %b", "%d %B", "%b %d", "%B %d", "%b", "%B")
    for year in ("%y", "%Y")
)
_COMPACT_DATE = r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])?"
_NUMBER = r"[-+−]?([\d ,']*[.]?\d*|[\d .']*,\d*)([eE][-+]?\d+)?"


class Timeline(NamedTuple):
    rows: np.ndarray  # indices into the table's arrays, in order, without repeats
    subject: np.ndarray  # of each of those, counted from 0
    is_last: np.ndarray  # of its subject
    before_gap: np.ndarray  # the subject's next row is more than one step later


def timeline(
    table: Table, reading: Reading, contents: Sequence[np.ndarray], account: Account
) -> Timeline:
    """`contents` are the other columns, on which two rows for a subject and time must agree."""
    subject = ranks(table, *reading.subject) if reading.subject else np.zeros(account.rows, int)
    placed = account.set_aside(np.ones(account.rows, bool), subject < 0, "no subject")
    if reading.time is None:
        rows = np.lexsort([*contents, subject])  # so that the order of rows cannot matter
        rows = rows[placed[rows]]
        return _linked(rows, subject[rows] if reading.subject else np.arange(len(rows)))

    times, *other_times = _time_readings(table, reading.time, reading.date_order)
    placed = account.set_aside(placed, np.isnan(times), "no time")
    rows = _in_order(placed, subject, times)
    repeats = np.flatnonzero((np.diff(subject[rows]) == 0) & (np.diff(times[rows]) == 0))
    _refuse_disagreement(table, reading, contents, rows[repeats], rows[repeats + 1])
    repeated = np.zeros(account.rows, bool)
    repeated[rows[repeats + 1]] = True
    placed = account.set_aside(placed, repeated, "a repeat of another row")

    rows = rows[placed[rows]]
    line, note = _with_gaps(_linked(rows, subject[rows]), times, reading)
    for other in other_times:
        same_order = (np.diff(other[rows])[~line.is_last[:-1]] > 0).all()
        if not (same_order and (_with_gaps(line, other, reading)[0][3] == line.before_gap).all()):
            table.refuse_rows(
                np.flatnonzero(placed & (other != times)),
                "dates that could be day-first or month-first",
                "Say which, with --date-order (date_order in Python): dmy or mdy.",
                show=reading.time,
            )
    account.notes += [note] if note else []
    return line


def _in_order(placed: np.ndarray, subject: np.ndarray, times: np.ndarray) -> np.ndarray:
    rows = np.flatnonzero(placed)
    distinct = np.unique(times[rows])
    # One key sorts several times faster than two.
    return rows[np.argsort(subject[rows] * len(distinct) + distinct.searchsorted(times[rows]))]


def _refuse_disagreement(
    table: Table,
    reading: Reading,
    contents: Sequence[np.ndarray],
    first: np.ndarray,
    second: np.ndarray,
) -> None:
    differs = np.zeros(len(first), bool)
    for column in contents:
        one, other = column[first], column[second]
        differs |= (one != other) & ~(np.isnan(one) & np.isnan(other))
    if differs.any():
        at = differs.argmax()
        remedy = "Keep one of them" if reading.subject else "Name the subject's column, or keep one"
        others = f" {differs.sum() - 1:,} more pairs disagree." if differs.sum() > 1 else ""
        table.refuse_rows(
            np.array([first[at], second[at]]),
            "different entries for one subject and time",
            f"{remedy}.{others}",
            show=reading.time,
        )


def _linked(rows: np.ndarray, subject: np.ndarray) -> Timeline:
    if not len(rows):
        raise InputError("No row of the log has both a subject and a time.")
    is_last = np.append(np.diff(subject) != 0, True)
    numbered = np.cumsum(is_last, dtype=np.int32) - is_last
    return Timeline(rows, numbered, is_last, np.zeros(len(rows), bool))


def _with_gaps(line: Timeline, times: np.ndarray, reading: Reading) -> tuple[Timeline, str]:
    """Mark the missed visits, and say by what rule if the user gave none."""
    if line.is_last.all() or (reading.next_state and not reading.reward_on_arrival):
        return line, ""
    gaps = np.where(line.is_last, 0, np.append(np.diff(times[line.rows]), 0))
    if reading.max_gap is not None:
        limit = np.inf if reading.max_gap == np.inf else positive_number("max_gap", reading.max_gap)
        return line._replace(before_gap=gaps > limit * (1 + 1e-6)), ""
    within = gaps[~line.is_last]
    usual = np.quantile(within, 0.25, method="lower")
    if np.mean(np.abs(within - usual) <= usual / 4) < 0.4:
        return line, (
            "Rows come at irregular times. Each counts as one step, however long it took; "
            "--max-gap sets a limit."
        )
    usual = np.quantile(within[within <= _LATE * usual], 0.5, method="lower")
    late = gaps > _LATE * usual
    note = (
        f"Rows usually come {usual:.4g} apart (in days, if they are dates), so a gap over "
        f"{_LATE * usual:.4g} counts as a missed visit; --max-gap changes that."
    )
    return line._replace(before_gap=late), note if late.any() else ""


def _time_readings(table: Table, name: str, date_order: str | None) -> list[np.ndarray]:
    """The times, NaN where empty: twice if both day-first and month-first fit, and differ."""
    orders = [one_of("date order", date_order, _ORDERS)] if date_order else [*_ORDERS.values()]
    cell = f"{table.column(name)}::VARCHAR"
    if table.any(f"NOT regexp_full_match({cell}, '{_COMPACT_DATE}')"):
        if table.is_numeric(name):
            return numbers(table, name)
        is_other = f"try_cast({cell} AS DOUBLE) IS NULL AND {cell} IS NOT NULL"
        is_date = f"regexp_full_match({cell}, '\\d\\d?[.]\\d\\d?[.]\\d+|\\d{{4}}([.]\\d\\d?){{2}}')"
        if not table.any(
            f"{is_other} AND ({is_date} OR NOT regexp_full_match({cell}, $${_NUMBER}$$))"
        ):
            return numbers(table, name)

    table.database.execute("SET TimeZone = 'UTC'")
    columns = ", ".join(f"{_days(order)} AS days{at}" for at, order in enumerate(orders))
    table.database.execute(
        f"""CREATE OR REPLACE TABLE dates AS SELECT text, {columns} FROM (
            SELECT text, regexp_replace(
                regexp_replace(text, '(\\d)(st|nd|rd|th)\\b', '\\1'), '[-/., ]+', ' ', 'g'
            ) AS words
            FROM (SELECT DISTINCT {cell} AS text FROM cells) WHERE text IS NOT NULL
        )"""
    )
    unread = [f"{cell} IN (SELECT text FROM dates WHERE days{at} IS NULL)" for at in (0, 1)]
    unread = unread[: len(orders)]
    fitting = [at for at, condition in enumerate(unread) if not table.any(condition)]
    if not fitting:
        table.refuse(
            min(unread, key=table.count),
            f"a {name} that cannot be read",
            "Write numbers throughout, or dates such as 2024-01-31.",
            show=name,
        )
    if len(fitting) == 2 and not table.any("EXISTS (FROM dates WHERE days0 != days1)"):
        fitting.pop()
    join = f"LEFT JOIN dates ON text = {cell}"
    return [table.array(f"coalesce(days{at}, 'NaN')", join) for at in fitting]


def _days(order: tuple[str, ...]) -> str:
    """SQL for the days since 1970 of a date's `text`, whose `words` have no punctuation."""

    def parsed(dates: tuple[str, ...]) -> str:
        formats = [f"{date}{clock}".replace(".", " ") for clock in _CLOCKS for date in dates]
        return f"epoch(try_strptime(words, {formats}))"

    return f"""CASE
        WHEN regexp_matches(text, '^\\d{{4}}')
            THEN coalesce(epoch(try_cast(text AS TIMESTAMPTZ)), {parsed(_YEAR_FIRST)})
        WHEN regexp_full_match(text, '\\d+:\\d\\d(:[\\d.]+)?')
            THEN epoch(try_cast(text AS INTERVAL))
        ELSE {parsed((*order, "%m %Y", *_NAMED_MONTHS))}
    END / 86400"""
