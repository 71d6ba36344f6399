"""Voice activity and keywords. Both take (batch, samples) and give logits for each frame."""

from __future__ import annotations

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import hopline
from hopline.models.offset import OffsetRemover
from hopline.models.speech.configs import HOP, RATE, KeywordConfig, VoiceConfig
from hopline.models.speech.layers import LogMel, with_past

_BANDS = 40
_DILATIONS = (1, 1, 2, 2, 4, 4)
VOICE_LOOK_AHEAD = 2  # frames
KEYWORD_FRAMES = 64
_GAINS = [10 ** (decibels / 20) for decibels in (0, 30, 60, 90)]
_LOUD_ENOUGH = 10 ** (-40 / 20)  # under this peak level, the models begin to miss speech
_BACKGROUND = 10 ** (-50 / 20)  # what a copy hears in place of sound that is too loud for it
_FAINTEST = 1e-12
_FAINT_WORD_DOUBT = 1.6  # makes 0.87 into 0.8, since an amplified breath can pass for a word


class VoiceDetector(nn.Module):
    """An LSTM over how far each Mel band stands above its own recent average."""

    kind = "vad"

    def __init__(self, config: VoiceConfig | None = None) -> None:
        super().__init__()
        self.config = config = config or VoiceConfig()
        self.mel, self.read = LogMel(2 * _BANDS), nn.Linear(6 * _BANDS + 1, config.width)
        self.memory = nn.LSTM(config.width, config.width, batch_first=True)
        self.head = nn.Linear(2 * config.width, 1)

    def forward(self, audio: Tensor) -> Tensor:
        """(batch, frames)."""

        def average(
            state: tuple[Tensor, Tensor], now: Tensor
        ) -> tuple[tuple[Tensor, Tensor], Tensor]:
            mean, count = state
            count = 0.99 * count + 1  # a true mean at first, and later one over about 100 frames
            mean = mean + (now - mean) / count
            return (mean, count), now - mean

        bands = self.mel(audio)
        level = bands.mean(-1, keepdim=True)
        start = (bands.new_zeros(len(bands), bands.shape[-1]), bands.new_zeros(len(bands), 1))
        excess = hopline.scan(average, start, bands, 1)
        seen = torch.cat([with_past(excess, 1), bands - level, level * 0.3 + 2.5], -1)
        x = F.gelu(self.read(0.6 * seen))
        logits: Tensor = self.head(torch.cat([x, self.memory(x)[0]], -1))[..., 0]
        # Each frame takes the verdict that the network gives a few frames later.
        return F.pad(logits, (-VOICE_LOOK_AHEAD, VOICE_LOOK_AHEAD), value=-20)


class KeywordSpotter(nn.Module):
    """An ordinary classifier of 64 frames, about a second. Given more, it slides along them.

    Class 0 is anything that is not one of its words.
    """

    kind = "keywords"

    def __init__(self, config: KeywordConfig) -> None:
        super().__init__()
        self.config = config
        self.mel = LogMel(_BANDS)
        width = config.width
        self.stem = nn.Sequential(
            nn.BatchNorm1d(2 * _BANDS),
            nn.Conv1d(2 * _BANDS, width, 3),
            nn.BatchNorm1d(width),
            nn.ReLU(),
        )
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Conv1d(width, width, 3, dilation=gap, bias=False), nn.BatchNorm1d(width)
            )
            for gap in _DILATIONS
        )
        self.head = nn.Conv1d(width, len(config.words) + 1, 1)
        self.pooled_frames = KEYWORD_FRAMES - 2 - 2 * sum(_DILATIONS)  # what the convolutions leave

    def classify(self, bands: Tensor) -> Tensor:
        """Log-Mel (batch, bands, frames) to (batch, classes, frames - 63)."""
        x = self.stem(torch.cat([bands, bands - bands.mean(1, keepdim=True)], 1))
        for block in self.blocks:
            change = block(x)
            trim = block[0].dilation[0]  # type: ignore[index]
            x = F.relu(x[..., trim:-trim] + change)
        logits: Tensor = self.head(F.avg_pool1d(x, self.pooled_frames, 1))
        return logits

    def forward(self, audio: Tensor) -> Tensor:
        """(batch, classes, frames): each frame's verdict on the second that ends with it."""
        return self.classify(F.pad(self.mel(audio).mT, (KEYWORD_FRAMES - 1, 0), value=-11.5))


class Probabilities(nn.Module):
    """A detector as a graph calls it: on sound of any level and offset, of (1, samples).

    The models know only the levels that they were trained on, and an automatic gain would bend the
    rise from noise to speech that they listen for. So copies of the model hear the sound at fixed
    gains, and each frame is judged by the first copy for which the recent sound was loud enough.
    """

    def __init__(self, model: VoiceDetector | KeywordSpotter) -> None:
        super().__init__()
        self.model, self.offset = model, OffsetRemover(RATE, HOP)
        self.amplified = copy.deepcopy(model)  # a module of its own, so that its state is too
        self.peak = _RecentPeak(VOICE_LOOK_AHEAD if isinstance(model, VoiceDetector) else 0)

    def forward(self, audio: Tensor) -> Tensor:
        audio = self.offset(audio)
        chances = _chances(self.model(audio))
        hops = audio.unfold(-1, HOP, HOP)
        levels = hops.square().mean(-1).sqrt()
        gains = audio.new_tensor(_GAINS)[:, None]
        # Sound that is too loud for a copy is turned down, or it would deafen it for seconds.
        is_too_loud = levels * gains[:-1] >= _LOUD_ENOUGH
        applied = torch.where(is_too_loud, _BACKGROUND / levels.clamp(min=_FAINTEST), gains[1:])
        amplified = _chances(self.amplified((hops * applied[..., None]).flatten(1)))
        if isinstance(self.model, KeywordSpotter):
            amplified = amplified**_FAINT_WORD_DOUBT
        peak = self.peak(levels)
        for gain, louder in zip(_GAINS, amplified.split(1), strict=False):
            chances = torch.where(peak * gain < _LOUD_ENOUGH, louder, chances)
        return chances


def _chances(logits: Tensor) -> Tensor:
    """The class for everything else is left out."""
    return logits.sigmoid() if logits.ndim == 2 else logits.softmax(1)[:, 1:]


class _RecentPeak(nn.Module):
    """For each of a detector's frames, the highest level of any hop in its last second.

    A detector has one frame more than there are hops.
    """

    def __init__(self, look_ahead: int) -> None:
        super().__init__()
        self.look_ahead = look_ahead

    def forward(self, levels: Tensor) -> Tensor:
        # Saved state from before this module has zeros here. As reciprocals they count as loud, so
        # the first copy, whose state was saved, goes on until the others have heard a second.
        faintness = (levels + _FAINTEST).reciprocal()
        before, after = KEYWORD_FRAMES - 1 - self.look_ahead, self.look_ahead + 1
        padded = F.pad(faintness, (before, after), value=1 / _FAINTEST)
        return (padded.unfold(-1, KEYWORD_FRAMES, 1).amin(-1) + _FAINTEST).reciprocal()
