"""Hopline's own operations"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from hopline.compiler import axes
from hopline.compiler.operation import Operation
from hopline.compiler.refusal import AfterBlocker, Refusal
from hopline.compiler.rules.registry import real_and_complex_rule
from hopline.compiler.signal import Complex, Signal, numbered, parts_of, regrouped
from hopline.primitives import Solve, polar_noise
from hopline.program import ops
from hopline.program.feedback import Feedback
from hopline.program.length import Length
from hopline.program.value import FLOAT, Value, constant, reshape, with_rank


@real_and_complex_rule("scan")
def scan(op: Operation, x: list[Any], state: list[Any], time_axis: int) -> list[Any]:
    xs = [part.move_axis(time_axis, 0) for each in x for part in parts_of(each)]
    starts = [part for each in state for part in parts_of(each)]
    if any(part.time for part in starts) or len({part.axis for part in xs}) > 1 or xs[0].axis:
        raise Refusal(
            "must run along time, from a state that does not depend on the signal",
            "Check time_axis, and start from constants.",
        )
    emitted: list[Any] = []  # one turn's outputs, which show those that are complex

    def step(carried: list[Value], frames: list[Value]) -> tuple[list[Value], list[Value]]:
        given = regrouped(state + x, [Signal(value) for value in carried + frames])
        results = op.lowering.run_body(op.call, given)
        if not results:  # a call in the body was refused, and has said why
            raise AfterBlocker
        emitted[:] = results[len(state) :]
        values = [part.value for result in results for part in parts_of(result)]
        if [new.shape for new in values[: len(carried)]] != [old.shape for old in carried]:
            raise Refusal("changes the shape of its state", "Start from a state of the full shape.")
        return values[: len(carried)], values[len(carried) :]

    start = [part.value for part in starts]
    if xs[0].time:
        ys = axes.recur(step, start, xs)
    else:
        ys = [Signal(y) for y in ops.scan(step, start, [part.value for part in xs])[1]]
    return regrouped(emitted, [y.move_axis(0, time_axis) for y in ys])


@real_and_complex_rule("open_blocks")
def open_blocks(op: Operation, start: Signal | Complex, block: int, time_axis: int) -> list[Any]:
    """Placeholders, so that the network is lowered once. `close_blocks` replaces them."""
    parts = parts_of(start)
    if not (time := parts[0].time_along(time_axis)) or time.delay % block:
        raise Refusal("needs blocks that start with the signal, along time")
    time.require_multiple_of(block)
    if time.steps != block:
        raise Refusal(
            f"has blocks of {block} steps, but its network or inputs need {time.steps} at once",
            f"Set block to a multiple of {time.steps}.",
        )
    signal = [x.like(ops.placeholder("input", "", x.shape, x.value.dtype)) for x in parts]
    times = parts[0].like(ops.placeholder("input", "", (block,), FLOAT), 0)
    return [*regrouped([start], signal), times]


@real_and_complex_rule("close_blocks")
def close_blocks(
    op: Operation, predicted: Any, signal: Any, times: Signal, start: Any, solve: Solve
) -> Any:
    given, first = parts_of(signal), parts_of(start)
    delay = first[0].time.delay if first[0].time else 0
    results = [part.delayed(delay) for part in parts_of(predicted)]
    if any(not part.time or part.time.delay > delay for part in results):
        raise Refusal(
            "has a network that looks past the end of a block",
            "Make it block-causal, with blocks as long as `block`.",
        )
    feedback = Feedback([x.value for x in (*given, times)], [y.value for y in results])

    # The solver gets one value, so the parts of a complex signal lie along a new first axis.
    def stacked(parts: Iterable[Value]) -> Value:
        return ops.concat([with_rank(part, part.ndim + 1) for part in parts], 0)

    def inputs(point: Value, time: float) -> list[Value]:
        parts = [reshape(ops.narrow(point, 0, n, 1), x.shape) for n, x in enumerate(given)]
        return [*parts, constant(np.full(times.shape, time), FLOAT)]

    def at(point: Value, time: float) -> Value:
        return stacked(feedback.tried(inputs(point, time)))

    finished = inputs(solve(at, stacked(x.value for x in first)), 1.0)
    feedback.keep(finished, op.clock.updates)
    probes = op.lowering.probes
    probes.feedback_hops = max(probes.feedback_hops, feedback.hops_remembered)
    return regrouped([start], [x.like(y) for x, y in zip(first, finished, strict=False)])


@real_and_complex_rule("noise")
def noise(op: Operation, like: Signal | Complex, time_axis: int, seed: int) -> Signal | Complex:
    x = parts_of(like)[0]
    if not (time := x.time_along(time_axis)) or op.clock.window:
        raise Refusal("was given a time_axis that is not time", "Pass the axis that grows.")
    element = numbered(ops.resized(x.shape, time.axis, 1))
    radius, angle = polar_noise(x.along_time(time.positions()), element, op.clock.seed + seed)
    if isinstance(like, Signal):
        return x.like(radius * angle.map("cos"))
    return Complex(*(x.like(radius * math.sqrt(0.5) * angle.map(f)) for f in ("cos", "sin")))


@real_and_complex_rule("control")
def control(op: Operation, like: Signal | Complex, name: str, value: float) -> Signal:
    x = parts_of(like)[0]
    if not (time := x.time_along(-1)):
        raise Refusal("needs a tensor with time on its last axis", "Pass one of the node's inputs.")
    controls = op.lowering.controls
    controls.setdefault(name, (ops.placeholder("input", name, (time.steps,), FLOAT), value))
    return x.like(controls[name][0], 0)


@real_and_complex_rule("extend_to_longest")
def extend_to_longest(op: Operation, signals: list[Any]) -> list[Any]:
    parts = [part for each in signals for part in parts_of(each)]
    lengths = [part.time.length for part in parts if part.time]
    longest = Length.extreme("max", *lengths)
    if len(set(lengths)) > 1:  # any padding at the end makes all later steps zero
        parts = [axes.with_length(axes.pad(part, part.ndim - 1, 0, 1), longest) for part in parts]
    return regrouped(signals, parts)


@real_and_complex_rule("mark")
def mark(op: Operation, signal: Signal | Complex, name: str) -> Signal | Complex:
    if not parts_of(signal)[0].time_along(-1):
        raise Refusal(f"finds that '{name}' does not have time on its last axis", "Transpose it.")
    op.lowering.marks[name] = parts_of(signal)
    return signal
