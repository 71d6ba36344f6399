"""The part of tracing that must see a model's calls as Python makes them, before torch does."""

from __future__ import annotations

import numbers
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hopline import primitives, progress
from hopline.compiler.tracing.calls import leaves

if TYPE_CHECKING:
    from hopline.compiler.tracing.tracer import Tracer

HALVES = (torch.float16, torch.bfloat16)
# These read a tensor's values without an operation that the tracer would see.
_EXPORTS = {"numpy", "tolist", "__array__", "__dlpack__", "__deepcopy__", "__reduce_ex__"}
_NUMBERS = {"__float__", "__int__", "__index__"}
_FROM_LISTS = {"tensor", "as_tensor", "asarray", "new_tensor"}


def portable(tensor: Tensor) -> Tensor:
    """On the CPU. Half precision is a way to store weights, so it becomes float32."""
    wider = {**dict.fromkeys(HALVES, torch.float32), torch.complex32: torch.complex64}
    return tensor.detach().to("cpu", wider.get(tensor.dtype, tensor.dtype))


class Portable(TorchFunctionMode):
    """Keeps a model on the CPU, whatever it asks for, and out of fused attention.

    Given a tracer, it also tells that of the calls which never reach ATen: Hopline's own
    operations, and those that hand a tensor's values to Python.
    """

    def __init__(self, tracer: Tracer | None = None) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        progress.stop_if_interrupted()
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if self._tracer:
            if getattr(func, "__module__", "") == primitives.__name__:
                return self._tracer.primitive(func, kwargs)
            if name in _EXPORTS or name in _NUMBERS:
                self._tracer.note_export("item" if name in _NUMBERS else name, args[:1])
            elif name in _FROM_LISTS:
                lists = [x for x in (*args, *kwargs.values()) if isinstance(x, list | tuple)]
                self._tracer.note_export(name, lists)
            elif name in ("__getitem__", "__setitem__"):
                args = (_sliced_in_full(args[0], args[1]), *args[1:])
        if func is Tensor.cuda:
            return args[0]
        widens = _mixes_precisions(name, (args, kwargs))

        def changed(arg: Any) -> Any:
            if isinstance(arg, Tensor):
                return arg.float() if widens and arg.dtype in HALVES else arg
            is_gpu = isinstance(arg, str) and arg.startswith(("cuda", "mps"))
            return torch.device("cpu") if is_gpu or isinstance(arg, torch.device) else arg

        return func(*map(changed, args), **{key: changed(arg) for key, arg in kwargs.items()})


def _mixes_precisions(name: str, args: Any) -> bool:
    """Whether something cast to half precision meets weights, which are float32 by now."""
    if name in ("to", "type_as") or name.endswith("_"):  # casts and writes keep their own type
        return False
    dtypes = {x.dtype for x in leaves(args) if isinstance(x, Tensor) and x.ndim}
    return torch.float32 in dtypes and not dtypes.isdisjoint(HALVES)


def _sliced_in_full(x: Tensor, index: Any) -> Tensor:
    """torch skips a slice whose stop is past the end. On a longer signal it would cut."""
    for axis, entry in _by_axis(index, x.ndim):
        is_prefix = isinstance(entry, slice) and isinstance(entry.stop, numbers.Integral)
        if is_prefix and axis < x.ndim and entry.stop > x.shape[axis]:
            x = torch.ops.aten.slice(x, axis, 0, entry.stop)
    return x


def _by_axis(index: Any, ndim: int) -> Iterator[tuple[int, Any]]:
    """Each entry of an index, with the first axis that it applies to."""

    def axes_taken(entry: Any) -> int:
        if entry is None or entry is Ellipsis or isinstance(entry, bool):
            return 0
        return entry.ndim if getattr(entry, "dtype", None) in (torch.bool, bool) else 1

    entries = index if isinstance(index, tuple) else (index,)
    axis = 0
    for entry in entries:
        yield axis, entry
        if entry is Ellipsis:
            axis += ndim - sum(map(axes_taken, entries))
        else:
            axis += axes_taken(entry)
