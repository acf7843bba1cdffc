"""The user's own files that runs depend on, so that a resume can tell if one has changed.

Python's audit hook sees each file that is opened or imported. It cannot be removed, so it is added
only once there is a user's code to watch, and runs to keep.
"""

import contextlib
import functools
import hashlib
import importlib.util
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from posterity.experiments.provenance import files_named, has_users_code, is_users_file

Files = set[tuple[str, str]]  # each path with its digest; twice, if it changed on the way
WRITTEN, ABSENT = "written", "absent"  # in place of a digest

_WRITES = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_watches: dict[int, Files] = {}  # for all threads, since a user's code may start its own
_thread = threading.local()


@contextlib.contextmanager
def watching(files: Files | None) -> Iterator[None]:
    """Add what this process opens meanwhile to `files`, unless that is None."""
    if files is None:
        yield
        return
    _add_hook()
    seen: Files = set()
    _watches[id(seen)] = seen
    try:
        yield
    finally:
        del _watches[id(seen)]
    for path, mark in seen.copy():
        if mark in (WRITTEN, ABSENT) or Path(path).exists():  # or else it was a temporary file
            files.add((path, mark))


def files_of(code: Any) -> Files | None:
    """Those that a user's code names, or None if there is no such code.

    The hook misses a module that is already loaded, and a file that a compiled library opens.
    """
    if not has_users_code(code):
        return None
    return {(path, digest(path)) for path in files_named(code)}


def digest(path: str) -> str:
    try:
        with Path(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    except OSError:
        return ABSENT


def relocated(files: Iterable[tuple[str, str]], folder: str) -> Files:
    """Files that were seen from another working `folder`, if they have been copied to this one."""

    def here(path: Path) -> str:
        copy = path.is_relative_to(folder) and Path.cwd() / path.relative_to(folder)
        return str(copy if copy and copy.exists() else path)

    return {(here(Path(path)), mark) for path, mark in files}


@functools.cache
def _add_hook() -> None:
    sys.addaudithook(_audit)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if not _watches or event not in ("open", "os.rename") or getattr(_thread, "is_busy", False):
        return
    _thread.is_busy = True  # taking a digest opens the file too
    try:
        # An error here would be raised from the user's own call.
        with contextlib.suppress(OSError, TypeError, ValueError):
            if event == "os.rename":
                _note(arguments[1], is_written=True)
            elif sys._getframe(1).f_globals.get("__name__") != "tokenize":  # only quotes source
                _note(arguments[0], is_written=bool(arguments[2] & _WRITES))
    finally:
        _thread.is_busy = False


def _note(name: Any, is_written: bool) -> None:
    path = os.path.abspath(os.fsdecode(name))  # noqa: PTH100 (it also drops "..")
    if "__pycache__" in path:
        if is_written:
            return
        path = importlib.util.source_from_cache(path)
    if not is_users_file(path):
        return
    if is_written:
        mark = WRITTEN
    elif Path(path).is_file():
        now = Path(path).stat()
        mark = _remembered_digest(path, (now.st_ino, now.st_size, now.st_mtime_ns, now.st_ctime_ns))
    elif Path(path).exists():  # a folder, or a pipe, which reading would empty
        return
    else:
        mark = ABSENT
    for seen in list(_watches.values()):
        if (path, WRITTEN) not in seen:
            seen.add((path, mark))


@functools.lru_cache(maxsize=10_000)
def _remembered_digest(path: str, stamp: tuple[int, ...]) -> str:
    return digest(path)
