"""A low precision says how much it changes the output."""

import re

import pytest
import torch
from torch import nn

import hopline

from support.streams import Net


@pytest.mark.parametrize(("form", "least", "most"), [("fp16", 1e-6, 2e-3), ("int8", 1e-4, 3e-2)])
@pytest.mark.parametrize("hop", [1, 12])
def test_quantised_weights_say_what_they_cost(form, least, most, hop):
    convs = nn.Conv1d(40, 96, 3), nn.Conv1d(96, 96, 5, groups=2), nn.Linear(96, 77)
    convs[0].weight.data[0], convs[0].weight.data[1] = 0, convs[0].weight[1] * 1e6  # beyond fp16
    mix = torch.randn(70, 77)
    model = Net(lambda a, b, c, x: mix @ c(b(a(x).tanh()).mT).mT, *convs)
    x = torch.randn(1, 40, 60)
    with pytest.warns(hopline.HoplineWarning, match="low precision changes .* on your example"):
        stream = hopline.streamify(model, x, hop=hop, backend=f"native+{form}")
    wanted = model(x).detach()
    error = (torch.cat([stream(x), stream.flush()], -1) - wanted).norm() / wanted.norm()
    assert least < error < most


def test_the_error_of_a_low_precision_is_that_on_the_whole_example():
    """The signal is loud only after more hops than noise is tried for."""
    model, x = Net(lambda conv, x: conv(x).sin(), nn.Conv1d(64, 64, 1)), torch.randn(1, 64, 60)
    x[..., 40:] *= 30
    with pytest.warns(hopline.HoplineWarning, match="on your example") as said:
        stream = hopline.streamify(model, x, backend="native+int8")
    error = (stream(x) - model(x)).abs().max().item()
    assert error > 0.05
    assert float(re.search(r"up to (\S+)", str(said[0].message))[1]) == pytest.approx(error, 0.4)


def test_a_graph_s_audio_is_tried_on_speech():
    with pytest.warns(hopline.HoplineWarning, match=r"up to 0\.\d+ of the peak, on speech"):
        hopline.load("denoise").plan_at(16000, 1, "native+int8")
