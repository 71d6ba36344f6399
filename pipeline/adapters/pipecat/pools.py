"""Calls that run the same graph share a pool, without having to know of each other."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from hopline.engine.async_pool import AsyncPool
from hopline.engine.async_stream import AsyncStream
from hopline.errors import HoplineError

CALLS_IN_A_POOL = 16
# Pipecat gives a pipeline 20 s to set up, and a first compilation can take longer.
_SETUP_SECONDS = 10


@dataclass
class _Shared:
    """A pool, from when it begins to open, and how many calls have a seat in it."""

    key: Hashable
    opening: asyncio.Task[AsyncPool]
    calls: int = 0


_pools: list[_Shared] = []


async def _opened(make_pool: Callable[[], AsyncPool]) -> AsyncPool:
    pool = await asyncio.to_thread(make_pool)  # loading a graph reads files
    return await pool


class Seat:
    """One call's slot in a pool. The first call opens the pool, and the last one closes it.

    Calls with equal keys share pools of `slots`. Each pool has a thread, so more use more cores.
    """

    def __init__(self, key: Hashable, make_pool: Callable[[], AsyncPool], slots: int) -> None:
        key = (asyncio.get_running_loop(), key)
        shared = next((x for x in _pools if x.key == key and x.calls < slots), None)
        if not shared:
            shared = _Shared(key, asyncio.create_task(_opened(make_pool)))
            _pools.append(shared)
        shared.calls += 1
        self._shared, self._has_left = shared, False
        self._stream: AsyncStream | None = None

    async def set_up(self) -> None:
        """Raises what opening does. A long compilation goes on while the pipeline starts."""
        await asyncio.wait([self._shared.opening], timeout=_SETUP_SECONDS)
        if self._shared.opening.done():
            await self.pool()

    async def pool(self) -> AsyncPool:
        try:
            return await asyncio.shield(self._shared.opening)
        except Exception:
            self._forget_pool()  # so that a later call tries again
            raise

    def _forget_pool(self) -> None:
        _pools[:] = [x for x in _pools if x is not self._shared]

    async def new_stream(self) -> AsyncStream:
        """Closes the seat's last stream, and opens another in its place."""
        pool = await self.pool()
        if self._stream:
            await self._stream.close()
        if self._has_left:  # meanwhile, and the slot may be another call's by now
            raise HoplineError("this call has ended.\nMake new parts for each call.")
        self._stream = pool.open()
        return await self._stream

    async def leave(self) -> None:
        if self._has_left:
            return
        self._has_left, opening = True, self._shared.opening
        try:
            if self._stream:
                await self._stream.close()
        finally:
            self._shared.calls -= 1
            if not self._shared.calls:
                self._forget_pool()
                opening.cancel()
                (pool,) = await asyncio.gather(opening, return_exceptions=True)
                if isinstance(pool, AsyncPool):
                    await pool.close()
