"""Every form of `torch.fft`, written with the four transforms along one axis that have rules."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, fft

_OPPOSITE = {None: "forward", "backward": "forward", "forward": "backward", "ortho": "ortho"}


def _hfft(x: Tensor, n: int | None, dim: int, norm: str | None) -> Any:
    return fft.irfft(x.conj(), n, dim, _OPPOSITE[norm])


def _ihfft(x: Tensor, n: int | None, dim: int, norm: str | None) -> Any:
    return fft.rfft(x, n, dim, _OPPOSITE[norm]).conj().resolve_conj()


def _axis_by_axis(
    on_last: Callable[..., Any], on_others: Callable[..., Any], gives_real: bool = False
) -> Callable[..., Tensor]:
    """Only the last axis is one-sided. Its transform is the one that takes or gives real values."""

    def transform(x: Tensor, sizes: list[int] | None, dims: list[int] | None, norm: Any) -> Tensor:
        dims = dims or list(range(-len(sizes or x.shape), 0))
        given: list[int | None] = [*sizes] if sizes else [None] * len(dims)
        counts: list[int | None] = [
            x.shape[dim] if size == -1 else size for size, dim in zip(given, dims, strict=True)
        ]
        if sizes and sizes[-1] == -1 and gives_real:
            counts[-1] = None
        steps = list(zip([on_others] * (len(dims) - 1) + [on_last], counts, dims, strict=True))
        for along_one, count, dim in steps if gives_real else reversed(steps):
            x = along_one(x, count, dim, norm)
        return x

    return transform


_SEVERAL_AXES = {
    "fft": _axis_by_axis(fft.fft, fft.fft),
    "ifft": _axis_by_axis(fft.ifft, fft.ifft),
    "rfft": _axis_by_axis(fft.rfft, fft.fft),
    "irfft": _axis_by_axis(fft.irfft, fft.ifft, gives_real=True),
    "hfft": _axis_by_axis(fft.hfft, fft.fft, gives_real=True),
    "ihfft": _axis_by_axis(fft.ihfft, fft.ifft),
}

# Exported programs hold the three operations below. They give the scaling as an index into these.
_FORWARD_NORMS = ("backward", "ortho", "forward")
_INVERSE_NORMS = _FORWARD_NORMS[::-1]


def _real_to_complex(x: Tensor, dims: list[int], scaling: int, one_sided: bool) -> Any:
    return (fft.rfftn if one_sided else fft.fftn)(x, None, dims, _FORWARD_NORMS[scaling])


def _complex_to_real(x: Tensor, dims: list[int], scaling: int, last_size: int) -> Any:
    return fft.irfftn(x, [-1] * (len(dims) - 1) + [last_size], dims, _INVERSE_NORMS[scaling])


def _complex_to_complex(x: Tensor, dims: list[int], scaling: int, is_forward: bool) -> Any:
    if is_forward:
        return fft.fftn(x, None, dims, _FORWARD_NORMS[scaling])
    return fft.ifftn(x, None, dims, _INVERSE_NORMS[scaling])


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "fft_hfft": _hfft,
    "fft_ihfft": _ihfft,
    **{f"fft_{name}{axes}": each for name, each in _SEVERAL_AXES.items() for axes in "2n"},
    "_fft_r2c": _real_to_complex,
    "_fft_c2r": _complex_to_real,
    "_fft_c2c": _complex_to_complex,
}
