"""The remedies that change what `streamify` is given work."""

import pytest
import torch

import hopline

from support.remedies import advises, steps
from support.streams import assert_close, run_chunked


def test_a_classifier_of_fixed_windows_slides():
    def model(x):
        return x[..., :8].sum(-1) - x[..., 8:16].amax(-1)

    x = torch.randn(1, 2, 40)
    with advises("pass sliding=True"):
        hopline.streamify(model, x[..., :16])
    stream = hopline.streamify(model, x[..., :16], sliding=True)
    wanted = torch.stack([model(window) for window in x.unfold(-1, 16, 1).unbind(2)], -1)
    assert_close(run_chunked(stream, x), wanted)


def test_lengths_that_are_whole_are_accepted():
    def model(x, lengths):
        return x * (steps(x) < lengths[:, None])

    x = torch.randn(2, 45)
    ragged = (x[:, :16], torch.tensor([16, 9]))
    with advises("give every row the signal's whole length"):
        hopline.streamify(model, ragged, time_axis=(-1, None))
    with pytest.warns(hopline.HoplineWarning, match="no padding"):
        stream = hopline.streamify(model, (x[:, :16], torch.tensor([16, 16])), (-1, None))
    assert_close(run_chunked(stream, x), x)


def test_a_longer_probe_finds_the_line_that_the_final_check_only_suspects():
    def model(x):
        return x * (2 if 50 < x.shape[-1] < 200 else 1)

    x = torch.randn(1, 2, 45)
    with advises("raise probe_steps"):
        hopline.streamify(model, x[..., :16])
    with advises("Use a constant there"):
        hopline.streamify(model, x[..., :16], probe_steps=100)
    assert_close(run_chunked(hopline.streamify(lambda x: x * 2, x, probe_steps=100), x), x * 2)
