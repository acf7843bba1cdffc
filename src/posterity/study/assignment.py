"""From the version of the posterior that is in force to an action.

A version gives each action a chance of being best. Exploration is mixed in, the limits are applied,
and a keyed uniform draw picks the action. Audits repeat these steps, so their results must never
change.
"""

import bisect
import itertools
from collections.abc import Sequence
from functools import cached_property
from operator import le
from typing import Literal, NamedTuple

import numpy as np

from posterity._core.errors import ConvergenceError
from posterity.mdp.policies import with_exploration
from posterity.posteriors.mixed.allocation import Allocation
from posterity.study.design import Design, Stored, from_doubles
from posterity.study.store import Arrays, Database, single, unpacked

_GROWTH = 0.1  # of the outcomes, after which "auto" updates
_LONGEST_WAIT = 1000  # outcomes
_TINY = 1e-12  # so that what a ceiling takes away can go to actions that had nothing

Source = Literal["posterior", "burn-in", "unavailable", "stale", "fallback"]
"""Where a decision's probabilities came from."""

LEARNED = ("posterior", "stale")
FALLBACKS = ("stale", "fallback")


class Situation(NamedTuple):
    """All that probabilities depend on. The subject and their dose matter only with a context."""

    step: int
    state: Stored
    subject: int = 0
    dose: bytes | None = None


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
        if (is_enough := are_enough_waiting(rule, waiting, tried)) or rule != "auto":
            return is_enough
        corrections = """SELECT 1 FROM outcomes o JOIN outcomes old ON old.id = o.replaces
            WHERE o.id > ?1 AND o.replaces <= ?1 AND old.reward IS NOT NULL"""
        return bool(single(database, corrections, tried))


def are_enough_waiting(rule: int | Literal["auto"], waiting: int, known: int) -> bool:
    """Whether new outcomes call for an update of a version that has learned from `known`."""
    needed = min(_GROWTH * known, _LONGEST_WAIT) if rule == "auto" else rule
    return bool(waiting and waiting >= needed)


class Assignment(NamedTuple):
    """The probabilities of a decision, with the JSON in which they and their origin are stored."""

    probabilities: list[float]
    chance_best_json: str
    probabilities_json: str


class Policy:
    """How one version of the posterior assigns actions, from its plans as arrays or as stored."""

    def __init__(self, design: Design, version: Version, plans: Arrays | bytes) -> None:
        self.design, self.version, self._plans = design, version, plans
        self._known: dict[tuple[Source, Situation], Assignment] = {}

    @classmethod
    def read(cls, database: Database, design: Design, version: Version) -> "Policy":
        """That of a stored version."""
        query = "SELECT arrays FROM plans WHERE version = ?"
        return cls(design, version, single(database, query, version.id))

    @cached_property
    def plans(self) -> Arrays:
        """What the update worked out."""
        return self._plans if isinstance(self._plans, dict) else unpacked(self._plans)

    def chance_best(self, situation: Situation) -> list[float]:
        """Each action's share of the drawn models in which it is optimal.

        With a context, it is the mixed-effects model's allocation, which has the floor in it.
        """
        design, plans, (step, state, subject, dose) = self.design, self.plans, situation
        if isinstance(state, int):
            return plans["chance_best"][step, state].tolist()
        row, count = from_doubles(state), len(design.space.actions)
        if dose is not None:
            doses, floor = from_doubles(dose), min(design.document["floor"])
            return self.allocation.of_decision(subject, step, row, doses, floor)
        if not plans:  # too few transitions to draw from
            return [1 / count] * count
        from posterity.solvers.bumps import Basis

        basis = Basis(*(plans[name] for name in Basis._fields))
        best = (plans["coefficients"][step] @ basis(np.array([row]))).argmax(axis=1)
        return (np.bincount(best.ravel(), minlength=count) / len(best)).tolist()

    def assignment(self, source: Source, situation: Situation) -> Assignment:
        """That of a decision."""
        if (known := self._known.get((source, situation))) is not None:
            return known
        design, state = self.design, situation.state
        is_learned = source in LEARNED
        shares = self.chance_best(situation) if is_learned else fixed_shares(design, source, state)
        if not abs(sum(shares) - 1) < 1e-6:
            raise ConvergenceError("The chances of being best do not add up to 1.")
        chances = probabilities(design, source, shares, self.version.exploration, state)
        text = repr(shares)  # which is their JSON
        found = Assignment(chances, text, text if chances is shares else repr(chances))
        if design.is_finite:
            self._known[source, situation] = found
        return found

    @cached_property
    def allocation(self) -> Allocation:
        """The plans of a study with a context."""
        return Allocation.from_arrays(self.plans)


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
    if source == "unavailable":
        return shares
    allowed, rate = design.allowed(state), exploration if source in LEARNED else 0.0
    floor, ceiling = design.document["floor"], design.document["ceiling"]
    if not rate and all(map(le, floor, shares)) and all(map(le, shares, ceiling)):
        return shares
    if np.count_nonzero(allowed) == 1:
        return allowed.astype(float).tolist()
    mixed = with_exploration(np.array(shares), rate, allowed)
    mixed[allowed] = limited(mixed[allowed], *design.limits[:, allowed])
    return mixed.tolist()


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


def uniform_draw(design: Design, number: int, key: str) -> float:
    """Without the seed, no number of earlier draws says anything of this one."""
    return (int.from_bytes(design.keyed_hash(f"{number}:{key}")[:8]) >> 11) / 2**53


def drawn_action(chances: Sequence[float], uniform: float) -> int:
    """The first action at which the running total passes `uniform`."""
    totals = list(itertools.accumulate(chances))
    return bisect.bisect_right(totals, uniform * totals[-1])
