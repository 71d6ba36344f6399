"""Notes the operations on attention's scores, to apply them later to one hop's block."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hopline.compiler.attention import masks
from hopline.compiler.attention.band import Band
from hopline.compiler.attention.masks import Mask, Reader
from hopline.compiler.dtypes import as_traced
from hopline.compiler.operation import Operation
from hopline.compiler.refusal import WINDOWED, Refusal
from hopline.compiler.rules import RULES, only_moves_values, pointwise, shape
from hopline.compiler.signal import Signal
from hopline.compiler.tracing.calls import map_leaves
from hopline.compiler.tracing.portable import portable
from hopline.compiler.tracing.probes import ProbedCall, ProbedTensor
from hopline.program import ops
from hopline.program.value import Array

_RESHAPING = (*shape.RESHAPES, "expand", "permute", "transpose")


@dataclass(frozen=True)
class Grid:
    """A mask or a bias that depends on nothing but the length. We read it from the probes."""

    read: Callable[[int], Array]
    """Gives its values at a probed length."""


@dataclass(frozen=True)
class AttentionScores:
    """Scores of queries against keys, or the weights that a softmax made of them."""

    build: Callable[[Band], Signal]
    """Computes one hop's block of them, once the band is known."""
    queries: tuple[Signal, ...]
    """The signals that run along the queries' axis."""
    keys: tuple[Signal, ...]
    """The signals that run along the keys' axis."""
    axes: tuple[int, int]
    """The axis of queries, and that of keys."""
    masks: tuple[Mask, ...] = ()
    grids: tuple[Reader, ...] = ()
    """Every mask and bias that went into them. All must repeat along time."""
    normalised: bool = False
    """Whether the softmax has been applied."""
    masked_by_signal: bool = False
    products: tuple[ProbedCall, ...] = ()
    """The calls that multiplied queries by keys."""
    is_limited: bool = False
    """Whether `max_context` has added a mask."""


def grid(tensor: Callable[[], ProbedTensor]) -> Grid:
    """`tensor` is a function, since more probes may be taken before the grid is read."""

    def read(units: int) -> Array:
        value = tensor().by_length[units].value
        assert value is not None
        return portable(value).numpy()

    return Grid(read)


def multiplied(query: Signal, key: Signal, score_axes: tuple[int, int]) -> AttentionScores:
    # Each of these refuses an axis that holds more than time.
    query.time_along(-2)
    key.time_along(-1)

    def build(band: Band) -> Signal:
        return Signal(ops.matmul(band.of_queries(query), band.of_keys(key)))

    return AttentionScores(build, (query,), (key,), score_axes)


def treats_pairs_apart(op: Operation, args: dict[str, Any]) -> bool:
    """Whether the call gives the same for a block of the pairs as it does for all of them."""
    if any(isinstance(x, AttentionScores) for x in args.values()):
        return pointwise.is_pointwise(op.name) or op.name in _RESHAPING
    # A query may also meet a table by distance: times one row for each key, or picked from.
    first = next(iter(args.values()))
    is_lookup = op.name in ("matmul", "gather")
    return is_lookup and isinstance(first, Signal) and len(op.output.growing) == 2


def on_every_pair(op: Operation, args: dict[str, Any]) -> AttentionScores:
    """Puts off the call's ordinary rule until there is a block to apply it to."""
    rank = len(op.shape)
    given = [x for x in args.values() if isinstance(x, AttentionScores)]
    normalised = any(each.normalised for each in given)
    if len(op.output.growing) != 2:
        raise Refusal("joins a query's time axis with a key's", WINDOWED)
    if not normalised and any(each.masks for each in given):
        masks.refuse_reopening(op.name, args)
    query_axis, key_axis = _axes_after(op, args, given[0].axes if given else (0, 1))
    grids = {
        name: _with_pairs_last(x, rank, (query_axis, key_axis))
        for name, x in args.items()
        if isinstance(x, Grid)
    }
    other_axes = [axis for axis in range(rank) if axis not in op.output.growing]
    from_pairs_last = np.argsort([*other_axes, query_axis, key_axis]).tolist()
    signals = [x for x in args.values() if isinstance(x, Signal) and x.time]
    on_queries = [x for x in signals if (x.axis or 0) + rank - x.ndim == query_axis]
    on_keys = [x for x in signals if x not in on_queries]

    def build(band: Band) -> Signal:
        def block_of(x: Any) -> Any:
            if isinstance(x, Signal) and x.time:
                return Signal(band.of_queries(x) if x in on_queries else band.of_keys(x))
            return band.built(x.build) if isinstance(x, AttentionScores) else x

        blocks = {name: map_leaves(block_of, x) for name, x in args.items()}
        for name, read in grids.items():
            blocks[name] = Signal(band.of_grid(read(band.units))).permute(from_pairs_last)
        sizes = {query_axis: band.queries, key_axis: band.keys}
        result = RULES[op.name](replace(op, block=sizes), blocks)
        return as_traced(result, op.output.first.dtype, only_moves_values(op.name))

    earlier_masks = [mask for each in given for mask in each.masks]
    was_masked_by_signal = any(each.masked_by_signal for each in given)
    return AttentionScores(
        build,
        queries=(*(x for each in given for x in each.queries), *on_queries),
        keys=(*(x for each in given for x in each.keys), *on_keys),
        axes=(query_axis, key_axis),
        masks=(*earlier_masks, *masks.mask_of(op.name, args, grids, normalised)),
        grids=(*(read for each in given for read in each.grids), *grids.values()),
        normalised=normalised,
        masked_by_signal=was_masked_by_signal or masks.masks_by_signal(op.name, args),
        products=tuple(dict.fromkeys(call for each in given for call in each.products)),
        is_limited=any(each.is_limited for each in given),
    )


def _axes_after(op: Operation, args: dict[str, Any], before: tuple[int, int]) -> tuple[int, int]:
    """Where the call leaves the axes of queries and of keys. Only a permutation can swap them."""
    rank = len(op.shape)
    order = args.get("dims")
    if "dim0" in args:
        order = shape.swapped(rank, args["dim0"], args["dim1"])
    if order:
        order = [axis % rank for axis in order]
        return order.index(before[0]), order.index(before[1])
    first, second = op.output.growing
    return (first, second) if before[0] < before[1] else (second, first)


def _with_pairs_last(grid: Grid, rank: int, score_axes: tuple[int, int]) -> Reader:
    def read(units: int) -> Array:
        values = grid.read(units)
        values = values.reshape((1,) * (rank - values.ndim) + values.shape)
        return np.moveaxis(values, score_axes, (-2, -1))

    return read
