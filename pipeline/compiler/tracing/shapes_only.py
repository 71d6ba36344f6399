"""Runs a model for its shapes alone, so that a long input or a wide layer costs almost nothing.

What comes from the input is allocated but never written, and so takes no real memory.
What comes only from the length, as positions and masks do, is computed.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from hopline.compiler.tracing.calls import RECURRENT, Ref, leaves
from hopline.compiler.tracing.derived_weights import DerivedWeights
from hopline.compiler.tracing.result_shapes import each_tensor, result_on_meta, tensors_in

MOST_UNWRITTEN_VALUES = 2**27  # in one tensor
# Models work out their padding in float32, which past 2**24 goes wrong offline as well.
MOST_STEPS = 16_000_000
MOST_COMPUTED_VALUES = 2**24  # in all, beyond what a short probe computes
LONGER_THAN_ANY_WIDTH = 2**14 + 1  # a tensor with two such axes has time on both
_QUICK_VALUES = 2**15  # on so few, to run an operation is as quick as to work out its shapes
_QUICK_SIZE = 64
_LONGEST_QUICK_FFT = 2**16


class TooLong(Exception):
    """At this length, even the shapes would cost too much."""


class NeedsValues(Exception):
    """The model asks for values that were never computed."""


class ShapesOnly:
    """Stands in for running an operation. It skips those on the input that would take long."""

    def __init__(self, derived_weights: DerivedWeights) -> None:
        self._derived_weights = derived_weights
        derived_weights.start_run()
        self.has_skipped = False
        self.constants: list[Ref] = []

    def __call__(self, func: Any, args: Any, kwargs: Any, from_data: bool) -> Any:
        if self.has_skipped and from_data and torch.Tag.data_dependent_output in func.tags:
            raise NeedsValues
        if _is_write(func):
            self._derived_weights.forget(args[0])
        if not from_data:
            return self._derived_weights.run(func, args, kwargs)
        if _is_quick(func, args):
            return func(*args, **kwargs)
        if _is_write(func):
            self.has_skipped = True
            return args[0]
        try:
            result, is_view = result_on_meta(func, args, kwargs)
        except RuntimeError:  # it cannot run on the meta device, or it really fails
            return func(*args, **kwargs)
        if is_view or func._schema.is_mutable:
            return func(*args, **kwargs)
        self.has_skipped = True
        return each_tensor(_unwritten_or_zeros, result)


class FarShapesOnly(ShapesOnly):
    """For a very long input. `computed` is how many values a short probe computed.

    Attention's scores and masks grow with the square of the length. With `skips_pairs` they get no
    memory at all, which allows far longer inputs, but tells nothing of the masks.
    """

    def __init__(self, derived_weights: DerivedWeights, computed: int, skips_pairs: bool) -> None:
        super().__init__(derived_weights)
        self._allowance = computed + MOST_COMPUTED_VALUES  # the values that may still be computed
        self._skips_pairs = skips_pairs
        self.has_skipped_pairs = False

    def free(self) -> None:
        """A trace has cycles, so its values would otherwise wait for the garbage collector."""
        for ref in self.constants:
            ref.value = None

    def __call__(self, func: Any, args: Any, kwargs: Any, from_data: bool) -> Any:
        if _is_write(func):
            self._derived_weights.forget(args[0])
        if _is_always_a_view(func) or (not from_data and _is_tiny(args)):
            return func(*args, **kwargs)
        reads_pairs = any(map(self._is_skipped, tensors_in((args, kwargs))))
        if _is_write(func) and (from_data or self._is_skipped(args[0])):
            return args[0]
        try:
            result, is_view = result_on_meta(func, args, kwargs)
        except RuntimeError:  # it cannot run on the meta device, or it really fails
            if reads_pairs:
                raise
            return func(*args, **kwargs)
        made = tensors_in(result)
        gives_pairs = any(map(self._is_skipped, made))
        if reads_pairs and not gives_pairs and not from_data:
            raise TooLong  # its values would be needed
        if is_view:
            return func(*args, **kwargs)
        if gives_pairs:
            self.has_skipped_pairs = True
            return each_tensor(_without_memory, result)
        values = sum(y.numel() for y in made)
        if not from_data:
            is_slow = _name(func).startswith("fft") and max(made[0].shape) > _LONGEST_QUICK_FFT
            self._allowance -= values * (16 if is_slow else 1)
        steps = max((size for y in made for size in y.shape), default=0)
        if values > MOST_UNWRITTEN_VALUES or steps > MOST_STEPS or self._allowance < 0:
            raise TooLong
        if from_data:
            return each_tensor(_unwritten, result)
        return self._derived_weights.run(func, args, kwargs, may_keep=False)

    def _is_skipped(self, x: Tensor) -> bool:
        return self._skips_pairs and sum(size >= LONGER_THAN_ANY_WIDTH for size in x.shape) > 1


def _name(func: Any) -> str:
    return str(func._schema.name).removeprefix("aten::")


def _is_always_a_view(func: Any) -> bool:
    return _name(func) in ("view", "transpose", "permute", "unsqueeze", "squeeze", "unflatten")


def _is_write(func: Any) -> bool:
    return _name(func).endswith("_") and func._schema.is_mutable and not _reshapes(func)


def _reshapes(func: Any) -> bool:
    return torch.Tag.inplace_view in func.tags


def _is_quick(func: Any, args: Any) -> bool:
    if _name(func) in RECURRENT:  # they take the steps one by one
        return bool(max(args[0].shape) <= _QUICK_SIZE)
    return _is_always_a_view(func) or sum(x.numel() for x in tensors_in(args)) <= _QUICK_VALUES


def _is_tiny(args: Any) -> bool:
    """Whether the result is sure to be small too."""
    sizes = (x.numel() if isinstance(x, Tensor) else x for x in leaves(args))
    return math.prod(max(abs(x), 1) for x in sizes if isinstance(x, int | float)) <= _QUICK_VALUES


def _unwritten(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype)


def _unwritten_or_zeros(x: Tensor) -> Tensor:
    """Integers may be used as indices by an operation that is really run."""
    return _unwritten(x) if x.is_floating_point() or x.is_complex() else _unwritten(x).zero_()


def _without_memory(x: Tensor) -> Tensor:
    return torch.empty((), dtype=x.dtype).expand(x.shape)
