"""The step on ONNX Runtime, bound to the static executor's buffers and run on its stream."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hopline.backends.onnx_graph import state_names, to_onnx
from hopline.backends.onnx_session import open_session, runtime
from hopline.backends.static_executor import StaticExecutor, Work
from hopline.backends.torch_executor import TorchDevice, tensors_in
from hopline.backends.torch_state import torch_dtype
from hopline.program.program import Program
from hopline.program.streaming import output_name
from hopline.program.value import Array


class OnnxStaticExecutor(StaticExecutor[Tensor]):
    """The `onnx-cuda` backend. State alternates with the buffers, so it is never copied."""

    def __init__(self, program: Program, slots: int, device: TorchDevice, stream: int = 0) -> None:
        """`stream` is the address of the CUDA stream that the device computes on."""
        place = device.torch_device
        with device.building():
            super().__init__(program, slots, device)
            self._states = [  # what each turn reads
                {
                    name: torch.zeros((slots, *shape), dtype=torch_dtype(dtype), device=place)
                    for name, (shape, dtype) in program.state.items()
                }
                for _ in range(2)
            ]
            model = to_onnx(program, slots, pausable=True).SerializeToString()
            self._session = open_session(model, place.type, stream, place.index or 0)
            device.wait_for_all()
        self._options = runtime().RunOptions()
        # The executor does its own waiting.
        self._options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        self._bindings = [self._with_outputs_bound(turn) for turn in (0, 1)]
        self._inputs = [tensors_in(self._given, given)[1:] for given, _ in self._staged]

    def _with_outputs_bound(self, turn: int) -> Any:
        binding = self._session.io_binding()
        for index, buffer in enumerate(tensors_in(self._made, self._staged[turn][1])):
            binding.bind_output(output_name(index), *_described(buffer))
        for name, buffer in self._states[1 - turn].items():
            binding.bind_output(state_names(name)[1], *_described(buffer))
        return binding

    def _step_for(self, turn: int, active_slots: Array) -> Work:
        """ONNX Runtime runs on the CPU what it has no CUDA kernel for, and copies the input of such
        an operation when it is bound. So inputs are bound for each hop, once they hold its values.
        """
        self._device.enqueue("compute", lambda: None, ("in", turn), "ready")
        self._device.wait("ready")
        binding = self._bindings[turn]
        for name, buffer in zip(("active", *self.program.inputs), self._inputs[turn], strict=True):
            binding.bind_input(name, *_described(buffer))
        for name, buffer in self._states[turn].items():
            binding.bind_input(state_names(name)[0], *_described(buffer))
        return functools.partial(self._session.run_with_iobinding, binding, self._options)

    def read_state(self, slot: int) -> dict[str, Array]:
        found: dict[str, Array] = {}
        pieces = self._states[self._turn].items()
        self._between_steps(
            lambda: found.update((name, np.array(x[slot].cpu().numpy())) for name, x in pieces)
        )
        return found

    def write_state(self, slot: int, state: Mapping[str, Array]) -> None:
        pieces = self._states[self._turn].items()
        self._between_steps(
            lambda: [x[slot].copy_(torch.tensor(state[name])) for name, x in pieces]
        )


def _described(x: Tensor) -> tuple[Any, ...]:
    element = np.dtype(str(x.dtype).removeprefix("torch.")).type
    return x.device.type, x.device.index or 0, element, tuple(x.shape), x.data_ptr()
