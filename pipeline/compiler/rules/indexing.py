"""Slicing, shifts and look-ups"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from hopline.compiler import axes, last_step, origins
from hopline.compiler.operation import Operation
from hopline.compiler.refusal import BY_POSITION, WINDOWED, FixedPlace, Refusal
from hopline.compiler.rules.padding import moving_start
from hopline.compiler.rules.registry import rule
from hopline.compiler.signal import Signal, align, static
from hopline.compiler.tracing.probes import Varying
from hopline.program import ops
from hopline.program.value import BOOL, INT, constant, reshape

_OPEN_END = 2**62


def _one_place() -> FixedPlace:
    return FixedPlace(
        "keeps only a fixed part of the signal",
        "Return every step. For a classifier trained on fixed windows, pass sliding=True.",
    )


def _bounds(op: Operation, axis: int) -> list[tuple[int, int]]:
    """The steps that a slice leaves out before and after, at each length."""
    bounds = []
    for call in op.call.by_length.values():
        size = call.args["self"].shape[axis]
        start, stop, _ = slice(call.args["start"], call.args["end"]).indices(size)
        bounds.append((start, size - max(stop, start)))
    return bounds


def _keeps_all(bounds: list[tuple[int, int]], step: int) -> bool:
    return step == 1 and set(bounds) == {(0, 0)}


@rule("slice", linear=True, varying=True)
def slice_axis(op: Operation, x: Signal, dim: int, start: Any, end: Any, step: int) -> Signal:
    axis = dim % x.ndim
    bounds = _bounds(op, axis)
    before, after = bounds[0]
    start_moves = any(other != before for other, _ in bounds)
    is_fixed = _is_fixed_place(op, start, end)
    if _keeps_all(bounds, step) and not is_fixed:
        return x
    time = x.time_along(axis)
    if not x.time and op.output.growing == [axis] and not start_moves:  # as in table[: len(x)]
        return op.lowering.times.rows_in_turn(axes.crop(x, axis, before), op.output)
    if time is None or op.clock.window:
        if len(set(bounds)) > 1:
            raise Refusal("takes a part whose size depends on the input's length")
        return axes.decimate(axes.crop(x, axis, before, after), axis, step)
    if _keeps_last_step(op, axis, bounds) and last_step.leads_to_head(op):
        return last_step.read(x)
    if is_fixed:
        raise _one_place()
    if start_moves or (before and op.skipped_sometimes):
        raise moving_start()
    if not isinstance(end, Varying) and not isinstance(start, Varying) and not op.skipped_sometimes:
        return axes.decimate(axes.crop(x, axis, before, after), axis, step)
    x = axes.decimate(axes.crop(x, axis, before), axis, step)
    return axes.with_length(x, op.measured_length(time, time.rate / step))


def _keeps_last_step(op: Operation, axis: int, bounds: list[tuple[int, int]]) -> bool:
    return bounds == [(size - 1, 0) for size in op.traced("self").sizes(axis).values()]


def _is_fixed_place(op: Operation, start: Any, end: Any) -> bool:
    """Whether a slice keeps at most so many steps, at the start or the end of the signal."""
    grows = op.traced("self").growing == [op.traced("dim") % len(op.shape)]
    stops = isinstance(end, int) and 0 <= end < _OPEN_END
    return grows and (stops or (isinstance(start, int) and start < 0))


@rule("select", linear=True, varying=True)
def select(op: Operation, x: Signal, dim: int, index: int | Varying) -> Signal:
    axis = dim % x.ndim
    last = {units: size - 1 for units, size in op.traced("self").sizes(axis).items()}
    if x.time_along(axis) and index in (-1, Varying(last)) and last_step.leads_to_head(op):
        return last_step.read(x).regroup(axis, 1)
    if x.axis == axis:
        raise _one_place()
    if isinstance(index, Varying):
        raise Refusal("picks a part that depends on the input's length", "Use a constant there.")
    return axes.narrow(x, axis, index % x.shape[axis], 1).regroup(axis, 1)


@rule("slice_scatter", linear=True, varying=True)
def write_slice(op: Operation, x: Signal, src: Signal, dim: int, step: int) -> Signal:
    axis = dim % x.ndim
    first, last = op.traced("start"), op.traced("end")
    if isinstance(first, Varying) and set(op.traced("src").sizes(axis).values()) == {0}:
        return x  # as in `x[..., length:] = 0`, where a whole signal has nothing
    starts_past_probes = x.axis == axis and isinstance(first, int) and not op.traced("src").growing
    if starts_past_probes or _is_fixed_place(op, first, last):
        raise FixedPlace("writes to a fixed part of the signal", BY_POSITION)
    bounds = _bounds(op, axis)
    start, after = bounds[0]
    if _keeps_all(bounds, step):
        return src
    if not (time := x.time_along(axis)):
        size = x.shape[axis]
        if step == 1:
            head, tail = axes.narrow(x, axis, 0, start), axes.crop(x, axis, size - after)
            return axes.concat([head, src, tail], axis)
        sources = np.arange(size)
        sources[start : size - after : step] = size + np.arange(src.shape[axis])
        both = axes.concat([x, src], axis)
        return both.like(ops.take(both.value, constant(sources), axis))
    if step != 1 or len({before for before, _ in bounds}) > 1 or not src.time:
        raise Refusal("writes to a part of the signal that is strided, or moves with its length")
    written = src.like(ops.broadcast(constant(True), src.shape))
    # Any padding at the end makes all later steps false, so one step of it is enough.
    end_padding = 1 if any(left_out for _, left_out in bounds) else 0
    mask = axes.pad(written, axis, start, end_padding)
    moved = axes.pad(src, axis, start, end_padding)
    return axes.with_length(mask.where(moved, x), time.length)


@rule("select_scatter", linear=True)
def write_row(op: Operation, x: Signal, src: Signal, dim: int, index: int) -> Signal:
    axis = dim % x.ndim
    if x.axis == axis:
        raise Refusal(
            "writes to one step in time",
            f"{BY_POSITION} In a loop, collect each turn's result in a list, and stack that.",
        )
    index %= x.shape[axis]
    row = src.regroup(axis, 0, 1)
    return axes.concat([axes.narrow(x, axis, 0, index), row, axes.crop(x, axis, index + 1)], axis)


@rule("flip", linear=True)
def flip(op: Operation, x: Signal, dims: list[int]) -> Signal:
    for axis in (dim % x.ndim for dim in dims):
        if x.axis == axis:
            raise Refusal("reverses time", WINDOWED)
        x = x.like(ops.take(x.value, constant(np.arange(x.shape[axis])[::-1]), axis))
    return x


@rule("roll", linear=True)
def roll(op: Operation, x: Signal, shifts: list[int], dims: list[int]) -> Signal:
    if not dims or any(x.axis == dim % x.ndim for dim in dims):
        raise Refusal("wraps the end of the signal round to its start", "Shift with F.pad.")
    for shift, axis in zip(shifts, (dim % x.ndim for dim in dims), strict=True):
        split = -shift % x.shape[axis]
        x = axes.concat([axes.crop(x, axis, split), axes.narrow(x, axis, 0, split)], axis)
    return x


def _as_one_index(x: Signal, given: list[tuple[int, Signal]]) -> tuple[Signal, Signal]:
    """For `x[rows, columns]`: `x` with those axes joined, and the places along the joined one."""
    first, last = given[0][0], given[-1][0]
    are_plain = all(index.value.dtype == INT and not index.time for _, index in given)
    if not are_plain or last - first >= len(given) or x.axis in range(first, last + 1):
        raise Refusal("picks steps in time, or along several axes at once")
    places = static(0)
    for axis, index in given:
        places = places * x.shape[axis] + (index < 0).where(index + x.shape[axis], index)
    return x.regroup(first, len(given), math.prod(x.shape[first : last + 1])), places


@rule("index", linear=True)
def look_up(op: Operation, x: Signal, indices: list[Signal | None]) -> Signal:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    axis, index = given[0]
    if len(given) > 1:
        x, index = _as_one_index(x, given)
    if x.axis == axis or (x.time and index.time):
        raise Refusal("picks steps in time, or along several axes at once")
    if index.value.dtype == BOOL:
        if not index.value.is_constant or index.ndim > 1:
            raise Refusal("gives a shape that depends on the data", "Use torch.where.")
        index = Signal(constant(np.flatnonzero(index.value.array)))
    value = ops.take(x.value, (index < 0).where(index + x.shape[axis], index).value, axis)
    if index.time:
        positions = op.traced("indices")[axis]
        if not positions.first.from_data and origins.counts_steps(positions):
            # A table that is read by position runs out, and the stream must stop before that.
            unused = x.shape[axis] - 1 - int(positions.first.value.max())
            op.clock.limit(index.time, positions.first.shape[index.time.axis] + unused)
        return index.like(value, axis + index.time.axis)
    time_axis = x.axis or 0
    if time_axis > axis:  # the index's axes have replaced one axis before it
        time_axis += index.ndim - 1
    return x.like(value, time_axis)


@rule("gather", linear=True)
def gather(op: Operation, x: Signal, dim: int, index: Signal) -> Signal:
    axis = dim % x.ndim
    if x.axis == axis:
        raise Refusal("picks steps in time")
    (table, picks), time = align([x, index])
    if not x.time and time and time.axis != axis:
        raise Refusal("reads a fixed table by position in time")
    # We take from the flattened table. On every other axis, an element reads its own place.
    grids = np.indices(picks.shape, sparse=True)
    strides = np.cumprod([1, *table.shape[:0:-1]])[::-1]
    rest = sum(grids[other] * strides[other] for other in range(picks.ndim) if other != axis)
    flat = reshape(table, (table.size,))
    return Signal(ops.take(flat, picks * int(strides[axis]) + constant(rest)), time)
