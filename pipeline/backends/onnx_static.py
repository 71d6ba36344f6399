"""The step on ONNX Runtime, bound to the static executor's buffers and run on its stream."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from torch import Tensor

from hopline.backends.onnx_graph import output_name, state_names, to_onnx
from hopline.backends.onnx_session import open_session
from hopline.backends.static_executor import Device, StaticExecutor
from hopline.program.program import Program


class OnnxStaticExecutor(StaticExecutor):
    """State ping-pongs with the buffers, so it is never copied."""

    def __init__(self, program: Program, slots: int, device: Device, stream: int = 0) -> None:
        """`stream` is the address of the CUDA stream that the device computes on."""
        from onnxruntime import RunOptions

        super().__init__(program, slots, device)
        self._states = [self._states[0], self._new_state()]
        model = to_onnx(program, slots, pausable=True).SerializeToString()
        self._session = open_session(model, device.name, stream)
        options = RunOptions()
        # The executor waits for the hop's download, and for nothing else.
        options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        run = self._session.run_with_iobinding
        self._steps[slots] = [functools.partial(run, self._bind(t), options) for t in (0, 1)]
        device.wait_for_all()

    def _bind(self, turn: int) -> Any:
        def described(name: str, x: Tensor) -> tuple[Any, ...]:
            element = np.dtype(str(x.dtype).removeprefix("torch.")).type
            return name, x.device.type, x.device.index or 0, element, tuple(x.shape), x.data_ptr()

        binding, (inputs, outputs) = self._session.io_binding(), self._buffers[turn]
        for name, buffer in zip(("active", *self.program.inputs), inputs, strict=True):
            binding.bind_input(*described(name, buffer))
        for index, buffer in enumerate(outputs):
            binding.bind_output(*described(output_name(index), buffer))
        for name in self.program.state:
            going_in, coming_out = state_names(name)
            binding.bind_input(*described(going_in, self._states[turn][name]))
            binding.bind_output(*described(coming_out, self._states[1 - turn][name]))
        return binding
