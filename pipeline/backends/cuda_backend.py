"""The torch backend's step, captured as one CUDA graph."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from hopline.backends.torch_backend import TorchExecutor, torch_dtype
from hopline.program.program import Program
from hopline.program.value import Array


def why_unusable() -> str | None:
    if torch.version.cuda is None:
        return f"PyTorch {torch.__version__} was built without CUDA"
    return None if torch.cuda.is_available() else "PyTorch finds no CUDA device or driver"


@contextmanager
def _true_float32() -> Iterator[None]:
    """cuDNN's default, TF32, is off by 1e-3. Kernels are chosen at capture, so this can end."""
    settings = (torch.backends.cudnn.conv, torch.backends.cuda.matmul)  # type: ignore[attr-defined]
    before = [setting.fp32_precision for setting in settings]
    try:
        for setting in settings:
            setting.fp32_precision = "ieee"
        yield
    finally:
        for setting, precision in zip(settings, before, strict=True):
            setting.fp32_precision = precision


class CudaExecutor(TorchExecutor):
    """A hop is one launch and one wait: the copies to and from pinned memory are in the graph."""

    def __init__(self, program: Program, slots: int) -> None:
        super().__init__(program, slots, "cuda")
        self._stream = torch.cuda.Stream()
        self._graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        self.active[:] = False  # warming up must leave the state as it is
        with torch.no_grad(), _true_float32():
            with torch.cuda.stream(self._stream):
                for _ in range(3):
                    self.transfer_and_compute()
            self._stream.synchronize()
            with torch.cuda.graph(self._graph, stream=self._stream):
                self.transfer_and_compute()
        self.active[:] = True

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> Array:
        return torch.zeros(shape, dtype=torch_dtype(dtype), pin_memory=True).numpy()

    def step(self) -> None:
        self._graph.replay()
        torch.cuda.current_stream().synchronize()
