"""Masks that a model makes from the signal's own length, as `arange(frames) < lengths` is.

No rule can follow how they are made, since a stream does not know its length. So we read them from
the probes. Most hide nothing. Some hide the last frames, where the model counts its frames with
another rounding than its layers do.
"""

from __future__ import annotations

import torch
from torch import Tensor

from hopline.compiler import axes
from hopline.compiler.clock import Time
from hopline.compiler.constants import as_constant
from hopline.compiler.known_times import KnownTimes
from hopline.compiler.signal import Signal
from hopline.compiler.tracing.probes import CallsChanged, ProbedTensor, Probes
from hopline.program import ops
from hopline.program.length import Length
from hopline.program.value import constant


def hiding_the_end(mask: ProbedTensor, probes: Probes, times: KnownTimes) -> Signal | None:
    """None if it is no such mask, or hides nothing at any length."""
    if len(mask.growing) != 1 or mask.first.dtype.is_complex:
        return None
    axis = mask.growing[0]
    time = times.matching(mask.sizes(axis))
    values = {units: ref.value for units, ref in mask.by_length.items() if ref.value is not None}
    inside = max(values.values(), key=torch.numel).narrow(axis, 0, 1)
    counts = {units: _count_equal(value, inside, axis) for units, value in values.items()}
    hidden = [value.tensor_split([counts[units]], axis)[1] for units, value in values.items()]
    outside = max(hidden, key=torch.numel).tensor_split([1], axis)[0]
    if not time or not all((part == outside).all() for part in hidden if part.numel()):
        return None
    length = _length_of(counts, time, probes, times)
    if length is None or not outside.numel():
        return None
    shape = ops.resized((1,) * inside.ndim, axis, time.steps)
    steps = Signal(ops.broadcast(constant(True), shape), time.but(axis=axis, length=length))
    is_inside = axes.with_length(axes.filled_outside(steps, False, before=False), time.length)
    return is_inside.where(as_constant(inside), as_constant(outside))


def _count_equal(value: Tensor, step: Tensor, axis: int) -> int:
    is_equal = (value == step).movedim(axis, 0)
    return int(is_equal.reshape(len(is_equal), step.numel()).all(1).sum())


def _length_of(
    counts: dict[int, int], time: Time, probes: Probes, times: KnownTimes
) -> Length | None:
    """How many steps the mask leaves open. It may probe further, and lowering then starts again."""
    stride = time.rate.denominator
    if stride == 1 or time.rate.numerator > 1 or probes.quantum > 1:
        match = times.matching(counts, time.rate)
        return match.length if match else None

    def count(units: int) -> int:
        if units not in probes.traces:
            probes.probe(units)
            raise CallsChanged
        return counts.get(units, -1)

    # The count lags most just where the signal has gained a frame, and catches up within a stride.
    start = next(iter(counts))
    low = next(n for n in range(start, start + stride) if time.length(n) > time.length(n - 1))
    if count(low) == time.length(low):
        return time.length if all(time.length(n) == size for n, size in counts.items()) else None
    lags = [time.length(units) - size for units, size in counts.items()]
    if max(lags) - min(lags) > 1:  # it does not follow the length step for step
        return None
    high, first = low + stride, count(low)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if count(middle) == first else (low, middle)
    length = Length().then(1, (first + 1) * stride - high, stride)
    return length if all(length(units) == size for units, size in counts.items()) else None
