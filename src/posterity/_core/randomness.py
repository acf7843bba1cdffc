"""Seeds and streams."""

from typing import Any

import numpy as np

from posterity._core.errors import InputError


def generator(seed: Any) -> np.random.Generator:
    """A generator from a seed, a generator, or None for fresh entropy."""
    try:
        return np.random.default_rng(seed)
    except (TypeError, ValueError):
        raise InputError(
            f"A seed must be a whole number of at least 0 or a NumPy Generator, not {seed!r}."
        ) from None


def stream(seed: int, *key: int) -> np.random.Generator:
    """The generator that `SeedSequence.spawn` gives at `key`, whichever worker asks for it.

    SFC64 is the fastest of NumPy's bit generators.
    """
    return np.random.Generator(np.random.SFC64(np.random.SeedSequence(seed, spawn_key=key)))
