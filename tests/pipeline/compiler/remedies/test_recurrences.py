"""The remedies for loops over time and for `hopline.scan` work."""

import pytest
import torch
import torch.nn.functional as F

import hopline

from support.remedies import Followed, advises, assert_followed, steps
from support.streams import assert_close, run_chunked

pytestmark = pytest.mark.usefixtures("short_loop_searches")


def looped(step, frames=lambda x: x.unbind(-1)):
    def model(x):
        h, out = x.new_zeros(x.shape[:2]), []
        for t, frame in enumerate(frames(x)):
            h = step(h, frame, t)
            out.append(h)
        return torch.stack(out, -1)

    return model


def running_mean_by_position(x):
    counts = steps(x) + 1.0
    return looped(lambda h, frame, t: h + (frame - h) / counts[t])(x)


def noise_drawn_before(x):
    noise = 0 * torch.randn_like(x)
    return looped(lambda h, frame, t: 0.5 * h + frame + noise[..., t])(x)


def peak_of_all_so_far(x):
    seen, out = x[..., :1], []
    for t in range(x.shape[-1]):
        seen = torch.cat([seen, x[..., t : t + 1]], -1)
        out.append(seen.amax(-1))
    return torch.stack(out, -1)


def overlapping_frames(x):
    y = x.new_zeros(1, 2, x.shape[-1] + 1)
    for t in range(x.shape[-1]):
        y[..., t : t + 2] += x[..., t : t + 1]
    return y


def folded_frames(x):
    frames = torch.stack([frame.repeat_interleave(2, 1) for frame in x.unbind(-1)], -1)
    return F.fold(frames, (1, x.shape[-1] + 1), (1, 2))[:, :, 0]


def into_one_channel(x):
    y = x.clone()
    for t in range(1, x.shape[-1]):
        y[:, 0, t] = x[:, 1, t - 1]
    return y


def blocks_reversed(x):
    return torch.cat([block.flip(-1) for block in x.split(4, -1)], -1)


def with_the_next_block(x):
    ahead = [x[..., i : i + 1] for i in range(4, x.shape[-1], 4)] + [x[..., -1:]]
    return x + torch.cat(ahead, -1).repeat_interleave(4, -1)[..., : x.shape[-1]]


def with_the_next_block_of_padding(x):
    padded = F.pad(x, (0, 4), "replicate")
    ahead = [padded[..., i : i + 1] for i in range(4, x.shape[-1] + 4, 4)]
    return x + torch.cat(ahead, -1).repeat_interleave(4, -1)[..., : x.shape[-1]]


def scanned(x, state, time_axis=-1):
    return hopline.scan(lambda h, frame: (0.5 * h + frame,) * 2, state, x, time_axis)


CASES = [
    Followed(
        "start from constants",
        lambda x: scanned(x, x[:, 0], time_axis=1),
        lambda x: scanned(x, x.new_zeros(1, 2)),
    ),
    Followed(
        "a state of the full shape",
        lambda x: scanned(x, torch.zeros(())),
        lambda x: scanned(x, torch.zeros(1, 2)),
    ),
    Followed(
        "write that as a loop over time",
        lambda x: (x[..., None].expand(*x.shape, x.shape[-1]).tril() * -0.5).exp().tril().sum(-1),
        looped(lambda h, frame, t: h * frame.tanh() + 1),
    ),
    Followed(
        "Make every turn run the same",
        looped(lambda h, frame, t: h + (frame - h) / (t + 1)),
        running_mean_by_position,
    ),
    Followed(
        "Carry a state of a fixed size",
        peak_of_all_so_far,
        looped(lambda h, frame, t: torch.maximum(h, frame) if t else frame),
    ),
    Followed("F.fold adds frames", overlapping_frames, folded_frames, equals=overlapping_frames),
    Followed("in a list, and stack", into_one_channel, looped(lambda h, frame, t: frame.flip(1))),
    Followed(
        "whole blocks before the loop",
        blocks_reversed,
        lambda x: blocks_reversed(F.pad(x, (0, -x.shape[-1] % 4)))[..., : x.shape[-1]],
    ),
    Followed(
        "Pad the signal's end instead",
        with_the_next_block,
        with_the_next_block_of_padding,
        equals=with_the_next_block,
    ),
    Followed(
        "each block of x.unfold",
        with_the_next_block,
        looped(lambda h, block, t: 0.5 * h + block.sum(-1), lambda x: x.unfold(-1, 5, 4).unbind(2)),
    ),
    Followed(
        "Draw them for the whole signal",
        looped(lambda h, frame, t: 0.5 * h + frame + torch.randn(2)),
        noise_drawn_before,
    ),
    Followed(
        "Draw them for the whole signal",
        looped(lambda h, frame, t: 0.5 * h + frame + torch.randn_like(frame)),
        noise_drawn_before,
    ),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.words)
def test_a_model_that_follows_the_remedy_streams(case):
    assert_followed(case, "native")  # a loop is checked on thousands of turns


def test_a_loop_over_shorter_blocks_streams():
    def model(x, size):
        starts = range(0, x.shape[-1], size)
        return torch.cat([x[..., at : min(at + size, x.shape[-1])].cumsum(-1) for at in starts], -1)

    x = torch.randn(1, 8, 45)
    with advises("Use shorter blocks"):
        hopline.streamify(lambda x: model(x, 700_000), x)
    assert_close(run_chunked(hopline.streamify(lambda x: model(x, 4), x), x), model(x, 4))
