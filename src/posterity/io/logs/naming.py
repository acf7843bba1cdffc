"""A log's labels, in an order and a spelling that do not depend on how the log was saved."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from posterity._core.errors import InputError
from posterity.io.columns import labels
from posterity.io.table import Table
from posterity.mdp.labels import Labels, folded

_DECIMAL = re.compile(r"[+-]?(\d{1,15}[.,]?\d*|[.,]\d+)(e[+-]?\d\d?)?")
_TRUTHS = {"true": True, "false": False}


def text_of(label: Any) -> str:
    """A label as results write it."""
    return " | ".join(map(str, label)) if isinstance(label, tuple) else str(label)


def key_of(label: Any) -> Any:
    """What the spellings of a label share: 'Low ' and 'low', '0,5' and 0.5, 'a|1' and ('a', 1)."""
    parts = label if isinstance(label, tuple | list) else str(label).split("|")
    if len(parts) != 1:
        return tuple(map(key_of, parts))
    text = folded(parts[0])
    if _DECIMAL.fullmatch(text):
        number = float(text.replace(",", "."))
        return int(number) if number.is_integer() else number
    return _TRUTHS.get(text, text)


def sorted_labels(table: Table, *names: str) -> tuple[list[Any], list[np.ndarray]]:
    """Like `labels`, but sorted, and as numbers or truth values if all of them are."""
    found, columns = labels(table, *names)
    keys = [key_of(label) for label in found]
    if all(isinstance(key, int | float) for key in keys):
        found, distinct = keys, sorted(set(keys))
    else:
        distinct = sorted(found, key=_natural_order)
    place = {label: at for at, label in enumerate(distinct)}
    return distinct, recoded(columns, [place[label] for label in found])


def _natural_order(label: Any) -> tuple[list[Any], str]:
    """So that 'stage 2' comes before 'stage 10'."""
    parts = re.split(r"([0-9]{1,18})", folded(label))
    return [int(part) if at % 2 else part for at, part in enumerate(parts)], folded(label)


def recoded(columns: Sequence[np.ndarray], codes: Any) -> list[np.ndarray]:
    """Each index replaced by its code, and −1 kept for an empty cell."""
    lookup = np.append(codes, -1).astype(np.int32)
    return [lookup[column] for column in columns]


class Finder:
    """Looks labels up in any of their spellings."""

    def __init__(self, known: Labels) -> None:
        self.known = known
        self._places = {key_of(label): at for at, label in enumerate(known)}

    def get(self, label: Any) -> int | None:
        return self._places.get(key_of(label))

    def find(self, label: Any) -> int:
        if (place := self.get(label)) is None:
            kind = self.known.kind
            raise InputError(f"Unknown {kind} {label!r}. The {kind}s are {self.known}.")
        return place


def as_declared(
    kind: str, declared: Any, found: list[Any], columns: list[np.ndarray]
) -> tuple[Labels, list[np.ndarray]]:
    """The labels that the user lists, if any, and the columns as indices into them."""
    if not found:
        raise InputError(f"The log's {kind} column is empty.")
    if declared is None:
        return Labels(kind, found), columns
    finder = Finder(Labels(kind, declared))
    return finder.known, recoded(columns, [finder.find(label) for label in found])
