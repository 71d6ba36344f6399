"""Python loops over time"""

from __future__ import annotations

import functools
import itertools
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from hopline.compiler import axes
from hopline.compiler.clock import Time
from hopline.compiler.operation import Operation
from hopline.compiler.refusal import AfterBlocker, Refusal, needs_last_state
from hopline.compiler.rules.registry import real_and_complex_rule, rule
from hopline.compiler.short_turn import ShortTurn
from hopline.compiler.signal import Complex, Signal, each_part, parts_of, regrouped
from hopline.compiler.tracing.loops.body import LOOP, Body, Layout
from hopline.compiler.tracing.loops.refusals import ALIKE, BOUNDED
from hopline.compiler.tracing.loops.rolling import LAST_STATE
from hopline.compiler.tracing.loops.turns import Window
from hopline.program import ops
from hopline.program.value import Value, constant, reshape


@real_and_complex_rule(LOOP)
def loop(
    op: Operation, sources: list[Any], starts: list[Any], others: list[Any], layout: Layout
) -> list[Any]:
    """One `scan`, whose every turn runs all phases and keeps the results of the one that is due."""
    if any(part.time for x in starts + others for part in parts_of(x)):
        raise Refusal("reads the whole signal in each turn", BOUNDED)
    bodies = [call.body for call in op.call.by_length.values() if isinstance(call.body, Body)]
    ends_short = any(body.has_short_turn for body in bodies)
    windows = _all_windows(op, sources, layout, ends_short)
    parts = [part for window in windows for part in parts_of(window)]
    times = [part.time for part in parts if part.time]
    if len({time.rate for time in times}) > 1:
        raise Refusal("moves along its signals at different speeds", ALIKE)
    time = max(times, key=lambda each: each.delay)
    blocks: list[Any] = []  # what one turn adds to each join, which shows those that are complex

    def step(carried: list[Value], frames: list[Value]) -> tuple[list[Value], list[Value]]:
        *read, turn = frames
        given = regrouped(starts + windows, [Signal(value) for value in carried + read])
        short_turn = _short_turn(bodies, sources, layout, turn)
        results = op.lowering.run_body(op.call, given, short_turn)
        states, blocks[:] = _due(results, given[: len(starts)], layout, Signal(turn))
        return _values(states), _values(blocks)

    stacked = axes.recur(step, _values(starts), [*parts, Signal(time.positions(), time)])
    source = next(part.time for x in sources for part in parts_of(x) if part.time)
    return [
        _joined(replace(op, output_index=index), each, layout, source)
        for index, each in enumerate(regrouped(blocks, stacked))
    ]


@rule(LAST_STATE)
def last_state(op: Operation, _: None) -> list[Any]:
    """A stream has no last turn, so it gives nothing for this."""
    sizes = [ref.shape for _, ref in sorted(op.output.by_length.items())]
    if all(a < b for a, b in itertools.pairwise(sizes)):  # it is spread over all steps
        raise needs_last_state()
    return []


def _values(tensors: list[Any]) -> list[Value]:
    return [part.value for tensor in tensors for part in parts_of(tensor)]


def _all_windows(op: Operation, sources: list[Any], layout: Layout, ends_short: bool) -> list[Any]:
    """Each with one step for each turn, on a new first axis."""
    found: dict[Window, Any] = {}
    tables = []
    for window in layout.windows:
        source = sources[window.source]
        axis, stride = layout.axes[window.source], layout.strides[window.source]
        if parts_of(source)[0].time_along(axis):
            cut = functools.partial(_windows, window, stride, ends_short)
            found[window] = each_part(cut, source)
        elif parts_of(source)[0].time:
            raise Refusal("reads the whole signal in each turn", BOUNDED)
        else:
            tables.append(window)
    if not found:
        raise Refusal("runs along no signal", ALIKE)
    time = parts_of(next(iter(found.values())))[0].time
    assert time is not None
    for window in tables:
        look_up = functools.partial(_rows, window, layout, time)
        found[window] = each_part(look_up, sources[window.source])
    return [found[window] for window in layout.windows]


def _windows(window: Window, stride: int, ends_short: bool, x: Signal) -> Signal:
    assert x.time is not None
    axis = x.time.axis
    x = axes.pad(x, axis, -window.offset, window.size - 1 if ends_short else 0)
    # A window that lies wholly in the past would otherwise come before the input does.
    x = axes.unfold(x.delayed(stride - window.size), axis, window.size, stride).move_axis(axis, 0)
    return x.move_axis(-1, axis + 1) if window.keeps_axis else x.regroup(x.ndim - 1, 1)


def _rows(window: Window, layout: Layout, turns: Time, table: Signal) -> Signal:
    """From a tensor of a fixed size. A signal that outlasts it fails, as it does offline."""
    axis, stride = layout.axes[window.source], layout.strides[window.source]
    turns.clock.limit(turns, (table.shape[axis] - window.offset - window.size) // stride + 1)
    rows = turns.positions() * stride + window.offset
    if window.keeps_axis:
        rows = reshape(rows, (turns.steps, 1)) + constant(np.arange(window.size))
    return Signal(ops.move_axis(ops.take(table.value, rows, axis), axis, 0), turns)


def _short_turn(bodies: list[Body], sources: list[Any], layout: Layout, turn: Value) -> ShortTurn:
    def steps_missing(window: Window) -> Value:
        time = parts_of(sources[window.source])[0].time
        end = turn * layout.strides[window.source] + window.offset + window.size
        return (end - time.end).map("max", 0) if time else constant(0)

    return ShortTurn(
        {
            tensor: {axis: steps_missing(layout.windows[index]) for axis, index in short_axes}
            for body in bodies
            for tensor, short_axes in body.shortened.items()
        }
    )


def _due(
    results: list[Any], old: list[Any], layout: Layout, turn: Signal
) -> tuple[list[Any], list[Any]]:
    """The next states and the blocks, each from the phase that this turn is in."""
    if not results:  # a call in the body was refused, and has said why
        raise AfterBlocker
    rest = list(results)
    states = list(old)
    blocks: dict[int, Any] = {}
    for number, phase in reversed(list(enumerate(layout.phases))):
        is_typical = number == len(layout.phases) - 1
        is_due = turn >= number if is_typical else turn.map("eq", number)
        for index in reversed(phase.joins):
            block = rest.pop()
            if not is_typical:
                block = _filled_up(block, blocks[index], layout.join_axes[index])
                block = _chosen(is_due, block, blocks[index])
            blocks[index] = block
        for index in reversed(phase.states):
            new = rest.pop()
            states[index] = _chosen(is_due, new, states[index]) if number or not is_typical else new
    return states, [blocks[index] for index in sorted(blocks)]


def _filled_up(block: Any, typical: Any, axis: int) -> Any:
    """The first block may be shorter. What is put before it is skipped again after the loop."""
    steps = parts_of(typical)[0].shape[axis]
    return each_part(lambda part: axes.pad(part, axis, steps - part.shape[axis], 0), block)


def _chosen(condition: Signal, new: Any, old: Any) -> Any:
    if isinstance(new, Complex):
        return Complex(condition.where(new.real, old.real), condition.where(new.imag, old.imag))
    return condition.where(new, old)


def _joined(op: Operation, blocks: Any, layout: Layout, source: Time) -> Any:
    axis, skipped = layout.join_axes[op.output_index], layout.skipped[op.output_index]
    y = each_part(lambda x: axes.crop(x.move_axis(0, axis).merge_axes(axis), axis, skipped), blocks)
    time = parts_of(y)[0].time
    assert time is not None
    # Mostly it follows a source step for step. If not, its length grows in jumps, turn by turn.
    ratio: Fraction = time.rate / source.rate
    units, size = min(op.output.sizes(axis).items())
    length = source.length.then(ratio.numerator, size - ratio.numerator * source.length(units))
    stride = max(layout.strides)
    fits = all(length(units) == size for units, size in op.output.sizes(axis).items())
    if not (fits if stride == 1 else op.surely_has(length, source.rate, axis, stride)):
        op.lowering.times.add(time)
        length = op.measured_length(time)
    return each_part(lambda part: axes.with_length(part, length), y)
