"""A column of times as numbers: its own, or days for dates, durations and parts of a year."""

import re
from collections.abc import Sequence

import numpy as np

from posterity._core.errors import one_of
from posterity.io.columns import numbers
from posterity.io.table import Table

_YEAR = 365.25  # days
_CLOCKS = ["%H:%M", "%H:%M:%S", "%H:%M:%S %n", "%I %p", "%I:%M %p", "%I:%M:%S %p"]
_TIME_OF_DAY = r"(?i)\b\d\d?(:.*| [ap]m *)$"
# Two-digit years come first, since %Y would read 24 as the year 24.
_ORDERS = {"dmy": ("%d %m %y", "%d %m %Y"), "mdy": ("%m %d %y", "%m %d %Y")}
_SHORT_YEAR_FIRST = {"ymd": ("%y %m %d",)}  # only if the user says so
_YEAR_FIRST = ("%Y %m %d", "%Y %m", "%Y %b %d", "%Y %b", "%Y %B", "%Y%m%d", "%Y%m")
_NAMED_MONTHS = tuple(
    f"{weekday}{start} {year}"
    for weekday in ("", "%a ", "%A ")
    for start in ("%d %b", "%d %B", "%b %d", "%B %d", "%b", "%B")
    for year in ("%y", "%Y")
)
_COMPACT_DATE = r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])?(\.0)?"
_MONTH_DOT_YEAR = r"(0?[1-9]|1[0-2])\.(19|20)\d\d"
_ISO_DATE = r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d(\.\d+)?Z?)?)?"
_DOTTED_DATE = r"\d\d?[.]\d\d?[.]\d+|\d{4}([.]\d\d?){2}"
_NUMBER = r"[-+−]?([\d ,']*[.]?\d*|[\d .']*,\d*)([eE][-+]?\d+)?"
_PER_YEAR = {"h": 2, "s": 2, "q": 4, "m": 12, "w": _YEAR / 7}
_PARTS_OF_A_YEAR = (
    re.compile(r"(?:fy ?)?(?P<year>\d{4})[ /:_-]?(?P<unit>[hsqmw])(?P<part>\d\d?)"),
    re.compile(r"(?P<unit>[hsqmw])(?P<part>\d\d?)[ /_-]+(?:fy ?)?(?P<year>\d{4})"),
    re.compile(r"(?P<part>\d)(?P<unit>[hq]) ?(?P<year>\d{4})"),
)
_COUNTED = re.compile(r"(\D*?)((?:(?<![^ ])-)?\d+(?:\.\d+)?)(?:st|nd|rd|th)?(\D*?)s?")
_NOT_COUNTING_UP = re.compile(r"\b([ap]\.?m|bce?)\b|(ago|before|pre|prior|left)\b|^[td]-\|")
# Other ways to write a date and time, as patterns and their replacements.
_REWRITTEN = (
    (r"^(\d{4})(\d\d)(\d\d)T(\d\d)(\d\d)(\d\d)", r"\1-\2-\3 \4:\5:\6"),
    (r"^(\D+\d\d?) (\d\d:.*) (\d{4})$", r"\1 \3 \2"),  # Sun Nov 5 01:30:00 EDT 2023
    (r"([-+]\d\d:?\d\d) ?(\(.*\)|\[.*\]|[A-Z]{3,4})$", r"\1"),  # a zone's name after its offset
    (r"\(([A-Z]+)\)$", r"\1"),
    (r"(?i)\b([ap])\.m\.", r"\1m"),
    (r"(?i)\b(sep)t\b", r"\1"),
    ("−", "-"),
)
_INTO_WORDS = (
    (r"^(\d{6,8})\.0$|(\d)(?:st|nd|rd|th)\b", r"\1\2"),
    (r"([A-Za-z]{3}/?\d{2,4}):|(\d)T", r"\1\2 "),  # SAS's 03JAN2024:10:30:00
    (r"(\d)([A-Za-z])", r"\1 \2"),
    (r"([A-Za-z])(\d)", r"\1 \2"),
    (r"[-/., ]+", " "),
)
# A time of day, and then its zone: an abbreviation, an offset from UTC, or both, as in GMT-0400.
_ZONED = r"^(.*?\d:\d\d[\d:.,]*(?: ?[AaPp][Mm])?) ?([A-Z]{1,5})? ?(?:([-+])(\d\d?):?(\d\d)?)?$"
_ZONED_PARTS = ["clock", "zone", "sign", "hours", "minutes"]
_HOURS_FROM_UTC = {"Z": 0, "UTC": 0, "GMT": 0, "WET": 0, "WEST": 1, "CET": 1, "CEST": 2, "EET": 2}
_HOURS_FROM_UTC |= {"EEST": 3, "JST": 9, "AEST": 10, "AEDT": 11, "NZST": 12, "NZDT": 13}
_HOURS_FROM_UTC |= {"EST": -5, "EDT": -4, "MST": -7, "MDT": -6, "PDT": -7, "AKST": -9, "AKDT": -8}
# These stand for several zones, so they are known only beside their partner for the other season.
_SEASONAL_PAIRS = ({"CST": -6, "CDT": -5}, {"PST": -8, "PDT": -7}, {"GMT": 0, "BST": 1})


def time_readings(table: Table, name: str, date_order: str | None) -> list[np.ndarray]:
    """The times, NaN where empty: twice if both day-first and month-first fit, and differ."""
    orders: list[tuple[str, ...]] = list(_ORDERS.values())
    if date_order:
        orders = [one_of("date order", date_order, _ORDERS | _SHORT_YEAR_FIRST)]
    is_counted = table.has_value_labels(name) and _counted(table.distinct(name)) is not None
    name = table.as_quantity(name, are_amounts=is_counted)
    cell = f"{table.column(name)}::VARCHAR"
    if table.is_date(name):
        return [table.array(f"coalesce(epoch({table.column(name)}) / 86400, 'NaN')")]
    if table.all_match(name, _ISO_DATE):
        days = f"epoch(try_cast({cell} AS TIMESTAMP)) / 86400"
        _refuse_unread(table, name, f"{cell} IS NOT NULL AND {days} IS NULL")
        return [table.array(f"coalesce({days}, 'NaN')")]
    if table.all_match(name, _COMPACT_DATE) or table.all_match(name, _MONTH_DOT_YEAR):
        return _dates(table, name, orders)
    if table.all_match(name, r"(19|20)\d\d[.,]\d\d?") and (times := _dotted_years(table, name)):
        return [_looked_up(table, name, times)]
    if table.is_text(name) and table.all_match(name, r"\D*\d+[.,]\d+\D*"):
        _refuse_false_decimals(table, name)
    is_other = f"try_cast({cell} AS DOUBLE) IS NULL AND {cell} IS NOT NULL"
    is_date = f"regexp_full_match({cell}, '{_DOTTED_DATE}')"
    if table.is_numeric(name) or not table.any(
        f"{is_other} AND ({is_date} OR NOT regexp_full_match({cell}, $${_NUMBER}$$))"
    ):
        return numbers(table, name)
    if table.all_match(name, r"(?i)baseline|[^\d:]*\d+(:?[^\d:]+\d+)?[^\d:]*"):
        texts = table.distinct(name)
        if times := _parts_of_years(texts) or _counted(texts):
            return [_looked_up(table, name, times)]
    if not date_order:
        _refuse_short_year_first(table, name)
    return _dates(table, name, orders)


def _refuse_short_year_first(table: Table, name: str) -> None:
    """Read as day-first, 24-01-31 and 24-02-01 would be thirty years apart, and out of order."""
    if not table.all_match(name, r"\d\d[-/.]\d\d?[-/.](0[1-9]|[12]\d|3[01])( .*)?"):
        return
    first, last = (
        rf"regexp_extract({table.column(name)}, '{field}', 1)::INT"
        for field in (r"^(\d+)", r"^\d+.\d+\D(\d+)")
    )
    query = f"SELECT max({first}) - min({first}), max({last}) - min({last}) FROM cells"
    [(range_of_first, range_of_last)] = table.database.rows(query)
    if range_of_last > range_of_first + 10:
        table.refuse(
            f"{table.column(name)} IS NOT NULL",
            "dates that may start with the year",
            "Give their order, with --date-order (date_order in Python): ymd, dmy or mdy.",
            show=name,
        )


def _looked_up(table: Table, name: str, times: dict[str, float]) -> np.ndarray:
    table.database.rows(
        "CREATE OR REPLACE TABLE times AS SELECT unnest(?) AS text, unnest(?::DOUBLE[]) AS time",
        [list(times), list(times.values())],
    )
    join = f"LEFT JOIN times ON text = {table.column(name)}::VARCHAR"
    return table.array("coalesce(time, 'NaN')", join)


def _dotted_years(table: Table, name: str) -> dict[str, float] | None:
    """Times such as 2020.9 and 2020.10, a year and its month. None if they are decimals."""
    pairs = {text: (int(text[:4]), text[5:]) for text in table.distinct(name)}
    parts = {part for _, part in pairs.values()}
    # No program writes both .9 and .10 for decimals, so then they may also count weeks.
    most = 53 if "10" in parts and any(len(part) == 1 for part in parts) else 12
    if any(re.fullmatch("0[1-9]", part) for part in parts):  # so a lone 1 is 10, less its zero
        pairs = {text: (year, part.ljust(2, "0")) for text, (year, part) in pairs.items()}
    counts = {int(part) for _, part in pairs.values()}
    if min(counts) == 0 or max(counts) > most:
        return None
    late_years = {year for year, part in pairs.values() if int(part) > 4}  # and so not quarters
    if 10 not in counts and any(
        part == "1" and year in late_years for year, part in pairs.values()
    ):
        _refuse_as_decimals(table, name, r"[.,]1\d?$")  # saved as a number, October became January
    if len({year for year, _ in pairs.values()}) == 1 and max(map(len, parts)) == 1:
        return None
    per_year = next(count for count in (2, 4, 12, 53) if count >= max(counts))
    return {
        text: (year + (int(part) - 1) / per_year) * _YEAR for text, (year, part) in pairs.items()
    }


def _refuse_false_decimals(table: Table, name: str) -> None:
    """Refuse 1.9 beside 1.10, and 31.01 beside 01.02, whose order as numbers would mislead."""
    column = table.column(name)
    day_and_month = r"(0[1-9]|[12]\d|3[01])\.(0[1-9]|1[0-2])"
    if table.all_match(name, day_and_month) and table.any(f"{column} LIKE '0%'"):
        _refuse_as_decimals(table, name, "^0")
    # A program that writes .10 for a decimal writes .90 too, and not .9.
    for tenth, shorter in ((r"[.,]10\b", r"[.,][1-9]\b"), (r"[.,]100\b", r"[.,][1-9]\d\b")):
        if all(table.any(f"regexp_matches({column}, '{end}')") for end in (tenth, shorter)):
            _refuse_as_decimals(table, name, tenth)


def _refuse_as_decimals(table: Table, name: str, pattern: str) -> None:
    table.refuse(
        f"regexp_matches({table.column(name)}::VARCHAR, '{pattern}')",
        f"a {name} that could be a decimal or two separate numbers",
        "As a decimal, .10 equals .1 and comes before .9. Write dates as 2020-10, or give every "
        "number the same count of decimals.",
        show=name,
    )


def _parts_of_years(texts: list[str]) -> dict[str, float] | None:
    """2023m9, 2022Q1, Q1 2022 or 2024-W05."""
    times = {}
    for text in texts:
        match = next(
            filter(None, (form.fullmatch(text.lower()) for form in _PARTS_OF_A_YEAR)), None
        )
        if not (match and 0 < int(match["part"]) < _PER_YEAR[match["unit"]] + 1):
            return None
        elapsed = (int(match["part"]) - 1) / _PER_YEAR[match["unit"]]
        times[text] = (int(match["year"]) + elapsed) * _YEAR
    return times


def _counted(texts: list[str]) -> dict[str, float] | None:
    """Week 1 to Week 12: a number, with the same words throughout. A baseline comes before them."""
    baselines = [text for text in texts if text.lower() == "baseline"]
    texts = [text for text in texts if text not in baselines]
    matches = {text: match for text in texts if (match := _COUNTED.fullmatch(text.lower()))}
    words = {re.sub(r"[\s_]", "", f"{match[1]}|{match[3]}") for match in matches.values()}
    if len(matches) < len(texts) or len(words) != 1:
        return None
    times = {text: float(match[2]) for text, match in matches.items()}
    if _NOT_COUNTING_UP.search(words.pop()) or (baselines and min(times.values()) <= 0):
        return None
    return times | dict.fromkeys(baselines, 0.0)


def _dates(table: Table, name: str, orders: Sequence[tuple[str, ...]]) -> list[np.ndarray]:
    cell = f"{table.column(name)}::VARCHAR"
    table.database.rows(
        f"""SET TimeZone = 'UTC';
        CREATE OR REPLACE TABLE zoned AS
        SELECT text, coalesce(nullif(part.clock, ''), usual) AS clock,
            nullif(part.zone, '') AS zone,
            try_cast(part.sign || '1' AS INT)
                * (try_cast(part.hours AS INT) + coalesce(try_cast(part.minutes AS INT), 0) / 60)
                AS hours
        FROM (
            SELECT *, regexp_extract(usual, '{_ZONED}', {_ZONED_PARTS}) AS part
            FROM (
                SELECT text, {_replaced("text", _REWRITTEN)} AS usual
                FROM (SELECT DISTINCT {cell} AS text FROM cells) WHERE text IS NOT NULL
            )
        )"""
    )
    shift = f"{_hours_from_utc(table, name)} / 24"
    columns = ", ".join(f"{_days(order)} - {shift} AS days{at}" for at, order in enumerate(orders))
    words = _replaced("clock", _INTO_WORDS)
    table.database.rows(
        f"""CREATE OR REPLACE TABLE dates AS
        WITH spaced AS MATERIALIZED (SELECT *, {words} AS words FROM zoned),
        parted AS MATERIALIZED (
            SELECT *, regexp_extract(words, '{_TIME_OF_DAY}') AS time_words,
                trim(left(words, length(words) - length(time_words))) AS date_words,
                if(time_words = '', 0, epoch(try_strptime(time_words, {_CLOCKS})::TIME)) AS seconds
            FROM spaced
        )
        SELECT text, {columns} FROM parted"""
    )
    unread = [
        f"{cell} IN (SELECT text FROM dates WHERE days{at} IS NULL)" for at in range(len(orders))
    ]
    fitting = [at for at, condition in enumerate(unread) if not table.any(condition)]
    if not fitting:
        _refuse_unread(table, name, min(unread, key=table.count))
    if len(fitting) == 2 and not table.any("EXISTS (FROM dates WHERE days0 != days1)"):
        fitting.pop()
    join = f"LEFT JOIN dates ON text = {cell}"
    return [table.array(f"coalesce(days{at}, 'NaN')", join) for at in fitting]


def _replaced(text: str, rules: Sequence[tuple[str, str]]) -> str:
    for pattern, replacement in rules:
        text = f"regexp_replace({text}, '{pattern}', '{replacement}', 'g')"
    return text


def _refuse_unread(table: Table, name: str, condition: str) -> None:
    remedy = "Write numbers throughout, or dates such as 2024-01-31."
    cell = f"{table.column(name)}::VARCHAR"
    no_number = f"NOT regexp_full_match({cell}, $${_NUMBER}$$)"
    if 0 < table.count(no_number) < table.count(condition):  # a few words among numbers
        condition = no_number
    table.refuse(condition, f"a {name} that cannot be read", remedy, show=name)


def _hours_from_utc(table: Table, name: str) -> str:
    """SQL for the offset of each row of `zoned`. A zone that all rows share changes no order."""
    zones = table.database.rows("SELECT DISTINCT zone, hours FROM zoned")
    if len(zones) == 1:
        return "0"
    known = _HOURS_FROM_UTC.copy()
    for pair in _SEASONAL_PAIRS:
        if set(pair) <= {zone for zone, _ in zones}:
            known |= pair
    if all(not hours and known.get(zone or "UTC") == 0 for zone, hours in zones):
        return "0"
    hours = f"coalesce(hours, MAP {known}[zone])"
    table.refuse(
        f"{table.column(name)}::VARCHAR IN (SELECT text FROM zoned WHERE {hours} IS NULL)",
        f"a {name} whose zone is lacking, unknown or ambiguous",
        "Give every time an offset from UTC, such as -0500.",
        show=name,
    )
    return hours


def _days(order: tuple[str, ...]) -> str:
    """SQL for the days since 1970 of `clock`, which is also given as `date_words` and `seconds`."""

    def parsed(formats: tuple[str, ...]) -> str:
        return f"epoch(try_strptime(date_words, {list(formats)})) + seconds"

    return f"""CASE
        WHEN regexp_matches(clock, '^\\d{{4}}')
            THEN coalesce(epoch(try_cast(clock AS TIMESTAMPTZ)), {parsed(_YEAR_FIRST)})
        WHEN regexp_full_match(clock, '(\\d+ days?,? )?\\d+:\\d\\d(:[\\d.]+)?')
            THEN epoch(try_cast(replace(clock, ',', '') AS INTERVAL))
        WHEN date_words = '' AND clock ILIKE '%m' THEN seconds
        WHEN regexp_matches(date_words, '[A-Za-z]') THEN {parsed(_NAMED_MONTHS)}
        ELSE {parsed((*order, "%m %Y"))}
    END / 86400"""
