"""Taking channels apart and putting them together."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from hopline.graph.chunk_program import ChunkProgram, Exportable
from hopline.graph.node import HostNode, Specs, require
from hopline.graph.spec import Spec
from hopline.nodes.base import BuiltIn, widest
from hopline.nodes.chunk_programs import polarity_program
from hopline.program.value import FLOAT, Array

_POLARITY_BLOCK_SECONDS, _POLARITY_MEMORY_SECONDS = 0.016, 0.3
_POLARITY_DECAY = 1 - _POLARITY_BLOCK_SECONDS / _POLARITY_MEMORY_SECONDS
_RELATED = 0.4  # channels that correlate less than this do not hold the same sound


def _with_channels(spec: Spec, channels: int) -> Spec:
    return spec.but(shape=(channels, *spec.shape[1:]), speakers=None)


class Split(BuiltIn):
    """Gives each channel on a port of its own: `split.0`, `split.1` and so on."""

    def output_specs(self, inputs: Specs) -> Specs:
        spec = inputs["in"]
        return {str(channel): _with_channels(spec, 1) for channel in range(spec.channels)}

    def build(self, inputs: Specs) -> Callable[..., Any]:
        return lambda x: x.split(1)


class Merge(BuiltIn):
    """Puts the channels of its inputs side by side, aligned in time."""

    input_ports = None

    def output_specs(self, inputs: Specs) -> Spec:
        each = widest({port: _with_channels(spec, 1) for port, spec in inputs.items()})
        return _with_channels(each, sum(spec.channels for spec in inputs.values()))

    def build(self, inputs: Specs) -> Callable[..., Any]:
        import torch

        return lambda *signals: torch.cat(signals)


class Downmix(BuiltIn):
    """Averages the channels into one."""

    def output_specs(self, inputs: Specs) -> Spec:
        return _with_channels(inputs["in"], 1)

    def changes_nothing(self, inputs: Specs) -> bool:
        return inputs["in"].channels == 1

    def build(self, inputs: Specs) -> Callable[..., Any]:
        return lambda x: x.mean(0, keepdim=True)


class AlignPolarity(HostNode, Exportable):
    """Inverts each channel that would cancel the others in a `downmix`. It adds no latency.

    It is meant for nodes that listen: a channel may click at the moment when it is inverted.
    """

    def output_specs(self, inputs: Specs) -> Spec:
        return require(inputs, "in", "audio")

    def changes_nothing(self, inputs: Specs) -> bool:
        return inputs["in"].channels == 1

    @staticmethod
    def _block_steps(inputs: Specs) -> int:
        return round(inputs["in"].rate * _POLARITY_BLOCK_SECONDS)

    def chunk_program(self, inputs: Specs) -> ChunkProgram:
        block = self._block_steps(inputs)
        return polarity_program(inputs["in"].channels, block, _POLARITY_DECAY, _RELATED)

    def open(self, inputs: Specs) -> None:
        channels = inputs["in"].channels
        self._block = np.zeros((channels, self._block_steps(inputs)), FLOAT)
        self._filled = 0
        self._covariance = np.zeros((channels, channels))
        self._signs = np.ones((channels, 1), FLOAT)
        self._shifts = np.zeros((channels, 1), FLOAT)

    def process(self, *chunks: Array) -> Array:
        (chunk,) = chunks
        aligned = np.empty_like(chunk)
        size = self._block.shape[1]
        done = 0
        # Signs change only between blocks, so the result does not depend on the chunks' sizes.
        while done < chunk.shape[1]:
            part = chunk[:, done : done + size - self._filled]
            count = part.shape[1]
            aligned[:, done : done + count] = part * self._signs + self._shifts
            self._block[:, self._filled : self._filled + count] = part
            done += count
            self._filled = (self._filled + count) % size
            if not self._filled:
                self._choose_signs()
        return aligned

    def _choose_signs(self) -> None:
        """Inverts each channel that has lately run against the sum of those that it resembles."""
        offsets = self._block.mean(1, dtype=float, keepdims=True)
        sound = self._block - offsets
        self._covariance *= _POLARITY_DECAY
        self._covariance += sound @ sound.T
        levels = np.sqrt(self._covariance.diagonal())
        shared = self._covariance * (abs(self._covariance) > _RELATED * np.outer(levels, levels))
        np.fill_diagonal(shared, 0)
        for channel in reversed(range(len(shared))):
            if self._signs[channel] * (shared[channel] @ self._signs) < 0:
                # The channel is mirrored about its offset, which would otherwise jump.
                self._shifts[channel] += 2 * self._signs[channel] * offsets[channel]
                self._signs[channel] *= -1
