"""Advice that works: for each remedy, a model that is given it, and one that has followed it."""

import ast
import importlib
import math
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hopline
import hopline.compiler

from support.graphs import noise, streamed
from support.streams import Net, assert_close, run_chunked
from support.velocity import sound_graph

pytestmark = pytest.mark.usefixtures("short_loop_searches")


@dataclass
class Followed:
    """`refused` gets a remedy with these words. `mended`, with `options`, then streams."""

    words: str
    refused: Any
    mended: Any = None  # by default the same model
    options: dict = field(default_factory=dict)
    refused_options: dict = field(default_factory=dict)
    equals: Any = None  # where an option changes the output, what the stream must give


def steps(x):
    return torch.arange(x.shape[-1])


def distance(x):
    return steps(x)[:, None] - steps(x)


def within(x, size=4):
    return (distance(x) >= 0) & (distance(x) < size)


def attend(x, allowed, fill=-math.inf, bias=0, axis=-1):
    return x @ (x.mT @ x + bias).masked_fill(~allowed, fill).softmax(axis).mT


def filled_last(x, fill):
    scores = (x.mT @ x).masked_fill(~within(x), -math.inf)
    return x @ scores.masked_fill(x[:, :1] > 9, fill).softmax(-1).mT


def strictly_earlier(x):
    return within(x) & (distance(x) > 0)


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


def whole_blocks(x, size=4):
    return F.pad(x, (0, -x.shape[-1] % size))


def written(x, place):
    y = x.clone()
    y[..., place] = 0
    return y


def by_fft(x, size):
    spectrum = torch.fft.rfft(x, size) * torch.fft.rfft(torch.tensor([1.0, 0.5, 0.2]), size)
    return torch.fft.irfft(spectrum, size)[..., : x.shape[-1]]


def scanned(x, state, time_axis=-1):
    return hopline.scan(lambda h, frame: (0.5 * h + frame,) * 2, state, x, time_axis)


def warped(x, mode):
    pictures = x.permute(2, 0, 1)[..., None].expand(-1, 1, 2, 2)
    grid = torch.full((x.shape[-1], 1, 1, 2), 0.3)
    return F.grid_sample(pictures, grid, mode, align_corners=False).flatten()


def so_far(x):
    return x.cumsum(-1) / (steps(x) + 1)


CASES = [
    Followed("Make it causal", lambda x: x.flip(-1).cumsum(-1).flip(-1), lambda x: x.cumsum(-1)),
    Followed(
        "operations that the manual lists",
        lambda x: x.logcumsumexp(-1),
        lambda x: x.exp().cumsum(-1).log(),
    ),
    Followed(
        "condition on torch.arange",
        lambda x: written(x, slice(5)),
        lambda x: torch.where(steps(x) < 5, 0, x),
    ),
    Followed(
        "collect each turn's result in a list",
        lambda x: written(x, 3),
        lambda x: torch.where(steps(x) == 3, 0, x),
    ),
    Followed(
        "Keep the signal in tensors",
        lambda x: x if x[0, 0].max().item() > 0 else -x,
        lambda x: torch.where(x > 0, x, -x),
    ),
    Followed("Use torch.where.", lambda x: x[x > 0], lambda x: torch.where(x > 0, x, 0)),
    Followed(
        "Branch with torch.where",
        lambda x: x.tanh() if x.shape[-1] % 2 else x.sin(),
        lambda x: torch.where(steps(x) % 2 == 1, x.tanh(), x.sin()),
    ),
    Followed(
        "Remove that branch",
        lambda x: F.avg_pool1d(x, 9, 1, 4) if x.shape[-1] > 20 else x,
        lambda x: F.avg_pool1d(x, 9, 1, 4),
    ),
    Followed("Use a constant there", lambda x: x / x.shape[-1], lambda x: x / 100),
    Followed(
        "Build positions with torch.arange",
        lambda x: x * torch.linspace(0, 1, x.shape[-1]),
        lambda x: x * steps(x) / 100,
    ),
    Followed("a step for each step", lambda x: torch.ones(3), lambda x: torch.ones(3, 1, 1) * x),
    Followed("Return every step", lambda x: x[..., 2], lambda x: x + 0),
    Followed(
        "running_stats=True",
        lambda x: x - x.mean(-1, keepdim=True),
        options={"running_stats": True},
        equals=lambda x: x - so_far(x),
    ),
    Followed(
        "a norm over each frame",
        lambda x: F.layer_norm(x, x.shape[1:]),
        lambda x: F.layer_norm(x.mT, (2,), eps=0.1).mT,
    ),
    Followed("For dropout", lambda x: F.dropout(x), Net(lambda drop, x: drop(x) + 0, nn.Dropout())),
    Followed("Use hopline.noise", lambda x: torch.poisson(x.abs()), lambda x: hopline.noise(x)),
    Followed(
        "Pass the axis that grows", lambda x: hopline.noise(x, 1), lambda x: hopline.noise(x, 2)
    ),
    Followed(
        "Call .float() before it",
        lambda x: x.half().cumsum(-1).float(),
        lambda x: x.half().float().cumsum(-1),
    ),
    Followed(
        "Apply it to .real and .imag",
        lambda x: torch.complex(x, x).sin().real,
        lambda x: (z := torch.complex(x, x)).real.sin() * z.imag.cosh(),
    ),
    # Padding and shapes
    Followed("Shift with F.pad", lambda x: x.roll(1, -1), lambda x: F.pad(x, (1, -1))),
    Followed("Pad with zeros", lambda x: F.pad(x, (2, 0), "circular"), lambda x: F.pad(x, (2, 0))),
    Followed(
        "Use F.pad.",
        lambda x: torch.cat([x, torch.arange(4.0).reshape(1, 2, 2)], -1),
        lambda x: F.pad(x, (0, 2)),
    ),
    Followed(
        "Trim in a second step",
        lambda x: F.pad(x, (2, -1), "reflect"),
        lambda x: F.pad(x, (2, 0), "reflect")[..., :-1],
    ),
    Followed("put the rest at the end", lambda x: F.pad(x, (-x.shape[-1] % 4, 0)), whole_blocks),
    Followed(
        "Pad to a multiple of a fixed size",
        lambda x: F.pad(x, (0, math.isqrt(x.shape[-1]))),
        whole_blocks,
    ),
    Followed(
        "frames of a fixed size",
        lambda x: x.view(1, 2, -1, 2 - x.shape[-1] % 2),
        lambda x: whole_blocks(x).unflatten(-1, (-1, 4)).mT,
    ),
    Followed(
        "Keep time on an axis of its own",
        lambda x: x.flatten(1).cumsum(-1).view_as(x),
        lambda x: x.cumsum(-1),
    ),
    Followed(
        "Use a whole scale_factor",
        lambda x: F.interpolate(x, scale_factor=1.5),
        lambda x: F.interpolate(x, scale_factor=3)[..., ::2],
    ),
    Followed(
        "use the bilinear or nearest mode",
        lambda x: warped(x, "bicubic"),
        lambda x: warped(x, "bilinear"),
    ),
    Followed(
        "Multiply unfolded frames",
        lambda x: F.conv1d(torch.ones(1, 1, 3), x[0].T[:, None]),
        lambda x: torch.ones(3).unfold(0, 2, 1) @ x[0],
    ),
    Followed(
        "Cut it into frames first",
        lambda x: torch.fft.rfft(x).abs(),
        lambda x: torch.fft.rfft(x.unfold(-1, 8, 4)).abs().mT,
    ),
    Followed(
        "Cut frames with Tensor.unfold",
        lambda x: x.as_strided((x.shape[-1], 8), (1, 1)).T,
        lambda x: x.unfold(-1, 8, 1).mT,
    ),
    Followed(
        "plus the filter's",
        lambda x: by_fft(x, x.shape[-1]),
        lambda x: by_fft(x, x.shape[-1] + 3),
    ),
    # Attention
    Followed(
        "Mask it to a window",
        lambda x: x @ (x.mT @ x).softmax(-1).mT,
        lambda x: attend(x, within(x)),
    ),
    Followed(
        "queries @ keys.mT",
        lambda x: attend(x, within(x), axis=-2),
        lambda x: attend(x, within(x)),
    ),
    Followed(
        "Pass max_context=",
        lambda x: attend(x, distance(x) >= 0),
        options={"max_context": 4},
        equals=lambda x: attend(x, within(x)),
    ),
    Followed(
        "Pass sinks=0",
        lambda x: attend(x, distance(x) >= 0, bias=-0.1 * distance(x)),
        options={"max_context": 4},
        refused_options={"max_context": 4, "sinks": 1},
        equals=lambda x: attend(x, within(x), bias=-0.1 * distance(x)),
    ),
    Followed(
        "Mask with -inf",
        lambda x: attend(x, strictly_earlier(x), -1e9),
        lambda x: F.scaled_dot_product_attention(x.mT, x.mT, x.mT, strictly_earlier(x)).mT,
    ),
    Followed("Fill with -inf", lambda x: filled_last(x, -1e9), lambda x: filled_last(x, -math.inf)),
    # Recurrences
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
        lambda x: blocks_reversed(whole_blocks(x))[..., : x.shape[-1]],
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


def remedies_for(model, example, **options):
    with pytest.raises(hopline.NotStreamable) as caught:
        hopline.streamify(model, example, **options)
    return " ".join(blocker.remedy for blocker in caught.value.blockers)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.words)
def test_a_model_that_follows_the_remedy_streams(case):
    x = torch.randn(1, 2, 45)
    assert case.words in remedies_for(case.refused, x[..., :16], **case.refused_options)
    mended = case.mended or case.refused
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", hopline.HoplineWarning)
        stream = hopline.streamify(mended, x[..., :16], backend="torch", **case.options)
    if isinstance(mended, nn.Module):
        mended.eval()
    assert_close(run_chunked(stream, x), (case.equals or mended)(x))


FOLLOWED_BELOW = {}


def follows(*words):
    def register(test):
        FOLLOWED_BELOW.update(dict.fromkeys(words, test))
        return test

    return register


@follows("pass sliding=True")
def test_a_classifier_of_fixed_windows_slides():
    def model(x):
        return x[..., :8].sum(-1) - x[..., 8:16].amax(-1)

    x = torch.randn(1, 2, 40)
    assert "pass sliding=True" in remedies_for(model, x[..., :16])
    stream = hopline.streamify(model, x[..., :16], sliding=True)
    wanted = torch.stack([model(window) for window in x.unfold(-1, 16, 1).unbind(2)], -1)
    assert_close(run_chunked(stream, x), wanted)


@follows("give every row the signal's whole length")
def test_lengths_that_are_whole_are_accepted():
    def model(x, lengths):
        return x * (steps(x) < lengths[:, None])

    x = torch.randn(2, 45)
    ragged = (x[:, :16], torch.tensor([16, 9]))
    assert "whole length" in remedies_for(model, ragged, time_axis=(-1, None))
    with pytest.warns(hopline.HoplineWarning, match="no padding"):
        stream = hopline.streamify(model, (x[:, :16], torch.tensor([16, 16])), (-1, None))
    assert_close(run_chunked(stream, x), x)


@follows("Use shorter blocks")
def test_a_loop_over_shorter_blocks_streams():
    def model(x, size):
        starts = range(0, x.shape[-1], size)
        return torch.cat([x[..., at : min(at + size, x.shape[-1])].cumsum(-1) for at in starts], -1)

    x = torch.randn(1, 8, 45)
    assert "shorter blocks" in remedies_for(lambda x: model(x, 700_000), x)
    assert_close(run_chunked(hopline.streamify(lambda x: model(x, 4), x), x), model(x, 4))


@follows("raise probe_steps")
def test_a_longer_probe_finds_the_line_that_the_final_check_only_suspects():
    def model(x):
        return x * (2 if 50 < x.shape[-1] < 200 else 1)

    x = torch.randn(1, 2, 45)
    assert "raise probe_steps" in remedies_for(model, x[..., :16])
    assert "Use a constant there" in remedies_for(model, x[..., :16], probe_steps=100)
    assert_close(run_chunked(hopline.streamify(lambda x: x * 2, x, probe_steps=100), x), x * 2)


def graph_of(node, **parameters):
    build = hopline.GraphBuilder()
    build.add("audio_out", build.add(node, build.add("audio_in"), **parameters))
    return build.build()


@follows("in a `windowed` node")
def test_a_model_that_needs_the_whole_signal_runs_in_a_windowed_node():
    model, x = Net(lambda x: 2 * x.flip(-1).flip(-1)), np.random.randn(1, 900).astype(np.float32)
    with pytest.raises(hopline.HoplineError, match="in a `windowed` node"):
        graph_of(model).process(x, 8000)
    with pytest.warns(hopline.HoplineWarning, match="differs"):
        assert_close(graph_of("windowed", module=model, window="20ms").process(x, 8000), 2 * x)


class Scale(hopline.TensorNode):
    """Scales by a live amount."""

    amount: hopline.Live[float] = 2.0
    mistake: str = ""

    def output_specs(self, inputs):
        return inputs["in"]

    def build(self, inputs):
        if self.mistake == "live":
            return lambda x: x * self.live("amount", x.mT)
        if self.mistake == "axis":
            return lambda x: x.mT
        return lambda x: (x.mT * self.live("amount", x)[:, None]).mT


@follows("Pass one of the node's inputs", "Transpose it")
@pytest.mark.parametrize(("mistake", "words"), [("live", "node's inputs"), ("axis", "Transpose")])
def test_a_node_keeps_time_on_its_last_axis(mistake, words):
    x = np.random.randn(1, 900).astype(np.float32)
    with pytest.raises(hopline.HoplineError, match=words):
        graph_of(Scale, mistake=mistake).process(x, 8000)
    assert_close(graph_of(Scale).process(x, 8000), 2 * x)


@follows("Mask it to be causal")
def test_a_generators_attention_is_masked():
    def decoder(is_causal):
        def logits(embed, tokens):
            return F.scaled_dot_product_attention(*[embed(tokens)] * 3, is_causal=is_causal)

        return Net(logits, table)

    table = nn.Embedding(9, 9)
    with pytest.raises(hopline.NotStreamable, match="Mask it to be causal"):
        hopline.generator(decoder(False), 16, prompt_hop=1)
    (found,) = hopline.generator(decoder(True), 16, prompt_hop=1).feed([1, 5, 2])
    assert_close(found, decoder(True)(torch.tensor([[1, 5, 2]]))[0].detach())


def means_of_four(x, t, given):
    padded = F.pad(given, (0, -given.shape[-1] % 4))
    return F.avg_pool1d(padded, 4).repeat_interleave(4, -1)[..., : x.shape[-1]] - x


@follows("Make it block-causal", "Set block to a multiple of")
def test_a_flow_gets_blocks_that_its_network_is_causal_in():
    def flow(velocity, block):
        return sound_graph(Net(velocity), 1, block=block)

    with pytest.raises(hopline.HoplineError, match="Make it block-causal"):
        flow(lambda x, t, given: F.pad(given, (-1, 1)) - x, 4).open(1000)
    with pytest.raises(hopline.HoplineError, match="Set block to a multiple of"):
        flow(means_of_four, 6).open(1000)
    x = noise(48)
    assert_close(streamed(flow(means_of_four, 12), x, 1000), x.reshape(-1, 4).mean(1).repeat(4))


def remedies_in(path):
    """The last argument of each refusal, and each local variable that is called `remedy`."""
    relative = path.relative_to(Path(hopline.compiler.__file__).parent).with_suffix("")
    module = importlib.import_module(".".join(("hopline.compiler", *relative.parts)))
    tree = ast.parse(path.read_text("utf-8"))
    for node in ast.walk(tree):
        given = None
        if isinstance(node, ast.Call) and len(node.args) > 1:
            is_refusal = ast.unparse(node.func) in REFUSALS
            given = node.args[-1] if is_refusal else None
        elif isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "remedy":
            given = node.value
        if isinstance(given, ast.Constant):
            yield given.value
        elif isinstance(given, ast.JoinedStr):
            yield ast.unparse(given)
        elif isinstance(given, ast.Name) and given.id.isupper():
            yield getattr(module, given.id)


REFUSALS = {"Refusal", "FixedPlace", "Blocker", "LoopRefused", "Unlike", "Check"}


def test_every_remedy_is_followed_by_a_test():
    words = [case.words for case in CASES] + list(FOLLOWED_BELOW)
    paths = Path(hopline.compiler.__file__).parent.rglob("*.py")
    remedies = {remedy for path in paths for remedy in remedies_in(path)}
    assert len(remedies) > 40
    assert [remedy for remedy in remedies if not any(each in remedy for each in words)] == []
