"""Tells which operations on attention's scores are masks, and which pairs they leave open."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hopline.compiler.refusal import Refusal
from hopline.compiler.signal import Signal, as_number
from hopline.program.value import Array, Value

Reader = Callable[[int], Array]
"""Gives a mask or a bias at a probed length, as (..., queries, keys)."""

_SHUT = -1e4  # scores this low are masks: their softmax is exactly zero


@dataclass(frozen=True)
class Mask:
    """An operation that hides keys from queries by their positions."""

    open_pairs: Reader
    is_finite: Callable[[int], bool]
    """Whether it only lowers scores, as -1e9 does, where minus infinity would remove them."""
    after_softmax: bool = False


def _shuts(x: Any, normalised: bool) -> bool:
    """Whether this value hides a pair: a very low score before the softmax, or a zero after it."""
    number = as_number(x)
    return number is not None and (number == 0 if normalised else number <= _SHUT)


def mask_of(
    name: str, args: dict[str, Any], grids: dict[str, Reader], normalised: bool
) -> list[Mask]:
    """A list of one if this operation hides pairs by their positions, or else an empty one."""
    if not grids:
        return []
    read = next(iter(grids.values()))
    if name == "where" and "condition" in grids:
        if _shuts(args["self"], normalised):
            return [_filling(lambda units: np.logical_not(read(units)), args["self"], normalised)]
        if _shuts(args["other"], normalised):
            return [_filling(read, args["other"], normalised)]
    elif name in ("add", "sub") and not normalised:
        sign = 1 if name == "add" else -1

        def is_finite_bias(units: int) -> bool:
            return bool(((read(units) * sign <= _SHUT) & np.isfinite(read(units))).any())

        return [Mask(lambda units: read(units) * sign > _SHUT, is_finite_bias)]
    elif name == "mul" and normalised:
        return [Mask(lambda units: read(units) != 0, lambda _: False, after_softmax=True)]
    return []


def _filling(open_pairs: Reader, fill: Any, normalised: bool) -> Mask:
    is_finite = not normalised and as_number(fill) != -np.inf
    return Mask(open_pairs, lambda _: is_finite, after_softmax=normalised)


def masks_by_signal(name: str, args: dict[str, Any]) -> bool:
    """Whether this operation shuts pairs by what a signal holds, as a mask of silent keys does."""
    moving = [x for x in args.values() if isinstance(x, Signal) and not x.value.is_constant]
    if name == "where":
        return args["condition"] in moving and any(_shuts(x, False) for x in args.values())
    return name in ("add", "sub") and any(_holds_shut_scores(x.value) for x in moving)


def _holds_shut_scores(value: Value, depth: int = 6) -> bool:
    """Whether one of its last few operations chose a masking number, or multiplied by one."""
    numbers = [x.array for x in value.args if x.is_constant and x.dtype.kind == "f"]
    if value.op.opcode in ("where", "mul") and any((abs(x) >= -_SHUT).any() for x in numbers):
        return True
    return depth > 0 and any(_holds_shut_scores(arg, depth - 1) for arg in value.args)


def refuse_reopening(name: str, args: dict[str, Any]) -> None:
    """For an operation on scores that are masked already: a fill overwrites the mask too."""
    if name == "where" and isinstance(args["condition"], Signal):
        fills = (as_number(args["self"]), as_number(args["other"]))
        if any(fill not in (None, -np.inf) for fill in fills):
            raise Refusal(
                "fills masked scores with a finite number, so a query can attend to any step",
                "Fill with -inf, or apply the mask on positions last.",
            )


def open_pairs(masks: Sequence[Mask], units: int) -> Array:
    """(queries, keys): those that any head sees."""
    each = (mask.open_pairs(units) for mask in masks)
    allowed: Array = np.logical_and.reduce([x.reshape(-1, *x.shape[-2:]).any(0) for x in each])
    return allowed


def refuse_leaks(masks: Sequence[Mask], units: int, by_signal: bool) -> None:
    """Refuses masks of a finite number, such as -1e9, that can hide all of a query's keys.

    All its scores are then equally low, so its softmax spreads over the whole signal.
    """
    if not any(mask.is_finite(units) for mask in masks):
        return
    before = [mask for mask in masks if not mask.after_softmax]
    zeroed: Any = False  # the queries whose weights are all set to zero after the softmax
    for mask in (mask for mask in masks if mask.after_softmax):
        zeroed = zeroed | ~open_pairs([mask], units).any(-1)
    patterns = [open_pairs(before, units), *(mask.open_pairs(units) for mask in before)]
    if by_signal or not all((pattern.any(-1) | zeroed).all() for pattern in patterns):
        raise Refusal(
            "can find all its keys masked with a finite number, and then attends to every step",
            "Mask with -inf and call scaled_dot_product_attention, which gives zeros there.",
        )
