"""Works out what an operation would return, without running it in full.

torch's meta device can do that for any operation, but it takes over a second to load, and is slow
for each call. So the usual operations run on a small part of their arguments instead, and we give
the result its full size.
"""

from __future__ import annotations

import contextlib
import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hopline.compiler.tracing.calls import RECURRENT, leaves

_LONGEST_TRANSFORM = 2**16


def result_on_meta(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, bool]:
    """The result as tensors without values, and whether it shares an argument's memory."""
    if shortcut := _shortcut_for(func):
        # It fails on an unusual form of the call, and on a wrong call, which fails below as well.
        with contextlib.suppress(RuntimeError, ValueError, IndexError, TypeError):
            return shortcut(func, args, kwargs), False
    given = [each_tensor(_on_meta, arg) for arg in args]
    given = ["meta" if isinstance(arg, torch.device) else arg for arg in given]
    kwargs = {name: each_tensor(_on_meta, arg) for name, arg in kwargs.items()}
    if any(arg.name == "device" and arg.kwarg_only for arg in func._schema.arguments):
        kwargs["device"] = "meta"
    result = func(*given, **kwargs)
    storages = {x.untyped_storage()._cdata for x in tensors_in(given)}
    return result, any(y.untyped_storage()._cdata in storages for y in tensors_in(result))


def tensors_in(tree: Any) -> list[Tensor]:
    return [x for x in leaves(tree) if isinstance(x, Tensor)]


def each_tensor(change: Callable[[Tensor], Any], tree: Any) -> Any:
    if isinstance(tree, list | tuple):
        return type(tree)([each_tensor(change, branch) for branch in tree])
    return change(tree) if isinstance(tree, Tensor) else tree


def _on_meta(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


def _meta(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(tuple(shape), dtype=dtype, device="meta")


def _corner(x: Tensor, whole_axis: int | None = None) -> Tensor:
    """At most two values along each axis, which keeps what torch's choice of a layout rests on."""
    shape = [size if axis == whole_axis else min(size, 2) for axis, size in enumerate(x.shape)]
    return x.as_strided(shape, x.stride())


def _on_corners(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    named = {name: each_tensor(_corner, arg) for name, arg in kwargs.items()}
    return func(*each_tensor(_corner, list(args)), **named)


def _enlarged(corner: Tensor, shape: Sequence[int]) -> Tensor:
    """With its axes in the same order in memory, since that decides whether a reshape copies."""
    strides, stride = [0] * len(shape), 1
    for axis in sorted(range(len(shape)), key=lambda axis: (corner.stride(axis), -axis)):
        strides[axis] = stride
        stride *= max(shape[axis], 1)
    return torch.empty_strided(tuple(shape), strides, dtype=corner.dtype, device="meta")


def _argument(func: Any, args: Sequence[Any], kwargs: dict[str, Any], name: str) -> Any:
    for index, argument in enumerate(func._schema.arguments):
        if argument.name == name:
            return args[index] if index < len(args) else kwargs.get(name, argument.default_value)
    return None


def _broadcast(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    shape = np.broadcast_shapes(*(tuple(x.shape) for x in tensors_in((args, kwargs))))
    return each_tensor(lambda y: _enlarged(y, shape), _on_corners(func, args, kwargs))


def _like_first(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    return _enlarged(args[0], args[0].shape)


def _reduced(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    rank, dim = args[0].ndim, _argument(func, args, kwargs, "dim")
    axes = range(rank) if dim in (None, []) else {axis % rank for axis in leaves(dim)}

    def restored(y: Tensor) -> Tensor:
        sizes = enumerate(args[0].shape)
        if y.ndim == rank:
            return _meta([1 if axis in axes else size for axis, size in sizes], y.dtype)
        return _meta([size for axis, size in sizes if axis not in axes], y.dtype)

    return each_tensor(restored, _on_corners(func, args, kwargs))


def _product(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    a, b = (tuple(x.shape) for x in args)
    if a[-1] != b[-2:][0]:
        raise ValueError
    # A vector adds no axis of rows or of columns.
    rows, columns = a[-2:-1], b[-1:] if len(b) > 1 else ()
    shape = (*np.broadcast_shapes(a[:-2], b[:-2]), *rows, *columns)
    return _meta(shape, _on_corners(func, args, kwargs).dtype)


def _joined(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    pieces = [x for x in args[0] if x.shape != (0,)]  # torch leaves those out, whatever the rank
    axis = _argument(func, args, kwargs, "dim") % pieces[0].ndim
    ((before, after),) = {(x.shape[:axis], x.shape[axis + 1 :]) for x in pieces}
    shape = (*before, sum(x.shape[axis] for x in pieces), *after)
    return _meta(shape, _on_corners(func, args, kwargs).dtype)


def _on_empty_batch(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    """torch then checks the other sizes and works out the result's, but has nothing to compute."""
    name = func._schema.name.removeprefix("aten::")
    if name == "pad" and len(args[1]) == 2 * args[0].ndim:  # it pads the batch too
        raise ValueError
    batched = 2 if name.startswith("grid_sampler") else 1
    y = func(*(x.narrow(0, 0, 0) for x in args[:batched]), *args[batched:], **kwargs)
    return _meta((len(args[0]), *y.shape[1:]), y.dtype)


def _upsampled(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    """Even for an empty batch, torch would work out where each new step comes from."""
    x, sizes = args[0], _argument(func, args, kwargs, "output_size")
    if sizes is None:
        factors = _argument(func, args, kwargs, "scale_factors")
        sizes = [int(size * factor) for size, factor in zip(x.shape[2:], factors, strict=True)]
    if len(sizes) != x.ndim - 2 or min(*sizes, *x.shape[1:]) < 1:
        raise ValueError
    return _meta((*x.shape[:2], *sizes), x.dtype)


def _transformed(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    shape = list(args[0].shape)
    axis = _argument(func, args, kwargs, "dim") % len(shape)
    if max(shape[axis], _argument(func, args, kwargs, "n") or 0) > _LONGEST_TRANSFORM:
        raise ValueError
    y = func(_corner(args[0], axis), *args[1:], **kwargs)
    shape[axis] = y.shape[axis]
    return _enlarged(y, shape)


def _looked_up(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    table, indices = args
    ((axis, index),) = ((axis, x) for axis, x in enumerate(indices) if x is not None)
    if index.dtype not in (torch.int64, torch.int32):
        raise ValueError
    return _meta((*table.shape[:axis], *index.shape, *table.shape[axis + 1 :]), table.dtype)


def _recurrent(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Tensor, ...]:
    """Even on the meta device, torch would loop over every step."""
    x, last = args[0], tensors_in(args[1])
    directions = 2 if _argument(func, args, kwargs, "bidirectional") else 1
    y = _meta((*x.shape[:2], directions * last[0].shape[2]), x.dtype)
    return (y, *map(_on_meta, last))


def _filled(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    place = 1 if isinstance(args[0], Tensor) else 0  # of the size
    return _meta(args[place], func(*args[:place], [], *args[place + 1 :], **kwargs).dtype)


def _counted(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    start, end, step = (0, *args, 1) if len(args) == 1 else (*args, 1)[:3]
    dtype = torch.arange(start, start + 0 * end, step, **kwargs).dtype
    return _meta([math.ceil((end - start) / step)], dtype)


_SHORTCUTS = {
    r"(_safe_)?softmax|cum(sum|prod|max|min)|flip|roll|tri[lu]|(zeros|ones|full)_like": _broadcast,
    r"floor_divide|complex|polar|where": _broadcast,
    r"(slice|select)_scatter": _like_first,
    r"sum|mean|var|any|all|(a|arg)?(max|min)": _reduced,
    r"matmul|b?mm": _product,
    r"cat": _joined,
    r"conv(_transpose)?\dd|_?convolution|(adaptive_)?(avg|max)_pool\dd": _on_empty_batch,
    r"grid_sampler(_2d)?|col2im|pad": _on_empty_batch,
    r"_?upsample_\w+": _upsampled,
    r"fft_i?r?fft": _transformed,
    r"index": _looked_up,
    "|".join(RECURRENT): _recurrent,
    r"(new_)?(zeros|ones|full)": _filled,
    r"arange": _counted,
}


@functools.cache
def _shortcut_for(func: Any) -> Callable[..., Any] | None:
    if func._schema.is_mutable or func.is_view:
        return None
    if torch.Tag.pointwise in func.tags:
        return _broadcast
    name = func._schema.name.removeprefix("aten::")
    return next((each for names, each in _SHORTCUTS.items() if re.fullmatch(names, name)), None)
