"""One value in a Program, and the arithmetic on it.

Shapes are those of one slot. Every value but a constant has an implied leading slot axis.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from hopline.program import doubles
from hopline.program.functions import POINTWISE, Operands
from hopline.program.operations import (
    Cast,
    Constant,
    History,
    Input,
    Op,
    Pointwise,
    Reshape,
    State,
    resized,
)
from hopline.program.operators import Operators

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]
DType: TypeAlias = np.dtype[Any]

BOOL, INT, FLOAT, DOUBLE = (np.dtype(name) for name in ("bool", "int64", "float32", "float64"))
BYTE = np.dtype("uint8")  # only as an input or an output, next to a cast
_WIDENING = (BOOL, INT, FLOAT, DOUBLE)
CASTS = {dtype.name: dtype for dtype in _WIDENING}
_LARGEST_SHARED_CONSTANT = 4096  # elements. Comparing larger ones would cost more than it saves

_source = ContextVar("source", default="")


@contextmanager
def made_at(source: str) -> Iterator[None]:
    """Values that are made inside this remember `source`, a place in the model's code."""
    token = _source.set(source)
    try:
        yield
    finally:
        _source.reset(token)


@dataclass(eq=False, repr=False)
class Value(Operators):
    """The result of one operation. Through `args`, values form the graph that a Program runs."""

    op: Op
    args: tuple[Value, ...]
    shape: Shape
    dtype: DType
    source: str = field(default_factory=_source.get)

    @staticmethod
    def of(op: Op, *args: Value) -> Value:
        """A new value, even if an equal one exists. Most callers want `make`."""
        if isinstance(op, Constant):  # models share equal constants, so those have no source
            return Value(op, args, *op.result(args), source="")
        return Value(op, args, *op.result(args))

    def apply(self, op: str, *operands: Any) -> Value:
        return pointwise(op, *operands)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_constant(self) -> bool:
        return isinstance(self.op, Constant)

    @property
    def array(self) -> Array:
        assert isinstance(self.op, Constant)
        return self.op.array

    @property
    def name(self) -> str:
        """The name of an input, or of a piece of state."""
        assert isinstance(self.op, Input | State | History)
        return self.op.name

    @property
    def state_shape(self) -> Shape | None:
        """The shape of what it keeps between hops, or None if it keeps nothing."""
        if isinstance(self.op, History):
            return resized(self.shape, self.op.axis, self.op.steps)
        return self.shape if isinstance(self.op, State) else None

    def __repr__(self) -> str:
        return f"<{self.op.opcode} {self.dtype}{list(self.shape)}>"


def in_order(roots: Iterable[Value]) -> list[Value]:
    """Everything that `roots` need, each value after its arguments."""
    done: dict[Value, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        value, ready = stack.pop()
        if ready:
            done[value] = None
        elif value not in done:
            stack.append((value, True))
            stack.extend((arg, False) for arg in reversed(value.args))
    return list(done)


# Asking twice for the same value gives the same object, so shared work and weights stay shared.
_known: weakref.WeakValueDictionary[Any, Value] = weakref.WeakValueDictionary()
_unfolded: weakref.WeakKeyDictionary[Value, Value] = weakref.WeakKeyDictionary()


def make(op: Op, *args: Value) -> Value:
    """The value of `op` on `args`. If they are all constants, it is computed now."""
    key = (op, tuple(map(id, args)))
    value = _known.get(key)
    if value is None:
        value = _known[key] = _folded(Value.of(op, *args))
    return value


def _folded(value: Value) -> Value:
    if not all(arg.is_constant for arg in value.args):
        return value
    with np.errstate(all="ignore"):
        result = value.op.evaluate([arg.array for arg in value.args])
        if result is None:
            return value
        folded = Value.of(Constant(np.asarray(result, value.dtype)))
    # Its key in `_known` holds the arguments' ids. They must stay alive, or those could be reused.
    _unfolded[folded] = value
    return folded


def unfolded(value: Value) -> Value | None:
    """The operation on constants that this constant was computed from, in this process."""
    return _unfolded.get(value)


def constant(data: Any, dtype: DType | None = None) -> Value:
    array = np.asarray(data)
    array = array.astype(dtype or {"b": BOOL, "f": FLOAT}.get(array.dtype.kind, INT), copy=False)
    value = Value.of(Constant(array))
    if array.size > _LARGEST_SHARED_CONSTANT:
        return value
    return _known.setdefault((array.shape, array.dtype, array.tobytes()), value)


def reshape(x: Value, shape: Shape) -> Value:
    if math.prod(shape) != x.size:
        raise ValueError(f"cannot reshape {x.shape} to {shape}")
    if isinstance(x.op, Reshape):
        x = x.args[0]
    return x if shape == x.shape else make(Reshape(shape), x)


def with_rank(x: Value, rank: int) -> Value:
    """`x`, with axes of size one put in front."""
    return reshape(x, (1,) * (rank - x.ndim) + x.shape)


def cast(x: Value, dtype: DType) -> Value:
    return x if x.dtype == dtype else make(Cast(dtype), x)


# With this as its second operand, a function gives its first.
_IDENTITY = {"add": 0, "sub": 0, "mul": 1, "div": 1, "quotient": 1}


def _common_dtype(takes: Operands, operands: tuple[Any, ...]) -> DType:
    dtypes = [x.dtype if isinstance(x, Value) else constant(x).dtype for x in operands]
    narrowest = CASTS[takes.value[0]]
    return max([*dtypes, narrowest], key=_WIDENING.index)


def pointwise(op: str, *operands: Any) -> Value:
    """A function from `POINTWISE`, with NumPy's broadcasting. A dtype's name casts to it."""
    if op in CASTS:
        return cast(operands[0], CASTS[op])
    if op == "floordiv":
        return _floor_divide(*operands)
    mask = [cast(operands[0], BOOL)] if op == "where" else []
    operands = operands[len(mask) :]
    takes = POINTWISE[op].operands
    dtype = _common_dtype(takes, operands)
    args = [cast(x, dtype) if isinstance(x, Value) else constant(x, dtype) for x in operands]
    if dtype == DOUBLE and takes is Operands.FLOAT32:
        in_full: Value = doubles.FUNCTIONS[op](*args)
        return in_full
    if op in ("floor", "round") and dtype == INT:
        return args[0]
    shape = np.broadcast_shapes(*(arg.shape for arg in mask + args))
    if op in _IDENTITY and args[0].shape == shape and is_filled(args[1], _IDENTITY[op]):
        return args[0]
    return make(Pointwise(op), *(with_rank(x, len(shape)) for x in mask + args))


def is_filled(x: Value, number: float) -> bool:
    return x.is_constant and bool((x.array == number).all())


def _floor_divide(a: Any, b: Any) -> Value:
    if _common_dtype(Operands.NUMBERS, (a, b)) != INT:
        return pointwise("div", a, b).map("floor")
    quotient = pointwise("quotient", a, b)
    # Only the divisor's sign goes into the product, which could otherwise overflow.
    sign = pointwise("max", b, -1).map("min", 1)
    rounded_up = (a - quotient * b) * sign < 0
    floored: Value = quotient - rounded_up
    return floored
