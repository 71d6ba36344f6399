"""Calls functions in another process: for folder runs, the server's compiler and new weights."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import loky

from hopline.environment import with_variable
from hopline.runtime.closing import Closing

Result = TypeVar("Result")
# Or the processes that loky starts would import any file of the working folder, as a `random.py`.
_SAFE_PATH = ("PYTHONSAFEPATH", "1")
# loky takes a process that has grown by 300 MB for a leak, as any does that compiles. It would
# start another, without the limits that earlier jobs have set and without the safe path.
_NEVER_REPLACED = {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e18"}


def _start_child(lifeline: Any) -> None:
    def end_with_parent() -> None:
        with contextlib.suppress(EOFError, OSError):
            lifeline.recv()  # nothing is ever sent, but the pipe closes however the parent ends
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    threading.Thread(target=end_with_parent, daemon=True).start()


class WorkerProcess(Closing):
    """A pool of one process, so that a crash is traced to its job and harms no other.

    If the process dies, its job raises `loky.BrokenProcessPool`, and it takes no more.
    """

    def __init__(self, environment: dict[str, str] | None = None) -> None:
        self._lifeline = multiprocessing.Pipe(duplex=False)
        environment = _NEVER_REPLACED | (environment or {})
        with with_variable(*_SAFE_PATH):
            self._pool = loky.ProcessPoolExecutor(
                1, initializer=_start_child, initargs=self._lifeline[:1], env=environment
            )

    def submit(self, function: Callable[..., Result], *arguments: Any) -> Future[Result]:
        with with_variable(*_SAFE_PATH):
            job: Future[Result] = self._pool.submit(function, *arguments)
        return job

    def close(self) -> None:
        """Kills it, whatever it is doing."""
        self._pool.shutdown(kill_workers=True)
        for end in self._lifeline:
            end.close()
