"""Arithmetic, activations, casts and reductions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hopline.compiler.importers.onnx.registry import (
    OPERATORS,
    Call,
    Function,
    Integers,
    integers,
    operator,
    torch_dtype,
)


def _unary(function: Callable[[Tensor], Tensor]) -> Function:
    """torch's functions have no signature that a node could be checked against."""
    return lambda x: function(x)


def _binary(function: Callable[[Tensor, Tensor], Tensor]) -> Function:
    return lambda a, b: function(a, b)


def _of_many(function: Callable[[Tensor, Tensor], Tensor]) -> Function:
    return lambda *tensors: functools.reduce(function, tensors)


_SAME_NAME = (
    *("Abs", "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Ceil", "Cos", "Cosh", "Erf"),
    *("Exp", "Floor", "IsNaN", "Log", "Neg", "Reciprocal", "Relu", "Round", "Sigmoid", "Sign"),
    *("Sin", "Sinh", "Sqrt", "Tan", "Tanh"),
)
_UNARY: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name.lower()) for name in _SAME_NAME},
    "BitwiseNot": torch.bitwise_not,
    "HardSwish": F.hardswish,
    "Mish": F.mish,
    "Not": torch.logical_not,
    "Softplus": F.softplus,
    "Softsign": F.softsign,
}
_BINARY: dict[str, Callable[..., Tensor]] = {
    "Add": torch.add,
    "And": torch.logical_and,
    "BitwiseAnd": torch.bitwise_and,
    "BitwiseOr": torch.bitwise_or,
    "BitwiseXor": torch.bitwise_xor,
    "Equal": torch.eq,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "MatMul": torch.matmul,
    "Mul": torch.mul,
    "Or": torch.logical_or,
    "Sub": torch.sub,
    "Xor": torch.logical_xor,
}
OPERATORS |= {name: _unary(function) for name, function in _UNARY.items()}
OPERATORS |= {name: _binary(function) for name, function in _BINARY.items()}
OPERATORS |= {
    "Celu": lambda x, alpha=1.0: F.celu(x, alpha),
    "Div": lambda a, b: a / b if a.is_floating_point() else a.div(b, rounding_mode="trunc"),
    "Elu": lambda x, alpha=1.0: F.elu(x, alpha),
    "Gelu": lambda x, approximate="none": F.gelu(x, approximate=approximate),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "Identity": lambda x: x,
    "LeakyRelu": lambda x, alpha=0.01: F.leaky_relu(x, alpha),
    "Max": _of_many(torch.maximum),
    "Mean": lambda *tensors: functools.reduce(torch.add, tensors) / len(tensors),
    "Min": _of_many(torch.minimum),
    "Mod": lambda a, b, fmod=0: a.fmod(b) if fmod else a.remainder(b),
    "PRelu": lambda x, slope: torch.where(x < 0, x * slope, x),
    "Selu": lambda x, alpha=1.6732632, gamma=1.050701: gamma * F.elu(x, alpha),
    "Sum": _of_many(torch.add),
    "Swish": lambda x, alpha=1.0: x * (alpha * x).sigmoid(),
    "ThresholdedRelu": lambda x, alpha=1.0: torch.where(x > alpha, x, 0),
    "Where": lambda condition, a, b: torch.where(condition, a, b),
}


@operator("Pow")
def _power(x: Tensor, exponent: Tensor, *, call: Call) -> Tensor:
    is_number = call.node.is_constant[1] and not exponent.ndim
    return x.pow(exponent.item() if is_number else exponent).to(x.dtype)


@operator("Clip")
def _clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    return x if min is None and max is None else x.clamp(min, max)


@operator("IsInf")
def _is_infinite(x: Tensor, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return x.isinf() & torch.where(x < 0, bool(detect_negative), bool(detect_positive))


# `saturate` and `round_mode` matter only to floats of 8 bits, which `torch_dtype` refuses.
@operator("Cast")
def _cast(x: Tensor, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.to(torch_dtype(to))


@operator("CastLike")
def _cast_like(x: Tensor, like: Tensor, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.to(like.dtype)


def _along(x: Tensor, values: Tensor, axis: int) -> Tensor:
    """Shapes one value, or one for each place on `axis`, so that it broadcasts against `x`."""
    if values.numel() == 1:
        return values.reshape(())
    return values.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))


@operator("QuantizeLinear")
def _quantise(
    x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1, saturate: int = 1
) -> Tensor:
    zero = torch.zeros((), dtype=torch.uint8) if zero is None else zero
    levels = (x / _along(x, scale, axis)).round() + _along(x, zero, axis)
    limits = torch.iinfo(zero.dtype)
    return levels.clamp(limits.min, limits.max).to(zero.dtype)


@operator("DequantizeLinear")
def _dequantise(x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1) -> Tensor:
    levels = x.float() if zero is None else x.float() - _along(x, zero, axis)
    return levels * _along(x, scale, axis)


def _product(x: Tensor, axes: list[int], keepdim: bool) -> Tensor:
    for axis in sorted((axis % x.ndim for axis in axes), reverse=True):
        x = x.prod(axis, keepdim)
    return x


def _reduction(reduce: Callable[[Tensor, list[int], bool], Tensor]) -> Function:
    def function(
        x: Tensor, axes: Integers | None = None, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        over = [] if axes is None else integers(axes)
        if not over and noop_with_empty_axes:  # each element is then reduced by itself
            return reduce(x.unsqueeze(-1), [-1], False).to(x.dtype)
        return reduce(x, over or list(range(x.ndim)), bool(keepdims)).to(x.dtype)

    return function


_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "L1": lambda x, *how: x.abs().sum(*how),
    "L2": lambda x, *how: (x * x).sum(*how).sqrt(),
    "LogSum": lambda x, *how: x.sum(*how).log(),
    "LogSumExp": torch.logsumexp,
    "Max": torch.amax,
    "Mean": lambda x, *how: (x if x.is_floating_point() else x.double()).mean(*how),
    "Min": torch.amin,
    "Prod": _product,
    "Sum": torch.sum,
    "SumSquare": lambda x, *how: (x * x).sum(*how),
}
OPERATORS |= {f"Reduce{name}": _reduction(reduce) for name, reduce in _REDUCTIONS.items()}


@operator("ArgMax", "ArgMin")
def _place_of_extreme(
    x: Tensor, axis: int = 0, keepdims: int = 1, select_last_index: int = 0, *, call: Call
) -> Tensor:
    find = torch.argmax if call.node.operator == "ArgMax" else torch.argmin
    if select_last_index:
        return x.shape[axis] - 1 - find(x.flip(axis), axis, bool(keepdims))
    return find(x, axis, bool(keepdims))


@operator("CumSum")
def _cumulative_sum(x: Tensor, axis: Tensor, exclusive: int = 0, reverse: int = 0) -> Tensor:
    (along,) = integers(axis)
    x = x.flip(along) if reverse else x
    if exclusive:
        x = F.pad(x.movedim(along, -1), (1, -1)).movedim(-1, along)
    totals = x.cumsum(along).to(x.dtype)
    return totals.flip(along) if reverse else totals


@operator("Softmax", "LogSoftmax")
def _softmax(x: Tensor, axis: int | None = None, *, call: Call) -> Tensor:
    function = torch.softmax if call.node.operator == "Softmax" else torch.log_softmax
    if call.node.opset >= 13:
        return function(x, -1 if axis is None else axis)
    # Earlier opsets take all the axes from this one on together.
    first = (1 if axis is None else axis) % x.ndim
    if math.prod(x.shape[first + 1 :]) == 1:
        return function(x, first)
    return function(x.flatten(first), -1).reshape(x.shape)
