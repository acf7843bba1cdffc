"""What followed each decision. Outcomes are only ever added, so the past can be read at leisure."""

import sqlite3
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from posterity._core.errors import InputError, finite_number
from posterity.study.design import Design
from posterity.study.store import Arrays, Store, insert, now

IS_WHOLE = "(o.reward IS NOT NULL AND (o.next_state IS NOT NULL OR o.terminated))"
_FIELDS = ("reward", "next_state", "terminated", "dropout")


@dataclass(frozen=True)
class Outcome:
    """A decision's outcome as it now stands. `status` is "new", "repeated" or "corrected"."""

    key: str
    reward: float | None
    next_state: Any
    terminated: bool
    dropout: bool
    status: str

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def checked_transition(
    design: Design, reward: Any, next_state: Any, terminated: Any, dropout: Any
) -> tuple[Any, Any, bool] | None:
    """In its stored form, or None if the news is only of dropout."""
    for name, flag in (("terminated", terminated), ("dropout", dropout or False)):
        if not (isinstance(flag, int | np.bool_ | np.integer) and flag in (0, 1)):
            raise InputError(f"{name} must be True or False, not {flag!r}.")
    if reward is None and next_state is None and not terminated and dropout is not None:
        return None
    if reward is not None or not dropout:
        is_truth = isinstance(reward, bool | np.bool_)
        reward = finite_number("The reward", int(reward) if is_truth else reward)
        low, high = design.document["reward_bounds"]
        if not low <= reward <= high:
            raise InputError(f"This study's rewards are from {low:g} to {high:g}, not {reward:g}.")
    if next_state is not None:
        state = design.states.stored_next(next_state)
        return reward, state, bool(terminated) or not design.states.allowed(state).any()
    if not (terminated or dropout or design.horizon == 1):
        raise InputError("Give the next state, or mark the outcome as terminated or as a dropout.")
    return reward, None, bool(terminated) or design.horizon == 1


def record_outcome(
    database: sqlite3.Connection,
    design: Design,
    key: str,
    transition: tuple[Any, Any, bool] | None,
    dropout: bool | None,
    restore: bool,
) -> Outcome:
    """Whichever of `transition` and `dropout` is None stays as it was."""
    decision = database.execute("SELECT * FROM decisions WHERE key = ?", [key]).fetchone()
    if decision is None:
        raise InputError(f"No decision has the key {key!r}. Use the key that `decide` was given.")
    query = "SELECT * FROM outcomes WHERE decision = ? ORDER BY id"
    rows = database.execute(query, [decision["id"]]).fetchall()
    earlier = [tuple(row[name] for name in _FIELDS) for row in rows]
    last = earlier[-1] if earlier else (None, None, False, False)
    reward, next_state, terminated = transition or last[:3]
    dropout = last[3] if dropout is None else bool(dropout)
    outcome = reward, next_state, terminated, dropout

    status = "repeated" if outcome == last else "corrected" if earlier else "new"
    if status != "repeated":
        if outcome in earlier and not restore:
            raise InputError(
                f"This outcome of {key!r} was recorded before and then corrected, so it may be a "
                "late retry. The correction stands. To undo it, add restore=True (--restore)."
            )
        if next_state is not None or terminated:
            design.states.check_outcome(
                decision["state"], decision["action"], next_state, terminated
            )
        insert(
            database,
            "outcomes",
            decision=decision["id"],
            **dict(zip(_FIELDS, outcome, strict=True)),
            replaces=rows[-1]["id"] if rows else None,
            recorded_at=now(),
        )
    shown = None if next_state is None else design.states.shown(next_state)
    return Outcome(key, reward, shown, bool(terminated), bool(dropout), status)


def endings_are_real(rows: list[Any], horizon: int) -> bool:
    """Whether `terminated` is more than a mark on every last step of a horizon."""
    return horizon <= 1 or any(step == horizon - 1 and not ends for *_, ends, step in rows)


def without_time_limit(
    rows: list[Any], design: Design, recurs: Callable[[Any], bool]
) -> Iterator[tuple[Any, ...]]:
    """Endings at the last step, as `fit` takes them: they are no risk at earlier steps.

    One that hides its next state is left out if its state `recurs`, at steps before the last.
    """
    for state, action, reward, next_state, ends, step in rows:
        if step == design.horizon - 1:
            if next_state is not None:
                ends = not design.states.allowed(next_state).any()
            elif recurs(state):
                continue
        yield state, action, reward, next_state, ends, step


@dataclass(frozen=True)
class News:
    """The outcomes after `since`, up to `until`, and the `memory` of those before.

    A transition is a row of state, action, reward, next state, terminated and step.
    """

    store: Store | None  # None while a study is being created
    memory: Arrays
    since: int = 0
    until: int = 0

    def transitions(self) -> list[Any]:
        return self._standing("o.id > :since AND o.id <= :until")

    def earlier_transitions(self, state: int, action: int) -> list[Any]:
        """Those of one pair that no correction has replaced."""
        pair = "typeof(d.state) = 'integer' AND d.state = :state AND d.action = :action"
        return self._standing(f"{pair} AND +o.id <= :since", state=state, action=action)

    def corrected_pairs(self) -> list[Any]:
        return self._rows(
            """SELECT DISTINCT state, action FROM outcomes o JOIN decisions d ON d.id = o.decision
            WHERE o.id > :since AND o.id <= :until AND o.replaces <= :since ORDER BY 1, 2"""
        )

    def _standing(self, condition: str, **values: int) -> list[Any]:
        return self._rows(
            f"""SELECT state, action, reward, next_state, terminated, step
            FROM outcomes o JOIN decisions d ON d.id = o.decision
            WHERE {condition} AND {IS_WHOLE} AND NOT EXISTS (
                SELECT 1 FROM outcomes WHERE decision = o.decision AND id > o.id AND id <= :until
            )""",
            **values,
        )

    def _rows(self, query: str, **values: int) -> list[Any]:
        if self.store is None:
            return []
        with self.store.reading() as database:
            database.row_factory = None
            values |= {"since": self.since, "until": self.until}
            return database.execute(query, values).fetchall()
