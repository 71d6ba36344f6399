"""Tasks that repair a spectrum: a predictor's estimate, refined by a conditional flow."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

import hopline
from hopline.models.flow.model import FlowModel, Given, above_average, previous_frame, running_level
from hopline.models.flow.predictor import Predictor
from hopline.models.flow.refiner import Refiner
from hopline.models.flow.tasks import BINS, EXPONENT, MASK_CEILING, FlowConfig
from hopline.models.flow.top_band import TopBand
from hopline.models.flow.unet import UNetFlow
from hopline.models.spectral import compress, power


class Restorer(FlowModel):
    """At a short hop the networks still look back half a window at a time, `stride` frames."""

    def __init__(self, config: FlowConfig) -> None:
        super().__init__(config)
        self.stride = stride = config.window // 2 // config.hop
        self.predictor = Predictor(4, config, stride)
        self.flow = (
            UNetFlow(config.flow_channels)
            if config.flow_backbone == "unet"
            else Refiner(config.channels, config.flow_channels, config.flow_backbone, stride)
        )
        self.top_band = TopBand(config.bins, config.top_bands) if config.top_bands else None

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
        excess = above_average(energy, level, self.stride)
        gain, turn, hidden = self.predictor([magnitude, excess, advance.real, advance.imag])
        # A higher ceiling leaves low gains as they were, so trained weights can start from there.
        ceiling = self.config.most_gain
        gain = ceiling * (gain - math.log(ceiling / MASK_CEILING)).sigmoid()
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

    def whole_spectrum(self, observed: Tensor, restored: Tensor, given: Given) -> Tensor:
        if self.top_band and observed.shape[-1] > BINS + 1:
            return self.top_band(observed, restored[..., :BINS], given.level)  # type: ignore[no-any-return]
        if not self.task.keeps_low_band:
            return restored
        low = F.pad(self._low_band(observed).float(), (0, 1))
        return observed * low + restored * (1 - low)
