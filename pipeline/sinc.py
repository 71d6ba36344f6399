"""The low-pass filter behind every change of rate, and the arithmetic of its phase."""

from __future__ import annotations

import dataclasses
import functools
import math
from fractions import Fraction
from typing import TypeVar

import numpy as np

from hopline.program import ops
from hopline.program.program import Program
from hopline.program.value import FLOAT, INT, Array, constant, reshape

_KAISER_BETA = 8.0  # about 80 dB of rejection
Count = TypeVar("Count", int, Array)


def polyphase_filters(phases: int, reach: int, quality: int, ratio: Fraction | float) -> Array:
    """Row p gives the signal `p / phases` after tap `reach - 1`, from `2 * reach` input steps.

    `ratio` is the new rate over the old, and `quality` the filter's half-width at the lower rate.
    """
    scale = float(min(ratio, 1))
    time = (np.arange(1 - reach, reach + 1) - np.arange(phases)[:, None] / phases) * scale
    inside = np.maximum(1 - (time / quality) ** 2, 0)
    # Most of the transition lies under the lower rate's limit, so that little folds back.
    filters = np.sinc((1 - 2 / quality) * time) * np.i0(_KAISER_BETA * inside**0.5) * (inside > 0)
    normalised: Array = (filters / filters.sum(1, keepdims=True)).astype(np.float32)
    return normalised


@dataclasses.dataclass(frozen=True)
class RateChange:
    """Makes `up` output steps for every `down` input steps, exactly and for ever.

    Each output is a filter over a window of `2 * reach` input steps. A stream keeps a queue that
    begins with the next output's window, and that output's *phase*: how far it lies after the
    window's step `reach - 1`, in units of `1 / up` of a step. So the signal needs `reach - 1` steps
    of padding before it, where the phase starts at zero, and `reach` after it.

    The methods take plain integers, or arrays with one for each stream.
    """

    up: int
    down: int
    quality: int

    @functools.cached_property
    def reach(self) -> int:
        """The look-ahead, in input steps."""
        return max(math.ceil(self.quality * Fraction(self.down, self.up)), self.quality)

    def phase_after(self, made: Count) -> Count:
        phase: Count = made % self.up * self.down % self.up
        return phase

    def outputs_from(self, waiting: Count, phase: Count) -> Count:
        """How many outputs have their whole window in a queue. If none has, it may be negative."""
        windows = waiting - 2 * self.reach + 1
        outputs: Count = -((phase - windows * self.up) // self.down)  # rounded up
        return outputs

    def inputs_used(self, outputs: Count, phase: Count) -> Count:
        """By how many steps the window moves on during these outputs."""
        inputs: Count = (phase + outputs * self.down) // self.up
        return inputs


@functools.lru_cache(maxsize=64)
def block_program(change: RateChange, channels: int, count: int) -> Program:
    """From the front of a stream's queue and its phase, the next `count` outputs. It has no state.

    The queue may be shorter than the input `steps`. That spoils only outputs that are not due.
    """
    up, down, taps = change.up, change.down, 2 * change.reach
    # Outputs that lie `up` apart share a filter, and their windows lie `down` apart. So in a block
    # of whole periods, only the first period's have to be looked up, which is far quicker.
    periods, period = (1, count) if count % up else (count // up, up)
    span = taps + change.inputs_used(count - 1, up - 1)
    steps = ops.placeholder("input", "steps", (channels, span), FLOAT)
    phase = ops.placeholder("input", "phase", (), INT)
    places = phase + constant(np.arange(period) * down)
    starts = places.map("quotient", up)
    table = polyphase_filters(up, change.reach, change.quality, Fraction(up, down))
    filters = ops.take(constant(table), places - starts * up)
    by_start = ops.windows(ops.windows(steps, 1, taps, 1), 1, periods, 1, dilation=down)
    windows = ops.move_axis(ops.take(by_start, starts, 1), -1, 1)  # channel, period, output, tap
    output = reshape(ops.reduce("sum", windows * filters, [3]), (channels, count))
    key = f"{change} {channels} {count}"
    return dataclasses.replace(Program.build([steps, phase], [output], {}), key=key)
