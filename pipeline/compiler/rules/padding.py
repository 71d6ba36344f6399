"""Padding"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from hopline.compiler import axes
from hopline.compiler.operation import Operation
from hopline.compiler.refusal import WINDOWED, Refusal
from hopline.compiler.rules.registry import rule
from hopline.compiler.signal import Signal
from hopline.compiler.tracing.probes import Varying
from hopline.program import ops
from hopline.program.value import constant


def moving_start() -> Refusal:
    return Refusal(
        "moves the start of the signal by an amount that depends on its length",
        "Pad or trim the start by a fixed amount, and put the rest at the end.",
    )


@rule("pad", linear=True, varying=True, frames=True)
def pad(op: Operation, x: Signal, pad: list[Any], mode: str, value: float | None) -> Signal:
    if isinstance(value, Varying) or isinstance(mode, Varying):
        raise Refusal("pads with values that depend on the input's length", "Use a constant there.")
    pairs = enumerate(zip(pad[::2], pad[1::2], strict=True))
    amounts = {x.ndim - 1 - index: pair for index, pair in pairs}
    # Time goes last, so that the next layer can fill in copied steps without waiting twice.
    for axis in sorted(amounts, key=lambda axis: axis == x.axis):
        before, after = amounts[axis]
        time = x.time_along(axis) if before or after else None
        if isinstance(before, Varying) or (time and before and op.skipped_sometimes):
            raise moving_start()
        # The padding at the end may depend on the length, as when it rounds up to a multiple.
        measured = time and (isinstance(after, Varying) or op.skipped_sometimes)
        if time and mode == "circular" and not op.clock.window:
            raise Refusal("wraps the end of the signal round to its start", "Pad with zeros.")
        if time and measured:
            length = op.measured_length(time)
            # Measuring has probed the length that gets the most padding.
            probed = op.lowering.probes.traces
            after = max(0, *(length(units) - time.length(units) - before for units in probed))
        elif isinstance(after, Varying) and not x.time and mode == "constant":
            x = _as_first_steps(op, axes.pad(x, axis, before, 1, value or 0))
            continue
        elif isinstance(after, Varying):
            raise Refusal("pads an axis that is not time by an amount that depends on the length")
        x = _pad_axis(op, axes.padding_filled(x), axis, before, after, mode, value or 0)
        if time and measured:
            x = axes.with_length(x, length)
    return x


def _as_first_steps(op: Operation, table: Signal) -> Signal:
    """A static tensor that is padded to a signal's length. Its last row is the padding."""
    time = op.lowering.times.of(op.output)
    return Signal(ops.take(table.value, time.positions(), time.axis), time)


def _pad_axis(
    op: Operation, x: Signal, axis: int, before: int, after: int, mode: str, fill: float
) -> Signal:
    if mode == "constant" or not (before or after):
        return axes.pad(x, axis, before, after, fill)
    if mode == "replicate":
        return axes.replicate(x, axis, before, after)
    if x.time_along(axis):
        start_with_zeros = before > 0 and op.keeps_version_1()
        return axes.reflect(x, before, after, mode == "symmetric", start_with_zeros)
    if mode == "symmetric":  # torch has no such mode, but models build it by hand
        sources = np.pad(np.arange(x.shape[axis]), (before, after), "symmetric")
        return x.like(ops.take(x.value, constant(sources), axis))
    # Padding the indices themselves shows where each value comes from, in any mode.
    index = F.pad(torch.arange(float(x.shape[axis]))[None], (before, after), mode)[0].long()
    return x.like(ops.take(x.value, constant(index.numpy()), axis))


def extend_in_time(op: Operation, pieces: list[Signal], axis: int) -> Signal:
    """A concatenation along time: one signal, with fixed steps before or after it."""
    moving = [index for index, x in enumerate(pieces) if x.time and not x.is_uniform]
    if len(moving) > 1:
        raise Refusal("puts one whole signal after another", WINDOWED)
    index = moving[0] if moving else next(i for i, x in enumerate(pieces) if x.time)
    x = pieces[index]
    heads, tails = pieces[:index], pieces[index + 1 :]
    if any(head.time for head in heads):
        raise moving_start()
    given = x.time
    assert given is not None
    if tails:
        values = [np.unique(t.value.array) if t.value.is_constant else [np.nan] for t in tails]
        fills = np.unique(np.concatenate(values))
        if len(fills) > 1 or np.isnan(fills).any():
            raise Refusal("appends steps that are not all one constant", "Use F.pad.")
        x = axes.pad(x, axis, 0, sum(tail.shape[axis] for tail in tails), *fills)
    if heads:
        head = ops.concat([head.value for head in heads], axis)
        x = axes.pad(x, axis, head.shape[axis], 0)
        if x.time and (not head.is_constant or head.array.any()):
            positions = x.time.positions()
            early = x.along_time(positions < head.shape[axis])
            x = x.like(early.where(ops.take(head, positions, axis), x.value))
    if any(tail.time for tail in tails):
        x = axes.with_length(x, op.measured_length(given))
    return x
