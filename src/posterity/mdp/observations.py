"""Gymnasium's observations and their spaces, laid out as one row of named entries.

The entries of a Box or a Tuple are x0, x1, …. Those of a Dict take its keys, with a number added
where a key holds several.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from posterity._core.errors import InputError


def has_box(space: Any) -> bool:
    """Whether it is a Box, or a Tuple or a Dict with one inside."""
    if not hasattr(space, "sample"):
        return False
    return hasattr(space, "low") or any(map(has_box, _parts(space) or ()))


def named_entries(whole: Any) -> dict[str, Any]:
    """Of an observation, its values. Of a space, `(low, high)` or else a category's `range`."""
    if not isinstance(whole, Mapping):
        return {f"x{at}": entry for at, entry in enumerate(_entries(whole))}
    by_key = {str(key): _entries(part) for key, part in whole.items()}
    return {
        key if len(entries) == 1 else f"{key}{at}": entry
        for key, entries in by_key.items()
        for at, entry in enumerate(entries)
    }


def _parts(whole: Any) -> list[Any] | None:
    if isinstance(whole, Mapping):
        return [whole[key] for key in sorted(whole, key=str)]
    parts = getattr(whole, "spaces", whole)
    return list(parts) if isinstance(parts, tuple) else None


def _entries(whole: Any) -> list[Any]:
    if (parts := _parts(whole)) is not None:
        return [entry for part in parts for entry in _entries(part)]
    if not hasattr(whole, "sample"):
        return np.ravel(whole).tolist()
    from gymnasium import spaces

    if isinstance(whole, spaces.Box):
        return list(zip(whole.low.flat, whole.high.flat, strict=True))
    if isinstance(whole, spaces.Discrete):
        return [range(whole.start, whole.start + whole.n)]
    if isinstance(whole, spaces.MultiDiscrete):
        return list(map(range, whole.start.flat, (whole.start + whole.nvec).flat))
    if isinstance(whole, spaces.MultiBinary):
        return [range(2)] * int(np.prod(whole.shape))
    raise InputError(
        f"A state cannot hold a {type(whole).__name__}. Its parts may be Box, Discrete, "
        "MultiDiscrete or MultiBinary."
    )
