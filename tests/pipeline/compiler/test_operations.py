"""Each family of operations against its offline form, on every backend."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hopline

from support.streams import Net, assert_streams, every_backend

HANN = torch.hann_window(32)


def on_frames(layer):
    return Net(lambda layer, x: layer(x.mT).mT, layer)


def as_image(*layers):
    """Four channels as (2 channels, 2 rows) of a 2-D signal."""
    net = nn.Sequential(*layers)
    return Net(lambda net, x: net(x.unflatten(1, (2, 2)).repeat(1, 1, 4, 1)).flatten(1, 2), net)


def batch_norm():
    norm = nn.BatchNorm1d(4)
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        nn.init.uniform_(tensor, 0.5, 2)
    return norm


def masked_stft(x, hop=8, **options):
    z = torch.stft(x[0], 32, hop, window=HANN, pad_mode="constant", return_complex=True)
    return torch.istft(z * z.abs().sigmoid(), 32, hop, window=HANN, **options)


def temporal_shift(x):
    out = torch.zeros_like(x)
    out[:, :1, 1:] = x[:, :1, :-1]
    out[:, 1:2, :-1] = x[:, 1:2, 1:]
    out[:, 2:] = x[:, 2:]
    return out


def in_place(x):
    y = x * 2
    row = y[:, 1]
    y += 1
    row.relu_()
    y[:, 2] = 0.5
    return y + row[:, None]


def one_pole(x):
    return hopline.scan(lambda s, now: (0.9 * s + now, s - now), x.new_ones(1, 4), x)


def sign_carried_in_a_zero(x):
    return hopline.scan(lambda s, now: (now.trunc(), now.copysign(s)), x.new_ones(1, 4), x)


def pad_to_multiple(conv, up, x):
    length = x.shape[-1]
    if length % 4:
        x = F.pad(x, (0, 4 - length % 4))
    return up(conv(x))[..., :length]


def across_bands(rnn, x):
    bands = x.permute(0, 2, 1).reshape(-1, 4, 1)
    return rnn(bands)[0].reshape(x.shape[0], x.shape[2], -1).mT


def cumulative_norm(x):
    count = torch.arange(1, x.shape[-1] + 1) * x.shape[1]
    mean = x.sum(1, keepdim=True).cumsum(-1) / count
    power = x.square().sum(1, keepdim=True).cumsum(-1) / count
    return (x - mean) / (power - mean.square() + 1e-3).sqrt()


def quantise(codebook, x):
    return codebook(torch.cdist(x.mT, codebook.weight[None]).argmin(-1)).mT


def complex_arithmetic(x):
    z, w = torch.complex(x[:, :2], x[:, 2:]), torch.polar(x[:, 1:3].abs() + 1, x[:, :2])
    y = (z * w.conj() + 2j) / w - z.exp() + z**2 + z.angle() + F.pad(z, (1, -1))
    return torch.view_as_real(y).movedim(-1, 1).flatten(1, 2)


CASES = {
    "index two axes": lambda: lambda x: x.unflatten(1, (2, 2))[:, [1, 0, -1], [-2, 1, 1]],
    "causal conv": lambda: nn.Sequential(
        nn.ConstantPad1d((4, 0), 0), nn.Conv1d(4, 9, 3, dilation=2)
    ),
    "centred conv": lambda: nn.Sequential(
        nn.Conv1d(4, 5, 5, padding=2), nn.Conv1d(5, 3, 3, padding=1)
    ),
    "same conv": lambda: nn.Conv1d(4, 4, 4, padding="same"),
    "valid conv": lambda: nn.Conv1d(4, 1, 7),
    "strided conv": lambda: nn.Conv1d(4, 20, 5, stride=3, padding=1),
    "stride past kernel": lambda: nn.Conv1d(4, 4, 2, stride=5),
    "grouped conv": lambda: nn.Conv1d(4, 6, 3, groups=2, padding=3, dilation=3),
    "depthwise conv": lambda: nn.Conv1d(4, 4, 9, groups=4, padding=4),
    "chomp": lambda: Net(lambda c, x: c(x)[..., :-4], nn.Conv1d(4, 4, 3, padding=4, dilation=2)),
    "transposed": lambda: nn.ConvTranspose1d(4, 6, 8, 4, padding=2, groups=2),
    "transposed, odd": lambda: nn.ConvTranspose1d(4, 3, 3, 2, 1, output_padding=1, dilation=3),
    "transposed, sparse": lambda: nn.ConvTranspose1d(4, 3, 2, 5, output_padding=4),
    "conv2d": lambda: as_image(nn.Conv2d(2, 5, (3, 4), (2, 1), (1, 2))),
    "transposed 2d": lambda: as_image(nn.ConvTranspose2d(2, 4, (3, 5), (2, 3), 1, groups=2)),
    "residual": lambda: Net(lambda c, x: x + c(x), nn.Conv1d(4, 4, 5, padding=2)),
    "padding, then work": lambda: Net(lambda c, x: c(F.pad(x, (5, 0)).cos()), nn.Conv1d(4, 4, 6)),
    "constant padding": lambda: lambda x: F.pad(x, (3, 2, 1, 1), value=0.5),
    "replicate padding": lambda: nn.Conv1d(4, 4, 5, padding=2, padding_mode="replicate"),
    "replicate alone": lambda: lambda x: F.pad(x, (3, 4), "replicate"),
    "reflect padding": lambda: nn.Conv1d(4, 4, 7, padding=3, padding_mode="reflect"),
    "reflect alone": lambda: lambda x: F.pad(x[..., 2:-3], (5, 7), "reflect").tanh(),
    "reflect, causal and strided": lambda: Net(
        lambda c, x: c(F.pad(x, (4, -x.shape[2] % 4), "reflect")), nn.Conv1d(4, 4, 8, 4)
    ),
    "reflect in 2d": lambda: as_image(nn.Conv2d(2, 2, (3, 5), 1, (1, 2), padding_mode="reflect")),
    "stft with its default padding": lambda: (
        lambda x: torch.stft(
            x[0], 16, 4, window=torch.hamming_window(16), return_complex=True
        ).abs()
    ),
    "padding by cat": lambda: (
        lambda x: torch.cat([x.new_ones(1, 4, 3), x, x.new_zeros(1, 4, 2)], 2)
    ),
    "padding to a multiple": lambda: Net(
        pad_to_multiple, nn.Conv1d(4, 4, 4, 4), nn.ConvTranspose1d(4, 4, 4, 4)
    ),
    "difference": lambda: lambda x: x[..., 1:] - x[..., :-1],
    "shift": lambda: lambda x: x * F.pad(x, (3, -3)) + F.pad(x, (-2, 2)),
    "trim, then conv": lambda: Net(lambda c, x: c(x[..., :-5]), nn.Conv1d(4, 4, 3, padding=1)),
    "decimate": lambda: lambda x: x[..., 1::3],
    "temporal shift": lambda: temporal_shift,
    "in place": lambda: in_place,
    "gru": lambda: Net(lambda r, x: r(x.mT)[0].mT, nn.GRU(4, 9, 2, batch_first=True)),
    "lstm": lambda: Net(
        lambda c, r, x: r(c(x).permute(2, 0, 1))[0].permute(1, 2, 0),
        nn.Conv1d(4, 4, 5, padding=2),
        nn.LSTM(4, 8, proj_size=3),
    ),
    "rnn from a given state": lambda: Net(
        lambda r, x: r(x[0].T, torch.ones(1, 5))[0].T, nn.RNN(4, 5, bias=False)
    ),
    "rnn across bands": lambda: Net(
        across_bands, nn.GRU(1, 3, batch_first=True, bidirectional=True)
    ),
    "linear": lambda: on_frames(nn.Linear(4, 37)),
    "layer norm": lambda: on_frames(nn.LayerNorm(4)),
    "rms norm": lambda: on_frames(nn.RMSNorm(4)),
    "batch norm": batch_norm,
    "group norm in a frame": lambda: Net(lambda n, x: n(x[0].T).T, nn.GroupNorm(2, 4)),
    "softmax": lambda: lambda x: x.softmax(1) + x.log_softmax(1) + F.normalize(x),
    "activations": lambda: nn.Sequential(
        nn.PReLU(4), nn.GELU(), nn.ELU(), nn.Mish(), nn.Hardswish(), nn.Softplus(), nn.GLU(1)
    ),
    "lerp and hardsigmoid": lambda: (
        lambda x: x[..., 2:].lerp(x[..., :-2], F.hardsigmoid(4 * x[..., 2:])).lerp(x[..., 2:], 0.2)
    ),
    "shapes": lambda: lambda x: torch.stack([*x.flip(1).roll(1, 1).chunk(2, 1)], 1).flatten(1, 2),
    "frames and back": lambda: (
        lambda x: F.pad(x, (0, -x.shape[2] % 5)).unflatten(2, (-1, 5)).flip(3).flatten(2)
    ),
    "stft": lambda: masked_stft,
    "stft to length": lambda: lambda x: masked_stft(x, 12, length=x.shape[-1]),
    "fft": lambda: lambda x: torch.fft.ifft(torch.fft.fft(x, 7, 1) * 1j, dim=1).imag,
    "asinh and acosh": lambda: (
        lambda x: torch.cat(
            [(x * 1e-5).asinh() * 1e5, (x.relu() * 1e30).asinh() / 70, (x.relu() + 1).acosh()], 1
        )
    ),
    "cat of only empty memories": lambda: (
        lambda x: torch.cat([torch.cat([x[:, :0], x[:, 4:]], 1), x], 1)
    ),
    "copysign": lambda: lambda x: torch.copysign(x[..., 3:].abs().log1p(), x[..., :-3]),
    "copysign of numbers": lambda: lambda x: x.copysign(-0.0) + 2 * x.copysign(0.0),
    "copysign of integers": lambda: lambda x: (x * 4).long().copysign(x[:, :1].long()),
    "copysign of zeros": lambda: lambda x: x.copysign(x.round()) + 2 * x.copysign(x.ceil()),
    "complex": lambda: complex_arithmetic,
    "sign of a chosen zero": lambda: lambda x: x.copysign(x.trunc()) + torch.atan2(x.trunc(), x),
    "sign of a zero in a scan": lambda: sign_carried_in_a_zero,
    "scan": lambda: one_pole,
    "noise": lambda: lambda x: x[..., 3:] + hopline.noise(x[..., 3:], seed=5),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 4, 3)),
    "max pool": lambda: nn.MaxPool1d(3, 2, 1, ceil_mode=True),
    "average pool": lambda: nn.AvgPool1d(5, 3, 2, ceil_mode=True, count_include_pad=False),
    "pool2d": lambda: as_image(nn.AvgPool2d(2), nn.MaxPool2d((2, 3), 1)),
    "nearest": lambda: as_image(nn.Upsample(scale_factor=(1.5, 3))),
    "linear upsampling": lambda: nn.Upsample(scale_factor=3, mode="linear"),
    "bilinear": lambda: as_image(nn.Upsample(scale_factor=2, mode="bilinear")),
    "pixel shuffle": lambda: Net(lambda s, x: s(x[:, :, None]).flatten(1, 2), nn.PixelShuffle(2)),
    "cumulative norm": lambda: cumulative_norm,
    "einsum": lambda: Net(lambda w, x: torch.einsum("bct,dc->bdt", x, w.weight), nn.Linear(4, 6)),
    "a sum of no channels": lambda: lambda x: x + x[:, :0].sum(1, keepdim=True),
    "codebook": lambda: Net(quantise, nn.Embedding(11, 4)),
    "one hot": lambda: lambda x: F.one_hot(x.argmax(1), 4).mT * x.logsumexp(1),
    "positions": lambda: lambda x: x * torch.sin(0.1 * torch.arange(x.shape[-1]).float()),
}


@every_backend
@pytest.mark.parametrize("name", CASES)
def test_streams_exactly(name, backend):
    assert_streams(CASES[name](), torch.randn(1, 4, 61), backend)


@pytest.mark.long
@every_backend
@pytest.mark.parametrize("name", CASES)
def test_streams_exactly_at_a_larger_hop(name, backend):
    assert_streams(CASES[name](), torch.randn(1, 4, 203), backend, hop=120)


def test_models_that_only_fit_their_delay_do_not_wait_longer():
    delays = {"causal conv": 0, "centred conv": 3, "chomp": 0, "padding, then work": 0, "shift": 2}
    # A mirror image costs only the wait for the last step that it copies.
    delays |= {"reflect padding": 3, "stft with its default padding": 2}
    for name, delay in delays.items():
        assert hopline.streamify(CASES[name](), torch.randn(1, 4, 61)).delay == delay


@every_backend
def test_three_dimensional_convolutions(backend):
    model = nn.Sequential(
        nn.Conv3d(3, 6, (1, 3, 3), (1, 2, 2), (0, 1, 1)),
        nn.Conv3d(6, 6, (3, 1, 1), padding=(1, 0, 0), groups=6),
        nn.ConstantPad3d((0, 0, 0, 0, 2, 0), 0),
        nn.Conv3d(6, 4, 3),
        nn.AdaptiveAvgPool3d((None, 1, 1)),
    )
    assert_streams(model, torch.randn(1, 3, 9, 10, 12), backend, axis=2)


@pytest.mark.parametrize("size", [1031, 1536])
def test_a_long_fft_that_keeps_its_twiddle_factors_apart(size):
    def model(x):
        spectrum = torch.fft.rfft(x, size, 1)
        return torch.fft.irfft(spectrum * spectrum, size, 1)

    assert_streams(model, torch.randn(1, 900, 9))
