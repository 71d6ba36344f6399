"""Attention, whose scores have two time axes: one of queries and one of keys.

No hop can hold all the scores. So we only note each operation on them, until the softmax shows,
by its masks, the band of keys that a query can see. The operations are then applied to one hop's
queries against those keys.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hopline.compiler import axes, masks, sinks
from hopline.compiler.band import Band, Pattern, find_pattern, whole_pattern
from hopline.compiler.dtypes import as_traced
from hopline.compiler.masks import Mask, Reader
from hopline.compiler.operation import Operation
from hopline.compiler.refusal import WINDOWED, Refusal, Substitution
from hopline.compiler.relative import SHIFTS, Unshifted, takes_table
from hopline.compiler.rounding import round_up
from hopline.compiler.rules import RULES, only_moves_values, pointwise, reduction, shape
from hopline.compiler.signal import Signal
from hopline.compiler.tracing.calls import leaves, map_leaves
from hopline.compiler.tracing.far_probes import Growth
from hopline.compiler.tracing.portable import portable
from hopline.compiler.tracing.probes import ModelFailed, ProbedCall, ProbedTensor
from hopline.program import ops
from hopline.program.value import Array, reshape

_LONGEST_SEARCH = 2048  # frames to probe for a window that the shorter probes did not reach
_FIRST_SEARCH = 512  # a trace costs the same at any length, so we try a long one at once
_ROWS_TO_SPARE = 8  # beyond a window, to show that it repeats
_LIMIT_CONTEXT = "Pass max_context= to keep that many steps, and sinks= to keep the first few too."
_RESHAPING_RULES = (shape.change_shape, shape.expand, shape.permute, shape.transpose)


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


def involves_scores(op: Operation, args: dict[str, Any]) -> bool:
    """Whether the call takes or makes a tensor with two time axes."""
    if any(isinstance(x, AttentionScores | Grid | Unshifted) for x in leaves(args)):
        return True
    if op.name != "matmul" or op.clock.window:
        return False
    a, b = args.values()
    are_signals = isinstance(a, Signal) and isinstance(b, Signal)
    return are_signals and a.axis == a.ndim - 2 and b.axis == b.ndim - 1


def lower(op: Operation, args: dict[str, Any]) -> AttentionScores | Unshifted | Signal:
    """The rule for every call that `involves_scores`."""
    if takes_table(op.call):
        return Unshifted.of(op, args["self"], args["other"].read)
    unshifted = [x for x in leaves(args) if isinstance(x, Unshifted)]
    if unshifted and op.name in SHIFTS:
        return unshifted[0].moved(op)
    args = map_leaves(_as_scores, args)
    first, *rest = args.values()
    if op.name == "matmul":
        last_two = (len(op.shape) - 2, len(op.shape) - 1)
        match first, rest[0]:
            case Signal() as query, Signal() as key:
                return replace(_scores(query, key, last_two), products=(op.call,))
            case AttentionScores() as weights, Signal() as values:
                return _attend(op, weights, values, keys_last=weights.axes == last_two)
            case Signal() as values, AttentionScores() as weights:
                # values @ weights is the transpose of weights.mT @ values.mT.
                turned = replace(weights, build=lambda band: _transposed(weights.build(band)))
                keys_last = weights.axes == last_two[::-1]
                return _transposed(_attend(op, turned, _transposed(values), keys_last))
    if op.name in reduction.SOFTMAXES and isinstance(first, AttentionScores):
        return _softmax(op, first, args["dim"] % len(op.shape))
    if not _treats_pairs_apart(op, args):
        raise Refusal("pairs every step with every other, in a way that is not attention", WINDOWED)
    return _on_every_pair(op, args)


def _as_scores(x: Any) -> Any:
    """Relative scores that reach anything but a part of the shift have been shifted in full."""
    if not isinstance(x, Unshifted):
        return x
    last_two = (x.query.ndim - 2, x.query.ndim - 1)
    return AttentionScores(x.scores, (x.query,), (), last_two, grids=(x.distances,))


def _transposed(x: Signal) -> Signal:
    return x.permute(shape.swapped(x.ndim, -1, -2))


def _scores(query: Signal, key: Signal, score_axes: tuple[int, int]) -> AttentionScores:
    # Each of these refuses an axis that holds more than time.
    query.time_along(-2)
    key.time_along(-1)

    def build(band: Band) -> Signal:
        return Signal(ops.matmul(band.of_queries(query), band.of_keys(key)))

    return AttentionScores(build, (query,), (key,), score_axes)


def _treats_pairs_apart(op: Operation, args: dict[str, Any]) -> bool:
    """Whether the call gives the same for a block of the pairs as it does for all of them."""
    if any(isinstance(x, AttentionScores) for x in args.values()):
        rule = RULES.get(op.name)
        if rule is None:
            return False
        return rule.lower.__module__ == pointwise.__name__ or rule.lower in _RESHAPING_RULES
    # A query may also meet a table by distance: times one row for each key, or picked from.
    first = next(iter(args.values()))
    is_lookup = op.name in ("matmul", "gather")
    return is_lookup and isinstance(first, Signal) and len(op.output.growing) == 2


def _on_every_pair(op: Operation, args: dict[str, Any]) -> AttentionScores:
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


def _bounded_pattern(op: Operation, scores: AttentionScores) -> Pattern | None:
    """Which keys a query sees. We take ever longer probes, until the masks repeat.

    None if queries see too far into the past, so that `max_context` has to bound them.
    """
    probes, options = op.lowering.probes, op.options
    while scores.masks:
        units = probes.far if probes.far and probes.far_has_masks else probes.longest
        allowed = masks.open_pairs(scores.masks, units)
        grids = [read(units) for read in scores.grids]
        pattern = find_pattern(allowed, grids, units, options.sinks)
        if pattern.is_bounded:
            # `max_context` also cuts a window that is longer than it. Otherwise the result would
            # depend on whether the probes happened to be long enough to find that window.
            if pattern.behind >= (options.max_context or math.inf) and not op.keeps_version_1():
                return None
            if scores.normalised:
                masks.refuse_leaks(scores.masks, units, scores.masked_by_signal)
            return pattern
        if options.longest and not pattern.sees_end:
            wanted = units * options.longest // len(allowed)
            if not probes.far and _probed_further(op, wanted):
                continue
            if scores.normalised:
                masks.refuse_leaks(scores.masks, units, scores.masked_by_signal)
            return whole_pattern(allowed, grids, units, options.longest)
        context = options.max_context and options.max_context + options.sinks
        longest = _LONGEST_SEARCH if pattern.sees_end else context or _LONGEST_SEARCH
        if not pattern.sees_start:
            longest *= 4  # there is a window, and it must repeat a few times to show its period
        is_told_how_far = options.probe_steps and not scores.is_limited
        if not (is_told_how_far or len(allowed) > longest or probes.far):
            if context and not pattern.sees_end and len(allowed) <= context:
                wanted = units * (context * 9 // 8 + _ROWS_TO_SPARE) // len(allowed)
            else:
                affordable = Growth(probes).longest_with_masks()
                wanted = max(min(units * _FIRST_SEARCH // len(allowed), affordable), 2 * units)
            if _probed_further(op, wanted):
                continue
        if pattern.sees_end:
            break
        if pattern.sees_start and not scores.is_limited:
            return None
        if scores.is_limited and len(allowed) < (context or 0) + _ROWS_TO_SPARE:
            most = len(allowed) - options.sinks - _ROWS_TO_SPARE
            reason = f"can keep at most {most} steps, since the model fails on much more than that"
            raise Refusal(reason, _LIMIT_CONTEXT)
        raise Refusal("has a mask or bias that does not repeat along time")
    reason = "lets each step attend to the end of the signal"
    if options.longest:  # a generator has no later tokens to wait for
        raise Refusal(reason, "Mask it to be causal.")
    raise Refusal(
        reason, "Mask it to a window or to chunks, or run the model in a `windowed` node."
    )


def _probed_further(op: Operation, wanted: int) -> bool:
    """At this length, or as near to it as the model goes. False if that gains nothing."""
    probes = op.lowering.probes
    wanted = round_up(wanted, probes.quantum)
    for limit in op.clock.limits:  # each is a table of positions
        lengths = range(wanted + 1)
        wanted = bisect.bisect_right(lengths, limit.steps, key=limit.length) - 1
    while True:
        if wanted >= probes.fails_from:
            wanted = int(probes.longest + probes.fails_from) // 2
        wanted -= wanted % probes.quantum
        if wanted <= probes.longest:
            return False
        try:
            probes.probe_more(wanted)
        except ModelFailed:
            probes.fails_from = wanted
        else:
            return True


def _softmax(op: Operation, scores: AttentionScores, axis: int) -> AttentionScores:
    if axis != scores.axes[1]:
        raise Refusal("normalises over queries, not keys", "Compute scores as queries @ keys.mT.")
    if _bounded_pattern(op, scores) is None:
        scores = _limited(op, scores)
        _bounded_pattern(op, scores)

    def build(band: Band) -> Signal:
        block = band.built(scores.build)
        exists = reshape(band.keys_exist, ops.resized((1,) * block.ndim, axis, band.keys))
        return reduction.softmax(op, Signal(exists).where(block, -math.inf), axis)

    return replace(scores, build=build, normalised=True)


def _limited(op: Operation, scores: AttentionScores) -> AttentionScores:
    """For attention to the whole past: scores that see less, if the user has allowed that."""
    context, first = op.options.max_context, op.options.sinks
    if context is None:
        raise Refusal(
            "attends to the whole past, so its cache would grow without end",
            _LIMIT_CONTEXT,
        )
    op.lowering.approximations[op.call.first.site.key] = (
        _limited_softmax(op, scores.axes, context, first),
        op.call.first,
    )
    if first:
        _renumber(op, scores, first, context)

    def kept(units: int) -> Array:
        size = op.call.by_length[units].outputs[0].shape[scores.axes[0]]
        too_old = np.tri(size, k=-context, dtype=bool)
        too_old[:, :first] = False
        return ~too_old

    def build(band: Band) -> Signal:
        block = band.built(scores.build)
        other_axes = [axis for axis in range(block.ndim) if axis not in scores.axes]
        is_kept = Signal(band.of_grid(kept(band.units))).with_rank(block.ndim)
        is_kept = is_kept.permute(np.argsort([*other_axes, *scores.axes]).tolist())
        return is_kept.where(block, -math.inf)

    mask = Mask(kept, is_finite=lambda _: False)
    return replace(scores, build=build, masks=(*scores.masks, mask), is_limited=True)


def _renumber(op: Operation, scores: AttentionScores, first: int, context: int) -> None:
    """Asks for a new trace, in which the first keys are met at positions inside the cache."""
    keys = {product.first.args["other"] for product in scores.products}
    if len(keys) < len(scores.products):  # this is that trace: a twin query meets the same keys
        return
    found = [each for call in scores.products for each in sinks.renumbering(call, first, context)]
    if found and not op.keeps_version_1():
        op.lowering.substitutions.update({call.site.key: (new, call) for new, call in found})


def _limited_softmax(
    op: Operation, score_axes: tuple[int, int], context: int, first: int
) -> Substitution:
    """The same limit for the offline model, against which the stream is verified."""
    softmax = torch.ops.aten._safe_softmax if op.name == "_safe_softmax" else torch.softmax

    def limited(scores: Tensor, dim: int, *_: Any) -> Tensor:
        query, key = (
            torch.arange(scores.shape[axis]).reshape(-1, *[1] * (scores.ndim - 1 - axis))
            for axis in score_axes
        )
        forgotten = (query - key >= context) & (key >= first)
        weights: Tensor = softmax(scores.masked_fill(forgotten, -math.inf), dim)
        return weights

    note = f"now sees only the last {context} steps"
    if first:
        note += f" and the first {first}"
    return Substitution(limited, note)


def _attend(op: Operation, weights: AttentionScores, values: Signal, keys_last: bool) -> Signal:
    """Weights times values. Here the band is made, and all that was put off is computed."""
    if not keys_last or not values.time_along(-2) or not weights.normalised:
        raise Refusal("sums over the whole signal", WINDOWED)
    pattern = _bounded_pattern(op, weights)
    assert pattern is not None
    band = Band(pattern, weights.queries, (*weights.keys, values))
    if pattern.is_whole:
        op.clock.limit(band.time, len(pattern.allowed))
    probes, frames = op.lowering.probes, pattern.sinks + pattern.behind + 2 * pattern.period
    probes.attention_reach = max(probes.attention_reach, math.ceil(frames / band.time.rate))
    # A weight of zero does not silence a NaN, so values outside the signal are zeroed too.
    cached_values = band.of_keys(axes.filled_outside(values, 0))
    result = ops.matmul(band.built(weights.build).value, cached_values)
    return Signal(result, band.time.but(axis=result.ndim - 2))
