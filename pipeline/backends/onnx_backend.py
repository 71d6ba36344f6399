"""The step on ONNX Runtime and the CPU, with every buffer bound once."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from hopline.backends.executor import Executor
from hopline.backends.onnx_graph import state_names, to_onnx
from hopline.backends.onnx_session import open_session, runtime
from hopline.program.program import Program
from hopline.program.streaming import output_name
from hopline.program.value import Array


class OnnxExecutor(Executor):
    """The `onnx` backend. State alternates between two sets of buffers, so it is never copied."""

    def __init__(
        self, program: Program, slots: int, opener: Callable[[bytes], Any] = open_session
    ) -> None:
        shared = runtime().OrtValue.ortvalue_from_numpy
        super().__init__(program, slots)
        self._session = opener(to_onnx(program, slots, slots > 1).SerializeToString())
        self._states = [
            {
                name: shared(np.zeros((slots, *shape), dtype))
                for name, (shape, dtype) in program.state.items()
            }
            for _ in range(2)
        ]
        given = self.inputs | ({"active": self.active} if slots > 1 else {})
        self._inputs = {name: shared(x) for name, x in given.items()}
        self._outputs = [shared(y) for y in self.outputs]
        self._bindings = [self._bind(*self._states), self._bind(*self._states[::-1])]
        self._turn = 0

    def _bind(self, old: dict[str, Any], new: dict[str, Any]) -> Any:
        binding = self._session.io_binding()
        for name, buffer in self._inputs.items():
            binding.bind_ortvalue_input(name, buffer)
        for index, buffer in enumerate(self._outputs):
            binding.bind_ortvalue_output(output_name(index), buffer)
        for name in old:
            going_in, coming_out = state_names(name)
            binding.bind_ortvalue_input(going_in, old[name])
            binding.bind_ortvalue_output(coming_out, new[name])
        return binding

    def step(self) -> None:
        if self.slots == 1 and not self.active[0]:
            return
        self._session.run_with_iobinding(self._bindings[self._turn])
        self._turn ^= 1

    def read_state(self, slot: int) -> dict[str, Array]:
        return {name: np.array(s.numpy()[slot]) for name, s in self._states[self._turn].items()}

    def write_state(self, slot: int, state: Mapping[str, Array]) -> None:
        for name, buffer in self._states[self._turn].items():
            every_slot = buffer.numpy().copy()
            every_slot[slot] = state[name]
            buffer.update_inplace(every_slot)
