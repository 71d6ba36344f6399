"""What a model does only on signals far longer or louder than the probes: exact, or refused."""

import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hopline

from support.streams import Net, assert_close, every_backend, run_chunked

EXAMPLE = torch.randn(1, 2, 64, generator=torch.Generator().manual_seed(0))
ENVELOPE = torch.cat([torch.ones(30000), torch.linspace(1, 0, 20000)])


def seconds(x):
    return torch.arange(x.shape[-1]) / 16000


def written(x, where, value):
    x = x.clone()
    x[..., where] = value
    return x


EXACT = {
    "a late fade": lambda x: x * (3 - seconds(x)).clamp(0, 1),
    "ducking": lambda x: torch.where(seconds(x) < 1, x, 0.1 * x),
    "a square wave": lambda x: x * torch.cos(2 * math.pi * seconds(x)).sign(),
    "beeps": lambda x: x + (seconds(x) % 1 > 0.9) * torch.sin(6283 * seconds(x) + 0.3),
    "a count of ones": lambda x: x * (torch.ones_like(x).cumsum(-1) < 20000),
    "a stair": lambda x: x + torch.arange(x.shape[-1]) // 10000,
    "a hash that wraps": lambda x: x + torch.arange(x.shape[-1]).int() * 70001 % 1000 / 1000,
    "a table that starts flat": lambda x: x * ENVELOPE[: x.shape[-1]],
    "a table that is looked up": lambda x: x * ENVELOPE[torch.arange(x.shape[-1])],
    "a mask of all steps": lambda x: x * (torch.arange(x.shape[-1]) < x.shape[-1]),
    "a check of the length": lambda x: x * 2 if x.shape[-1] < 10**5 else 1 / 0,
    "a constant's values in Python": lambda x: x * ENVELOPE[:3].numpy().sum().item(),
}


@every_backend
@pytest.mark.parametrize("name", EXACT)
def test_what_depends_on_the_position_is_not_frozen(name, backend):
    x, stream = torch.randn(1, 2, 48000), hopline.streamify(EXACT[name], EXAMPLE, -1, 500, backend)
    assert_close(run_chunked(stream, x), EXACT[name](x))


def test_a_threshold_past_even_the_longest_probe_is_kept():
    def model(x):
        return x * (torch.arange(x.shape[-1]) < 2**27)

    stream, block = hopline.streamify(model, EXAMPLE[:, :1], hop=2**16), torch.ones(1, 1, 2**16)
    assert [stream(block).max().item() for _ in range(2**11 + 1)][-2:] == [1, 0]


@pytest.mark.parametrize("name", ["a table that starts flat", "a table that is looked up"])
def test_a_stream_stops_where_its_table_ends(name):
    stream = hopline.streamify(EXACT[name], EXAMPLE, hop=100)
    stream(torch.randn(1, 2, len(ENVELOPE)))
    with pytest.raises(hopline.RunError, match="table of 50000 positions"):
        stream(torch.randn(1, 2, 100))


def if_any(found):
    return lambda x: x * 0.5 if found(x, x.abs() > 10) else x * 1


REFUSED = {
    "a fixed start": (lambda x: x[..., :4000], "fixed part"),
    "a fixed start, years long": (lambda x: x[:, :, : 10**12], "fixed part"),
    "a fixed end": (lambda x: x[..., -4000:], "fixed part"),
    "the first part of a split": (lambda x: x.split(10**9, -1)[0], "fixed part"),
    "a write to the start": (lambda x: written(x, slice(10**9), 0) + x, "fixed part"),
    "a write to the end": (lambda x: written(x, slice(-5000, None), 0) + x, "fixed part"),
    "a late write": (lambda x: written(x, slice(10**9, None), 0), "fixed part"),
    "a late write to an envelope": (
        lambda x: x * written(torch.ones(x.shape[-1]), slice(10**9, None), 0),
        "fixed part",
    ),
    "ones, and then zeros": (
        lambda x: x * F.pad(torch.ones(min(x.shape[-1], 20000)), (0, max(0, x.shape[-1] - 20000))),
        "at a fixed length",
    ),
    "a start by min": (lambda x: x[..., : min(x.shape[-1], 40000)], "no regular pattern"),
    "a branch on the shape": (lambda x: x.tanh() if x.shape[-1] > 10**6 else x + 0, "length"),
    "a branch on len": (lambda x: x * (1 if len(x[0, 0]) / 16000.0 < 30 else 2), "length"),
    "a gain from the length": (lambda x: x * min(1, 50000 / x.size(-1)), "length"),
    "a branch on positions": (lambda x: x * (2 if seconds(x).max() > 9 else 1), "length"),
    "a statistic of positions": (lambda x: x * (seconds(x) < 9).float().mean(), "length"),
    "an envelope from NumPy": (
        lambda x: x * torch.from_numpy(np.arange(x.shape[-1]) < 9000),
        "left torch",
    ),
    "numpy": (lambda x: x / max(10, float(abs(x.numpy()).max())), "left torch"),
    "asarray": (lambda x: x / max(10, float(np.asarray(x.data).max())), "left torch"),
    "tolist": (lambda x: x / max(10, *x[0, 0].tolist()), "left torch"),
    "a list of tensors": (lambda x: x / torch.tensor([x.max(), 10.0]).max(), "left torch"),
    "the old constructor": (lambda x: x / torch.Tensor([x.max(), 10.0]).max(), "left torch"),
    "a deep copy": (lambda x: x / copy.deepcopy(x).max().clamp(min=10), "left torch"),
    "equal": (if_any(lambda x, _: not torch.equal(x, x.clamp(-10, 10))), "left torch"),
    "nonzero": (if_any(lambda _, loud: len(loud.nonzero())), "depends on the data"),
    "where": (if_any(lambda _, loud: len(torch.where(loud)[0])), "depends on the data"),
    "a mask's size": (if_any(lambda x, loud: x[loud].numel()), "depends on the data"),
    "masked_select": (if_any(lambda x, loud: len(x.masked_select(loud))), "depends on the data"),
    "unique": (if_any(lambda _, loud: len(loud.unique()) > 1), "depends on the data"),
    "bincount": (
        if_any(lambda _, loud: len(loud.flatten().long().bincount()) > 1),
        "depends on the data",
    ),
    "repeats": (
        if_any(lambda x, loud: len(x.flatten().repeat_interleave(loud.flatten().long()))),
        "depends on the data",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_short_quiet_probes_would_hide_is_refused_with_its_line(name):
    model, message = REFUSED[name]
    with pytest.raises(hopline.NotStreamable, match=message) as caught:
        hopline.streamify(model, EXAMPLE)
    assert any(__file__ in blocker.source for blocker in caught.value.blockers)


@pytest.mark.parametrize(
    "model",
    [
        lambda x: F.pad(x, (0, max(5000 - x.shape[-1], 0))),
        lambda x: x.tanh() if x.shape[-1] < 100 else x * 1,
    ],
)
def test_a_model_that_treats_a_short_signal_otherwise_is_refused(model):
    with pytest.raises(hopline.NotStreamable):
        hopline.streamify(model, EXAMPLE)


def padding_masked(conv, x, lengths):
    return conv(x.masked_fill((torch.arange(x.shape[-1]) >= lengths[:, None])[:, None], 0))


@pytest.mark.parametrize(
    ("model", "lengths"),
    [
        (Net(padding_masked, nn.Conv1d(2, 2, 3)), torch.tensor([50])),
        (lambda x, n: x[..., ::2] * ((n + 1) // 2 - seconds(x[..., ::2]) > 0), torch.tensor(9)),
        (lambda x, n: x * (torch.arange(x.shape[-1]) < n), torch.tensor([[[60]]])),
        (lambda x, n: x * (torch.arange(x.shape[-1]) < n), 60),
        (lambda x, n: x * (torch.arange(x.shape[-1]) < torch.tensor(n)), [60]),
        (lambda x, duration: x * (seconds(x) < duration), torch.tensor([0.004])),
    ],
)
def test_an_input_that_holds_another_length_than_the_examples_is_refused(model, lengths):
    with pytest.raises(hopline.NotStreamable, match="static input for the signal's length"):
        hopline.streamify(model, (EXAMPLE, lengths), (-1, None))


def test_the_remedy_for_such_an_input_works():
    def wrapped(conv, x):
        return padding_masked(conv, x, torch.full((len(x),), x.shape[-1]))

    model, x = Net(wrapped, nn.Conv1d(2, 2, 3, padding=1)), torch.randn(1, 2, 999)
    assert_close(run_chunked(hopline.streamify(model, EXAMPLE), x), model(x).detach())


def test_static_inputs_that_are_no_length_still_stream():
    def model(voices, x, speaker, offset, hertz):
        x = x * (torch.arange(2)[:, None].expand(2, x.shape[-1]) < offset)
        tone = torch.sin(hertz * (torch.arange(x.shape[-1]) + offset) / 1000)
        return x * voices(speaker)[..., None] * (tone > 0)

    model, x = Net(model, nn.Embedding(99, 2)), torch.randn(1, 2, 999)
    static = torch.tensor([64]), torch.tensor([5]), torch.tensor([64.0])
    stream = hopline.streamify(model, (EXAMPLE, *static), (-1, None, None, None))
    assert_close(stream(x, *static), model(x, *static).detach())


@pytest.mark.parametrize("example", [torch.zeros(1, 1, 48000), torch.zeros(3, 90, 160, 4)])
def test_a_model_that_raises_is_reported_at_once(example):
    lengths = []

    def model(x):
        lengths.append(x.shape[-1])
        raise KeyError("no such voice")

    with pytest.raises(hopline.HoplineError, match="KeyError: 'no such voice'") as caught:
        hopline.streamify(model, example)
    assert isinstance(caught.value.__cause__, KeyError)
    assert len(lengths) <= 3 and max(lengths) <= example.shape[-1]


def test_a_model_that_needs_more_than_its_example_gets_longer_probes():
    def model(x):
        return F.conv1d(x, torch.ones(1, 2, 3000) / 3000)

    x = torch.randn(1, 2, 5000)
    assert_close(run_chunked(hopline.streamify(model, EXAMPLE, hop=100), x), model(x))
