"""Whisper as offline modules, around the layers of a checkpoint that transformers has loaded.

The encoder is cut at each attention. What lies between two attentions treats every frame alone, so
it can take any choice of frames, a block at a time. Frames are the first axis of each tensor that
has no heads.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


def _by_head(x: Tensor, heads: int) -> Tensor:
    """From (..., steps, width) to (..., heads, steps, width of a head)."""
    return torch.unflatten(x, -1, (heads, -1)).transpose(-3, -2)


def _joined_heads(x: Tensor) -> Tensor:
    return x.transpose(-3, -2).flatten(-2)


def _queries(attention: Any, x: Tensor) -> Tensor:
    return _by_head(attention.q_proj(x) * attention.scaling, attention.num_heads)


def _keys_and_values(attention: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    """The keys have their steps last, ready for the product with the queries."""
    heads = attention.num_heads
    return _by_head(attention.k_proj(x), heads).mT, _by_head(attention.v_proj(x), heads)


def _feed_forward(layer: Any, x: Tensor) -> Tensor:
    change: Tensor = layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(x))))
    return x + change


class Stem(nn.Module):
    """The encoder's two convolutions, on the five Mel frames that each of its own frames sees."""

    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.first, self.second = encoder.conv1, encoder.conv2
        self.positions = encoder.embed_positions

    def forward(self, mels: Tensor, positions: Tensor) -> Tensor:
        """`mels` is (frames, bands, 5)."""
        patches = mels.unfold(-1, 3, 1).transpose(1, 2).flatten(2)
        x = functional.gelu(_as_linear(self.first, patches))
        # Before the window's first frame, the second convolution sees zeros.
        x = torch.where(2 * positions[:, None, None] + torch.arange(3)[:, None] > 0, x, 0)
        x = functional.gelu(_as_linear(self.second, x.transpose(1, 2).flatten(1)))
        place: Tensor = self.positions(positions)
        return x + place


def _as_linear(convolution: Any, patches: Tensor) -> Tensor:
    return functional.linear(patches, convolution.weight.flatten(1), convolution.bias)


class AfterAttention(nn.Module):
    """The rest of an encoder layer, once its attention is known."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor, attended: Tensor) -> Tensor:
        return _feed_forward(self.layer, x + self.layer.self_attn.out_proj(attended))


class UpToAttention(nn.Module):
    """`before`, and then the queries, keys and values of the layer that follows it."""

    def __init__(self, before: nn.Module, layer: Any) -> None:
        super().__init__()
        self.before, self.norm, self.attention = before, layer.self_attn_layer_norm, layer.self_attn

    def forward(self, first: Tensor, second: Tensor) -> tuple[Tensor, ...]:
        x = self.before(first, second)
        normal = self.norm(x)
        return x, _queries(self.attention, normal), *_keys_and_values(self.attention, normal)


class UpToDecoder(nn.Module):
    """`before`, and then the keys and values that each layer of the decoder attends to, in turn."""

    def __init__(self, before: nn.Module, model: Any) -> None:
        super().__init__()
        self.before, self.norm = before, model.encoder.layer_norm
        self.attentions = nn.ModuleList(layer.encoder_attn for layer in model.decoder.layers)

    def forward(self, x: Tensor, attended: Tensor) -> tuple[Tensor, ...]:
        encoded = self.norm(self.before(x, attended))
        return tuple(y for each in self.attentions for y in _keys_and_values(each, encoded))


def attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    scores = queries @ keys
    shares = (scores - scores.amax(-1, keepdim=True)).exp()
    # There are far fewer results than shares, so it is cheaper to divide the results.
    return _joined_heads(shares @ values / shares.sum(-1, keepdim=True))


def encoder_parts(model: Any) -> list[nn.Module]:
    """Of a `WhisperModel`. Between each two of them comes `attention`."""
    layers = model.encoder.layers
    *befores, last = Stem(model.encoder), *map(AfterAttention, layers)
    return [*map(UpToAttention, befores, layers), UpToDecoder(last, model)]


def keys_and_values(parts: Sequence[nn.Module], mels: Tensor) -> list[Sequence[Tensor]]:
    """Those that each part gives for a whole window."""
    given, found = (mels, torch.arange(len(mels))), list[Sequence[Tensor]]()
    for part in parts[:-1]:
        x, queries, keys, values = part(*given)
        found.append((keys, values))
        given = x, attention(queries, keys, values)
    return [*found, parts[-1](*given)]


class Decoder(nn.Module):
    """Gives the logits after each token, and where in the sound the alignment heads listen."""

    def __init__(self, whisper: Any, alignment: Sequence[tuple[int, slice]]) -> None:
        """Each of `alignment` is a layer, and heads of it whose mean is to be one row."""
        super().__init__()
        self.decoder, self.to_logits = whisper.model.decoder, whisper.proj_out
        self.alignment = [(layer, heads.start, heads.stop) for layer, heads in alignment]

    def forward(self, tokens: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """`keys` and `values` are what `UpToDecoder` gives, each stacked by layer."""
        decoder, listening = self.decoder, []
        positions = functional.embedding(
            torch.arange(tokens.shape[1]), decoder.embed_positions.weight
        )
        x = decoder.embed_tokens(tokens) + positions
        for index, layer in enumerate(decoder.layers):
            own, cross = layer.self_attn, layer.encoder_attn
            normal = layer.self_attn_layer_norm(x)
            own_keys, own_values = _keys_and_values(own, normal)
            read = functional.scaled_dot_product_attention(
                _queries(own, normal), own_keys.mT, own_values, is_causal=True, scale=1
            )
            x = x + own.out_proj(_joined_heads(read))
            scores = _queries(cross, layer.encoder_attn_layer_norm(x)) @ keys[index]
            listening.append(scores.softmax(-1))
            x = x + cross.out_proj(_joined_heads(listening[-1] @ values[index]))
            x = _feed_forward(layer, x)
        rows = [listening[layer][:, first:last].mean(1) for layer, first, last in self.alignment]
        return self.to_logits(decoder.layer_norm(x)), torch.stack(rows, 1)
