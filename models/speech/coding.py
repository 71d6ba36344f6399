"""Codecs as a graph calls them: audio is (channels, samples), tokens (channels, stages, time)."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import hopline
from hopline.models.flow.model import FlowModel
from hopline.models.offset import OffsetRemover
from hopline.models.speech.codec import Codec
from hopline.models.speech.configs import HOP, RATE
from hopline.tokens import UNUSED

_KEPT = 0.6  # of the level, for each frame that EnCodec or Mimi goes without


class Encoder(nn.Module):
    """Audio to tokens, by any of the codecs. `stages(like)` says how many each frame may use."""

    def __init__(self, model: Any, stages: Callable[[Tensor], Tensor], denoiser: FlowModel | None):
        super().__init__()
        self.model, self.stages, self.denoiser = model, stages, denoiser
        self.offset = OffsetRemover(RATE, HOP)

    def _all_stages(self, audio: Tensor) -> Tensor:
        model = self.model
        if isinstance(model, Codec):
            spectrum = model.mel.stft(self.offset(audio))
            return model.encode(self.denoiser(spectrum) if self.denoiser else spectrum).mT
        latent = model.encoder(audio[:, None])
        latent = latent.latents if model.config.model_type == "mimi" else latent
        tokens: Tensor = model.quantizer.encode(latent).transpose(0, 1)
        return tokens

    def forward(self, audio: Tensor) -> Tensor:
        tokens = self._all_stages(audio)
        stage = torch.arange(tokens.shape[1], device=tokens.device)[:, None]
        return torch.where(stage + 1 <= self.stages(tokens), tokens, UNUSED)


def _summed(quantiser: Any, tokens: Tensor) -> Tensor:
    """As the quantiser's own `decode`, but any stage of any frame may be missing."""
    terms = [
        torch.where(stage[:, None] > UNUSED, layer.decode(stage.clamp(min=0)), 0)
        for layer, stage in zip(quantiser.layers, tokens.unbind(1), strict=False)
    ]
    total: Tensor = sum(terms[1:], terms[0])
    project = getattr(quantiser, "output_proj", None)
    return project(total) if project else total


class Decoder(nn.Module):
    """Tokens to audio. For EnCodec and Mimi, a lost frame repeats the last one, more quietly."""

    def __init__(self, model: Any, hop: int) -> None:
        super().__init__()
        self.model, self.hop = model, hop

    def forward(self, tokens: Tensor) -> Tensor:
        if isinstance(self.model, Codec):
            return self.model.decode(tokens.mT)

        def conceal(state: tuple[Tensor, Tensor], frame: Tensor) -> tuple[Any, Any]:
            last_frame, level = state
            came = frame[:, :1] > UNUSED
            state = torch.where(came, frame, last_frame), torch.where(came, 1, level * _KEPT)
            return state, state

        start = (
            tokens.new_zeros(tokens.shape[:2]),
            torch.zeros(len(tokens), 1, device=tokens.device),
        )
        held, level = hopline.scan(conceal, start, tokens)
        gains = level[:, 0, :, None].expand(-1, -1, self.hop).flatten(1)
        return self._sound(held)[:, 0] * gains  # type: ignore[no-any-return]

    def _sound(self, tokens: Tensor) -> Tensor:
        model, quantiser = self.model, self.model.quantizer
        if model.config.model_type == "encodec":
            return model.decoder(_summed(quantiser, tokens))  # type: ignore[no-any-return]
        first = quantiser.num_semantic_quantizers
        latent = _summed(quantiser.semantic_residual_vector_quantizer, tokens[:, :first])
        latent = latent + _summed(quantiser.acoustic_residual_vector_quantizer, tokens[:, first:])
        return model.decoder(latent).audio_values  # type: ignore[no-any-return]
