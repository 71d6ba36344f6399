"""Operations on ragged batches, for a batch in which every signal has the same length."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hopline.compiler.tracing.calls import RECURRENT


def _are_equal(counts: Tensor) -> bool:
    return bool((counts == counts[0]).all())


def _pack(x: Tensor, lengths: Tensor, batch_first: bool) -> Any:
    """A packed sequence holds all the signals' first steps, then their second steps, and so on."""
    if not _are_equal(lengths):
        return NotImplemented
    x, steps = x.transpose(0, 1) if batch_first else x, int(lengths[0])
    return torch.ops.aten.slice(x, 0, 0, steps).flatten(0, 1), torch.full((steps,), x.shape[1])


def _unpacked(data: Tensor, batch_sizes: Tensor) -> Tensor:
    return data.reshape(len(batch_sizes), -1, *data.shape[1:])


def _unpack(data: Tensor, batch_sizes: Tensor, batch_first: bool, fill: float, total: int) -> Any:
    if not _are_equal(batch_sizes):
        return NotImplemented
    x = _unpacked(data, batch_sizes)
    lengths = torch.full(x.shape[1:2], len(x))
    x = _extended(x, max(total, len(x)), fill)
    return x.transpose(0, 1) if batch_first else x, lengths


def _extended(x: Tensor, steps: int, fill: float) -> Tensor:
    """To this many steps along its first axis."""
    return F.pad(x, [0, 0] * (x.ndim - 1) + [0, steps - len(x)], value=fill)


def _pad_sequence(signals: list[Tensor], batch_first: bool, fill: float, side: str) -> Any:
    if len({len(x) for x in signals}) > 1:
        return NotImplemented
    return torch.stack(signals, 0 if batch_first else 1)


def _packed_recurrence(layer: Callable[..., Any]) -> Callable[..., Any]:
    def run(data: Tensor, batch_sizes: Any, *rest: Any) -> Any:
        # The overload for padded signals has its first state here.
        is_packed = isinstance(batch_sizes, Tensor) and batch_sizes.dtype == torch.int64
        if not is_packed or not _are_equal(batch_sizes):
            return NotImplemented
        y, *last = layer(_unpacked(data, batch_sizes), *rest, False)
        return y.flatten(0, 1), *last

    return run


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "_pack_padded_sequence": _pack,
    "_pad_packed_sequence": _unpack,
    "pad_sequence": _pad_sequence,
    **{name: _packed_recurrence(getattr(torch.ops.aten, name).input) for name in RECURRENT},
}
