"""Agents and environments named in text, where the name may be that of a user's own code."""

import inspect
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from posterity._core.errors import InputError
from posterity._core.options import parse_options
from posterity.agents.registry import recipe
from posterity.environments.builtins import is_built_in
from posterity.io.files import user_path
from posterity.io.sources import imported, is_dotted, resolve_environment

_MODEL_FILES = (".csv", ".tsv", ".txt", ".gz", ".parquet", ".npz")


def with_options(name: str, options: Mapping[str, Any]) -> str:
    """The name:key=value form."""
    listed = ",".join(f"{key}={value}" for key, value in options.items())
    return f"{name}{',' if '=' in name else ':'}{listed}" if options else name


def named_agent(text: str, options: Mapping[str, Any] = {}, folder: Path = Path()) -> Any:
    """A built-in agent's option, such as its prior, may be a module.name too."""
    name, written = parse_options(text)
    options = written | dict(options)
    if "." in name:
        return _own("agent", name, options, folder)
    own = {key: imported(key, value, folder) for key, value in options.items() if is_dotted(value)}
    return recipe(name, **options | own)


def named_environment(text: str, options: Mapping[str, Any], folder: Path) -> Any:
    """Files and modules are looked for in `folder`."""
    if not is_built_in(text):
        file, name = folder / user_path(text), text.partition(":")[0]
        if file.is_file() or file.suffix.lower() in _MODEL_FILES:
            if options:
                raise InputError(f"{text} is a file, so it takes no options.")
            return resolve_environment(str(file))
        if is_dotted(name) and ("=" in text or name == text):  # Gymnasium has module:id
            return _own("model", name, parse_options(text)[1] | dict(options), folder)
    return resolve_environment(with_options(text, options))


def _own(kind: str, name: str, options: Mapping[str, Any], folder: Path) -> Any:
    found = imported(kind, name, folder)
    if not options:
        return found
    try:
        inspect.signature(found).bind_partial(**options)
    except TypeError as error:
        raise InputError(f"The options do not fit the {kind} {name}: {error}.") from None
    return partial(found, **options)
