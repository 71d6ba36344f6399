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

from torch import Tensor

ExportedShape = tuple[int | None, ...] | None
"""None stands for a size that the file leaves free, or for a shape that it does not record."""


def _before(exported: ExportedShape, x: Tensor) -> list[int]:
    """The shape that `x` would have, had the inputs kept their exported shapes."""
    if exported is None or len(exported) != x.ndim:
        return list(x.shape)
    return [now if size is None else size for size, now in zip(exported, x.shape, strict=True)]


class FixedSizes:
    """For one run: what each size that has changed since the export is now."""

    def __init__(
        self, exported: Sequence[ExportedShape], inputs: Sequence[Any], weight_sizes: set[int]
    ) -> None:
        self._exported = exported
        self._now: dict[int, int] = {}
        self._constant = {0, 1, *weight_sizes}
        for shape, x in zip(exported, inputs, strict=True):
            if isinstance(x, Tensor):
                for old, new in zip(_before(shape, x), x.shape, strict=True):
                    if old == new:
                        self._constant.add(old)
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

    def reshaped(self, exported: ExportedShape, x: Tensor, target: Sequence[int]) -> list[int]:
        old = _before(exported, x)
        if old == list(x.shape) or 0 in old:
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
        # After a stride, a slightly longer input can leave this axis as it was.
        length = self.size if old == new else self.length
        if start < 0:
            return -length(-start), end
        if not start < end <= old:
            return start, end
        kept = end - start
        if end == old:
            return start, new
        if kept > 1 and length(kept) != kept:  # as in x[..., : y.shape[-1]]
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
