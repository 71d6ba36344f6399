"""Tasks that make phase from nothing: from a spectrum's magnitudes, or from its Mel bands."""

from __future__ import annotations

import torch
from torch import Tensor

import hopline
from hopline.models.flow.model import FlowModel, Given, running_level
from hopline.models.flow.phase_network import PhaseNetwork
from hopline.models.flow.tasks import BINS, EXPONENT, MEL_BANDS, WINDOW, FlowConfig
from hopline.models.flow.unet import UNetFlow
from hopline.models.spectral import MEL_FLOOR, mel_filters, power


class Rephaser(FlowModel):
    """Its flow starts from noise, and ends at a spectrum that fits the given features."""

    unmix: Tensor

    def __init__(self, config: FlowConfig) -> None:
        super().__init__(config)
        self.from_mel = self.task.takes == "mel"
        self.flow = (
            UNetFlow(config.flow_channels)
            if config.flow_backbone == "unet"
            else PhaseNetwork(config.flow_channels, frees_magnitude=self.from_mel)
        )
        filters = mel_filters(config.rate, WINDOW, MEL_BANDS, 0, config.rate / 2)
        unmix = torch.linalg.pinv(filters.double(), rtol=1e-3).T[:, :BINS].float()
        self.register_buffer("unmix", unmix.contiguous(), persistent=False)

    def prepare(self, *inputs: Tensor) -> Given:
        (features,) = inputs
        if self.from_mel:
            features = (features.exp() - MEL_FLOOR).clamp(min=0) @ self.unmix
        energy = features[..., :BINS].square()
        level = running_level(energy)
        relative = energy * level.reciprocal().square()
        magnitude = (relative * (relative + 1e-7) ** (EXPONENT - 1) + 1e-10).sqrt()
        observed = torch.complex(magnitude, magnitude * 0)
        return Given(observed, observed, level)

    def start(self, given: Given, noise: Tensor) -> Tensor:
        return self.config.sigma * noise

    def without_flow(self, given: Given) -> Tensor:
        """Random phase: a whisper, but one that can be understood."""
        noise = hopline.noise(given.estimate, time_axis=1)
        return noise * ((power(noise) + 1e-6).rsqrt() * given.estimate.real)

    def expand(self, point: Tensor, given: Given) -> Tensor:
        if not self.from_mel:  # the magnitudes are known, so only the phase is taken
            point = point * ((power(point) + 1e-5).rsqrt() * given.observed.real)
        return super().expand(point, given)
