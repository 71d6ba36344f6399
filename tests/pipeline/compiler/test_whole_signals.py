"""Lengths, masks and ragged batches, around a signal that has no padding."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import rnn

import hopline

from support.streams import Net, assert_close

pytestmark = pytest.mark.filterwarnings("ignore::hopline.HoplineWarning")


def lengths(x):
    return torch.full((len(x),), x.shape[1])


def valid(x, counts):
    return torch.arange(x.shape[1]) < counts[:, None]


def masked(x, counts):
    return x.masked_fill(~valid(x, counts)[..., None], 0).cumsum(1)


def packed(layer, x, counts):
    sequence = rnn.pack_padded_sequence(x, counts, batch_first=True, enforce_sorted=False)
    return rnn.pad_packed_sequence(layer(sequence)[0], batch_first=True, total_length=x.shape[1])[0]


def row_by_row(x, counts):
    rows = [row[:count].cumsum(0) for row, count in zip(x, counts.tolist(), strict=True)]
    return rnn.pad_sequence(rows, batch_first=True)


def cleared(x, counts):
    x = x.tanh()
    x[~valid(x, counts)] = 0
    for row, count in enumerate(counts):
        x[row, count:] = 0
    return x[:, : counts.max()]


def ragged(x, counts):
    y = torch.zeros_like(x)
    y[valid(x, counts)] = x.masked_select(valid(x, counts)[..., None]).view(-1, 3).softmax(-1)
    return y


def subsampled(count_frames):
    """Its layer gives `steps // 4 + 1` frames."""

    def model(x, counts):
        frames = F.max_pool1d(F.pad(x.mT, (2, 2)), 4).mT
        return frames * valid(frames, count_frames(counts))[..., None]

    return model


def attending(layer, x, counts):
    steps = torch.arange(x.shape[1])
    unseen = (steps > steps[:, None]) | (steps < steps[:, None] - 3)
    return layer(x, x, x, key_padding_mask=~valid(x, counts), attn_mask=unseen)[0]


def counted_from_a_mask(x, mask):
    return masked(x, mask.sum(-1))


MODELS = {
    "masked": lambda: (masked, lengths),
    "packed": lambda: (Net(packed, nn.LSTM(3, 4)), lengths),
    "row by row": lambda: (row_by_row, lengths),
    "cleared": lambda: (cleared, lengths),
    "ragged": lambda: (ragged, lengths),
    "attending": lambda: (Net(attending, nn.MultiheadAttention(3, 1, batch_first=True)), lengths),
    "frames counted right": lambda: (subsampled(lambda n: n // 4 + 1), lengths),
    "frames rounded down": lambda: (subsampled(lambda n: n // 4), lengths),
    "frames rounded up": lambda: (subsampled(lambda n: (n / 4).ceil()), lengths),
    "frames off in one phase": lambda: (subsampled(lambda n: (n + 1) // 4), lengths),
    "a Python number": lambda: (lambda x, n: x[:, :n].tanh(), lambda x: x.shape[1]),
    "a list": lambda: (lambda x, n: masked(x, torch.tensor(n)), lambda x: [x.shape[1]] * 2),
    "shares": lambda: (lambda x, shares: masked(x, shares * x.shape[1]), lambda x: torch.ones(2)),
    "a mask": lambda: (counted_from_a_mask, lambda x: torch.ones(x.shape[:2], dtype=torch.int64)),
    "a mask of padding": lambda: (
        lambda x, padding: x * 0 if padding.any() else x.tanh(),
        lambda x: torch.zeros(x.shape[:2], dtype=torch.bool),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_is_given_the_length_of_the_whole_signal(name):
    (model, describe), example = MODELS[name](), torch.randn(2, 32, 3)
    stream = hopline.streamify(model, (example, describe(example)), (1, None))
    for steps in range(100, 104):
        x = torch.randn(2, steps, 3)
        stream.reset()
        parts = [stream(chunk, describe(chunk)) for chunk in x[:, :50].split(7, 1)]
        parts += [stream(x[:, 50:]), stream.flush()]
        assert_close(torch.cat(parts, 1), model(x, describe(x)).detach())


def test_lengths_by_keyword_beside_a_static_input_and_among_the_outputs():
    def model(audio, counts, gain):
        return masked(audio.mT, counts).mT * gain, counts // 2

    x = torch.randn(2, 3, 32)
    example = {"audio": x, "counts": torch.tensor([32, 32]), "gain": torch.ones(1)}
    with pytest.warns(hopline.HoplineWarning, match=r"\['counts'\] is taken to say"):
        stream = hopline.streamify(model, example, {"audio": -1})
    y, counts = stream(**example | {"gain": torch.tensor([3.0])})
    assert counts is None
    assert_close(y, 3 * x.cumsum(-1))


@pytest.mark.parametrize("name", ["masked", "a mask"])
def test_a_chunk_with_padding_is_refused(name):
    (model, describe), x = MODELS[name](), torch.randn(2, 32, 3)
    stream = hopline.streamify(model, (x, describe(x)), (1, None))
    with pytest.raises(hopline.HoplineError, match="Cut the padding off"):
        stream(x, describe(x) - 1)
    assert_close(stream(x[:, :31], describe(x[:, :31])), x[:, :31].cumsum(1))


def test_a_ragged_example_is_told_to_give_whole_lengths():
    with pytest.raises(hopline.NotStreamable, match="give every row the signal's whole length"):
        hopline.streamify(masked, (torch.randn(2, 32, 3), torch.tensor([32, 20])), (1, None))


def test_a_gain_by_the_length_is_still_refused():
    with pytest.raises(hopline.NotStreamable, match="depend on the input's length"):
        hopline.streamify(lambda x, n: x / n.sqrt(), (torch.randn(32), torch.tensor(32)), (0, None))


def test_a_mask_that_streams_as_an_input_stays_one():
    x, gate = torch.randn(1, 32), torch.rand(1, 32) < 0.5
    assert_close(hopline.streamify(torch.mul, (x, torch.ones_like(gate)))(x, gate), x * gate)
