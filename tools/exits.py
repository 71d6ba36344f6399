"""How the `hopline` process ends."""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

_AFTER_FAILURE_SECONDS, _AFTER_SUCCESS_SECONDS = 0.3, 2.0
had_live_run = threading.Event()
"""A command sets it before it opens a device or a URL. See `run_and_exit`."""
_was_terminated = False


class Terminated(KeyboardInterrupt):
    """SIGTERM. It unwinds as Ctrl-C does, so that drafts go and recordings are finished."""


def _terminate(*_: object) -> NoReturn:
    global _was_terminated
    _was_terminated = True
    raise Terminated


def stop_if_terminated() -> None:
    """A finaliser or a library's bare `except` may have dropped the signal, which comes once."""
    if _was_terminated:
        raise Terminated


def run_and_exit(command: Callable[[], int]) -> NoReturn:
    """`command` returns the exit status.

    At exit, Python waits for other threads and for PortAudio. After a live run, a stuck node or a
    lost device may never let go, so that wait is limited. The outputs are finished by then.
    """
    status = 1

    @atexit.register  # now, so that it runs after the handlers that the command adds
    def leave_stuck_threads() -> None:
        """Python aborts if it is taken down under a call of torch, or a write to stdout."""
        names = (thread.name for thread in threading.enumerate())
        if status and any(x.startswith("hopline-") for x in names):
            os._exit(status)

    signal.signal(signal.SIGTERM, _terminate)
    status = command()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if had_live_run.is_set():
        seconds = _AFTER_FAILURE_SECONDS if status else _AFTER_SUCCESS_SECONDS
        timer = threading.Timer(seconds, os._exit, [status])
        timer.daemon = True
        timer.start()
        with contextlib.suppress(OSError):
            sys.stdout.flush()
    sys.exit(status)
