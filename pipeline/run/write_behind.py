"""Encodes and writes the outputs of a run on files, on a thread of their own."""

from __future__ import annotations

import concurrent.futures
import functools
from collections import deque
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from hopline.engine.worker import Function, Worker, call_each, wait_for
from hopline.media.targets import PIPE, TERMINAL
from hopline.media.timeline import Timed
from hopline.media.writer import Writer

_MOST_PENDING = 6
_STANDARD_OUTPUT = (PIPE, TERMINAL)
_STALLED_SECONDS = 0.5


class WriteBehind:
    """Owns the writers, by target. Call `finish` if the run succeeds, and `close` in any case.

    A write to standard output lasts for as long as its reader stalls, and FFmpeg does not give it
    up for a signal. So the caller's thread never makes one, and stays free to hear the signal.
    """

    def __init__(self, writers: Mapping[str, Writer]) -> None:
        self._writers = writers
        self._worker = Worker[Function, Any]("encode", call_each)
        self._pending = deque[tuple[str, concurrent.futures.Future[Any]]]()

    def write(self, target: str, item: Timed) -> None:
        self._submit(target, functools.partial(self._writers[target].write, item))
        self._wait(_MOST_PENDING)

    def finish(self) -> None:
        self._wait(0)
        for target, writer in self._writers.items():
            self._submit(target, writer.finish)
            self._wait(0)  # so that no output is given its name after another has failed

    def _submit(self, target: str, function: Function) -> None:
        self._pending.append((target, self._worker.submit(function)))

    def _wait(self, most_pending: int) -> None:
        while len(self._pending) > most_pending:
            self._pending[0][1].result()
            self._pending.popleft()

    def close(self) -> None:
        """Discards what is not finished. If standard output has stalled, its thread is left."""
        for _, job in reversed(self._pending):
            job.cancel()
        for target, job in self._pending:
            if target not in _STANDARD_OUTPUT:
                wait_for(job)
        last_jobs = []
        with ExitStack() as discarding:
            for target, writer in self._writers.items():
                if target in _STANDARD_OUTPUT:
                    last_jobs.append(self._worker.submit(writer.discard))
                else:
                    discarding.callback(writer.discard)
        if not concurrent.futures.wait(last_jobs, _STALLED_SECONDS).not_done:
            self._worker.close()
