"""A user's models and nodes, as they were when the state beside this file was saved."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import hopline


def with_fixed_weights(module):
    """A formula, because a seed may give other numbers in another release of torch."""
    with torch.no_grad():
        for index, parameter in enumerate(module.parameters()):
            places = torch.arange(parameter.numel(), dtype=torch.float64)
            parameter.copy_(0.4 * torch.sin(0.7 * places**2 + index).view(parameter.shape))
    return module.eval()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Conv1d(1, 6, 16, stride=8, padding=8)
        self.memory = nn.GRU(6, 6, batch_first=True)
        self.up = nn.ConvTranspose1d(6, 1, 8, stride=8)
        with_fixed_weights(self)

    def forward(self, audio):
        frames, _ = self.memory(self.down(audio).tanh().mT)
        return audio + 0.2 * self.up(frames.mT)[..., : audio.shape[-1]]


class WindowedAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Conv1d(1, 12, 4, stride=4)
        with_fixed_weights(self)

    def forward(self, audio):
        query, key, value = self.project(8 * audio).mT.chunk(3, -1)
        position = torch.arange(query.shape[1])
        behind = position[:, None] - position
        return F.scaled_dot_product_attention(query, key, value, (behind >= 0) & (behind < 12)).mT


class CentredStft(nn.Module):
    """It has the reflect padding that torch.stft takes by default."""

    def forward(self, audio):
        window = torch.hann_window(64)
        return torch.stft(audio[0], 64, 16, window=window, return_complex=True).abs()


class Reflecting(nn.Module):
    """Causal, as the layers of a neural codec are."""

    def __init__(self):
        super().__init__()
        self.smooth = nn.Conv1d(1, 1, 41)
        with_fixed_weights(self)

    def forward(self, audio):
        return self.smooth(F.pad(audio, (40, 0), "reflect"))


class CastsAndPositions(nn.Module):
    def forward(self, audio):
        levels = (audio * 256).to(torch.int32)
        position = torch.arange(audio.shape[-1])
        before = F.pad(levels, (3, -3))
        return (levels + before + position % 7).float() * torch.sin(position * 0.01) / 256


class Drive(hopline.TensorNode):
    """Soft clipping."""

    amount: hopline.Live[float] = 2.0
    """How hard to drive it."""

    def build(self, inputs):
        return lambda x: (x * self.live("amount", x)).tanh()


class Normalise(hopline.HostNode):
    """Divides by the loudest sample so far, and fades with time. It keeps arrays and numbers."""

    def open(self, inputs):
        self.peak = np.full((inputs["in"].channels, 1), 0.01, np.float32)
        self.count = 0

    def process(self, chunk):
        held = np.maximum.accumulate(np.concatenate([self.peak, abs(chunk)], 1), 1)
        fade = 1 + (self.count + np.arange(chunk.shape[1], dtype=np.float32)) / 16000
        self.peak, self.count = held[:, -1:], self.count + chunk.shape[1]
        return chunk / held[:, 1:] / fade


class Echo(hopline.HostNode):
    """Adds the signal of 50 samples ago. It keeps a list, so it saves and restores itself."""

    def open(self, inputs):
        self.past = [0.0] * 50

    def process(self, chunk):
        line = self.past + chunk[0].tolist()
        self.past = line[-50:]
        return chunk + 0.5 * np.array(line[:-50], np.float32)

    def save(self):
        return {"past": np.array(self.past)}

    def restore(self, saved):
        self.past = saved["past"].tolist()
