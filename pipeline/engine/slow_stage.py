"""A host node with `slow = True`, which a live run moves onto a worker."""

from __future__ import annotations

import copy
import functools
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hopline.engine.failures import node_failure
from hopline.engine.host_stage import HostSlotState, HostStage, RunMode
from hopline.engine.worker import Backlog, Function, Worker, call_each, wait_for
from hopline.errors import RunError
from hopline.plan.bound import BoundNode
from hopline.program.value import Array


class WorkerCall(NamedTuple):
    """When a slow node was called on its worker, and for how long."""

    node: str
    began: float
    seconds: float


@dataclass
class SlowWork:
    """What one stream has asked of a slow node."""

    backlog: Backlog[Function, Any]
    chunks: deque[tuple[Future[Any], int]] = field(default_factory=deque)
    """The jobs whose output is still to be passed on, each with its number of input steps."""
    error: BaseException | None = None
    on_failure: Callable[[RunError], None] | None = None
    on_done: Callable[[], None] | None = None
    on_timed: Callable[[WorkerCall], None] | None = None


class SlowStage(HostStage):
    """Calls its node on a worker, which all slots share, and passes on results as they come.

    When too much waits, the oldest chunk is dropped, and zeros keep its place in the output.
    """

    def __init__(self, bound: BoundNode, mode: RunMode, slots: int) -> None:
        super().__init__(bound, mode, slots)
        self.work: dict[int, SlowWork] = {}
        self._worker: Worker[Function, Any] | None = None

    def start(self, slot: int) -> None:
        super().start(slot)
        self._worker = self._worker or Worker(self.name, call_each)
        limit = self.slots[slot].node.backlog_seconds * self._bound.source_specs[0].rate
        self.work[slot] = SlowWork(Backlog(self._worker, limit))

    def stop(self, slot: int) -> None:
        if work := self.work.pop(slot, None):
            work.backlog.cancel()
            work.backlog.wait()  # the node must not be closed in mid-call
        if self._worker and not self.work:
            self._worker.close()
            self._worker = None
        super().stop(slot)

    def _submit(
        self, work: SlowWork, method: Callable[..., Any], chunks: list[Array], size: int
    ) -> Future[Any]:
        job = work.backlog.submit(functools.partial(self._call, work, method, chunks), size)
        if on_done := work.on_done:
            job.add_done_callback(lambda _: on_done())
        return job

    def _call(self, work: SlowWork, method: Callable[..., Any], chunks: list[Array]) -> Any:
        """Runs on the worker."""
        if work.error:  # a node that has failed is not called again
            raise work.error
        began = time.perf_counter()
        try:
            # The result is copied, since a node may reuse its memory in its next call.
            return copy.deepcopy(method(*chunks))
        except BaseException as error:
            work.error = error
            if work.on_failure:
                work.on_failure(node_failure(self._bound, error))
            raise
        finally:
            if work.on_timed:
                work.on_timed(WorkerCall(self.name, began, time.perf_counter() - began))

    def _process(self, state: HostSlotState, chunks: list[Array]) -> None:
        work, steps = self.work[state.slot], chunks[0].shape[-1]
        copies = [chunk.copy() for chunk in chunks]
        work.chunks.append((self._submit(work, state.node.process, copies, max(steps, 1)), steps))

    def _recover(self, state: HostSlotState) -> None:
        self._submit(self.work[state.slot], state.node.recover, [], size=0)

    def _gather(self, state: HostSlotState) -> None:
        chunks = self.work[state.slot].chunks
        while chunks and chunks[0][0].done():
            self._pass_on(state, *chunks.popleft())

    def _pass_on(self, state: HostSlotState, job: Future[Any], steps: int) -> None:
        wait_for(job)
        if not job.cancelled():
            self._deliver(state, job.result())
            return
        seconds = steps / self._bound.source_specs[0].rate
        for output, spec in zip(state.outputs, self._bound.outputs.values(), strict=True):
            output.put_zeros(round(seconds * spec.rate))

    def _flush(self, state: HostSlotState) -> None:
        work = self.work[state.slot]
        while work.chunks:
            self._pass_on(state, *work.chunks.popleft())
        work.backlog.wait()  # for a `recover` that the last chunk called for
        super()._flush(state)
