"""Making a decision, and giving the same one again."""

import json
import logging
import numbers
import uuid
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np

from posterity._core.errors import InputError, whole_number
from posterity.mdp.labels import folded, folded_forms
from posterity.posteriors.mixed.allocation import DECAYS, NO_DOSE, next_dose
from posterity.study.assignment import (
    FALLBACKS,
    Policy,
    Progress,
    Situation,
    Source,
    drawn_action,
    uniform_draw,
)
from posterity.study.design import Design, Stored, from_doubles, to_doubles
from posterity.study.store import Database, checksum, insert, now, single

MAX_NAME = 1000  # characters
_LAST_STEP = 10**6
_DECAYS, _TREATMENT = DECAYS.tolist(), next_dose(NO_DOSE, 1).tolist()

Identifier = str | int | uuid.UUID
"""A decision's key, or the name of a subject."""

log = logging.getLogger("posterity.study")


class ConflictError(InputError):
    """A request that contradicts what the study already holds."""


class NotFoundError(InputError):
    """A key or a subject that the study does not hold."""


@dataclass(frozen=True)
class Decision:
    """An action that a study has assigned and stored.

    Attributes:
        key, subject, state: as they were given.
        time: how many decisions the subject had before.
        step: its place within the horizon or, with a context, among the subject's `decisions`.
        action: what to do. It was drawn with exactly `probability`.
        probabilities: that of each action.
        version: that of the posterior at the time.
        source: where the probabilities came from: "posterior", "burn-in" or "unavailable"; or,
            after an update failed, "stale" for the last good version and "fallback" for fixed ones.
    """

    key: str
    subject: str | int
    time: int
    step: int
    # Plain types, because the service's schema is made from them.
    state: str | float | tuple[Any, ...] | list[float] | dict[str, Any]
    action: str | float | tuple[Any, ...]
    probability: float
    probabilities: dict[Any, float]
    version: int
    source: Source

    @property
    def available(self) -> bool:
        """Whether the subject could be treated, so that there was a choice."""
        return self.source != "unavailable"

    @property
    def fallback(self) -> bool:
        """Whether it was made without an update that had failed."""
        return self.source in FALLBACKS

    def to_dict(self) -> dict[str, Any]:
        """Its fields and properties, by name."""
        return asdict(self) | {"available": self.available, "fallback": self.fallback}


class Request(NamedTuple):
    """What `decide` was asked, checked and in its stored form."""

    key: str
    subject: str | int
    state: Stored
    extras: str | None
    step: int | None
    available: bool

    @classmethod
    def checked(
        cls, design: Design, key: Any, subject: Any, state: Any, step: Any, available: Any
    ) -> "Request":
        """From the user's arguments."""
        stored, extras = design.stored(state)
        if design.is_terminal(stored):
            raise InputError(f"State {design.shown(stored)!r} is terminal: nothing can follow it.")
        available = flag("available", available)
        if available and extras and json.loads(extras).get("available") in (False, "false"):
            raise InputError("Give available=False as an argument, not as a field of the state.")
        step = None if step is None else checked_step(design, step)
        key, subject = str(identifier("key", key)), identifier("subject", subject)
        return cls(key, subject, stored, extras, step, available)


def checked_step(design: Design, step: Any) -> int:
    """A place within the horizon, or among a subject's decisions."""
    if design.has_context:
        # One wild step, such as a timestamp, would stretch the trend in time for everyone.
        planned = design.document["decisions"]
        return whole_number("step", step, least=0, most=10 * planned if planned else _LAST_STEP)
    if whole_number("step", step, least=0) and not design.horizon:
        raise InputError("Only a study with a horizon has steps. Leave the step out.")
    return whole_number("step", step, least=0, most=max(design.horizon - 1, 0))


def flag(name: str, given: Any) -> bool:
    """True or False, or 1 or 0."""
    if not (isinstance(given, (int, np.bool_, np.integer)) and given in (0, 1)):
        raise InputError(f"{name} must be True or False, not {given!r:.60}.")
    return bool(given)


def identifier(kind: str, given: Any) -> str | int:
    """A key or a subject, as it is stored."""
    if isinstance(given, (str, uuid.UUID)):
        text = str(given)
        if text.strip() and text.isprintable() and len(text) <= MAX_NAME:
            return text
    elif isinstance(given, (int, numbers.Integral)) and not isinstance(given, bool):
        return int(given) if abs(int(given)) < 2**63 else str(given)
    raise InputError(
        f"A {kind} is a whole number, or printable text of at most {MAX_NAME:,} characters, "
        f"not {given!r:.60}."
    )


def earlier_decision(database: Database, design: Design, request: Request) -> Decision | None:
    """The decision that already has the request's key, if the rest of the request is its own."""
    query = """SELECT name, time, step, state, action, probabilities, version, source
        FROM decisions d JOIN subjects s ON s.id = d.subject WHERE key = ?"""
    if (row := database.execute(query, [request.key]).fetchone()) is None:
        return None
    name, time, step, state, action, chances, version, source = row
    for what, is_same in (
        ("subject", str(request.subject) == str(name)),
        ("state", request.state == state),
        ("step", request.step in (None, step)),
        ("availability", request.available == (source != "unavailable")),
    ):
        if not is_same:
            raise ConflictError(
                f"The key {request.key!r} was already used, with another {what}. Give each "
                "decision a key of its own."
            )
    subject = Subject(0, name, time, step)
    return _decision(design, request, subject, action, json.loads(chances), version, source)


def make_decision(
    database: Database, request: Request, progress: Progress, policy: Policy
) -> Decision:
    """Enrol the subject if need be, draw an action, and store it."""
    design, version, number = policy.design, policy.version.id, progress.last_decision + 1
    subject = _enrolled(database, design, request)
    source = _source(design, request, subject, progress)
    # Without a context the subject does not matter, and like decisions share their work.
    situation = Situation(
        subject.step, request.state, subject.id * design.has_context, subject.dose
    )
    try:
        assignment = policy.assignment(source, situation)
    except Exception as error:
        log.warning(
            "Version %d of the study's posterior cannot be used (%s), so this decision has the "
            "fallback probabilities. Run an update to make a new version.",
            version,
            type(error).__name__,
        )
        source = "fallback"
        assignment = policy.assignment(source, situation)
    chances, *texts = assignment
    uniform = uniform_draw(design, number, request.key)
    action = drawn_action(chances, uniform)
    row = (number, request.key, subject.id, subject.time, subject.step, request.state, version)
    drawn = uniform, action, chances[action]
    cells = (*row, *texts, *drawn, now(), source, request.extras, subject.dose)
    insert(database, "decisions", *cells, checksum(cells))
    database.execute("UPDATE progress SET last_decision = ?", [number])
    return _decision(design, request, subject, action, chances, version, source)


class Subject(NamedTuple):
    """A subject, with their time, step and any dose at the decision in hand."""

    id: int
    name: str | int
    time: int
    step: int
    dose: bytes | None = None


def _source(design: Design, request: Request, subject: Subject, progress: Progress) -> Source:
    if not request.available:
        return "unavailable"
    if subject.time < design.document.get("burn_in", 0):
        return "burn-in"
    return progress.source(design)


def _decision(
    design: Design,
    request: Request,
    subject: Subject,
    action: int,
    chances: list[float],
    version: int,
    source: Source,
) -> Decision:
    actions = design.space.actions.names
    place = subject.name, subject.time, subject.step, design.shown(request.state)
    by_action = dict(zip(actions, chances, strict=True))
    drawn = actions[action], chances[action], by_action
    return Decision(request.key, *place, *drawn, version, source)


def _enrolled(database: Database, design: Design, request: Request) -> Subject:
    """An episode ends at the horizon, or at a recorded termination."""
    last = database.execute(
        """SELECT s.id, name, (SELECT 1 FROM withdrawals WHERE subject = s.id), is_revised,
            time, step, terminated, dose, coalesce(delivered, action)
        FROM subjects s JOIN decisions d ON d.subject = s.id
        LEFT JOIN outcomes o ON o.id = (SELECT max(id) FROM outcomes WHERE decision = d.id)
        WHERE folded = ? ORDER BY time DESC LIMIT 1""",
        [folded(request.subject)],
    ).fetchone()
    is_known = last is not None and str(last[1]) == str(request.subject)
    if not is_known and find_subject(database, design, request.subject) is None:
        number = single(database, "SELECT coalesce(max(id), 0) + 1 FROM subjects")
        names = number, request.subject, folded(request.subject)
        insert(database, "subjects", *names, 0, checksum(names))
        dose = to_doubles(NO_DOSE) if design.has_context else None
        return Subject(number, request.subject, 0, request.step or 0, dose)
    if not is_known or last[2]:
        raise ConflictError(f"The subject {request.subject!r} has withdrawn from the study.")

    number, name, _, is_revised, time, last_step, has_ended, last_dose, delivered = last
    goes_on = design.has_context or (not has_ended and last_step + 1 < design.horizon)
    step = (last_step + 1) * goes_on if request.step is None else request.step
    if not design.has_context:
        return Subject(number, name, time + 1, step)
    if step <= last_step:
        raise ConflictError(
            f"The subject's decisions have already reached step {step}. Give step "
            f"{last_step + 1} or later, or leave the step out."
        )
    if is_revised:
        doses = _recounted_dose(database, number, step).tolist()
    else:  # `next_dose`, over any skipped steps too, without the overhead of NumPy
        parts = zip(from_doubles(last_dose), _DECAYS, _TREATMENT, strict=True)
        skipped, treated = step - last_step - 1, delivered > 0
        doses = [(decay * dose + treated * rise) * decay**skipped for dose, decay, rise in parts]
    return Subject(number, name, time + 1, step, to_doubles(doses))


def _recounted_dose(database: Database, subject: int, step: int) -> np.ndarray:
    """From all the subject's decisions, after late news of what one of them delivered."""
    database.execute("UPDATE subjects SET is_revised = 0 WHERE id = ?", [subject])
    query = """SELECT step, coalesce(delivered, action) FROM decisions d
        LEFT JOIN outcomes o ON o.id = (SELECT max(id) FROM outcomes WHERE decision = d.id)
        WHERE subject = ?"""
    steps, delivered = np.array(database.execute(query, [subject]).fetchall()).T
    return (next_dose(NO_DOSE, delivered) * DECAYS ** (step - 1 - steps[:, None])).sum(axis=0)


def find_subject(database: Database, design: Design, name: str | int) -> int | None:
    """The id of a subject who has enrolled, even if since erased."""
    forms = [*folded_forms(name), erased_name(design, name)]
    query = f"SELECT id, name FROM subjects WHERE folded IN ({', '.join('?' * len(forms))})"
    alike = database.execute(query, forms).fetchall()
    for number, stored in alike:
        if str(stored) in (str(name), ""):
            return int(number)
    if alike:
        raise InputError(
            f"The subject {name!r} differs from an existing one only in letter case, spacing or "
            "a final .0, so an analysis would take them for one person. Use the existing "
            "spelling, or a different name."
        )
    return None


def erased_name(design: Design, name: str | int) -> str:
    """What stands for an erased subject, so that a late retry cannot enrol them again."""
    return "ERASED " + design.keyed_hash(f"subject {folded_forms(name)[0]}").hex()
