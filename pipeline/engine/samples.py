"""Converts between callers' arrays and the engine's, and refuses what would be misread."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from hopline.errors import HoplineError
from hopline.events import events_in
from hopline.graph.spec import MOST_CHANNELS, Spec
from hopline.program.value import Array, DType
from hopline.runtime.guard import LOUDEST, peak_bound
from hopline.text import text_steps


def as_channels_first(samples: Any, channels: int | None) -> Array:
    """Float32 (channels, n). 16-bit and 32-bit integers are scaled to -1..1."""
    array = np.asarray(samples.detach().cpu() if hasattr(samples, "detach") else samples)
    if array.dtype != np.float32:
        if array.dtype in (np.int16, np.int32):
            array = array / (np.iinfo(array.dtype).max + 1)
        elif array.dtype.kind != "f":
            raise HoplineError(
                f"cannot take samples of {array.dtype}.\nPass floats in -1..1, or int16."
            )
        array = array.astype(np.float32)
    shape = array.shape
    array = array[None] if array.ndim == 1 else array
    if array.ndim == 2:
        if channels is None:  # few rows are channels, but not if the columns are fewer still
            transposed = len(array) > MOST_CHANNELS or (len(array) > 8 and shape[-1] <= 2)
            if not transposed:
                return array
        elif len(array) == channels:
            return array
        else:
            transposed = len(shape) == 2 and shape[1] == channels
        if transposed:
            raise HoplineError(
                f"samples of shape {shape} look like (n, channels).\nPass samples.T."
            )
    raise HoplineError(f"samples have shape {shape}.\nPass ({channels or 'channels'}, n).")


def screened(array: Array, refuse_loud: bool) -> tuple[Array, int]:
    """The array with NaN and infinity as zeros, and how many of those there were."""
    if array.dtype.kind != "f" or peak_bound(array) <= LOUDEST:
        return array, 0
    finite = np.isfinite(array)
    array = np.where(finite, array, np.float32(0))
    if refuse_loud and (peak := np.abs(array).max()) > LOUDEST:
        raise HoplineError(
            f"samples reach {peak:.0f}, but full scale is 1.\n"
            "If they are on the 16-bit scale, divide them by 32768."
        )
    return array, int(finite.size - finite.sum())


def as_frames(frames: Any, spec: Spec | None) -> Array:
    """(3, height, width, n), from RGB of (n, height, width, 3) or a single (height, width, 3)."""
    array = np.asarray(frames)
    size = spec.shape[1:] if spec else array.shape[-3:-1]
    if array.dtype != np.uint8 or array.ndim not in (3, 4) or array.shape[-3:] != (*size, 3):
        sides = "{}, {}".format(*size) if spec else "height, width"
        raise HoplineError(
            f"frames are {array.dtype} of shape {array.shape}.\nPass uint8 RGB of (n, {sides}, 3)."
        )
    return array.reshape(-1, *size, 3).transpose(3, 1, 2, 0)


def as_features(features: Any, spec: Spec, check_only: bool = False) -> Array:
    """Features or tokens, as (channels, values, n). One channel may come as (values, n)."""
    array = np.asarray(features.detach().cpu() if hasattr(features, "detach") else features)
    shape, array = array.shape, array[None] if array.ndim == 2 else array
    sort = "integers" if spec.kind == "tokens" else "floats"
    if array.shape[:-1] != spec.shape or array.dtype.kind not in ("iu" if spec.codebooks else "f"):
        fix = "Swap its last two axes." if shape[-1:] == spec.shape[1:] else ""
        raise HoplineError(
            f"{spec.kind} are {array.dtype} of shape {shape}, not {sort} of "
            f"({spec.shape[0]}, {spec.shape[1]}, frames).\n{fix or 'Make them as the graph does.'}"
        )
    _require_known_tokens(array, spec)
    return array if check_only else array.astype(spec.dtype, copy=False)


def _require_known_tokens(array: Array, spec: Spec) -> None:
    if not spec.codebooks or not array.size:
        return
    highest = 2**spec.codebooks.bits - 1
    if array.min() < -1 or array.max() > highest:
        raise HoplineError(f"a token is out of range.\nKeep them from -1 to {highest}.")


def require_fit(chunk: Any, spec: Spec, port: str) -> None:
    """Refuses a chunk that a queue would broadcast, or cast to other values."""
    if not isinstance(chunk, np.ndarray):
        found = f"a {type(chunk).__name__}"
    elif chunk.ndim and chunk.shape[:-1] == spec.shape and _keeps_scale(chunk.dtype, spec.dtype):
        _require_known_tokens(chunk, spec)
        return
    else:
        found = f"{chunk.dtype} of shape {chunk.shape}"
    shape = ", ".join([*map(str, spec.shape), "steps"])
    raise HoplineError(f"the chunk for '{port}' is {found}.\nPass {spec.dtype} of ({shape}).")


def _keeps_scale(given: DType, wanted: str) -> bool:
    """Only tokens mean the same in any integer type. Samples and pixels do not."""
    if wanted == "int64":
        return given.kind in "iu"
    return given == wanted or (given.kind == "f" and wanted == "float32")


def as_steps(given: Any, spec: Spec) -> Array:
    """A caller's input of any kind, in the spec's shape with time last."""
    if spec.kind == "text":
        return text_steps(given)
    if spec.kind == "audio":
        return as_channels_first(given, spec.channels)
    return as_frames(given, spec) if spec.kind == "video" else as_features(given, spec)


def as_chunks(given: Any, specs: Mapping[str, Spec]) -> tuple[dict[str, Array], bool]:
    """What a `Feed` takes, and whether it was flat: given without a channel axis."""
    if type(given) is np.ndarray and len(specs) == 1:  # the usual case, at half the cost
        ((name, spec),) = specs.items()
        return {name: as_steps(given, spec)}, spec.kind == "video" or given.ndim == len(spec.shape)
    if not isinstance(given, Mapping):
        given = dict.fromkeys(specs, given) if len(specs) == 1 else {}
    if not given or not given.keys() <= specs.keys():
        raise HoplineError(f"this graph's inputs are {list(specs)}.\nPass a dict with those keys.")
    is_flat = all(
        specs[name].kind in ("video", "text") or np.ndim(x) == len(specs[name].shape)
        for name, x in given.items()
    )
    return {name: as_steps(x, specs[name]) for name, x in given.items()}, is_flat


def as_given(chunks: Mapping[str, Array], specs: Mapping[str, Spec], is_flat: bool) -> Any:
    """A `Feed`'s output, in callers' forms. After flat input, a single channel is flat too."""
    results: dict[str, Any] = {}
    for name, chunk in chunks.items():
        if specs[name].kind == "events":
            results[name] = events_in(chunk)
        elif specs[name].kind == "video":
            results[name] = np.ascontiguousarray(chunk.transpose(3, 1, 2, 0))
        else:
            results[name] = chunk[0] if is_flat and len(chunk) == 1 else chunk
    return results if len(results) > 1 else next(iter(results.values()))
