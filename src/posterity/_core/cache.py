"""Compiled code on disk: a file for each kernel and signature, checked before it is loaded.

Numba's own cache looks only at the kernel's file, so it would keep an edited callee. Here a file's
name is a digest of every module that the kernel and the classes of its arguments import. An edit
elsewhere in the package recompiles nothing.
"""

import contextlib
import functools
import hashlib
import logging
import os
import pickle
import re
import secrets
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numba
import numpy as np
import platformdirs
from numba.core import serialize
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult

_PACKAGE = Path(__file__).parent.parent
_IMPORT = re.compile(rb"\nfrom (posterity[\w.]*) import (\([^)]*\)|.*)")
_CHECKSUM_BYTES = 32
_FILES_KEPT = 500
_SECONDS_IN_USE = 24 * 3600


_FILES = {
    ".".join(file.relative_to(_PACKAGE.parent).with_suffix("").parts): file
    for file in _PACKAGE.rglob("*.py")
}
_SOURCES = {module: file.read_bytes() for module, file in _FILES.items()}
_COMPILER = "posterity._core.linking"  # it shapes every kernel, though none imports it


def source_digest(modules: Iterable[str] = _SOURCES) -> str:
    """Of the named modules, or by default of the whole package."""
    digest = hashlib.sha256(f"{numba.__version__} {np.__version__}".encode())
    for module in sorted(modules):
        digest.update(module.encode() + _SOURCES[module])
    return digest.hexdigest()[:16]


@functools.cache
def _direct_imports(module: str) -> set[str]:
    found = set()
    for origin, names in _IMPORT.findall(b"\n" + _SOURCES[module]):
        found |= {origin, *(origin + b"." + name for name in re.findall(rb"\w+", names))}
    return {name.decode() for name in found} & _SOURCES.keys()


def _with_imports(modules: set[str]) -> set[str]:
    """Compiled code reads only a module's globals, so imports inside functions do not count."""
    found = set(modules)
    while new := set().union(*map(_direct_imports, found)) - found:
        found |= new
    return found


def _is_unchanged(module: str) -> bool:
    """Whether its file is as it was when this process began to use the package."""
    with contextlib.suppress(OSError):
        return _FILES[module].read_bytes() == _SOURCES[module]
    return False


def _class_modules(types: Iterable[Any]) -> set[str]:
    """Those that define the NamedTuples among Numba's `types`, at any depth."""
    modules = set()
    for each in types:
        if isinstance(each, numba.types.BaseNamedTuple):
            modules.add(each.instance_class.__module__)
        if isinstance(each, numba.types.BaseTuple):
            modules |= _class_modules(each)
    return modules


def cache_folder() -> Path:
    root = os.environ.get("POSTERITY_CACHE") or platformdirs.user_cache_dir("posterity")
    return Path(root) / "kernels"


def prune(folder: Path) -> None:
    """Keep the files last used, and any that another install may be using."""
    newest_first = sorted(folder.iterdir(), key=lambda file: -file.stat().st_mtime)
    for file in newest_first[_FILES_KEPT:]:
        if time.time() - file.stat().st_mtime > _SECONDS_IN_USE:
            file.unlink(missing_ok=True)


@functools.cache
def _announce_compiling() -> None:
    logging.getLogger("posterity").warning(
        "Compiling. This is done once; later runs start at once."
    )


class DiskCache(NullCache):
    """What a Numba dispatcher asks of its cache. A folder that cannot be used is done without."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._module, self._name = function.__module__, function.__qualname__

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        file, contents = self._file(signature, context.codegen()), b""
        if file is None:
            return None
        with contextlib.suppress(OSError):
            contents = file.read_bytes()
            file.touch()
        checksum, code = contents[:_CHECKSUM_BYTES], contents[_CHECKSUM_BYTES:]
        if hashlib.sha256(code).digest() != checksum:
            _announce_compiling()
            return None
        return CompileResult._rebuild(context, *pickle.loads(code))

    def save_overload(self, signature: Any, compiled: Any) -> None:
        file = self._file(signature, compiled.codegen)
        if file is None or compiled.library.has_dynamic_globals:
            return
        code = serialize.dumps(compiled._reduce())
        draft = file.with_name(secrets.token_hex(8))
        with contextlib.suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(hashlib.sha256(code).digest() + code)
            draft.replace(file)
            prune(file.parent)

    def _file(self, signature: Any, codegen: Any) -> Path | None:
        """None where no digest can stand for the code: it is a user's, or has just been edited."""
        named = {self._module, _COMPILER, *_class_modules(signature)}
        if not named <= _SOURCES.keys():
            return None
        modules = _with_imports(named)
        if not all(map(_is_unchanged, modules)):
            return None
        platform = codegen.magic_tuple(), sys.version
        key = repr((source_digest(modules), sorted(named), str(signature), platform))
        return cache_folder() / f"{self._name}-{hashlib.sha256(key.encode()).hexdigest()[:32]}"
