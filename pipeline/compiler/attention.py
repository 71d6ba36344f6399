"""Tensors with two time axes. Their work waits until the masks show which pairs matter."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hopline.compiler import axes, masks
from hopline.compiler.band import Band, find_band
from hopline.compiler.dtypes import as_traced
from hopline.compiler.masks import Mask
from hopline.compiler.operation import Operation
from hopline.compiler.refusal import WINDOWED, Refusal, Substitution
from hopline.compiler.relative import SHIFTS, Unshifted, takes_table
from hopline.compiler.rules import RULES, only_moves_values, pointwise, reduction, shape
from hopline.compiler.signal import Signal
from hopline.compiler.tracing.calls import leaves, map_leaves
from hopline.compiler.tracing.portable import portable
from hopline.compiler.tracing.probes import Probed
from hopline.program import ops
from hopline.program.value import Array, reshape

_LONGEST_SEARCH = 2048  # frames to probe for a window that the shorter probes did not reach


@dataclass(frozen=True)
class Grid:
    """A mask or bias that depends on nothing but the length. It is read by value."""

    read: Callable[[int], Array]  # at a probed length


@dataclass(frozen=True)
class Pairs:
    """Scores of queries against keys. `build` gives one hop's block of them."""

    build: Callable[[Band], Signal]
    queries: tuple[Signal, ...]
    keys: tuple[Signal, ...]
    axes: tuple[int, int]  # of queries, and of keys
    masks: tuple[Mask, ...] = ()
    grids: tuple[Callable[[int], Array], ...] = ()  # (..., queries, keys)
    normalised: bool = False
    masked_by_signal: bool = False


def involves_pairs(op: Operation, args: dict[str, Any]) -> bool:
    if any(isinstance(x, Pairs | Grid | Unshifted) for x in leaves(args)):
        return True
    if op.step.first.name != "matmul" or op.clock.window:
        return False
    a, b = args.values()
    signals = isinstance(a, Signal) and isinstance(b, Signal)
    return signals and a.axis == a.ndim - 2 and b.axis == b.ndim - 1


def lower(op: Operation, args: dict[str, Any]) -> Pairs | Unshifted | Signal:
    if takes_table(op.step):
        return Unshifted.of(op, args["self"], args["other"].read)
    for unshifted in (x for x in leaves(args) if isinstance(x, Unshifted)):
        if op.step.first.name in SHIFTS:
            return unshifted.moved(op)
    args = map_leaves(_shifted, args)
    name, (first, *rest) = op.step.first.name, args.values()
    if name == "matmul" and isinstance(first, Signal) and isinstance(rest[0], Signal):
        return _scores(op, first, rest[0])
    if name == "matmul" and isinstance(first, Pairs) and isinstance(rest[0], Signal):
        return _attend(op, first, rest[0], first.axes == (len(op.shape) - 2, len(op.shape) - 1))
    if name == "matmul" and isinstance(first, Signal) and isinstance(rest[0], Pairs):
        rank = len(op.shape)
        swap = shape.swapped(first.ndim, -1, -2)
        turned = _lifted(rest[0], lambda x: x.permute(shape.swapped(x.ndim, -1, -2)))
        result = _attend(op, turned, first.permute(swap), rest[0].axes == (rank - 1, rank - 2))
        return result.permute(shape.swapped(result.ndim, -1, -2))
    if name in reduction.SOFTMAXES and isinstance(first, Pairs):
        return _softmax(op, first, args["dim"] % len(op.shape))
    lower_rule = RULES[name].lower if name in RULES else None
    reshapes = (shape.change_shape, shape.expand, shape.permute, shape.transpose)
    is_pointwise = getattr(lower_rule, "__module__", "") == pointwise.__name__
    has_pairs = any(isinstance(x, Pairs) for x in args.values())
    # A query may also meet a table by distance: times one row for each key, or picked from.
    by_distance = isinstance(first, Signal) and not has_pairs and len(op.output.growing) == 2
    if (has_pairs and (is_pointwise or lower_rule in reshapes)) or (
        by_distance and name in ("matmul", "gather")
    ):
        return _on_every_pair(op, args)
    raise Refusal("pairs every step with every other, in a way that is not attention", WINDOWED)


def _shifted(x: Any) -> Any:
    if not isinstance(x, Unshifted):
        return x
    last_two = (x.query.ndim - 2, x.query.ndim - 1)
    return Pairs(x.scores, (x.query,), (), last_two, grids=(x.distances,))


def _lifted(pairs: Pairs, change: Callable[[Signal], Signal]) -> Pairs:
    return replace(pairs, build=lambda band: change(pairs.build(band)))


def _scores(op: Operation, query: Signal, key: Signal) -> Pairs:
    query.time_along(-2), key.time_along(-1)  # each refuses an axis that holds more than time

    def build(band: Band) -> Signal:
        return Signal(ops.matmul(band.of_queries(query), band.of_keys(key)))

    return Pairs(build, (query,), (key,), (len(op.shape) - 2, len(op.shape) - 1))


def _on_every_pair(op: Operation, args: dict[str, Any]) -> Pairs:
    name, rank = op.step.first.name, len(op.shape)
    given = [x for x in args.values() if isinstance(x, Pairs)]
    growing = op.output.growing
    old_axes, normalised = given[0].axes if given else (0, 1), any(x.normalised for x in given)
    if len(growing) != 2:
        raise Refusal("joins a query's time axis with a key's", WINDOWED)
    if not normalised and any(each.masks for each in given):
        masks.refuse_reopening(name, args)
    order = args.get("dims") or (
        shape.swapped(rank, args["dim0"], args["dim1"]) if "dim0" in args else None
    )
    if order:
        query_axis, key_axis = ([axis % rank for axis in order].index(axis) for axis in old_axes)
    else:
        query_axis, key_axis = growing if old_axes[0] < old_axes[1] else growing[::-1]

    def by_pair(grid: Grid) -> Callable[[int], Array]:
        def read(units: int) -> Array:
            values = grid.read(units)
            values = values.reshape((1,) * (rank - values.ndim) + values.shape)
            return np.moveaxis(values, (query_axis, key_axis), (-2, -1))

        return read

    grids = {key: by_pair(x) for key, x in args.items() if isinstance(x, Grid)}
    moving = [x for x in args.values() if isinstance(x, Signal) and x.time]
    on_queries = [x for x in moving if (x.axis or 0) + rank - x.ndim == query_axis]

    def build(band: Band) -> Signal:
        def block(x: Any) -> Any:
            if isinstance(x, Signal) and x.time:
                return Signal(band.of_queries(x) if x in on_queries else band.of_keys(x))
            return band.built(x.build) if isinstance(x, Pairs) else x

        blocks = {key: map_leaves(block, x) for key, x in args.items()}
        for key, read in grids.items():
            order = np.argsort(
                [*(a for a in range(rank) if a not in growing), query_axis, key_axis]
            )
            blocks[key] = Signal(band.of_grid(read(band.units))).permute(order.tolist())
        sizes = {query_axis: band.queries, key_axis: band.keys}
        result = RULES[name](replace(op, block=sizes), blocks)
        return as_traced(result, op.output.first.dtype, only_moves_values(name))

    return Pairs(
        build,
        (*(x for each in given for x in each.queries), *on_queries),
        (*(x for each in given for x in each.keys), *(x for x in moving if x not in on_queries)),
        (query_axis, key_axis),
        (
            *(mask for each in given for mask in each.masks),
            *masks.mask_of(name, args, grids, normalised),
        ),
        (*(grid for each in given for grid in each.grids), *grids.values()),
        normalised,
        any(each.masked_by_signal for each in given) or masks.masks_by_signal(name, args),
    )


def _band(op: Operation, pairs: Pairs) -> Callable[[tuple[Signal, ...]], Band] | None:
    """Probes ever longer, until the masks repeat. None if the past is still to be bounded."""
    probes, options = op.lowering.probes, op.options
    while pairs.masks:
        units = probes.far if probes.far and probes.far_has_masks else probes.longest
        allowed = masks.open_pairs(pairs.masks, units)
        pattern = find_band(allowed, [grid(units) for grid in pairs.grids], units)
        if pattern.is_bounded:
            # Left whole, a long window would be cut or not by how far the probes happen to reach.
            if pattern.behind >= (options.max_context or math.inf) and not op.keeps_version_1():
                return None
            if pairs.normalised:
                masks.refuse_leaks(pairs.masks, units, pairs.masked_by_signal)
            return lambda keys: Band(pattern, pairs.queries, keys)
        limit = _LONGEST_SEARCH if pattern.sees_end else (options.max_context or _LONGEST_SEARCH)
        is_long_enough = len(allowed) > limit + (0 if pattern.sees_start else 3 * limit)
        if options.probe_steps or is_long_enough or probes.far:
            if not pattern.sees_start and not pattern.sees_end:
                raise Refusal("has a mask or bias that does not repeat along time")
            if pattern.sees_end:
                break
            return None
        probes.probe_more(2 * units)
    raise Refusal(
        "lets each step attend to the end of the signal",
        "Mask it to a window or to chunks, or run the model in a `windowed` node.",
    )


def _softmax(op: Operation, pairs: Pairs, axis: int) -> Pairs:
    if axis != pairs.axes[1]:
        raise Refusal("normalises over queries, not keys", "Compute scores as queries @ keys.mT.")
    if _band(op, pairs) is None:
        raise _limit_context(op, pairs.axes)

    def build(band: Band) -> Signal:
        scores = band.built(pairs.build)
        seen = reshape(band.keys_exist, ops.resized((1,) * scores.ndim, axis, band.keys))
        return reduction.softmax(op, Signal(seen).where(scores, -math.inf), axis)

    return replace(pairs, build=build, normalised=True)


def _limit_context(op: Operation, pair_axes: tuple[int, int]) -> Exception:
    context, sinks = op.options.max_context, op.options.sinks
    if context is None:
        return Refusal(
            "attends to the whole past, so its cache would grow without end",
            "Pass max_context= to keep that many steps, and sinks= to keep the first few too.",
        )

    is_safe = op.step.first.name == "_safe_softmax"
    softmax = torch.ops.aten._safe_softmax if is_safe else torch.softmax

    def limited(scores: Tensor, dim: int, *_: Any) -> Tensor:
        query, key = (
            torch.arange(scores.shape[axis]).reshape(-1, *[1] * (scores.ndim - 1 - axis))
            for axis in pair_axes
        )
        forgotten = (query - key >= context) & (key >= sinks)
        weights: Tensor = softmax(scores.masked_fill(forgotten, -math.inf), dim)
        return weights

    return Substitution(
        limited, f"now sees only the last {context} steps" + f" and the first {sinks}" * bool(sinks)
    )


def _attend(op: Operation, weights: Pairs, values: Signal, keys_last: bool) -> Signal:
    if not keys_last or not values.time_along(-2) or not weights.normalised:
        raise Refusal("sums over the whole signal", WINDOWED)
    make_band = _band(op, weights)
    assert make_band is not None
    band = make_band((*weights.keys, values))
    # A weight of zero does not silence a NaN, so values outside the signal are zeroed too.
    clean = band.of_keys(axes.filled_outside(values, 0))
    result = ops.matmul(band.built(weights.build).value, clean)
    return Signal(result, band.time.but(axis=result.ndim - 2))


def grid(probed: Callable[[], Probed]) -> Grid:
    def read(units: int) -> Array:
        value = probed().refs[units].value
        assert value is not None
        return portable(value).numpy()

    return Grid(read)
