"""Every shipped graph states a budget, and keeps it at the rates that people have."""

import numpy as np
import pytest

import hopline
from hopline.graph import reader

from support.graphs import load

# These take audio alone, and need no file or download.
PLAIN = sorted(
    set(reader.shipped())
    - {
        "blur",
        "call",
        "decode",
        "denoise-captions",
        "hrtf",
        "speak",
        "subtitle",
        "upscale",
        "video-denoise",
        "video-denoise-fast",
    }
)
PAST_FRAME = """
import torch

class Trail(torch.nn.Module):
    def forward(self, x):
        return (x + torch.nn.functional.pad(x, (0, 0, 0, 0, 1, 0))[:, :, :-1]) / 2
"""


@pytest.mark.parametrize("name", reader.shipped())
def test_it_states_a_budget(name):
    assert hopline.load(name).definition.budget


@pytest.mark.long
@pytest.mark.parametrize("name", PLAIN)
def test_its_budget_leaves_room_for_compute(name):
    for rate in (16000, 44100, 48000):
        hopline.load(name).plan_at(rate, 1, "native").check_budget(live=True)


def test_a_budget_for_video_holds_at_any_frame_rate(tmp_path):
    (tmp_path / "trail.py").write_text(PAST_FRAME)
    trail = "{type: torch, module: 'trail.py:Trail', layout: BCTHW}"
    nodes = f"a: {{type: video_in}}\nb: {trail}\nc: {{type: video_out}}"
    graph, frames = load(tmp_path, nodes, "latency: 900ms\n"), np.zeros((2, 4, 4, 3), np.uint8)
    assert graph.plan(1, size=(4, 4))["latency_ms"]["hop"] == 1000
    assert graph.process(frames, 1).shape == frames.shape
    with graph.open_pool(1, 1, size=(4, 4)) as pool:
        assert pool.capacity == 1
