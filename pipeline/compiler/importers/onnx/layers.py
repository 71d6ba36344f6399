"""Convolution, pooling, norms, products and attention."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hopline.compiler.importers.onnx.registry import OPERATORS, Unsupported, operator
from hopline.compiler.importers.onnx.shapes import pad_last_axes
from hopline.compiler.rounding import ceil_div

Sizes = list[int] | None
Edges = list[tuple[int, int]]

OPERATORS |= {
    "Einsum": lambda *tensors, equation: torch.einsum(equation, *tensors),
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "GlobalMaxPool": lambda x: x.amax(list(range(2, x.ndim)), keepdim=True),
    "InstanceNormalization": lambda x, scale, bias, epsilon=1e-5: F.instance_norm(
        x, weight=scale, bias=bias, eps=epsilon
    ),
    "LpNormalization": lambda x, axis=-1, p=2: F.normalize(x, p, axis, eps=1e-38),
}


def _spans(kernel: Any, dilations: list[int]) -> list[int]:
    return [(taps - 1) * gap + 1 for taps, gap in zip(kernel, dilations, strict=True)]


def _given_edges(pads: Sizes, rank: int) -> Edges:
    return list(zip(pads[:rank], pads[rank:], strict=True)) if pads else [(0, 0)] * rank


def _shared_out(totals: list[int], auto_pad: str) -> Edges:
    """Half of each total goes before, and half after. SAME_UPPER puts an odd one after."""
    before = [total // 2 if auto_pad == "SAME_UPPER" else total - total // 2 for total in totals]
    return [(first, total - first) for first, total in zip(before, totals, strict=True)]


def _edges(x: Tensor, spans: list[int], strides: list[int], pads: Sizes, auto_pad: str) -> Edges:
    if not auto_pad.startswith("SAME"):
        return _given_edges(pads, len(spans))
    totals = [
        max((ceil_div(size, stride) - 1) * stride + span - size, 0)
        for size, span, stride in zip(x.shape[2:], spans, strides, strict=True)
    ]
    return _shared_out(totals, auto_pad)


def _is_symmetric(edges: Edges, auto_pad: str) -> bool:
    """Whether torch's own padding serves, at every length."""
    return not auto_pad.startswith("SAME") and all(before == after for before, after in edges)


@operator("Conv")
def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Any:
    rank = x.ndim - 2
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    edges = _edges(x, _spans(weight.shape[2:], dilations), strides, pads, auto_pad)
    padding = [before for before, _ in edges]
    if not _is_symmetric(edges, auto_pad):
        x, padding = pad_last_axes(x, edges), [0] * rank
    return getattr(F, f"conv{rank}d")(x, weight, bias, strides, padding, dilations, group)


@operator("ConvTranspose")
def _transposed_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    output_padding: Sizes = None,
    output_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Any:
    rank = x.ndim - 2
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    extra = output_padding or [0] * rank
    edges = _given_edges(pads, rank)
    if output_shape or auto_pad.startswith("SAME"):
        axes = zip(x.shape[2:], strides, _spans(weight.shape[2:], dilations), extra, strict=True)
        full = [(size - 1) * stride + span + more for size, stride, span, more in axes]
        wanted = output_shape or [a * b for a, b in zip(x.shape[2:], strides, strict=True)]
        totals = [a - b for a, b in zip(full, wanted[-rank:], strict=True)]
        edges = _shared_out([max(total, 0) for total in totals], auto_pad)
        if output_shape:
            extra = [more - min(total, 0) for more, total in zip(extra, totals, strict=True)]
    convolve = getattr(F, f"conv_transpose{rank}d")
    padding = [min(edge) for edge in edges]
    y = convolve(x, weight, bias, strides, padding, extra, group, dilations)
    trims = [(min(edge) - edge[0], min(edge) - edge[1]) for edge in edges]
    return pad_last_axes(y, trims) if any(map(any, trims)) else y


def _fits_torch_pooling(edges: Edges, kernel: list[int], auto_pad: str) -> bool:
    is_narrow = all(2 * edge[0] <= taps for edge, taps in zip(edges, kernel, strict=True))
    return is_narrow and _is_symmetric(edges, auto_pad)


@operator("MaxPool")
def _max_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sizes = None,
    pads: Sizes = None,
    storage_order: int = 0,
    strides: Sizes = None,
) -> Any:
    rank = x.ndim - 2
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    edges = _edges(x, _spans(kernel_shape, dilations), strides, pads, auto_pad)
    padding = [before for before, _ in edges]
    if not _fits_torch_pooling(edges, kernel_shape, auto_pad):
        _require_no_window_in_padding(edges, kernel_shape, strides, ceil_mode)
        x, padding = pad_last_axes(x, edges, value=-math.inf), [0] * rank
    pool = getattr(F, f"max_pool{rank}d")
    return pool(x, kernel_shape, strides, padding, dilations, bool(ceil_mode))


def _require_no_window_in_padding(
    edges: Edges, kernel: list[int], strides: list[int], ceil_mode: int
) -> None:
    """ONNX drops a last window that starts in the padding, but torch cannot see ours."""
    axes = zip(edges, kernel, strides, strict=True)
    if ceil_mode and any(after and after + stride > taps for (_, after), taps, stride in axes):
        raise Unsupported("pooling with ceil_mode and uneven padding")


@operator("AveragePool")
def _average_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Any:
    rank = x.ndim - 2
    strides = strides or [1] * rank
    if dilations and set(dilations) != {1}:
        raise Unsupported("AveragePool with dilations")
    edges = _edges(x, kernel_shape, strides, pads, auto_pad)
    pool = getattr(F, f"avg_pool{rank}d")
    if _fits_torch_pooling(edges, kernel_shape, auto_pad):
        padding = [before for before, _ in edges]
        return pool(x, kernel_shape, strides, padding, bool(ceil_mode), bool(count_include_pad))
    _require_no_window_in_padding(edges, kernel_shape, strides, ceil_mode)

    def padded_mean(values: Tensor) -> Any:
        return pool(pad_last_axes(values, edges), kernel_shape, strides, 0, bool(ceil_mode))

    return padded_mean(x) if count_include_pad else padded_mean(x) / padded_mean(torch.ones_like(x))


@operator("BatchNormalization")
def _batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Tensor:
    if training_mode:
        return F.batch_norm(x, None, None, scale, bias, training=True, eps=epsilon)
    return F.batch_norm(x, mean, variance, scale, bias, eps=epsilon)


@operator("LayerNormalization")
def _layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    y = F.layer_norm(x, x.shape[axis:], eps=epsilon) * scale
    return y if bias is None else y + bias


@operator("RMSNormalization")
def _rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return F.rms_norm(x, list(x.shape[axis:]), eps=epsilon) * scale


@operator("GroupNormalization")
def _group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    # Before opset 21, these have a value for each group instead of each channel.
    scale, bias = (each.repeat_interleave(x.shape[1] // len(each)) for each in (scale, bias))
    return F.group_norm(x, num_groups, scale, bias, epsilon)


@operator("Dropout")
def _dropout(x: Tensor, ratio: Any = None, training: Any = None, *, seed: int = 0) -> Tensor:
    return F.dropout(x, 0.5 if ratio is None else float(ratio)) if training else x


@operator("Gemm")
def _matrix_product(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    y = (a.mT if transA else a) @ (b.mT if transB else b)
    y = y if alpha == 1 else alpha * y
    return y if c is None or not beta else y + beta * c


def _split_heads(x: Tensor, heads: int) -> Tensor:
    """To (batch, heads, steps, width), if it is not so already."""
    return x.unflatten(-1, (heads, -1)).transpose(1, 2) if x.ndim == 3 else x


def _join_heads(x: Tensor, like: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2) if like.ndim == 3 else x


@operator("Attention")
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
) -> Tensor:
    if softcap or (is_causal and mask is not None):
        raise Unsupported("Attention with softcap, or with both a mask and is_causal")
    mixed = F.scaled_dot_product_attention(
        _split_heads(query, q_num_heads),
        _split_heads(key, kv_num_heads),
        _split_heads(value, kv_num_heads),
        mask,
        is_causal=bool(is_causal),
        scale=scale,
        enable_gqa=True,
    )
    return _join_heads(mixed, query)


@operator("RotaryEmbedding")
def _rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = _split_heads(x, num_heads)
    width = rotary_embedding_dim or heads.shape[-1]
    cos, sin = ((each if positions is None else each[positions])[:, None] for each in (cos, sin))
    turned, rest = heads[..., :width], heads[..., width:]
    a, b = (turned[..., ::2], turned[..., 1::2]) if interleaved else turned.chunk(2, -1)
    pairs = torch.stack([a * cos - b * sin, a * sin + b * cos], -1 if interleaved else -2)
    return _join_heads(torch.cat([pairs.flatten(-2), rest], -1), x)


@operator("GridSample")
def _grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    return F.grid_sample(x, grid, mode, padding_mode, bool(align_corners))
