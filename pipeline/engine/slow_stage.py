"""A slow host node, on a thread of its own behind a bounded queue."""

from __future__ import annotations

import contextlib
import copy
import queue
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from typing import Any

from hopline.engine.failures import node_failure
from hopline.engine.stages import HostLane, HostStage
from hopline.errors import RunError
from hopline.plan.bound import Bound
from hopline.program.value import Array

_Call = tuple[HostLane, Future[Any], Callable[[], Any]]


def _wait_for(work: Future[Any]) -> None:
    with contextlib.suppress(CancelledError):
        work.exception()


class SlowStage(HostStage):
    """When too much waits, the oldest chunk is dropped, and zeros keep its place in the output."""

    def __init__(self, bound: Bound, live: bool, whole_files: bool) -> None:
        super().__init__(bound, live, whole_files)
        self.drops = 0
        self.is_patient = False
        """Whether a full queue makes the caller wait instead, so that nothing is dropped."""
        self.on_failure: Callable[[RunError], None] = lambda _: None
        """Hears of a failure at once. `run` raises it too, but only when more input comes."""
        self._calls = queue.SimpleQueue[_Call | None]()
        self._pending: dict[HostLane, deque[tuple[Future[Any], int]]] = {}
        self._errors: dict[HostLane, BaseException] = {}
        self._has_thread = self._drops_all = False

    def uncollected(self, slot: int) -> list[Future[Any]]:
        return [work for work, _ in self._pending.get(self.lanes[slot], ())]

    def drop_backlog(self) -> None:
        """For a run that has no time left: the node is not called again. Any thread may ask."""
        self._drops_all = True

    def _submit(self, lane: HostLane, call: Callable[[], Any]) -> Future[Any]:
        if not self._has_thread:
            # Python waits at exit for an executor's threads, and a node may never return.
            name, self._has_thread = f"hopline-{self.name}", True
            threading.Thread(target=self._work, args=[self._calls], name=name, daemon=True).start()
        self._calls.put((lane, work := Future[Any](), call))
        return work

    def _work(self, calls: queue.SimpleQueue[_Call | None]) -> None:
        for lane, work, call in iter(calls.get, None):
            if self._drops_all and not work.cancelled():
                self.drops += work.cancel()
            if not work.set_running_or_notify_cancel():
                continue
            if earlier := self._errors.get(lane):  # a node that has failed is not called again
                work.set_exception(earlier)
                continue
            try:
                work.set_result(call())
            except BaseException as error:
                self._errors[lane] = error
                self.on_failure(node_failure(self._bound, error))
                work.set_exception(error)

    def _gather(self, lane: HostLane) -> None:
        pending = self._pending.setdefault(lane, deque())
        while pending and pending[0][0].done():
            self._collect(lane, *pending.popleft())

    def _process(self, lane: HostLane, chunks: list[Array]) -> None:
        pending = self._pending[lane]
        room = lane.node.backlog_seconds * self._bound.source_specs[0].rate
        for work, steps in reversed(pending):
            if work.cancelled():
                break
            if (room := room - steps) < 0:
                if self.is_patient:
                    _wait_for(work)
                    break
                self.drops += work.cancel()  # which fails for the one that is running
        copies = [chunk.copy() for chunk in chunks]
        # The result is copied too, as a node may reuse its memory in its next call.
        work = self._submit(lane, lambda: copy.deepcopy(lane.node.process(*copies)))
        work.add_done_callback(lambda _: copies.clear())  # a dropped chunk is freed at once
        pending.append((work, chunks[0].shape[-1]))

    def _collect(self, lane: HostLane, work: Future[Any], steps: int) -> None:
        _wait_for(work)
        if not work.cancelled():
            self._deliver(lane, work.result())
            return
        for output, spec in zip(lane.outputs, self._bound.outputs.values(), strict=True):
            output.put_zeros(round(steps * spec.rate / self._bound.source_specs[0].rate))

    def _recover(self, lane: HostLane) -> None:
        self._submit(lane, lane.node.recover)  # the node may be in mid-call

    def _flush(self, lane: HostLane) -> None:
        # Each stays listed until it is collected, so that after a failure `stop` finds the rest.
        pending = self._pending[lane]
        while pending:
            self._collect(lane, *pending[0])
            pending.popleft()
        super()._flush(lane)

    def stop(self, slot: int) -> None:
        if not (lane := self.lanes.get(slot)):
            return
        for work, _ in reversed(self._pending.pop(lane, ())):
            if not work.cancel():
                _wait_for(work)  # the node must not be closed in mid-call
        self._errors.pop(lane, None)
        if len(self.lanes) == 1 and self._has_thread:
            self._calls.put(None)
            self._calls, self._has_thread = queue.SimpleQueue(), False
        super().stop(slot)
