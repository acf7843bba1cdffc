"""A log's rows in order of subject and time, and which of them follow one another by one step."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from posterity._core.errors import InputError, positive_number
from posterity.io.columns import ranks
from posterity.io.logs.reading import Account, Reading
from posterity.io.logs.times import time_readings
from posterity.io.table import Table

_LATE = 1.5  # usual gaps


class Clock(NamedTuple):
    """How a log's times turn into steps."""

    gap: float | None = None  # between rows, if they come at regular times
    origin: float | None = None  # the time of every subject's first row, if they share it

    def missed(self, gaps: np.ndarray) -> np.ndarray:
        """How many visits were missed in each gap between two rows."""
        ratios = gaps / (self.gap or np.inf)
        return np.where(ratios > _LATE, np.rint(ratios) - 1, 0).astype(np.int64)


class Timeline(NamedTuple):
    rows: np.ndarray  # indices into the table's arrays, in order, without repeats
    subject: np.ndarray  # of each of those, counted from 0
    is_last: np.ndarray  # of its subject, or of an episode that was cut short
    before_gap: np.ndarray  # the subject's next row is more than one step later
    is_cut: np.ndarray  # the episode was cut short after it
    times: np.ndarray | None = None
    clock: Clock = Clock()

    def cut_short(self, marks: np.ndarray, has_action: np.ndarray) -> "Timeline":
        """With episodes truncated. A row with no action after a mark shows where that step led."""
        is_shown = marks & has_action & ~self.is_last & ~np.roll(has_action, -1)
        is_cut = (marks & ~is_shown) | np.roll(is_shown, 1)
        return self._replace(
            is_last=self.is_last | is_cut, before_gap=self.before_gap & ~is_cut, is_cut=is_cut
        )


def timeline(
    table: Table,
    reading: Reading,
    contents: Sequence[np.ndarray],
    account: Account,
    ends: np.ndarray | None = None,
) -> Timeline:
    """Put the rows in order.

    Args:
        contents: the other columns, on which two rows for a subject and time must agree.
        ends: the rows that are marked as an episode's last. In a log with no subjects, episodes
            may stand one after another, with no times or with times that start again.
    """
    subject = ranks(table, *reading.subject) if reading.subject else np.zeros(account.rows, int)
    placed = account.set_aside(np.ones(account.rows, bool), subject < 0, "no subject")
    episode = None if reading.subject or ends is None or not ends.any() else np.cumsum(ends) - ends
    if reading.time is None:
        if episode is not None and (reading.truncated or not reading.next_state):
            account.notes.append("The log has no times, so its rows are taken in their order.")
            return _linked(np.arange(account.rows), subject)
        rows = np.lexsort([*contents, subject])  # so that the order of rows cannot matter
        rows = rows[placed[rows]]
        return _linked(rows, subject[rows] if reading.subject else np.arange(len(rows)))

    times, *other_times = time_readings(table, reading.time, reading.date_order)
    placed = account.set_aside(placed, np.isnan(times), "no time")
    if episode is not None and _starts_again(times[placed], episode[placed]):
        subject = episode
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
        if not (
            same_order and (_with_gaps(line, other, reading)[0].before_gap == line.before_gap).all()
        ):
            table.refuse_rows(
                np.flatnonzero(placed & (other != times)),
                "dates that could be day-first or month-first",
                "Say which, with --date-order (date_order in Python): dmy or mdy.",
                show=reading.time,
            )
    account.notes += [note] if note else []
    starts = times[rows[np.roll(line.is_last, 1)]]
    origin = None if np.ptp(starts) else float(starts[0])
    return line._replace(times=times[rows], clock=line.clock._replace(origin=origin))


def _starts_again(times: np.ndarray, episode: np.ndarray) -> bool:
    """Whether, in the file's order, time runs forward in each episode but recurs in others."""
    within = np.diff(times)[np.diff(episode) == 0]
    return bool((within > 0).all()) and len(np.unique(times)) < 0.9 * len(times)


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
    return Timeline(rows, numbered, is_last, *np.zeros((2, len(rows)), bool))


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
    return line._replace(before_gap=late, clock=Clock(float(usual))), note if late.any() else ""
