"""Checking every decision and outcome against the file alone. No posterior is drawn from again."""

import json
import sqlite3
import struct
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from posterity._core.errors import StorageError
from posterity.study.assignment import (
    LEARNED,
    Policy,
    Progress,
    Situation,
    Source,
    Version,
    drawn_action,
    fixed_shares,
    probabilities,
    uniform_draw,
)
from posterity.study.design import Design
from posterity.study.store import Database, checksum, single

_ROUNDING = 1e-12
_EXTENT = ("count(*)", "min(id)", "max(id)")
_CHANGED = "was changed after it was stored"


@dataclass(frozen=True)
class Audit:
    """The result of `Study.audit`, which is true if nothing fails.

    Attributes:
        decisions, outcomes: how many were checked.
        faults: the reason for each that fails, by the decision's key. A record that is gone has no
            key, and is named as in "outcome 17".
    """

    decisions: int
    faults: dict[str, str]
    outcomes: int

    def __bool__(self) -> bool:
        return not self.faults

    def to_dict(self) -> dict[str, Any]:
        """Its fields by name, and `passed`."""
        return {"passed": bool(self), **asdict(self)}


def audit(database: Database, design: Design) -> Audit:
    """Check a snapshot of a study."""
    if (damage := single(database, "PRAGMA quick_check")) != "ok":
        raise sqlite3.DatabaseError(damage)
    faults: dict[str, str] = {}
    checks = [_decision_faults(database, design), _outcome_faults(database)]
    checks += [_subject_faults(database), _gaps(database)]
    for check in checks:
        for key, fault in check:
            faults.setdefault(key, fault)
    decisions = single(database, "SELECT count(*) FROM decisions")
    return Audit(decisions, faults, single(database, "SELECT count(*) FROM outcomes"))


def _decision_faults(database: Database, design: Design) -> Iterator[tuple[str, str]]:
    versions = {row[0]: Version(*row) for row in database.execute("SELECT * FROM versions")}
    policy_of = lru_cache(1)(lambda version: Policy.read(database, design, versions[version]))
    has_context = design.has_context

    @lru_cache(100_000)
    def checked(
        source: Source, version: int, best: str, logged: str, *where: Any
    ) -> tuple[list[float], str | None]:
        """The logged probabilities, and any fault in them. Like decisions share this work."""
        chances, situation = json.loads(logged), Situation(*where)
        shares, state = chances if best == logged else json.loads(best), situation.state
        if source not in LEARNED:
            if not _are_close(shares, fixed_shares(design, source, state)):
                return chances, "its fixed probabilities are not those of the design"
        elif design.keeps_plans and not _are_close(
            shares, policy_of(version).chance_best(situation)
        ):
            return chances, "its chances of being best are not those of its version"
        due = probabilities(design, source, shares, versions[version].exploration, state)
        if not _are_close(chances, due):
            return chances, "its probabilities do not follow from the exploration and limits"
        return chances, None

    for row in database.execute("SELECT * FROM decisions ORDER BY id"):
        number, key, subject, _, step, state, version, best, logged = row[:9]
        uniform, action, probability, _, source, _, dose, stored = row[9:]
        try:
            chances, fault = checked(
                source, version, best, logged, step, state, subject if has_context else 0, dose
            )
            if uniform != uniform_draw(design, number, key):
                fault = "its uniform draw does not follow from the seed"
            elif action != drawn_action(chances, uniform):
                fault = "its action does not follow from its probabilities and uniform draw"
            elif probability != chances[action]:
                fault = "its probability is not that of its action"
            elif not fault and stored != checksum(row[:-1]):
                fault = f"it {_CHANGED}"
        except (ArithmeticError, LookupError, TypeError, ValueError, StorageError, struct.error):
            fault = "it cannot be read"
        if fault:
            yield key, fault


def _are_close(found: list[float], due: list[float]) -> bool:
    return all(abs(one - other) <= _ROUNDING for one, other in zip(found, due, strict=True))


def _outcome_faults(database: Database) -> Iterator[tuple[str, str]]:
    for row in database.execute("SELECT * FROM outcomes"):
        if row[-1] != checksum(row[:-1]):
            key = single(database, "SELECT key FROM decisions WHERE id = ?", row[1])
            yield key or f"outcome {row[0]}", f"its outcome {_CHANGED}"


def _subject_faults(database: Database) -> Iterator[tuple[str, str]]:
    for *names, stored in database.execute("SELECT id, name, folded, checksum FROM subjects"):
        if stored != checksum(names):
            yield f"subject {names[0]}", f"their name {_CHANGED}"
    query = "SELECT DISTINCT subject FROM decisions EXCEPT SELECT id FROM subjects"
    for (number,) in database.execute(query):
        yield f"subject {number}", "it is missing"


def _gaps(database: Database) -> Iterator[tuple[str, str]]:
    """Records are numbered without gaps, apart from those that an erasure accounts for."""
    erased: dict[str, list[int]] = {"decisions": [], "outcomes": []}
    for *cells, stored in database.execute("SELECT * FROM withdrawals"):
        subject, _, erasure, ids = cells
        if stored != checksum(cells):
            yield f"withdrawal {subject}", f"it {_CHANGED}"
        elif erasure:
            erased["outcomes"].append(erasure)
            for table, numbers in json.loads(ids).items():
                erased[table] += numbers
    progress = Progress.read(database)
    last_outcome = max(progress.last_outcome, progress.version.last_outcome)
    for table, last in (("decisions", progress.last_decision), ("outcomes", last_outcome)):
        query = ", ".join(f"(SELECT {each} FROM {table})" for each in _EXTENT)
        if not erased[table] and database.execute(f"SELECT {query}").fetchone() == (last, 1, last):
            continue
        rows: Iterable[tuple[int]] = database.execute(f"SELECT id FROM {table}")
        found = np.array([number for (number,) in rows] + erased[table], np.int64)
        for number in np.setxor1d(np.arange(1, last + 1), found).tolist():
            fault = "it is missing" if 0 < number <= last else "the study did not store it"
            yield f"{table.removesuffix('s')} {number}", fault
