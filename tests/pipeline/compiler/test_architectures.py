"""Whole networks in the shapes that people train, written as they would write them offline."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support.streams import assert_streams, native_and_long_on_others


class WaveUNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList(nn.Conv1d(c, c + 3, 7, padding=3) for c in (1, 4, 7))
        self.up = nn.ModuleList(
            nn.Conv1d(a + b, b, 5, padding=2) for a, b in ((10, 10), (10, 7), (7, 4))
        )

    def forward(self, x):
        skips = []
        for conv in self.down:
            skips.append(F.leaky_relu(conv(x)))
            x = skips[-1][:, :, ::2]
        for conv in self.up:
            skip = skips.pop()
            x = F.interpolate(x, scale_factor=2, mode="linear")[..., : skip.shape[-1]]
            x = conv(torch.cat([x, skip], 1)).tanh()
        return x


class ConvTasNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.decode = nn.Conv1d(1, 8, 8, 4, bias=False), nn.ConvTranspose1d(8, 1, 8, 4)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Conv1d(8, 8, 3, padding=d, dilation=d, groups=8), nn.PReLU(), nn.Conv1d(8, 8, 1)
            )
            for d in (1, 2, 4)
        )
        self.masks = nn.Conv1d(8, 16, 1)

    def forward(self, audio):
        x = frames = self.encode(audio).relu()
        for block in self.blocks:
            count = torch.arange(8, 8 * (x.size(2) + 1), 8, dtype=x.dtype).view(1, -1)
            mean = x.sum(1).cumsum(1) / count
            spread = (x.pow(2).sum(1).cumsum(1) / count - mean**2 + 1e-3).sqrt()
            x = x + block((x - mean.unsqueeze(1).expand_as(x)) / spread.unsqueeze(1))
        sources = self.masks(x).view(len(x), 2, 8, -1).softmax(1) * frames.unsqueeze(1)
        voices = self.decode(sources.flatten(0, 1)).view(len(x), 2, -1)
        return F.pad(voices, (0, audio.size(-1) - voices.size(-1)))


class Conformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.subsample = nn.Conv2d(1, 2, 3, 2)
        self.attend = nn.MultiheadAttention(8, 2, dropout=0.1)
        self.conv = nn.Sequential(
            nn.Conv1d(8, 16, 1),
            nn.GLU(1),
            nn.Conv1d(8, 8, 5, padding=2, groups=8),
            nn.BatchNorm1d(8),
            nn.SiLU(),
        )
        self.norm = nn.LayerNorm(8)

    def forward(self, mel):
        x = self.subsample(mel[:, None]).flatten(1, 2).permute(2, 0, 1)
        chunk = torch.arange(len(x)) // 3
        shut = (chunk[None] > chunk[:, None]) | (chunk[None] < chunk[:, None] - 2)
        x = x + self.attend(x, x, x, attn_mask=shut, need_weights=False)[0]
        return self.norm(x + self.conv(x.permute(1, 2, 0)).permute(2, 0, 1)).permute(1, 2, 0)


class MoViNetBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.space, self.time = nn.Conv2d(4, 8, 3, padding=1), nn.Conv3d(8, 8, (3, 1, 1), groups=8)
        self.excite = nn.Conv3d(8, 8, 1)

    def forward(self, video):
        batch, _, frames, height, width = video.shape
        x = self.space(video.transpose(1, 2).reshape(batch * frames, 4, height, width)).relu()
        x = x.view(batch, frames, 8, height, width)
        shifted = torch.cat([F.pad(x[:, :-1, :2], (0, 0, 0, 0, 0, 0, 1, 0)), x[:, :, 2:]], 2)
        x = self.time(F.pad(shifted.transpose(1, 2), (0, 0, 0, 0, 2, 0)))
        so_far = x.mean((3, 4), keepdim=True).cumsum(2) / torch.arange(1, frames + 1).view(-1, 1, 1)
        return x * self.excite(so_far).sigmoid()


class DualPath(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Conv2d(2, 6, (2, 5), (1, 2), (1, 2))
        self.within, self.across = (
            nn.LSTM(6, 3, batch_first=True, bidirectional=True),
            nn.GRU(6, 6, batch_first=True),
        )
        self.norm, self.decode = (
            nn.LayerNorm((9, 6)),
            nn.ConvTranspose2d(6, 2, (2, 5), (1, 2), (0, 2)),
        )

    def forward(self, audio):
        taper = torch.hann_window(32).sqrt()
        z = torch.stft(audio, 32, 16, window=taper, pad_mode="constant", return_complex=True)
        x = self.encode(torch.view_as_real(z).permute(0, 3, 2, 1))[:, :, :-1].permute(0, 2, 3, 1)
        batch, frames, bins, width = x.shape
        x = x + self.norm(self.within(x.reshape(-1, bins, width))[0].reshape(x.shape))
        x = self.across(x.transpose(1, 2).reshape(-1, frames, width))[0].reshape(
            batch, bins, frames, width
        )
        mask = self.decode(x.permute(0, 3, 2, 1))[:, :, :-1].tanh().permute(0, 3, 2, 1)
        return torch.istft(z * torch.view_as_complex(mask.contiguous()), 32, 16, window=taper)


SHAPES = {WaveUNet: (2, 1, 203), ConvTasNet: (2, 1, 203), Conformer: (2, 9, 83), DualPath: (2, 403)}


@native_and_long_on_others
@pytest.mark.parametrize("network", SHAPES)
def test_audio_networks(network, backend):
    assert_streams(network(), torch.randn(SHAPES[network]), backend)


@native_and_long_on_others
def test_a_video_network_with_stream_buffers(backend):
    assert assert_streams(MoViNetBlock(), torch.randn(2, 4, 11, 5, 6), backend, axis=2).delay == 0
