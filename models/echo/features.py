"""The part of the canceller that is not trained: it subtracts the echo, and describes the rest."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hopline.models.echo.adaptive import AdaptiveFilter
from hopline.models.echo.config import BINS, DELAY_FRAMES, HOP, WINDOW
from hopline.models.echo.delay import DelayEstimator
from hopline.models.echo.followers import held, low_level, smoothed, total_since
from hopline.models.spectral import Stft, bands_around, power

BANDS = 32
BAND_FEATURES, BIN_FEATURES, FRAME_FEATURES = 16, 3, 4
_FLOOR = 1e-11  # a power under the rounding noise of 16 bits
_RINGING = 0.75  # the power that a room keeps from one frame to the next
_SILENT_FAR = -8.5  # the power, in bels, up to which `far` counts as silent
_ECHO_HEIGHT = 5  # standard deviations: a correlation peak this high is not chance
_PATIENCE_FRAMES, _FADE_FRAMES = 90, 30


class Features(NamedTuple):
    """Each begins with the axes (batch, frames). Nearly all are ratios, the same at any volume."""

    bands: Tensor
    bins: Tensor
    frames: Tensor


class Subtracted(NamedTuple):
    near: Tensor
    """The microphone's spectrum: (batch, frames, bins)."""
    error: Tensor
    """The same, less the predicted echo."""
    features: Features
    may_have_echo: Tensor
    """(batch, frames). It falls from one to zero where there can be no echo to remove."""


def band_shapes() -> Tensor:
    """(bands, bins): triangles that widen with frequency, and add up to one in every bin."""
    position = torch.linspace(0, 1, BANDS)
    centres = (BINS - 1) * (0.24 * position + 0.76 * position**3)
    return bands_around(centres, torch.arange(BINS))


def _bels(powers: Tensor) -> Tensor:
    return (powers + _FLOOR).log10()


def _ratio(bels: Tensor) -> Tensor:
    """A difference of levels, on the scale that a network likes."""
    return bels.clamp(-6, 6) / 2


def _envelope_correlation(a: Tensor, b: Tensor) -> Tensor:
    """Whether two levels rise and fall together. This holds up where phases do not match."""
    both = torch.stack([a, b], 2)
    a, b = (both - smoothed(both, 0.85)).clamp(-2, 2).unbind(2)
    shared, first, second = smoothed(torch.stack([a * b, a * a, b * b], 2), 0.95).unbind(2)
    return shared * (first * second + 1e-3).rsqrt()


def _may_have_echo(far_power: Tensor, recent_level: Tensor, height: Tensor) -> Tensor:
    """Not if `far` is silent, nor if it has talked for long without a trace, as on headphones."""
    level = _bels(far_power.mean(-1))
    is_talking = level > low_level(level, torch.ones_like(level), rise=0.006, start=0) + 1.5
    is_talking = is_talking & (level > _SILENT_FAR)
    unheard = total_since(is_talking.float(), (height > _ECHO_HEIGHT).float())
    is_expected = ((_PATIENCE_FRAMES - unheard) / _FADE_FRAMES).clamp(0, 1)
    return is_expected * (recent_level - _SILENT_FAR).clamp(0, 1)


class LinearCanceller(nn.Module):
    """Finds the delay, subtracts the adaptive filter's echo, and measures what that leaves."""

    band_means: Tensor
    shapes: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.stft = Stft(WINDOW, HOP)
        self.delay = DelayEstimator()
        self.filter = AdaptiveFilter()
        shapes = band_shapes()
        self.register_buffer("shapes", shapes, persistent=False)
        self.register_buffer("band_means", (shapes / shapes.sum(1, True)).T, persistent=False)

    def forward(self, near: Tensor, far: Tensor) -> Subtracted:
        """`near` is (batch, samples), and `far` is (batch, loudspeakers, samples)."""
        heard, played = self.stft(near), self.stft(far).transpose(1, 2)
        delay, height = self.delay(heard, played)
        is_found = (height > 0).float()
        prediction = self.filter(near, far, delay, is_found)
        echoes = torch.fft.rfft(prediction.echoes * self.stft.taper, norm="ortho")
        echo, quick_advantage = self._best_echo(heard, echoes)
        error = heard - echo

        near_bins, error_bins, echo_bins = power(heard), power(error), power(echoes[:, :, 0])
        near_power, error_power, echo_power, missed_power, far_power = (
            bins @ self.band_means
            for bins in (
                near_bins,
                error_bins,
                echo_bins,
                prediction.residual,
                power(played).sum(2),
            )
        )
        far_past = F.pad(far_power, (0, 0, DELAY_FRAMES - 1, 0)).unfold(1, DELAY_FRAMES, 1)
        # Before the delay is known, and after it jumps, the echo could be of any recent frame.
        far_recent = held(far_past.amax(-1), _RINGING)
        far_loudest = held(far_power, 0.998)
        ages = torch.arange(DELAY_FRAMES - 1, -1, -1, device=near.device)
        nearness = (1 - (ages - delay[..., None] / HOP).abs()).clamp(min=0)
        far_aligned = (far_past * nearness[:, :, None]).sum(-1)
        far_ringing = held(far_aligned, _RINGING)

        level = _bels(error_power)
        loudest = _bels(held(near_power.mean(-1, keepdim=True), 0.998))
        # Digital silence says nothing about the room's noise.
        noise = low_level(level, (error_power > _FLOOR).float(), rise=0.006, start=-4)
        # How much of `far` is left in the error when nobody speaks at the near end.
        is_playing = is_found[..., None] * far_ringing / (far_ringing + 0.02 * far_loudest + _FLOOR)
        leak = low_level(level - _bels(far_ringing), is_playing, rise=0.02, start=1)

        ratios = [
            level - noise,
            level - loudest + 2,
            _bels(near_power) - level,
            _bels(echo_power) - level,
            _bels(held(echo_power, _RINGING)) - level,
            _bels(missed_power) - level,
            _bels(far_aligned) + leak - level,
            _bels(far_ringing) + leak - level,
            _bels(far_recent) - level,
            _bels(far_recent) - _bels(far_loudest),
            _bels(far_aligned) - _bels(far_recent),
            8 * quick_advantage,
        ]
        likenesses = [
            self._coherence(heard, echoes[:, :, 0], near_power, echo_power),
            self._coherence(error, echoes[:, :, 0], error_power, echo_power),
            _envelope_correlation(level, _bels(far_ringing)),
            _envelope_correlation(level, _bels(echo_power)),
        ]
        bands = torch.stack([*map(_ratio, ratios), *(2 * each for each in likenesses)], -1)

        bin_level = _bels(error_bins)
        bins = [level @ self.shapes, _bels(echo_bins), _bels(prediction.residual)]
        far_level = _bels(far_recent.mean(-1))
        frames = [is_found, (1 + height).log() / 2, (far_level + 4) / 3, (loudest[..., 0] + 3) / 3]
        features = Features(
            bands,
            torch.stack([_ratio(each - bin_level) for each in bins], 2),
            torch.stack(frames, -1),
        )
        return Subtracted(heard, error, features, _may_have_echo(far_power, far_level, height))

    def _best_echo(self, heard: Tensor, echoes: Tensor) -> tuple[Tensor, Tensor]:
        """In each band, the echo of the filter that leaves less, or none if both do harm.

        Also gives the bels by which the quick filter does better than the steady one.
        """
        left = torch.cat([power(heard[:, :, None] - echoes), power(heard)[:, :, None]], 2)
        steady, quick, untouched = _bels(smoothed(left @ self.band_means, 0.6)).unbind(2)
        quick_share = (20 * (steady - quick) - 2).sigmoid()
        harm = torch.minimum(steady, quick) - untouched
        trust = (1.5 - 5 * harm).clamp(0, 1)
        shares = torch.stack([1 - quick_share, quick_share], 2) * trust[:, :, None]
        return (echoes * (shares @ self.shapes)).sum(2), steady - quick

    def _coherence(self, a: Tensor, b: Tensor, a_power: Tensor, b_power: Tensor) -> Tensor:
        cross = a * b.conj()
        terms = [cross.real @ self.band_means, cross.imag @ self.band_means, a_power, b_power]
        real, imag, first, second = smoothed(torch.stack(terms, 2), 0.7).unbind(2)
        return (real.square() + imag.square()) / ((first + _FLOOR) * (second + _FLOOR))
