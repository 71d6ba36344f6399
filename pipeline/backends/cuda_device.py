"""A GPU, as the static executor uses it: three CUDA streams, and a CUDA graph for each step."""

from __future__ import annotations

import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from hopline import gpu
from hopline.backends.static_executor import Device, Work

# A capture is broken by another capture, by a wait for the whole card, and by the end of a graph,
# in whichever thread. All three happen only under this lock. Replays need none.
_exclusive = threading.Lock()


@dataclass
class _Resources:
    """One device's streams, and the graphs captured on them, each with the tensors that it uses.

    The streams are no one else's, unlike the 32 that torch hands out in turn. A capture would
    swallow the work that another thread queues on its stream. And the end of one graph frees the
    cuBLAS workspace of all that were captured on the same stream.
    """

    streams: dict[str, torch.cuda.Stream]
    graphs: list[tuple[torch.cuda.CUDAGraph, Work]] = field(default_factory=list)


_abandoned: deque[_Resources] = deque()
# Streams are used again, not destroyed, because torch's allocator keeps memory for each one.
_spare: list[_Resources] = []


def _recycle_abandoned() -> None:
    while _abandoned:
        resources = _abandoned.pop()
        resources.graphs.clear()
        _spare.append(resources)


def _abandon(resources: _Resources) -> None:
    """The garbage collector may call this in the middle of a capture, so it must not wait."""
    _abandoned.append(resources)
    if _exclusive.acquire(blocking=False):
        try:
            _recycle_abandoned()
        finally:
            _exclusive.release()


def _own_resources() -> _Resources:
    with _exclusive:
        torch.cuda.synchronize()  # which also makes torch's context this thread's, for the driver
        _recycle_abandoned()
        card = torch.cuda.current_device()
        for index, resources in enumerate(_spare):
            if resources.streams["compute"].device_index == card:
                return _spare.pop(index)
        queues = ("upload", "compute", "download")
        return _Resources({name: torch.cuda.ExternalStream(gpu.create_stream()) for name in queues})


class CudaDevice(Device):
    """The current CUDA card. Each queue is a stream, and captured work is a CUDA graph."""

    name, depth = "cuda", 2

    def __init__(self) -> None:
        resources = _own_resources()
        weakref.finalize(self, _abandon, resources).atexit = False
        self.streams, self._graphs = resources.streams, resources.graphs
        self._events: dict[Hashable, torch.cuda.Event] = defaultdict(torch.cuda.Event)
        # Our graphs run one at a time and keep nothing in their own memory, so they can share it.
        self._memory = torch.cuda.graph_pool_handle()

    @contextmanager
    def building(self) -> Iterator[None]:
        """Kernels are chosen at capture, so later changes to torch's settings do not reach them."""
        with _exclusive, super().building(), gpu.true_float32():
            yield
            _recycle_abandoned()

    def host_memory(self, size: int) -> Tensor:
        return torch.zeros(size, dtype=torch.uint8, pin_memory=True)

    def enqueue(
        self, queue: str, work: Work, after: Hashable = None, event: Hashable = None
    ) -> None:
        stream = self.streams[queue]
        if after is not None:
            stream.wait_event(self._events[after])
        with torch.cuda.stream(stream):
            work()
        self._events[event].record(stream)

    def wait(self, event: Hashable) -> None:
        self._events[event].synchronize()

    def wait_for_all(self) -> None:
        torch.cuda.synchronize()

    def capture(self, work: Work) -> Work:
        graph, stream, index = torch.cuda.CUDAGraph(), self.streams["compute"], len(self._graphs)
        self._graphs.append((graph, work))
        self.wait_for_all()
        with torch.cuda.stream(stream):
            for _ in range(3):
                work()
            # Other threads may be stepping streams of their own.
            with torch.cuda.graph(graph, self._memory, stream, capture_error_mode="thread_local"):
                work()

        def replay() -> None:
            self._graphs[index][0].replay()  # through `self`, so that the device outlives its steps

        self.enqueue("compute", replay, event="warm")  # the first launch uploads the graph
        self.wait("warm")
        return replay
