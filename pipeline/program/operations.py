"""The table of operations: everything that a Program can be made of.

Each operation is a class whose fields are its settings. It says what type its result has, what it
requires of its arguments, and how NumPy computes it. `Op` is the union of them all. Each backend
takes an `Op` apart with `match`, so mypy names the backends that lack a newly added one.

The pointwise functions share one class, and have a row each in the table in `functions.py`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

import numpy as np

from hopline.program.functions import POINTWISE, Operands

if TYPE_CHECKING:
    from hopline.program.value import Array, DType, Shape, Value

Args: TypeAlias = "tuple[Value, ...]"
TensorType: TypeAlias = "tuple[Shape, DType]"


REDUCTIONS: dict[str, Callable[..., Any]] = {"sum": np.sum, "max": np.max, "min": np.min}
# Only for the constant factor of a product. A uint16 holds the bits of a bfloat16.
QUANTISED_DTYPES = ("int8", "float16", "uint16")


class Malformed(Exception):
    """An operation was given arguments that it does not take."""


def require(condition: bool, requirement: str) -> None:
    if not condition:
        raise Malformed(requirement)


def resized(shape: Shape, axis: int, *sizes: int) -> Shape:
    """`shape` with one axis replaced by any number of others."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def types_of(values: Sequence[Value]) -> list[TensorType]:
    return [(value.shape, value.dtype) for value in values]


class BaseOp:
    """What each operation says about itself. Shapes are those of one slot."""

    arity: ClassVar[int | None] = 1
    """How many arguments it takes, or None if `check` decides."""
    computes: ClassVar[bool] = True
    """False if it only names data, or is a view of it."""

    @property
    def opcode(self) -> str:
        """Its name in a printed Program."""
        return type(self).__name__.lower()

    def result(self, args: Args) -> TensorType:
        raise NotImplementedError

    def check(self, args: Args) -> None:
        """Raises `Malformed` unless backends can run it on these arguments."""

    def evaluate(self, arrays: Sequence[Array]) -> Any:
        """Its result for constant arguments, or None if that is left to the running Program."""
        return None

    def multiply_adds(self, args: Args) -> int:
        return 0


@dataclass(frozen=True, eq=False)
class Constant(BaseOp):
    """A weight or another fixed array. It is the same for all slots."""

    array: Array = field(repr=False)
    may_be_replaced: bool = field(default=False, repr=False)
    """By new weights, so that generated code must read even a single number from memory."""
    arity = 0
    computes = False

    def result(self, args: Args) -> TensorType:
        return self.array.shape, self.array.dtype


@dataclass(frozen=True)
class _Placeholder(BaseOp):
    name: str
    shape: Shape = field(repr=False)
    dtype: DType = field(repr=False)
    arity = 0
    computes = False

    def result(self, args: Args) -> TensorType:
        return self.shape, self.dtype


class Input(_Placeholder):
    """An array that the caller writes before each hop."""


class State(_Placeholder):
    """What the previous hop left, through `Program.updates`. It is zero when a stream starts."""


class Parameter(_Placeholder):
    """What one turn of a scan is given: a carried value or a frame."""


@dataclass(frozen=True)
class Pointwise(BaseOp):
    """A function from `POINTWISE`. Its arguments have one rank, and axes of size one broadcast."""

    function: str = field(repr=False)
    arity = None

    @property
    def opcode(self) -> str:
        return self.function

    def result(self, args: Args) -> TensorType:
        dtype = np.dtype(bool) if POINTWISE[self.function].gives_bool else args[-1].dtype
        return np.broadcast_shapes(*(arg.shape for arg in args)), dtype

    def check(self, args: Args) -> None:
        require(self.function in POINTWISE, "it must have a row in POINTWISE")
        function = POINTWISE[self.function]
        require(len(args) == function.arity, f"it takes {function.arity} arguments")
        require(len({arg.ndim for arg in args}) == 1, "its arguments must have one rank")
        if self.function == "where":
            require(args[0].dtype == bool, "its mask must be bool")
            args = args[1:]
        require(len({arg.dtype for arg in args}) == 1, "its operands must have one dtype")
        allowed = function.operands.value
        require(args[0].dtype.name in allowed, f"it takes {' or '.join(allowed)}")

    def evaluate(self, arrays: Sequence[Array]) -> Any:
        return POINTWISE[self.function].numpy(*arrays)


@dataclass(frozen=True)
class Cast(BaseOp):
    dtype: DType = field(repr=False)

    def result(self, args: Args) -> TensorType:
        return args[0].shape, self.dtype

    def check(self, args: Args) -> None:
        require(args[0].dtype != self.dtype, "it must change the dtype")

    def evaluate(self, arrays: Sequence[Array]) -> Any:
        return arrays[0].astype(self.dtype)


@dataclass(frozen=True)
class Reshape(BaseOp):
    shape: Shape = field(repr=False)
    computes = False

    def result(self, args: Args) -> TensorType:
        return self.shape, args[0].dtype

    def check(self, args: Args) -> None:
        require(math.prod(self.shape) == args[0].size, "it must keep the number of elements")

    def evaluate(self, arrays: Sequence[Array]) -> Any:
        return arrays[0].reshape(self.shape)


@dataclass(frozen=True)
class Transpose(BaseOp):
    order: tuple[int, ...]
    computes = False

    def result(self, args: Args) -> TensorType:
        return tuple(args[0].shape[axis] for axis in self.order), args[0].dtype

    def check(self, args: Args) -> None:
        require(sorted(self.order) == list(range(args[0].ndim)), "it must name each axis once")

    def evaluate(self, arrays: Sequence[Array]) -> Any:
        return arrays[0].transpose(self.order)


@dataclass(frozen=True)
class Slice(BaseOp):
    """`count` elements along an axis, from `start` on and `stride` apart."""

    axis: int
    start: int
    count: int
    stride: int
    computes = False

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + self.count * self.stride, self.stride)

    def result(self, args: Args) -> TensorType:
        return resized(args[0].shape, self.axis, self.count), args[0].dtype

    def check(self, args: Args) -> None:
        _require_axes(args[0], self.axis)
        require(self.stride > 0 and self.count >= 0, "it must run forwards")
        last = self.start + (self.count - 1) * self.stride
        is_inside = self.start >= 0 and last < args[0].shape[self.axis]
        require(is_inside or not self.count, "it must stay inside its argument")

    def evaluate(self, arrays: Sequence[Array]) -> Any:
        return arrays[0][(slice(None),) * self.axis + (self.span,)]


@dataclass(frozen=True)
class Broadcast(BaseOp):
    shape: Shape = field(repr=False)
    computes = False

    def result(self, args: Args) -> TensorType:
        return self.shape, args[0].dtype

    def check(self, args: Args) -> None:
        require(args[0].ndim == len(self.shape), "it must keep the rank")
        sizes = zip(args[0].shape, self.shape, strict=True)
        require(all(old in (1, new) for old, new in sizes), "only axes of size one can grow")

    def evaluate(self, arrays: Sequence[Array]) -> Any:
        return np.broadcast_to(arrays[0], self.shape)


@dataclass(frozen=True)
class Concat(BaseOp):
    axis: int
    arity = None

    def result(self, args: Args) -> TensorType:
        size = sum(part.shape[self.axis] for part in args)
        return resized(args[0].shape, self.axis, size), args[0].dtype

    def check(self, args: Args) -> None:
        _require_axes(args[0], self.axis)
        others = {(resized(part.shape, self.axis), part.dtype) for part in args}
        require(len(others) == 1, "its parts must agree in dtype and on their other axes")

    def evaluate(self, arrays: Sequence[Array]) -> Any:
        return np.concatenate(arrays, self.axis)


@dataclass(frozen=True)
class Take(BaseOp):
    """The rows of a table at some indices, which must lie inside it."""

    arity = 2

    def result(self, args: Args) -> TensorType:
        table, index = args
        return index.shape + table.shape[1:], table.dtype

    def check(self, args: Args) -> None:
        table, index = args
        _require_axes(table, 0)
        require(index.dtype.name == "int64", "its indices must be int64")

    def evaluate(self, arrays: Sequence[Array]) -> Any:
        table, index = arrays
        return table[index]


@dataclass(frozen=True)
class Reduce(BaseOp):
    """One of `REDUCTIONS`. The axes stay, at size one."""

    kind: str
    axes: tuple[int, ...]

    def result(self, args: Args) -> TensorType:
        sizes = enumerate(args[0].shape)
        return tuple(1 if axis in self.axes else size for axis, size in sizes), args[0].dtype

    def check(self, args: Args) -> None:
        _require_axes(args[0], *self.axes)
        require(self.kind in REDUCTIONS, "its kind must be in REDUCTIONS")
        require(args[0].dtype.name in Operands.NUMBERS.value, "it takes numbers")

    def evaluate(self, arrays: Sequence[Array]) -> Any:
        return REDUCTIONS[self.kind](arrays[0], self.axes, keepdims=True)


@dataclass(frozen=True)
class Matmul(BaseOp):
    """Of matrices, or of stacks of them that broadcast. An `exact` one always keeps float32."""

    exact: bool = False
    arity = 2

    def result(self, args: Args) -> TensorType:
        a, b = args
        stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        return (*stack, a.shape[-2], b.shape[-1]), np.dtype("float32")

    def check(self, args: Args) -> None:
        a, b = args
        _require_factors(args)
        require(a.ndim == b.ndim >= 2, "its arguments must have one rank, of two or more")
        require(a.shape[-1] == b.shape[-2], "the axes that it sums over must have one size")

    def evaluate(self, arrays: Sequence[Array]) -> Any:
        return np.matmul(arrays[0], arrays[1])

    def multiply_adds(self, args: Args) -> int:
        return math.prod(self.result(args)[0]) * args[0].shape[-1]


@dataclass(frozen=True)
class Conv(BaseOp):
    """Without padding, of (batch, channels, *space) and (outputs, channels / groups, *taps)."""

    stride: Shape
    dilation: Shape
    groups: int
    arity = 2

    def result(self, args: Args) -> TensorType:
        x, weight = args
        axes = zip(x.shape[2:], weight.shape[2:], self.stride, self.dilation, strict=True)
        space = ((size - (taps - 1) * gap - 1) // stride + 1 for size, taps, stride, gap in axes)
        return (x.shape[0], weight.shape[0], *space), np.dtype("float32")

    def check(self, args: Args) -> None:
        x, weight = args
        _require_factors(args)
        require(3 <= x.ndim == weight.ndim <= 5, "it works in one to three dimensions")
        require(x.shape[1] == weight.shape[1] * self.groups, "its weights must fit its channels")
        require(weight.shape[0] % self.groups == 0, "its groups must have equally many outputs")

    def multiply_adds(self, args: Args) -> int:
        return math.prod(self.result(args)[0]) * math.prod(args[1].shape[1:])


@dataclass(frozen=True)
class History(BaseOp):
    """Its argument, after the `steps` steps that came before it. Those are state."""

    axis: int
    steps: int
    # Two equal histories of one value are one piece of state, which keeps the first name.
    name: str = field(compare=False)

    def result(self, args: Args) -> TensorType:
        (x,) = args
        return resized(x.shape, self.axis, self.steps + x.shape[self.axis]), x.dtype

    def check(self, args: Args) -> None:
        _require_axes(args[0], self.axis)
        require(self.steps > 0, "it must keep at least one step")


@dataclass(frozen=True, eq=False)
class Body:
    """One turn of a scan. `values` may also read values from outside it."""

    values: Args  # first, so that pickling never recurses deeply
    carried: Args  # the parameters that hold what the previous turn left
    frames: Args  # the parameters that hold this turn's row of each sequence
    updated: Args  # what the next turn gets as `carried`
    emitted: Args  # this turn's row of each result


@dataclass(frozen=True, eq=False)
class Scan(BaseOp):
    """A loop. Its arguments are the first carried values, the sequences, and whatever else the
    body reads. It is no tensor itself: each `Result` picks one from it.
    """

    body: Body = field(repr=False)
    count: int
    arity = None
    computes = False  # its body does

    @property
    def results(self) -> list[TensorType]:
        """The last carried values, and then the emitted sequences."""
        sequences = [((self.count, *row.shape), row.dtype) for row in self.body.emitted]
        return types_of(self.body.carried) + sequences

    def result(self, args: Args) -> TensorType:
        return (), np.dtype("float32")

    def check(self, args: Args) -> None:
        carried = types_of(self.body.carried)
        sequences = [((self.count, *row.shape), row.dtype) for row in self.body.frames]
        given = types_of(args[: len(carried) + len(sequences)])
        require(given == carried + sequences, "its arguments must fit its body's parameters")
        require(types_of(self.body.updated) == carried, "what it carries must keep its type")


@dataclass(frozen=True)
class Result(BaseOp):
    """One of a scan's `results`."""

    index: int
    computes = False

    def result(self, args: Args) -> TensorType:
        if not isinstance(scan := args[0].op, Scan):
            raise Malformed("its argument must be a scan")
        return scan.results[self.index]


@dataclass(frozen=True)
class Torch(BaseOp):
    """An operator that has no rule. Only the torch backend runs it, on one slot at a time."""

    operator: str
    call: Callable[..., Any] = field(repr=False)
    shape: Shape = field(repr=False)
    dtype: DType = field(repr=False)
    arity = None

    def result(self, args: Args) -> TensorType:
        return self.shape, self.dtype


Op: TypeAlias = (
    Constant
    | Input
    | State
    | Parameter
    | Pointwise
    | Cast
    | Reshape
    | Transpose
    | Slice
    | Broadcast
    | Concat
    | Take
    | Reduce
    | Matmul
    | Conv
    | History
    | Scan
    | Result
    | Torch
)


def _require_axes(x: Value, *axes: int) -> None:
    require(all(0 <= axis < x.ndim for axis in axes), "it names an axis that its argument lacks")


def _require_factors(factors: Args) -> None:
    for factor in factors:
        is_quantised = factor.is_constant and factor.dtype.name in QUANTISED_DTYPES
        require(factor.dtype.name == "float32" or is_quantised, "it multiplies float32")
