"""Interpolation and adaptive pooling"""

from __future__ import annotations

import functools
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from hopline.compiler import axes
from hopline.compiler.operation import Operation
from hopline.compiler.refusal import WINDOWED, Refusal
from hopline.compiler.rules.products import matmul
from hopline.compiler.rules.registry import rule
from hopline.compiler.signal import Signal
from hopline.program import ops
from hopline.program.value import DOUBLE, FLOAT, DType, constant

_MODES = {
    **{f"upsample_nearest{rank}d": "nearest" for rank in "123"},
    **{f"_upsample_nearest_exact{rank}d": "nearest-exact" for rank in "123"},
    **dict.fromkeys(("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"), "linear"),
}


def _floats_for(x: Signal) -> DType:
    return DOUBLE if x.value.dtype == DOUBLE else FLOAT


def _linear_map(x: Signal, axis: int, apply: Callable[[torch.Tensor], torch.Tensor]) -> Signal:
    """Any linear operation along an axis that is not time, read off from its unit responses."""
    unit_steps = torch.from_numpy(np.eye(x.shape[axis], dtype=_floats_for(x)))
    matrix = apply(unit_steps[None])[0].numpy()
    if np.array_equal(matrix, unit_steps.numpy()):
        return x
    if ((matrix != 0).sum(0) > 2).any():
        product = matmul(x.move_axis(axis, -1), Signal(constant(matrix, matrix.dtype)))
        return product.move_axis(-1, axis)
    # Each output mixes two inputs at most, so two look-ups cost less than the matrix.
    terms = []
    for rows in np.argsort(-abs(matrix), axis=0)[:2]:
        weights = matrix[rows, np.arange(len(rows))].reshape(-1, *[1] * (x.ndim - 1 - axis))
        if weights.any():
            picked = ops.take(x.value, constant(rows), axis)
            terms.append(x.like(picked * constant(weights, matrix.dtype)))
    return sum(terms[1:], terms[0])


def _in_time(op: Operation, x: Signal, axis: int, mode: str, align_corners: bool) -> Signal:
    before, after = op.traced("input").sizes(axis), op.output.sizes(axis)
    factors = {Fraction(after[units], before[units]) for units in before}
    factor = factors.pop()
    if factor == 1 and not factors:
        return x
    if factors or factor.denominator > 1 or align_corners:
        raise Refusal(
            "stretches time by a factor that is not a fixed whole number",
            "Use a whole scale_factor, without align_corners.",
        )
    x = x.regroup(axis + 1, 0, 1)
    if mode != "linear":
        copies = ops.broadcast(x.value, ops.resized(x.shape, axis + 1, int(factor)))
        return x.like(copies).merge_axes(axis)
    # Each step gives `factor` new ones, each a blend of it and its two neighbours.
    offsets = (np.arange(int(factor)) + 0.5) / int(factor) - 0.5
    weights = np.stack([-offsets, 1 - abs(offsets), offsets]).clip(min=0)
    around = axes.unfold(axes.replicate(x.regroup(axis + 1, 1), axis, 1, 1), axis, 3, 1)
    blended = matmul(around, Signal(constant(weights, _floats_for(x))))
    return blended.move_axis(-1, axis + 1).merge_axes(axis)


@rule(*_MODES, linear=True, varying=True)
def interpolate(
    op: Operation, x: Signal, scale_factors: Any = None, align_corners: bool = False
) -> Signal:
    mode = _MODES[op.name]
    for axis in range(2, x.ndim):
        if x.time_along(axis):
            x = _in_time(op, x, axis, mode, align_corners)
            continue
        stretch = functools.partial(
            F.interpolate,
            size=None if scale_factors else op.shape[axis],
            scale_factor=scale_factors[axis - 2] if scale_factors else None,
            mode=mode,
            align_corners=align_corners or None,
        )
        x = _linear_map(x, axis, stretch)
    return x


@rule(*(f"adaptive_avg_pool{rank}d" for rank in "123"), linear=True, varying=True)
def adaptive_average(op: Operation, x: Signal, output_size: list[Any]) -> Signal:
    for axis in range(x.ndim - len(output_size), x.ndim):
        if x.axis != axis:
            x = _linear_map(x, axis, torch.nn.AdaptiveAvgPool1d(op.shape[axis]))
        elif op.traced("self").sizes(axis) != op.output.sizes(axis):
            raise Refusal("averages over the whole signal", WINDOWED)
    return x
