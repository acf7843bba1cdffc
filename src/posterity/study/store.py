"""A study's SQLite database: its tables, its transactions and its migrations.

A file uses a rollback journal, not a write-ahead log: between transactions the one file then holds
everything, so a copy misses nothing. Each transaction on it has a connection of its own, so there
is nothing to close.
"""

import contextlib
import functools
import io
import os
import sqlite3
import threading
import weakref
import zlib
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path, PurePath
from typing import Any

import msgpack
import numpy as np

from posterity._core.errors import InputError, StorageError
from posterity.io.files import PathLike, create_file, output_path, user_path

FORMAT = 2
APPLICATION = int.from_bytes(b"PSTY")
PATIENCE = 60  # seconds to wait for another writer
# EXTRA also syncs the journal's removal, which is the commit. macOS needs fullfsync to sync at all.
DURABILITY = "PRAGMA synchronous = EXTRA; PRAGMA fullfsync = ON"

Arrays = dict[str, np.ndarray]
Database = sqlite3.Connection

# A new study is made in the first format and then migrated, so all files have the same tables.
_FIRST_FORMAT = """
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
PRAGMA user_version = 1;
"""

_TO_SECOND_FORMAT = (
    "ALTER TABLE decisions ADD source TEXT NOT NULL DEFAULT 'posterior'",
    "ALTER TABLE decisions ADD extras TEXT",  # JSON: the state's fields that the model does not use
    "ALTER TABLE decisions ADD dose BLOB",  # with a context, the subject's: little-endian doubles
    "ALTER TABLE decisions ADD checksum INTEGER",
    """UPDATE decisions SET checksum = checksum(id, key, subject, time, step, state, version,
        chance_best, probabilities, uniform, action, probability, decided_at, source, extras, dose
    )""",
    # Whether late news of a delivery has changed the subject's dose since their last decision.
    "ALTER TABLE subjects ADD is_revised INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE subjects ADD checksum INTEGER",
    "UPDATE subjects SET checksum = checksum(id, name, folded)",
    "CREATE INDEX decisions_by_source ON decisions (source) WHERE source != 'posterior'",
    "CREATE INDEX decisions_by_version ON decisions (version) WHERE dose IS NOT NULL",
    "ALTER TABLE outcomes ADD delivered INTEGER",  # NULL if it is the action that was assigned
    "ALTER TABLE outcomes ADD late INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE outcomes ADD extras TEXT",
    "ALTER TABLE outcomes ADD checksum INTEGER",
    """UPDATE outcomes SET checksum = checksum(id, decision, reward, next_state, terminated,
        dropout, replaces, recorded_at, delivered, late, extras)""",
    "CREATE INDEX dropouts ON outcomes (id) WHERE dropout",
    "CREATE INDEX other_deliveries ON outcomes (delivered) WHERE delivered IS NOT NULL",
    """CREATE TABLE withdrawals (
        subject INTEGER PRIMARY KEY REFERENCES subjects,
        withdrawn_at TEXT NOT NULL,
        erasure INTEGER,  -- its place among the outcomes, so that versions can be said to know it
        erased TEXT,  -- JSON: the ids of the decisions and outcomes that were removed
        checksum INTEGER
    )""",
    """CREATE TABLE progress (  -- one row, so that an audit notices if the last records are gone
        last_decision INTEGER NOT NULL,
        last_outcome INTEGER NOT NULL,
        failed_outcome INTEGER,  -- the last outcome when an update failed, if none has worked since
        failure TEXT
    )""",
    """INSERT INTO progress VALUES (
        (SELECT coalesce(max(id), 0) FROM decisions),
        max((SELECT coalesce(max(id), 0) FROM outcomes),
            (SELECT coalesce(max(last_outcome), 0) FROM versions)),
        NULL,
        NULL
    )""",
    "PRAGMA user_version = 2",
)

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
    """The database of a study at `path`, or with None a new and empty one in memory."""

    def __init__(self, path: PathLike | None) -> None:
        self.path = None if path is None else user_path(path).resolve()
        self.lock = threading.RLock()  # threads queue here, where SQLite would have them poll
        self._memory: Database | None = None
        self._begun: list[Database] = []
        with _opening:
            _stores.add(self)
        if self.path is None:
            self._memory = self._in_memory()
            self._memory.executescript(f"PRAGMA application_id = {APPLICATION}; {_FIRST_FORMAT}")
            _migrate(self._memory)
            return
        if not self.path.is_file():
            raise InputError(f"There is no study at {path}. Check the path, or create one.")
        # Opened in the usual way, another program's database could be recovered, and so changed.
        with self.lock, self._explained(), contextlib.closing(self._connect("immutable=1")) as peek:
            peek.execute("PRAGMA writable_schema = ON")  # tolerate a commit that is under way
            self._check_format(peek)
        with self.reading() as database:
            if single(database, "PRAGMA user_version") == FORMAT:
                return
        if os.access(self.path, os.W_OK) and os.access(self.path.parent, os.W_OK):
            with self.writing() as database:
                _migrate(database)
        else:  # an archive, which can still be read
            with self.snapshot() as copy:
                copy.backup(memory := self._in_memory())
            _migrate(memory)
            memory.execute("PRAGMA query_only = ON")
            self._memory = memory

    def reading(self) -> "_Transaction":
        """Writers wait for it, so long work belongs in a `snapshot`."""
        return _Transaction(self, "BEGIN DEFERRED")

    def writing(self) -> "_Transaction":
        """All of it is on the disk when the outermost such block ends, or else none of it is."""
        return _Transaction(self, "BEGIN IMMEDIATE")

    @contextlib.contextmanager
    def snapshot(self) -> Iterator[Database]:
        """A private copy in memory."""
        with self._explained(), contextlib.closing(sqlite3.connect(":memory:")) as copy:
            with self.reading() as database:
                database.backup(copy)
            yield copy

    def save_as(self, path: PathLike) -> None:
        """Copy it to a new file, which appears whole or not at all."""
        require_vacant(path)
        with self.reading() as database:
            create_file(path, database.serialize())

    def back_up(self, path: PathLike, force: bool) -> None:
        """Copy it page by page, so that a study of any size takes little memory."""
        target = user_path(path)
        if self.path and target.exists() and target.samefile(self.path):
            raise InputError(f"{path} already exists, and is the study itself. Name another file.")
        require_vacant(f"{target}-journal")
        kind = f"backup of {self.path or 'a study in memory'}"
        with output_path(path, kind, force=force, like=self.path) as draft:
            if not draft.is_file():
                raise InputError(f"Cannot write a backup to {path}. Name a file.")
            with contextlib.suppress(OSError):  # some disks have no modes
                draft.chmod(0o600)  # a study in memory has none to pass on
            with self.reading() as database, contextlib.closing(sqlite3.connect(draft)) as copy:
                # Writers wait for this block, so the copy is synced only after it.
                copy.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF")
                database.backup(copy)

    def compact(self) -> None:
        """Write the database afresh, so that nothing deleted lingers in its free space."""
        with self.reading() as database:
            database.executescript("VACUUM; BEGIN")  # a script commits before it starts

    def begin(self, statement: str) -> Database:
        """Begin a transaction, or a savepoint within one. The caller holds the lock."""
        if self._begun:
            database = self._begun[-1]
            database.execute("SAVEPOINT part")
        elif self._memory is not None:
            database = self._memory
            database.execute(statement)
        else:
            database = self._connect("mode=rw")
            try:
                database.executescript(f"{DURABILITY}; {statement}")
                self._check_format(database)
            except BaseException:
                database.close()
                raise
        self._begun.append(database)
        return database

    def end(self, commit: bool) -> None:
        """Commit or roll back what was last begun."""
        database = self._begun.pop()
        if self._begun:
            if database.in_transaction:  # SQLite ends it by itself if the disk is full
                if not commit:
                    database.execute("ROLLBACK TO part")
                database.execute("RELEASE part")
            return
        try:
            if commit:
                database.execute("COMMIT")
        finally:
            if database is not self._memory:
                database.close()  # which rolls back
            elif database.in_transaction:
                database.execute("ROLLBACK")

    def explanation(self, error: sqlite3.DatabaseError) -> Exception:
        """One of SQLite's errors, for the user."""
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code == sqlite3.SQLITE_NOTADB:
            return self._not_a_study()
        trouble = _TROUBLES.get(code, "it is damaged. Go back to a copy")
        return StorageError(f"Cannot use {self.path or 'the study'} ({error}): {trouble}.")

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            raise self.explanation(error) from None

    def _connect(self, mode: str) -> Database:
        assert self.path is not None
        address = f"{sqlite_uri(self.path)}?{mode}"
        return sqlite3.connect(address, timeout=PATIENCE, isolation_level=None, uri=True)

    def _in_memory(self) -> Database:
        database = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        weakref.finalize(self, database.close)
        return database

    def _check_format(self, database: Database) -> None:
        if single(database, "PRAGMA application_id") != APPLICATION:
            raise self._not_a_study()
        if (found := single(database, "PRAGMA user_version")) > FORMAT:
            raise InputError(
                f"{self.path} is a study of format {found}, newer than the format {FORMAT} that "
                "this release reads. Upgrade posterity."
            )

    def _not_a_study(self) -> InputError:
        return InputError(
            f"{self.path} is not a study. Name a file that `study create` or Study.create made."
        )


class _Transaction:
    """A class, since a generator's context manager would add a tenth to a decision in memory."""

    def __init__(self, store: Store, statement: str) -> None:
        self._store, self._statement = store, statement

    def __enter__(self) -> Database:
        self._store.lock.acquire()
        try:
            return self._store.begin(self._statement)
        except BaseException as error:
            self._release(error)
            raise

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._store.end(commit=error is None)
        except BaseException as failure:
            self._release(failure)
            raise
        self._release(error)

    def _release(self, error: BaseException | None) -> None:
        self._store.lock.release()
        if isinstance(error, sqlite3.DatabaseError):
            raise self._store.explanation(error) from None


# A child that is forked during another thread's transaction would take SQLite's record of the lock
# with it, and wait for ever for a thread that it does not have. So a fork waits for transactions.
_stores: "weakref.WeakSet[Store]" = weakref.WeakSet()
_opening = threading.Lock()
_held_for_fork: list[Store] = []


def _before_fork() -> None:
    _opening.acquire()
    _held_for_fork.extend(_stores)
    for store in _held_for_fork:
        store.lock.acquire()


def _after_fork() -> None:
    while _held_for_fork:
        _held_for_fork.pop().lock.release()
    _opening.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )


def _migrate(database: Database) -> None:
    if single(database, "PRAGMA user_version") == 1:  # unless another process was first
        database.create_function("checksum", -1, lambda *cells: checksum(cells))
        for statement in _TO_SECOND_FORMAT:
            database.execute(statement)


def sqlite_uri(path: PurePath) -> str:
    """SQLite takes no host, so a UNC path's server must be written as part of the path."""
    uri = path.as_uri()
    return uri if uri.startswith("file:///") else uri.replace("file://", "file:////", 1)


def require_vacant(path: PathLike) -> None:
    """SQLite would play a journal that a lost study left behind into the new one."""
    for taken in (user_path(path), Path(f"{user_path(path)}-journal")):
        if taken.exists():
            raise InputError(f"{taken} already exists, and is never overwritten. Use another name.")


def single(database: Database, query: str, *values: Any) -> Any:
    """The first cell of the result, or None."""
    row = database.execute(query, values).fetchone()
    return None if row is None else row[0]


def insert(database: Database, table: str, *cells: Any) -> None:
    """Add a row, from its cells in the order of the table's columns."""
    database.execute(_insertion(table, len(cells)), cells)


@functools.cache
def _insertion(table: str, width: int) -> str:
    return f"INSERT INTO {table} VALUES ({', '.join('?' * width)})"


def checksum(cells: Sequence[Any]) -> int:
    """Of a row's other cells, which must be of the types that SQLite gives back."""
    return zlib.crc32(msgpack.packb(cells))


def now() -> str:
    """The time in UTC, as the tables hold it."""
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def packed(arrays: Mapping[str, Any], compress: bool = True) -> bytes:
    """Named arrays as the contents of an .npz file."""
    file = io.BytesIO()
    (np.savez_compressed if compress else np.savez)(file, **arrays)
    return file.getvalue()


def unpacked(blob: bytes) -> Arrays:
    """The arrays that `packed` was given."""
    from zipfile import BadZipFile

    try:
        with np.load(io.BytesIO(blob), allow_pickle=False) as archive:
            return dict(archive)
    except (BadZipFile, zlib.error, ValueError, TypeError, EOFError):
        raise StorageError(
            "The study's stored arrays are damaged. Restore the file from a backup."
        ) from None
