"""A study's file.

It uses a rollback journal, not a write-ahead log: between transactions the one file then holds
everything, so a copy misses nothing. Each transaction has a connection of its own, so that threads
and forked processes can share a `Study`, and there is nothing to close.
"""

import contextlib
import io
import sqlite3
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from posterity._core.errors import InputError, StorageError
from posterity.io.files import PathLike, create_file, user_path

FORMAT = 1
APPLICATION = int.from_bytes(b"PSTY")
PATIENCE = 60  # seconds to wait for another writer
# EXTRA also syncs the journal's removal, which is the commit. macOS needs fullfsync to sync at all.
DURABILITY = "PRAGMA synchronous = EXTRA; PRAGMA fullfsync = ON"

Arrays = dict[str, np.ndarray]

_SCHEMA = """
CREATE TABLE design (document TEXT NOT NULL, arrays BLOB NOT NULL);
CREATE TABLE versions (
    id INTEGER PRIMARY KEY,
    last_outcome INTEGER NOT NULL,  -- it learned from the outcomes up to this one
    transitions INTEGER NOT NULL,
    exploration REAL NOT NULL,
    release TEXT NOT NULL,
    made_at TEXT NOT NULL
);
CREATE TABLE plans (version INTEGER PRIMARY KEY REFERENCES versions, arrays BLOB NOT NULL);
CREATE TABLE memory (arrays BLOB NOT NULL);  -- what the next update goes on from
CREATE TABLE subjects (id INTEGER PRIMARY KEY, name NOT NULL, folded TEXT NOT NULL UNIQUE);
CREATE TABLE decisions (
    id INTEGER PRIMARY KEY,
    key TEXT NOT NULL UNIQUE,
    subject INTEGER NOT NULL REFERENCES subjects,
    time INTEGER NOT NULL,  -- the subject's decisions before it
    step INTEGER NOT NULL,  -- within the horizon, or 0
    state NOT NULL,  -- an index, or little-endian doubles
    version INTEGER NOT NULL REFERENCES versions,
    chance_best TEXT NOT NULL,
    probabilities TEXT NOT NULL,
    uniform REAL NOT NULL,
    action INTEGER NOT NULL,
    probability REAL NOT NULL,
    decided_at TEXT NOT NULL,
    UNIQUE (subject, time)
);
CREATE INDEX decisions_by_pair ON decisions (state, action) WHERE typeof(state) = 'integer';
CREATE TABLE outcomes (  -- a decision's last one counts
    id INTEGER PRIMARY KEY,
    decision INTEGER NOT NULL REFERENCES decisions,
    reward REAL,
    next_state,
    terminated INTEGER NOT NULL,
    dropout INTEGER NOT NULL,
    replaces INTEGER REFERENCES outcomes,
    recorded_at TEXT NOT NULL
);
CREATE INDEX outcomes_by_decision ON outcomes (decision);
"""

_NO_ROOM = "the disk is full or failing. Make room, then repeat the call: nothing earlier is lost"
_NO_RIGHT = "it cannot be opened or written. Check the path, and the rights to it and its folder"
_TROUBLES = {
    sqlite3.SQLITE_FULL: _NO_ROOM,
    sqlite3.SQLITE_IOERR: _NO_ROOM,
    sqlite3.SQLITE_READONLY: _NO_RIGHT,
    sqlite3.SQLITE_CANTOPEN: _NO_RIGHT,
    sqlite3.SQLITE_BUSY: "another program keeps it locked. Let that finish, then repeat the call",
}


class Store:
    def __init__(self, path: PathLike) -> None:
        self.path = user_path(path).resolve()
        if not self.path.is_file():
            raise InputError(f"There is no study at {path}. Check the path, or create one.")
        # Opened in the usual way, another program's database could be recovered, and so changed.
        with self._connection("immutable=1") as database:
            database.execute("PRAGMA writable_schema = ON")  # tolerate a commit that is under way
            self._check_format(database)

    @contextlib.contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        """Writers wait for it, so long work belongs in a `snapshot`."""
        with self._transaction("DEFERRED") as database:
            yield database

    @contextlib.contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        """All of it is on the disk when the block ends, or else none of it is."""
        with self._transaction("IMMEDIATE") as database:
            yield database

    @contextlib.contextmanager
    def snapshot(self) -> Iterator[sqlite3.Connection]:
        """A private copy in memory."""
        with self._connection("mode=memory") as copy:
            with self.reading() as database:
                database.backup(copy)
            yield copy

    @contextlib.contextmanager
    def _transaction(self, kind: str) -> Iterator[sqlite3.Connection]:
        with self._connection("mode=rw") as database:  # closing rolls back
            database.executescript(f"{DURABILITY}; BEGIN {kind}")
            self._check_format(database)
            yield database
            database.execute("COMMIT")

    @contextlib.contextmanager
    def _connection(self, mode: str) -> Iterator[sqlite3.Connection]:
        address = f"{self.path.as_uri()}?{mode}"
        try:
            database = sqlite3.connect(address, timeout=PATIENCE, isolation_level=None, uri=True)
            with contextlib.closing(database):
                database.row_factory = sqlite3.Row
                yield database
        except sqlite3.DatabaseError as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code == sqlite3.SQLITE_NOTADB:
                raise self._not_a_study() from None
            trouble = _TROUBLES.get(code, "it is damaged. Go back to a copy")
            raise StorageError(f"Cannot use {self.path} ({error}): {trouble}.") from None

    def _check_format(self, database: sqlite3.Connection) -> None:
        if single(database, "PRAGMA application_id") != APPLICATION:
            raise self._not_a_study()
        if (found := single(database, "PRAGMA user_version")) > FORMAT:
            raise InputError(
                f"{self.path} is a study of format {found}, newer than the format {FORMAT} that "
                "this release reads. Upgrade posterity."
            )

    def _not_a_study(self) -> InputError:
        return InputError(f"{self.path} is not a study. Name a file that `create` made.")


@contextlib.contextmanager
def new_study(path: PathLike) -> Iterator[sqlite3.Connection]:
    """Empty tables in memory, which appear at `path` all at once when the block ends."""
    with contextlib.closing(sqlite3.connect(":memory:", isolation_level=None)) as database:
        database.executescript(
            f"PRAGMA application_id = {APPLICATION}; PRAGMA user_version = {FORMAT}; {_SCHEMA}"
        )
        yield database
        save_as(database, path)


def save_as(database: sqlite3.Connection, path: PathLike) -> None:
    require_vacant(path)
    create_file(path, database.serialize())


def require_vacant(path: PathLike) -> None:
    """SQLite would play a journal that a lost study left behind into the new one."""
    for taken in (user_path(path), Path(f"{user_path(path)}-journal")):
        if taken.exists():
            raise InputError(f"{taken} already exists, and is never overwritten. Use another name.")


def single(database: sqlite3.Connection, query: str, *values: Any) -> Any:
    """The first cell of the result, or None."""
    row = database.execute(query, values).fetchone()
    return None if row is None else row[0]


def insert(database: sqlite3.Connection, table: str, **cells: Any) -> Any:
    """Add a row, and return its id."""
    marks = ", ".join("?" * len(cells))
    query = f"INSERT INTO {table} ({', '.join(cells)}) VALUES ({marks})"
    return database.execute(query, list(cells.values())).lastrowid


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def packed(arrays: Mapping[str, Any], compress: bool = True) -> bytes:
    file = io.BytesIO()
    (np.savez_compressed if compress else np.savez)(file, **arrays)
    return file.getvalue()


def unpacked(blob: bytes) -> Arrays:
    from zipfile import BadZipFile
    from zlib import error as BadCompression

    try:
        with np.load(io.BytesIO(blob), allow_pickle=False) as archive:
            return dict(archive)
    except (BadZipFile, BadCompression, ValueError, TypeError, EOFError):
        raise StorageError("The study's arrays are damaged. Go back to a copy.") from None
