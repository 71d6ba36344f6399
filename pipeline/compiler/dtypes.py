"""torch's types in a Program, which has only bool, int64, float32 and float64.

A narrower type is held in the next wider one, and each result is rounded or wrapped as torch's is.
"""

from __future__ import annotations

import math

import numpy as np
import torch

from hopline.compiler.signal import Signal
from hopline.program import ops
from hopline.program.value import BOOL, DOUBLE, FLOAT, INT, DType, Value, cast, constant


def held_as(dtype: torch.dtype) -> DType:
    """For a complex type, that of its parts."""
    if dtype in (torch.float64, torch.complex128):
        return DOUBLE
    if dtype.is_floating_point or dtype.is_complex:
        return FLOAT
    return BOOL if dtype == torch.bool else INT


def as_traced(x: Signal, dtype: torch.dtype, is_exact: bool = False) -> Signal:
    """A rule's result, with the values that a tensor of this type would hold.

    `is_exact` says that it has such values already, because the rule only moved them.
    """
    value = cast(x.value, held_as(dtype))
    if not is_exact:
        if value.dtype == INT and dtype.itemsize < INT.itemsize:
            value = _wrapped(x.value, dtype)
        elif dtype.is_floating_point and dtype.itemsize < FLOAT.itemsize:
            value = _rounded(value, dtype)
    return x if value is x.value else x.like(value)


def _wrapped(x: Value, dtype: torch.dtype) -> Value:
    """Into the range of a narrower integer, which overflows by wrapping round."""
    limits = torch.iinfo(dtype)
    wrapped = ((cast(x, INT) - limits.min) & (limits.max - limits.min)) + limits.min
    if x.dtype.kind != "f" or not dtype.is_signed:
        return wrapped
    # What a float beyond 32 bits becomes depends on the processor, so torch is asked.
    above, below, nan = torch.tensor([1e10, -1e10, math.nan]).to(dtype).tolist()
    unless_too_high = (x < -(2.0**31)).where(below, wrapped)
    return (x < 2.0**31).where(unless_too_high, (x > 0).where(above, nan))


def _rounded(x: Value, dtype: torch.dtype) -> Value:
    """To the nearest number of a narrower float, and to the even one at a tie."""
    limits = torch.finfo(dtype)
    lowest, highest = (math.floor(math.log2(n)) for n in (limits.smallest_normal, limits.max))
    # Processors may flush a spacing under float32's least normal number to zero.
    spacings = np.maximum(2.0 ** np.arange(lowest, highest + 1) * limits.eps, 2.0**-126)
    # The logarithm is off by one only next to a power of two, which either spacing rounds to.
    binade = (x.map("abs").log() * (1 / math.log(2))).map("floor")
    binade = (binade > lowest).where(binade, lowest).map("min", highest)
    spacing = ops.take(constant(spacings), binade - lowest)
    rounded = (x / spacing).map("round") * spacing
    above, below = torch.tensor([math.inf, -math.inf]).to(dtype).tolist()  # not all have infinity
    return (rounded > limits.max).where(above, (rounded < limits.min).where(below, rounded))
