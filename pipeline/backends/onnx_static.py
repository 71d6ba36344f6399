"""The step on ONNX Runtime, bound to the static executor's buffers and run on its stream."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from torch import Tensor

from hopline.backends.onnx_graph import state_names, to_onnx
from hopline.backends.onnx_session import open_session, runtime
from hopline.backends.static_executor import Device, StaticExecutor
from hopline.program.program import Program
from hopline.program.streaming import output_name


class OnnxStaticExecutor(StaticExecutor):
    """The `onnx-cuda` backend. State alternates with the buffers, so it is never copied."""

    def __init__(self, program: Program, slots: int, device: Device, stream: int = 0) -> None:
        """`stream` is the address of the CUDA stream that the device computes on."""
        with device.building():
            super().__init__(program, slots, device)
            self._states = [self._states[0], self._new_state()]
            model = to_onnx(program, slots, pausable=True).SerializeToString()
            self._session = open_session(model, device.name, stream)
            device.wait_for_all()
        options = runtime().RunOptions()
        # The executor does its own waiting.
        options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        self._bindings = [self._with_outputs_bound(turn) for turn in (0, 1)]
        run = self._session.run_with_iobinding
        self._steps[slots] = [functools.partial(run, each, options) for each in self._bindings]

    def _with_outputs_bound(self, turn: int) -> Any:
        binding = self._session.io_binding()
        for index, buffer in enumerate(self._buffers[turn][1]):
            binding.bind_output(output_name(index), *_described(buffer))
        for name, buffer in self._states[1 - turn].items():
            binding.bind_output(state_names(name)[1], *_described(buffer))
        return binding

    def _before_step(self, turn: int) -> None:
        """ONNX Runtime runs on the CPU what it has no CUDA kernel for, and copies the input of such
        an operation when it is bound. So inputs are bound for each hop, once they hold its values.
        """
        self._device.enqueue("compute", lambda: None, ("in", turn), "ready")
        self._device.wait("ready")
        binding, inputs = self._bindings[turn], self._buffers[turn][0]
        for name, buffer in zip(("active", *self.program.inputs), inputs, strict=True):
            binding.bind_input(name, *_described(buffer))
        for name, buffer in self._states[turn].items():
            binding.bind_input(state_names(name)[0], *_described(buffer))


def _described(x: Tensor) -> tuple[Any, ...]:
    element = np.dtype(str(x.dtype).removeprefix("torch.")).type
    return x.device.type, x.device.index or 0, element, tuple(x.shape), x.data_ptr()
