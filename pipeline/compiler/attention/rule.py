"""The rule for every call that takes or makes attention's scores."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from hopline.compiler import axes
from hopline.compiler.attention.band import Band
from hopline.compiler.attention.max_context import limited
from hopline.compiler.attention.relative import SHIFTS, Unshifted, takes_table
from hopline.compiler.attention.scores import (
    AttentionScores,
    Grid,
    multiplied,
    on_every_pair,
    treats_pairs_apart,
)
from hopline.compiler.attention.search import bounded_pattern
from hopline.compiler.operation import Operation
from hopline.compiler.refusal import WINDOWED, Refusal
from hopline.compiler.rules import reduction, shape
from hopline.compiler.signal import Signal
from hopline.compiler.tracing.calls import leaves, map_leaves
from hopline.program import ops
from hopline.program.value import reshape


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
                return replace(multiplied(query, key, last_two), products=(op.call,))
            case AttentionScores() as weights, Signal() as values:
                return _attend(op, weights, values, keys_last=weights.axes == last_two)
            case Signal() as values, AttentionScores() as weights:
                # values @ weights is the transpose of weights.mT @ values.mT.
                turned = replace(weights, build=lambda band: _transposed(weights.build(band)))
                keys_last = weights.axes == last_two[::-1]
                return _transposed(_attend(op, turned, _transposed(values), keys_last))
    if op.name in reduction.SOFTMAXES and isinstance(first, AttentionScores):
        return _softmax(op, first, args["dim"] % len(op.shape))
    if not treats_pairs_apart(op, args):
        raise Refusal("pairs every step with every other, in a way that is not attention", WINDOWED)
    return on_every_pair(op, args)


def _as_scores(x: Any) -> Any:
    """Relative scores that reach anything but a part of the shift have been shifted in full."""
    if not isinstance(x, Unshifted):
        return x
    last_two = (x.query.ndim - 2, x.query.ndim - 1)
    return AttentionScores(x.scores, (x.query,), (), last_two, grids=(x.distances,))


def _transposed(x: Signal) -> Signal:
    return x.permute(shape.swapped(x.ndim, -1, -2))


def _softmax(op: Operation, scores: AttentionScores, axis: int) -> AttentionScores:
    if axis != scores.axes[1]:
        raise Refusal("normalises over queries, not keys", "Compute scores as queries @ keys.mT.")
    if bounded_pattern(op, scores) is None:
        scores = limited(op, scores)
        bounded_pattern(op, scores)

    def build(band: Band) -> Signal:
        block = band.built(scores.build)
        exists = reshape(band.keys_exist, ops.resized((1,) * block.ndim, axis, band.keys))
        return reduction.softmax(op, Signal(exists).where(block, -math.inf), axis)

    return replace(scores, build=build, normalised=True)


def _attend(op: Operation, weights: AttentionScores, values: Signal, keys_last: bool) -> Signal:
    """Weights times values. Here the band is made, and all that was put off is computed."""
    if not keys_last or not values.time_along(-2) or not weights.normalised:
        raise Refusal("sums over the whole signal", WINDOWED)
    pattern = bounded_pattern(op, weights)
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
