"""Turns a model's weights into a Program's constants."""

from __future__ import annotations

import numpy as np
from torch import Tensor

from hopline.compiler.dtypes import held_as
from hopline.compiler.signal import Complex, Signal
from hopline.compiler.tracing.calls import Ref
from hopline.compiler.tracing.portable import portable
from hopline.program.value import constant

_LEAST_BORROWED = 2**16  # values. Smaller constants are shared between all Programs, by content


class Constants:
    """Converts each weight once, however often the model is lowered.

    With `borrows`, large ones are not copied, which halves the memory that a large model needs.
    """

    def __init__(self, borrows: bool) -> None:
        self._borrows = borrows
        self._known: dict[Ref, Signal | Complex] = {}

    def of(self, weight: Ref) -> Signal | Complex:
        if weight not in self._known:
            assert weight.value is not None
            borrows = self._borrows and weight.value.numel() >= _LEAST_BORROWED
            self._known[weight] = as_constant(weight.value, borrows)
        return self._known[weight]


def as_constant(tensor: Tensor, borrows: bool = False) -> Signal | Complex:
    array = np.array(portable(tensor).resolve_conj().resolve_neg().numpy(), copy=not borrows)
    dtype = held_as(tensor.dtype)
    real = Signal(constant(array.real, dtype))
    return Complex(real, Signal(constant(array.imag, dtype))) if tensor.is_complex() else real
