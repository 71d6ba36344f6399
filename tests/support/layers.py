"""Layers for random networks. Each is built from a `random.Random`, and keeps the channels."""

import math

import torch
import torch.nn.functional as F
from torch import nn

import hopline

from support.streams import Net

CHANNELS = 6


def conv(rng):
    taps, dilation = rng.randint(1, 5), rng.randint(1, 3)
    groups, padding = rng.choice([1, 1, 2, CHANNELS]), rng.randint(0, (taps - 1) * dilation)
    mode = rng.choice(["zeros", "zeros", "replicate", "reflect"])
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


def mirrored(rng):
    before, after, multiple = rng.randint(0, 4), rng.randint(0, 4), rng.choice([1, 1, 3])
    return Net(lambda x: F.pad(x, (before, after + -x.shape[-1] % multiple), "reflect"))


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
    mode = rng.choice(["constant", "reflect"])

    def filtered(x):
        z = torch.stft(x[0], 8, hop, window=taper, pad_mode=mode, return_complex=True)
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


def far_off(rng):
    """A position that no short probe reaches."""
    return rng.randint(1000, 12000)


def envelope(rng):
    place, period = far_off(rng), rng.uniform(0.1, 2)
    shape = rng.choice(
        [
            lambda n: (2 - n / place).clamp(0.1, 1),
            lambda n: torch.where(n < place, 1, 0.3),
            lambda n: torch.cos(math.pi * n / place).sign(),
            lambda n: 1 + (n / place % 1 > 0.9) * torch.sin(period * n + 1),
            lambda n: 1 + n // place,
            lambda n: 1 + n.int() * 700001 % 1000 / 1000,
        ]
    )
    return Net(lambda x: x * shape(torch.arange(x.shape[-1])))


def in_float64(rng):
    layer = rng.choice([conv, transposed, recurrent, per_frame])(rng).double()
    return Net(lambda layer, x: layer(x.double()).float(), layer)


# The next four jump at some values, so a rounding before them would show as a fault.


def narrowed(rng):
    dtype = rng.choice([torch.half, torch.bfloat16, torch.int8, torch.int16, torch.int32])
    scale = rng.choice([4, 64, 512])
    return Net(lambda x: x + ((x * scale).to(dtype) * 3).float().clamp(-6e4, 6e4) / scale)


def oscillator(rng):
    pitch = rng.uniform(0.1, 3)
    return Net(lambda x: (pitch + x.double() / 99).cumsum(-1).sin().float())


def nan_when_loud(rng):
    extreme = rng.choice(
        [
            lambda x: x.amax(1, keepdim=True),
            lambda x: torch.minimum(x, x.flip(1)),
            lambda x: F.max_pool1d(x, 3, 1, 1),
            torch.relu,
        ]
    )
    return Net(lambda x: x + extreme((400 - x * x).sqrt()).nan_to_num(-7))


def attention(rng):
    """With `nearest` above zero, the first queries have no key."""
    nearest, reach = rng.randint(-2, 2), rng.randint(3, 9)

    def attend(x):
        behind = torch.arange(x.shape[-1])[:, None] - torch.arange(x.shape[-1])
        mask = (behind >= nearest) & (behind < reach)
        return F.scaled_dot_product_attention(x.mT.tanh(), x.mT.tanh(), x.mT, mask).mT

    return Net(attend)


# No stream can follow the next three, but only a long or a loud signal shows it.


def fixed_place(rng):
    place = far_off(rng)
    part = rng.choice([slice(place), slice(-place, None)])
    return Net(lambda x: x[..., part])


def steered_by_length(rng):
    place = far_off(rng)
    gain = rng.choice(
        [lambda n: min(1, place / n), lambda n: 1 + (n > place), lambda n: 1 + n // place]
    )
    return Net(lambda x: x * gain(x.shape[-1]))


def steered_by_data(rng):
    is_loud = rng.choice(
        [
            lambda x: x.detach().numpy().max() > 9,
            lambda x: max(x.flatten().tolist()) > 9,
            lambda x: len((x > 9).nonzero()),
            lambda x: x[x > 9].numel(),
        ]
    )
    return Net(lambda x: x * (0.5 if is_loud(x) else 1))


SMOOTH = [conv, conv, transposed, conv2d, pad, mirrored, trim, recurrent, per_frame, spectral]
SMOOTH += [smoothed, resized, branches, envelope, in_float64]
FIRST_ONLY = [narrowed, oscillator, nan_when_loud, attention]
UNSTREAMABLE = [fixed_place, steered_by_length, steered_by_data]
