"""Sums, statistics and norms"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hopline.compiler import axes
from hopline.compiler.operation import Operation
from hopline.compiler.refusal import WINDOWED, Refusal, Substitution
from hopline.compiler.rules.registry import rule
from hopline.compiler.signal import Signal
from hopline.compiler.tracing.portable import HALVES
from hopline.program import ops
from hopline.program.value import DOUBLE, INT, Value, cast, constant

_RUNNING = (
    "Pass running_stats=True to use the signal so far instead (the error is measured), "
    "or use a norm over each frame."
)


def _axes(op: Operation, x: Signal, dim: Any, keepdim: bool) -> list[int]:
    """The axes to reduce. Over time, that is refused, or replaced by a running statistic."""
    dims = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    over = sorted({axis % max(x.ndim, 1) for axis in dims}) if x.ndim else []
    if x.time and x.time.axis in over and not op.clock.window:
        name = op.name
        has_running_form = name in ("mean", "var", "amax", "amin") or (
            name in ("max", "min") and dim is None
        )
        if not has_running_form or x.time.outer > 1 or not (keepdim or len(over) == x.ndim):
            raise Refusal("needs the whole signal", WINDOWED)
        if not op.options.running_stats:
            raise Refusal("takes a statistic of the whole signal", _RUNNING)
        raise _running(name, over, x.time.axis)
    return over


def _running(name: str, over: list[int], time_axis: int) -> Substitution:
    others = [axis for axis in over if axis != time_axis]

    def mean_so_far(x: Tensor) -> Tensor:
        return (x.mean(others, keepdim=True) if others else x).cumsum(time_axis) / count(x)

    def count(x: Tensor) -> Tensor:
        steps = torch.arange(1, x.shape[time_axis] + 1).float()
        return steps.reshape(-1, *[1] * (x.ndim - 1 - time_axis))

    def statistic(x: Tensor, *_: Any) -> Tensor:
        if name == "mean":
            return mean_so_far(x)
        if name == "var":  # the mean is trusted more as steps arrive, so the first is not 0 / 0
            shrunk = mean_so_far(x).square() * (1 - 1 / count(x))
            return (mean_so_far(x * x) - shrunk).clamp(min=1e-12)
        sign = 1 if name.endswith("max") else -1
        x = x * sign
        return (x.amax(others, keepdim=True) if others else x).cummax(time_axis).values * sign

    return Substitution(statistic, "now uses the signal so far, not the whole of it")


def _finish(x: Signal, over: list[int], keepdim: bool) -> Signal:
    """Removes the reduced axes, unless they are to be kept."""
    if not keepdim:
        for axis in reversed(over):
            x = x.regroup(axis, 1)
    return x


def _mean(x: Signal, over: list[int], correction: float = 0) -> Signal:
    count = math.prod(x.shape[axis] for axis in over) - correction
    return x.reduce("sum", over) * (1 / count if count > 0 else math.nan)


_KINDS = {"sum": "sum", "amax": "max", "amin": "min", "any": "max", "all": "min"}


@rule(*_KINDS, linear=True)
def reduce(op: Operation, x: Signal, dim: Any = None, keepdim: bool = False) -> Signal:
    name, over = op.name, _axes(op, x, dim, keepdim)
    x = x.map("bool") if name in ("any", "all") else x
    return _finish(x.reduce(_KINDS[name], over), over, keepdim)


@rule("mean", linear=True)
def mean(op: Operation, x: Signal, dim: Any = None, keepdim: bool = False) -> Signal:
    over = _axes(op, x, dim, keepdim)
    return _finish(_mean(x, over), over, keepdim)


@rule("var")
def variance(
    op: Operation,
    x: Signal,
    dim: Any = None,
    correction: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
) -> Signal:
    over = _axes(op, x, dim, keepdim)
    centred = x - _mean(x, over)
    squares = _mean(centred * centred, over, int(unbiased) if correction is None else correction)
    return _finish(squares, over, keepdim)


@rule("max", "min", "argmax", "argmin")
def extreme(
    op: Operation, x: Signal, dim: Any = None, keepdim: bool = False, other: Any = None
) -> Any:
    name = op.name
    if other is not None:
        return x.map(name, other)
    over = _axes(op, x, dim, keepdim)
    best = x.reduce(name.removeprefix("arg"), over)
    sizes = [size if axis in over else 1 for axis, size in enumerate(x.shape)]
    places = Signal(constant(np.arange(math.prod(sizes)).reshape(sizes)))
    is_best = x.map("eq", best) | ~x.map("eq", x)  # as in torch, a NaN wins
    first = is_best.where(places, math.prod(sizes) - 1).reduce("min", over)
    values, indices = _finish(best, over, keepdim), _finish(first, over, keepdim)
    if name.startswith("arg"):
        return indices
    return values if dim is None else [values, indices]


SOFTMAXES = ("softmax", "_safe_softmax")


@rule(*SOFTMAXES)
def softmax(op: Operation, x: Signal, dim: int) -> Signal:
    """Where every score is minus infinity, the plain one gives NaN and the safe one zeros."""
    is_safe = op.name == "_safe_softmax"
    peak = x.reduce("max", [dim])
    if is_safe:
        peak = peak.map("max", float(np.finfo(x.value.dtype).min))
    weights = (x - peak).map("exp")
    total = weights.reduce("sum", [dim])
    return weights * (1 / (total.map("max", 1) if is_safe else total))


@rule("cumsum", "cumprod", "cummax", "cummin", linear=True)
def cumulative(op: Operation, x: Signal, dim: int) -> Signal:
    kind = {"cumsum": "add", "cumprod": "mul", "cummax": "max", "cummin": "min"}[op.name]
    if kind in ("add", "mul") and op.output.first.dtype in HALVES and x.axis == dim % x.ndim:
        raise Refusal(
            "accumulates in half precision, which each device rounds in its own way",
            "Call .float() before it.",
        )
    floats = x.value.dtype.kind == "f"
    # A float32 total would stop growing after a few minutes of samples.
    dtype, largest = (DOUBLE, math.inf) if floats else (INT, 2**62)
    neutral = {"add": 0, "mul": 1, "max": -largest, "min": largest}[kind]
    x = x.move_axis(dim, 0)
    start = [ops.broadcast(constant(neutral, dtype), x.shape[1:])]

    def step(state: list[Value], inputs: list[Value]) -> tuple[list[Value], list[Value]]:
        total = state[0].map(kind, cast(inputs[0], dtype))
        return [total], [total]

    if x.axis == 0:
        return axes.recur(step, start, [x])[0].move_axis(0, dim)
    _, (totals,) = ops.scan(step, start, [x.value])
    return x.like(totals).move_axis(0, dim)
