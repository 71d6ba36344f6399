"""The one way to work off the clock: a thread, and a bounded backlog for each of its users."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from typing import Any, Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
Function = Callable[[], Any]


def call_each(functions: list[Function]) -> list[Any]:
    """The work of a worker whose items are functions."""
    return [function() for function in functions]


def wait_for(job: Future[Any]) -> None:
    """Waits until the job has succeeded, failed or been cancelled, and raises nothing."""
    with contextlib.suppress(CancelledError):
        job.exception()


class Worker(Generic[Item, Result]):
    """A thread that turns items into results, oldest first. Each job is a `Future`.

    `work` gets up to `batch_size` items at once, and returns a result for each. A job that has
    not begun can be cancelled, which frees its item at once.
    """

    def __init__(
        self, name: str, work: Callable[[list[Item]], Sequence[Result]], batch_size: int = 1
    ) -> None:
        self._work, self._batch_size = work, batch_size
        self._waiting: dict[Future[Result], Item] = {}
        self._optional: set[Future[Result]] = set()
        self._changed, self._is_closed = threading.Condition(), False
        # Python would wait at exit for any other kind of thread, and a node may never return.
        self._thread = threading.Thread(target=self._serve, name=f"hopline-{name}", daemon=True)
        self._thread.start()

    def submit(self, item: Item, is_optional: bool = False) -> Future[Result]:
        """An optional job is cancelled unless it can be next without delaying a required one."""
        job = Future[Result]()
        job.add_done_callback(self._forget)
        with self._changed:
            self._waiting[job] = item
            if is_optional:
                self._optional.add(job)
            if self._is_closed:
                job.cancel()
            self._changed.notify()
        return job

    @property
    def has_required_jobs(self) -> bool:
        """Whether any wait. Optional work that has begun can ask, and give way."""
        with self._changed:
            return not self._optional.issuperset(self._waiting)

    def _forget(self, job: Future[Result]) -> None:
        with self._changed:
            self._waiting.pop(job, None)
            self._optional.discard(job)

    def _serve(self) -> None:
        while not self._is_closed:
            self._do(self._next_batch())

    def _next_batch(self) -> dict[Future[Result], Item]:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._is_closed)
            required = [job for job in self._waiting if job not in self._optional]
            chosen = (required or list(self._waiting))[: self._batch_size]
            for job in self._optional.difference(chosen):
                job.cancel()
            batch = {job: self._waiting.pop(job) for job in chosen}
        return {job: item for job, item in batch.items() if job.set_running_or_notify_cancel()}

    def _do(self, batch: dict[Future[Result], Item]) -> None:
        if not batch:
            return
        try:
            results = list(zip(batch, self._work(list(batch.values())), strict=True))
        except BaseException as error:  # or whoever waits for these jobs would wait for ever
            for job in batch:
                job.set_exception(error)
        else:
            for job, result in results:
                job.set_result(result)

    def close(self) -> None:
        """Cancel the jobs that wait, and wait for those that have begun."""
        with self._changed:
            self._is_closed = True
            for job in list(self._waiting):
                job.cancel()
            self._changed.notify()
        if threading.current_thread() is not self._thread:
            self._thread.join()


class Backlog(Generic[Item, Result]):
    """One stream's unfinished jobs on a worker, which it may share with other streams.

    Each job has a size, in any unit. The backlog is full when their sum is over `limit`. A new
    job then cancels the oldest that have not begun, or with `waits_when_full`, waits for them.
    """

    def __init__(
        self, worker: Worker[Item, Result], limit: float, waits_when_full: bool = False
    ) -> None:
        self._worker, self._limit = worker, limit
        self.waits_when_full = waits_when_full
        self.drops = 0
        """How many jobs it has cancelled."""
        self._sizes: dict[Future[Result], float] = {}
        self._is_cancelled = False

    def _unfinished(self) -> dict[Future[Result], float]:
        # The worker's thread removes jobs meanwhile, so this reads a copy.
        return {job: size for job, size in self._sizes.copy().items() if not job.done()}

    @property
    def is_full(self) -> bool:
        return sum(self._unfinished().values()) > self._limit

    @property
    def is_busy(self) -> bool:
        return bool(self._unfinished())

    def submit(self, item: Item, size: float = 0, is_optional: bool = False) -> Future[Result]:
        """A job of no size takes no room, and is never dropped to make room."""
        if self._is_cancelled:
            job = Future[Result]()
        else:
            if size:
                self._make_room()
            job = self._worker.submit(item, is_optional)
        self._sizes[job] = size
        job.add_done_callback(self._sizes.pop)
        if self._is_cancelled:  # perhaps by another thread, while this one made room
            self._drop(job)
        return job

    def _make_room(self) -> None:
        unfinished = self._unfinished()
        excess = sum(unfinished.values()) - self._limit
        for job, size in unfinished.items():
            if excess <= 0:
                return
            if size and self.waits_when_full:
                wait_for(job)
            elif size:
                self._drop(job)
            excess -= size

    def _drop(self, job: Future[Result]) -> None:
        if not job.cancelled() and job.cancel():  # a job that has begun cannot be cancelled
            self.drops += 1

    def cancel(self) -> None:
        """Drop every job that has not begun, and all later ones. Any thread may call this."""
        self._is_cancelled = True
        for job in reversed(self._unfinished()):  # newest first, so that none begins meanwhile
            self._drop(job)

    def wait(self) -> None:
        for job in self._unfinished():
            wait_for(job)
