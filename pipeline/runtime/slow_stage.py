"""A slow host node, on a thread of its own behind a bounded queue."""

from __future__ import annotations

import copy
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from hopline.graph.bound import Bound
from hopline.program.value import Array
from hopline.runtime.stages import HostLane, HostStage


class SlowStage(HostStage):
    """When too much waits, the oldest chunk is dropped, and zeros keep its place in the output."""

    def __init__(self, bound: Bound, live: bool, whole_files: bool) -> None:
        super().__init__(bound, live, whole_files)
        self.drops = 0
        self._worker = ThreadPoolExecutor(1, f"hopline-{bound.name}")
        self._pending: dict[HostLane, deque[tuple[Future[Any], int]]] = {}

    def uncollected(self, slot: int) -> list[Future[Any]]:
        return [work for work, _ in self._pending.get(self.lanes[slot], ())]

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
                self.drops += work.cancel()  # which fails for the one that is running
        copies = [chunk.copy() for chunk in chunks]
        # The result is copied too, as a node may reuse its memory in its next call.
        work = self._worker.submit(lambda: copy.deepcopy(lane.node.process(*copies)))
        work.add_done_callback(lambda _: copies.clear())  # a dropped chunk is freed at once
        pending.append((work, chunks[0].shape[-1]))

    def _collect(self, lane: HostLane, work: Future[Any], steps: int) -> None:
        if not work.cancelled():
            self._deliver(lane, work.result())
            return
        for queue, spec in zip(lane.outputs, self._bound.outputs.values(), strict=True):
            queue.put_zeros(round(steps * spec.rate / self._bound.source_specs[0].rate))

    def _recover(self, lane: HostLane) -> None:
        self._worker.submit(lane.node.recover)  # the node may be in mid-call

    def _flush(self, lane: HostLane) -> None:
        for work, steps in self._pending.pop(lane, ()):
            self._collect(lane, work, steps)
        super()._flush(lane)

    def stop(self, slot: int) -> None:
        pending = self._pending.pop(self.lanes[slot], ()) if slot in self.lanes else ()
        for work, _ in reversed(pending):
            if not work.cancel():
                work.exception()  # waits: the node must not be closed in mid-call
        super().stop(slot)
