"""Keeps what a model computes from its large weights alone, so that the next probe need not.

Weight normalisation and a codebook's lengths would otherwise take time and memory in every probe.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from hopline.compiler.tracing.calls import leaves
from hopline.compiler.tracing.result_shapes import tensors_in

_LEAST_VALUES = 2**15


class DerivedWeights:
    """Results by their operation, and by where in memory its large arguments lie."""

    def __init__(self) -> None:
        # An entry holds the arguments too, so that nothing else can take their place in memory.
        self._results: dict[Any, tuple[Tensor, list[Tensor]]] = {}
        self._addresses: set[int] = set()  # of all those tensors
        self._calls = Counter[Any]()

    def start_run(self) -> None:
        self._calls.clear()

    def run(self, func: Any, args: Any, kwargs: Any, may_keep: bool = True) -> Any:
        """For a call that does not depend on the input."""
        given = tensors_in((args, kwargs))
        is_large = any(x.numel() >= _LEAST_VALUES for x in given)
        if (
            not is_large
            or func._schema.is_mutable
            or torch.Tag.nondeterministic_seeded in func.tags
        ):
            return func(*args, **kwargs)
        call = (func, *kwargs, *map(_identity, leaves((args, kwargs))))
        # Within one run, equal calls get results of their own, since the model may write to one.
        self._calls[call] += 1
        key = (call, self._calls[call])
        if key not in self._results:
            result = func(*args, **kwargs)
            if not may_keep or not isinstance(result, Tensor):
                return result
            if _address(result) in map(_address, given):  # a view, which costs nothing
                return result
            self._results[key] = result, given
            self._addresses.update(map(_address, (result, *given)))
        return self._results[key][0].detach()

    def forget(self, written: Tensor) -> None:
        """Drops all that was made from this tensor's memory, or lies in it."""
        if _address(written) not in self._addresses:
            return
        self._addresses.remove(_address(written))
        self._results = {
            key: (result, given)
            for key, (result, given) in self._results.items()
            if _address(written) not in map(_address, (result, *given))
        }


def _address(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


def _identity(argument: Any) -> Any:
    if not isinstance(argument, Tensor):
        return repr(argument)
    # Each run makes its small tensors anew, so those are known by their values.
    place: Any = argument.data_ptr()
    if argument.numel() < _LEAST_VALUES:
        values = argument.new_empty(argument.shape).copy_(argument)
        place = values.reshape(-1).view(torch.uint8).numpy().tobytes()
    return place, argument.shape, argument.stride(), argument.dtype, argument.is_conj()
