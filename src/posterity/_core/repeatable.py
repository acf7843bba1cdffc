"""Make a user's interpreted code give the same run from the same seed."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np

from posterity._core.blas import one_blas_thread


@contextlib.contextmanager
def repeatable(seed: int) -> Iterator[None]:
    """It may draw from the global generators, and BLAS rounds by its number of threads."""
    before = random.getstate(), np.random.get_state()  # noqa: NPY002
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    try:
        with one_blas_thread:
            yield
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])  # noqa: NPY002
