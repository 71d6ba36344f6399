"""Streams for asyncio. The engine stays synchronous, on a thread of its own."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import weakref
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

from hopline.engine.async_opening import AsyncOpening, OnStepper, require_unopened
from hopline.engine.failures import cause_of
from hopline.engine.outbox import EVENT_SECONDS, MAX_UNREAD_SECONDS, Outbox, call_on, finished
from hopline.engine.stepper import Push, Stepper
from hopline.engine.stream import Stream
from hopline.errors import HoplineError, RunError
from hopline.events import late_events
from hopline.program.value import Array

Result = TypeVar("Result")
_BYTES_A_SECOND = 4 * 2**20  # large frames fill an outbox by their size, and not by their time


class AsyncStream(AsyncOpening):
    """A `Stream` whose work is done on another thread. `async for` gives its output as it comes.

    One task may push while another reads. A failure of its graph is raised in both.
    """

    def __init__(
        self,
        opener: Callable[[], Stream],
        max_unread: float = MAX_UNREAD_SECONDS,
        stepper: Stepper | None = None,
    ) -> None:
        self._opener, self._shared_stepper = opener, stepper
        self._worker: OnStepper[Stream] | None = None
        self._outbox, self._turn = Outbox(max_unread), asyncio.Lock()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._status = "open"
        self._has_text = self._is_text_whole = False  # text becomes sound only as it is read

    async def _open(self) -> None:
        require_unopened(self._worker)
        self._loop = asyncio.get_running_loop()
        self._worker = worker = OnStepper(self._opener, 1, self._shared_stepper)
        self._stepper = worker.stepper
        # A collection may run on the stepper itself, at a moment when it can take no job.
        weakref.finalize(self, call_on, self._loop, worker.release).atexit = False
        await worker.open()

    @property
    def _stream(self) -> Stream:
        if not self._worker or not self._worker.held:
            raise HoplineError("this stream is not open yet.\nUse it in `async with`, or await it.")
        return self._worker.held

    @property
    def delay(self) -> Any:
        """As `Stream.delay`."""
        return self._stream.delay

    @property
    def rate(self) -> int:
        """As `Stream.rate`."""
        return self._stream.rate

    @property
    def bad_samples(self) -> int:
        return self._stream.bad_samples

    async def push(self, samples: Any) -> None:
        """Add samples, any number, and return once the graph has stepped them.

        While more than `max_unread` is waiting to be read, it first waits for the reader. If it
        is cancelled in that wait, none of the samples is taken. After that, all of them are.
        """
        if self._takes_text:
            await self._add_text(functools.partial(self._stream.queue, samples))
            return
        push = Push(self._stream, samples)
        await self._outbox.room()

        async def step_all() -> None:
            while not push.is_done:
                await self._deliver(await self._stepper.step(push))

        await self._in_turn(step_all)

    async def flush(self) -> None:
        """End the signal. It never waits for the reader, whose loop ends after the last output."""
        if self._status == "flushed" or self._is_text_whole:
            return
        if self._takes_text:
            await self.end_phrase()
            self._is_text_whole = True
            self._outbox.notify()
        else:
            await self._in_turn(self._flush)

    async def _flush(self) -> None:
        await self._deliver(await self._stepper.call(self._stream.feed.flush))
        self._status = "flushed"
        self._outbox.end()

    def take(self) -> list[Any]:
        """All that `async for` could give without waiting."""
        return self._outbox.take()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        while self._takes_text and not (self._outbox or self._outbox.has_ended):
            await self._outbox.until(lambda: self._outbox or self._has_text or self._is_text_whole)
            # The outbox has a failure too, and a stream that was closed only ends the loop.
            with contextlib.suppress(HoplineError):
                await self._in_turn(self._speak_a_piece)
        return await self._outbox.get()

    @property
    def _takes_text(self) -> bool:
        return self._stream.feed.engine.plan.takes_text

    async def end_phrase(self) -> None:
        """As `Stream.end_phrase`."""
        await self._add_text(self._stream.end_phrase)

    async def cancel(self) -> None:
        """Drop the text that has not become sound. The reader gets a short fade."""

        async def fade() -> None:
            await self._deliver(await self._stepper.call(self._stream.feed.cancel))

        await self._in_turn(fade)

    async def _add_text(self, add: Callable[[], None]) -> None:
        async def add_and_tell() -> None:
            if self._is_text_whole:
                raise HoplineError("this stream is flushed.\nOpen another for a new signal.")
            await self._stepper.call(add)
            self._has_text = True
            self._outbox.notify()

        await self._in_turn(add_and_tell)

    async def _speak_a_piece(self) -> None:
        try:
            if self._has_text:
                await self._deliver(await self._stepper.step(Push(self._stream, "")))
                self._has_text = self._stream.has_more
            elif self._is_text_whole:
                await self._flush()
        except HoplineError as error:  # as when its pool was closed
            self._outbox.end(error)
            raise

    async def set(self, name: str, value: float | str) -> None:
        """As `Stream.set`. New solver steps compile on a third thread, so that a pool goes on."""
        await self._in_turn(lambda: asyncio.to_thread(self._stream.set, name, value))

    async def load_weights(self, node: str, path: str | Path) -> None:
        """As `Stream.load_weights`. Other tasks may push meanwhile."""
        await asyncio.to_thread(self._stream.load_weights, node, path)

    async def save_state(self) -> bytes:
        """As `Stream.save_state`. Output that waits for the reader is no part of it."""
        return await self._in_turn(lambda: self._stepper.call(self._stream.save_state))

    async def load_state(self, state: bytes) -> None:
        load = functools.partial(self._stream.load_state, state)
        await self._in_turn(lambda: self._stepper.call(load))

    async def close(self) -> None:
        """Free its slot. Output that was not read is dropped, and a reader's loop ends."""
        self._abandon()
        if self._worker:
            await self._worker.close()
        if self._tasks:
            await asyncio.wait(self._tasks)

    def abandon_soon(self) -> None:
        """For its pool, which may be closed from any thread, and frees the slot itself."""
        if self._worker:
            closed = HoplineError("this stream's pool was closed.\nClose the streams first.")
            call_on(self._loop, self._outbox.end, closed)

    def _abandon(self) -> None:
        self._status = "closed"
        self._outbox.discard()
        for task in self._tasks:
            task.cancel()

    def _require_open(self) -> None:
        if self._outbox.failure:
            raise self._outbox.failure
        if self._status != "open":
            raise HoplineError(f"this stream is {self._status}.\nOpen another for a new signal.")

    async def _in_turn(self, work: Callable[[], Awaitable[Result]]) -> Result:
        """The work gets a task of its own, so that a caller who is cancelled loses no output."""

        async def guarded() -> Result:
            async with self._turn:
                self._require_open()
                try:
                    return await work()
                except RunError as failure:
                    assert self._worker
                    self._outbox.end(failure)
                    self._worker.release()
                    raise

        self._require_open()
        self._tasks.add(task := asyncio.create_task(guarded()))
        task.add_done_callback(self._forget)
        await asyncio.wait([task])
        if task.cancelled():
            self._require_open()
        return task.result()

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()  # or asyncio would log it, if its caller was cancelled

    async def _deliver(self, ready: Mapping[str, Array]) -> None:
        specs, seconds = self._stream.feed.engine.output_specs, 0.0
        for name, steps in ready.items():
            if specs[name].kind == "events":
                for late in late_events(steps):
                    await finished(late)
                seconds += EVENT_SECONDS * sum(map(len, filter(None, steps[0])))
            else:
                seconds += max(steps.shape[-1] / specs[name].rate, steps.nbytes / _BYTES_A_SECOND)
        if not seconds:
            return
        convert = functools.partial(self._as_given, ready)
        has_frames = any(spec.kind == "video" for spec in specs.values())  # which are slow to copy
        output = await self._stepper.call(convert) if has_frames else convert()
        if isinstance(output, list):
            for event in output:
                self._outbox.put(event, EVENT_SECONDS)
        else:
            self._outbox.put(output, float(seconds))

    def _as_given(self, ready: Mapping[str, Array]) -> Any:
        try:
            return self._stream.as_given(dict(ready))
        except Exception as error:  # that of a node which works its events out on another thread
            raise RunError(f"a node's events failed: {cause_of(error)}") from error
