"""Complex numbers"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from hopline.compiler.operation import Operation
from hopline.compiler.rules.pointwise import atan2, power
from hopline.compiler.rules.products import matmul
from hopline.compiler.rules.reduction import reduce
from hopline.compiler.rules.registry import COMPLEX_RULES, rule
from hopline.compiler.signal import Complex, Signal, align
from hopline.program import ops


def _power(z: Complex) -> Signal:
    """The square of its magnitude."""
    return z.real * z.real + z.imag * z.imag


def _from_polar(radius: Signal, angle: Signal) -> Complex:
    return Complex(radius * angle.map("cos"), radius * angle.map("sin"))


def _reciprocal(z: Complex) -> Complex:
    return Complex(z.real / _power(z), -z.imag / _power(z))


def _unit(z: Complex) -> Complex:
    size = _power(z).sqrt()
    return Complex(*(size.map("eq", 0).where(0.0, part / size) for part in z.parts))


_UNARY: dict[str, Callable[[Complex], Signal | Complex]] = {
    "real": lambda z: z.real,
    "imag": lambda z: z.imag,
    "_conj": lambda z: Complex(z.real, -z.imag),
    "_conj_physical": lambda z: Complex(z.real, -z.imag),
    "neg": lambda z: Complex(-z.real, -z.imag),
    "abs": lambda z: _power(z).sqrt(),
    "angle": lambda z: atan2(z.imag, z.real),
    "sgn": _unit,
    "exp": lambda z: _from_polar(z.real.map("exp"), z.imag),
    "log": lambda z: Complex(_power(z).log() * 0.5, atan2(z.imag, z.real)),
    "reciprocal": _reciprocal,
}


@rule(*_UNARY, table=COMPLEX_RULES)
def unary(op: Operation, z: Complex) -> Signal | Complex:
    return _UNARY[op.name](z)


@rule("any", "all", table=COMPLEX_RULES)
def holds(op: Operation, z: Complex, dim: Any = None, keepdim: bool = False) -> Signal:
    return reduce(op, z.is_nonzero(), dim, keepdim)


@rule("complex")
def from_parts(op: Operation, real: Signal, imag: Signal) -> Complex:
    values, time = align([real, imag])
    shape = np.broadcast_shapes(*(value.shape for value in values))
    return Complex(*(Signal(ops.broadcast(value, shape), time) for value in values))


def _product(times: Callable[[Any, Any], Signal], a: Any, b: Any) -> Complex:
    """A Python number stays one, so that it takes the precision of the signal that it meets."""
    if not isinstance(b, Complex | complex):
        return Complex(times(a.real, b), times(a.imag, b))
    if not isinstance(a, Complex | complex):
        return Complex(times(a, b.real), times(a, b.imag))
    real = times(a.real, b.real) - times(a.imag, b.imag)
    imag = times(a.real, b.imag) + times(a.imag, b.real)
    return Complex(real, imag)


@rule("mul", table=COMPLEX_RULES)
def multiply(op: Operation, a: Any, other: Any) -> Complex:
    return _product(lambda x, y: x * y, a, other)


@rule("div", table=COMPLEX_RULES)
def divide(op: Operation, a: Any, other: Any) -> Complex:
    if isinstance(other, Complex | complex):
        return multiply(op, a, 1 / other if isinstance(other, complex) else _reciprocal(other))
    return _product(lambda x, y: x / y, a, other)


@rule("matmul", table=COMPLEX_RULES)
def matrix_product(op: Operation, a: Any, other: Any) -> Complex:
    return _product(matmul, a, other)


@rule("pow", table=COMPLEX_RULES)
def raise_to(op: Operation, z: Complex, exponent: Any) -> Complex:
    return _from_polar(power(_power(z), exponent * 0.5), atan2(z.imag, z.real) * exponent)
