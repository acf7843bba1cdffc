"""`python -m posterity` in this process, without naming any of its modules."""

import contextlib
import gc
import io
import runpy
import shlex
import signal
import sys
from unittest import mock


def posterity(line):
    """What a command prints. It must succeed."""
    arguments, printed = shlex.split(line, comments=True), io.StringIO()
    on_interrupt, thresholds, status = signal.getsignal(signal.SIGINT), gc.get_threshold(), 0
    try:
        with (
            mock.patch.object(sys, "argv", ["posterity", *arguments]),
            contextlib.redirect_stdout(printed),
        ):
            runpy.run_module("posterity", run_name="__main__")
    except SystemExit as ending:
        status = ending.code
    finally:  # a command takes the process for its own
        signal.signal(signal.SIGINT, on_interrupt)
        gc.set_threshold(*thresholds)
        gc.unfreeze()
    assert not status, f"posterity {line} ended with status {status}"
    return printed.getvalue()
