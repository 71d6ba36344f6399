"""The compiled form of a host node, which takes its place in a C export.

A region's Program takes a whole hop or nothing. A host node takes whatever has come, and so adds no
wait. Its Program does the same: it sees a window on each input and how many steps have come, and it
says how many steps it made and where its next windows start. Steps that have not come are zeros. It
is stepped until it neither makes a step nor moves its first window.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hopline.graph.node import Specs
from hopline.program import ops
from hopline.program.program import Program
from hopline.program.streaming import input_name
from hopline.program.value import FLOAT, INT, DType, Shape, Value, reshape


@dataclass(frozen=True)
class ChunkProgram:
    """A host node's Program, and how its inputs and outputs match the node's."""

    program: Program
    """Its outputs are a signal for each of `ports`, then the steps made, and then the starts."""
    ports: tuple[str, ...]
    live: tuple[str, ...]
    """The parameters that it reads. Each is an input, named as `live_input` gives."""


def live_input(parameter: str) -> str:
    return f"live.{parameter}"


class Exportable:
    """A host node that has a compiled form, which gives the same output at the same time."""

    def chunk_program(self, inputs: Specs) -> ChunkProgram:
        raise NotImplementedError


class ChunkBuilder:
    """Makes the values that a `ChunkProgram` starts from, and then the Program itself."""

    def __init__(self, *windows: Shape) -> None:
        """For each input, the shape of its window, with time last."""
        self.windows = [
            ops.placeholder("input", input_name(index), shape, FLOAT)
            for index, shape in enumerate(windows)
        ]
        counts = ops.placeholder("input", "received", (len(windows),), INT)
        self.received = [reshape(ops.narrow(counts, 0, i, 1), ()) for i in range(len(windows))]
        """The steps that each input has had, since the signal's start."""
        has_ended = ops.placeholder("input", "has_ended", (), INT)
        self.has_ended = has_ended > 0
        self._inputs = [*self.windows, counts, has_ended]
        self._live: list[str] = []

    def live(self, parameter: str) -> Value:
        """A live parameter's value at each step of the first window."""
        steps = self.windows[0].shape[-1:]
        self._inputs.append(ops.placeholder("input", live_input(parameter), steps, FLOAT))
        self._live.append(parameter)
        return self._inputs[-1]

    @staticmethod
    def state(name: str, dtype: DType = INT, shape: Shape = ()) -> Value:
        return ops.placeholder("state", name, shape, dtype)

    def build(
        self,
        signals: Mapping[str, Value],
        made: Value,
        starts: Sequence[Value],
        updates: Mapping[Value, Value],
    ) -> ChunkProgram:
        """The first `made` steps of each signal count. All windows start at zero."""
        outputs = [*signals.values(), made, ops.concat([reshape(x, (1,)) for x in starts], 0)]
        program = Program.build(self._inputs, outputs, updates)
        return ChunkProgram(program, tuple(signals), tuple(self._live))
