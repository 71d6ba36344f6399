"""Inputs that only say which steps of a batch are padding, as `lengths` in `forward(x, lengths)`.

A stream is one whole signal, so they follow from the signal's own length. The model is given them
at each length that it is traced at, and a Program has no port for them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from hopline.program.operations import resized


@dataclass(frozen=True, eq=False)
class Implied:
    """One such input, and how to work it out from its signal."""

    kind: Literal["count", "share", "mask"]
    """The signal's steps; its length as a share of the longest, which is 1; or a flag a step."""
    example: Any
    signal: int
    """The place of that signal among the model's flattened arguments."""
    time_axis: int
    """Of that signal."""
    mask_axis: int = 0
    flag: bool = True
    """What a mask holds for a step that is no padding."""

    def value(self, arguments: Sequence[Any]) -> Any:
        steps = arguments[self.signal].shape[self.time_axis]
        if not isinstance(self.example, Tensor):
            return steps
        shape, dtype = tuple(self.example.shape), self.example.dtype
        if self.kind == "count":
            return torch.full(shape, steps, dtype=dtype)
        shape = resized(shape, self.mask_axis, steps) if self.kind == "mask" else shape
        return torch.full(shape, self.flag, dtype=dtype)

    def allows(self, given: Any, chunk: Any, earlier_steps: int) -> bool:
        """Whether what a caller passes with a chunk says that none of it is padding."""
        values = np.asarray(given.cpu() if isinstance(given, Tensor) else given)
        if self.kind == "count":  # the chunk's own length will do, and so will the whole signal's
            steps = chunk.shape[self.time_axis]
            return bool((values == steps).all() or (values >= earlier_steps + steps).all())
        return bool((values == self.flag).all())


def has_one_value_a_row(example: Tensor) -> bool:
    return example.numel() == example.shape[:1].numel()


def candidate(leaf: Any, signal: int, example: Tensor, time_axis: int) -> Implied | None:
    """What `leaf` would be, if it describes the example of that signal as whole."""
    steps = example.shape[time_axis]
    if not isinstance(leaf, Tensor):
        is_count = type(leaf) is int and leaf == steps
        return Implied("count", leaf, signal, time_axis) if is_count else None
    if not leaf.numel() or leaf.is_complex():
        return None
    is_one_a_row = has_one_value_a_row(leaf)
    if is_one_a_row and leaf.dtype != torch.bool and (leaf == steps).all():
        return Implied("count", leaf, signal, time_axis)
    is_flat = (leaf == 1).all() or (leaf.dtype == torch.bool and not leaf.any())
    if is_flat and steps in leaf.shape:
        along = [axis for axis, size in enumerate(leaf.shape) if size == steps]
        return Implied("mask", leaf, signal, time_axis, along[-1], bool(leaf.any()))
    is_share = is_flat and is_one_a_row and leaf.is_floating_point()
    return Implied("share", leaf, signal, time_axis) if is_share else None
