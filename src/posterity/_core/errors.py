"""The errors that posterity raises on purpose, and the checks of plain arguments."""

import math
import numbers
from collections.abc import Mapping
from typing import Any, TypeVar

Choice = TypeVar("Choice")


class PosterityError(Exception):
    """An error whose message is written for the user."""


class InputError(PosterityError, ValueError):
    """A model, file or argument that cannot be used."""


class ConvergenceError(PosterityError, RuntimeError):
    """A solver could not certify its answer."""


class StorageError(PosterityError, RuntimeError):
    """A study's file cannot be used: the disk is full, or the file is locked or damaged."""


def whole_number(name: str, value: Any, least: int = 1, most: float = math.inf) -> int:
    """Return `value` as an int between the limits, or say what is wrong with it."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and math.isfinite(value) and value == int(value) and value >= least):
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    if value > most:
        raise InputError(f"{name} is {int(value):,}, which is over the limit of {int(most):,}.")
    return int(value)


def finite_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise InputError(f"{name} must be a finite number, not {value!r}.")
    return float(value)


def positive_number(name: str, value: Any) -> float:
    if finite_number(name, value) <= 0:
        raise InputError(f"{name} must be above 0, not {value!r}.")
    return float(value)


def probability(name: str, value: Any) -> float:
    if not 0 <= finite_number(name, value) <= 1:
        raise InputError(f"{name} is a probability, from 0 to 1, not {value}.")
    return float(value)


def credible_level(level: Any) -> float:
    if not 0 < finite_number("level", level) < 1:
        raise InputError(f"level must be between 0 and 1, such as 0.95, not {level}.")
    return float(level)


def one_of(kind: str, name: Any, choices: Mapping[str, Choice]) -> Choice:
    """Look `name` up in any letter case, or list the names that there are."""
    key = name.strip().lower() if isinstance(name, str) else ""
    if key not in choices:
        raise InputError(f"Unknown {kind} {name!r}. Choose from: {', '.join(choices)}.")
    return choices[key]
