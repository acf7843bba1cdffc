"""Versions of the posterior: when one is due, and how it is made without holding up writers."""

import sqlite3
from dataclasses import dataclass
from typing import Any, NamedTuple

from posterity.study.design import Design
from posterity.study.outcomes import News
from posterity.study.store import Arrays, Store, insert, now, packed, single, unpacked

_GROWTH = 0.1
_LONGEST_WAIT = 1000  # outcomes


class Version(NamedTuple):
    """A row of the table `versions`."""

    id: int
    last_outcome: int
    transitions: int
    exploration: float
    release: str
    made_at: str


class Draft(NamedTuple):
    version: Version
    plans: Arrays
    memory: Arrays


def latest_version(database: sqlite3.Connection) -> Version:
    return Version(*database.execute("SELECT * FROM versions ORDER BY id DESC LIMIT 1").fetchone())


def last_outcome(database: sqlite3.Connection) -> int:
    return single(database, "SELECT max(id) FROM outcomes") or 0


def stored_plans(database: sqlite3.Connection, version: int) -> Arrays:
    return unpacked(single(database, "SELECT arrays FROM plans WHERE version = ?", version))


def is_due(database: sqlite3.Connection, design: Design, version: Version) -> bool:
    rule, learned = design.document["update_every"], version.last_outcome
    waiting = last_outcome(database) - learned
    if rule == "manual" or not waiting:
        return False
    if rule != "auto":
        return bool(waiting >= rule)
    corrections = "SELECT 1 FROM outcomes WHERE id > ? AND replaces <= ?"
    is_enough = waiting >= min(_GROWTH * learned, _LONGEST_WAIT)
    return is_enough or bool(single(database, corrections, learned, learned))


def draft_version(design: Design, number: int, news: News) -> Draft:
    """This is the slow part, and the only one that needs compiled code."""
    from importlib.metadata import version

    from posterity._core.randomness import stream
    from posterity.agents.exploration import Exploration
    from posterity.study.continuous.linear import learn_linear
    from posterity.study.learning import learn_finite

    learn = learn_linear if "variables" in design.document else learn_finite
    plans, memory, transitions = learn(design, news, stream(design.seed, number))
    [rate] = Exploration.of(design.document["exploration"]).rates(transitions + 1, 1).tolist()
    made = Version(number, news.until, transitions, rate, version("posterity"), now())
    return Draft(made, plans, memory)


def write_version(
    database: sqlite3.Connection, version: Version, plans: bytes, memory: bytes
) -> None:
    insert(database, "versions", **version._asdict())
    insert(database, "plans", version=version.id, arrays=plans)
    database.execute("DELETE FROM memory")
    insert(database, "memory", arrays=memory)


@dataclass
class Versions:
    store: Store
    design: Design
    _loaded: Any = (None, None)  # a version and its plans

    def plans(self, database: sqlite3.Connection, version: Version) -> Arrays:
        loaded = self._loaded
        if loaded[0] != version:
            self._loaded = loaded = version, stored_plans(database, version.id)
        return dict(loaded[1])

    def draft(self) -> Draft:
        """The next version, from every outcome so far. Nothing is written."""
        with self.store.reading() as database:
            parent, until = latest_version(database), last_outcome(database)
            memory = single(database, "SELECT arrays FROM memory")
        news = News(self.store, unpacked(memory), parent.last_outcome, until)
        return draft_version(self.design, parent.id + 1, news)

    def update(self) -> Version:
        """Return a version that knows every outcome so far, whichever process made it."""
        with self.store.reading() as database:
            latest, wanted = latest_version(database), last_outcome(database)
        while latest.last_outcome < wanted:
            version, plans, memory = self.draft()
            keeps_plans = self.design.states.keeps_plans
            blobs = packed(plans, compress=keeps_plans), packed(memory, compress=False)
            with self.store.writing() as database:
                latest = latest_version(database)
                if version.id == latest.id + 1 and version.last_outcome > latest.last_outcome:
                    if not keeps_plans:
                        database.execute("DELETE FROM plans")
                    write_version(database, latest := version, *blobs)
        return latest
