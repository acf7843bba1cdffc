"""The threads of one solve, its progress bar and its Ctrl-C."""

import time
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any

from posterity._core.work import Job

_SERIAL_SECONDS = 0.5  # threads would save a shorter solve little


class Workers(ThreadPoolExecutor):
    """Runs kernels on blocks of states.

    The blocks never depend on the number of threads, so neither does any result.
    """

    def __init__(self, job: Job, jobs: int) -> None:
        super().__init__(jobs)
        self._job, self._jobs, self._shown = job, jobs, 0.0
        self._threads_from = time.perf_counter() + _SERIAL_SECONDS

    def each_block(
        self, states: int, size: int, function: Callable[..., Any], *arguments: Any
    ) -> list[Any]:
        """`function(*arguments, first, stop)` for each block of at most `size` states."""
        self.check()
        if states <= size:
            return [function(*arguments, 0, states)]

        def run(first: int) -> Any:
            return function(*arguments, first, min(first + size, states))

        in_threads = self._jobs > 1 and time.perf_counter() > self._threads_from
        return list((self.map if in_threads else map)(run, range(0, states, size)))

    def check(self) -> None:
        """End the solve if its caller has been interrupted."""
        if self._job.stopped:
            raise CancelledError

    def report(self, share: float) -> None:
        """Move the bar on to this share of the solve, but never back."""
        if self._shown < (share := min(share, 1.0)):
            self._job.report(share - self._shown)
            self._shown = share
