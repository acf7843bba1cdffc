"""The `name:key=value,key=value` form in which agents and environments are named."""

import contextlib
import inspect
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

from posterity._core.errors import InputError

Built = TypeVar("Built")


def parse_options(text: str) -> tuple[str, dict[str, Any]]:
    """Split into the name and its options, with numbers and true or false converted.

    Several numbers, as in `means=0.2,0.5`, are a list.
    """
    name, _, listed = text.partition(":")
    options: dict[str, Any] = {}
    key = ""
    for option in filter(str.strip, listed.split(",")):
        if key and type(number := converted(option)) in (int, float):
            before = options[key] if isinstance(options[key], list) else [options[key]]
            if type(before[0]) in (int, float):
                options[key] = [*before, number]
                continue
        key, equals, value = (part.strip() for part in option.partition("="))
        key = key.lower().replace("-", "_")
        if not (key and equals and value) or key in options:
            raise InputError(
                f"Cannot read {text!r}. Write options as name:key=value,key=value, and give each "
                "key only once."
            )
        options[key] = converted(value)
    return name.strip(), options


def converted(value: str) -> Any:
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(value)
    return {"true": True, "false": False}.get(value.lower(), value)


def split_names(text: str) -> list[str]:
    """Split a list at its commas, except those between one name's options."""
    names: list[str] = []
    for part in filter(None, map(str.strip, text.split(","))):
        first = part.partition(" vs ")[0]  # in a game, the next player's agent may follow
        is_option = "=" in first.partition(":")[0] or type(converted(first)) in (int, float)
        if names and ":" in names[-1] and is_option:
            names[-1] += f",{part}"
        else:
            names.append(part)
    return names


def fixed_arguments(function: Callable[..., Any]) -> Iterable[str]:
    """The names that a user bound with `functools.partial`, which a caller must leave alone."""
    return function.keywords if isinstance(function, partial) else ()


def call_with_options(name: str, function: Callable[..., Built], options: dict[str, Any]) -> Built:
    known = inspect.signature(function).parameters
    for key, value in options.items():
        if key not in known:
            raise InputError(f"{name} has no option {key!r}. It has: {', '.join(known) or 'none'}.")
        if isinstance(known[key].default, bool) and isinstance(value, str):  # "no" would be true
            raise InputError(f"{key} must be true or false, not {value!r}.")
    return function(**options)
