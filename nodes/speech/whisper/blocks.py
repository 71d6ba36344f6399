"""A module that has been compiled for one block of frames, and how to run it without torch."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from hopline.backends import choice, precision, verified
from hopline.backends.executor import Executor
from hopline.errors import HoplineError
from hopline.program.streaming import StreamingProgram, input_name
from hopline.program.value import Array
from hopline.runtime import replay


def trial_inputs(streaming: StreamingProgram) -> list[Array]:
    """Noise that is the same at every start. Integers are small, so that they are positions."""
    rng = np.random.default_rng(0)
    return [
        rng.integers(4, size=port.shape).astype(port.dtype)
        if port.dtype.kind == "i"
        else 0.3 * rng.standard_normal(port.shape, port.dtype)
        for port in streaming.inputs
    ]


def sampled(output: Array) -> Array:
    """A part of the output, which is small enough to cache and large enough to show a fault."""
    return replay.thinned(replay.by_step(output, -2))


@dataclass(frozen=True)
class Block:
    """A compiled module, with the output that each backend must give for it."""

    streaming: StreamingProgram
    expected: tuple[Array, ...]
    """What the offline module gave for `trial_inputs`, `sampled`."""


class RunningBlock:
    """A block on a backend that has given the offline output on this machine."""

    def __init__(self, block: Block, backend: str) -> None:
        self._block, program = block, block.streaming.program
        self.executor = executor = choice.start(backend, program)
        full = precision.without_low_precision(backend)
        verified.once(program, full, 1, lambda: self._verify(executor, backend))
        self.inputs = self._inputs_of(executor)
        """To be written in place. They keep their values from one step to the next."""
        self.outputs = [y[0] for y in executor.outputs]

    def _inputs_of(self, executor: Executor) -> list[Array]:
        streaming = self._block.streaming
        for name, value in streaming.steady_inputs.items():
            executor.inputs[name][:] = value
        return [executor.inputs[input_name(index)][0] for index in range(len(streaming.inputs))]

    def _verify(self, executor: Executor, backend: str) -> None:
        executor = precision.in_float32(executor, backend)
        trial = trial_inputs(self._block.streaming)
        for buffer, x in zip(self._inputs_of(executor), trial, strict=True):
            buffer[...] = x
        executor.step()
        found = [sampled(y[0]) for y in executor.outputs]
        if problem := replay.mismatch(found, self._block.expected):
            raise HoplineError(
                f"on the {backend} backend, a part of Whisper's encoder {problem}.\n"
                "Use another backend. This is a fault in Hopline: please report it."
            )
