"""Stores weights in 16 bits where that loses nothing.

Many published models were trained or saved in float16 or bfloat16, and only widened to float32.
Their products then give the same bits from half the memory traffic.
"""

from __future__ import annotations

import functools
from dataclasses import replace

import numpy as np

from hopline.program.operations import Constant
from hopline.program.passes import rewritten
from hopline.program.program import Program
from hopline.program.quantisation import weight_of
from hopline.program.value import FLOAT, Array, Value

_LEAST_SIZE = 2**16  # elements. Fewer are read as fast as they could be widened
_MOST_USES = 8  # of each weight in a hop. With more, a product is bound by arithmetic


def with_half_weights(program: Program, has_float16: bool) -> Program:
    """`has_float16` says whether the CPU can widen that type. Any can widen bfloat16."""

    @functools.cache
    def halved(weight: Value) -> Value:
        # A small sample rules out ordinary weights at next to no cost.
        sample = weight.array[(slice(4),) * weight.ndim]
        for form in (_as_bfloat16, _as_float16) if has_float16 else (_as_bfloat16,):
            if form(sample) is not None and (stored := form(weight.array)) is not None:
                is_uniform = stored.min() == stored.max()  # then code holds it as one number
                return weight if is_uniform else Value.of(Constant(stored))
        return weight

    def change(product: Value) -> Value:
        if (found := weight_of(product)) is None:
            return product
        weight, work = product.args[found[0]], product.op.multiply_adds(product.args)
        if weight.dtype != FLOAT or weight.size < _LEAST_SIZE or work > _MOST_USES * weight.size:
            return product
        return replace(product, args=tuple(halved(x) if x is weight else x for x in product.args))

    return rewritten(program, change)


def _as_bfloat16(weight: Array) -> Array | None:
    """NumPy lacks that type, so this gives its bits, which are the upper half of a float32's."""
    bits = weight.view(np.uint32)
    return None if bits.astype(np.uint16).any() else (bits >> 16).astype(np.uint16)


def _as_float16(weight: Array) -> Array | None:
    with np.errstate(over="ignore"):
        stored = weight.astype(np.float16)
    return stored if np.array_equal(stored, weight) else None
