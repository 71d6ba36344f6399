"""Fourier transforms, windows and overlap-add. ONNX holds complex numbers as pairs, last."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from hopline.compiler.importers.onnx.registry import (
    Call,
    Unsupported,
    integers,
    number,
    operator,
    torch_dtype,
)

_WINDOW_TERMS = {
    "HannWindow": (0.5, -0.5),
    "HammingWindow": (25 / 46, -21 / 46),
    "BlackmanWindow": (0.42, -0.5, 0.08),
}


def _from_parts(x: Tensor) -> Tensor:
    return x[..., 0] if x.shape[-1] == 1 else torch.complex(x[..., 0], x[..., 1])


@operator("DFT")
def _fourier(
    x: Tensor,
    length: Tensor | None = None,
    axis: Tensor | int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    call: Call,
) -> Tensor:
    default_axis = -2 if call.node.opset >= 20 else 1
    along = (default_axis if axis is None else number(axis)) % x.ndim
    size = None if length is None else number(length)
    if inverse and onesided:
        return torch.fft.irfft(_from_parts(x), size, along).unsqueeze(-1)  # type: ignore[no-any-return]
    forward = torch.fft.rfft if onesided else torch.fft.fft
    return torch.view_as_real((torch.fft.ifft if inverse else forward)(_from_parts(x), size, along))


@operator("STFT")
def _short_time_fourier(
    x: Tensor,
    hop: Tensor,
    window: Tensor | None = None,
    length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    signal = _from_parts(x) if x.ndim == 3 else x
    if window is not None:
        frames = signal.unfold(1, len(window), number(hop)) * window
    elif length is not None:
        frames = signal.unfold(1, number(length), number(hop))
    else:
        raise Unsupported("STFT with neither a window nor a frame length")
    return torch.view_as_real(torch.fft.rfft(frames) if onesided else torch.fft.fft(frames))


@operator(*_WINDOW_TERMS)
def _window(size: Tensor, output_datatype: int = 1, periodic: int = 1, *, call: Call) -> Tensor:
    count = number(size)
    angles = torch.arange(count) * (math.tau / (count if periodic else count - 1))
    terms = [
        weight * (k * angles).cos() for k, weight in enumerate(_WINDOW_TERMS[call.node.operator])
    ]
    return torch.stack(terms).sum(0).to(torch_dtype(output_datatype))


@operator("Col2Im")
def _overlap_add(
    x: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    size, block = tuple(integers(image_shape)), tuple(integers(block_shape))
    pads = pads or [0] * 4
    if len(size) != 2 or pads[:2] != pads[2:]:
        raise Unsupported("Col2Im with uneven padding, or with other than two axes")
    return F.fold(
        x, size, block, tuple(dilations or (1, 1)), tuple(pads[:2]), tuple(strides or (1, 1))
    )
