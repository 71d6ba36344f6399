"""The operations that Hopline adds to PyTorch. The compiler sees each as one call."""

from __future__ import annotations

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
