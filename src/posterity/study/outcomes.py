"""What followed each decision, and subjects who withdraw.

Outcomes are only ever added, apart from an erasure, so an update can read the past at leisure.
"""

import json
from dataclasses import asdict, dataclass
from datetime import datetime
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from posterity._core.errors import InputError, finite_number
from posterity.study.decisions import ConflictError, NotFoundError, erased_name, find_subject, flag
from posterity.study.design import Design, Stored, find_label
from posterity.study.store import Database, checksum, insert, now, single

IS_STANDING = "o.id = (SELECT max(id) FROM outcomes WHERE decision = o.decision)"
_MARK_REVISED = """UPDATE subjects SET is_revised = 1 WHERE id = (
    SELECT d.subject FROM decisions d
    JOIN decisions later ON later.subject = d.subject AND later.time = d.time + 1 WHERE d.id = ?
)"""

# `reward_range` bounds only the mean. A reward is taken for a mistake if it lies beyond the range
# by more than both of these, in widths of the range and in standard deviations of recent rewards.
_WIDTHS, _SPREADS = 5, 20
WIDTHS_AT_FIRST, _ENOUGH_REWARDS = 20, 30


@dataclass(frozen=True)
class Outcome:
    """A decision's outcome as it now stands.

    Attributes:
        key, reward, next_state, terminated, dropout: as they were recorded.
        status: whether this call was "new", "repeated" or "corrected" what was there.
        delivered: the action that the subject really had.
        late: whether the reward came after the study's deadline, so that it is not learned from.
    """

    key: str
    reward: float | None
    next_state: Any
    terminated: bool
    dropout: bool
    status: Literal["new", "repeated", "corrected"]
    delivered: Any
    late: bool

    def to_dict(self) -> dict[str, Any]:
        """Its fields, by name."""
        return asdict(self)


class Transition(NamedTuple):
    """The part of an outcome that is given all at once, in its stored form."""

    reward: float | None = None
    next_state: Stored | None = None
    terminated: int = 0
    extras: str | None = None


_NO_TRANSITION = Transition()


class Report(NamedTuple):
    """What `record` was told. A part that is None stays as it was."""

    transition: Transition | None
    dropout: int | None
    delivered: int | None

    @classmethod
    def checked(
        cls,
        design: Design,
        reward: Any,
        next_state: Any,
        terminated: Any,
        dropout: Any,
        delivered: Any,
    ) -> "Report":
        """From the user's arguments."""
        ends = flag("terminated", terminated)
        dropout = None if dropout is None else int(flag("dropout", dropout))
        delivered = None if delivered is None else find_label(design.space.actions, delivered)
        has_transition = reward is not None or next_state is not None or ends
        if not has_transition and (dropout, delivered) != (None, None):
            return cls(None, dropout, delivered)
        if reward is None and not dropout:
            raise InputError("Give the reward. If it is missing, there is nothing to record.")
        if reward is not None:
            reward = _checked_reward(design, reward)
        if design.has_context:
            if next_state is not None or ends:
                raise InputError("A study with a context takes no next state and no termination.")
            return cls(Transition(reward), dropout, delivered)
        if next_state is not None:
            state, extras = design.stored(next_state, is_next=True)
            ends = ends or design.is_terminal(state)
            return cls(Transition(reward, state, int(ends), extras), dropout, delivered)
        ends = ends or design.horizon == 1
        if not (ends or dropout):
            raise InputError(
                "Give the next state, or mark the outcome as terminated or as a dropout."
            )
        return cls(Transition(reward, None, int(ends)), dropout, delivered)


def _checked_reward(design: Design, given: Any) -> float:
    reward = finite_number(
        "The reward", int(given) if isinstance(given, (bool, np.bool_)) else given
    )
    low, high = design.document["reward_bounds"]
    if not low <= reward <= high:
        raise InputError(f"This study's rewards are from {low:g} to {high:g}, not {reward:g}.")
    return reward + 0.0  # SQLite gives −0 back as 0


def is_whole(design: Design) -> str:
    """An SQL condition: the outcome `o` came in time, and lacks nothing."""
    if design.has_context:
        return "(o.reward IS NOT NULL AND NOT o.late)"
    return "(o.reward IS NOT NULL AND NOT o.late AND (o.next_state IS NOT NULL OR o.terminated))"


def record_outcome(
    database: Database, design: Design, key: str, report: Report, restore: bool, confirm: bool
) -> Outcome:
    """Add the report to what is known of the decision with this key."""
    rows = database.execute(
        """SELECT d.id, state, action, decided_at, (SELECT last_outcome FROM progress), o.id, late,
            reward, next_state, terminated, o.extras, dropout, coalesce(delivered, action)
        FROM decisions d LEFT JOIN outcomes o ON o.decision = d.id WHERE key = ? ORDER BY o.id""",
        [key],
    ).fetchall()
    if not rows:
        raise NotFoundError(
            f"No decision has the key {key!r}. Use the key that `decide` was given."
        )
    decision, state, action, decided_at, last_outcome, replaces, late = rows[-1][:7]
    earlier = [Report(Transition._make(row[7:11]), *row[11:]) for row in rows if replaces]
    last: Any = earlier[-1] if earlier else Report(_NO_TRANSITION, 0, action)
    merged: Any = Report._make(
        [old if new is None else new for old, new in zip(last, report, strict=True)]
    )
    transition, dropout, delivered = merged
    reward, next_state, terminated, extras = transition

    status: Any = "repeated"
    if merged != last:
        status = "new" if last.transition == _NO_TRANSITION else "corrected"
        if merged in earlier and not restore:
            raise ConflictError(
                f"This outcome of {key!r} was recorded before and then corrected, so it may be a "
                "late retry. The correction stands. To undo it, add restore=True (--restore)."
            )
        if design.is_finite:
            _check_possible(design, state, delivered, transition)
        if reward not in (None, last.transition.reward) and not confirm:
            _check_plausible(database, design, reward)
        number, recorded_at = last_outcome + 1, now()
        if last.transition.reward is None:  # a correction is as punctual as what it corrects
            late = int(reward is not None and _is_overdue(design, decided_at, recorded_at))
        row = (number, decision, reward, next_state, terminated, dropout, replaces, recorded_at)
        cells = (*row, None if delivered == action else delivered, late, extras)
        insert(database, "outcomes", *cells, checksum(cells))
        database.execute("UPDATE progress SET last_outcome = ?", [number])
        if design.has_context and delivered != last.delivered:
            database.execute(_MARK_REVISED, [decision])
    shown = None if next_state is None else design.shown(next_state)
    label = design.space.actions[delivered]
    return Outcome(key, reward, shown, bool(terminated), bool(dropout), status, label, bool(late))


def _is_overdue(design: Design, decided_at: str, at: str) -> bool:
    if (deadline := design.document.get("deadline")) is None:
        return False
    waited = datetime.fromisoformat(at) - datetime.fromisoformat(decided_at)
    return bool(waited.total_seconds() > deadline)


def _check_possible(design: Design, state: int, action: int, transition: Transition) -> None:
    """Refuse what the prior rules out, since no later update could explain it."""
    space, possible = design.space, design.arrays.get("possible")
    pair, outcome = state * len(space.actions) + action, transition.next_state
    if not space.allowed[state, action]:
        raise InputError(f"The action {space.actions[action]!r} is not allowed in that state.")
    if transition.terminated and (outcome is None or not space.terminal[outcome]):
        outcome = len(space.states)
    if not (possible is None or outcome is None or (possible == (pair, outcome)).all(1).any()):
        raise InputError(
            f"The study's prior rules out going to {space.with_end.states[outcome]!r} from that "
            "state and action. Check the outcome."
        )


def _check_plausible(database: Database, design: Design, reward: float) -> None:
    """Refuse a code such as −999, which would outweigh every true reward."""
    if widths_outside(design, reward) <= _WIDTHS:
        return
    query = f"""SELECT reward FROM outcomes o WHERE reward IS NOT NULL AND {IS_STANDING}
        ORDER BY id DESC LIMIT 1000"""
    if is_implausible(design, reward, [each for (each,) in database.execute(query)]):
        low, high = design.document["reward_range"]
        raise InputError(
            f"The reward {reward:g} is far outside the study's reward_range of {low:g} to "
            f"{high:g}, so it was not recorded. If it stands for a missing reward, record none. "
            "If it is right, add confirm=True (--confirm)."
        )


def widths_outside(design: Design, rewards: Any) -> Any:
    """How far outside the study's `reward_range` rewards are, in widths of it. With none, 0."""
    if design.document["reward_range"] is None:
        return 0 * rewards
    low, high = design.document["reward_range"]
    return abs(rewards - (low + high) / 2) / (high - low) - 0.5


def is_implausible(design: Design, rewards: Any, others: ArrayLike) -> Any:
    """Whether each reward is too far outside `reward_range` to be noise like that of `others`."""
    low, high = design.document["reward_range"]
    known = np.append(others, [low, high])
    widths = _WIDTHS if len(known) > _ENOUGH_REWARDS else WIDTHS_AT_FIRST
    return widths_outside(design, rewards) > max(widths, _SPREADS * known.std() / (high - low))


def withdraw(database: Database, design: Design, name: str | int, erase: bool) -> None:
    """Bar a subject from further decisions and, with `erase`, remove their name and records."""
    if (subject := find_subject(database, design, name)) is None:
        raise NotFoundError(f"No subject is called {name!r}. Use the name that `decide` was given.")
    query = "SELECT withdrawn_at, erasure FROM withdrawals WHERE subject = ?"
    withdrawn_at, erasure = database.execute(query, [subject]).fetchone() or (None, None)
    if erasure or (withdrawn_at and not erase):
        return
    erased = None
    if erase:
        ids = {}
        for table, condition in (
            ("outcomes", "decision IN (SELECT id FROM decisions WHERE subject = ?)"),
            ("decisions", "subject = ?"),
        ):
            rows = database.execute(f"SELECT id FROM {table} WHERE {condition}", [subject])
            ids[table] = sorted(number for (number,) in rows)
            database.execute(f"DELETE FROM {table} WHERE {condition}", [subject])
        names = subject, "", erased_name(design, name)
        query = "UPDATE subjects SET name = ?2, folded = ?3, checksum = ?4 WHERE id = ?1"
        database.execute(query, [*names, checksum(names)])
        database.execute("UPDATE progress SET last_outcome = last_outcome + 1")
        erasure, erased = single(database, "SELECT last_outcome FROM progress"), json.dumps(ids)
    cells = subject, withdrawn_at or now(), erasure, erased
    database.execute("DELETE FROM withdrawals WHERE subject = ?", [subject])
    insert(database, "withdrawals", *cells, checksum(cells))
