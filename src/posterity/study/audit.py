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
    checks = _decision_faults(database, design), _outcome_faults(database), _gaps(database)
    for check in checks:
        for key, fault in check:
            faults.setdefault(key, fault)
    decisions = single(database, "SELECT count(*) FROM decisions")
    return Audit(decisions, faults, single(database, "SELECT count(*) FROM outcomes"))


def _decision_faults(database: Database, design: Design) -> Iterator[tuple[str, str]]:
    versions = {row[0]: Version(*row) for row in database.execute("SELECT * FROM versions")}
    policy_of = lru_cache(1)(lambda version: Policy.read(database, design, versions[version]))
    parsed = lru_cache(100_000)(json.loads)

    @lru_cache(100_000)
    def fault_of_probabilities(
        source: Source, situation: Situation, version: int, best: str, logged: str
    ) -> str | None:
        shares, state = parsed(best), situation.state
        if source not in LEARNED:
            if not _are_close(shares, fixed_shares(design, source, state)):
                return "its fixed probabilities are not those of the design"
        elif design.keeps_plans and not _are_close(
            shares, policy_of(version).chance_best(situation)
        ):
            return "its chances of being best are not those of its version"
        due = probabilities(design, source, shares, versions[version].exploration, state)
        if not _are_close(parsed(logged), due):
            return "its probabilities do not follow from the exploration and limits"
        return None

    def fault_of(row: tuple[Any, ...]) -> str | None:
        number, key, subject, _, step, state, version, best, logged = row[:9]
        uniform, action, probability, _, source, _, dose, stored = row[9:]
        chances, situation = parsed(logged), Situation.of(design, step, state, subject, dose)
        if uniform != uniform_draw(design, number, key):
            return "its uniform draw does not follow from the seed"
        if action != drawn_action(chances, uniform):
            return "its action does not follow from its probabilities and uniform draw"
        if probability != chances[action]:
            return "its probability is not that of its action"
        if fault := fault_of_probabilities(source, situation, version, best, logged):
            return fault
        return None if stored == checksum(*row[:-1]) else f"it {_CHANGED}"

    for row in database.execute("SELECT * FROM decisions ORDER BY id"):
        try:
            fault = fault_of(row)
        except (ArithmeticError, LookupError, TypeError, ValueError, StorageError, struct.error):
            fault = "it cannot be read"
        if fault:
            yield row[1], fault


def _are_close(found: list[float], due: list[float]) -> bool:
    return all(abs(one - other) <= _ROUNDING for one, other in zip(found, due, strict=True))


def _outcome_faults(database: Database) -> Iterator[tuple[str, str]]:
    for *cells, stored in database.execute("SELECT * FROM outcomes"):
        if stored != checksum(*cells):
            key = single(database, "SELECT key FROM decisions WHERE id = ?", cells[1])
            yield key or f"outcome {cells[0]}", f"its outcome {_CHANGED}"


def _gaps(database: Database) -> Iterator[tuple[str, str]]:
    """Records are numbered without gaps, apart from those that an erasure accounts for."""
    erased: dict[str, list[int]] = {"decisions": [], "outcomes": []}
    for *cells, stored in database.execute("SELECT * FROM withdrawals"):
        subject, _, erasure, ids = cells
        if stored != checksum(*cells):
            yield f"withdrawal {subject}", f"it {_CHANGED}"
        elif erasure:
            erased["outcomes"].append(erasure)
            for table, numbers in json.loads(ids).items():
                erased[table] += numbers
    progress = Progress.read(database)
    last_outcome = max(progress.last_outcome, progress.version.last_outcome)
    for table, last in (("decisions", progress.last_decision), ("outcomes", last_outcome)):
        rows: Iterable[tuple[int]] = database.execute(f"SELECT id FROM {table}")
        found = np.array([number for (number,) in rows] + erased[table], np.int64)
        for number in np.setxor1d(np.arange(1, last + 1), found).tolist():
            fault = "it is missing" if 0 < number <= last else "the study did not store it"
            yield f"{table.removesuffix('s')} {number}", fault
