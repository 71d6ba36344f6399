"""Tasks that repair a spectrum: a predictor's estimate, refined by a conditional flow."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

import hopline
from hopline.models.flow.model import FlowModel, Given, previous_frame, running_level
from hopline.models.flow.predictor import Predictor
from hopline.models.flow.refiner import Refiner
from hopline.models.flow.tasks import BINS, EXPONENT, WINDOW, FlowConfig
from hopline.models.flow.unet import UNetFlow
from hopline.models.spectral import compress, power


def _above_average(energy: Tensor, level: Tensor, stride: int) -> Tensor:
    """Each bin's log power over its recent mean, which shows speech over any steady noise."""

    def step(
        state: tuple[Tensor, Tensor], frame: tuple[Tensor, Tensor]
    ) -> tuple[tuple[Tensor, Tensor], Tensor]:
        (mean, count), (log_power, weight) = state, frame
        count = (1 - 0.015 / stride) * count + weight
        mean = mean + (log_power - mean) * (weight / count)
        return (mean, count), log_power - mean

    loudness = energy.mean(-1, keepdim=True)
    # Silence carries almost no weight, so sound that follows it starts a fresh mean.
    weight = loudness / (loudness + 1e-8) + 1e-6
    log_power = (energy + 1e-6 * level.square()).log()
    start = (energy.new_zeros(len(energy), BINS), energy.new_zeros(len(energy), 1))
    excess: Tensor = hopline.scan(step, start, (log_power, weight), 1)
    return 0.25 * excess


class Restorer(FlowModel):
    """At a short hop the networks still look back half a window at a time, `stride` frames."""

    def __init__(self, config: FlowConfig) -> None:
        super().__init__(config)
        self.stride = stride = WINDOW // 2 // self.task.hop
        self.predictor = Predictor(
            4, config.channels, config.bands, config.width, config.blocks, stride
        )
        self.flow = (
            UNetFlow(config.flow_channels)
            if config.flow_backbone == "unet"
            else Refiner(config.channels, config.flow_channels, config.flow_backbone, stride)
        )

    def _low_band(self, like: Tensor) -> Tensor:
        return torch.arange(BINS, device=like.device) < self.task.fills_from

    def prepare(self, *inputs: Tensor) -> Given:
        spectrum = inputs[0][..., :BINS]
        if self.task.keeps_low_band:
            spectrum = spectrum * self._low_band(spectrum).float()
        energy = power(spectrum)
        level = running_level(energy, self.stride)
        observed = compress(spectrum * level.reciprocal(), EXPONENT, floor=1e-6)
        magnitude = (power(observed) + 1e-4).sqrt()
        advance = observed * previous_frame(observed * magnitude.reciprocal(), self.stride).conj()
        excess = _above_average(energy, level, self.stride)
        gain, turn, hidden = self.predictor([magnitude, excess, advance.real, advance.imag])
        gain = 1.2 * gain.sigmoid()
        if self.task.fills_from == BINS:
            return Given(
                observed, observed * torch.complex(gain, gain * 0.5 * turn.tanh()), level, hidden
            )
        # No mask can raise an empty band, so the second output sets the level of a noise there.
        noise = hopline.noise(observed, time_axis=1, seed=1)
        sounding = level / (level + 1e-5)
        fill = torch.where(self._low_band(turn), 0, 2 * (turn - 1.5).sigmoid()) * sounding**4
        carrier = noise * (power(noise) + 1e-6).rsqrt()
        kept = observed if self.task.keeps_low_band else observed * gain
        return Given(observed, kept + carrier * fill, level, hidden)

    def end(self, clean: Tensor, given: Given) -> Tensor:
        end = super().end(clean, given)
        if self.task.fills_from == BINS:
            return end
        # Lost phase cannot be found again, so the estimate's own is as good as any.
        return given.estimate * (power(end) / (power(given.estimate) + 1e-6)).sqrt()

    def with_low_band(self, observed: Tensor, restored: Tensor) -> Tensor:
        if not self.task.keeps_low_band:
            return restored
        low = F.pad(self._low_band(observed).float(), (0, 1))
        return observed * low + restored * (1 - low)
