"""Whether a GPU is there and works, and how to keep its arithmetic exact.

Importing torch takes seconds, so the card is looked for through NVIDIA's driver itself.
"""

from __future__ import annotations

import ctypes
import functools
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_NON_BLOCKING = 1  # a stream that does not wait for the default one, which other threads may use


def _call_driver(function: str, *arguments: Any) -> None:
    if status := getattr(ctypes.CDLL(_DRIVER), function)(*arguments):
        raise OSError(f"{function} failed with CUDA error {status}")


@functools.cache
def cards() -> list[str]:
    """Each CUDA device's name and serial number, in the order of their numbers."""
    count, device = ctypes.c_int(), ctypes.c_int()
    name, serial, found = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16), []
    try:
        _call_driver("cuInit", 0)
        _call_driver("cuDeviceGetCount", ctypes.byref(count))
        for index in range(count.value):
            _call_driver("cuDeviceGet", ctypes.byref(device), index)
            _call_driver("cuDeviceGetName", name, len(name), device)
            _call_driver("cuDeviceGetUuid", serial, device)
            found.append(f"{name.value.decode()} ({serial.raw.hex()})")
    except OSError:
        return []
    return found


def identity() -> str | None:
    """The driver's version, and the cards. None if there is no card."""
    if not cards():
        return None
    version = ctypes.c_int()
    _call_driver("cuDriverGetVersion", ctypes.byref(version))
    return f"CUDA {version.value}: {', '.join(cards())}"


def create_stream() -> int:
    """The address of a new CUDA stream. This thread must have used the card already."""
    stream = ctypes.c_void_p()
    _call_driver("cuStreamCreate", ctypes.byref(stream), _NON_BLOCKING)
    assert stream.value
    return stream.value


def why_unusable(card: int = 0) -> str | None:
    """Why torch cannot use the card, or None if it can.

    torch also calls a card available that it has no code for, so this runs a kernel.
    """
    import torch

    if torch.version.cuda is None:
        return f"PyTorch {torch.__version__} was built without CUDA"
    with warnings.catch_warnings(action="ignore"):  # torch's own, about what is returned here
        if not torch.cuda.is_available():
            return "PyTorch finds no CUDA device or driver"
        try:
            torch.ones(1, device=f"cuda:{card}").add(1).item()
        except Exception as error:  # torch's errors share no base
            return f"PyTorch {torch.__version__} cannot use this card ({first_line(error)})"
    return None


def first_line(error: BaseException) -> str:
    """CUDA's errors go on with a paragraph on how to debug kernels."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


# torch's switches are for the whole process, so only the last thread to leave puts them back.
_switch_lock = threading.Lock()
_saved_precisions: list[list[str]] = []  # an entry for each `true_float32` that is open


@contextmanager
def true_float32() -> Iterator[None]:
    """Turns off TF32, which is cuDNN's default and is off by 1e-3."""
    import torch

    backends = cast(Any, torch.backends)
    # The first is for all of CUDA. The other two follow it, unless they were set themselves.
    switches = (backends.cudnn, backends.cudnn.conv, backends.cuda.matmul)
    with _switch_lock:
        _saved_precisions.append([switch.fp32_precision for switch in switches])
        for switch in switches:
            _set_precision(switch, "ieee")
    try:
        yield
    finally:
        with _switch_lock:
            saved = _saved_precisions.pop()
            if not _saved_precisions:
                for switch, precision in zip(switches, saved, strict=True):
                    _set_precision(switch, precision)


def _set_precision(switch: Any, precision: str) -> None:
    """A switch at "none" reads as the one that it follows. It is left following where it can."""
    if switch.fp32_precision != precision:
        switch.fp32_precision = "none"
    if switch.fp32_precision != precision:
        switch.fp32_precision = precision
