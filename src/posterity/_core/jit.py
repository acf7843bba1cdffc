"""Three decorators that put plain functions and NamedTuple methods within Numba's reach.

Code is compiled without reference counting unless it asks to allocate: counting the arrays of
nested components would cost more than a simulated step. Such code may write into arrays but not
make them. It must not return an array to Python or to code that allocates, which would free it.
"""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar, cast, overload

import numba
import numpy as np
from numba import extending, types
from numba.core.compiler import Compiler

from posterity._core.cache import DiskCache

Function = TypeVar("Function", bound=Callable[..., Any])
Class = TypeVar("Class", bound=type)

_TESTED_NUMBA = (0, 62), (0, 68)
_COMPILABLE = (tuple, np.ndarray, np.generic, int, float)
_registered_methods: set[str] = set()
_making_entry = threading.Lock()
_is_interpreted = ContextVar("is_interpreted", default=False)


def _compiler(*, is_entry: bool = False) -> type:
    """The quicker ones override private parts of Numba, so they serve only the versions tested."""
    if not _TESTED_NUMBA[0] <= numba.version_info.short <= _TESTED_NUMBA[1]:
        return Compiler
    from posterity._core.linking import EntryCompiler, LinkOnlyCompiler

    return EntryCompiler if is_entry else LinkOnlyCompiler


def _options(*, inline: bool, allocates: bool = False, vectorise: bool = False) -> dict[str, Any]:
    # Each is set outright, since Numba would otherwise take it from whichever caller came first.
    return {
        "_nrt": allocates,
        "forceinline": inline,
        "fastmath": {"reassoc", "contract"} if vectorise else False,
        "error_model": "numpy",
        "no_cpython_wrapper": True,
        "no_cfunc_wrapper": True,
        "pipeline_class": _compiler(),
    }


def _compile_calls(name: Callable[..., Any], body: Callable[..., Any], **options: bool) -> None:
    extending.overload(name, jit_options=_options(**options), strict=False)(
        functools.wraps(body)(lambda *_: body)
    )


def portable(function: Function) -> Function:
    """Leave a small function as Python, and let compiled code inline it."""
    _compile_calls(function, function, inline=True)
    return function


def compiled_protocol(protocol: Class) -> Class:
    """Let compiled code call the protocol's methods on any NamedTuple that has them."""
    for name, method in vars(protocol).items():
        if inspect.isfunction(method) and name[0] != "_" and name not in _registered_methods:
            _registered_methods.add(name)
            extending.overload_method(
                types.BaseNamedTuple, name, jit_options=_options(inline=True), strict=False
            )(_method_resolver(method))
    return protocol


def _method_resolver(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def resolve(component: Any, *_: Any) -> Any:
        return getattr(component.instance_class, method.__name__, None)

    return resolve


def _nested_tuples(value: Any) -> list[tuple[Any, ...]]:
    """Without recursion, since every run pays for this while it holds the GIL."""
    found = [value] if isinstance(value, tuple) else []
    for outer in found:
        for part in outer:
            if isinstance(part, tuple):
                found.append(part)
    return found


def component_classes(value: Any) -> tuple[type, ...]:
    """The classes of the NamedTuples nested in `value`."""
    return tuple([type(part) for part in _nested_tuples(value) if type(part) is not tuple])


def is_compilable(value: Any) -> bool:
    """Whether `value` is a tuple of only arrays, numbers and such tuples."""
    kinds = {type(part) for outer in _nested_tuples(value) for part in outer}
    return isinstance(value, tuple) and all(issubclass(kind, _COMPILABLE) for kind in kinds)


def _entry_point(call: Callable[..., Any], classes: tuple[type, ...], allocates: bool) -> Any:
    """Compile the door from Python to `call`, which holds the references to its arguments."""
    # With *args, one Generator would send every argument down Numba's slow way of finding types.
    names = ", ".join(inspect.signature(call).parameters)
    code = compile(f"lambda {names}: call({names})", inspect.getfile(inspect.unwrap(call)), "eval")
    entry = eval(code, {"call": call, "__name__": call.__module__})
    entry.__qualname__, entry.allocates = f"enter_{call.__name__}", allocates
    compiler = _compiler(is_entry=True)
    dispatcher = numba.njit(entry, nogil=True, no_cfunc_wrapper=True, pipeline_class=compiler)
    # A user's class on disk would break the later processes that cannot import it.
    if all(cls.__module__.startswith("posterity.") for cls in classes):
        dispatcher._cache = DiskCache(entry)
    return dispatcher


@contextlib.contextmanager
def interpreted() -> Iterator[None]:
    """Run this thread's kernels as Python, for a job that is over before they could compile."""
    token = _is_interpreted.set(True)
    try:
        with np.errstate(all="ignore"):  # as compiled code does
            yield
    finally:
        _is_interpreted.reset(token)


@overload
def kernel(function: Function, /) -> Function: ...
@overload
def kernel(
    *, allocates: bool = ..., inline: bool = ..., vectorise: bool = ..., open_to_users: bool = ...
) -> Callable[[Function], Function]: ...
def kernel(
    function: Any = None, /, *, open_to_users: bool = False, inline: bool = False, **options: bool
) -> Any:
    """Compile a function, whoever calls it. It releases the GIL and checks no bounds.

    `allocates` lets it make arrays, `vectorise` lets it reorder sums, and `open_to_users` marks
    one that may be handed a user's own components.
    """

    def decorate(body: Function) -> Function:
        if numba.config.DISABLE_JIT:  # Numba's switch for debuggers and coverage
            return body
        # Numba tells NamedTuples apart by name, so each tuple of classes gets its own entry point.
        entries: dict[tuple[type, ...], Any] = {}

        @functools.wraps(body)
        def call(*arguments: Any) -> Any:
            if _is_interpreted.get():
                return body(*arguments)
            classes = component_classes(arguments) if open_to_users else ()
            try:
                entry = entries[classes]
            except KeyError:
                with _making_entry:
                    made = _entry_point(call, classes, options.get("allocates", False))
                    entry = entries.setdefault(classes, made)
            return entry(*arguments)

        _compile_calls(call, body, inline=inline, **options)
        return cast(Function, call)

    return decorate if function is None else decorate(function)
