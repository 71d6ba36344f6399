"""Where output waits for a reader on an event loop, and how that loop waits for a thread."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from hopline.errors import HoplineError

log = logging.getLogger("hopline")
MAX_UNREAD_SECONDS = 60.0
EVENT_SECONDS = 0.05  # the room that one event takes
_UNREAD_FOR_LONG_SECONDS = 10


def call_on(loop: asyncio.AbstractEventLoop, function: Callable[..., Any], *arguments: Any) -> None:
    """From any thread. If the loop has closed, nobody is left to tell."""
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(function, *arguments)


async def finished(job: Future[Any]) -> None:
    """Waits for another thread's job. Cancelling the wait leaves the job as it is."""
    loop, done = asyncio.get_running_loop(), asyncio.Event()
    job.add_done_callback(lambda _: call_on(loop, done.set))
    await done.wait()


class Outbox:
    """Items in order, and then an end or a failure. It is full once they last over `seconds`."""

    def __init__(self, seconds: float) -> None:
        if not isinstance(seconds, int | float) or not seconds >= 0:
            raise HoplineError(f"max_unread cannot be {seconds!r}.\nGive seconds, from 0.")
        self._limit, self._seconds = seconds, 0.0
        self._items: deque[tuple[Any, float]] = deque()
        self._changed, self._has_reader = asyncio.Event(), False
        self.has_ended = False
        self.failure: BaseException | None = None

    def __len__(self) -> int:
        return len(self._items)

    def put(self, item: Any, seconds: float) -> None:
        if not self.has_ended:
            self._items.append((item, seconds))
            self._seconds += seconds
            self.notify()

    def end(self, failure: BaseException | None = None) -> None:
        """The reader still gets the items that wait. Only the first end counts."""
        if not self.has_ended:
            self.has_ended, self.failure = True, failure
            self.notify()

    def discard(self) -> None:
        self.end()
        self._items.clear()

    def notify(self) -> None:
        """Makes each `until` look at its condition again."""
        self._changed.set()

    async def until(self, condition: Callable[[], object]) -> None:
        """Waits until the condition holds, or the outbox has ended."""
        while not (self.has_ended or condition()):
            self._changed.clear()
            await self._changed.wait()

    def _has_room(self) -> bool:
        return not self._items or self._seconds <= self._limit

    async def room(self) -> None:
        """Waits until it is not full, and warns if that takes long and nothing reads it."""
        if self._has_room():
            return
        reminder = asyncio.get_running_loop().call_later(_UNREAD_FOR_LONG_SECONDS, self._remind)
        try:
            await self.until(self._has_room)
        finally:
            reminder.cancel()

    def _remind(self) -> None:
        if not self._has_reader:
            log.warning(
                "A stream is waiting, since nothing reads its output. "
                "Read it in another task, or raise max_unread."
            )

    def _pop(self) -> Any:
        item, seconds = self._items.popleft()
        self._seconds = self._seconds - seconds if self._items else 0.0
        self._has_reader = True
        self.notify()
        return item

    def take(self) -> list[Any]:
        """All that waits. A failure is raised once nothing does."""
        if self.failure and not self._items:
            raise self.failure
        return [self._pop() for _ in range(len(self._items))]

    async def get(self) -> Any:
        """The next item, as `__anext__` gives it."""
        await self.until(self.__len__)
        if self._items:
            return self._pop()
        raise self.failure or StopAsyncIteration
