"""Bounds attention to the whole past, where the user has allowed that with `max_context`."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hopline.compiler.attention import sinks
from hopline.compiler.attention.band import Band
from hopline.compiler.attention.masks import Mask
from hopline.compiler.attention.scores import AttentionScores
from hopline.compiler.attention.search import LIMIT_CONTEXT
from hopline.compiler.operation import Operation
from hopline.compiler.refusal import Refusal, Substitution
from hopline.compiler.signal import Signal
from hopline.program.value import Array


def limited(op: Operation, scores: AttentionScores) -> AttentionScores:
    """For attention to the whole past: scores that see less, if the user has allowed that."""
    context, first = op.options.max_context, op.options.sinks
    if context is None:
        raise Refusal(
            "attends to the whole past, so its cache would grow without end",
            LIMIT_CONTEXT,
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

    def replacement(scores: Tensor, dim: int, *_: Any) -> Tensor:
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
    return Substitution(replacement, note)
