"""One value in a Program, and the arithmetic on it.

Shapes are those of one slot. Every value but a constant has an implied leading slot axis.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from hopline.program import doubles

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]
DType: TypeAlias = np.dtype[Any]

BOOL, INT, FLOAT, DOUBLE = (np.dtype(name) for name in ("bool", "int64", "float32", "float64"))
BYTE = np.dtype("uint8")  # only as an input or an output, next to a cast
_WIDENING = (BOOL, INT, FLOAT, DOUBLE)


class Arithmetic:
    """Python's operators in terms of `apply`."""

    def apply(self, op: str, *operands: Any) -> Self:
        raise NotImplementedError

    def __add__(self, other: Any) -> Self:
        return self.apply("add", self, other)

    def __sub__(self, other: Any) -> Self:
        return self.apply("sub", self, other)

    def __rsub__(self, other: Any) -> Self:
        return self.apply("sub", other, self)

    def __mul__(self, other: Any) -> Self:
        return self.apply("mul", self, other)

    def __truediv__(self, other: Any) -> Self:
        return self.apply("div", self, other)

    def __rtruediv__(self, other: Any) -> Self:
        return self.apply("div", other, self)

    def __floordiv__(self, other: Any) -> Self:
        return self.apply("floordiv", self, other)

    def __neg__(self) -> Self:
        return self.apply("neg", self)

    def __lt__(self, other: Any) -> Self:
        return self.apply("lt", self, other)

    def __le__(self, other: Any) -> Self:
        return self.apply("le", self, other)

    def __gt__(self, other: Any) -> Self:
        return self.apply("lt", other, self)

    def __ge__(self, other: Any) -> Self:
        return self.apply("le", other, self)

    def __and__(self, other: Any) -> Self:
        return self.apply("and", self, other)

    def __or__(self, other: Any) -> Self:
        return self.apply("or", self, other)

    def __xor__(self, other: Any) -> Self:
        return self.apply("xor", self, other)

    def __invert__(self) -> Self:
        return self.apply("xor", self, True)

    def __rshift__(self, bits: int) -> Self:
        return self.apply("shift", self, bits)

    __radd__, __rmul__ = __add__, __mul__

    def map(self, op: str, *others: Any) -> Self:
        return self.apply(op, self, *others)

    def where(self, chosen: Any, otherwise: Any) -> Self:
        return self.apply("where", self, chosen, otherwise)

    def log(self) -> Self:
        return self.map("log")

    def sqrt(self) -> Self:
        return self.map("sqrt")

    def float(self) -> Self:
        return self.map("float32")


@dataclass(eq=False, repr=False)
class Value(Arithmetic):
    op: str
    args: tuple[Value, ...]
    shape: Shape
    dtype: DType
    attrs: dict[str, Any] = field(default_factory=dict)

    def apply(self, op: str, *operands: Any) -> Value:
        return pointwise(op, *operands)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_constant(self) -> bool:
        return self.op == "constant"

    @property
    def array(self) -> Array:
        array: Array = self.attrs["array"]
        return array

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}{list(self.shape)}>"


# Asking twice for the same value gives the same object, so shared work and weights stay shared.
_known: weakref.WeakValueDictionary[Any, Value] = weakref.WeakValueDictionary()


def make(
    op: str,
    args: tuple[Value, ...],
    shape: Shape,
    dtype: DType,
    fold: Callable[..., Any] | None = None,
    **attrs: Any,
) -> Value:
    """The value of `op`. With `fold`, constant arguments give a constant."""
    key = (op, tuple(map(id, args)), shape, dtype, tuple(attrs.items()))
    value = _known.get(key)
    if value is None:
        if fold and all(arg.is_constant for arg in args):
            with np.errstate(all="ignore"):
                array = np.asarray(fold(*(arg.array for arg in args)), dtype)
            value = Value("constant", (), shape, dtype, {"array": array})
            # The key holds the arguments' ids, which must not be reused while it stands.
            weakref.finalize(value, lambda _: None, args)
        else:
            value = Value(op, args, shape, dtype, attrs)
        _known[key] = value
    return value


def constant(data: Any, dtype: DType | None = None) -> Value:
    array = np.asarray(data)
    array = array.astype(dtype or {"b": BOOL, "f": FLOAT}.get(array.dtype.kind, INT), copy=False)
    value = Value("constant", (), array.shape, array.dtype, {"array": array})
    if array.size > 4096:
        return value
    return _known.setdefault((array.shape, array.dtype, array.tobytes()), value)


def reshape(x: Value, shape: Shape) -> Value:
    if math.prod(shape) != x.size:
        raise ValueError(f"cannot reshape {x.shape} to {shape}")
    if x.op == "reshape":
        x = x.args[0]
    if shape == x.shape:
        return x
    return make("reshape", (x,), shape, x.dtype, lambda array: array.reshape(shape))


def cast(x: Value, dtype: DType) -> Value:
    if x.dtype == dtype:
        return x
    return make("cast", (x,), x.shape, dtype, lambda array: array.astype(dtype))


_APPROXIMATED: dict[str, Callable[..., Any]] = {
    "exp": np.exp,
    "log": np.log,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "atan": np.arctan,
    "erf": np.vectorize(math.erf, otypes=[float]),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "pow": np.power,
}
_COMPARISONS: dict[str, Callable[..., Any]] = {"lt": np.less, "le": np.less_equal, "eq": np.equal}
POINTWISE: dict[str, Callable[..., Any]] = {
    **_APPROXIMATED,
    **_COMPARISONS,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "rounded_mul": np.multiply,  # never fused with the sum that follows it
    "div": np.divide,
    "quotient": lambda a, b: np.sign(a) * np.sign(b) * (abs(a) // abs(b)),  # towards zero
    "max": np.maximum,
    "min": np.minimum,
    "neg": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "round": np.rint,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shift": np.right_shift,  # of non-negative integers
    "where": np.where,
}
_IDENTITY = {"add": 0, "sub": 0, "mul": 1, "div": 1, "quotient": 1}


def _common_dtype(op: str, operands: tuple[Any, ...]) -> DType:
    dtypes = [x.dtype if isinstance(x, Value) else constant(x).dtype for x in operands]
    if op in _APPROXIMATED or op in ("div", "sqrt"):
        dtypes.append(FLOAT)
    elif op not in ("and", "or", "xor", "where"):
        dtypes.append(INT)
    return max(dtypes, key=_WIDENING.index)


def pointwise(op: str, *operands: Any) -> Value:
    """`op` with NumPy's broadcasting. A dtype's name casts to it."""
    if op in ("bool", "int64", "float32", "float64"):
        return cast(operands[0], np.dtype(op))
    if op == "floordiv":
        return _floor_divide(*operands)
    mask = [cast(operands[0], BOOL)] if op == "where" else []
    operands = operands[len(mask) :]
    dtype = _common_dtype(op, operands)
    args = [cast(x, dtype) if isinstance(x, Value) else constant(x, dtype) for x in operands]
    if dtype == DOUBLE and op in _APPROXIMATED:
        in_full: Value = doubles.FUNCTIONS[op](*args)
        return in_full
    if op in ("floor", "round") and dtype == INT:
        return args[0]
    shape = np.broadcast_shapes(*(arg.shape for arg in mask + args))
    if op in _IDENTITY and args[0].shape == shape and is_filled(args[1], _IDENTITY[op]):
        return args[0]
    ranked = tuple(reshape(x, (1,) * (len(shape) - x.ndim) + x.shape) for x in mask + args)
    return make(op, ranked, shape, BOOL if op in _COMPARISONS else dtype, POINTWISE[op])


def is_filled(x: Value, number: float) -> bool:
    return x.is_constant and bool((x.array == number).all())


def _floor_divide(a: Any, b: Any) -> Value:
    if _common_dtype("floordiv", (a, b)) != INT:
        return pointwise("div", a, b).map("floor")
    quotient = pointwise("quotient", a, b)
    rounded_up = (a - quotient * b) * b < 0
    floored: Value = quotient - rounded_up
    return floored
