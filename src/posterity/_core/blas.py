"""Linear algebra on one thread.

Our matrices are small, so BLAS's own threads nearly double the time, and their number changes the
rounding, and with it the run that a seed gives.
"""

import contextlib
import functools
import threading
from typing import Any

import scipy.linalg  # noqa: F401 (its BLAS must be loaded to be found)
from threadpoolctl import ThreadpoolController


@functools.cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController()


class _OneThread(contextlib.ContextDecorator):
    """The limit is the whole process's, so the last caller to leave lifts it."""

    def __init__(self) -> None:
        self._lock, self._callers, self._limit = threading.Lock(), 0, contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._callers:
                self._limit.enter_context(_libraries().limit(limits=1, user_api="blas"))
            self._callers += 1

    def __exit__(self, *_: Any) -> None:
        with self._lock:
            self._callers -= 1
            if not self._callers:
                self._limit.close()


one_blas_thread = _OneThread()
