"""Matrix products and convolutions as Folds. The two differ only in their strides."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from hopline.codegen.expressions import Apply, Expression, Fold, Read, broadcasting, rewrite
from hopline.program.operations import Conv
from hopline.program.quantisation import SIGNAL_PAIR
from hopline.program.value import FLOAT, Shape, Value

# A signal is worth packing if it has so many channels, so far apart, and each is used so often.
_MANY_CHANNELS, _FAR_APART, _MANY_USES = 128, 128, 256


def badly_laid_signal(value: Value, stored: Sequence[Read]) -> tuple[int, int] | None:
    """Which argument should be copied with its channels innermost, and their axis.

    Over a long hop with time innermost, each term of a sum comes from another cache line.
    """
    if stored[0].is_packable == stored[1].is_packable:
        return None
    place = 1 if stored[0].is_packable else 0
    x = value.args[place]
    axis = 1 if isinstance(value.op, Conv) else x.ndim - 1 - place
    is_spread = x.shape[axis] >= _MANY_CHANNELS and stored[place].strides[axis] >= _FAR_APART
    is_reused = value.op.multiply_adds(value.args) >= _MANY_USES * x.size
    return (place, axis) if is_spread and is_reused else None


def product(value: Value, stored: Sequence[Read]) -> Fold:
    """`stored` holds the value's arguments, which are two factors and perhaps their scales."""
    factors, extents = _placed(value, stored[:2], value.args[:2])
    if len(stored) == 2:
        floats = (x if x.dtype == FLOAT else Apply("cast", (x,), FLOAT) for x in factors)
        return Fold("sum", Apply("mul", tuple(floats), FLOAT), extents, FLOAT, value.source)
    # The axis of channels becomes one of groups, and a last axis runs through each group.
    scales, by_group = _placed(value, stored[2:], value.args[2:])
    count = extents[0] // by_group[0]

    def of_pairs(read: Read) -> Read:
        return replace(read, inner=(read.inner[0] * count, *read.inner[1:], read.inner[0]))

    def of_scales(read: Read) -> Read:
        return replace(read, inner=(*read.inner, 0))

    integer = rewrite(Apply("dot", factors, SIGNAL_PAIR), of_pairs)
    scale = rewrite(Apply("mul", scales, FLOAT), of_scales)
    body = Apply("mul", (Apply("cast", (integer,), FLOAT), scale), FLOAT)
    return Fold("sum", body, (*by_group, count), FLOAT, value.source, is_grouped=True)


def _placed(
    value: Value, stored: Sequence[Read], args: Sequence[Value]
) -> tuple[tuple[Expression, Expression], Shape]:
    """Two factors with the strides of the product's loops, and the extents that it sums over."""
    a, b = args

    def left(read: Read) -> Read:
        by = broadcasting(read.strides, a.shape)
        if not isinstance(conv := value.op, Conv):
            return replace(read, strides=(*by[:-1], 0), inner=by[-1:])
        # A sum over (channels, *taps), for each of (batch, group, output, *space).
        by_place = (s * stride for s, stride in zip(by[2:], conv.stride, strict=True))
        by_tap = (s * gap for s, gap in zip(by[2:], conv.dilation, strict=True))
        by_group = by[1] * b.shape[1]
        return replace(read, strides=(by[0], by_group, 0, *by_place), inner=(by[1], *by_tap))

    def right(read: Read) -> Read:
        by = broadcasting(read.strides, b.shape)
        if not isinstance(conv := value.op, Conv):
            return replace(read, strides=(*by[:-2], 0, by[-1]), inner=by[-2:-1])
        by_group = by[0] * (b.shape[0] // conv.groups)
        return replace(read, strides=(0, by_group, by[0], *[0] * len(by[2:])), inner=by[1:])

    extents = b.shape[1:] if isinstance(value.op, Conv) else a.shape[-1:]
    return (rewrite(stored[0], left), rewrite(stored[1], right)), extents
