"""Finds how long the loudspeaker's signal takes to come back through the microphone."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import hopline
from hopline.models.echo.config import DELAY_FRAMES, HOP, WINDOW
from hopline.models.spectral import power

_BINS = 128  # up to 4 kHz, where speech is strong and drift turns the phase slowly
_MEMORY = 0.975  # for each frame: about 0.6 s
_SURE = 8.0  # standard deviations that a peak must stand above chance
_BETTER = 1.3  # how many times higher than the present peak another must be to replace it
_SAME_PEAK = 2  # samples


def _whitened(spectrum: Tensor) -> Tensor:
    """Every bin at magnitude one, except those that hold next to nothing."""
    spectrum = spectrum[..., :_BINS]
    powers = power(spectrum)
    return spectrum * (powers + 1e-4 * powers.mean(-1, keepdim=True) + 1e-10).rsqrt()


class DelayEstimator(nn.Module):
    """A running cross-correlation with the phase transform (GCC-PHAT), exact to one sample.

    Each of the last frames of `far` is correlated with the newest frame of `near`, and covers the
    delays within half a hop of its own age.
    """

    delays: Tensor

    def __init__(self) -> None:
        super().__init__()
        delays = torch.arange(DELAY_FRAMES * HOP) - HOP // 2
        self.register_buffer("delays", delays.float(), persistent=False)

    def forward(self, near: Tensor, far: Tensor) -> tuple[Tensor, Tensor]:
        """Takes spectra: (batch, frames, bins) and (batch, frames, loudspeakers, bins).

        Gives for each frame the delay in samples, and the height of its peak in standard
        deviations. Both are zero until an echo is found.
        """
        batch, speakers = len(near), far.shape[2]
        # The oldest frame comes first, so that offline the windows need no copy.
        past = F.pad(_whitened(far), (0, 0, 0, 0, DELAY_FRAMES - 1, 0)).unfold(1, DELAY_FRAMES, 1)
        zeros = self.delays.new_zeros
        cross = zeros(batch, speakers, DELAY_FRAMES, _BINS)
        start = (
            torch.complex(cross, cross),
            zeros(batch, speakers, DELAY_FRAMES),
            zeros(batch),
            zeros(batch),
        )
        delay, height = hopline.scan(self._step, start, (_whitened(near), past.mT), time_axis=1)
        return delay, height

    def _step(
        self, state: tuple[Tensor, ...], frame: tuple[Tensor, Tensor]
    ) -> tuple[tuple[Tensor, ...], tuple[Tensor, Tensor]]:
        (cross, variance, delay, is_found), (near, past) = state, frame
        products = near[:, None, None] * past.conj()
        cross = _MEMORY * cross + products
        # What the correlation's variance would be if the two signals were unrelated.
        variance = _MEMORY**2 * variance + power(products).sum(-1) * (2 / WINDOW**2)
        circular = torch.fft.irfft(cross, WINDOW)
        correlation = torch.cat([circular[..., -HOP // 2 :], circular[..., : HOP // 2]], -1)
        scores = (correlation.square() / (variance[..., None] + 1e-4)).mean(1).flip(1).flatten(1)

        best, place = scores.max(-1)
        candidate = place.float() - HOP // 2
        is_present_peak = (self.delays - delay[:, None]).abs() <= _SAME_PEAK
        present = (scores * is_present_peak).amax(-1) * is_found
        is_same = (candidate - delay).abs() <= _SAME_PEAK
        moves = (best > _SURE**2) & (is_same | (best > _BETTER**2 * present))
        delay = torch.where(moves, candidate, delay)
        is_found = torch.maximum(is_found, moves.float())
        return (cross, variance, delay, is_found), (delay, torch.where(moves, best, present).sqrt())
