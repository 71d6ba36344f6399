"""The pointwise operations, on vectors. Transcendentals are polynomials, good to about 2e-7."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from hopline.backends.cpu.assembly import SCALAR_TYPES, Function, Register, literal
from hopline.program.value import DType

_FLOAT_OPS = {
    "add": "fadd contract",
    "sub": "fsub contract",
    "mul": "fmul contract",
    "rounded_mul": "fmul",
    "div": "fdiv",
    "lt": "fcmp olt",
    "le": "fcmp ole",
    "eq": "fcmp oeq",
}
_INTEGER_OPS = {
    **{name: name for name in ("add", "sub", "mul", "and", "or", "xor")},
    "shift": "lshr",
    "lt": "icmp slt",
    "le": "icmp sle",
    "eq": "icmp eq",
}
_INTRINSICS = {"sqrt": "sqrt", "floor": "floor", "round": "roundeven", "abs": "fabs"}
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float's low bits
_LN2_HIGH = 0.693359375  # few bits, so that its products are exact
_ATAN = (
    np.polynomial.Chebyshev.interpolate(lambda u: np.arctan(u**0.5) / u**0.5, 8, (0, 1))
    .convert(kind=np.polynomial.Polynomial)
    .coef.round(12)
)
_ERFC = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)  # Hastings, 1955


class Arithmetic:
    def __init__(self, function: Function) -> None:
        self._f = function

    def __call__(self, op: str, x: Register, *others: Register | float) -> Register:
        if op == "where":
            return self._where(x, *others)
        rest = [self._like(x, other) for other in others]
        direct = _FLOAT_OPS if x.is_float else _INTEGER_OPS
        if op in direct:
            return self._f.binary(direct[op], x, rest[0])
        if op in _INTRINSICS and x.is_float:
            return self._f.intrinsic(_INTRINSICS[op], x)
        return getattr(self, f"_{op}")(x, *rest)  # type: ignore[no-any-return]

    def cast(self, x: Register, dtype: DType) -> Register:
        scalar = SCALAR_TYPES[dtype.name]
        if scalar == "i1":
            return self._f.binary("fcmp une" if x.is_float else "icmp ne", x, 0)
        if not x.is_float:
            widen = "zext" if scalar == "i64" else "sitofp" if x.scalar == "i64" else "uitofp"
            return self._f.convert(widen, x, scalar)
        op = {"i8": "fptoui", "i64": "fptosi", "float": "fptrunc", "double": "fpext"}[scalar]
        converted = self._f.convert(op, x, scalar)
        # NaN has no integer. Frozen, it is some number that later clamps can rely on.
        return self._f.emit(f"freeze {converted}", scalar, x.lanes)

    @staticmethod
    def _like(x: Register, other: Register | float) -> Register:
        return other if isinstance(other, Register) else literal(other, x.scalar, x.lanes)

    def _where(self, mask: Register, *choices: Register | float) -> Register:
        example = next(choice for choice in choices if isinstance(choice, Register))
        return self._f.select(mask, *(self._like(example, choice) for choice in choices))

    def _max(self, a: Register, b: Register) -> Register:
        return self._passing_nan(self._where(self("lt", a, b), b, a), b)

    def _min(self, a: Register, b: Register) -> Register:
        return self._passing_nan(self._where(self("lt", b, a), b, a), b)

    def _passing_nan(self, chosen: Register, b: Register) -> Register:
        """A comparison with NaN is false, which keeps a NaN in `a` but would lose one in `b`."""
        return self._where(self._f.binary("fcmp uno", b, b), b, chosen) if b.is_float else chosen

    def _widen(self, weight: Register) -> Register:
        return self._f.convert("sitofp" if weight.scalar == "i8" else "fpext", weight, "float")

    def _neg(self, x: Register) -> Register:
        return self("mul", x, -1)

    def _abs(self, x: Register) -> Register:
        return self("max", x, self._neg(x))

    def _quotient(self, a: Register, b: Register) -> Register:
        # Dividing by 0, or the lowest integer by -1, would stop the process.
        traps = self._f.binary("icmp ule", self("add", b, 1), 1)
        return self._where(
            traps, self("mul", a, b), self._f.binary("sdiv", a, self._where(traps, 1, b))
        )

    def _polynomial(self, x: Register, coefficients: Sequence[float]) -> Register:
        total = self._like(x, coefficients[-1])
        for coefficient in coefficients[-2::-1]:
            total = self("add", self("mul", total, x), coefficient)
        return total

    def _odd_polynomial(self, x: Register, coefficients: Sequence[float]) -> Register:
        return self("mul", x, self._polynomial(self("mul", x, x), coefficients))

    def _signed_like(self, magnitude: Register, x: Register) -> Register:
        return self._where(self("lt", x, 0), self._neg(magnitude), magnitude)

    def _exp(self, x: Register) -> Register:
        x = self("min", self("max", x, -88.0), 89.0)
        shifted = self("add", self("mul", x, 1 / math.log(2)), _ROUNDER + 127)
        doublings = self("sub", shifted, _ROUNDER + 127)
        for part in (_LN2_HIGH, math.log(2) - _LN2_HIGH):
            x = self("sub", x, self("mul", doublings, part))
        exponent = self._f.binary("shl", self._f.convert("bitcast", shifted, "i32"), 23)
        series = self._polynomial(x, [1 / math.factorial(n) for n in range(7)])
        return self("mul", series, self._f.convert("bitcast", exponent, "float"))

    def _log(self, x: Register) -> Register:
        f = self._f
        bits = f.convert("bitcast", x, "i32")
        doublings = f.binary("ashr", self("sub", bits, 0x3F3504F3), 23)  # the rest is near 1
        rest = f.convert("bitcast", self("sub", bits, f.binary("shl", doublings, 23)), "float")
        ratio = self("div", self("sub", rest, 1), self("add", rest, 1))
        series = self._odd_polynomial(ratio, [2 / (2 * n + 1) for n in range(5)])
        y = self("add", self("mul", f.convert("sitofp", doublings, "float"), math.log(2)), series)
        y = self._where(self("lt", x, math.inf), y, x)
        y = self._where(self("eq", x, 0), -math.inf, y)
        return self._where(self("lt", x, 0), math.nan, y)

    def _pow(self, x: Register, power: Register) -> Register:
        y = self._exp(self("mul", power, self._log(self("abs", x))))
        half = self("mul", power, 0.5)
        signed = self._where(self("eq", self("floor", half), half), y, self._neg(y))
        of_negative = self._where(self("eq", self("floor", power), power), signed, math.nan)
        return self._where(self("eq", power, 0), 1, self._where(self("lt", x, 0), of_negative, y))

    def _sigmoid(self, x: Register) -> Register:
        return self("div", self._like(x, 1), self("add", self._exp(self._neg(x)), 1))

    def _tanh(self, x: Register) -> Register:
        far = self("sub", self("mul", self._sigmoid(self("mul", x, 2)), 2), 1)
        near = self._odd_polynomial(x, (1, -1 / 3, 2 / 15, -17 / 315))
        return self._where(self("lt", self("abs", x), 0.2), near, far)

    def _sine_of_half_turns(self, x: Register, phase: float) -> Register:
        """sin(x + phase * pi). Whole turns come off in float64."""
        turns = self("add", self("mul", self._f.convert("fpext", x, "double"), 1 / math.pi), phase)
        whole = self("round", turns)
        rest = self._f.convert("fptrunc", self("mul", self("sub", turns, whole), math.pi), "float")
        y = self._odd_polynomial(rest, [(-1) ** n / math.factorial(2 * n + 1) for n in range(7)])
        half = self("mul", whole, 0.5)
        return self._where(self("eq", self("floor", half), half), y, self._neg(y))

    def _sin(self, x: Register) -> Register:
        return self._sine_of_half_turns(x, 0)

    def _cos(self, x: Register) -> Register:
        return self._sine_of_half_turns(x, 0.5)

    def _atan(self, x: Register) -> Register:
        size = self("abs", x)
        small = self("le", size, 1)
        y = self._odd_polynomial(
            self._where(small, size, self("div", self._like(x, 1), size)), list(_ATAN)
        )
        return self._signed_like(self._where(small, y, self("add", self._neg(y), math.pi / 2)), x)

    def _erf(self, x: Register) -> Register:
        size = self("abs", x)
        t = self("div", self._like(x, 1), self("add", self("mul", size, 0.3275911), 1))
        tail = self(
            "mul", self._polynomial(t, (0, *_ERFC)), self._exp(self._neg(self("mul", x, x)))
        )
        series = [2 / math.sqrt(math.pi) * c for c in (1, -1 / 3, 1 / 10, -1 / 42)]
        far = self._signed_like(self("add", self._neg(tail), 1), x)
        return self._where(self("lt", size, 0.25), self._odd_polynomial(x, series), far)
