"""How things for asyncio are opened and closed, so that a cancelled task leaves nothing behind."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any, Generic, Self, TypeVar

from hopline.engine.background_compiling import compiling_in_background
from hopline.engine.outbox import finished
from hopline.engine.pool import Pool
from hopline.engine.stepper import Stepper, result_of
from hopline.engine.stream import Stream
from hopline.errors import HoplineError

Held = TypeVar("Held", Stream, Pool)


class AsyncOpening(ABC):
    """`async with` opens and closes it. `await` only opens it, and then you call `close`."""

    @abstractmethod
    async def _open(self) -> None: ...

    @abstractmethod
    async def close(self) -> None: ...

    async def __aenter__(self) -> Self:
        await self._open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()


class OnStepper(Generic[Held]):
    """A stream or a pool that is opened and closed on a stepper, whatever becomes of its task."""

    def __init__(self, opener: Callable[[], Held], slots: int, shared: Stepper | None) -> None:
        self._opener: Callable[[], Held] = opener
        self._slots, self._is_unwanted = slots, threading.Event()
        self.stepper, self._owns_stepper = shared or Stepper(), shared is None
        self.held: Held | None = None
        self._closing: Future[Any] | None = None

    async def open(self) -> None:
        try:
            await self.stepper.call(self._open)
        except BaseException:
            self.release()  # a cancelled task does not wait for a compilation to end
            raise

    def _open(self) -> None:
        if not self._is_unwanted.is_set():
            with compiling_in_background(self._is_unwanted, self._slots):
                self.held = self._opener()

    def release(self) -> Future[Any]:
        """Jobs run in order, so the slot is free for whichever stream is opened next."""
        self._is_unwanted.set()
        self._closing = self._closing or self.stepper.submit(self._close)
        return self._closing

    def _close(self) -> None:
        try:
            if self.held is not None:
                self.held.close()
        finally:
            if self._owns_stepper:
                self.stepper.close()

    async def close(self) -> None:
        await finished(job := self.release())
        if not job.cancelled():  # as it is once its pool has closed
            await result_of(job)


def require_unopened(worker: object) -> None:
    if worker:
        raise HoplineError("this was opened already.\nUse either `await` or `async with`, once.")
