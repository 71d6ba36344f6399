"""Resize, and Upsample, which it replaced."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hopline.compiler.importers.onnx.indexing import take_known
from hopline.compiler.importers.onnx.registry import Call, Unsupported, integers, operator
from hopline.program.value import Array

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda place: np.ceil(place - 0.5),
    "round_prefer_ceil": lambda place: np.floor(place + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_TORCH_LINEAR = {3: "linear", 4: "bilinear", 5: "trilinear"}
_TORCH_ALIGNMENTS = ("half_pixel", "pytorch_half_pixel", "align_corners")


@operator("Resize", "Upsample")
def _resize(
    x: Tensor,
    *given: Tensor | None,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    scales: list[float] | None = None,
    call: Call,
) -> Tensor:
    """`given` is the region, the scales and the sizes. Before opset 11, it is only the scales."""
    if antialias or exclude_outside or keep_aspect_ratio_policy != "stretch":
        raise Unsupported("Resize with antialias, exclude_outside or keep_aspect_ratio_policy")
    alignment = coordinate_transformation_mode
    is_old = call.node.opset < 11
    if is_old:
        alignment, given = "asymmetric", (None, *given)
    _, factors, sizes = (*given, None, None, None)[:3]
    if factors is not None and factors.numel():
        scales = factors.tolist()
    along = [axis % x.ndim for axis in axes or range(x.ndim)]
    shape, stretch = list(x.shape), [1.0] * x.ndim
    if scales:
        for axis, scale in zip(along, scales, strict=True):
            shape[axis], stretch[axis] = _scaled_size(x.shape[axis], scale), scale
    elif sizes is not None:
        wanted = integers(sizes)
        if call.sizes.have_changed and call.node.is_constant[3] and not axes:
            wanted = call.sizes.resized(call.node.input_shape, x, wanted)
        for axis, size in zip(along, wanted, strict=True):
            shape[axis], stretch[axis] = size, size / x.shape[axis]
    changed = [axis for axis in range(x.ndim) if shape[axis] != x.shape[axis]]

    # torch's own interpolation is the form that streams along time.
    is_exact_ratio = all(x.shape[axis] * stretch[axis] == shape[axis] for axis in changed)
    torch_can = x.ndim in _TORCH_LINEAR and all(axis > 1 and shape[axis] > 1 for axis in changed)
    if mode == "linear" and alignment in _TORCH_ALIGNMENTS and torch_can and is_exact_ratio:
        corners = alignment == "align_corners"
        return F.interpolate(x, shape[2:], mode=_TORCH_LINEAR[x.ndim], align_corners=corners)
    for axis in changed:
        places = _source_places(x.shape[axis], shape[axis], stretch[axis], alignment)
        if mode == "nearest":
            old_rounding = "floor" if stretch[axis] >= 1 else "ceil"
            nearest = _ROUNDINGS[old_rounding if is_old else nearest_mode](places)
            x = take_known(x, axis, _clipped(nearest, x, axis))
        else:
            x = _blended(x, axis, places, cubic_coeff_a if mode == "cubic" else None)
    return x


def _scaled_size(size: int, scale: float) -> int:
    """Runtimes multiply in float32, which cannot count the steps of a long signal."""
    return size * int(scale) if scale.is_integer() else math.floor(np.float32(size * scale))


def _source_places(old: int, new: int, scale: float, alignment: str) -> Array:
    """Where each step of the result lies among the steps of the source."""
    # Runtimes round in float32, which can decide the nearest neighbour. Whole factors are exact.
    real = np.float64 if scale.is_integer() else np.float32
    steps: Array = np.arange(new, dtype=real)
    if alignment == "asymmetric":
        return steps / scale
    if alignment == "tf_half_pixel_for_nn":
        return (steps + 0.5) / scale
    if alignment == "align_corners":
        return np.asarray(steps * (old - 1) / max(new - 1, 1))
    if alignment == "pytorch_half_pixel" and new == 1:
        return steps
    if alignment in ("half_pixel", "pytorch_half_pixel"):
        return (steps + 0.5) / scale - 0.5
    raise Unsupported(f"Resize with {alignment}")


def _clipped(places: Array, x: Tensor, axis: int) -> Tensor:
    return torch.from_numpy(places.clip(0, x.shape[axis] - 1).astype(np.int64))


def _blended(x: Tensor, axis: int, places: Array, cubic: float | None) -> Tensor:
    """From two neighbours, or from four by Keys' cubic kernel with this coefficient."""
    terms = []
    for offset in (0, 1) if cubic is None else (-1, 0, 1, 2):
        neighbour = np.floor(places) + offset
        gap = abs(places - neighbour)
        if cubic is None:
            weight = 1 - gap
        else:
            near = ((cubic + 2) * gap - (cubic + 3)) * gap**2 + 1
            weight = np.where(gap <= 1, near, cubic * (((gap - 5) * gap + 8) * gap - 4))
        weights = torch.from_numpy(weight).to(x.dtype).reshape(-1, *[1] * (x.ndim - 1 - axis))
        terms.append(x.index_select(axis, _clipped(neighbour, x, axis)) * weights)
    return sum(terms[1:], terms[0])
