"""What a result depends on: the versions of libraries, and the contents of models and agents."""

import ast
import contextlib
import dis
import hashlib
import importlib.util
import os
import sys
from collections.abc import Iterator, Mapping
from functools import cache, cached_property
from pathlib import Path, PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from scipy import sparse

from posterity._core.cache import source_digest
from posterity.agents.plain import PlainAgent
from posterity.agents.registry import AGENTS
from posterity.agents.spec import AgentSpec
from posterity.experiments.ownership import is_ours, is_users_file, is_users_module
from posterity.mdp.finite import MDP
from posterity.mdp.labels import Labels

_LIBRARIES = ("posterity", "numpy", "scipy", "numba", "gymnasium", "scikit-learn")
_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, np.generic, np.dtype)
_BOOKKEEPING = {"__dict__", "__doc__", "__firstlineno__", "__slotnames__", "__weakref__"}
ABSENT = "absent"  # in place of a digest


@cache
def versions() -> dict[str, str]:
    from importlib.metadata import version

    found = {name: version(name) for name in _LIBRARIES}
    found["posterity"] += f"+{source_digest()}"  # a checkout changes and keeps its number
    return found | {"python": "{}.{}".format(*sys.version_info)}


def changed_versions(earlier: Mapping[str, str]) -> str:
    """Those of `earlier` that are different here, in words."""
    return ", ".join(
        f"{name} {versions().get(name)} in place of {version}"
        for name, version in earlier.items()
        if versions().get(name) != version
    )


def fingerprint(value: Any) -> str:
    """A digest of the contents, which is the same in every process.

    A user's code counts by what it does and the globals that it reads, and a library's by its name
    and version. Posterity's own objects count by their values, so that moving a class or renaming
    an attribute leaves stored fingerprints valid. A path within the code's own folder counts from
    there, so that a project can be moved.
    """
    hashed = hashlib.sha256()
    for _, encoded in _parts(value, code_folder(value)):
        hashed.update(encoded)
    return hashed.hexdigest()[:16]


def digest(path: str) -> str:
    """Of a file's contents, less the comments and layout of a module."""
    try:
        with Path(path).open("rb") as file:
            if path.endswith(".py"):
                with contextlib.suppress(SyntaxError, ValueError, RecursionError):
                    return fingerprint(ast.dump(ast.parse(file.read(), path)))
                file.seek(0)
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    except OSError:
        return ABSENT


def code_folder(value: Any) -> Path | None:
    """That of the first script or module of the user's from which it holds a function."""
    for part, _ in _parts(value):
        is_own = isinstance(part, FunctionType) and is_users_module(part.__module__)
        if is_own and (file := part.__globals__.get("__file__")):
            return Path(file).absolute().parent
    return None


def has_users_code(value: Any) -> bool:
    """Whether it holds code that may read what no fingerprint sees, such as a file."""
    return any(
        isinstance(part, PlainAgent)
        or (isinstance(part, type | FunctionType) and is_users_module(part.__module__))
        for part, _ in _parts(value)
    )


def files_named(value: Any) -> set[str]:
    """The user's modules that it holds, and the data files whose paths it does."""
    found = set()
    for part, _ in _parts(value):
        if isinstance(part, ModuleType) and _is_users_package(part.__name__):
            found.add(getattr(part, "__file__", None) or "")
        elif isinstance(part, str | PurePath) and os.path.splitext(part)[1] not in ("", ".py"):  # noqa: PTH122
            found.add(str(part))
    return {os.path.abspath(name) for name in found if os.path.isfile(name)}  # noqa: PTH100, PTH113


def _parts(value: Any, folder: Path | None = None) -> Iterator[tuple[Any, bytes | memoryview]]:
    """The value and all that it holds, each with the bytes that stand for it."""
    inside = f"{folder}{os.sep}"
    waiting = [value]
    seen: dict[int, tuple[int, Any]] = {}
    while waiting:
        part = waiting.pop()
        if folder and isinstance(part, str | PurePath) and f"{part}{os.sep}".startswith(inside):
            yield part, f"within {str(part)[len(inside) :]!r}".encode()
        elif isinstance(part, _PLAIN):
            yield part, repr(part).encode() + b"\0"
        elif isinstance(part, np.ndarray) and not part.dtype.hasobject:
            yield part, f"{part.dtype}{part.shape}".encode()
            yield part, np.ascontiguousarray(part).reshape(-1).view(np.uint8).data
        elif id(part) in seen and not isinstance(part, tuple | frozenset):
            yield part, f"as number {seen[id(part)][0]}".encode()
        else:
            seen[id(part)] = len(seen), part  # held, so that its id is not given to another
            contents = list(_contents(part))
            kind = "" if is_ours(type(part).__module__) else type(part).__name__
            yield part, f"{kind}{len(contents)}".encode()
            waiting += contents


def _contents(value: Any) -> Iterator[Any]:
    if type(value) in (list, tuple):
        yield from value
    elif isinstance(value, set | frozenset):
        yield from sorted(map(fingerprint, value))
    elif type(value) is dict:
        yield from value.items()
    elif isinstance(value, PlainAgent):
        yield from ("own agent", value.make, value.exploration)
    elif isinstance(value, AgentSpec) and value.name in AGENTS:
        yield from ("agent", value.name, sorted(value.options.items()))
    elif isinstance(value, MDP) and is_ours(type(value).__module__):
        yield from ("model", value.transitions, value.rewards, value.reward_noise, value.start)
        yield from value.stated_range or ()
        yield from (value.states, value.actions, value.terminal, value.allowed)
        yield from (value.time_limit, value.reward_range, value.unmerged)
    elif isinstance(value, Labels):
        yield from value
    elif sparse.issparse(value):
        matrix = value.tocsr()
        yield from (matrix.shape, matrix.indptr, matrix.indices, matrix.data)
    elif isinstance(value, ModuleType | type | FunctionType | CodeType):
        yield from _code_contents(value)
    elif isinstance(value, property):
        yield value.fget
    elif isinstance(value, cached_property):
        yield value.func
    elif isinstance(value, staticmethod | classmethod):
        yield value.__func__
    elif "__wrapped__" in getattr(value, "__dict__", ()):  # compiled, or cached
        yield value.__wrapped__
    elif not isinstance(value, np.random.RandomState):  # SciPy's distributions hold the global one
        yield from _state(value)


def _state(value: Any) -> Iterator[Any]:
    """What would be pickled, less what was only worked out and remembered."""
    with contextlib.suppress(Exception):  # a lock or an open file has no contents to speak of
        reduced = value.__reduce_ex__(4)
        for part in [reduced] if isinstance(reduced, str) else reduced:
            if type(part) is dict:
                state = {
                    name: entry
                    for name, entry in part.items()
                    if not isinstance(getattr(type(value), str(name), None), cached_property)
                }
                yield list(state.values() if is_ours(type(value).__module__) else state.items())
            else:
                yield list(part) if isinstance(part, Iterator) else part


def _code_contents(code: Any) -> Iterator[Any]:
    if isinstance(code, CodeType):
        yield from (code.co_code, code.co_consts, code.co_names, code.co_varnames)
        return
    module = code.__name__ if isinstance(code, ModuleType) else code.__module__
    yield getattr(code, "__qualname__", module)
    if isinstance(code, FunctionType):
        for cell in code.__closure__ or ():
            with contextlib.suppress(ValueError):  # not yet given a value
                yield cell.cell_contents
    if is_ours(module):
        return
    if not is_users_module(module):
        library = sys.modules.get(str(module).partition(".")[0])
        yield from (module, str(getattr(library, "__dict__", {}).get("__version__")))
    elif isinstance(code, ModuleType):
        yield (file := getattr(code, "__file__", None)) and digest(file)
    elif isinstance(code, type):
        yield code.__bases__
        yield [item for item in vars(code).items() if item[0] not in _BOOKKEEPING]
    else:
        read = sorted(_globals_read(code.__code__) & code.__globals__.keys())
        yield from (code.__code__, code.__defaults__, code.__kwdefaults__)
        yield [(name, code.__globals__[name]) for name in read]
        modules = [code.__globals__[name] for name in read] + list(_imported_within(code))
        yield from _attributes_read(code.__code__, modules)


def _imported_within(function: FunctionType) -> Iterator[ModuleType]:
    """The user's modules that its body imports. They are loaded, as a run would load them."""
    for code in _nested(function.__code__):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for at, step in enumerate(steps):
            if step.opname == "IMPORT_NAME":
                level, names = steps[at - 2].argval, steps[at - 1].argval
                with contextlib.suppress(Exception):  # it may be optional
                    if level or _is_users_package(step.argval):
                        yield __import__(step.argval, function.__globals__, None, names, level)


def _is_users_package(name: str) -> bool:
    """Whether a module is in one, told without importing it. It needs no `__init__.py`."""
    with contextlib.suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(name.partition(".")[0]):
            places = [spec.origin] if spec.has_location else spec.submodule_search_locations
            return any(is_users_file(str(Path(str(place)).absolute())) for place in places or ())
    return False


def _attributes_read(code: CodeType, values: list[Any]) -> Iterator[Any]:
    """The user's modules among `values`, with those of their attributes that the code names.

    So `helper.TABLE` counts by its contents, whichever file or further module it came from.
    """
    names = sorted({name for part in _nested(code) for name in part.co_names})
    seen = set()
    while values:
        module = values.pop()
        if isinstance(module, ModuleType) and module not in seen:
            seen.add(module)
            if _is_users_package(module.__name__):
                own = [vars(module)[n] for n in names if n in vars(module) and n[:2] != "__"]
                yield module, own
                values += own


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for part in code.co_consts:
        if isinstance(part, CodeType):
            yield from _nested(part)


def _globals_read(code: CodeType) -> set[str]:
    steps = (step for part in _nested(code) for step in dis.get_instructions(part))
    return {s.argval for s in steps if s.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
