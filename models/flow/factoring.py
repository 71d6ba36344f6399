"""Compression by SVD: a convolution becomes a depthwise one and then a pointwise one."""

from __future__ import annotations

import math
from typing import Any, get_args

import torch
from torch import nn

_Conv = nn.Conv1d | nn.Conv2d | nn.Conv3d


def _factored(conv: _Conv, rank: int) -> nn.Module:
    outputs, inputs, *kernel = conv.weight.shape
    filters = conv.weight.detach().flatten(2).transpose(0, 1)  # (inputs, outputs, taps)
    mixes, strengths, shapes = torch.linalg.svd(filters, full_matrices=False)
    root = strengths[:, :rank].sqrt()
    layer: Any = type(conv)
    depthwise = layer(
        inputs,
        inputs * rank,
        conv.kernel_size,
        conv.stride,
        conv.padding,
        conv.dilation,
        groups=inputs,
        bias=False,
        padding_mode=conv.padding_mode,
    )
    pointwise = layer(inputs * rank, outputs, 1, bias=False)
    depthwise.weight.data = (shapes[:, :rank] * root[..., None]).reshape(-1, 1, *kernel)
    mixed = (mixes[..., :rank] * root[:, None]).transpose(0, 1)
    pointwise.weight.data = mixed.reshape(outputs, -1, *[1] * len(kernel)).contiguous()
    pointwise.bias = conv.bias
    return nn.Sequential(depthwise, pointwise)


def factor(network: nn.Module, rank: int) -> int:
    """Factors, in place, each convolution that it makes cheaper. Returns how many."""
    count = 0
    for parent in list(network.modules()):
        for name, conv in list(parent.named_children()):
            # A subclass has a `forward` of its own, which two plain layers would not repeat.
            if isinstance(conv, _Conv) and type(conv) in get_args(_Conv) and conv.groups == 1:
                taps, outputs = math.prod(conv.kernel_size), conv.out_channels
                if rank * (taps + outputs) < 0.8 * taps * outputs:
                    setattr(parent, name, _factored(conv, rank))
                    count += 1
    return count
