"""The ends of a Program: inputs as signals for the rules, and the rules' results as outputs."""

from __future__ import annotations

from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from hopline.compiler import axes, last_step
from hopline.compiler.clock import Clock, Time
from hopline.compiler.dtypes import held_as
from hopline.compiler.rounding import ceil_div
from hopline.compiler.signal import Complex, Signal, parts_of
from hopline.compiler.tracing.traced_model import TracedModel
from hopline.program import ops
from hopline.program.length import Length
from hopline.program.streaming import Port, input_name
from hopline.program.value import BYTE, DType, Value, cast, reshape


class Input(NamedTuple):
    """One of the model's inputs, as the runner, the Program and the rules each see it."""

    port: Port
    value: Value
    """The Program's placeholder. Complex numbers lie in it as pairs, on one more axis."""
    signal: Signal | Complex
    """What the model's first calls get."""


class Output(NamedTuple):
    """One of the model's outputs, as the runner and the Program each see it."""

    port: Port
    value: Value

    def as_bytes(self) -> Output:
        """With 0..1 as 0..255."""
        level = self.value.float()
        bounded = (level > 0).where(level, 0).map("min", 1) * 255  # NaN becomes 0
        return Output(replace(self.port, dtype=BYTE), cast(bounded.map("round"), BYTE))


def model_input(model: TracedModel, index: int, clock: Clock, as_bytes: bool) -> Input:
    """One hop of one of the model's inputs. With `as_bytes`, its 0..1 comes in as 0..255."""
    example, axis = model.examples[index], model.axes[index]
    shape, dtype, name = tuple(example.shape), held_as(example.dtype), input_name(index)
    time = None
    if axis is not None and (steps := model.steps_per_unit[index]):
        time = Time(clock, axis, Fraction(steps), 0, Length(steps))
        shape = ops.resized(shape, axis, time.steps)
    if example.is_complex():
        pairs = ops.placeholder("input", name, (*shape, 2), dtype)
        real, imag = (reshape(ops.narrow(pairs, len(shape), part, 1), shape) for part in (0, 1))
        port = Port(shape, _complex_of(dtype), axis)
        return Input(port, pairs, Complex(Signal(real, time), Signal(imag, time)))
    if as_bytes:
        value = ops.placeholder("input", name, shape, BYTE)
        return Input(Port(shape, BYTE, axis), value, Signal(value.float() * (1 / 255), time))
    value = ops.placeholder("input", name, shape, dtype)
    return Input(Port(shape, dtype, axis), value, Signal(value, time))


def model_output(result: Any, clock: Clock) -> Output | None:
    """None for a result that does not run along time."""
    if not isinstance(result, Signal | Complex):
        return None
    parts = [axes.padding_filled(part) for part in parts_of(result)]
    if clock.window:
        parts = _one_step_a_window(parts, clock, clock.window)
    is_final = bool(clock.last_steps)
    if is_final:
        answers = last_step.time_of_answers(clock, parts[0].ndim)
        parts = [Signal(reshape(part.value, (*part.shape, 1)), answers) for part in parts]
    signal = parts[0]
    if isinstance(result, Complex):
        signal = axes.concat([part.regroup(part.ndim, 0, 1) for part in parts], signal.ndim)
    if signal.time is None or signal.time.outer > 1:
        return None
    # A step is released only once it is known to exist.
    signal = signal.delayed(signal.time.least_delay_to_see_end)
    # Zeros that the model padded the start with are released too, so they must be computed.
    time = signal.like(signal.value).time
    assert time is not None
    shape, dtype = signal.shape, signal.value.dtype
    if isinstance(result, Complex):
        shape, dtype = shape[:-1], _complex_of(dtype)
    return Output(Port(shape, dtype, time.axis, time.delay, time.length, is_final), signal.value)


def _one_step_a_window(parts: list[Signal], clock: Clock, window: int) -> list[Signal]:
    """A sliding-window model gives its whole result once a hop. Time is a new last axis."""
    length = Length().then(1, clock.hop - window, clock.hop)
    delay = ceil_div(window - clock.hop, clock.hop)
    whole = [axes.whole_window(part).value for part in parts]
    time = Time(clock, whole[0].ndim, Fraction(1, clock.hop), delay, length)
    return [Signal(reshape(value, (*value.shape, 1)), time) for value in whole]


def _complex_of(part: DType) -> DType:
    return np.result_type(part, np.complex64)
