"""A speech codec in SoundStream's shape: causal encoder, residual VQ, and a causal decoder whose
Mel bands the flow vocoder turns into sound.
"""

from __future__ import annotations

import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import hopline
from hopline.models.flow.rephaser import Rephaser
from hopline.models.flow.tasks import MEL_BANDS, FlowConfig
from hopline.models.spectral import MEL_FLOOR, Istft
from hopline.models.speech.configs import HOP, WINDOW, CodecConfig
from hopline.models.speech.layers import LogMel, with_past
from hopline.tokens import UNUSED

_CENTRE, _SPREAD = -8.0, 2.0  # of log-Mel values
_GUESSED_FRAMES, _FADE = 3, 0.3  # a longer loss fades by this much a frame, in nepers
# Frames with made-up phases partly cancel each other, which costs 1.7 dB. The encoder makes up for
# it, so that stored bitstreams decode as they always did.
_MAKE_UP = 10 ** (1.7 / 20)


class _Block(nn.Module):
    """A residual block that mixes each frame with the one `lag` frames before it."""

    def __init__(self, width: int, lag: int) -> None:
        super().__init__()
        self.lag, self.norm = lag, nn.LayerNorm(width)
        self.mix, self.merge = nn.Linear(2 * width, width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        change: Tensor = self.merge(F.gelu(self.mix(with_past(self.norm(x), self.lag))))
        return x + change


class _Network(nn.Module):
    """The encoder or the decoder: causal residual blocks over (batch, frames, values)."""

    def __init__(self, inputs: int, width: int, outputs: int, lags: tuple[int, ...]) -> None:
        super().__init__()
        self.read = nn.Linear(3 * inputs, width)
        self.blocks = nn.Sequential(*(_Block(width, lag) for lag in lags))
        self.write = nn.Linear(width, outputs)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.write(self.blocks(self.read(with_past(x, 1, 2))))
        return y


class ResidualQuantiser(nn.Module):
    """Each stage codes what the stages before it left over."""

    books: Tensor

    def __init__(self, config: CodecConfig) -> None:
        super().__init__()
        self.register_buffer("books", torch.zeros(config.stages, 2**config.bits, config.latent))

    def forward(self, latent: Tensor) -> Tensor:
        """(..., latent) to tokens of (..., stages)."""
        tokens = []
        for book in self.books:
            tokens.append((0.5 * book.square().sum(1) - latent @ book.T).argmin(-1))
            latent = latent - book[tokens[-1]]
        return torch.stack(tokens, -1)

    def vectors(self, tokens: Tensor) -> Tensor:
        """(..., stages, latent), with zeros for the stages that were not sent."""
        stages, size, _ = self.books.shape
        rows = tokens.clamp(min=0) + torch.arange(stages, device=tokens.device) * size
        return torch.where((tokens > UNUSED)[..., None], self.books.flatten(0, 1)[rows], 0)


@dataclasses.dataclass(frozen=True)
class StoredCodecConfig(CodecConfig):
    """A weights file's header, which also describes the vocoder inside the codec."""

    vocoder: FlowConfig = dataclasses.field(default_factory=FlowConfig)


class Codec(nn.Module):
    """Codes each frame's Mel bands as a token for each stage, and makes sound of them again."""

    kind = "codec"

    def __init__(self, config: StoredCodecConfig) -> None:
        super().__init__()
        self.config = config
        self.mel = LogMel(MEL_BANDS)
        self.istft = Istft(WINDOW, HOP)
        self.coder = nn.ModuleDict(
            {
                "encoder": _Network(MEL_BANDS, config.width, config.latent, (1, 2)),
                "decoder": _Network(config.latent + 2, config.width, MEL_BANDS, (1, 2, 4)),
            }
        )
        self.quantiser, self.vocoder = ResidualQuantiser(config), Rephaser(config.vocoder)

    def latent(self, log_mel: Tensor) -> Tensor:
        x: Tensor = self.coder["encoder"]((log_mel - _CENTRE) * (1 / _SPREAD))
        return x

    def bands(self, latent: Tensor, stages: Tensor) -> Tensor:
        """Decodes to log-Mel bands. `stages` counts each frame's tokens, to say how exact it is."""
        is_lost = (stages < 0.5).float()
        features = torch.cat([latent, is_lost, 0.5 * (stages + 1).log()], -1)
        log_mel: Tensor = self.coder["decoder"](features) * _SPREAD + _CENTRE
        return log_mel

    def encode(self, spectrum: Tensor) -> Tensor:
        """Complex (batch, frames, bins) to tokens of (batch, frames, stages)."""
        tokens: Tensor = self.quantiser(self.latent(self.mel.of_spectrum(spectrum * _MAKE_UP)))
        return tokens

    def decode(self, tokens: Tensor) -> Tensor:
        """To (batch, samples). It guesses at lost frames, and fades out if they go on."""

        def count_losses(run: Tensor, came: Tensor) -> tuple[Tensor, Tensor]:
            run = torch.where(came > 0, 0, (run + 1).clamp(max=100))
            return run, run

        stages = (tokens > UNUSED).float().sum(-1, keepdim=True)
        log_mel = self.bands(self.quantiser.vectors(tokens).sum(-2), stages)
        lost = hopline.scan(count_losses, stages.new_zeros(len(stages), 1), stages, 1)
        fade = (-_FADE * (lost - _GUESSED_FRAMES).clamp(min=0)).exp()
        faded = ((log_mel.clamp(max=0).exp() - MEL_FLOOR).clamp(min=0) * fade + MEL_FLOOR).log()
        audio: Tensor = self.istft(self.vocoder(faded))
        return audio
