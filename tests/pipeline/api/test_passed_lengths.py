"""Lengths that a caller passes to a stream, whose model takes the signal as whole."""

import pytest
import torch

import hopline

pytestmark = pytest.mark.filterwarnings("ignore:.*no padding")


def scaled(x, lengths, speaker):
    return x * (torch.arange(x.shape[-1]) < lengths[:, None]) * speaker[:, None]


@pytest.fixture
def stream():
    example = torch.randn(1, 64), torch.tensor([64]), torch.tensor([3])
    return hopline.streamify(scaled, example, time_axis=(-1, None, None), hop=4)


def test_the_whole_length_is_refused_once_the_chunks_go_past_it(stream):
    x, lengths, speaker = torch.randn(1, 150), torch.tensor([100]), torch.tensor([2])
    first, second, padding = x.split(50, -1)
    y = torch.cat([stream(first, lengths, speaker), stream(second, lengths, speaker)], -1)
    assert torch.equal(y, scaled(x, lengths, speaker)[:, :100])
    with pytest.raises(hopline.HoplineError, match="is padding"):
        stream(padding, lengths, speaker)


def test_a_length_is_not_taken_for_the_input_after_it(stream):
    x = torch.randn(1, 40)
    with pytest.raises(hopline.HoplineError, match="signals alone"):
        stream(x, torch.tensor([40]))
    assert torch.equal(stream(x), 3 * x)
