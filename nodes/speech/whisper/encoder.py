"""Runs the compiled parts of Whisper's encoder over a window, a block of frames at a time.

A block's work stays in the processor's cache. It is also short, so a text that nobody wants any
longer can be given up at once.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from hopline.nodes.speech.whisper.blocks import Block, RunningBlock
from hopline.nodes.speech.whisper.padding import FrameChoice
from hopline.program.value import Array

T = TypeVar("T")


@dataclass(frozen=True)
class CompiledEncoder:
    """The encoder as the compile cache keeps it."""

    parts: Sequence[Block]
    """As `encoder_parts` gives them."""
    attention: Block
    """It holds no weights, so all layers share it."""
    references: Sequence[Sequence[Array]]
    """For each part, the keys and values that it gives for `padding.reference_sound`."""
    distances: Array
    """Between the frames of those references."""


def with_frame_axes(keys_and_values: Iterable[T]) -> Iterator[tuple[T, int]]:
    """Keys, of (heads, width, frames), alternate with values, of (heads, frames, width)."""
    return zip(keys_and_values, itertools.cycle((2, 1)))


class Encoder:
    """A compiled encoder, running on one backend."""

    def __init__(self, compiled: CompiledEncoder, backend: str) -> None:
        self._parts = [RunningBlock(part, backend) for part in compiled.parts]
        self._attention = RunningBlock(compiled.attention, backend)
        self._references, self._distances = compiled.references, compiled.distances
        self.executors = [each.executor for each in (*self._parts, self._attention)]

    def __call__(
        self, mels: Array, heard: int, into: Sequence[Array], between_steps: Callable[[], None]
    ) -> None:
        """Encodes a window whose first `heard` frames hold sound.

        `into` gets the keys and then the values for each layer of the decoder.
        `between_steps` may raise, to stop the work.
        """
        stem, *others = self._parts
        attention, size = self._attention, len(stem.inputs[0])
        frames = FrameChoice.after(heard, self._distances, size)

        def step(block: RunningBlock, *inputs: Array) -> list[Array]:
            between_steps()
            for buffer, x in zip(block.inputs, inputs, strict=False):
                buffer[...] = x
            block.executor.step()
            return [y.copy() for y in block.outputs]

        def fill(windows: Sequence[Array], references: Sequence[Array]) -> None:
            """From the last outputs of each block."""
            by_output = list(zip(*results, strict=True))[-len(windows) :]
            together = zip(windows, by_output, references, strict=True)
            for (window, blocks, reference), axis in with_frame_axes(together):
                frames.fill(window, np.concatenate(blocks, axis), reference, axis)

        results = [step(stem, mels[block], block) for block in frames.positions.reshape(-1, size)]
        for part, references in zip(others, self._references, strict=False):
            fill(attention.inputs[1:], references)
            results = [step(part, x, *step(attention, queries)) for x, queries, _, _ in results]
        fill(into, self._references[-1])
