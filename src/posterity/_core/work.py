"""Long work: on threads, with a progress bar, and stopped by Ctrl-C."""

import contextlib
import html
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from posterity._core.errors import whole_number

MAX_JOBS = 1024
_SECONDS_A_FRAME = 0.2


class Job:
    """What the threads of one job share: a count of work done, and the order to stop."""

    def __init__(self, report: Callable[[float], None] = lambda _: None) -> None:
        self.report = report
        self.stopped = False

    def run(self, task: Callable[[int], None], count: int, jobs: int) -> None:
        """Call `task` on 0 to `count` − 1, and raise the error of the first that fails.

        The calling thread only waits, so it hears Ctrl-C even while a kernel runs.
        """
        indices = iter(range(count))
        errors: dict[int, BaseException] = {}

        def work() -> None:
            for index in indices:
                if self.stopped:
                    return
                try:
                    task(index)
                except BaseException as error:
                    errors[index], self.stopped = error, True

        # Daemons, unlike a pool's threads, do not hold up the exit after Ctrl-C.
        threads = [threading.Thread(target=work, daemon=True) for _ in range(min(jobs, count))]
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                while thread.is_alive():
                    thread.join(0.2)  # an endless wait ignores Ctrl-C on Windows
        except BaseException:
            self.stopped = True
            raise
        if errors:
            raise errors[min(errors)]


def job_count(jobs: Any) -> int:
    """The number of threads asked for; None means one for each core that we may use."""
    if jobs is not None:
        return whole_number("jobs", jobs, most=MAX_JOBS)
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@contextlib.contextmanager
def tracked_job(description: str, total: float | None, progress: bool | None) -> Iterator[Job]:
    """A job with a bar on stderr: if `progress` is None, only at a terminal or in a notebook."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    if not (console.is_terminal or console.is_jupyter if progress is None else progress):
        yield Job()
    elif console.is_jupyter:  # where Rich's bar would need ipywidgets
        with contextlib.closing(_NotebookBar(description, total)) as shown:
            yield Job(shown.advance)
    else:
        bar = Progress(console=console, transient=console.is_terminal, redirect_stdout=False)
        with bar:
            task = bar.add_task(description, total=total)
            yield Job(lambda amount: bar.advance(task, amount))


class _NotebookBar:
    def __init__(self, description: str, total: float | None) -> None:
        from IPython.display import display

        self._description, self._total, self._done = description, total, 0.0
        self._lock, self._drawn = threading.Lock(), time.monotonic()
        self._output = display({"text/plain": ""}, raw=True, display_id=True)

    def advance(self, amount: float) -> None:
        with self._lock:
            self._done += amount
            if time.monotonic() - self._drawn > _SECONDS_A_FRAME:
                self._drawn = time.monotonic()
                share = f'value="{self._done / self._total:.3f}"' if self._total else ""
                bar = f"{html.escape(self._description)} <progress {share}></progress>"
                self._output.update({"text/html": bar}, raw=True)

    def close(self) -> None:
        self._output.update({"text/plain": ""}, raw=True)
