"""Fusing nodes changes no result, and what is fused is checked as it really runs."""

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies

import hopline
from hopline.backends.cpu.arithmetic import KERNELS

from support.graphs import load, noise, streamed
from support.streams import assert_close

MODELS = """
import torch
import torch.nn.functional as F

class Attend(torch.nn.Module):
    def __init__(self, window=10**6):
        super().__init__()
        self.window = window

    def forward(self, x):
        behind = torch.arange(x.shape[-1])[:, None] - torch.arange(x.shape[-1])
        shut = (behind < 0) | (behind >= self.window)
        return ((9 * x.mT @ x).masked_fill(shut, -torch.inf).softmax(-1) @ x.mT).mT

class Peak(torch.nn.Module):
    def forward(self, x):
        return x / (x.abs().amax(-1, keepdim=True) + 1)

class Smooth(torch.nn.Module):
    def forward(self, x):
        return F.avg_pool1d(F.pad(x.double(), (2, 2), "reflect"), 5, 1)
"""
NODES = [
    '{type: torch, module: "net.py:Attend", max_context: 4}',
    '{type: torch, module: "net.py:Attend", max_context: 32}',
    '{type: torch, module: "net.py:Attend", max_context: 6, sinks: 2}',
    '{type: torch, module: "net.py:Attend", args: {window: 20}}',
    '{type: torch, module: "net.py:Attend", args: {window: 20}, probe_steps: 300}',
    '{type: torch, module: "net.py:Peak", running_stats: true}',
    '{type: torch, module: "net.py:Smooth"}',
    "{type: gain, db: 3}",
    "{type: delay, steps: 7}",
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One for all chains, so that a node that runs alone is compiled only once."""
    folder = tmp_path_factory.mktemp("chains")
    (folder / "net.py").write_text(MODELS)
    return folder


def chain(folder, nodes):
    return load(folder, "\n".join(f"n{index}: {node}" for index, node in enumerate(nodes)))


def assert_fused_equals_unfused(folder, nodes):
    fused, x = chain(folder, nodes), noise(400, level=0.5)
    assert len(fused.plan(1000)["regions"]) == 1
    apart = x
    for node in nodes:
        apart = streamed(chain(folder, [node]), apart, 1000)
    assert_close(fused.process(x, 1000), apart)


@pytest.mark.filterwarnings("ignore::hopline.HoplineWarning")
@pytest.mark.parametrize("nodes", [NODES[:2], NODES[2:4]], ids=["contexts", "sinks and a window"])
def test_fused_nodes_keep_their_own_options(folder, nodes):
    assert_fused_equals_unfused(folder, nodes)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::hopline.HoplineWarning")
@hypothesis.seed(0)
@hypothesis.settings(max_examples=8, deadline=None, database=None)
@hypothesis.given(strategies.lists(strategies.sampled_from(NODES), min_size=2, max_size=3))
def test_fused_equals_unfused(folder, nodes):
    assert_fused_equals_unfused(folder, nodes)


def test_a_neighbours_option_is_no_permission(folder):
    without = '{type: torch, module: "net.py:Peak"}'
    with pytest.raises(hopline.NotStreamable, match="running_stats"):
        chain(folder, [NODES[5], without]).plan(1000)


def test_wrong_machine_code_is_caught_before_a_stream_opens(tmp_path, monkeypatch):
    monkeypatch.setenv("HOPLINE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setitem(KERNELS, "exp", lambda x: x)
    graph = load(tmp_path, "quieter: {type: gain, db: -6}")
    with pytest.raises(hopline.HoplineError, match=r"'quieter'.*native backend.*differs"):
        graph.open(16000)
    assert_close(graph.process(np.ones(9, "f"), 16000, backend="torch"), np.full(9, 0.501187))
