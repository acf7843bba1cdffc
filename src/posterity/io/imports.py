"""A user's own object, named in text as module.name."""

import importlib
import sys
from pathlib import Path
from typing import Any

from posterity._core.errors import InputError


def is_dotted(name: Any) -> bool:
    return isinstance(name, str) and "." in name and all(map(str.isidentifier, name.split(".")))


def imported(kind: str, name: str, folder: Path = Path()) -> Any:
    """The module may be a file in `folder`."""
    module, _, attribute = name.rpartition(".")
    if (place := str(folder.absolute())) not in sys.path:
        sys.path.append(place)
    try:
        return getattr(importlib.import_module(module), attribute)
    except Exception as error:  # the user's module may fail in any way
        raise InputError(f"Cannot import the {kind} {name}: {error}.") from None
