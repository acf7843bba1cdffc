"""The user's own files that runs depend on, so that a resume can tell if one has changed.

Python's audit hook sees each file that is opened or imported. It cannot be removed, so it is added
only once there is a user's code to watch, and runs to keep.
"""

import contextlib
import functools
import importlib.util
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from posterity.experiments.ownership import is_users_file
from posterity.experiments.provenance import (
    ABSENT,
    code_folder,
    digest,
    files_named,
    has_users_code,
)


class Use(NamedTuple):
    """A file that is "held" may be read or written unseen, as by a compiled library.

    It is "altered" if it changed during a run.
    """

    path: str
    how: Literal["read", "written", "held", "altered"]
    digest: str = ""


Files = set[Use]
Entry = dict[str, str]  # as stored: a "digest", and the file's path from each folder that has it

_OUTPUT = "output"  # in place of a digest, for a file that an earlier chunk took for an input
_OUTPUT_SUFFIXES = (".log", ".out", ".html", ".tex", ".pdf", ".png", ".svg")
_WRITES = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_Stamp = tuple[int, ...] | None
# Each has the stamps of its held files. They serve all threads, as a user's code may start its own.
_watches: dict[int, tuple[Files, dict[str, _Stamp]]] = {}
_thread = threading.local()


class Inputs:
    """The files that the stored runs of some `code` read, and that it never wrote.

    They are stored by their paths from the working folder and from the code's. So a project can
    be moved, and its runs can be shared without telling where it lay.
    """

    def __init__(self, code: Any, stored: list[Entry]) -> None:
        own = {"working": Path.cwd(), "code": code_folder(code)}
        self._own = {key: folder for key, folder in own.items() if folder}
        self._home = Path(os.path.expanduser("~"))  # noqa: PTH111 (it needs no home to exist)
        distinct = {tuple(entry.items()) for entry in stored}
        self._stored = {(self._path(entry), entry["digest"]) for entry in map(dict, distinct)}
        self._used: Files = set()

    def changed(self, on_a_worker: Callable[[list[str]], list[str]]) -> str | None:
        """The first that differs now. A cluster's workers may have files that we lack."""
        outputs = {path for path, mark in self._stored if mark == _OUTPUT}
        inputs = sorted((path, mark) for path, mark in self._stored if path not in outputs)
        now = {path: digest(path) for path in dict(inputs)}
        if gone := [path for path, mark in inputs if now[path] == ABSENT != mark]:
            now |= zip(gone, on_a_worker(gone), strict=True)
        return next((path for path, mark in inputs if now[path] != mark), None)

    def entries(self, files: Files) -> list[Entry]:
        """What to store with runs that used these."""
        self._used |= files

        def paths(how: str) -> set[str]:
            return {use.path for use in self._used if use.how == how}

        outputs = paths("written") | (paths("altered") - paths("read"))
        found = {(use.path, use.digest) for use in files if use.digest and use.path not in outputs}
        found |= {(path, _OUTPUT) for path, _ in self._stored if path in outputs}
        self._stored |= found
        return [self._places(Path(path)) | {"digest": mark} for path, mark in sorted(found)]

    def _places(self, file: Path) -> Entry:
        for folders in (self._own, {"home": self._home}):
            if found := {
                key: file.relative_to(folder).as_posix()
                for key, folder in folders.items()
                if file.is_relative_to(folder) and folder not in self._home.parents
            }:
                return found
        return {"absolute": str(file)}

    def _path(self, entry: Entry) -> str:
        folders = {"code": Path.cwd(), **self._own, "home": self._home, "absolute": Path()}
        keys = [key for key in ("working", "code", "home", "absolute") if key in entry]
        places = [str(folders[key] / entry[key]) for key in keys]
        return next(filter(os.path.exists, places), places[0])


def files_of(code: Any) -> Files | None:
    """Those that a user's code names, or None if there is no such code.

    The hook misses a module that is already loaded, and a file that a compiled library opens.
    Logs and figures are left out, since code that reads a script's settings holds their names too.
    """
    if not has_users_code(code):
        return None
    return {
        Use(path, "read" if path.endswith(".py") else "held", digest(path))
        for path in files_named(code) - _log_files()
        if not path.lower().endswith(_OUTPUT_SUFFIXES)
    }


def _log_files() -> set[str]:
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    handlers = (handler for logger in loggers for handler in getattr(logger, "handlers", ()))
    return {one.baseFilename for one in handlers if isinstance(one, logging.FileHandler)}


@contextlib.contextmanager
def watching(known: Files | None) -> Iterator[Files]:
    """On leaving, the set has the files that this process used meanwhile. None watches nothing."""
    files: Files = set()
    if known is None:
        yield files
        return
    _add_hook()
    seen: Files = set()
    held = {use.path: _stamp(use.path) for use in known if use.how == "held"}
    _watches[id(seen)] = seen, held
    try:
        yield files
    finally:
        del _watches[id(seen)]
    files |= {Use(path, "altered") for path, stamp in held.copy().items() if _stamp(path) != stamp}
    # One that was read and is gone was a temporary file.
    files |= {use for use in seen.copy() if use.digest in ("", ABSENT) or _stamp(use.path)}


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
                _note(arguments[1], os.O_WRONLY)
            elif sys._getframe(1).f_globals.get("__name__") != "tokenize":  # only quotes source
                _note(arguments[0], arguments[2])
    finally:
        _thread.is_busy = False


def _note(name: Any, flags: int) -> None:
    path = os.path.abspath(os.fsdecode(name))  # noqa: PTH100 (it also drops "..")
    if "__pycache__" in path:
        if flags & _WRITES:
            return
        path = importlib.util.source_from_cache(path)
    if not is_users_file(path) or ((stamp := _stamp(path)) and not Path(path).is_file()):
        return  # to read a pipe would empty it
    for seen, held in list(_watches.values()):
        if flags & _WRITES or Use(path, "written") in seen:
            seen.add(Use(path, "written"))
        elif not flags & os.O_RDWR:
            seen.add(Use(path, "read", _remembered_digest(path, stamp)))
        elif path not in held:
            held[path] = stamp
            seen.add(Use(path, "held", _remembered_digest(path, stamp)))


def _stamp(path: str) -> _Stamp:
    with contextlib.suppress(OSError):
        now = Path(path).stat()
        return now.st_ino, now.st_size, now.st_mtime_ns, now.st_ctime_ns
    return None


@functools.lru_cache(maxsize=10_000)
def _remembered_digest(path: str, stamp: _Stamp) -> str:
    return digest(path)
