"""A live run for asyncio."""

from __future__ import annotations

import asyncio
import functools
import threading
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from hopline.api.graph import Graph
from hopline.engine.async_opening import AsyncOpening, require_unopened
from hopline.engine.background_compiling import compiling_in_background
from hopline.engine.outbox import Outbox, call_on, finished
from hopline.errors import HoplineError
from hopline.events import Event
from hopline.run.binding import Targets
from hopline.run.live import LiveRun

_MOST_UNREAD_EVENTS = 1000
_POLL_SECONDS = 0.05
_CANCELLED_DRAIN_SECONDS = 0.3


class AsyncLiveRun(AsyncOpening):
    """A `LiveRun`, with the same arguments, that opens and ends on a thread of its own.

    `async for` gives its events as they come, until the run ends, and raises its failure.
    """

    def __init__(self, graph: Graph, input: Targets, output: Targets = (), **options: Any) -> None:
        self._start = functools.partial(
            LiveRun, graph, input, output, on_event=self._hand_over, **options
        )
        self._outbox, self._room = Outbox(0), threading.Semaphore(_MOST_UNREAD_EVENTS)
        self._stopping, self._is_unread = threading.Event(), False
        self._started, self._ended = Future[LiveRun](), Future[None]()
        self._thread: threading.Thread | None = None
        self._drain_seconds: float | None = None
        self._has_raised = False

    async def _open(self) -> None:
        require_unopened(self._thread)
        self._loop = asyncio.get_running_loop()
        self._thread = threading.Thread(target=self._watch, name="hopline-run", daemon=True)
        self._thread.start()
        try:
            await finished(self._started)
        except asyncio.CancelledError:
            self._abandon()  # its thread closes the run, if that still comes to open
            raise
        self._started.result()

    def _watch(self) -> None:
        """The whole life of the run."""
        try:
            with compiling_in_background(self._stopping):
                run = self._start()
        except BaseException as error:
            self._started.set_exception(error)
            self._ended.set_result(None)
            return
        self._started.set_result(run)
        try:
            with ExitStack() as closing:
                closing.callback(lambda: run.close(self._drain_seconds))
                while not (self._stopping.is_set() or run.wait(_POLL_SECONDS)):
                    pass
        except BaseException as error:
            call_on(self._loop, self._outbox.end, error)
            self._ended.set_exception(error)
        else:
            call_on(self._loop, self._outbox.end)
            self._ended.set_result(None)

    def _hand_over(self, event: Event) -> None:
        """On a recorder's thread. While that waits for room, its own queue fills."""
        while not self._is_unread:
            if self._room.acquire(timeout=_POLL_SECONDS):
                call_on(self._loop, self._outbox.put, event, 0)
                return

    @property
    def _run(self) -> LiveRun:
        if not self._started.done():
            raise HoplineError("this run is not open yet.\nUse it in `async with`, or await it.")
        return self._started.result()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        _ = self._run
        try:
            event: Event = await self._outbox.get()
        except HoplineError:
            self._has_raised = True
            raise
        self._room.release()
        return event

    async def set(self, name: str, value: float | str) -> None:
        await asyncio.to_thread(self._run.set, name, value)

    async def load_weights(self, node: str, path: str | Path) -> None:
        await asyncio.to_thread(self._run.load_weights, node, path)

    def report(self) -> dict[str, Any]:
        return self._run.report()

    def stop(self) -> None:
        """End the input. The reader's loop still gets the last events, and then ends."""
        self._stopping.set()

    def _abandon(self) -> None:
        self._is_unread = True
        self._outbox.discard()
        self._stopping.set()

    async def close(self) -> None:
        """End the run, and keep its recordings. Raises a failure that no reader has met."""
        if (task := asyncio.current_task()) and task.cancelling():
            self._drain_seconds = _CANCELLED_DRAIN_SECONDS
        self._abandon()
        if self._thread:
            await finished(self._ended)
            has_raised, self._has_raised = self._has_raised, True
            if not has_raised and self._drain_seconds is None:
                self._ended.result()
