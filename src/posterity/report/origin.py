"""Where a fit came from: the name of its log, and the call or command that makes it again.

A report is passed on, so it shows no folder outside the working one, and none of a frame's rows.
"""

import dataclasses
import inspect
import os
import shlex
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

# The options that may name a file.
FILES = ("log", "reward_table", "allowed", "policy", "baseline", "policies", "opponents")
_NO_EFFECT = ("jobs", "progress")
_LONGEST = 1000  # characters of one value
_LINE = 76


class Origin(NamedTuple):
    name: str | None  # of the log's file
    language: str  # "python" or "shell"
    code: str
    variables: tuple[str, ...] = ()  # in the code, which stand for objects that it cannot spell out


def of_call(function: Callable[..., Any], arguments: Mapping[str, Any]) -> Origin:
    """From the arguments of a call to a function of posterity's. Defaults are left out."""
    parts, variables = [], []
    for name, parameter in inspect.signature(function).parameters.items():
        value = arguments[name]
        if name in FILES and isinstance(value, str | os.PathLike):
            value = short_path(value)
        text = _literal(value)
        is_default = parameter.default is not parameter.empty and text == _literal(
            parameter.default
        )
        if name in _NO_EFFECT or is_default:
            continue
        if text is None or len(text) > _LONGEST:
            variables.append(text := name)
        parts.append(f"{name}={text}" if parameter.kind == parameter.KEYWORD_ONLY else text)
    inside = ", ".join(parts)
    if len(inside) > _LINE:
        inside = "".join(f"\n    {part}," for part in parts) + "\n"
    code = f"import posterity as po\n\nfit = po.{function.__name__}({inside})"
    log = arguments["log"]
    file = Path(log).name if isinstance(log, str | os.PathLike) else None
    return Origin(file, "python", code, tuple(variables))


def of_command(log: str, options: Iterable[tuple[str, Any]], command: str = "fit") -> Origin:
    """From the flags that were given to a command, each with its value or values."""
    lines = [shlex.join(["posterity", command, short_path(log)])]
    for flag, given in options:
        for value in given if isinstance(given, list | tuple) else [given]:
            is_file = flag.removeprefix("--").replace("-", "_") in FILES
            shown = short_path(value) if is_file else str(value)
            words = flag if value is True else f"{flag} {shlex.quote(shown)}"
            if len(lines[-1]) + len(words) < _LINE:
                lines[-1] += f" {words}"
            else:
                lines.append(f"  {words}")
    return Origin(Path(log).name, "shell", " \\\n".join(lines))


def short_path(given: str | os.PathLike[str]) -> str:
    """From the working folder, or else only the file's name."""
    text, path = os.fspath(given), Path(given)
    if path.is_absolute() and path.is_relative_to(Path.cwd()) and len(Path.cwd().parts) > 1:
        return path.relative_to(Path.cwd()).as_posix()
    return path.name if path.is_absolute() or text.startswith(("~", "..")) else text


def _literal(value: Any) -> str | None:
    """Python that makes the value, if it is plain data or one of posterity's descriptions."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float) and not np.isfinite(value):
        return f"float('{value}')"
    if value is None or isinstance(value, str | int | float | range):
        return repr(value)
    if isinstance(value, Mapping):
        form, parts = "{{{}}}", [(_literal(key), ": ", _literal(x)) for key, x in value.items()]
    elif isinstance(value, list | tuple):
        form = "[{}]" if isinstance(value, list) else "({},)" if len(value) == 1 else "({})"
        parts = [("", "", _literal(entry)) for entry in value]
    elif dataclasses.is_dataclass(value) and type(value).__module__.startswith("posterity."):
        form = f"po.{type(value).__name__}({{}})"
        parts = [
            (field.name, "=", _literal(getattr(value, field.name)))
            for field in dataclasses.fields(value)
            if getattr(value, field.name) is not field.default
        ]
    else:
        return None
    if any(None in part for part in parts):
        return None
    return form.format(", ".join("".join(map(str, part)) for part in parts))
