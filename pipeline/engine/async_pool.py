"""Pools for asyncio."""

from __future__ import annotations

import asyncio
import functools
import weakref
from collections.abc import Callable
from pathlib import Path

from hopline.engine.async_opening import AsyncOpening, OnStepper, require_unopened
from hopline.engine.async_stream import AsyncStream
from hopline.engine.outbox import MAX_UNREAD_SECONDS
from hopline.engine.pool import Pool
from hopline.errors import HoplineError


class AsyncPool(AsyncOpening):
    """A `Pool` on a thread of its own. The pushes that wait together are stepped as one batch."""

    def __init__(self, opener: Callable[[], Pool], slots: int) -> None:
        self._opener, self._slots = opener, slots
        self._worker: OnStepper[Pool] | None = None
        self._streams = weakref.WeakSet[AsyncStream]()

    async def _open(self) -> None:
        require_unopened(self._worker)
        self._worker = worker = OnStepper(self._open_with_models, self._slots, None)
        await worker.open()

    def _open_with_models(self) -> Pool:
        """Some nodes load their model when the first stream opens, which should not take long."""
        pool = self._opener()
        if pool.capacity:
            pool.open().close()
        return pool

    @property
    def _pool(self) -> Pool:
        if not self._worker or self._worker.held is None:
            raise HoplineError("this pool is not open yet.\nUse it in `async with`, or await it.")
        return self._worker.held

    @property
    def capacity(self) -> int:
        """As `Pool.capacity`."""
        return self._pool.capacity

    def open(
        self, *, constant: bool = False, max_unread: float = MAX_UNREAD_SECONDS
    ) -> AsyncStream:
        """A new stream, for `async with` or `await`. Those raise `PoolFull` if there is no room."""
        opener = functools.partial(self._pool.open, constant=constant)
        assert self._worker
        self._streams.add(stream := AsyncStream(opener, max_unread, self._worker.stepper))
        return stream

    async def load_weights(self, node: str, path: str | Path) -> None:
        await asyncio.to_thread(self._pool.load_weights, node, path)

    async def close(self) -> None:
        """Streams that are still open fail."""
        for stream in list(self._streams):
            stream.abandon_soon()
        if self._worker:
            await self._worker.close()
