"""One hop of a tensor, and the operations that keep its place in time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from hopline.compiler.clock import Time
from hopline.compiler.refusal import WINDOWED, Refusal
from hopline.compiler.rounding import round_up
from hopline.program import ops
from hopline.program.operators import Operators
from hopline.program.value import Shape, Value, constant, pointwise, reshape


@dataclass(frozen=True, eq=False)
class Signal(Operators):
    """What rules take and give: one hop of a tensor, and its place in time.

    Operators on signals first delays them to the same positions. A signal without a `time` is
    static: a weight, or an input that has no time axis.
    """

    value: Value
    time: Time | None = None

    def apply(self, op: str, *operands: Any) -> Signal:
        values, time = align([x for x in operands if isinstance(x, Signal)])
        result = pointwise(op, *(values.pop(0) if isinstance(x, Signal) else x for x in operands))
        return Signal(result, time)

    @property
    def shape(self) -> Shape:
        return self.value.shape

    @property
    def ndim(self) -> int:
        return self.value.ndim

    @property
    def axis(self) -> int | None:
        return self.time.axis if self.time else None

    def time_along(self, axis: int) -> Time | None:
        """The signal's time if it runs along `axis`. Refuses an axis that holds more than time."""
        if not self.time or self.time.axis != axis % self.ndim:
            return None
        if self.time.outer > 1:
            raise Refusal(
                "works along an axis that joins time with another",
                "Keep time on an axis of its own here.",
            )
        return self.time

    def like(self, value: Value, axis: int | None = None) -> Signal:
        """Other values at the same positions, with time on `axis` if that has moved."""
        if self.time is None:
            return Signal(value)
        return Signal(value, self.time.but(axis=self.time.axis if axis is None else axis, blank=0))

    def rearranged(self, value: Value, axis: int) -> Signal:
        """As `like`, for values that were only moved, so that zeros are still known as such."""
        return Signal(value, self.time and self.time.but(axis=axis))

    def permute(self, order: Sequence[int]) -> Signal:
        order = [axis % self.ndim for axis in order]
        return self.rearranged(ops.transpose(self.value, order), order.index(self.axis or 0))

    def move_axis(self, source: int, target: int) -> Signal:
        return self.permute(ops.moved_order(self.ndim, source, target))

    def regroup(self, axis: int, count: int, *sizes: int) -> Signal:
        """Replaces `count` axes from `axis` on, none of them time, with axes of these sizes.

        So `regroup(1, 0, 1)` adds an axis, and `regroup(1, 1)` removes one.
        """
        shape = (*self.shape[:axis], *sizes, *self.shape[axis + count :])
        time_axis = self.axis or 0
        moved = time_axis + (len(sizes) - count if time_axis >= axis else 0)
        return self.rearranged(reshape(self.value, shape), moved)

    def with_rank(self, rank: int) -> Signal:
        """With axes of size one in front, as broadcasting adds them."""
        return self.regroup(0, 0, *[1] * (rank - self.ndim))

    def reshape_around_time(self, before: Shape, after: Shape) -> Signal:
        """To `(*before, time, *after)`. Axes that join time from the right raise its rate."""
        time = self.time
        assert time is not None
        leading = math.prod(self.shape[: time.axis]) * time.outer
        outer, remainder = divmod(leading, math.prod(before))
        if remainder:
            raise Refusal("cuts the signal into parts whose length depends on its own", WINDOWED)
        ratio = Fraction(math.prod(self.shape[time.axis + 1 :]), math.prod(after))
        time.require_multiple_of(ratio.denominator)
        # Where time is cut into frames, each hop must start with a frame.
        delay = round_up(time.delay, ratio.denominator)
        steps = int(outer * time.steps * ratio)
        value = reshape(self.delayed(delay).value, (*before, steps, *after))
        length = time.length.then(ratio.numerator, 0, ratio.denominator)
        rate, blank = time.rate * ratio, int(time.blank * ratio)
        return Signal(
            value, Time(time.clock, len(before), rate, int(delay * ratio), length, outer, blank)
        )

    def merge_axes(self, axis: int) -> Signal:
        """Join `axis` with the next."""
        if self.axis not in (axis, axis + 1):
            return self.regroup(axis, 2, self.shape[axis] * self.shape[axis + 1])
        return self.reshape_around_time(self.shape[:axis], self.shape[axis + 2 :])

    def reduce(self, kind: str, axes: Iterable[int]) -> Signal:
        axes = [axis % self.ndim for axis in axes]
        if self.axis in axes:
            raise Refusal("needs the whole signal", WINDOWED)
        return self.like(ops.reduce(kind, self.value, axes))

    def span(self, back: int, count: int) -> Value:
        """`count` steps, from `back` steps before this hop. It keeps those as state."""
        time = self.time
        assert time is not None
        axis, value = time.axis, self.value
        if time.outer > 1:
            value = reshape(value, ops.resized(self.shape, axis, time.outer, time.steps))
            axis += 1
        if value.is_constant and not time.blank:  # the same at every hop, so its past is known
            value = ops.take(value, constant(np.arange(-back, count - back) % time.steps), axis)
        else:
            if back > 0:
                value = ops.history(value, axis, back, time.clock.state_name())
            value = ops.narrow(value, axis, max(-back, 0), count)
        return reshape(value, ops.resized(self.shape, time.axis, time.outer * count))

    def delayed(self, delay: int) -> Signal:
        """The same signal, with at least this delay."""
        if self.time is None or self.time.delay >= delay:
            return self
        value = self.span(delay - self.time.delay, self.time.steps)
        return Signal(value, self.time.but(delay=delay))

    def along_time(self, values: Value) -> Value:
        """One value for each step, shaped to broadcast against this signal."""
        assert self.time is not None
        tiled = ops.broadcast(values, (self.time.outer, values.size))
        return reshape(tiled, ops.resized((1,) * self.ndim, self.time.axis, tiled.size))

    @property
    def is_uniform(self) -> bool:
        """Whether it is the same at every step, and so can take any other signal's time."""
        if self.time is None or not self.value.is_constant or self.time.blank:
            return False
        array = self.value.array
        return bool((array == array.take([0], self.time.axis)).all())


@dataclass(frozen=True, eq=False)
class Complex:
    """A complex tensor as two signals, since a Program has only real numbers."""

    real: Signal
    imag: Signal

    @staticmethod
    def of(x: Any) -> Complex:
        if isinstance(x, Complex):
            return x
        if isinstance(x, Signal):
            return Complex(x, x.like(ops.broadcast(constant(0.0), x.shape)))
        return Complex(static(complex(x).real), static(complex(x).imag))

    @property
    def parts(self) -> tuple[Signal, Signal]:
        return self.real, self.imag

    def is_nonzero(self) -> Signal:
        either: Signal = self.real.map("bool") | self.imag.map("bool")
        return either


def parts_of(x: Signal | Complex) -> tuple[Signal, ...]:
    return x.parts if isinstance(x, Complex) else (x,)


def regrouped(like: list[Any], parts: list[Signal]) -> list[Signal | Complex]:
    """Puts parts together again, as complex signals wherever `like` has one."""
    rest = iter(parts)
    return [Complex(next(rest), next(rest)) if isinstance(x, Complex) else next(rest) for x in like]


def each_part(change: Callable[[Signal], Signal], x: Any) -> Any:
    """Changes a signal, or both parts of a complex one. Anything else is returned as it is."""
    if isinstance(x, Complex):
        return Complex(change(x.real), change(x.imag))
    return change(x) if isinstance(x, Signal) else x


def as_number(x: Any) -> float | None:
    """A Python number, or the one value of a constant. None for anything else."""
    if isinstance(x, Signal) and x.value.is_constant and x.value.size == 1:
        x = x.value.array.item()
    return x if isinstance(x, int | float) else None


def numbered(shape: Sequence[int]) -> Value:
    """A constant of this shape whose elements count up from 0."""
    return constant(np.arange(math.prod(shape)).reshape(shape))


def static(data: Any) -> Signal:
    return data if isinstance(data, Signal) else Signal(constant(data))


def align(signals: Sequence[Signal], rank: int = 0) -> tuple[list[Value], Time | None]:
    """Bring signals to one rank, and delay each to the latest, so that their positions match."""
    rank = max([rank, *(x.ndim for x in signals)])
    ranked = [x.with_rank(rank) if x.ndim < rank else x for x in signals]
    # A uniform signal fits any time, so it sets the time only if there is no other.
    moving = [x for x in ranked if x.time and not x.is_uniform]
    times = [x.time for x in moving or ranked if x.time]
    if not times:
        return [x.value for x in ranked], None
    if len({time.axis for time in times}) > 1:
        raise Refusal("pairs every step with every other", WINDOWED)
    if len({(time.rate, time.outer) for time in times}) > 1:
        raise Refusal("joins signals that run at different rates")
    time = times[0].but(delay=max(time.delay for time in times), blank=0)
    if time.clock.window and any(not x.time and x.shape[time.axis] > 1 for x in ranked):
        raise Refusal("depends on the position in the window")
    return [x.delayed(time.delay).value for x in ranked], time
