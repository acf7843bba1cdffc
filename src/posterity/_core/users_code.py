"""Compile a user's own methods, and say where and why that fails.

Our code is compiled bare, for speed. A user's may make arrays, has its indices checked, and may
call its class's other methods and its file's functions with no decorator.
"""

import dis
import functools
import inspect
import linecache
import random
import re
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, cast

import numpy as np
from numba import extending, types
from numba.core.errors import NumbaError, UnsupportedBytecodeError

from posterity._core.errors import InputError
from posterity._core.jit import (
    Function,
    _options,
    _registered_methods,
    component_classes,
    is_compilable,
    kernel,
)

COMPILE_ERRORS = NumbaError, UnsupportedBytecodeError
_USERS_OPTIONS = _options(inline=False, allocates=True) | {"boundscheck": True}
_COLOURS = re.compile(r"\x1b\[[\d;]*m")
_STEP = re.compile(r"Failed in nopython mode pipeline \(step: .*\)")
_handed: dict[str, CodeType] = {}  # to the compiler, by name


def is_users(code: Any) -> bool:
    """Whether a class or function is from outside posterity."""
    return not str(code.__module__).startswith("posterity.")


def method_or(default: Function) -> Function:
    """A function that calls its first argument's method of the same name, or else `default`."""

    def method_of(cls: type) -> Callable[..., Any]:
        return getattr(cls, default.__name__, default)

    @functools.wraps(default)
    def call(component: Any, *arguments: Any) -> Any:
        return method_of(type(component))(component, *arguments)

    def ours(component: Any, *_: Any) -> Any:
        method = method_of(component.instance_class)
        return None if is_users(method) else method

    def theirs(component: Any, *_: Any) -> Any:
        method = method_of(component.instance_class)
        return _with_helpers(method, component.instance_class) if is_users(method) else None

    for resolve, options in ((ours, _options(inline=True)), (theirs, _USERS_OPTIONS)):
        extending.overload(call, jit_options=options, strict=False)(resolve)
    return cast(Function, call)


@functools.cache
def _with_helpers(function: Any, cls: type) -> Any:
    """A copy of `function` in which compiled code can call the methods and functions it names."""
    code, renamed = function.__code__, {}
    _handed[function.__name__] = code
    _refuse_assignment(code)
    for name in _names_in(code):
        if inspect.isfunction(getattr(cls, name, None)):
            renamed[name] = _allow_method(name)
        helper = function.__globals__.get(name)
        if inspect.isfunction(helper) and helper.__globals__ is function.__globals__:
            _allow_function(helper, cls)
    code = code.replace(co_names=tuple(renamed.get(name, name) for name in code.co_names))
    return FunctionType(
        code, function.__globals__, function.__name__, function.__defaults__, function.__closure__
    )


def _refuse_assignment(code: CodeType) -> None:
    """Numba finds this fault too late to know its line."""
    for step in dis.get_instructions(code):
        if step.opname == "STORE_ATTR" and step.positions and step.positions.lineno:
            raise InputError(
                f"{quoted_line(code.co_filename, step.positions.lineno)}\nA NamedTuple's "
                f"{step.argval} cannot be assigned. Write into an array, as "
                f"self.{step.argval}[:] = ..., and keep a number in an array of one."
            )


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)


def is_called_within(cls: type, name: str) -> bool:
    """Whether any method of a class names this one."""
    methods = inspect.getmembers(cls, inspect.isfunction)
    return any(name in _names_in(method.__code__) for _, method in methods)


@functools.cache
def _allow_function(function: Any, cls: type) -> None:
    extending.overload(function, jit_options=_USERS_OPTIONS, strict=False)(
        lambda *_, **__: _with_helpers(function, cls)
    )


@functools.cache
def _allow_method(name: str) -> str:
    """Return the name to call it by. Numba has one signature for each, and ours have some."""

    def resolve(component: Any, *arguments: Any) -> Any:
        method = getattr(component.instance_class, name)
        _allow_function(method, component.instance_class)
        return lambda component, *arguments: method(component, *arguments)

    free = f"own_{name}" if name in _registered_methods else name
    options = {"jit_options": _USERS_OPTIONS, "strict": False}
    extending.overload_method(types.BaseNamedTuple, free, **options)(resolve)
    return free


@kernel
def seed_compiled_globals(seed: int) -> None:
    """Compiled code has global generators of its own, in each thread."""
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002


def why_interpreted(component: Any) -> str | None:
    """What keeps a component from being compiled, if anything does."""
    if not isinstance(component, tuple):
        return f"{type(component).__name__} is a plain class, and not a NamedTuple"
    names = getattr(component, "_fields", range(len(component)))
    for name, part in zip(names, component, strict=True):
        if is_compilable((part,)):
            continue
        if isinstance(part, tuple) or not is_users(type(component)):
            return why_interpreted(part)
        return (
            f"{type(component).__name__}.{name} is a {type(part).__name__}, and compiled code "
            "holds only arrays, numbers and NamedTuples of them"
        )
    return None


def compile_failure(error: Exception, component: Any) -> str:
    """The user's line that Numba's long message blames, and the reason that it gives."""
    text = _COLOURS.sub("", str(error))
    files = {code.co_filename for code in _handed.values()} | {
        method.__code__.co_filename
        for cls in filter(is_users, component_classes(component))
        for method in vars(cls).values()
        if inspect.isfunction(method)
    }
    by_name = {Path(file).name: file for file in files}
    names = "|".join(map(re.escape, by_name))
    place = re.search(rf'(?<![\w.])({names})(?:", line | \()(\d+)', text) if files else None
    # Each caller wraps the message of its callee, so the cause follows the last such heading.
    cause = _STEP.split(text[: place.start()] if place else text)[-1].strip()
    call = re.search(">>> (.*)", cause)
    reason = f"Numba cannot compile {call[1]}" if call else re.split(r"\n| Raised from", cause)[0]
    reason = textwrap.shorten(reason, 200, placeholder=" ...")
    if place is not None:
        return f"{quoted_line(by_name[place[1]], int(place[2]))}\n{reason}"
    called = [name for name in re.findall(r">>> (\w+)\(", text) if name in _handed]
    if not called:
        return f"{reason}\npo.check_agent may say more."
    code = _handed[called[-1]]
    return f"Somewhere below {quoted_line(code.co_filename, code.co_firstlineno)}\n{reason}"


def quoted_line(file: str, number: int) -> str:
    """As a traceback has it."""
    return f'File "{file}", line {number}\n    {linecache.getline(file, number).strip()}'.rstrip()
