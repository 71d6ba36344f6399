"""BinauralFlow at a small size: mono and poses to two ears.

Ears are neighbouring rows of the batch, left first.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import hopline
from hopline.models import poses
from hopline.models.flow.model import FlowModel, Given, earlier, running_level, time_features
from hopline.models.flow.tasks import BINS, EXPONENT, WINDOW, FlowConfig
from hopline.models.flow.unet import CausalUNet, FrameNorm
from hopline.models.spectral import bands_around, compress, power

_KNOTS, _OCTAVES = 48, 3
_HALF_HEAD_SECONDS = 0.00033


def _for_both_ears(x: Tensor) -> Tensor:
    return torch.stack([x, x], 1).flatten(0, 1)


class PoseFilter(nn.Module):
    """Each ear's gain and phase at every bin, from the poses alone."""

    spread: Tensor

    def __init__(self, width: int, rate: int) -> None:
        super().__init__()
        self.rate = rate
        self.read = nn.Sequential(
            nn.Linear(6 * _OCTAVES + 7, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU(),
            nn.Linear(width, width), nn.SiLU(),
        )  # fmt: skip
        self.head = nn.Linear(width, 2 * (2 * _KNOTS + 1))
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)
        steps = torch.linspace(0, 1, _KNOTS)
        knots = (_KNOTS - 1) * steps + (BINS - _KNOTS) * steps**2.5
        self.register_buffer("spread", bands_around(knots, torch.arange(BINS)), persistent=False)

    def forward(self, pose: Tensor) -> tuple[Tensor, Tensor]:
        """Also gives the poses' embedding, of (batch, frames, width)."""
        direction, distance, back = poses.relative(pose.movedim(-1, 0))
        toward = torch.stack(direction, -1)
        angles = torch.cat([toward * 2.0 ** (octave + 1) for octave in range(_OCTAVES)], -1)
        rest = torch.stack([distance.clamp(poses.NEAREST, 10).log(), *back], -1)
        embedding = self.read(torch.cat([toward, angles.sin(), angles.cos(), 0.3 * rest], -1))
        ears = self.head(embedding).unflatten(-1, (2, -1)).transpose(1, 2).flatten(0, 1)
        gain, turn, delay = ears.split([_KNOTS, _KNOTS, 1], -1)
        # A wrong delay wraps the phase and gives no gradient, so it starts from a plain head's.
        side = torch.stack([-direction[1], direction[1]], 1).flatten(0, 1)[..., None]
        samples = side * (_HALF_HEAD_SECONDS * self.rate) + 2 * delay
        slope = torch.arange(BINS, device=pose.device) * (-2 * torch.pi / WINDOW)
        size = (0.3 * gain @ self.spread).exp()
        return torch.polar(size, turn @ self.spread + samples * slope), embedding


@dataclass(frozen=True)
class Condition:
    """The work that every solver call shares."""

    estimate: Tensor
    phase: Tensor
    echo: Tensor
    features: list[Tensor]
    embedding: Tensor


class RoomFlow(nn.Module):
    """A pose-conditioned U-Net. It corrects the direct sound, and shapes noise into the room's."""

    def __init__(self, config: FlowConfig) -> None:
        super().__init__()
        channels, full = config.flow_channels, config.flow_backbone == "unet"
        self.fold, size = 1 if full else 8, 2 * channels
        self.read_time, self.read_pose = nn.Linear(8, size), nn.Linear(config.width, size)
        widths = (channels, *[2 * channels] * (3 if full else 1))
        self.unet = CausalUNet(
            8 * self.fold, 8 * self.fold, widths, 3 if full else 1, size, FrameNorm, 2 + full
        )
        for parameter in self.unet.head.parameters():
            nn.init.zeros_(parameter)

    def _folded(self, ears: Tensor) -> Tensor:
        """(2 × batch, time, bins) to (batch, channels, time, positions)."""
        split: Tensor = ears.unflatten(0, (-1, 2)).unflatten(3, (-1, self.fold))
        return split.movedim(4, 2).flatten(1, 2)

    def condition(self, given: Given) -> Condition:
        embedding, echo = given.hidden
        magnitude = (power(given.estimate) + 1e-4).sqrt()
        phase = (given.estimate * magnitude.reciprocal()).conj()
        features = [self._folded(x) for x in (magnitude, echo)]
        return Condition(given.estimate, phase, echo, features, self.read_pose(embedding))

    def forward(self, point: Tensor, time: Tensor, condition: Condition) -> Tensor:
        offset = point - condition.estimate
        turned = 3 * offset * condition.phase
        x = torch.cat([*condition.features, *map(self._folded, (turned.real, turned.imag))], 1)
        embedding = F.silu(condition.embedding + self.read_time(time_features(time, 8))[:, None])
        y = self.unet(x, embedding).unflatten(1, (4, 2, self.fold))
        gain, turn, keep, room = y.permute(1, 0, 2, 4, 5, 3).flatten(4).flatten(1, 2).unbind(0)
        diffuse = offset * (power(offset) + 0.01).rsqrt() * condition.echo
        direct = condition.estimate * torch.complex(1 + 0.3 * gain, 0.3 * turn)
        end: Tensor = direct + offset * (0.3 * keep) + diffuse * (0.3 * room)
        return end


class Spatialiser(FlowModel):
    """Takes a mono spectrum that has already travelled its distance, and a pose for each frame."""

    def __init__(self, config: FlowConfig) -> None:
        super().__init__(config)
        self.predictor = PoseFilter(config.width, config.rate)
        self.flow = RoomFlow(config)

    def prepare(self, *inputs: Tensor) -> Given:
        spectrum, pose = inputs[0][..., :BINS], inputs[1]
        energy = power(spectrum)
        level = running_level(energy, 3)

        def decay(held: Tensor, now: Tensor) -> tuple[Tensor, Tensor]:
            held = 0.75 * held + 0.25 * now
            return held, held

        echo = earlier(hopline.scan(decay, energy.new_zeros(len(energy), BINS), energy, 1))
        echo = (echo * level.reciprocal().square() + 1e-12) ** (EXPONENT / 2)
        mono = _for_both_ears(compress(spectrum * level.reciprocal(), EXPONENT))
        ears, embedding = self.predictor(pose)
        return Given(mono, mono * ears, _for_both_ears(level), (embedding, _for_both_ears(echo)))
