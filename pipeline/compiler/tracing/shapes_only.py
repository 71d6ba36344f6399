"""Runs a model on a very long input for its shapes alone, so that the length costs almost nothing.

What comes from the input is allocated but never written, and so takes no real memory.
What comes only from the length, as positions and masks do, is computed.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from hopline.compiler.tracing.calls import Ref, leaves

MOST_UNWRITTEN_VALUES = 2**27  # in one tensor
# Models work out their padding in float32, which past 2**24 goes wrong offline as well.
MOST_STEPS = 16_000_000
_MOST_COMPUTED_VALUES = 2**24  # in all, beyond what a short probe computes
_LONGER_THAN_ANY_WIDTH = 2**14 + 1  # a tensor with two such axes has time on both
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


class TooLong(Exception):
    """At this length, even the shapes would cost too much."""


class ShapesOnly:
    """Stands in for running an operation. `computed` is how many values a short probe computed.

    Attention's scores and masks grow with the square of the length. With `skips_pairs` they get no
    memory at all, which allows far longer inputs, but tells nothing of the masks.
    """

    def __init__(self, computed: int, skips_pairs: bool) -> None:
        self._allowance = computed + _MOST_COMPUTED_VALUES  # the values that may still be computed
        self._skips_pairs = skips_pairs
        self.has_skipped_pairs = False
        self.constants: list[Ref] = []

    def free(self) -> None:
        """A trace has cycles, so its values would otherwise wait for the garbage collector."""
        for ref in self.constants:
            ref.value = None

    def __call__(self, func: Any, args: Any, kwargs: Any, from_data: bool) -> Any:
        given = _each_tensor(_on_meta, args)
        reads_pairs = any(map(self._is_skipped, _tensors((args, kwargs))))
        try:
            result = _shapes(func, given, kwargs)
        except RuntimeError:  # it cannot run on the meta device, or it really fails
            if reads_pairs:
                raise
            return func(*args, **kwargs)
        made = _tensors(result)
        gives_pairs = any(map(self._is_skipped, made))
        if reads_pairs and not gives_pairs and not from_data:
            raise TooLong  # its values would be needed
        storages = {x.untyped_storage()._cdata for x in _tensors(given)}
        if any(y.untyped_storage()._cdata in storages for y in made):  # a view, or a write
            is_write = func._schema.is_mutable and torch.Tag.inplace_view not in func.tags
            return args[0] if is_write and (from_data or gives_pairs) else func(*args, **kwargs)
        if gives_pairs:
            self.has_skipped_pairs = True
            return _each_tensor(_without_memory, result)
        values = sum(y.numel() for y in made)
        if not from_data:
            self._allowance -= values
        steps = max((size for y in made for size in y.shape), default=0)
        if values > MOST_UNWRITTEN_VALUES or steps > MOST_STEPS or self._allowance < 0:
            raise TooLong
        return _each_tensor(_unwritten, result) if from_data else func(*args, **kwargs)

    def _is_skipped(self, x: Tensor) -> bool:
        return self._skips_pairs and sum(size >= _LONGER_THAN_ANY_WIDTH for size in x.shape) > 1


def _shapes(func: Any, args: Any, kwargs: Any) -> Any:
    kwargs = {name: _each_tensor(_on_meta, arg) for name, arg in kwargs.items()}
    if any(arg.name == "device" and arg.kwarg_only for arg in func._schema.arguments):
        kwargs["device"] = "meta"
    args = ["meta" if isinstance(arg, torch.device) else arg for arg in args]
    if func._schema.name.removeprefix("aten::") not in _RECURRENT:
        return func(*args, **kwargs)
    # Even without values these would loop over every step, so they get only the first.
    axis = int(args[-1])  # batch_first
    y, *last = func(args[0].narrow(axis, 0, 1), *args[1:], **kwargs)
    return (y.new_empty(*args[0].shape[:2], y.shape[2]), *last)


def _on_meta(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


def _unwritten(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype)


def _without_memory(x: Tensor) -> Tensor:
    return torch.empty((), dtype=x.dtype).expand(x.shape)


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in leaves(tree) if isinstance(x, Tensor)]


def _each_tensor(change: Any, tree: Any) -> Any:
    if isinstance(tree, list | tuple):
        return type(tree)([_each_tensor(change, branch) for branch in tree])
    return change(tree) if isinstance(tree, Tensor) else tree
