"""Making a decision, and giving the same one again."""

import json
import numbers
import sqlite3
import uuid
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from posterity._core.errors import InputError, whole_number
from posterity.mdp.labels import folded, folded_forms
from posterity.study.assignment import drawn_action, uniform_draw
from posterity.study.design import Design
from posterity.study.store import Arrays, insert, now, single
from posterity.study.versions import Version

MAX_NAME = 1000  # characters


@dataclass(frozen=True)
class Decision:
    """`action` was drawn with exactly `probability`, under `version` of the posterior."""

    key: str
    subject: Any
    time: int
    step: int
    state: Any
    action: Any
    probability: float
    probabilities: dict[Any, float]
    version: int

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


class Request(NamedTuple):
    """What `decide` was asked, checked and in its stored form."""

    key: str
    subject: str | int
    state: Any
    step: int | None

    @classmethod
    def checked(cls, design: Design, key: Any, subject: Any, state: Any, step: Any) -> "Request":
        stored = design.states.stored(state)
        if not design.states.allowed(stored).any():
            raise InputError(f"State {state!r} is terminal, so there is nothing to decide.")
        step = None if step is None else checked_step(design, step)
        return cls(str(identifier("key", key)), identifier("subject", subject), stored, step)


def checked_step(design: Design, step: Any) -> int:
    if whole_number("step", step, least=0) and not design.horizon:
        raise InputError("Only a study with a horizon has steps. Leave the step out.")
    return whole_number("step", step, least=0, most=max(design.horizon - 1, 0))


def identifier(kind: str, given: Any) -> str | int:
    if isinstance(given, numbers.Integral) and not isinstance(given, bool):
        return int(given) if abs(int(given)) < 2**63 else str(given)
    text = str(given) if isinstance(given, str | uuid.UUID) else ""
    if not (text.strip() and text.isprintable() and len(text) <= MAX_NAME):
        raise InputError(
            f"A {kind} is a whole number, or printable text of at most {MAX_NAME:,} characters, "
            f"not {given!r:.60}."
        )
    return text


def earlier_decision(
    database: sqlite3.Connection, design: Design, request: Request
) -> Decision | None:
    query = "SELECT *, name FROM decisions d JOIN subjects s ON s.id = d.subject WHERE key = ?"
    if (row := database.execute(query, [request.key]).fetchone()) is None:
        return None
    actions, probabilities = design.states.actions, json.loads(row["probabilities"])
    decision = Decision(
        row["key"],
        row["name"],
        row["time"],
        row["step"],
        design.states.shown(row["state"]),
        actions[row["action"]],
        row["probability"],
        dict(zip(actions, probabilities, strict=True)),
        row["version"],
    )
    is_same = str(request.subject) == str(row["name"]) and request.state == row["state"]
    if not (is_same and request.step in (None, row["step"])):
        at = f" at step {decision.step}" if design.horizon else ""
        raise InputError(
            f"The key {request.key!r} was already used, for subject {decision.subject!r} in state "
            f"{decision.state!r}{at}. Give each decision a key of its own."
        )
    return decision


def make_decision(
    database: sqlite3.Connection, design: Design, request: Request, version: Version, plans: Arrays
) -> None:
    subject = _enrolled(database, request.subject)
    time, step = _next_place(database, subject, design.horizon)
    step = step if request.step is None else request.step
    number = (single(database, "SELECT max(id) FROM decisions") or 0) + 1
    chance_best = design.states.chance_best(plans, step, request.state)
    probabilities = design.probabilities(chance_best, version.exploration, request.state)
    uniform = uniform_draw(design.seed, number, request.key)
    action = drawn_action(probabilities, uniform)
    insert(
        database,
        "decisions",
        id=number,
        key=request.key,
        subject=subject,
        time=time,
        step=step,
        state=request.state,
        version=version.id,
        chance_best=json.dumps(chance_best),
        probabilities=json.dumps(probabilities),
        uniform=uniform,
        action=action,
        probability=probabilities[action],
        decided_at=now(),
    )


def _enrolled(database: sqlite3.Connection, name: str | int) -> int:
    forms = folded_forms(name)
    query = f"SELECT * FROM subjects WHERE folded IN ({', '.join('?' * len(forms))})"
    alike = database.execute(query, forms).fetchall()
    for row in alike:
        if str(row["name"]) == str(name):
            return int(row["id"])
    if alike:
        raise InputError(
            f"The subject {name!r} differs from {alike[0]['name']!r} only in letter case, spacing "
            "or zero decimals, so an analysis would take them for one. Use that spelling, or a "
            "distinct name."
        )
    return int(insert(database, "subjects", name=name, folded=folded(name)))


def _next_place(database: sqlite3.Connection, subject: int, horizon: int) -> tuple[int, int]:
    """A subject's time and step. An episode ends at the horizon, or at a recorded termination."""
    row = database.execute(
        """SELECT time, step, (
            SELECT terminated FROM outcomes WHERE decision = d.id ORDER BY id DESC LIMIT 1
        ) FROM decisions d WHERE subject = ? ORDER BY time DESC LIMIT 1""",
        [subject],
    ).fetchone()
    if row is None:
        return 0, 0
    time, step, has_ended = row
    return time + 1, 0 if has_ended or not horizon else (step + 1) % horizon
