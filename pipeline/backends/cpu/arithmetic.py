"""Vector code for each pointwise function. Transcendentals are polynomials, good to about 2e-7."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hopline.backends.cpu.assembly import SCALAR_TYPES, Function, Register, literal
from hopline.program.operations import QUANTISED_DTYPES
from hopline.program.operators import Operators
from hopline.program.value import DType

_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float's low bits
_LN2_HIGH = 0.693359375  # few bits, so that its products are exact
_SQRT_HALF_BITS = 0x3F3504F3
_ATAN = (
    np.polynomial.Chebyshev.interpolate(lambda u: np.arctan(u**0.5) / u**0.5, 8, (0, 1))
    .convert(kind=np.polynomial.Polynomial)
    .coef.round(12)
)
_ERFC = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)  # Hastings, 1955


@dataclass(frozen=True, eq=False)
class Vector(Operators):
    """A register in the function being written. Each operation on it appends instructions there."""

    function: Function
    register: Register

    def apply(self, op: str, *operands: Any) -> Vector:
        """Python numbers take the type of the vectors beside them."""
        numbers = operands[1:] if op == "where" else operands  # a mask has a type of its own
        example = next(x for x in numbers if isinstance(x, Vector))
        return KERNELS[op](*map(example.like, operands))

    def like(self, other: Vector | float) -> Vector:
        if isinstance(other, Vector):
            return other
        return self.holding(literal(other, self.register.scalar, self.register.lanes))

    def holding(self, register: Register) -> Vector:
        return Vector(self.function, register)

    def instruction(self, name: str, other: Vector | float) -> Vector:
        """One of LLVM's instructions that take two operands, such as `shl`."""
        return self.holding(self.function.binary(name, self.register, self.like(other).register))

    def intrinsic(self, name: str) -> Vector:
        """One of LLVM's intrinsics that take one float, such as `sqrt`."""
        return self.holding(self.function.intrinsic(name, self.register))

    def convert(self, name: str, scalar: str) -> Vector:
        """One of LLVM's conversions, such as `bitcast`, to one of its types, such as `i32`."""
        return self.holding(self.function.convert(name, self.register, scalar))


def cast(x: Vector, old: DType, new: DType) -> Vector:
    scalar = SCALAR_TYPES[new.name]
    if old.name == "uint16":  # a bfloat16, which is the upper half of a float32
        return x.convert("zext", "i32").instruction("shl", 16).convert("bitcast", scalar)
    if old.name in QUANTISED_DTYPES:
        return x.convert("fpext" if old.kind == "f" else "sitofp", scalar)
    if new.kind == "b":
        return x.instruction("fcmp une" if old.kind == "f" else "icmp ne", 0)
    if old.kind != "f":
        to_float = "sitofp" if old.kind == "i" else "uitofp"
        return x.convert("zext" if new.kind == "i" else to_float, scalar)
    name = {"i8": "fptoui", "i64": "fptosi", "float": "fptrunc", "double": "fpext"}[scalar]
    converted = x.convert(name, scalar).register
    # The integer of a NaN is undefined. `freeze` makes it some number, which can then be clamped.
    return x.holding(x.function.emit(f"freeze {converted}", scalar, converted.lanes))


def pair(low: Vector, high: Vector) -> Vector:
    """Two floats, each rounded to 16 bits, in one integer."""
    first, second = ((x + _ROUNDER).convert("bitcast", "i32") for x in (low, high))
    return (first & 0xFFFF) | second.instruction("shl", 16)


def _one_instruction(for_floats: str, for_integers: str) -> Callable[[Vector, Vector], Vector]:
    return lambda a, b: a.instruction(for_floats if a.register.is_float else for_integers, b)


def _where(mask: Vector, chosen: Vector, otherwise: Vector) -> Vector:
    return mask.holding(mask.function.select(mask.register, chosen.register, otherwise.register))


def _max(a: Vector, b: Vector) -> Vector:
    return _passing_nan((a < b).where(b, a), b)


def _min(a: Vector, b: Vector) -> Vector:
    return _passing_nan((b < a).where(b, a), b)


def _passing_nan(chosen: Vector, b: Vector) -> Vector:
    """A comparison with NaN is false, which keeps a NaN in `a` but would lose one in `b`."""
    return b.instruction("fcmp uno", b).where(b, chosen) if b.register.is_float else chosen


def _abs(x: Vector) -> Vector:
    return x.intrinsic("fabs") if x.register.is_float else _max(x, -x)


def _copysign(magnitude: Vector, sign: Vector) -> Vector:
    """A float's sign bit is also that of the integer with the same bits, so -0 is negative too."""
    bits = sign.convert("bitcast", "i32" if sign.register.scalar == "float" else "i64")
    size = _abs(magnitude)
    return (bits < 0).where(-size, size)


def _quotient(a: Vector, b: Vector) -> Vector:
    # Dividing by 0, or the lowest integer by -1, would stop the process.
    traps = (b + 1).instruction("icmp ule", 1)
    return traps.where(a * b, a.instruction("sdiv", traps.where(1, b)))


def _polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    """The constant term comes first."""
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def _odd_polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    return x * _polynomial(x * x, coefficients)


def _is_whole(x: Vector) -> Vector:
    return x.map("floor").map("eq", x)


def _negated_if_odd(y: Vector, whole: Vector) -> Vector:
    return _is_whole(whole * 0.5).where(y, -y)


def _signed_like(magnitude: Vector, x: Vector) -> Vector:
    return (x < 0).where(-magnitude, magnitude)


def _exp(x: Vector) -> Vector:
    """Whole doublings go straight into the float's exponent, and a series gives the rest.

    The largest results need 128 doublings, one more than an exponent holds. So one of them always
    goes into the series. Results under 2e-38 become zero.
    """
    x = x.map("max", -87.5).map("min", 89.0)
    shifted = x * (1 / math.log(2)) + (_ROUNDER + 126)
    doublings = shifted - (_ROUNDER + 126)
    for part in (_LN2_HIGH, math.log(2) - _LN2_HIGH):
        x = x - doublings * part
    exponent = shifted.convert("bitcast", "i32").instruction("shl", 23)
    series = _polynomial(x, [2 / math.factorial(n) for n in range(7)])
    return series * exponent.convert("bitcast", "float")


def _log(x: Vector) -> Vector:
    """The float's exponent gives whole doublings. The rest is near 1, where a series is exact."""
    bits = x.convert("bitcast", "i32")
    doublings = (bits - _SQRT_HALF_BITS).instruction("ashr", 23)
    rest = (bits - doublings.instruction("shl", 23)).convert("bitcast", "float")
    series = _odd_polynomial((rest - 1) / (rest + 1), [2 / (2 * n + 1) for n in range(5)])
    y = doublings.convert("sitofp", "float") * math.log(2) + series
    y = (x < math.inf).where(y, x)
    y = x.map("eq", 0).where(-math.inf, y)
    return (x < 0).where(math.nan, y)


def _pow(x: Vector, power: Vector) -> Vector:
    """With the special values of C's `pow`."""
    size = _abs(x)
    y = size.map("eq", 1).where(1, _exp(power * _log(size)))
    has_sign = x.convert("bitcast", "i32") < 0
    of_whole = has_sign.where(_negated_if_odd(y, power), y)
    of_fraction = ((x < 0) & (size < math.inf)).where(math.nan, y)
    return power.map("eq", 0).where(1, _is_whole(power).where(of_whole, of_fraction))


def _sigmoid(x: Vector) -> Vector:
    return 1 / (_exp(-x) + 1)


def _tanh(x: Vector) -> Vector:
    far = _sigmoid(x * 2) * 2 - 1
    near = _odd_polynomial(x, (1, -1 / 3, 2 / 15, -17 / 315))
    return (_abs(x) < 0.2).where(near, far)


def _sine(x: Vector, half_turns_ahead: float) -> Vector:
    """Whole half turns are taken off in float64, so that large angles stay exact."""
    half_turns = x.convert("fpext", "double") * (1 / math.pi) + half_turns_ahead
    whole = half_turns.map("round")
    rest = ((half_turns - whole) * math.pi).convert("fptrunc", "float")
    y = _odd_polynomial(rest, [(-1) ** n / math.factorial(2 * n + 1) for n in range(7)])
    return _negated_if_odd(y, whole)


def _atan(x: Vector) -> Vector:
    size = _abs(x)
    is_small = size <= 1
    y = _odd_polynomial(is_small.where(size, 1 / size), list(_ATAN))
    return _signed_like(is_small.where(y, -y + math.pi / 2), x)


def _erf(x: Vector) -> Vector:
    size = _abs(x)
    tail = _polynomial(1 / (size * 0.3275911 + 1), (0, *_ERFC)) * _exp(-(x * x))
    far = _signed_like(-tail + 1, x)
    series = [2 / math.sqrt(math.pi) * c for c in (1, -1 / 3, 1 / 10, -1 / 42)]
    return (size < 0.25).where(_odd_polynomial(x, series), far)


# One for each row of `POINTWISE`. With `contract`, LLVM may fuse a product and a sum.
KERNELS: dict[str, Callable[..., Vector]] = {
    "add": _one_instruction("fadd contract", "add"),
    "sub": _one_instruction("fsub contract", "sub"),
    "mul": _one_instruction("fmul contract", "mul"),
    "rounded_mul": _one_instruction("fmul", "mul"),
    "div": lambda a, b: a.instruction("fdiv", b),
    "quotient": _quotient,
    "max": _max,
    "min": _min,
    "neg": lambda x: x * -1,
    "abs": _abs,
    "copysign": _copysign,
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "floor": lambda x: x.intrinsic("floor"),
    "round": lambda x: x.intrinsic("roundeven"),
    "lt": _one_instruction("fcmp olt", "icmp slt"),
    "le": _one_instruction("fcmp ole", "icmp sle"),
    "eq": _one_instruction("fcmp oeq", "icmp eq"),
    "and": lambda a, b: a.instruction("and", b),
    "or": lambda a, b: a.instruction("or", b),
    "xor": lambda a, b: a.instruction("xor", b),
    "shift": lambda a, b: a.instruction("lshr", b),
    "where": _where,
    "exp": _exp,
    "log": _log,
    "sin": lambda x: _sine(x, 0),
    "cos": lambda x: _sine(x, 0.5),
    "tanh": _tanh,
    "atan": _atan,
    "erf": _erf,
    "sigmoid": _sigmoid,
    "pow": _pow,
}
