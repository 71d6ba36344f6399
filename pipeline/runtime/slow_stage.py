"""A slow host node, on a thread of its own behind a bounded queue."""

from __future__ import annotations

import copy
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from hopline.graph.bound import Bound
from hopline.program.value import Array
from hopline.runtime.stages import HostLane, HostStage

MOST_BACKLOG_SECONDS = 5


class SlowStage(HostStage):
    """When the queue is full a chunk is dropped, and zeros keep its place in the output."""

    def __init__(self, bound: Bound) -> None:
        super().__init__(bound)
        self.drops = 0
        self._worker = ThreadPoolExecutor(1, f"hopline-{bound.name}")
        self._pending: dict[HostLane, deque[tuple[Future[Any] | None, int]]] = {}

    def _process(self, lane: HostLane, chunks: list[Array]) -> None:
        pending, steps = self._pending.setdefault(lane, deque()), chunks[0].shape[-1]
        while pending and (pending[0][0] is None or pending[0][0].done()):
            self._collect(lane, *pending.popleft())
        backlog = sum(count for work, count in pending if work)
        if backlog < MOST_BACKLOG_SECONDS * self._bound.source_specs[0].rate:
            copies = [chunk.copy() for chunk in chunks]
            # The result is copied too, as a node may reuse its memory in its next call.
            pending.append(
                (self._worker.submit(lambda: copy.deepcopy(lane.node.process(*copies))), steps)
            )
        else:
            self.drops += 1
            pending.append((None, steps + (pending.pop()[1] if pending[-1][0] is None else 0)))

    def _collect(self, lane: HostLane, work: Future[Any] | None, steps: int) -> None:
        if work:
            self._deliver(lane, work.result())
            return
        for queue, spec in zip(lane.outputs, self._bound.outputs.values(), strict=True):
            queue.put_zeros(round(steps * spec.rate / self._bound.source_specs[0].rate))

    def _flush(self, lane: HostLane) -> None:
        for work, steps in self._pending.pop(lane, ()):
            self._collect(lane, work, steps)
        super()._flush(lane)

    def stop(self, slot: int) -> None:
        pending = self._pending.pop(self.lanes[slot], ()) if slot in self.lanes else ()
        for work, _ in reversed(pending):
            if work and not work.cancel():
                work.exception()  # waits: the node must not be closed in mid-call
        super().stop(slot)
