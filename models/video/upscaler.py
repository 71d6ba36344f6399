"""Causal ×2 super-resolution: the previous output, warped by motion, guides a few-step flow."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import hopline
from hopline.models.flow.solvers import SOLVERS, Schedule, solve
from hopline.models.video import motion

State = tuple[Tensor, Tensor, Tensor]  # the last output, the last input at half size, and 1 if any
_DETAIL = 8  # scales differences of luma to about one


@dataclass(frozen=True)
class UpscalerConfig:
    channels: int = 16
    sigma: float = 0.02


@dataclass(frozen=True)
class Guidance:
    """What all the flow's steps for one frame share. A pixel's four quarters are four channels."""

    base: Tensor
    """The quarters as a learned linear filter gives them."""
    remembered: Tensor
    """The detail that the last output, moved along the motion, has beyond `base`."""
    features: Tensor
    half: Tensor
    """The input at half size, from which the next frame's motion is estimated."""


class Upscaler(nn.Module):
    """Luma goes through the networks. Chroma is interpolated."""

    kind = "upscale"

    def __init__(self, config: UpscalerConfig | None = None) -> None:
        super().__init__()
        self.config = config = config or UpscalerConfig()
        width = config.channels
        self.taps = nn.Parameter(torch.zeros(4, 1, 5, 5))
        self.encode = nn.Sequential(
            nn.Conv2d(8, width, 3, padding=1), nn.ReLU(), nn.Conv2d(width, width, 3, padding=1)
        )
        self.read_point = nn.Conv2d(4, width, 1, bias=False)
        self.read_time = nn.Parameter(torch.zeros(width, 1, 1))
        self.generate = nn.Conv2d(width, width, 3, padding=1)
        self.head = nn.Conv2d(width, 8, 3, padding=1)
        self.keep = nn.Parameter(torch.ones(()))
        nn.init.zeros_(self.head.weight)

    def first_state(self, luma: Tensor) -> State:
        batch = len(luma)
        height, width = luma.shape[-2:]
        sizes = ((2 * height, 2 * width), (height // 2, width // 2), (1, 1))
        output, half, started = (luma.new_zeros(batch, 1, *size) for size in sizes)
        return output, half, started

    def guidance(self, state: State, luma: Tensor, cuts: bool = True) -> Guidance:
        output, before, started = state
        taps = self.taps - self.taps.mean((2, 3), keepdim=True)  # flat areas stay as they are
        sharpening = F.conv2d(F.pad(luma, (2, 2, 2, 2), "replicate"), taps)
        base, half = luma + sharpening, F.avg_pool2d(luma, 2)
        follows = started > 0
        if cuts:
            follows = follows & ~motion.is_cut(F.avg_pool2d(half, 4), F.avg_pool2d(before, 4))
        flow = motion.enlarged(4 * motion.estimate_flow(half, before, 2, 2e-5), 4)
        warped = F.pixel_unshuffle(motion.warp(output, flow), 2)
        remembered = torch.where(follows, warped - base, 0)
        features = self.encode(torch.cat([sharpening, remembered], 1) * _DETAIL)
        return Guidance(base, remembered - remembered.mean(1, keepdim=True), features, half)

    def predict_end(self, point: Tensor, time: float, guide: Guidance) -> Tensor:
        """Where the flow will end, seen from this point on its path."""
        offset = (point - guide.base) * time
        x = guide.features
        if time:  # at time 0 the offset is pure noise
            x = x + self.read_point(offset * _DETAIL) + self.read_time * time
        detail, trust = self.head(F.relu(self.generate(F.relu(x)))).split(4, 1)
        # Less than all of the past is kept, so that nothing in it can last for ever.
        end = guide.base + detail * (1 / _DETAIL) + guide.remembered * (0.9 * trust.sigmoid())
        return end + offset * self.keep if time else end  # type: ignore[no-any-return]

    @staticmethod
    def next_state(quarters: Tensor, guide: Guidance, started: Tensor) -> State:
        return F.pixel_shuffle(quarters, 2).clamp(0, 1), guide.half, torch.ones_like(started)

    def forward(self, frames: Tensor, steps: int = 1, past: bool = True) -> Tensor:
        height, width = frames.shape[-2:]
        luma = motion.padded_to(frames[:, :, :1], 8)

        def step(state: State, frame: tuple[Tensor, Tensor]) -> tuple[State, Tensor]:
            guide = self.guidance(state if past else self.first_state(frame[0]), frame[0])
            quarters = guide.base
            if steps == 1:  # one Euler step ends at the first prediction, whatever the noise
                quarters = self.predict_end(quarters, 0, guide)
            elif steps:
                quarters = solve(
                    lambda point, time: self.predict_end(point, time, guide),
                    guide.base + self.config.sigma * frame[1],
                    Schedule(SOLVERS["euler"], steps),
                )
            state = self.next_state(quarters, guide, state[2])
            return state, state[0]

        noise = hopline.noise(luma.expand(-1, -1, 4, -1, -1), 1) if steps > 1 else luma
        large = hopline.scan(step, self.first_state(luma), (luma, noise), 1)
        chroma = motion.smoothed(frames[:, :, 1:].flatten(0, 1)).unflatten(0, (len(frames), -1))
        return torch.cat([large[..., : 2 * height, : 2 * width], motion.enlarged(chroma, 2)], 2)
