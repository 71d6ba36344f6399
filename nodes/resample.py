"""Sample-rate conversion between any two rates, with an exact integer phase."""

from __future__ import annotations

import dataclasses
import functools
import math
from fractions import Fraction
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from hopline.backends import choice
from hopline.errors import HoplineError
from hopline.graph.node import HostNode, Mismatch, Specs
from hopline.graph.spec import Spec
from hopline.nodes.weights import PreparesForModel
from hopline.program import ops
from hopline.program.program import Program
from hopline.program.value import FLOAT, INT, Array, constant, reshape
from hopline.runtime.queue import StepQueue
from hopline.sinc import polyphase_filters
from hopline.units import Rate

_MOST_TAPS = 2**24
_OFFSET_DEVIATIONS = 4  # a mean that is further than this from zero is no part of the sound


@functools.lru_cache(maxsize=64)
def _block_program(ratio: Fraction, reach: int, quality: int, channels: int, count: int) -> Program:
    """`count` outputs, the first `phase / up` of an input step after the window's centre."""
    up, down = ratio.as_integer_ratio()
    span = 2 * reach + (up - 1 + (count - 1) * down) // up
    steps = ops.placeholder("input", "steps", (channels, span), FLOAT)
    phase = ops.placeholder("input", "phase", (), INT)
    places = phase + constant(np.arange(count) * down)
    starts = places.map("quotient", up)
    filters = ops.take(constant(polyphase_filters(up, reach, quality, ratio)), places - starts * up)
    windows = ops.take(ops.windows(steps, 1, 2 * reach, 1), starts, 1)
    output = reshape(ops.reduce("sum", windows * filters, [2]), (channels, count))
    key = f"resample {ratio} {reach} {quality} {channels} {count}"
    return dataclasses.replace(Program.build([steps, phase], [output], {}), key=key)


def _offset(samples: Array) -> Array:
    """Each channel's, as a column. It is zero for ordinary sound."""
    mean, deviation = samples.mean(1, keepdims=True), samples.std(1, keepdims=True)
    return np.where(abs(mean) > _OFFSET_DEVIATIONS * deviation, mean, np.float32(0))


class Resample(PreparesForModel, HostNode):
    """Changes the sample rate, with a windowed sinc that rejects 80 dB. Timing is kept."""

    references = ("like",)
    rate: Rate | None = None
    """The new rate."""
    like: str | None = None
    """Take the rate of this node instead."""
    at_least: Rate | None = None
    """With `like`, the lowest rate to take."""
    quality: Annotated[int, Field(ge=8, le=256)] = 30
    """The look-ahead, in samples at the lower rate. 30 is flat to 85% of the band, 120 to 96%."""
    keep_offset: bool = False
    """Take an offset (DC) to go on past both ends of the signal, so that it makes no click."""

    def __post_init__(self) -> None:
        if [self.rate, self.like, self.for_model].count(None) != 2:
            raise ValueError("give either `rate` or `like`, or else `for_model`")

    def _ratio(self, inputs: Specs) -> Fraction:
        if config := self._model_config(inputs):
            return config.rate / inputs["in"].rate
        rate = self.rate or max(inputs["like"].rate, Fraction(self.at_least or 0))
        return rate / inputs["in"].rate

    def output_specs(self, inputs: Specs) -> Spec:
        spec = inputs["in"]
        if spec.kind == "video":
            raise Mismatch("in", "audio", "video", "Use a `frame_rate` node.")
        if len(spec.shape) > 1 or spec.framing:
            raise Mismatch(
                "in", "audio", str(spec), "Resample before the stft, or after the istft."
            )
        if 2 * self.delay_steps(inputs) * self._ratio(inputs).numerator > _MOST_TAPS:
            raise HoplineError(
                "its filters would hold over 16 million values.\n"
                "Lower its quality, or choose a rate with a simpler ratio to the input's."
            )
        return spec.but(rate=spec.rate * self._ratio(inputs))

    def changes_nothing(self, inputs: Specs) -> bool:
        return self._ratio(inputs) == 1

    def delay_steps(self, inputs: Specs) -> int:
        return math.ceil(self.quality / min(self._ratio(inputs), Fraction(1)))

    def state_bytes(self, inputs: Specs) -> int:
        return 2 * self.delay_steps(inputs) * inputs["in"].channels * FLOAT.itemsize

    def open(self, inputs: Specs) -> None:
        spec, ratio = inputs["in"], self._ratio(inputs)
        self._up, self._down = ratio.as_integer_ratio()
        self._reach, self._received, self._made = self.delay_steps(inputs), 0, 0
        # A control signal holds its value past the edges, where audio is silent.
        self._holds_edges = spec.kind != "audio"
        self._waiting, self._ready = (StepQueue(spec.shape, FLOAT) for _ in range(2))
        live = math.ceil(spec.rate * ratio / 50)
        programs = (
            _block_program(ratio, self._reach, self.quality, spec.channels, n)
            for n in (8 * live, live)
        )
        self._blocks = [choice.start("native", program) for program in programs]

    def process(self, *chunks: Array) -> Array:
        (chunk,) = chunks
        if not self._received:
            self._pad(chunk[:, :1], self._reach - 1)
        self._waiting.put(chunk)
        self._received += chunk.shape[1]
        if self.keep_offset and not self._made:
            self._lead_in_with_offset()
        return self._convert(self._received - self._reach)

    def flush(self) -> Array | None:
        if not self._received:
            return None
        last = self._waiting.peek(len(self._waiting))[:, -self._reach :]
        if self.keep_offset:
            self._waiting.put(np.repeat(_offset(last), self._reach, 1))
        else:
            self._pad(last[:, -1:], self._reach)
        return self._convert(self._received)

    def _lead_in_with_offset(self) -> None:
        """Nothing is due until `reach` samples have come, so the padding can wait for those."""
        steps, padding = self._waiting.take().copy(), self._reach - 1
        steps[:, :padding] = _offset(steps[:, padding : padding + self._reach])
        self._waiting.put(steps)

    def _pad(self, edge: Array, count: int) -> None:
        self._waiting.put(np.repeat(edge * self._holds_edges, count, 1))

    def _convert(self, covered: int) -> Array:
        """Every output that lies before input step `covered`."""
        due = -(-covered * self._up // self._down)
        while self._made < due:
            block = self._blocks[due - self._made < self._blocks[0].outputs[0].shape[-1]]
            start, block.inputs["phase"][0] = divmod(self._made * self._down, self._up)
            steps = self._waiting.peek(block.inputs["steps"].shape[-1])
            block.inputs["steps"][0, :, : steps.shape[1]] = steps
            block.step()
            made = block.outputs[0][0, :, : due - self._made]
            self._ready.put(made)
            self._made += made.shape[1]
            self._waiting.take(self._made * self._down // self._up - start)
        return self._ready.take()

    def save(self) -> dict[str, Any]:
        return {
            "waiting": self._waiting.peek(len(self._waiting)),
            "counts": [self._received, self._made],
        }

    def restore(self, saved: dict[str, Any]) -> None:
        self._waiting.take()
        self._waiting.put(saved["waiting"])
        self._received, self._made = map(int, saved["counts"])
