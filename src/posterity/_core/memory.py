"""How much memory there is, and the refusal of work that needs more."""

import contextlib
import math
import os
from collections.abc import Mapping
from pathlib import Path

from posterity._core.errors import InputError

_SURE_TO_FIT = 20_000_000  # bytes; asking the system would slow down the smallest jobs
_CONTROL_GROUPS = Path("/sys/fs/cgroup")


def room_for(needed: float) -> float:
    """The bytes that can be had now, unless `needed` is too little to ask about."""
    if needed < _SURE_TO_FIT:
        return math.inf
    if stated := os.environ.get("POSTERITY_MEMORY_GB"):
        try:
            return float(stated) * 1e9
        except ValueError:
            raise InputError(f"POSTERITY_MEMORY_GB must be a number, not {stated!r}.") from None
    import psutil

    return min([psutil.virtual_memory().available, *_group_limits()])


def _group_limits() -> list[int]:
    """What a container or a batch system allows, which psutil does not see."""
    limits = []
    with contextlib.suppress(OSError):
        own = Path(Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip())
        for group in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # "max" means none
                limits.append(int((_CONTROL_GROUPS / group / "memory.max").read_text()))
    return limits


def require_memory(what: str, parts: Mapping[str, float], remedy: str, room: float = 0) -> None:
    """Refuse work whose `parts` add up to more than `room`: by default, what is free here."""
    needed = sum(parts.values())
    room = room or room_for(needed)
    if needed > room:
        listed = ", ".join(f"{_size(size)} for {part}" for part, size in parts.items() if size)
        raise InputError(
            f"{what} needs about {_size(needed)} of memory ({listed}), and only {_size(room)} is "
            f"available. {remedy}"
        )


def _size(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{math.ceil(size / 1e6):,} MB"
