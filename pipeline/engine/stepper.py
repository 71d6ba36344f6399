"""The thread that steps one engine for async streams, so that their event loop never has to."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from hopline.engine import feed_batch
from hopline.engine.engine import MOST_SLOTS
from hopline.engine.feed import CheckedChunks
from hopline.engine.outbox import finished
from hopline.engine.stream import Stream
from hopline.engine.worker import Function, Worker
from hopline.errors import HoplineError, RunError
from hopline.program.value import Array

Result = TypeVar("Result")
# A long chunk is stepped in slices. So its output comes as it is made, its stream can be closed
# at once, and the other streams of a pool get their turns in between.
_SLICE_SECONDS = 0.25


class Push:
    """One chunk on its way into a stream."""

    def __init__(self, stream: Stream, samples: Any) -> None:
        self.stream, self._samples = stream, samples
        self._slices: deque[CheckedChunks] | None = None

    @property
    def is_done(self) -> bool:
        return self._slices is not None and not self._slices

    def queue_next_slice(self) -> None:
        """A chunk that is refused is refused whole, before its first slice."""
        if self._slices is None:
            self._slices = deque(self._cut(self.stream.checked(self._samples)))
        self.stream.feed.require_open()
        self.stream.feed.put_checked(self._slices.popleft())

    def _cut(self, chunks: CheckedChunks) -> list[CheckedChunks]:
        specs = self.stream.feed.engine.plan.inputs
        sizes = {name: math.ceil(specs[name].rate * _SLICE_SECONDS) for name in chunks.by_port}
        count = max(math.ceil(x.shape[-1] / sizes[name]) for name, x in chunks.by_port.items())
        if count <= 1:
            return [chunks]
        return [
            CheckedChunks(
                {
                    name: x[..., index * sizes[name] : (index + 1) * sizes[name]]
                    for name, x in chunks.by_port.items()
                },
                0 if index else chunks.bad_values,
            )
            for index in range(count)
        ]


class _Failed(NamedTuple):
    """A job's own error. Raised on the worker, it would fail the whole batch."""

    error: BaseException


class Stepper(Worker[Push | Function, Any]):
    """Steps the pushes that wait as one batch, and then calls the functions that wait, in order.

    A stream has at most one push waiting. Streams on any number of event loops may share it.
    """

    def __init__(self) -> None:
        super().__init__("stepper", _do_jobs, batch_size=MOST_SLOTS)

    async def call(self, function: Callable[[], Result]) -> Result:
        result: Result = await result_of(self.submit(function))
        return result

    async def step(self, push: Push) -> dict[str, Array]:
        """Steps its next slice, and gives what its feed then has ready."""
        ready: dict[str, Array] = await result_of(self.submit(push))
        return ready


async def result_of(job: Future[Any]) -> Any:
    """Waits for a job on a `Stepper`, and returns its result or raises its error."""
    await finished(job)
    if job.cancelled():
        raise HoplineError("this pool is closed.\nOpen another.")
    if isinstance(result := job.result(), _Failed):
        raise result.error
    return result


def _attempt(function: Function) -> Any:
    try:
        return function()
    except Exception as error:
        return _Failed(error)


def _do_jobs(jobs: list[Push | Function]) -> list[Any]:
    pushes = [job for job in jobs if isinstance(job, Push)]
    results = {push: _attempt(push.queue_next_slice) for push in pushes}
    queued = [push for push in pushes if not results[push]]
    # A stream that loaded an earlier release's state may have an engine of its own.
    for engine in {push.stream.feed.engine for push in queued}:
        results |= _step([push for push in queued if push.stream.feed.engine is engine])
    return [results[job] if isinstance(job, Push) else _attempt(job) for job in jobs]


def _step(pushes: list[Push]) -> dict[Push, Any]:
    """If one stream's node fails, the others go on without it."""
    engine, results = pushes[0].stream.feed.engine, dict[Push, Any]()
    by_slot = {push.stream.feed.slot: push for push in pushes}
    while failed := _attempt(lambda: engine.run([*by_slot])):
        if not isinstance(failed.error, RunError) or failed.error.slot not in by_slot:
            # The backend has failed, so no one stream is to blame.
            return results | dict.fromkeys(by_slot.values(), failed)
        results[by_slot.pop(failed.error.slot)] = failed
    feeds = [push.stream.feed for push in by_slot.values()]
    return results | dict(zip(by_slot.values(), feed_batch.take_all(engine, feeds), strict=True))
