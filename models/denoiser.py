"""The flow-matching denoiser: a predictor's estimate, refined by a conditional flow."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import hopline
from hopline.models.flow_network import FlowNetwork, previous_frame
from hopline.models.predictor import BINS, Predictor
from hopline.models.solvers import SOLVERS, solve
from hopline.models.spectral import compress, power

RATE, WINDOW, HOP = 16000, 512, 256
EXPONENT = 0.3  # the networks see magnitudes to this power


@dataclass(frozen=True)
class DenoiserConfig:
    channels: int = 32
    bands: int = 20
    width: int = 48
    blocks: int = 3
    flow_channels: int = 24
    flow_backbone: str = "conv"  # or "transformer"
    sigma: float = 0.05


@dataclass(frozen=True)
class Prediction:
    """What the flow is conditioned on. Spectra are divided by `level`, then compressed."""

    noisy: Tensor
    estimate: Tensor
    mask: Tensor
    hidden: Tensor
    level: Tensor


def _running_level(spectrum: Tensor) -> Tensor:
    """An amplitude that rises at once and falls over seconds, so any input level looks alike."""

    def step(level: Tensor, now: Tensor) -> tuple[Tensor, Tensor]:
        level = torch.maximum(now, 0.995 * level + 0.005 * now)
        return level, level

    amplitude = (power(spectrum).mean(-1, keepdim=True) + 1e-12).sqrt()
    level: Tensor = hopline.scan(step, amplitude.new_zeros(len(spectrum), 1), amplitude, 1)
    return level


def _above_average(spectrum: Tensor, level: Tensor) -> Tensor:
    """Each bin's log power over its recent mean, which shows speech over any steady noise."""

    def step(
        state: tuple[Tensor, Tensor], frame: tuple[Tensor, Tensor]
    ) -> tuple[tuple[Tensor, Tensor], Tensor]:
        (mean, count), (log_power, weight) = state, frame
        count = 0.985 * count + weight
        mean = mean + (log_power - mean) * (weight / count)
        return (mean, count), log_power - mean

    energy = power(spectrum)
    loudness = energy.mean(-1, keepdim=True)
    # Silence carries almost no weight, so sound that follows it starts a fresh mean.
    weight = loudness / (loudness + 1e-8) + 1e-6
    log_power = (energy + 1e-6 * level.square()).log()
    start = (energy.new_zeros(len(spectrum), BINS), energy.new_zeros(len(spectrum), 1))
    excess: Tensor = hopline.scan(step, start, (log_power, weight), 1)
    return 0.25 * excess


class Denoiser(nn.Module):
    """Noisy to clean spectrum, both complex (batch, frames, 257) from a 512/256 `Stft`."""

    def __init__(self, config: DenoiserConfig | None = None) -> None:
        super().__init__()
        self.config = config = config or DenoiserConfig()
        self.predictor = Predictor(4, config.channels, config.bands, config.width, config.blocks)
        self.flow = FlowNetwork(config.channels, config.flow_channels, config.flow_backbone)

    def predict(self, spectrum: Tensor) -> Prediction:
        spectrum = spectrum[..., :BINS]
        level = _running_level(spectrum)
        noisy = compress(spectrum * level.reciprocal(), EXPONENT, floor=1e-6)
        magnitude = (power(noisy) + 1e-4).sqrt()
        advance = noisy * previous_frame(noisy * magnitude.reciprocal()).conj()
        features = [magnitude, _above_average(spectrum, level), advance.real, advance.imag]
        mask, hidden = self.predictor(features)
        return Prediction(noisy, noisy * mask, mask, hidden, level)

    @staticmethod
    def expand(compressed: Tensor, level: Tensor) -> Tensor:
        """Back from the networks' domain to a plain spectrum. The Nyquist bin is dropped."""
        return F.pad(compress(compressed, 1 / EXPONENT) * level, (0, 1))

    def forward(self, spectrum: Tensor, solver: str = "euler", steps: int = 1) -> Tensor:
        """With `steps=0` this is the predictor alone."""
        prediction = self.predict(spectrum)
        clean = prediction.estimate
        if steps:
            condition = self.flow.condition(prediction.noisy, clean, prediction.hidden)

            def velocity(point: Tensor, time: float) -> Tensor:
                target: Tensor = self.flow(point, point.real.new_full((1,), time), condition)
                return (target - point) * (1 / (1 - time))

            start = clean + self.config.sigma * hopline.noise(clean, time_axis=1)
            clean = solve(velocity, start, SOLVERS[solver], steps)
        return self.expand(clean, prediction.level)
