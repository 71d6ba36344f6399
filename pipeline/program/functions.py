"""The table of pointwise functions: what each takes, and how NumPy computes it.

A row defines its function, folds constants, and is the reference that each backend is tested on.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np


class Operands(enum.Enum):
    """What a pointwise function takes. Its operands are first cast to one of these dtypes."""

    ANY = ("bool", "int64", "float32", "float64")
    BITS = ("bool", "int64")
    NUMBERS = ("int64", "float32", "float64")
    FLOATS = ("float32", "float64")
    FLOAT32 = ("float32",)
    """For a function that backends approximate. `doubles.py` has its float64 form."""


@dataclass(frozen=True)
class PointwiseFunction:
    """One row of `POINTWISE`."""

    numpy: Callable[..., Any]
    arity: int
    operands: Operands
    gives_bool: bool = False


def _quotient(a: Any, b: Any) -> Any:
    return np.sign(a) * np.sign(b) * (abs(a) // abs(b))


POINTWISE: dict[str, PointwiseFunction] = {
    "add": PointwiseFunction(np.add, 2, Operands.NUMBERS),
    "sub": PointwiseFunction(np.subtract, 2, Operands.NUMBERS),
    "mul": PointwiseFunction(np.multiply, 2, Operands.NUMBERS),
    # A product that is never fused with the sum that follows it.
    "rounded_mul": PointwiseFunction(np.multiply, 2, Operands.NUMBERS),
    "div": PointwiseFunction(np.divide, 2, Operands.FLOATS),
    # Division of integers, rounded towards zero.
    "quotient": PointwiseFunction(_quotient, 2, Operands.NUMBERS),
    "max": PointwiseFunction(np.maximum, 2, Operands.NUMBERS),
    "min": PointwiseFunction(np.minimum, 2, Operands.NUMBERS),
    "neg": PointwiseFunction(np.negative, 1, Operands.NUMBERS),
    "abs": PointwiseFunction(np.abs, 1, Operands.NUMBERS),
    "copysign": PointwiseFunction(np.copysign, 2, Operands.FLOATS),
    "sqrt": PointwiseFunction(np.sqrt, 1, Operands.FLOATS),
    "floor": PointwiseFunction(np.floor, 1, Operands.NUMBERS),
    "round": PointwiseFunction(np.rint, 1, Operands.NUMBERS),
    "lt": PointwiseFunction(np.less, 2, Operands.NUMBERS, gives_bool=True),
    "le": PointwiseFunction(np.less_equal, 2, Operands.NUMBERS, gives_bool=True),
    "eq": PointwiseFunction(np.equal, 2, Operands.NUMBERS, gives_bool=True),
    "and": PointwiseFunction(np.bitwise_and, 2, Operands.BITS),
    "or": PointwiseFunction(np.bitwise_or, 2, Operands.BITS),
    "xor": PointwiseFunction(np.bitwise_xor, 2, Operands.BITS),
    # To the right, of integers that are not negative, by a constant.
    "shift": PointwiseFunction(np.right_shift, 2, Operands.NUMBERS),
    # Its first operand is a mask, and stays bool.
    "where": PointwiseFunction(np.where, 3, Operands.ANY),
    "exp": PointwiseFunction(np.exp, 1, Operands.FLOAT32),
    "log": PointwiseFunction(np.log, 1, Operands.FLOAT32),
    "sin": PointwiseFunction(np.sin, 1, Operands.FLOAT32),
    "cos": PointwiseFunction(np.cos, 1, Operands.FLOAT32),
    "tanh": PointwiseFunction(np.tanh, 1, Operands.FLOAT32),
    "atan": PointwiseFunction(np.arctan, 1, Operands.FLOAT32),
    "erf": PointwiseFunction(np.vectorize(math.erf, otypes=[float]), 1, Operands.FLOAT32),
    "sigmoid": PointwiseFunction(lambda x: 1 / (1 + np.exp(-x)), 1, Operands.FLOAT32),
    "pow": PointwiseFunction(np.power, 2, Operands.FLOAT32),
}


def is_approximated(function: str) -> bool:
    """Whether vector code computes it as a polynomial, and so takes many instructions."""
    return function in POINTWISE and POINTWISE[function].operands is Operands.FLOAT32
