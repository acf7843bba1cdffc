"""How a running study is going: the figures and alerts of its report, as plain data.

No subject is named. Unless it is asked for, nothing here says how often any action is taken, since
an adaptive study's probabilities reveal what it has learned.
"""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from posterity.study.assignment import FALLBACKS, Progress
from posterity.study.design import Design
from posterity.study.store import Database
from posterity.study.tables import probability_rows, tallies

_PERIODS = 30
_DAY = 86_400  # seconds
_SURE = 3.5  # standard errors; high, because a report is looked at again and again
_ENOUGH = 30  # decisions, below which a share raises no alert
_RECENT = 0.2  # the latest share of the decisions
_MOST_MISSING = 0.3
_MOST_UNDELIVERED = 0.1
_SILENCE = 5  # times the longest usual wait between decisions


class Decisions(NamedTuple):
    """A study's decisions in order, with what became of each."""

    subjects: np.ndarray  # counted from 0
    times: np.ndarray  # the subject's decisions before it
    seconds: np.ndarray
    actions: np.ndarray
    delivered: np.ndarray
    available: np.ndarray
    fallback: np.ndarray
    missing: np.ndarray  # it has no reward, or a late one
    is_due: np.ndarray  # its reward should have come by now
    goes_on: np.ndarray  # more decisions are expected for its subject
    probabilities: np.ndarray  # [decision, action]
    gaps: np.ndarray  # [decision, field]: whether the context lacked it

    @classmethod
    def read(cls, database: Database, design: Design, now: float) -> "Decisions":
        query = f"""SELECT subject, time, (julianday(decided_at) - 2440587.5) * {_DAY}, action,
                coalesce(delivered, action), source != 'unavailable', source IN {FALLBACKS},
                reward IS NULL OR late,
                coalesce(dropout, 0) OR subject IN (SELECT subject FROM withdrawals),
                probabilities, state
            FROM decisions d
            LEFT JOIN outcomes o ON o.id = (SELECT max(id) FROM outcomes WHERE decision = d.id)
            ORDER BY d.id"""
        *numbers, chances, states = (
            np.array(database.execute(query).fetchall(), object).reshape(-1, 11).T
        )
        ids, times, seconds, actions, delivered = np.array(numbers[:5], float)
        available, fallback, missing, has_left = np.array(numbers[5:], bool)
        subjects = np.unique(ids, return_inverse=True)[1]
        is_last = times == np.bincount(subjects)[subjects] - 1
        deadline, planned = design.document.get("deadline"), design.document.get("decisions")
        # With no deadline, a reward is due by the subject's next decision, or else within a week.
        is_due = (now - seconds > (deadline or 7 * _DAY)) | (~is_last & (not deadline))
        has_left = np.bincount(subjects, has_left)[subjects] > 0
        return cls(
            subjects,
            times.astype(int),
            seconds,
            actions.astype(int),
            delivered.astype(int),
            available,
            fallback,
            missing,
            is_due,
            is_last & ~has_left & (times + 1 < (planned or 0)),
            probability_rows(design, chances),
            np.isnan(design.encoded(states)) if design.has_context else np.empty((len(ids), 0)),
        )

    def rows(self, chosen: Any) -> "Decisions":
        return Decisions(*(column[chosen] for column in self))

    @property
    def size(self) -> int:
        return len(self.subjects)

    @property
    def recent(self) -> "Decisions":
        return self.rows(slice(-max(int(_RECENT * self.size), _ENOUGH), None))

    def surprise(self, weights: Any = 1.0) -> np.ndarray:
        """`[action]`: the weighted count of assignments less its expectation, in standard errors.

        The randomisation alone makes it standard normal, for weights that the action cannot affect.
        """
        chances, weights = self.probabilities, np.reshape(weights, (-1, 1))
        excess = (self.actions[:, None] == np.arange(chances.shape[1])) - chances
        variance = (weights**2 * chances * (1 - chances)).sum(axis=0)
        # The 1 keeps a few rare events from passing for many standard errors.
        return (weights * excess).sum(axis=0) / np.sqrt(variance + 1)


def progress_document(database: Database, design: Design, unblind: bool) -> dict[str, Any]:
    """What a study's report shows."""
    now = datetime.now(UTC)
    made, progress = Decisions.read(database, design, now.timestamp()), Progress.read(database)
    counts = tallies(database, design)
    document = {
        "made_at": now,
        "unblind": unblind,
        "counts": counts | {"due": made.is_due.sum(), "lost": (made.missing & made.is_due).sum()},
        "version": progress.version.id,
        "updated_at": datetime.fromisoformat(progress.version.made_at),
        "alerts": [
            *_update_alerts(made, progress, now.timestamp()),
            *_silence_alerts(made, now.timestamp()),
            *_missing_alerts(made, design),
            *_assignment_alerts(made, design, unblind),
        ],
    }
    if made.size:
        document |= _over_time(made, design, unblind)
        document["decisions_each"] = np.sort(np.bincount(made.subjects))
    if made.size and unblind:
        document["treatments_each"] = np.sort(np.bincount(made.subjects, made.delivered > 0))
        document["by_action"] = list(_by_action(made, design))
    return document


def _over_time(made: Decisions, design: Design, unblind: bool) -> dict[str, Any]:
    """In equal periods, which are whole days if the study has run for several."""
    start, span = made.seconds.min(), max(np.ptp(made.seconds), 1)
    width = span / _PERIODS
    if span > 3 * _DAY:
        start, width = start // _DAY * _DAY, np.ceil(width / _DAY) * _DAY
    periods = ((made.seconds - start) // width).astype(int)

    def share(flags: np.ndarray, among: np.ndarray) -> np.ndarray:
        totals = np.bincount(periods, among)
        return np.bincount(periods, flags & among) / np.where(totals, totals, np.nan)

    active = np.unique(np.column_stack([periods, made.subjects]), axis=0)[:, 0]
    series = {
        "dates": (1000 * (start + width * np.arange(periods.max() + 1))).astype("datetime64[ms]"),
        "enrolled": np.bincount(periods, made.times == 0).cumsum(),
        "active": np.bincount(active),
        "missing": share(made.missing, made.is_due),
        "unavailable": share(~made.available, np.ones(made.size, bool)),
        "fallbacks": share(made.fallback, made.available),
    }
    if not unblind:
        return series
    bands = np.full((len(design.space.actions), 3, periods.max() + 1), np.nan)
    for period in np.unique(periods[made.available]):
        chances = made.probabilities[made.available & (periods == period)]
        bands[..., period] = np.transpose(
            [chances.mean(axis=0), *np.quantile(chances, [0.1, 0.9], 0)]
        )
    first = len(bands) == 2  # of two actions, the first is the other's mirror image
    return series | {
        "probabilities": dict(list(zip(design.space.actions, bands, strict=True))[first:])
    }


def _by_action(made: Decisions, design: Design) -> Iterator[dict[str, Any]]:
    """Among decisions with a choice."""
    made = made.rows(made.available)
    for at, action in enumerate(design.space.actions):
        own = made.rows(made.actions == at)
        yield {
            "action": action,
            "assigned": own.size,
            "expected": round(made.probabilities[:, at].sum()),
            "undelivered": (own.delivered != at).sum(),
            "due": own.is_due.sum(),
            "lost": (own.missing & own.is_due).sum(),
        }


def _update_alerts(made: Decisions, progress: Progress, now: float) -> Iterator[str]:
    if progress.failure:
        yield "The last update failed, so decisions are fallbacks. `study status` gives the reason."
    elif count := made.recent.fallback.sum():
        yield f"{count:,} of the latest {made.recent.size:,} decisions were made by a fallback."
    waiting = progress.last_outcome - progress.version.last_outcome
    age = (now - datetime.fromisoformat(progress.version.made_at).timestamp()) / _DAY
    if age > 8 and waiting > max(_ENOUGH, _RECENT * progress.last_outcome):
        yield f"There has been no update for {age:.0f} days, and {waiting:,} outcomes are waiting."


def _silence_alerts(made: Decisions, now: float) -> Iterator[str]:
    """Only a study that states its number of decisions can tell silence from having finished."""
    order = np.lexsort([made.times, made.subjects])
    waits = np.diff(made.seconds[order])[np.diff(made.subjects[order]) == 0]
    if len(waits) < _ENOUGH or not made.goes_on.any():
        return
    limit = max(_SILENCE * np.quantile(waits, 0.9), _DAY)
    silent, expected = (now - made.seconds[made.goes_on] > limit).sum(), made.goes_on.sum()
    if now - made.seconds.max() > limit:
        days = (now - made.seconds.max()) / _DAY
        yield f"No decision has been asked for in {days:.0f} days, yet more are planned."
    elif silent > 0.1 * expected:
        yield (
            f"{silent:,} of the {expected:,} subjects who have decisions to come have had none for "
            f"over {limit / _DAY:.0f} days."
        )


def _missing_alerts(made: Decisions, design: Design) -> Iterator[str]:
    due = made.rows(made.is_due)
    if due.size >= _ENOUGH and (share := due.recent.missing.mean()) > _MOST_MISSING:
        yield f"{share:.0%} of the latest {due.recent.size:,} rewards that are due are missing."
    due = due.rows(due.available)
    if due.size >= _ENOUGH and np.abs(due.surprise(due.missing - due.missing.mean())).max() > _SURE:
        yield "Rewards are missing more often after some actions. That can bias the effects."
    if made.size < _ENOUGH:
        return
    recent, ever = made.recent.gaps.mean(axis=0), made.gaps.mean(axis=0)
    for at in np.flatnonzero((recent > 0.95) | (recent > ever + _MOST_MISSING)):
        name = design.space.variables.names[at]
        yield f"The context lacks {name} in {recent[at]:.0%} of the latest decisions."


def _assignment_alerts(made: Decisions, design: Design, unblind: bool) -> Iterator[str]:
    counts, choices = np.bincount(made.subjects), np.bincount(made.subjects, made.available)
    if count := ((counts >= _ENOUGH) & (choices < 0.1 * counts)).sum():
        yield f"Subjects who are hardly ever available, and so hardly ever treated: {count:,}."
    made = made.rows(made.available)
    if made.size < _ENOUGH:
        return
    if np.abs(made.surprise()).max() > _SURE:
        yield "The actions that were assigned do not match their probabilities. Run `study audit`."
    recent = made.recent
    treated = recent.rows(recent.actions > 0)
    if (treated.delivered != treated.actions).sum() > max(_MOST_UNDELIVERED * treated.size, 3):
        yield f"Of late, over {_MOST_UNDELIVERED:.0%} of treatments were not delivered as assigned."
    chances = 1 - made.probabilities[:, 0]
    excess = np.abs(np.bincount(made.subjects, (made.delivered > 0) - chances))
    sds = np.sqrt(np.bincount(made.subjects, chances * (1 - chances)) + 1)
    # A count of rare events has a longer tail than the normal, which the 2 allows for.
    if count := (excess > 2 - special.ndtri(special.ndtr(-_SURE) / len(sds)) * sds).sum():
        yield f"Subjects with far more or fewer treatments than expected: {count:,}."
    floor = design.limits[0]
    for at in np.flatnonzero((recent.probabilities < floor + 0.01).mean(axis=0) > 0.95):
        if unblind and design.has_context:
            yield (
                f"Of late, {design.space.actions[at]} is at its floor for nearly everyone. If "
                "that is a surprise, check that a higher reward is a better one."
            )
