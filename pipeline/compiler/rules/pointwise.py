"""Pointwise operations"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from hopline.compiler.operation import Operation
from hopline.compiler.rules.registry import RULES, rule
from hopline.compiler.signal import Signal
from hopline.compiler.tracing.portable import HALVES
from hopline.program.value import BOOL, DOUBLE, FLOAT, INT, constant


def is_pointwise(name: str) -> bool:
    """Whether this operation has one of the rules in this file."""
    return name in RULES and RULES[name].lower.__module__ == __name__


def _log1p(x: Signal) -> Signal:
    rounded = x + 1  # dividing by what was really added undoes the rounding
    return rounded.map("eq", 1).where(x, rounded.log() * (x / (rounded - 1)))


def _expm1(x: Signal) -> Signal:
    series = x + x * x * (x * (1 / 6) + 0.5)  # near zero, subtracting one would leave few digits
    near_zero = 1e-4 if x.value.dtype == DOUBLE else 0.03
    return (x.map("abs") < near_zero).where(series, x.map("exp") - 1)


def _asinh(x: Signal) -> Signal:
    """In this form a small result keeps its digits, and a large x is never squared."""
    size = x.map("abs")
    inverse = 1 / size
    return _log1p(size + size / (inverse + (inverse * inverse + 1).sqrt())).map("copysign", x)


def _sign(x: Signal) -> Signal:
    return (x > 0).where(1, (x < 0).where(-1, 0))


def _truncate(x: Signal) -> Signal:
    return (x < 0).where(-(-x).map("floor"), x.map("floor"))


def _operand(x: Any, other: Any) -> Signal:
    """A Python number as a signal, in the precision of the signal that it meets."""
    if isinstance(x, Signal):
        return x
    is_double = isinstance(other, Signal) and other.value.dtype == DOUBLE
    return Signal(constant(x, DOUBLE if is_double else None))


def _as_stored(op: Operation, other: Any) -> Any:
    """Before torch adds a Python number to half precision, or compares it, it rounds the number."""
    dtype = getattr(op.call.first.args["self"], "dtype", None)
    is_rounded = dtype in HALVES and isinstance(other, int | float)
    return torch.tensor(other, dtype=dtype).item() if is_rounded else other


def _divmod(a: Signal, other: Any) -> tuple[Signal, Signal]:
    """Python's `divmod`. As in torch, the remainder of floats is exact."""
    b = _operand(other, a)
    dtypes = {a.value.dtype, b.value.dtype}
    if dtypes.isdisjoint((FLOAT, DOUBLE)):
        return a // b, a - (a // b) * b
    if DOUBLE not in dtypes:
        a, b = a.float(), b.float()
    a, b = a.map("float64"), b.map("float64")
    whole = a // b
    high = b.float().map("float64")  # so few bits that its product with `whole` is exact
    rest = a - whole * high - whole * (b - high)
    rounded_up = rest * b < 0
    # Where the division rounded up to the next whole number, we take that one back.
    return whole - rounded_up, rounded_up.where(rest + b, rest)


def _fmod(a: Signal, other: Any) -> Signal:
    rest = _divmod(a.map("abs"), _operand(other, a).map("abs"))[1]
    return (a < 0).where(-rest, rest)


def atan2(y: Signal, x: Signal) -> Signal:
    negative = (y < 0) | (1 / y < 0)  # as torch does, count -0 as below the axis
    angle = y.map("eq", 0).where(0.0, (y / x.map("abs")).map("atan"))
    return ((x < 0) | (1 / x < 0)).where(negative.where(-math.pi, math.pi) - angle, angle)


def power(x: Signal, exponent: Any) -> Signal:
    """Whole and half powers from -4 to 8 become products, which are faster than `pow`."""
    if isinstance(exponent, Signal) or exponent * 2 not in range(-8, 17) or exponent == 0:
        return x.map("pow", exponent)
    if exponent < 0:
        return 1 / power(x, -exponent)
    factors = [x] * int(exponent)
    if exponent % 1:
        factors.append(x.sqrt())
    return math.prod(factors[1:], start=factors[0])


def _primitive(name: str) -> Callable[..., Signal]:
    return lambda x, *others: x.map(name, *others)


def _logical(name: str) -> Callable[..., Signal]:
    return lambda a, b: a.map("bool").map(name, b.map("bool"))


_SAME_NAME = "neg abs sqrt exp log sin cos tanh atan sigmoid erf floor"
_UNARY: dict[str, Callable[[Signal], Signal]] = {
    **{name: _primitive(name) for name in _SAME_NAME.split()},
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.sqrt(),
    "ceil": lambda x: -(-x).map("floor"),
    "trunc": _truncate,
    "sign": _sign,
    "sgn": _sign,
    "log1p": _log1p,
    "log2": lambda x: x.log() * (1 / math.log(2)),
    "log10": lambda x: x.log() * (1 / math.log(10)),
    "exp2": lambda x: (x * math.log(2)).map("exp"),
    "expm1": _expm1,
    "tan": lambda x: x.map("sin") / x.map("cos"),
    "sinh": lambda x: (x * 0.5).map("tanh") * ((x.map("exp") + (-x).map("exp")) * 0.5 + 1),
    "cosh": lambda x: (x.map("exp") + (-x).map("exp")) * 0.5,
    "asin": lambda x: (x / ((1 - x) * (1 + x)).sqrt()).map("atan"),
    "acos": lambda x: atan2(((1 - x) * (1 + x)).sqrt(), x),
    "asinh": _asinh,
    "acosh": lambda x: _asinh((x - 1).sqrt() * (x + 1).sqrt()),
    "atanh": lambda x: (_log1p(x) - _log1p(-x)) * 0.5,
    "angle": lambda x: (x < 0).where(math.pi, 0.0),
    "isnan": lambda x: ~x.map("eq", x),
    "isinf": lambda x: x.map("abs").map("eq", math.inf),
    "logical_not": lambda x: ~x.map("bool"),
    "bitwise_not": lambda x: ~x if x.value.dtype == BOOL else -1 - x,
}
_BINARY: dict[str, Callable[[Signal, Any], Signal]] = {
    **{name: _primitive(name) for name in ("lt", "le", "eq")},
    **{f"bitwise_{name}": _primitive(name) for name in ("and", "or", "xor")},
    **{f"logical_{name}": _logical(name) for name in ("and", "or", "xor")},
    "maximum": _primitive("max"),
    "minimum": _primitive("min"),
    "gt": lambda a, b: a > b,
    "ge": lambda a, b: a >= b,
    "ne": lambda a, b: ~a.map("eq", b),
    "floor_divide": lambda a, b: _divmod(a, b)[0],
    "remainder": lambda a, b: _divmod(a, b)[1],
    "fmod": _fmod,
    "copysign": _primitive("copysign"),
    "hypot": lambda a, b: (a * a + b * b).sqrt(),
    "atan2": atan2,
}


@rule(*_UNARY)
def unary(op: Operation, x: Signal) -> Signal:
    name = op.name
    if name in ("sin", "cos") and x.value.dtype == DOUBLE and op.dtype == FLOAT:
        # A rotary angle. Once whole turns are off it, float32 is enough, and costs far less.
        x = (x - (x * (1 / math.tau)).map("round") * math.tau).float()
    return _UNARY[name](x)


@rule(*_BINARY)
def binary(op: Operation, x: Any, other: Any) -> Signal:
    return _BINARY[op.name](_operand(x, other), _as_stored(op, other))


@rule("mul")
def multiply(op: Operation, x: Any, other: Any) -> Signal:
    # A product is usually fused with the sum after it, which skips one rounding. A phase that is
    # made from positions grows so large that this would be heard, so it is rounded as torch does.
    is_phase = op.dtype == FLOAT and not op.output.first.from_data
    return _operand(x, other).map("rounded_mul" if is_phase else "mul", other)


@rule("add", "sub", "rsub", linear=True)
def add(op: Operation, x: Any, other: Any, alpha: float = 1) -> Signal:
    other = _as_stored(op, other)
    if op.name == "rsub":
        x, other = other, x
    signal = _operand(x, other)
    result: Signal = signal + other * alpha if op.name == "add" else signal - other * alpha
    return result


@rule("div")
def divide(op: Operation, x: Any, other: Any, rounding_mode: str | None = None) -> Signal:
    x = _operand(x, other)
    if rounding_mode == "floor":
        return _divmod(x, other)[0]
    if rounding_mode and op.dtype == INT:
        return x.map("quotient", other)  # type: ignore[no-any-return]
    quotient: Signal = x / other
    return _truncate(quotient) if rounding_mode else quotient


@rule("pow")
def raise_to(op: Operation, x: Any, exponent: Any) -> Signal:
    x = _operand(x, exponent)
    if op.dtype == INT and (isinstance(exponent, Signal) or exponent > 8):
        return power(x.map("float64"), exponent).map("round")  # a cast would cut 7.999 to 7
    return power(x, exponent)


@rule("round")
def round_to(op: Operation, x: Signal, decimals: int = 0) -> Signal:
    return (x * 10.0**decimals).map("round") / 10.0**decimals if decimals else x.map("round")


@rule("clamp")
def clamp(op: Operation, x: Signal, min: Any = None, max: Any = None) -> Signal:
    x = x if min is None else x.map("max", min)
    return x if max is None else x.map("min", max)


@rule("where", linear=True)
def where(op: Operation, condition: Signal, self: Any, other: Any) -> Signal:
    return condition.where(self, other)


@rule("clone", "contiguous", "to", "_to_copy", "_conj", "real", linear=True)
def copy(op: Operation, x: Signal) -> Signal:
    return x  # every result is cast to the traced dtype
