"""The flow node with `block`, against a plain loop that runs the network on all finished blocks."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hopline
from hopline.engine.engine import Engine
from hopline.graph.spec import Spec
from hopline.models import spectral
from hopline.tools.train.own_flow import GraphAroundFlow

from support.graphs import noise, streamed
from support.streams import Net, assert_close, random_cuts
from support.velocity import plain_loop, seeded, sound_graph

RATE, BLOCK = 1000, 4


def block_causal(x, project, block, window=None):
    """Attention within a block, and to the `window` blocks before it, or to all of them."""
    blocks = torch.arange(x.shape[1]) // block
    behind = blocks[:, None] - blocks
    mask = behind >= 0 if window is None else (behind >= 0) & (behind <= window)
    return x + F.scaled_dot_product_attention(*(3 * project(x)).chunk(3, -1), mask)


class Samples(nn.Module):
    """A causal convolution, two layers of attention and a recurrence: each kind of state."""

    def __init__(self, window=2):
        super().__init__()
        self.read, self.write = nn.Conv1d(3, 6, 3), nn.Linear(6, 1)
        self.layers = nn.ModuleList(nn.Linear(6, 18) for _ in range(2))
        self.gru, self.window = nn.GRU(6, 6, batch_first=True), window

    def forward(self, x, t, given):
        h = self.read(F.pad(torch.cat([x, t[:, None], given], 1), (2, 0))).mT
        for project in self.layers:
            h = block_causal(h, project, BLOCK, self.window)
        return self.write(h + self.gru(h)[0]).mT - x


def block_loop(net, start, given, block, axis=-1, finished=None, **solver):
    length, finished = start.shape[axis], start.narrow(axis, 0, 0) if finished is None else finished
    for first in range(finished.shape[axis], length, block):
        count = min(block, length - first)

        def velocity(x, t, past=finished, first=first, count=count):
            times = torch.cat([torch.ones(len(t), first), t[:, None].expand(-1, count)], 1)
            whole = net(torch.cat([past, x], axis), times, given.narrow(axis, 0, first + count))
            return whole.narrow(axis, first, count)

        made = plain_loop(velocity, start.narrow(axis, first, count), [], **solver)
        finished = torch.cat([finished, made], axis)
    return finished


def sound_loop(net, x, **solver):
    given = torch.tensor(np.atleast_2d(x))
    start = given + hopline.noise(given)
    return block_loop(net, start[:, None], given[:, None], BLOCK, **solver)[:, 0]


@pytest.mark.parametrize(
    "backend", ["native", *(pytest.param(x, marks=pytest.mark.long) for x in ("onnx", "torch"))]
)
def test_sound_equals_the_plain_loop_to_its_last_short_block(backend):
    net, x = seeded(Samples), noise(70)
    graph = sound_graph(net, 1, block=BLOCK, solver="midpoint")
    wanted = sound_loop(net, x, solver="midpoint", steps=1)[0]
    assert_close(streamed(graph, x, RATE, backend=backend), wanted)


def test_each_stream_of_a_pool_feeds_back_its_own_blocks():
    def velocity(conv, x, t, given):
        return conv(F.pad(torch.cat([x, t[:, None], given], 1), (6, 0))).tanh() - x

    net, x = seeded(lambda: Net(velocity, nn.Conv1d(3, 1, 7))), noise(3, 1, 40)
    with sound_graph(net, 1, block=BLOCK).open_pool(3, RATE, realtime=False) as pool:
        streams = [pool.open() for _ in x]
        hops = [pool.push(streams, x[..., at : at + BLOCK]) for at in range(0, 40, BLOCK)]
    for row, given in enumerate(x):
        found = np.concatenate([made[row] for made in hops], -1)
        assert_close(found, sound_loop(net, given, steps=1))


def test_training_says_that_it_has_no_blocks(tmp_path):
    (tmp_path / "blocks.yaml").write_text(f"""
        version: 1
        nodes:
          input: {{type: audio_in}}
          flow: {{type: flow, velocity: '{__file__}:Samples', block: 4}}
          output: {{type: audio_out}}""")
    task = SimpleNamespace(spec=Spec.audio(RATE, 1), require_one_of=lambda *_: None)
    with pytest.raises(hopline.HoplineError, match="a block at a time"):
        GraphAroundFlow(str(tmp_path / "blocks.yaml"), None, task)


@pytest.mark.long
def test_all_steps_share_one_cache_so_their_number_can_change_and_state_can_be_saved():
    net, x = seeded(Samples), noise(60)
    graph = sound_graph(net, 2, block=BLOCK)
    with graph.open(RATE) as stream, graph.open(RATE) as other:
        head = stream.push(x[:30])
        assert len(head) == 28
        other.load_state(stream.save_state())
        assert_close(np.concatenate([head, other.push(x[30:])]), sound_loop(net, x, steps=2)[0])
        stream.set("steps", 1)
        later = stream.push(x[30:])
    # The two forms fade over 10 ms, but the cache holds only what the new one makes.
    wanted = sound_loop(net, x, steps=1, finished=torch.tensor(head)[None, None])
    assert_close(later[12:], wanted[0, 40:])


def test_max_context_rolls_the_cache_of_a_network_that_sees_its_whole_past():
    net, x = seeded(Samples, window=None), noise(40)
    with pytest.warns(
        hopline.HoplineWarning, match="only the last 9 steps|differs from the offline"
    ):
        found = streamed(sound_graph(net, 1, block=BLOCK, max_context=9), x, RATE)

    def limited(q, k, v, mask, attend=F.scaled_dot_product_attention):
        return attend(q, k, v, mask & torch.ones_like(mask).triu(-8))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(F, "scaled_dot_product_attention", limited)
        assert_close(found, sound_loop(net, x, steps=1)[0])


def test_spectra_with_guidance_between_other_nodes():
    def velocity(conv, x, t, given):
        h = torch.cat([x.real, x.imag, given.abs()], -1) + t[..., None]
        return given - x * conv(F.pad(h.mT, (2, 0))).mT.sigmoid()

    def guided(x, t, given):
        return 2 * net(x, t, given) - net(x, t, 0 * given)

    net, x = seeded(lambda: Net(velocity, nn.Conv1d(27, 9, 3))), noise(200)
    build = hopline.GraphBuilder()
    spectrum = build.add("stft", build.add("audio_in"), window=16, hop=8)
    options = {"layout": "BTF", "block": 3, "steps": 2, "guidance": 2, "sigma": 0}
    made = build.add("flow", spectrum, velocity=net, **options)
    build.add("audio_out", build.add("istft", made))
    found = streamed(build.build(), x, RATE)
    frames = spectral.Stft(16, 8)(torch.tensor(x)[None])
    wanted = block_loop(guided, frames, frames, 3, axis=1, steps=2)
    assert_close(found, spectral.Istft(16, 8)(wanted)[0, :200])


class Video(nn.Module):
    """As causal video generators are: each frame is six tokens, and a block is two frames."""

    def __init__(self):
        super().__init__()
        self.read = nn.Conv3d(6, 8, (1, 2, 2), (1, 2, 2))
        self.time, self.project = nn.Linear(1, 8), nn.Linear(8, 24)
        self.write = nn.ConvTranspose3d(8, 3, (1, 2, 2), (1, 2, 2))

    def forward(self, x, t, given):
        h = self.read(torch.cat([x, given], 1)).permute(0, 2, 3, 4, 1)
        h = h + self.time(t[..., None])[:, :, None, None]
        h = block_causal(h.flatten(1, 3), self.project, 12, window=1).unflatten(1, (-1, 2, 3))
        return self.write(h.permute(0, 4, 1, 2, 3)).sigmoid() - x


def test_video_equals_the_plain_loop():
    net, build = seeded(Video), hopline.GraphBuilder()
    settings = {"layout": "BCTHW", "noise_shape": [3, 4, 6], "block": 2, "steps": 2}
    build.add("video_out", build.add("flow", build.add("video_in"), velocity=net, **settings))
    frames = np.random.default_rng(0).random((3, 4, 6, 11), np.float32)
    plan = build.build().plan_for({"video_in": Spec.video(25, 6, 4).but(dtype="float32")})
    with hopline.Feed(Engine(plan)) as feed:
        cuts = itertools.pairwise(random_cuts(11, 0))
        parts = [*(feed.push({"video_in": frames[..., a:b]}) for a, b in cuts), feed.flush()]
    found = np.concatenate([part["video_out"] for part in parts], -1)
    given = torch.tensor(frames)
    start, given = (x.movedim(-1, 1)[None] for x in (hopline.noise(given), given))
    assert_close(found, block_loop(net, start, given, 2, axis=2, steps=2)[0].movedim(1, -1))


@pytest.mark.parametrize(
    ("make", "block", "message"),
    [
        (lambda: Net(lambda x, t, given: F.pad(x, (-1, 1))), 4, "looks past the end of a block"),
        (Samples, 6, "Set block to a multiple of"),
    ],
)
def test_a_network_that_is_not_causal_in_these_blocks_is_refused(make, block, message):
    with pytest.raises(hopline.HoplineError, match=message):
        sound_graph(seeded(make), 1, block=block).open(RATE)
