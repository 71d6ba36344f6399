"""A GPU, as the static executor uses it: three CUDA streams, and a CUDA graph for each step."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from hopline.backends.static_executor import Device, Work


def why_unusable() -> str | None:
    if torch.version.cuda is None:
        return f"PyTorch {torch.__version__} was built without CUDA"
    return None if torch.cuda.is_available() else "PyTorch finds no CUDA device or driver"


@contextmanager
def true_float32() -> Iterator[None]:
    """cuDNN's default, TF32, is off by 1e-3. Kernels are chosen at capture, so this can end."""
    settings: tuple[Any, ...] = (torch.backends.cudnn, torch.backends.cuda.matmul)
    before = [setting.allow_tf32 for setting in settings]
    try:
        for setting in settings:
            setting.allow_tf32 = False
        yield
    finally:
        for setting, allowed in zip(settings, before, strict=True):
            setting.allow_tf32 = allowed


class CudaDevice(Device):
    name, depth = "cuda", 2

    def __init__(self) -> None:
        self.streams = {queue: torch.cuda.Stream() for queue in ("upload", "compute", "download")}
        self._events: dict[Hashable, torch.cuda.Event] = defaultdict(torch.cuda.Event)
        # Our graphs run one at a time and keep nothing in their own memory, so they can share it.
        self._memory = torch.cuda.graph_pool_handle()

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
        graph, stream = torch.cuda.CUDAGraph(), self.streams["compute"]
        self.wait_for_all()
        with torch.no_grad(), true_float32():
            with torch.cuda.stream(stream):
                for _ in range(3):
                    work()
            # Other threads may be stepping streams of their own.
            with torch.cuda.graph(graph, self._memory, stream, capture_error_mode="thread_local"):
                work()

        def replay(_keeps_its_tensors: Work = work) -> None:
            graph.replay()

        self.enqueue("compute", replay, event="warm")  # the first launch uploads the graph
        self.wait("warm")
        return replay
