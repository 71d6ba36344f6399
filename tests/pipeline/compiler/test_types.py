"""Casts, float64 and values that are not finite give what torch gives."""

import math
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hopline

from support.streams import Net, assert_close, every_backend, run_chunked


def streamed(model, x, backend="native"):
    """Compiled for a short, quiet example, which shows nothing of what `x` holds."""
    example = torch.randn(*x.shape[:-1], 32).to(x.dtype)
    return run_chunked(hopline.streamify(model, example, hop=32, backend=backend), x)


def of_every_size(count=4000):
    return (torch.randn(count) * 10 ** torch.empty(count).uniform_(-9, 11)).reshape(1, 2, -1)


CASTS = {
    "half": lambda x: x.half(),
    "bfloat16": lambda x: x.to(torch.bfloat16),
    "sums of halves, which tie": lambda x: x.half() + x.flip(1).half() * 3,
    "numbers that meet a half": lambda x: (x.bfloat16() + 0.1) * (x.bfloat16() != 0.3) * 0.7,
    "float8": lambda x: x.to(torch.float8_e4m3fn).float(),
    "a sum over halves": lambda x: x.half().sum(1, keepdim=True),
    "int32": lambda x: x.int(),
    "int16": lambda x: x.to(torch.int16),
    "int8": lambda x: x.type(torch.int8),
    "uint8": lambda x: x.clamp(-1e9, 1e9).byte(),
    "products that wrap": lambda x: x.short() * x.flip(1).short() - 30000,
    "bytes that wrap": lambda x: (x.abs().clamp(max=255).byte() + 200) // 3,
    "a sum that widens": lambda x: x.short().sum(1, keepdim=True),
    "division towards zero": lambda x: torch.div(x.long(), 7, rounding_mode="trunc"),
    "powers of two": lambda x: 2 ** (x.long() % 40),
    "remainders": lambda x: torch.cat([x % 0.1, x.fmod(-0.3)], 1).where(x[:, :1].abs() < 1e5, 0)[
        :, ::2
    ],
}


@every_backend
@pytest.mark.parametrize("name", CASTS)
def test_narrow_types_round_and_wrap_to_the_bit(name, backend):
    x = of_every_size()
    with warnings.catch_warnings(action="ignore"):  # infinities that overflow made may cancel
        found, wanted = streamed(CASTS[name], x, backend), CASTS[name](x)
    torch.testing.assert_close(found, wanted.masked_fill(wanted.isnan(), 0), rtol=0, atol=0)


def test_an_activation_in_half_precision_is_rounded_once():
    x = torch.randn(1, 2, 300)
    for activation in (F.silu, F.elu):
        found = streamed(lambda x, f=activation: f(x.bfloat16()), x)
        assert torch.equal(found, activation(x.bfloat16()))


def test_a_running_total_in_half_precision_is_refused():
    with pytest.raises(hopline.NotStreamable, match="accumulates in half precision"):
        hopline.streamify(lambda x: x.half().abs().cumsum(-1), torch.randn(1, 2, 32))


IN_FLOAT64 = {
    **{
        name: getattr(torch, name)
        for name in ["exp", "sin", "cos", "tanh", "atan", "erf", "sigmoid", "expm1"]
    },
    "log": lambda x: (x.abs() ** 9).log(),
    "pow": lambda x: x.abs() ** (x / 7) + 0.1**x,
    "softmax": lambda x: x.softmax(1),
    "complex": lambda x: torch.exp(2j * math.pi * x).imag,
    "fft": lambda x: torch.fft.rfft(x.repeat(1, 3, 1), dim=1).abs(),
    "upsampling": lambda x: F.interpolate(x, scale_factor=3, mode="linear"),
    "joined with float32": lambda x: torch.cat([x, x.float()], 1),
}


@every_backend
@pytest.mark.parametrize("name", IN_FLOAT64)
def test_float64_keeps_its_digits(name, backend):
    x = 4 * torch.randn(1, 2, 500, dtype=torch.float64)
    found = streamed(IN_FLOAT64[name], x, backend)
    torch.testing.assert_close(found, IN_FLOAT64[name](x), rtol=1e-11, atol=1e-12)


@every_backend
def test_a_model_that_is_all_float64(backend):
    layers = (
        nn.Conv1d(2, 4, 3, 2, dilation=2, groups=2),
        nn.GRU(4, 4),
        nn.ConvTranspose1d(4, 2, 3, 2),
    )
    model = Net(lambda a, b, c, x: c(b(a(x)[0].T)[0].T[None]), *layers).double()
    x = torch.randn(1, 2, 301, dtype=torch.float64)
    assert_close(streamed(model, x, backend), model(x).detach(), 1e-12)


def test_a_phase_accumulator_keeps_time_for_a_minute():
    def oscillator(log_hertz):
        return torch.sin(2 * math.pi * (log_hertz.double().exp() / 16000).cumsum(-1)).float()

    x = 8 + 0.01 * torch.randn(1, 1, 60 * 16000)
    stream = hopline.streamify(oscillator, x[..., :64], hop=256)
    assert_close(run_chunked(stream, x), oscillator(x), 1e-5)


def test_float64_arrays_become_float32_for_a_model_that_takes_only_that():
    model, x = nn.Conv1d(2, 2, 3), np.random.default_rng(0).standard_normal((1, 2, 30))
    stream = hopline.streamify(model, x)
    assert_close(stream(x), model(torch.tensor(x).float()).detach())


@pytest.mark.parametrize("truth", [torch.Tensor.bool, lambda z: z.any(1), lambda z: z.all(1)])
def test_a_complex_number_is_true_if_either_part_is(truth):
    def model(x):
        return truth(torch.complex(x[:, :2], x[:, 2:])).float()

    x = torch.randn(1, 4, 200) * (torch.rand(1, 4, 200) < 0.5)
    assert torch.equal(streamed(model, x), model(x))


def test_a_running_product_of_complex_numbers_is_refused_at_its_line():
    with pytest.raises(hopline.NotStreamable, match="cumprod has no rule for complex numbers"):
        streamed(lambda x: torch.exp(1j * x).cumprod(-1).real, torch.randn(1, 2, 40))


WITH_NAN = {
    "amax": lambda x: x.amax(1, keepdim=True),
    "amin": lambda x: x.amin(1, keepdim=True),
    "max": lambda x: x.max(1, keepdim=True).values,
    "argmax": lambda x: x.argmax(1, keepdim=True).float(),
    "maximum": lambda x: torch.maximum(x, x.flip(1)),
    "minimum": lambda x: torch.minimum(x, x.flip(1)),
    "clamp": lambda x: x.clamp(-1, 1) + x.clamp(min=x.flip(1)),
    "relu": lambda x: x.relu(),
    "relu after a product": lambda x: F.conv1d(x, torch.ones(2, 19, 1)).relu(),
    "max pool": lambda x: F.max_pool1d(x, 3, 1),
    "cummax": lambda x: x.cummax(1).values,
    "sign": lambda x: x.sign(),
    "softmax": lambda x: x.softmax(1),
    "logsumexp": lambda x: x.logsumexp(1, keepdim=True),
}


@every_backend
@pytest.mark.parametrize("name", WITH_NAN)
def test_nan_is_passed_on_where_torch_passes_it(name, backend):
    def model(x):  # a zero becomes NaN, and the model's own mending shows where NaN arrived
        return WITH_NAN[name](x * (x / x)).nan_to_num(77)

    x = torch.randn(1, 19, 200) * (torch.rand(1, 19, 200) > 0.04)
    assert_close(streamed(model, x, backend), model(x))
