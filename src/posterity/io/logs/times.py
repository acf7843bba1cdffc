"""A column of times as numbers: its own, or days for dates."""

import numpy as np

from posterity._core.errors import one_of
from posterity.io.columns import numbers
from posterity.io.table import Table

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


def time_readings(table: Table, name: str, date_order: str | None) -> list[np.ndarray]:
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
