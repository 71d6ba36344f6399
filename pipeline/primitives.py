"""The operations that Hopline adds to PyTorch. The compiler sees each as one call."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function


def _as_tuple(value: Any) -> tuple[Tensor, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]], state: Any, x: Any, time_axis: int = -1
) -> Any:
    """Run `state, y_t = step(state, x_t)` along time and return every `y_t`, stacked.

    `state`, `x` and `y_t` are each a tensor or a tuple of tensors. `x_t` has no time axis.
    """
    inputs = _as_tuple(x)
    if has_torch_function(inputs):
        return handle_torch_function(scan, inputs, step=step, state=state, x=x, time_axis=time_axis)
    outputs = []
    for frames in zip(*(item.unbind(time_axis) for item in inputs), strict=True):
        state, y = step(state, frames[0] if isinstance(x, Tensor) else frames)
        outputs.append(y)
    if isinstance(outputs[0], Tensor):
        return torch.stack(outputs, time_axis)
    return tuple(torch.stack(column, time_axis) for column in zip(*outputs, strict=True))


def noise(like: Tensor, time_axis: int = -1, seed: int = 0) -> Tensor:
    """Gaussian noise of unit variance, shaped as `like`, that depends only on seed and position.

    Every chunking and backend draws the same values. Complex noise has variance 1/2 per part.
    """
    if has_torch_function((like,)):
        return handle_torch_function(noise, (like,), like=like, time_axis=time_axis, seed=seed)
    *frame, steps = like.movedim(time_axis, -1).shape
    element = torch.arange(math.prod(frame), device=like.device).reshape(*frame, 1)
    position = torch.arange(steps, device=like.device)
    radius, angle = polar_noise(position, element, seed)
    if like.is_complex():
        values = torch.polar(radius * math.sqrt(0.5), angle)
    else:
        values = radius * angle.cos()
    return values.movedim(-1, time_axis).to(like.dtype)


def control(like: Tensor, name: str, value: float) -> Tensor:
    """A live parameter: one value for each step on the last axis of `like`. Offline, `value`."""
    if has_torch_function((like,)):
        return handle_torch_function(control, (like,), like=like, name=name, value=value)
    return torch.full(like.shape[-1:], value, device=like.device)


def extend_to_longest(signals: list[Tensor]) -> list[Tensor]:
    """Pad the last axes with zeros to one length: what a graph does where branches join."""
    if has_torch_function(signals):
        return handle_torch_function(extend_to_longest, signals, signals=signals)
    steps = max(signal.shape[-1] for signal in signals)
    return [torch.nn.functional.pad(signal, (0, steps - signal.shape[-1])) for signal in signals]


def mark(signal: Tensor, name: str) -> Tensor:
    """A copy of `signal`, whose rate and delay the compiler reports under `name`."""
    if has_torch_function((signal,)):
        return handle_torch_function(mark, (signal,), signal=signal, name=name)
    return signal.clone()


Predict = Callable[[Tensor, Tensor], Tensor]
Solve = Callable[[Callable[[Any, float], Any], Any], Any]


def in_blocks(predict: Predict, solve: Solve, start: Tensor, block: int, time_axis: int) -> Tensor:
    """Solves for one block of steps after another, each with the finished ones before it.

    `predict(signal, times)` must be block-causal. `times` has a value for each step: 1 where the
    signal is finished. `solve(at, first)` takes a block to its end, by calling `at(point, time)`.
    It may only add and scale, since the compiler calls it on its own values. Copies must be equal.
    """
    if stand_ins := open_blocks(start, block, time_axis):
        return close_blocks(call_network(predict, *stand_ins), *stand_ins, start, solve)
    positions = torch.arange(start.shape[time_axis], device=start.device)

    def with_next_block(signal: Tensor, first: int) -> Tensor:
        end = min(first + block, len(positions))

        def holding(point: Tensor) -> Tensor:
            return signal.slice_scatter(point, time_axis, first, end)

        def at(point: Tensor, time: float) -> Tensor:
            times = torch.where(positions < first, 1.0, time)
            return call_network(predict, holding(point), times).narrow(
                time_axis, first, end - first
            )

        return holding(solve(at, signal.narrow(time_axis, first, end - first)))

    return functools.reduce(with_next_block, range(0, len(positions), block), start)


def call_network(predict: Predict, signal: Tensor, times: Tensor) -> Tensor:
    """The tracer looks no further up the stack than here, so every call is the same to it."""
    return predict(signal, times)


def open_blocks(start: Tensor, block: int, time_axis: int) -> tuple[Tensor, Tensor] | None:
    """Offline, None. A trace gets stand-ins for the signal and its times, for a single call."""
    if has_torch_function((start,)):
        return handle_torch_function(
            open_blocks, (start,), start=start, block=block, time_axis=time_axis
        )
    return None


def close_blocks(
    predicted: Tensor, signal: Tensor, times: Tensor, start: Tensor, solve: Solve
) -> Tensor:
    """Only in a trace. It marks the end of that call, which the compiler then feeds back."""
    if has_torch_function((predicted,)):
        given = {"predicted": predicted, "signal": signal, "times": times, "start": start}
        return handle_torch_function(close_blocks, (predicted,), **given, solve=solve)
    return predicted.clone()


_LOW_31 = 0x7FFFFFFF


def _scramble(bits: Any) -> Any:
    # 31-bit words keep every product inside int64, which all backends compute exactly.
    for multiplier in (0x2C1B3C6D, 0x297A2D39):
        bits = ((bits ^ (bits >> 15)) * multiplier) & _LOW_31
    return bits ^ (bits >> 15)


def polar_noise(position: Any, element: Any, seed: Any) -> tuple[Any, Any]:
    """Box-Muller radius and angle. Takes tensors, or the compiler's symbolic stand-ins."""
    key = _scramble((seed + 0x1234567) & _LOW_31) ^ ((position >> 31) & _LOW_31)
    key = _scramble(_scramble(key) ^ (position & _LOW_31))
    first = _scramble((key + element * 0x3779B1) & _LOW_31)
    second = _scramble(first ^ 0x55555555)
    uniform = ((first >> 8).float() + 0.5) * 2.0**-23
    return (uniform.log() * -2.0).sqrt(), (second >> 8).float() * (math.tau * 2.0**-23)
