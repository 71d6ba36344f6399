"""Models that their caller hands their state: `y, h = model(x, h)`."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hopline

from support.streams import assert_close, run_chunked

pytestmark = pytest.mark.usefixtures("short_loop_searches")


class Detector(nn.Module):
    """Takes exactly 8 samples, and its two states as two arguments."""

    def __init__(self):
        super().__init__()
        self.cell, self.drop = nn.LSTMCell(8, 8), nn.Dropout()

    def forward(self, x, h, c):
        h, c = self.cell(self.drop(x), (h, c))
        return h.mean(-1, keepdim=True), h, c

    def clean(self, x, h, c):
        _, h, c = self(x, h, c)
        return x * h, h, c


def by_hand(model, blocks, *state):
    outputs = []
    with torch.no_grad():
        for block in blocks:
            y, *state = model(block, *state)
            outputs.append(y)
    return torch.cat(outputs, -1)


def test_a_model_that_takes_any_length_does_not_wait_for_a_block():
    model, x = nn.LSTM(3, 4, batch_first=True), torch.randn(1, 61, 3)
    state = torch.randn(1, 1, 4), torch.randn(1, 1, 4)
    stream = hopline.streamify(model, x[:, :16], 1, state=state)
    assert (stream.hop, stream.delay) == (1, 0)
    assert_close(run_chunked(stream, x, 1, 1), model(x, state)[0].detach())


def test_a_model_that_looks_at_its_whole_block_gets_blocks_as_long_as_the_example():
    def model(x, level):
        level.mul_(0.5).add_(x.abs().mean(-1, keepdim=True))
        return x / level, level

    x, first = torch.randn(2, 83), torch.ones(2, 1)
    stream = hopline.streamify(model, x[:, :10], state=first)
    assert stream.hop == 10
    assert_close(run_chunked(stream, x), by_hand(model, x.split(10, -1), torch.ones(2, 1)))
    assert (first == 1).all()


@pytest.mark.parametrize(("method", "steps"), [("forward", 8), ("clean", 59)])
def test_zeros_fill_the_last_block_of_a_model_that_takes_one_size(method, steps):
    model, x, state = Detector(), torch.randn(1, 59), (torch.zeros(1, 8), torch.ones(1, 8))
    stream = hopline.streamify(getattr(model, method), x[:, :8], state=state)
    wanted = by_hand(getattr(model.eval(), method), F.pad(x, (0, 5)).split(8, -1), *state)
    assert_close(run_chunked(stream, x), wanted[:, :steps])


def test_state_may_be_a_dict_and_the_inputs_keywords():
    def model(x, gain, cache):
        both = torch.cat([cache["past"], x], -1)
        return gain * F.avg_pool1d(both, 3, 1), {"past": both[..., -2:]}

    x, state = torch.randn(1, 2, 40), {"past": torch.randn(1, 2, 2).numpy()}
    stream = hopline.streamify(model, {"x": x[..., :8], "gain": 2.0}, state=state)
    assert_close(stream(x=x), model(x, 2.0, {"past": torch.tensor(state["past"])})[0])


@pytest.mark.parametrize("model", [lambda x, h: x + h, lambda x: (x, x), nn.GRU(4, 5)])
def test_a_state_that_does_not_fit_is_explained(model):
    with pytest.raises(hopline.HoplineError, match="takes the state after its inputs"):
        hopline.streamify(model, torch.randn(9, 1, 4), 0, state=torch.zeros(1, 1, 4))
