"""Making a decision, and giving the same one again.

A version of the posterior gives each action a chance of being best. Exploration is mixed in, the
limits are applied, and a keyed uniform draw picks the action. Audits repeat these steps, so their
results must never change.
"""

import bisect
import hmac
import itertools
import json
import logging
import numbers
import uuid
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np

from posterity._core.errors import InputError, whole_number
from posterity._core.types import Label
from posterity.mdp.labels import folded, folded_forms
from posterity.mdp.policies import with_exploration
from posterity.study.design import Design, Stored
from posterity.study.store import Arrays, Database, checksum, insert, now, single, unpacked

MAX_NAME = 1000  # characters
_GROWTH = 0.1  # of the outcomes, after which "auto" updates
_LONGEST_WAIT = 1000  # outcomes
_TINY = 1e-12  # so that what a ceiling takes away can go to actions that had nothing

Identifier = str | int | uuid.UUID
"""A decision's key, or the name of a subject."""

Source = Literal["posterior", "burn-in", "unavailable", "stale", "fallback"]
FALLBACKS = ("stale", "fallback")

log = logging.getLogger("posterity.study")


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
    state: Any
    action: Label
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


class Version(NamedTuple):
    """A version of the posterior: a row of the table `versions`."""

    id: int
    last_outcome: int
    transitions: int
    exploration: float
    release: str
    made_at: str


class Progress(NamedTuple):
    """How far a study has got: the table `progress`, and the latest version."""

    last_decision: int
    last_outcome: int
    failed_outcome: int | None
    failure: str | None
    version: Version

    @classmethod
    def read(cls, database: Database) -> "Progress":
        """As it stands in this transaction."""
        query = "SELECT * FROM progress, versions WHERE id = (SELECT max(id) FROM versions)"
        row = database.execute(query).fetchone()
        return cls._make((*row[:4], Version._make(row[4:])))

    def source(self, design: Design) -> Source:
        """That of a decision for an available subject, after any burn-in."""
        if self.failure is None:
            return "posterior"
        return "fallback" if design.document.get("fallback") else "stale"

    def is_update_due(self, database: Database, design: Design) -> bool:
        """By the study's rule. One that failed is due again when the next would have been."""
        rule, tried = design.document["update_every"], self.failed_outcome
        tried = tried or self.version.last_outcome
        waiting = self.last_outcome - tried
        if rule == "manual" or not waiting:
            return False
        if rule != "auto":
            return bool(waiting >= rule)
        corrections = """SELECT 1 FROM outcomes o JOIN outcomes old ON old.id = o.replaces
            WHERE o.id > ?1 AND o.replaces <= ?1 AND old.reward IS NOT NULL"""
        is_enough = waiting >= min(_GROWTH * tried, _LONGEST_WAIT)
        return is_enough or bool(single(database, corrections, tried))


class Assignment(NamedTuple):
    """The probabilities of a decision, with the JSON in which they and their origin are stored."""

    probabilities: list[float]
    chance_best_json: str
    probabilities_json: str


class Policy:
    """How one version of the posterior assigns actions, from its plans as arrays or as stored."""

    def __init__(self, design: Design, version: Version, plans: Arrays | bytes) -> None:
        self.design, self.version, self._plans = design, version, plans
        self.assignment = lru_cache(100_000 if design.is_finite else 0)(self._assignment)

    @classmethod
    def read(cls, database: Database, design: Design, version: Version) -> "Policy":
        """That of a stored version."""
        query = "SELECT arrays FROM plans WHERE version = ?"
        return cls(design, version, single(database, query, version.id))

    @cached_property
    def plans(self) -> Arrays:
        """What the update worked out."""
        return self._plans if isinstance(self._plans, dict) else unpacked(self._plans)

    def chance_best(self, step: int, state: Stored) -> list[float]:
        """Each action's share of the drawn models in which it is optimal."""
        plans, count = self.plans, len(self.design.space.actions)
        if self.design.is_finite:
            return list(plans["chance_best"][step, state].tolist())
        if not plans:  # too few transitions to draw from
            return [1 / count] * count
        from posterity.solvers.fitted_values import Basis

        basis = Basis(*(plans[name] for name in Basis._fields))
        best = (plans["coefficients"][step] @ basis(self.design.encoded([state]))).argmax(axis=1)
        return list((np.bincount(best.ravel(), minlength=count) / len(best)).tolist())

    def _assignment(self, source: Source, step: int, state: Stored) -> Assignment:
        if source in ("posterior", "stale"):
            shares = self.chance_best(step, state)
        else:
            shares = fixed_shares(self.design, source, state)
        chances = probabilities(self.design, source, shares, self.version.exploration, state)
        return Assignment(chances, repr(shares), repr(chances))


def fixed_shares(design: Design, source: Source, state: Stored) -> list[float]:
    """What takes the place of the chances of being best, where the posterior is not asked."""
    allowed = design.allowed(state)
    if source == "unavailable":
        first = allowed.argmax()
        return [float(action == first) for action in range(len(allowed))]
    stated = design.document.get("burn_in_probabilities" if source == "burn-in" else "fallback")
    shares = allowed * np.array(stated or 1.0)
    shares = shares if shares.any() else allowed
    return list((shares / shares.sum()).tolist())


def probabilities(
    design: Design, source: Source, shares: list[float], exploration: float, state: Stored
) -> list[float]:
    """Mix in uniform exploration, then apply the limits. A state's only action is certain."""
    allowed = design.allowed(state)
    if source == "unavailable":
        return shares
    if np.count_nonzero(allowed) == 1:
        return list(allowed.astype(float).tolist())
    rate = exploration if source in ("posterior", "stale") else 0.0
    mixed = with_exploration(np.array(shares), rate, allowed)
    mixed[allowed] = limited(mixed[allowed], *design.limits[:, allowed])
    return list(mixed.tolist())


def limited(shares: np.ndarray, floor: np.ndarray, ceiling: np.ndarray) -> np.ndarray:
    """clip(c · shares), with the c that makes it sum to 1: the nearest in Kullback–Leibler terms.

    The sum is linear in c between the points at which an action meets a limit.
    """
    if ((floor <= shares) & (shares <= ceiling)).all():
        return shares
    shares = np.maximum(shares, _TINY)
    corners = np.sort(np.concatenate([floor / shares, ceiling / shares]))
    sums = np.clip(corners[:, None] * shares, floor, ceiling).sum(axis=1)
    return np.clip(np.interp(1, sums, corners) * shares, floor, ceiling)


def keyed_hash(design: Design, text: str) -> bytes:
    """HMAC-SHA256 under the digits of the study's seed."""
    return hmac.digest(design.document["seed"].encode(), text.encode(), "sha256")


def uniform_draw(design: Design, number: int, key: str) -> float:
    """Without the seed, no number of earlier draws says anything of this one."""
    return (int.from_bytes(keyed_hash(design, f"{number}:{key}")[:8]) >> 11) / 2**53


def drawn_action(chances: Sequence[float], uniform: float) -> int:
    """The first action at which the running total passes `uniform`."""
    totals = list(itertools.accumulate(chances))
    return bisect.bisect_right(totals, uniform * totals[-1])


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
        return whole_number("step", step, least=0, most=2**31)
    if whole_number("step", step, least=0) and not design.horizon:
        raise InputError("Only a study with a horizon has steps. Leave the step out.")
    return whole_number("step", step, least=0, most=max(design.horizon - 1, 0))


def flag(name: str, given: Any) -> bool:
    """True or False, or 1 or 0."""
    if not (isinstance(given, int | np.bool_ | np.integer) and given in (0, 1)):
        raise InputError(f"{name} must be True or False, not {given!r:.60}.")
    return bool(given)


def identifier(kind: str, given: Any) -> str | int:
    """A key or a subject, as it is stored."""
    if isinstance(given, str | uuid.UUID):
        text = str(given)
        if text.strip() and text.isprintable() and len(text) <= MAX_NAME:
            return text
    elif isinstance(given, int | numbers.Integral) and not isinstance(given, bool):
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
            raise InputError(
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
    try:
        assignment = policy.assignment(source, subject.step, request.state)
    except Exception as error:
        log.warning("Version %d cannot be used (%s).", version, type(error).__name__)
        source = "fallback"
        assignment = policy.assignment(source, subject.step, request.state)
    chances, *texts = assignment
    uniform = uniform_draw(design, number, request.key)
    action = drawn_action(chances, uniform)
    row = (number, request.key, subject.id, subject.time, subject.step, request.state, version)
    cells = (*row, *texts, uniform, action, chances[action], now(), source, request.extras)
    insert(database, "decisions", *cells, checksum(*cells))
    database.execute("UPDATE progress SET last_decision = ?", [number])
    return _decision(design, request, subject, action, chances, version, source)


class Subject(NamedTuple):
    """A subject, with the time and step of the decision at hand."""

    id: int
    name: str | int
    time: int
    step: int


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
    row = database.execute(
        """SELECT s.id, name, time, step,
            (SELECT terminated FROM outcomes WHERE decision = d.id ORDER BY id DESC LIMIT 1),
            (SELECT 1 FROM withdrawals WHERE subject = s.id)
        FROM subjects s JOIN decisions d ON d.subject = s.id
        WHERE folded = ? ORDER BY time DESC LIMIT 1""",
        [folded(request.subject)],
    ).fetchone()
    if row is not None and str(row[1]) == str(request.subject):
        number, name, time, step, has_ended, has_withdrawn = row
        if not has_withdrawn:
            goes_on = design.has_context or (not has_ended and step + 1 < design.horizon)
            step = (step + 1) * goes_on if request.step is None else request.step
            return Subject(number, name, time + 1, step)
    elif find_subject(database, design, request.subject) is None:
        number = single(database, "SELECT coalesce(max(id), 0) + 1 FROM subjects")
        insert(database, "subjects", number, request.subject, folded(request.subject))
        return Subject(number, request.subject, 0, request.step or 0)
    raise InputError(f"The subject {request.subject!r} has withdrawn, so gets no more decisions.")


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
            f"The subject {name!r} differs from another only in letter case, spacing or zero "
            "decimals, so an analysis would take them for one. Use that spelling, or a distinct "
            "name."
        )
    return None


def erased_name(design: Design, name: str | int) -> str:
    """What stands for an erased subject, so that a late retry cannot enrol them again."""
    return "ERASED " + keyed_hash(design, f"subject {folded_forms(name)[0]}").hex()
