"""Filters and gain control, as offline modules over (channels, samples).

Each recurrence steps once a block of 32 samples, which makes it quick to trace and to run.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import hopline

BLOCK = 32
DECIBELS_A_NEPER = 20 / math.log(10)
Control = Callable[[Tensor], Tensor]  # a live parameter's value at each step


@dataclass(frozen=True)
class Section:
    """A second-order filter. `shape` is highpass, lowpass, peak, low_shelf or high_shelf."""

    shape: str
    hertz: float
    q: float
    db: float = 0

    def system(self, rate: float) -> tuple[Any, Any, Any, float]:
        """The matrices A, B, C and D of its state-space form.

        It is a state-variable filter, whose state stays well scaled at any frequency.
        """
        root = 10 ** (self.db / 40)
        warp = {"low_shelf": root**-0.5, "high_shelf": root**0.5}.get(self.shape, 1)
        g, k = math.tan(math.pi * self.hertz / rate) * warp, 1 / self.q
        k = k / root if self.shape == "peak" else k
        # Each row weighs the two states and the input.
        band = np.array([1, -g, g]) / (1 + g * (g + k))
        low = np.array([0, 1, 0]) + g * band
        high = np.array([0, 0, 1]) - k * band - low
        weights = {
            "highpass": (1, 0, 0),
            "lowpass": (0, 0, 1),
            "peak": (1, k * root**2, 1),
            "low_shelf": (1, k * root, root**2),
            "high_shelf": (root**2, k * root, 1),
        }[self.shape]
        output = weights @ np.stack([high, band, low])
        update = 2 * np.stack([band, low]) - np.eye(2, 3)
        return update[:, :2], update[:, 2], output[:2], float(output[2])


def in_blocks(signal: Tensor) -> Tensor:
    """To (channels, blocks, samples). Zeros fill the last block."""
    return F.pad(signal, (0, BLOCK - 1)).unfold(-1, BLOCK, BLOCK)


def under_gains(gains: Tensor, blocks: Tensor) -> Tensor:
    """The gain moves in a line through each block, from the last block's to its own."""
    before = F.pad(gains, (1, -1), value=1)
    rise = torch.arange(1, BLOCK + 1, device=gains.device) / BLOCK
    return (blocks * (before[..., None] + (gains - before)[..., None] * rise)).flatten(-2)


def share_of(seconds: float, rate: float) -> float:
    """How far a one-pole smoother moves in a block."""
    return 1 - math.exp(-BLOCK / max(seconds * rate, 1e-9))


class Filter(nn.Module):
    """Second-order sections in series, computed a block at a time with no approximation.

    A block's output is the response to its own samples, plus the ringing of the state that earlier
    blocks have left. Each is one matrix product, and so is the state for the next block.
    """

    def __init__(self, sections: Sequence[Section], rate: float) -> None:
        super().__init__()
        a, b, c, d = np.zeros((0, 0)), np.zeros(0), np.zeros(0), 1.0
        for section in sections:
            a2, b2, c2, d2 = section.system(rate)
            a = np.block([[a, np.zeros((len(a), 2))], [np.outer(b2, c), a2]])
            b, c, d = np.append(b, b2 * d), np.append(d2 * c, c2), d2 * d
        powers = np.stack([np.linalg.matrix_power(a, n) for n in range(BLOCK + 1)])
        response, lags = np.append(d, c @ powers @ b), np.arange(BLOCK) - np.arange(BLOCK)[:, None]

        def tensor(matrix: Any) -> Tensor:
            return torch.tensor(np.array(matrix), dtype=torch.float32)

        self.within = tensor(response[lags] * (lags >= 0))  # from a block's input to its output
        self.charge = tensor((powers @ b)[BLOCK - 1 :: -1])  # from its input to the next state
        self.decay = tensor(powers[BLOCK].T)  # from its state to the next
        self.ring = tensor((c @ powers[:BLOCK]).T)  # from its state to its output

    def of_blocks(self, blocks: Tensor) -> Tensor:
        start = blocks.new_zeros(len(blocks), len(self.decay))
        states: Tensor = hopline.scan(
            lambda s, x: (s @ self.decay + x, s), start, blocks @ self.charge, 1
        )
        return blocks @ self.within + states @ self.ring

    def forward(self, signal: Tensor) -> Tensor:
        return self.of_blocks(in_blocks(signal)).flatten(1)


class Compressor(nn.Module):
    """Turns down what lies above a threshold, with a soft knee."""

    def __init__(
        self,
        rate: float,
        threshold: Control,
        ratio: Control,
        knee: float,
        attack: float,
        release: float,
    ) -> None:
        super().__init__()
        self.threshold, self.ratio, self.knee = threshold, ratio, max(knee, 1e-3)
        self.shares = [share_of(seconds, rate) for seconds in (0.01, attack, release)]

    def forward(self, signal: Tensor) -> Tensor:
        averaging, attack, release = self.shares

        def step(state: tuple[Tensor, Tensor], frame: tuple[Tensor, ...]) -> tuple[Any, Tensor]:
            (energy, cut), (now, threshold, ratio) = state, frame
            energy = energy + (now - energy) * averaging
            over = (energy + 1e-12).log() * (DECIBELS_A_NEPER / 2) - threshold + self.knee / 2
            in_knee, past_knee = over.clamp(0, self.knee), (over - self.knee).clamp(min=0)
            bent = in_knee.square() / (2 * self.knee) + past_knee
            change = bent * (1 - 1 / ratio) - cut
            cut = cut + change * torch.where(change > 0, attack, release)
            return (energy, cut), cut

        blocks = in_blocks(signal)
        power = blocks.square().mean(2).amax(0)
        start = (power.new_zeros(()), power.new_zeros(()))
        cuts = hopline.scan(step, start, (power, self.threshold(power), self.ratio(power)))
        return under_gains((cuts * (-1 / DECIBELS_A_NEPER)).exp(), blocks)


class Limiter(nn.Module):
    """Finds the peaks between samples too, and turns down ahead of them."""

    def __init__(self, rate: float, ceiling: Control, look_ahead: float, release: float) -> None:
        super().__init__()
        self.ceiling, self.release = ceiling, share_of(release, rate)
        self.ahead = max(round(look_ahead * rate / BLOCK), 1)
        # Windowed sincs, which give the signal at eight points from each sample to the next.
        offsets = torch.arange(-BLOCK // 2, BLOCK // 2 + 1) - torch.arange(8)[:, None] / 8
        self.between = (offsets.sinc() * (offsets * (math.pi / (BLOCK + 2))).cos() ** 2)[:, None]

    def forward(self, signal: Tensor) -> Tensor:
        blocks = in_blocks(signal)
        fine = F.conv1d(blocks.flatten(1)[:, None], self.between, padding=BLOCK // 2)
        peaks = fine.abs().amax((0, 1)).unfold(0, BLOCK, BLOCK).amax(1)
        ceiling = (self.ceiling(peaks) * (1 / DECIBELS_A_NEPER)).exp()
        cuts = (1 - ceiling / (peaks + 1e-9)).clamp(min=0)
        # Every block whose gain is averaged into a peak's own must already have seen that peak.
        held = F.pad(cuts, (self.ahead, self.ahead)).unfold(0, self.ahead + 1, 1).amax(1)

        def recover(cut: Tensor, now: Tensor) -> tuple[Tensor, Tensor]:
            cut = torch.maximum(now, cut * (1 - self.release))
            return cut, cut

        gains = 1 - hopline.scan(recover, held.new_zeros(()), held).unfold(0, self.ahead, 1).mean(1)
        rise = torch.arange(1, BLOCK + 1, device=gains.device) / BLOCK
        return (blocks * (gains[:-1, None] + (gains[1:] - gains[:-1])[:, None] * rise)).flatten(1)  # type: ignore[no-any-return]
