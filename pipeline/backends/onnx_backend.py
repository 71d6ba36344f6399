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
        super().__init__(program, slots)
        self._session = opener(to_onnx(program, slots, slots > 1).SerializeToString())
        self._states = [
            {
                name: np.zeros((slots, *shape), dtype)
                for name, (shape, dtype) in program.state.items()
            }
            for _ in range(2)
        ]
        self._bindings = [self._bind(*self._states), self._bind(*self._states[::-1])]
        self._turn = 0

    def _bind(self, old: dict[str, Array], new: dict[str, Array]) -> Any:
        """ONNX Runtime then reads and writes our arrays in place."""
        inputs = self.inputs | ({"active": self.active} if self.slots > 1 else {})
        outputs = {output_name(index): y for index, y in enumerate(self.outputs)}
        for name in old:
            going_in, coming_out = state_names(name)
            inputs[going_in], outputs[coming_out] = old[name], new[name]
        binding, shared = self._session.io_binding(), runtime().OrtValue.ortvalue_from_numpy
        for name, array in inputs.items():
            binding.bind_ortvalue_input(name, shared(array))
        for name, array in outputs.items():
            binding.bind_ortvalue_output(name, shared(array))
        return binding

    def step(self) -> None:
        if self.slots == 1 and not self.active[0]:
            return
        self._session.run_with_iobinding(self._bindings[self._turn])
        self._turn ^= 1

    def read_state(self, slot: int) -> dict[str, Array]:
        return {name: np.array(rows[slot]) for name, rows in self._states[self._turn].items()}

    def write_state(self, slot: int, state: Mapping[str, Array]) -> None:
        for name, rows in self._states[self._turn].items():
            rows[slot] = state[name]
