"""The user's names for states or actions, and the indices behind them."""

import itertools
import math
import numbers
import re
import unicodedata
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from posterity._core.errors import InputError, whole_number

MAX_LABELS = 10_000_000
_ZERO_DECIMALS = (".0", ".00", ",0", ",00")
WHOLE_IDENTIFIER = rf"^(-?[0-9]+)(?:{'|'.join(map(re.escape, _ZERO_DECIMALS))})?$"


class Labels(Sequence[Any]):
    """Distinct labels in order: from a count, a list, or a discrete Gymnasium space."""

    def __init__(self, kind: str, source: Any) -> None:
        self.kind = kind
        self.names: Sequence[Any] = _names(kind, source)
        self._indices: dict[Hashable, int] = {}
        if isinstance(source, Labels):
            self._indices = source._indices
        elif not isinstance(self.names, range):
            for index, name in enumerate(self.names):
                if self._indices.setdefault(name, index) != index:
                    raise InputError(f"The {kind} {name!r} is listed twice.")

    @classmethod
    def of_indices(cls, kind: str, indices: dict[Any, int]) -> "Labels":
        """From labels that need no checks, each with its place."""
        labels = cls(kind, 1)
        labels.names, labels._indices = tuple(indices), indices
        return labels

    def with_one_more(self, label: Any) -> "Labels":
        indices = self._indices or {name: index for index, name in enumerate(self.names)}
        return Labels.of_indices(self.kind, indices | {label: len(self)})

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: Any) -> Any:
        return self.names[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.names)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        shown = ", ".join(map(repr, self.names[:8]))
        return f"[{shown}, … {len(self):,} in all]" if len(self) > 8 else f"[{shown}]"

    def get(self, label: Any) -> int | None:
        """The index of `label`, or None."""
        names = self.names
        if type(label) is not int:
            label = _plain(label)
        if type(names) is range:
            is_whole = type(label) is int or (isinstance(label, float) and label.is_integer())
            return int(label) - names.start if is_whole and int(label) in names else None
        return self._indices.get(label) if isinstance(label, Hashable) else None

    def find(self, label: Any) -> int:
        """The index of `label`, or an error that lists the labels."""
        index = self.get(label)
        if index is None:
            raise InputError(f"Unknown {self.kind} {_plain(label)!r}. The {self.kind}s are {self}.")
        return index

    def find_all(self, labels: Any) -> np.ndarray:
        """`find` for each of a sequence."""
        array = np.asarray(labels) if hasattr(labels, "dtype") else np.empty((0, 0))
        if array.ndim == 1 and array.dtype.kind != "O":
            labels, places = np.unique(array, return_inverse=True)
            return self.find_all(labels.tolist())[places]
        return np.fromiter(map(self.find, labels), np.int64, len(labels))

    def locate(self, label: Any) -> int:
        """Like `find`, but also take an index where no label could be mistaken for one."""
        is_index = isinstance(label, numbers.Integral) and 0 <= int(label) < len(self)
        if is_index and not self._has_numbers:
            return int(label)
        return self.find(label)

    @cached_property
    def indices(self) -> dict[Any, int]:
        """`find` at the speed of a dict, for labels that can be keys."""
        return _Indices(self)

    def take(self, indices: np.ndarray) -> np.ndarray:
        """The labels at `indices`, as an array of objects."""
        return np.fromiter(self.names, object, len(self))[indices]

    @cached_property
    def _has_numbers(self) -> bool:
        return any(isinstance(name, numbers.Number) for name in self.names)


class _Indices(dict[Any, int]):
    def __init__(self, labels: Labels) -> None:
        self._labels = labels

    def __missing__(self, label: Any) -> int:
        self[label] = index = self._labels.find(label)
        return index


def as_list(given: Any) -> list[Any]:
    """From None, one label or several. Text is one label."""
    if given is None:
        return []
    return list(given) if np.iterable(given) and not isinstance(given, str) else [given]


def folded(label: Any) -> str:
    """What is left of a label when letter case, spacing and Unicode's forms do not count."""
    return " ".join(unicodedata.normalize("NFKC", str(label)).casefold().split())


def folded_forms(identifier: Any) -> list[str]:
    """Each folded way to write it: 1 and 1.0 are the same subject."""
    text = folded(identifier)
    whole = re.match(WHOLE_IDENTIFIER, text)
    return [whole[1] + ending for ending in ("", *_ZERO_DECIMALS)] if whole else [text]


def _plain(label: Any) -> Any:
    """NumPy's scalars and arrays as Python's numbers and tuples."""
    if isinstance(label, np.ndarray | np.generic):
        label = label.tolist()
    return tuple(map(_plain, label)) if isinstance(label, list | tuple) else label


def _names(kind: str, source: Any) -> Sequence[Any]:
    if isinstance(source, Labels):
        return source.names
    if isinstance(source, numbers.Number):
        return range(whole_number(f"The number of {kind}s", source, most=MAX_LABELS))
    if hasattr(source, "sample"):
        from gymnasium import Space

        if isinstance(source, Space):
            return _space_names(kind, source)
    if isinstance(source, str | set) or not isinstance(source, Iterable):
        raise InputError(f"Give the {kind}s as a count or a list of labels, not {source!r}.")
    names = tuple(map(_plain, source))
    if not names or not all(isinstance(name, Hashable) for name in names):
        raise InputError(f"Give at least one {kind}, each labelled by text, a number or a tuple.")
    return names


def _space_names(kind: str, space: Any) -> Sequence[Any]:
    from gymnasium import spaces

    parts: list[Sequence[Any]]
    if isinstance(space, spaces.Discrete):
        count = whole_number(f"The number of {kind}s", int(space.n), most=MAX_LABELS)
        return range(int(space.start), int(space.start) + count)
    if isinstance(space, spaces.Tuple):
        parts = [_space_names(kind, part) for part in space.spaces]
    elif isinstance(space, spaces.MultiDiscrete):
        parts = list(map(range, space.start.flat, (space.start + space.nvec).flat))
    elif isinstance(space, spaces.MultiBinary):
        parts = [range(2)] * math.prod(space.shape)
    else:
        raise InputError(
            f"The {kind} space is a {type(space).__name__}. It must be Discrete, MultiDiscrete, "
            "MultiBinary or a Tuple of those."
        )
    whole_number(f"The number of {kind}s", math.prod(map(len, parts)), most=MAX_LABELS)
    names = tuple(itertools.product(*parts))
    if len(space.shape or ()) > 1:
        return _plain(np.reshape(names, (-1, *space.shape)))
    return names
