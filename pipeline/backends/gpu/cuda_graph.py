"""An NVIDIA card as torch uses it: three CUDA streams, and a CUDA graph for each step."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import torch

from hopline import gpu
from hopline.backends.gpu import captures
from hopline.backends.static_executor import QUEUES, Work
from hopline.backends.torch_executor import TorchDevice
from hopline.program.value import Array


@dataclass
class _Resources:
    """One device's streams, and the graphs captured on them, each with the tensors that it uses.

    The streams are no one else's, unlike the 32 that torch hands out in turn. A capture would
    swallow the work that another thread queues on its stream. And the end of one graph frees the
    cuBLAS workspace of all that were captured on the same stream.
    """

    card: int
    streams: Mapping[str, torch.cuda.Stream]
    graphs: list[tuple[torch.cuda.CUDAGraph, Work]] = field(default_factory=list)
    buffers: list[object] = field(default_factory=list)

    def recycle(self) -> None:
        """A step may still be under way, and torch would give its memory to others at once."""
        with suppress(RuntimeError):  # a lost card runs nothing
            for stream in self.streams.values():
                stream.synchronize()
        self.graphs.clear()
        self.buffers.clear()
        _spare.append(self)


# Streams are used again, not destroyed, because torch's allocator keeps memory for each one.
_spare: list[_Resources] = []


def _own_resources(card: int) -> _Resources:
    with captures.exclusive(), torch.cuda.device(card):
        torch.cuda.synchronize()  # which also makes torch's context this thread's, for the driver
        for index, resources in enumerate(_spare):
            if resources.card == card:
                return _spare.pop(index)
        streams = {name: torch.cuda.ExternalStream(gpu.create_stream()) for name in QUEUES}
        return _Resources(card, streams)


class CudaGraphDevice(TorchDevice):
    """Each queue is a stream, and captured work is a CUDA graph."""

    depth = 2

    def __init__(self, card: int) -> None:
        self.label, self.torch_device = f"CUDA device {card}", torch.device("cuda", card)
        resources = _own_resources(card)
        captures.release_after(self, resources.recycle)
        self.streams = resources.streams
        self._graphs, self._buffers = resources.graphs, resources.buffers
        self._events: dict[Hashable, torch.cuda.Event] = defaultdict(torch.cuda.Event)
        # Our graphs run one at a time and keep nothing in their own memory, so they can share it.
        self._memory = torch.cuda.graph_pool_handle()

    @contextmanager
    def building(self) -> Iterator[None]:
        """Kernels are chosen at capture, so later changes to torch's settings do not reach them."""
        on_card = torch.cuda.device(self.torch_device)
        with captures.exclusive(), on_card, super().building(), gpu.true_float32():
            yield
            self.wait_for_all()

    def memory(self, size: int) -> torch.Tensor:
        self._buffers.append(memory := super().memory(size))
        return memory

    def host_memory(self, size: int) -> Array:
        self._buffers.append(pinned := torch.zeros(size, dtype=torch.uint8, pin_memory=True))
        return pinned.numpy()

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
