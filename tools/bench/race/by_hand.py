"""Streaming forms of the suite's models with caches written by hand, as a careful user would."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from hopline.models.speech.detectors import KeywordSpotter
from hopline.models.transformer import CausalTransformer
from hopline.tools.bench.race.models import CausalConv, Memory, Residual, Upsample


class Step(nn.Module):
    """`(hop, *state)` to `(output, *state)`. Called without state, it starts from zeros."""

    def forward(self, x: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        self._old, self._new = iter(state), list[Tensor]()
        return self.advance(x), *self._new

    def advance(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def recall(self, *shape: Any) -> Tensor:
        old = next(self._old, None)
        return torch.zeros(shape) if old is None else old

    def with_past(self, x: Tensor, steps: int, axis: int) -> Tensor:
        axis %= x.ndim
        joined = torch.cat([self.recall(*x.shape[:axis], steps, *x.shape[axis + 1 :]), x], axis)
        self._new.append(joined[(slice(None),) * axis + (slice(-steps, None),)])
        return joined


def as_convolution(layer: Upsample) -> CausalConv:
    """One with `stride` times the outputs, which are the phases of the result."""
    weight, stride = layer.conv.weight.detach(), layer.stride
    conv = CausalConv(len(weight), stride * weight.shape[1], 2)
    conv.weight.data = (
        weight.unflatten(2, (2, stride)).flip(2).permute(3, 1, 0, 2).flatten(0, 1).contiguous()
    )
    assert conv.bias is not None and layer.conv.bias is not None
    conv.bias.data = layer.conv.bias.detach().repeat(stride)
    return conv


class Convolutions(Step):
    """Steps (1, channels, time) through the suite's layers.

    `form` is `conv`; `matmul`, for matrix products over time-major caches; or `cached_conv`.
    """

    def __init__(self, model: nn.Module, form: str) -> None:
        super().__init__()
        self.model, self.form, self.axis = model, form, 0 if form == "matmul" else 2
        self._phases = {m: as_convolution(m) for m in model.modules() if isinstance(m, Upsample)}
        self.phases = nn.ModuleList(self._phases.values())
        convs = (m for m in self.modules() if isinstance(m, nn.Conv1d))
        self._convs = {conv: self._prepared(conv) for conv in convs}

    def _prepared(self, conv: Any) -> Callable[[Tensor], Tensor]:
        taps, gap = conv.kernel_size[0], conv.dilation[0]
        reach, weight, bias = (taps - 1) * gap, conv.weight.detach(), conv.bias.detach()
        if self.form == "cached_conv":
            import cached_conv.convs

            layer = cached_conv.convs.CachedConv1d(
                conv.in_channels, conv.out_channels, taps, dilation=gap, padding=(reach, 0)
            )
            layer.weight.data, layer.bias.data = weight, bias
            return layer  # type: ignore[no-any-return]
        matrix = weight.permute(2, 1, 0).flatten(0, 1).contiguous()

        def apply(x: Tensor) -> Tensor:
            count = int(x.shape[self.axis])
            x = self.with_past(x, reach, self.axis) if reach else x
            if self.form == "conv":
                return F.conv1d(x, weight, bias, dilation=gap)
            if reach:
                x = x[torch.arange(count)[:, None] + gap * torch.arange(taps)].flatten(1)
            return torch.addmm(bias, x, matrix)

        return apply

    def advance(self, x: Tensor) -> Tensor:
        return (
            self.through(self.model, x) if self.axis else self.through(self.model, x[0].T).T[None]
        )

    def through(self, layer: nn.Module, x: Tensor) -> Tensor:
        if isinstance(layer, nn.Sequential):
            for each in layer:
                x = self.through(each, x)
            return x
        if isinstance(layer, Residual):
            return self.through(layer.shortcut, x) + self.through(layer.branch, x)
        if isinstance(layer, nn.Conv1d):
            return self._convs[layer](x)
        if isinstance(layer, Upsample):
            y, width = self.through(self._phases[layer], x), layer.conv.out_channels
            if not self.axis:
                return y.reshape(-1, width)
            return y.reshape(layer.stride, width, -1).permute(1, 2, 0).reshape(1, width, -1)
        if isinstance(layer, Memory):
            start = [self.recall(layer.lstm.num_layers, 1, layer.lstm.hidden_size) for _ in "hc"]
            y, last = layer.lstm(x.permute(2, 0, 1) if self.axis else x[:, None], start)
            self._new += last
            return y.permute(1, 2, 0) if self.axis else y[:, 0]  # type: ignore[no-any-return]
        return layer(x)  # type: ignore[no-any-return]


class Keywords(Convolutions):
    """`KeywordSpotter.classify`, with its norms folded."""

    def __init__(self, spotter: Any, form: str) -> None:
        assert isinstance(spotter, KeywordSpotter)
        stem: Any = copy.deepcopy(spotter.stem)
        scale = stem[0].weight / (stem[0].running_var + stem[0].eps).sqrt()
        shift = stem[0].bias - scale * stem[0].running_mean
        stem[1].bias.data += (stem[1].weight * shift[:, None]).sum((1, 2))
        stem[1].weight.data *= scale[:, None]
        pairs: list[Any] = [stem[1:3], *spotter.blocks]
        super().__init__(nn.Sequential(*(fuse_conv_bn_eval(*x) for x in pairs), spotter.head), form)
        self._pooled = spotter.pooled_frames

    def through(self, layer: nn.Module, x: Tensor) -> Tensor:
        stem, *blocks, head = self._convs
        x = self._convs[stem](torch.cat([x, x - x.mean(1, keepdim=True)], 1)).relu()
        for block in blocks:
            gap = block.dilation[0]
            earlier = self.with_past(x, gap, self.axis).narrow(
                self.axis, 0, int(x.shape[self.axis])
            )
            x = (earlier + self._convs[block](x)).relu()
        x = self.with_past(x, self._pooled - 1, self.axis)
        pooled = F.avg_pool1d(x if self.axis else x.T[None], self._pooled, 1)
        return self._convs[head](pooled if self.axis else pooled[0].T)


class Transformer(Step):
    """With a cache of rotated keys and of values for each layer."""

    def __init__(self, model: CausalTransformer) -> None:
        super().__init__()
        self.model = model

    def advance(self, x: Tensor) -> Tensor:
        count, past, start = int(x.shape[1]), self.model.window - 1, self.recall(1)
        self._new.append(start + count)
        asking, asked = torch.arange(count)[:, None], torch.arange(-past, count)
        angles = (start + asking) * self.model.speeds
        cos, sin = angles.cos(), angles.sin()
        is_near = (asking >= asked) & (asking - asked <= past)
        mask = torch.where(is_near & (start + asked >= 0), 0.0, -1e30)
        layer: Any
        for layer in self.model.layers:
            parts = layer.project(x).reshape(count, 3, layer.heads, -1).permute(1, 2, 0, 3)
            a, b = parts[:2].chunk(2, -1)
            query, key = torch.cat([a * cos - b * sin, a * sin + b * cos], -1)
            key, value = self.with_past(key, past, 1), self.with_past(parts[2], past, 1)
            scores = query @ key.transpose(1, 2) * int(query.shape[-1]) ** -0.5 + mask
            x = x + layer.merge((scores.softmax(-1) @ value).transpose(0, 1).reshape(1, count, -1))
            x = x + layer.feed(x)
        return x
