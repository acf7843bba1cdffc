"""A user's numbers as checked arrays, and arrays that must not change."""

import contextlib
from typing import Any

import numpy as np

from posterity._core.errors import InputError


def numeric(name: str, values: Any, copy: bool | None = True) -> np.ndarray:
    """A C-ordered array of floats: a new one, unless `copy` is None."""
    try:
        if not np.iscomplexobj(values):
            return np.array(values, dtype=float, order="C", copy=copy)
    except (TypeError, ValueError):
        pass
    raise InputError(f"{name} must be a rectangular array of real numbers.")


def mask(name: str, values: Any, shape: tuple[int, ...]) -> np.ndarray:
    flags = numeric(name, values)
    if flags.shape != shape or not ((flags == 0) | (flags == 1)).all():
        raise InputError(f"{name} must hold True or False in shape {shape}; it has {flags.shape}.")
    return flags.astype(bool)


def frozen(array: np.ndarray) -> np.ndarray:
    """Kernels trust what was validated, so it must not change afterwards."""
    view = array.view()
    view.flags.writeable = False
    return view


def thawed(array: np.ndarray) -> np.ndarray:
    """A frozen array for a kernel that only reads it, which would compile anew for its type."""
    view = array.view()
    with contextlib.suppress(ValueError):
        view.flags.writeable = True
    return view
