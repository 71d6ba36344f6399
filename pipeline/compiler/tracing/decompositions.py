"""Operations written in terms of simpler ones, so that they need no rule of their own.

Each takes the positional arguments of its ATen schema, defaults filled in. One that returns
NotImplemented leaves the call as it is.

torch has its own forms of many, which the tracer falls back on. But those import its compiler,
which takes seconds, so the usual ones are here too.
"""

from __future__ import annotations

import itertools
import math
import operator
import re
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hopline.compiler.rounding import ceil_div
from hopline.compiler.tracing import transforms, whole_batches
from hopline.compiler.tracing.portable import HALVES

DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "silu": lambda x: x * x.sigmoid(),
    "relu": lambda x: x.clamp(min=0),
    "leaky_relu": lambda x, slope: torch.where(x < 0, x * slope, x),
    "_prelu_kernel": lambda x, slope: torch.where(x < 0, x * slope, x),
    "hardtanh": torch.clamp,
    "hardsigmoid": lambda x: (x + 3).clamp(0, 6) / 6,
    "hardswish": lambda x: x * (x + 3).clamp(0, 6) / 6,
    "mish": lambda x: x * F.softplus(x).tanh(),
    "clamp_min": lambda x, low: x.clamp(min=low),
    "clamp_max": lambda x, high: x.clamp(max=high),
    "glu": lambda x, dim: x.chunk(2, dim)[0] * x.chunk(2, dim)[1].sigmoid(),
    "masked_fill": lambda x, mask, fill: torch.where(mask, fill, x),
    "polar": lambda radius, angle: torch.complex(radius * angle.cos(), radius * angle.sin()),
    "view_as_real": lambda z: torch.stack([z.real, z.imag], -1),
    "view_as_complex": lambda x: torch.complex(x[..., 0], x[..., 1]),
    "stack": lambda xs, dim: torch.cat([x.unsqueeze(dim) for x in xs], dim),
    "unbind": lambda x, dim: [x.select(dim, index) for index in range(x.shape[dim])],
    "t": lambda x: x.transpose(0, -1),
    "mm": torch.matmul,
    "bmm": torch.matmul,
    "mv": torch.matmul,
    "linear": lambda x, weight, bias: x @ weight.t() if bias is None else x @ weight.t() + bias,
    "constant_pad_nd": lambda x, pad, fill: F.pad(x, pad, value=fill),
    "embedding": lambda table, index, *_: table[index],
    "index_select": lambda x, dim, index: x[(slice(None),) * (dim % x.ndim) + (index,)],
    "masked_select": lambda *args: operator.getitem(*torch.broadcast_tensors(*args)),
    "_softmax": lambda x, dim, _: x.softmax(dim),
    "std": lambda x, *a: _variance(x, *a).sqrt(),
    "var_mean": lambda x, *a: (_variance(x, *a), _mean(x, *a)),
    "std_mean": lambda x, *a: (_variance(x, *a).sqrt(), _mean(x, *a)),
    "uniform": lambda x, low, high, _: torch.rand(x.shape, dtype=x.dtype) * (high - low) + low,
    "normal_functional": lambda x, mean, std, _: torch.randn(x.shape, dtype=x.dtype) * std + mean,
    "exponential": lambda x, rate, _: torch.rand(x.shape).clamp(min=2**-24).log() / -rate,
    **transforms.DECOMPOSITIONS,
    **whole_batches.DECOMPOSITIONS,
}


_ROUNDED_ONCE = re.compile(
    r"silu|gelu|elu|glu|mish|softplus|hardswish|hardsigmoid|lerp"
    r"|linear|.*mm|.*_norm|.*softmax|logsumexp|.*attention"
)


def decomposed(name: str, args: list[Any]) -> Any:
    """In half precision, torch works these out in float32 and rounds only the result."""
    dtype = getattr(args[0], "dtype", None)
    if dtype not in HALVES or not _ROUNDED_ONCE.fullmatch(name):
        return DECOMPOSITIONS[name](*args)
    wide = (x.float() if getattr(x, "dtype", None) == dtype else x for x in args)
    return DECOMPOSITIONS[name](*wide).to(dtype)


def _decomposes(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        DECOMPOSITIONS.update(dict.fromkeys(names, function))
        return function

    return register


def _variance(x: Tensor, *args: Any) -> Tensor:
    """`args` are (dim, correction, keepdim), or only (unbiased,) for the whole tensor."""
    dim, correction, keepdim = args if len(args) == 3 else (None, args[0], False)
    return x.var(dim, correction=1 if correction is None else correction, keepdim=keepdim)


def _mean(x: Tensor, *args: Any) -> Tensor:
    return x.mean(args[0], args[2]) if len(args) == 3 else x.mean()


@_decomposes(*(f"adaptive_avg_pool{rank}d" for rank in "123"))
def _global_average(x: Tensor, sizes: list[int]) -> Any:
    """As a mean, which `running_stats` can replace, if it leaves each axis whole or one step."""
    shrunk = {axis: size for axis, size in enumerate(sizes, -len(sizes)) if size != x.shape[axis]}
    return x.mean(list(shrunk), keepdim=True) if set(shrunk.values()) == {1} else NotImplemented


@_decomposes("split", "unsafe_split", "split_with_sizes", "unsafe_split_with_sizes")
def _split(x: Tensor, sizes: int | list[int], dim: int) -> list[Tensor]:
    if isinstance(sizes, int):  # the last part may end past the tensor, at a fixed place
        sizes = [sizes] * max(ceil_div(x.shape[dim], sizes), 1)
    bounds = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [torch.ops.aten.slice(x, dim, start, end) for start, end in bounds]


@_decomposes("as_strided")
def _strided(x: Tensor, sizes: list[int], strides: list[int], offset: int | None) -> Any:
    """Where it cuts one axis into frames, or only trims and reorders the axes."""
    start = 0 if offset is None else offset - int(x.storage_offset())
    if start < 0 or not x.numel():
        return NotImplemented
    # From the widest stride down, each axis of `x` takes the new axes that stay within it.
    waiting = sorted(range(len(sizes)), key=lambda new: (-strides[new], new))
    waiting = [new for new in waiting if sizes[new] != 1 and strides[new]]
    y, made = x, {}  # for each new axis, the axis of `y` that it has become
    for axis in sorted(range(x.ndim), key=lambda axis: -x.stride()[axis]):
        unit = x.stride()[axis]
        if x.shape[axis] == 1 or not unit:
            continue
        first, start = divmod(start, unit)
        own = [new for new in waiting if strides[new] % unit == 0]
        waiting = [new for new in waiting if new not in own]
        reach = first + 1 + sum((sizes[new] - 1) * strides[new] // unit for new in own)
        if len(own) > 2 or reach > x.shape[axis]:
            return NotImplemented
        y = torch.ops.aten.slice(y, axis, first)
        if len(own) == 2:
            hop, gap = (strides[new] // unit for new in own)
            y = y.unfold(axis, (sizes[own[1]] - 1) * gap + 1, hop)[..., ::gap]
            made[own[1]] = y.ndim - 1
        elif own:
            y = torch.ops.aten.slice(y, axis, 0, None, strides[own[0]] // unit)
        if y.shape[axis] != (count := sizes[own[0]] if own else 1):
            y = torch.ops.aten.slice(y, axis, 0, count)
        made |= dict.fromkeys(own[:1], axis)
    if waiting or start:
        return NotImplemented
    order = [made[new] for new in sorted(made)]
    y = y.permute(*order, *(axis for axis in range(y.ndim) if axis not in order))
    return y.reshape([size if new in made else 1 for new, size in enumerate(sizes)]).expand(sizes)


@_decomposes("index_put")
def _fill_where(x: Tensor, indices: list[Any], values: Tensor, accumulate: bool) -> Any:
    """`x[mask] = number`."""
    *skipped, mask = indices
    is_one_mask = all(index is None for index in skipped) and mask.dtype == torch.bool
    if not is_one_mask or values.ndim or accumulate:
        return NotImplemented
    spread = (..., *[None] * (x.ndim - len(skipped) - mask.ndim))
    return torch.where(mask[spread], values.to(x.dtype), x)


@_decomposes("bernoulli")
def _bernoulli(chance: Tensor, *rest: Any) -> Any:
    """Not the overload with a fixed chance: that is dropout, which was left on by mistake."""
    if len(rest) != 1:
        return NotImplemented
    return (torch.rand(chance.shape) < chance).to(chance.dtype)


@_decomposes("addmm", "baddbmm")
def _add_product(bias: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float) -> Tensor:
    """Without a beta the bias is not read, and models pass uninitialised memory for it."""
    return beta * bias + alpha * (a @ b) if beta else alpha * (a @ b)


@_decomposes("gelu")
def _gelu(x: Tensor, approximate: str) -> Tensor:
    if approximate == "tanh":
        return x * (x * (1 + 0.044715 * x * x) * math.sqrt(8 / math.pi)).sigmoid()
    return 0.5 * x * (1 + (x * math.sqrt(0.5)).erf())


@_decomposes("elu")
def _elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    return torch.where(x > 0, x * scale, (x * input_scale).expm1() * (alpha * scale))


@_decomposes("softplus")
def _softplus(x: Tensor, beta: float, linear_from: float) -> Tensor:
    scaled = x * beta
    return torch.where(scaled > linear_from, x, scaled.exp().log1p() / beta)


@_decomposes("lerp")
def _blend(start: Tensor, end: Tensor, weight: Tensor | float) -> Tensor:
    """It is measured from the nearer end, so that weights of 0 and 1 are both exact."""
    weight = weight if isinstance(weight, Tensor) else start.new_full((), weight)
    is_near_end = weight.abs() >= 0.5
    share = torch.where(is_near_end, weight - 1, weight)
    nearer = torch.where(is_near_end, end, start)
    return share * (end - start) + nearer


@_decomposes("log_softmax", "_log_softmax")
def _log_softmax(x: Tensor, dim: int, _: Any) -> Tensor:
    return x - x.logsumexp(dim, keepdim=True)


@_decomposes("logsumexp")
def _log_sum_exp(x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    peak = x.amax(dims, keepdim=True).clamp(-1e38, 1e38)
    total = (x - peak).exp().sum(dims, keepdim=True).log() + peak
    return total if keepdim else total.squeeze(dims)


@_decomposes("one_hot")
def _one_hot(index: Tensor, classes: int) -> Tensor:
    count = classes if classes >= 0 else int(index.max()) + 1
    return (index[..., None] == torch.arange(count)).long()


@_decomposes("linalg_vector_norm")
def _norm(x: Tensor, order: float, dim: list[int] | None, keepdim: bool, _: Any) -> Tensor:
    dims = dim or list(range(x.ndim))
    if math.isinf(order):
        return (torch.amax if order > 0 else torch.amin)(x.abs(), dims, keepdim)
    return x.abs().pow(order).sum(dims, keepdim).pow(1 / order)


@_decomposes("cdist")
def _distances(a: Tensor, b: Tensor, order: float, _: Any) -> Tensor:
    if order != 2:
        return _norm(a.unsqueeze(-2) - b.unsqueeze(-3), order, [-1], False, None)  # type: ignore[no-any-return]
    squares = (a * a).sum(-1, keepdim=True) - 2 * (a @ b.mT) + (b * b).sum(-1).unsqueeze(-2)
    return squares.clamp(min=0).sqrt()


def _standardised(x: Tensor, dims: list[int], eps: float) -> Tensor:
    variance = x.var(dims, correction=0, keepdim=True)
    return (x - x.mean(dims, keepdim=True)) * (variance + eps).rsqrt()


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, trailing: int = 0) -> Tensor:
    spread = (..., *[None] * trailing)
    x = x if weight is None else x * weight[spread]
    return x if bias is None else x + bias[spread]


@_decomposes("layer_norm")
def _layer_norm(x: Tensor, shape: list[int], weight: Any, bias: Any, eps: float, _: bool) -> Tensor:
    return _affine(_standardised(x, list(range(-len(shape), 0)), eps), weight, bias)


@_decomposes("rms_norm")
def _rms_norm(x: Tensor, shape: list[int], weight: Any, eps: float | None) -> Tensor:
    power = (x * x).mean(list(range(-len(shape), 0)), keepdim=True)
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    return _affine(x * (power + eps).rsqrt(), weight, None)


@_decomposes("group_norm")
def _group_norm(x: Tensor, groups: int, weight: Any, bias: Any, eps: float, _: bool) -> Tensor:
    grouped = _standardised(x.unflatten(1, (groups, -1)), list(range(2, x.ndim + 1)), eps)
    return _affine(grouped.flatten(1, 2), weight, bias, x.ndim - 2)


def _channel_norm(first_axes: list[int]) -> Callable[..., Tensor]:
    """Batch and instance norm differ only in whether their statistics span the batch axis."""

    def norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any) -> Tensor:
        from_input, _, eps, _ = rest
        if from_input:
            x = _standardised(x, [*first_axes, *range(2, x.ndim)], eps)
        else:
            weight = _affine((variance + eps).rsqrt(), weight, None)
            bias = _affine(-mean, weight, bias)
        return _affine(x, weight, bias, x.ndim - 2)

    return norm


DECOMPOSITIONS |= {"batch_norm": _channel_norm([0]), "instance_norm": _channel_norm([])}


@_decomposes("_native_batch_norm_legit_no_training")
def _exported_batch_norm(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Its other two results serve only training."""
    *weights, momentum, eps = rest
    y = DECOMPOSITIONS["batch_norm"](x, *weights, False, momentum, eps, False)
    return y, torch.empty(0), torch.empty(0)


@_decomposes("pixel_shuffle")
def _pixel_shuffle(x: Tensor, factor: int) -> Tensor:
    x = x.unflatten(-3, (-1, factor, factor))
    return x.movedim((-4, -3), (-3, -1)).flatten(-2).flatten(-3, -2)


@_decomposes("pixel_unshuffle")
def _pixel_unshuffle(x: Tensor, factor: int) -> Tensor:
    x = x.unflatten(-1, (-1, factor)).unflatten(-3, (-1, factor))
    return x.movedim((-3, -1), (-4, -3)).flatten(-5, -3)


@_decomposes("im2col")
def _patches(x: Tensor, kernel: Any, dilation: Any, padding: Any, stride: Any) -> Tensor:
    x = F.pad(x, (padding[1], padding[1], padding[0], padding[0]))
    for axis in (0, 1):
        span = (kernel[axis] - 1) * dilation[axis] + 1
        x = x.unfold(-2, span, stride[axis])[..., :: dilation[axis]]
    return x.movedim((-2, -1), (-4, -3)).flatten(-2).flatten(-4, -2)


def _taper(window: Tensor | None, size: int | None, n_fft: int) -> Tensor:
    window = torch.ones(size or n_fft) if window is None else window
    spare = n_fft - len(window)
    return F.pad(window, (spare // 2, spare - spare // 2))


@_decomposes("stft")
def _stft(x: Tensor, n_fft: int, hop: int | None, size: Any, window: Any, *rest: Any) -> Tensor:
    if isinstance(rest[1], str):  # the overload that pads for itself
        centred, mode = rest[:2]
        rest = rest[2:]
        if centred:
            x = F.pad(x.unsqueeze(-2), (n_fft // 2,) * 2, mode).squeeze(-2)
    normalised, one_sided, as_complex = rest[:3]
    frames = x.unfold(-1, n_fft, hop or n_fft // 4) * _taper(window, size, n_fft)
    whole = one_sided is False or frames.is_complex()
    transform = torch.fft.fft if whole else torch.fft.rfft
    spectrum: Tensor = transform(frames, norm="ortho" if normalised else None).transpose(-1, -2)
    return spectrum if as_complex or x.is_complex() else torch.view_as_real(spectrum)


@_decomposes("istft")
def _istft(z: Tensor, n_fft: int, hop: int | None, size: Any, window: Any, *rest: Any) -> Tensor:
    centred, normalised, _, length, as_complex = rest
    hop, taper = hop or n_fft // 4, _taper(window, size, n_fft)
    inverse = torch.fft.ifft if as_complex else torch.fft.irfft
    frames = inverse(z, n_fft, -2, "ortho" if normalised else None) * taper[:, None]
    total = (z.shape[-1] - 1) * hop + n_fft

    def overlap_add(frames: Tensor) -> Tensor:
        return F.fold(frames, (1, total), (1, n_fft), stride=(1, hop)).flatten(-3)

    start = n_fft // 2 if centred else 0
    weight = overlap_add(taper.square()[:, None].expand(n_fft, z.shape[-1]))
    audio = overlap_add(frames) / weight.clamp(min=1e-20)
    return F.pad(audio, (-start, -start if length is None else start + length - total))


def _for_each_head(x: Tensor, heads: int) -> Tensor:
    """Repeats grouped keys or values for each head.

    transformers does this itself at the lengths where it passes a mask. We make the same calls, so
    that the traces at all lengths line up.
    """
    *batch, groups, steps, width = x.shape
    if groups == heads:
        return x
    copies = x.unsqueeze(-3).expand(*batch, groups, heads // groups, steps, width)
    return copies.reshape(*batch, heads, steps, width)


@_decomposes("scaled_dot_product_attention")
def _attention(query: Tensor, key: Tensor, value: Tensor, mask: Any, *rest: Any) -> Tensor:
    dropout, causal, scale, grouped = rest
    if grouped:
        key, value = (_for_each_head(x, query.shape[-3]) for x in (key, value))
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
    if causal:
        earlier = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
        # torch's kernel for the CPU takes a mask as well, and applies both.
        shut = False if mask is None or mask.dtype == torch.bool else -math.inf
        mask = earlier if mask is None else torch.where(earlier, mask, shut)
    if mask is not None:  # in one form, since callers switch between them as the input grows
        if mask.dtype == torch.bool:
            mask = torch.zeros(mask.shape, dtype=query.dtype).masked_fill(~mask, -math.inf)
        mask = mask[(None,) * (scores.ndim - mask.ndim)]
        scores = scores + mask.expand(len(scores), *mask.shape[1:])
    return F.dropout(torch.ops.aten._safe_softmax(scores, -1), dropout) @ value
