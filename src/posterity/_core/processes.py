"""A worker process, for interpreted code, which threads would only take turns at.

Loky starts it without running the user's script again. It talks over one pipe, so it reports its
progress during a long call, and ends when this process does, however that ends.
"""

import contextlib
import pickle
import signal
import time
from typing import Any

from posterity._core.work import Job

_REPORT_SECONDS = 0.2


class WorkerError(Exception):
    """The call raised an error, or the process died."""


class Worker:
    def __init__(self) -> None:
        from joblib.externals.loky.backend import get_context

        context = get_context("loky")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
        with theirs:
            self._process.start()

    def call(self, packed: bytes | None, arguments: tuple[Any, ...], job: Job) -> list[Any]:
        """What a pickled generator function yields for `arguments` and a job.

        With None, the last function is called again, with whatever it has remembered.
        """
        try:
            self._pipe.send((packed, arguments))
            outcome = None
            while outcome is None:
                progress, outcome = self._pipe.recv()
                job.report(progress)
        except (EOFError, OSError):
            raise WorkerError("it died, perhaps for lack of memory") from None
        if isinstance(outcome, WorkerError):
            raise outcome
        return outcome

    def stop(self) -> None:
        """From any thread, even during a call."""
        self._process.terminate()
        self._process.join()


def _serve(pipe: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to answer
    unsent, last_sent = 0.0, time.monotonic()

    def report(progress: float, outcome: Any = None) -> None:
        nonlocal unsent, last_sent
        unsent += progress
        if outcome is not None or time.monotonic() - last_sent > _REPORT_SECONDS:
            pipe.send((unsent, outcome))
            unsent, last_sent = 0.0, time.monotonic()

    with contextlib.suppress(EOFError, OSError):  # the parent has gone
        while True:
            packed, arguments = pipe.recv()
            try:
                if packed is not None:
                    function = pickle.loads(packed)
                report(0, list(function(*arguments, Job(report))))
            except Exception as error:
                report(0, WorkerError(f"{type(error).__name__}: {error}"))
