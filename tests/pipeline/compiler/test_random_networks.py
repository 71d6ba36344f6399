"""Seeded property tests: random stacks and branches of the operations that have rules."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hopline

from support.streams import Net, assert_close, assert_streams

CHANNELS = 6


def conv(rng):
    taps, dilation = rng.randint(1, 5), rng.randint(1, 3)
    groups, padding = rng.choice([1, 1, 2, CHANNELS]), rng.randint(0, (taps - 1) * dilation)
    mode = rng.choice(["zeros", "zeros", "replicate"])
    stride = rng.choice([1, 1, 1, 2, 3])
    return nn.Conv1d(CHANNELS, CHANNELS, taps, stride, padding, dilation, groups, padding_mode=mode)


def transposed(rng):
    stride, taps = rng.randint(1, 3), rng.randint(1, 6)
    edges = rng.randint(0, taps // 2), rng.randrange(stride)
    return nn.ConvTranspose1d(CHANNELS, CHANNELS, taps, stride, *edges, rng.choice([1, 3]))


def conv2d(rng):
    layer = nn.Conv2d(2, 2, (3, rng.randint(1, 3)), padding=(1, rng.randint(0, 2)))
    return Net(lambda layer, x: layer(x.unflatten(1, (2, 3))).flatten(1, 2), layer)


def pad(rng):
    amounts, fill = (rng.randint(-2, 4), rng.randint(-2, 4)), rng.choice([0, 0, 0.3])
    return Net(lambda x: F.pad(x, amounts, value=fill))


def trim(rng):
    span = slice(rng.randint(0, 3), rng.choice([None, -1, -2]), rng.choice([1, 1, 2]))
    return Net(lambda x: x[..., span])


def recurrent(rng):
    layer = rng.choice([nn.GRU, nn.LSTM])(CHANNELS, CHANNELS, batch_first=True)
    return Net(lambda layer, x: x + layer(x.mT)[0].mT, layer)


def per_frame(rng):
    layer = rng.choice(
        [nn.LayerNorm(CHANNELS), nn.Linear(CHANNELS, CHANNELS), nn.Tanh(), nn.SiLU()]
    )
    return Net(lambda layer, x: x + layer(x.mT).mT, layer)


def spectral(rng):
    hop, taper = rng.choice([2, 3, 4]), torch.hamming_window(8)

    def filtered(x):
        z = torch.stft(x[0], 8, hop, window=taper, pad_mode="constant", return_complex=True)
        z = z * (1 + 0.5j) + 0.2 * hopline.noise(z) + F.pad(z, (1, -1)).conj()
        return torch.istft(z, 8, hop, window=taper, length=x.shape[-1])[None]

    return Net(filtered)


def smoothed(rng):
    def step(state, now):
        return 0.7 * state + now.tanh(), state + now

    start = rng.random()
    return Net(lambda x: hopline.scan(step, x.new_full((1, CHANNELS), start), x))


def resized(rng):
    return rng.choice(
        [nn.AvgPool1d(3, 2, 1), nn.MaxPool1d(2), nn.Upsample(scale_factor=2, mode="linear")]
    )


def branches(rng):
    """Two paths of different delay, one through a lower rate, cut to the input's length."""
    stride, taps = rng.randint(1, 3), rng.choice([1, 3, 5])
    down = nn.Conv1d(CHANNELS, CHANNELS, stride + 2, stride, stride)
    up = nn.ConvTranspose1d(CHANNELS, CHANNELS, 2 * stride + 1, stride)
    side = nn.Conv1d(CHANNELS, CHANNELS, taps, padding="same")

    def join(down, inner, up, side, x):
        return up(inner(down(x)))[..., : x.shape[-1]] * side(x).sigmoid() + x

    return Net(join, down, rng.choice([recurrent, per_frame, smoothed, branches])(rng), up, side)


LAYERS = [conv, conv, transposed, conv2d, pad, trim, recurrent, per_frame, spectral, smoothed]
LAYERS += [resized, branches]


def network(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    model = nn.Sequential(*(rng.choice(LAYERS)(rng) for _ in range(rng.randint(2, 5))))
    return model, torch.randn(1, CHANNELS, rng.randint(150, 220))


@pytest.mark.parametrize("seed", range(60))
def test_a_random_network_streams_exactly(seed):
    model, x = network(seed)
    assert_streams(model, x, ["native", "native", "onnx", "torch"][seed % 4])


@pytest.mark.parametrize("seed", range(100, 115))
def test_the_future_never_changes_what_was_released(seed):
    """What a stream has released is the offline output of any signal that starts that way."""
    model, x = network(seed)
    stream = hopline.streamify(model, x)
    known = x.shape[-1] - 20
    released = stream(x[..., :known])
    for future in (x[..., :0], 5 * torch.randn(1, CHANNELS, 33)):
        offline = model(torch.cat([x[..., :known], future], -1)).detach()
        assert_close(released, offline[..., : released.shape[-1]])
