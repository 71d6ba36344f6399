"""Sums, statistics and norms"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from hopline.compiler import axes, running_statistics
from hopline.compiler.operation import Operation
from hopline.compiler.refusal import Refusal
from hopline.compiler.rules.registry import rule
from hopline.compiler.signal import Signal, numbered
from hopline.compiler.tracing.portable import HALVES
from hopline.program import ops
from hopline.program.value import DOUBLE, INT, Value, cast, constant


def _axes(op: Operation, x: Signal, dim: Any, keepdim: bool) -> list[int]:
    """The axes to reduce. Over time, that is refused, or replaced by a running statistic."""
    dims = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    over = sorted({axis % max(x.ndim, 1) for axis in dims}) if x.ndim else []
    if x.time and x.time.axis in over and not op.clock.window:
        running_statistics.replace(op, x.time, over, keepdim)
    return over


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


@rule("sum", linear=True)
@rule("amax", "amin", "any", "all")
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
    places = Signal(numbered(sizes))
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


@rule("cumsum", linear=True)
@rule("cumprod", "cummax", "cummin")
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
