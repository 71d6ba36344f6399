"""Frees the length of a model that was exported for inputs of one shape.

Such a file has plain numbers where the model read a tensor's size. It also records the shape that
each tensor had, so a run at another length can see which axes have changed, and change those
numbers to match. At the exported length, every number stays as it is.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

ExportedShape = tuple[int | None, ...] | None
"""None stands for a size that the file leaves free, or for a shape that it does not record."""


def _before(exported: ExportedShape, x: Tensor) -> list[int]:
    """The shape that `x` would have, had the inputs kept their exported shapes."""
    recorded = exported if exported and len(exported) == x.ndim else [None] * x.ndim
    return [old or new for old, new in zip(recorded, x.shape, strict=True)]


def weight_sizes(tensor: Tensor) -> set[int]:
    """Its sizes, but for those along which it only repeats itself, as a signal of zeros does."""
    if tensor.ndim < 2 or not tensor.numel():
        return set(tensor.shape)
    return {size for axis, size in enumerate(tensor.shape) if not _repeats(tensor, axis)}


def _repeats(tensor: Tensor, axis: int) -> bool:
    first = tensor.narrow(axis, 0, 1)
    return torch.equal(first, tensor.narrow(axis, -1, 1)) and bool((tensor == first).all())


def for_batch(state: Tensor, batch: int) -> Tensor:
    """A recurrent layer's first state, whose batch may hold time, as in a dual-path network."""
    if state.shape[1] != batch and _repeats(state, 1):
        return state[:, :1].expand(-1, batch, -1)
    return state


class FixedSizes:
    """For one run: what each size that has changed since the export is now."""

    def __init__(
        self, exported: Sequence[ExportedShape], inputs: Sequence[Any], of_weights: set[int]
    ) -> None:
        self._exported = exported
        self._now: dict[int, int] = {}
        self._constant = {0, 1, *of_weights}
        for shape, x in zip(exported, inputs, strict=True):
            if shape and isinstance(x, Tensor):
                for old, new in zip(shape, x.shape, strict=False):
                    if old is None or old == new:
                        self._constant.add(new)
                    else:
                        self._now.setdefault(old, new)

    @property
    def have_changed(self) -> bool:
        return bool(self._now)

    @property
    def advice(self) -> str:
        """To follow the message of an operation that failed."""
        if not self.have_changed:
            return ""
        shapes = " and ".join(str(shape) for shape in self._exported if shape)
        return (
            f"\nThe model was exported for inputs of {shapes} only. If the example differs from "
            "that just in time, export the model again with a dynamic time axis."
        )

    def note(self, exported: ExportedShape, x: Any) -> None:
        """Learns from an operation's result, such as the number of frames after a stride."""
        if self._now and isinstance(x, Tensor):
            for old, new in zip(_before(exported, x), x.shape, strict=True):
                if old != new:
                    self._now.setdefault(old, new)

    def length(self, size: int) -> int:
        """For a number that is known to count steps."""
        return self._now.get(size, size)

    def size(self, size: int) -> int:
        """For a size of a new tensor. One that may as well be a number of channels is kept."""
        return size if size in self._constant else self.length(size)

    def stretched(self, constant: Tensor) -> Tensor:
        """An exporter may have stored what the model made from a size, such as a first state."""
        if self._now and constant.ndim > 1:
            for axis, size in enumerate(constant.shape):
                if size not in self._constant and size in self._now:
                    shape = (*constant.shape[:axis], self._now[size], *constant.shape[axis + 1 :])
                    constant = constant.narrow(axis, 0, 1).expand(shape)
        return constant

    def reshaped(self, exported: ExportedShape, x: Tensor, target: Sequence[int]) -> list[int]:
        old = _before(exported, x)
        if old == list(x.shape) or 0 in (*old, *target):
            return list(target)
        rest = math.prod(size for size in target if size != -1)
        sizes = [math.prod(old) // rest if size == -1 else size for size in target]
        if math.prod(sizes) != math.prod(old):  # the file works this shape out for itself
            return list(target)
        for source, result in _matching_axes(old, sizes):
            sizes[result] = self._with_product(sizes[result], math.prod(x.shape[source]))
        return sizes

    def _with_product(self, sizes: list[int], product: int) -> list[int]:
        """Changes as few as it can to what they are now. Failing that, it stretches the first."""
        for count in range(len(sizes) + 1):
            for axes in itertools.combinations(range(len(sizes)), count):
                tried = [self.length(size) if i in axes else size for i, size in enumerate(sizes)]
                if math.prod(tried) == product:
                    return tried
        first = next((axis for axis, size in enumerate(sizes) if size > 1), 0)
        return [
            size * product // math.prod(sizes) if axis == first else size
            for axis, size in enumerate(sizes)
        ]

    def expanded(self, exported: ExportedShape, x: Tensor, target: Sequence[int]) -> list[int]:
        """`target` has at least as many axes as `x`."""
        added = [1] * (len(target) - x.ndim)
        axes = zip(target, added + _before(exported, x), added + list(x.shape), strict=True)
        return [self.size(size) if size != old else new for size, old, new in axes]

    def resized(self, exported: ExportedShape, x: Tensor, target: Sequence[int]) -> list[int]:
        """New sizes for the last axes of `x`, in the same ratio to it as they were."""
        count = len(target)
        axes = zip(target, _before(exported, x)[-count:], x.shape[-count:], strict=True)
        return [size * new // old for size, old, new in axes]

    def sliced(
        self, exported: ExportedShape, x: Tensor, axis: int, start: int, end: int
    ) -> tuple[int, int]:
        old, new = _before(exported, x)[axis], x.shape[axis]

        def length(kept: int) -> int:
            if old != new:
                return self.length(kept) if kept > 1 else kept
            # After a stride, a slightly longer input leaves the time axis as it was. A trim of
            # it keeps nearly all, unlike a split of channels whose size matches by chance.
            return self.size(kept) if old < 2 * kept and self.size(kept) <= new else kept

        if start < 0:
            return -length(-start), end
        if not start < end <= old:
            return start, end
        kept = end - start
        if end == old:
            return start, new
        if length(kept) != kept:  # as in x[..., : y.shape[-1]]
            return start, start + length(kept)
        if 2 * kept >= old:  # as in x[..., : x.shape[-1] - 2]
            return start, end + new - old
        return start, end


def _matching_axes(old: list[int], new: list[int]) -> Iterator[tuple[slice, slice]]:
    """The shortest runs of axes, before and after a reshape, that hold the same elements.

    An axis of size 1 goes with the run that follows it, or with the last.
    """
    old_ends, new_ends = _ends_by_product(old), _ends_by_product(new)
    shared = sorted(old_ends.keys() & new_ends.keys())
    ends = [(old_ends[product], new_ends[product]) for product in shared[:-1]]
    for (a, b), (c, d) in itertools.pairwise([(0, 0), *ends, (len(old), len(new))]):
        yield slice(a, c), slice(b, d)


def _ends_by_product(shape: list[int]) -> dict[int, int]:
    return {math.prod(shape[: axis + 1]): axis + 1 for axis, size in enumerate(shape) if size > 1}
