"""Fusing nodes changes no result, and what is fused is checked as it really runs."""

import os
import subprocess
import sys

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies

import hopline
from hopline.backends.cpu.arithmetic import KERNELS

from support.graphs import graph_file, load, noise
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


def chain(folder, nodes):
    (folder / "net.py").write_text(MODELS)
    return load(folder, "\n".join(f"n{index}: {node}" for index, node in enumerate(nodes)))


@pytest.mark.filterwarnings("ignore::hopline.HoplineWarning")
@hypothesis.seed(0)
@hypothesis.settings(max_examples=8, deadline=None, database=None)
@hypothesis.example(NODES[:2])
@hypothesis.example([NODES[2], NODES[3]])
@hypothesis.given(strategies.lists(strategies.sampled_from(NODES), min_size=2, max_size=3))
def test_fused_equals_unfused(tmp_path_factory, nodes):
    folder, x = tmp_path_factory.mktemp("chain"), noise(400, level=0.5)
    fused = chain(folder, nodes)
    assert len(fused.plan(1000)["regions"]) == 1
    apart = x
    for node in nodes:
        apart = chain(folder, [node]).process(apart, 1000)
    assert_close(fused.process(x, 1000), apart)


def test_a_neighbours_option_is_no_permission(tmp_path):
    without = '{type: torch, module: "net.py:Peak"}'
    with pytest.raises(hopline.NotStreamable, match="running_stats"):
        chain(tmp_path, [NODES[5], without]).plan(1000)


def test_wrong_machine_code_is_caught_before_a_stream_opens(tmp_path, monkeypatch):
    monkeypatch.setenv("HOPLINE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setitem(KERNELS, "exp", lambda x: x)
    graph = load(tmp_path, "quieter: {type: gain, db: -6}")
    with pytest.raises(hopline.HoplineError, match=r"'quieter'.*native backend.*differs"):
        graph.open(16000)
    assert_close(graph.process(np.ones(9, "f"), 16000, backend="torch"), np.full(9, 0.501187))


def test_a_cached_step_is_checked_on_a_new_executor_without_torch(tmp_path):
    path = graph_file(tmp_path, "s: {type: stft, window: 64, hop: 32}\ni: {type: istft}")
    environment = os.environ | {"HOPLINE_CACHE": str(tmp_path / "cache")}
    opening = f"import sys, hopline; graph = hopline.load({str(path)!r})\n"
    checking = """
from hopline.runtime.replay import Expected
replays, mismatch = [], Expected.mismatch
Expected.mismatch = lambda *given: replays.append(mismatch(*given)) or replays[-1]
graph.open_pool(3, 16000, realtime=False)
print(replays, "torch" in sys.modules)
"""
    printed = [
        subprocess.check_output([sys.executable, "-c", opening + code], env=environment, text=True)
        for code in ("graph.plan(16000)", checking, checking)
    ]
    assert printed[1:] == ["[''] False\n", "[] False\n"]
