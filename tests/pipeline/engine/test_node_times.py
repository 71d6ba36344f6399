"""Whose time it is. The tests compare nodes that differ a hundredfold, and set no speed targets."""

import numpy as np
import pytest

import hopline
from hopline.engine import cost
from hopline.engine.timed_feed import Profile

from support.graphs import noise
from support.slow_models import FUSED, slow_graph


@pytest.fixture(scope="module")
def fused(tmp_path_factory):
    return hopline.load(slow_graph(tmp_path_factory.mktemp("fused"), FUSED, "hop: 16ms\n"))


def engine_of(graph, backend="native"):
    return hopline.Engine(graph.plan_at(16000, 1, backend), live=True)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_time_inside_a_region_goes_to_the_node_that_takes_it(fused, backend):
    measured = cost.measure(engine_of(fused, backend), hops=6, rounds=3)
    assert len(engine_of(fused, backend).regions) == 1
    assert measured.heaviest == "osc"
    assert measured.nodes["osc"] > measured.nodes["fir"] + measured.nodes["level"]
    assert min(measured.nodes["fir"], measured.nodes["level"]) > 0


def test_a_loop_that_fuses_two_nodes_is_shared_by_their_operations(tmp_path):
    (tmp_path / "bend.py").write_text(
        "import torch\nclass Bend(torch.nn.Module):\n"
        "    def forward(self, x): return x.sin().tanh().exp()\n"
        "class Shift(torch.nn.Module):\n    def forward(self, x): return x + 1\n"
    )
    nodes = "a: {type: torch, module: 'bend.py:Bend'}\nb: {type: torch, module: 'bend.py:Shift'}"
    seconds = cost.measure(engine_of(hopline.load(slow_graph(tmp_path, nodes))), hops=3).nodes
    assert seconds["a"] == pytest.approx(60 * seconds["b"], rel=0.2)


def test_a_backend_that_cannot_time_nodes_names_the_whole_region(fused):
    pytest.importorskip("onnxruntime")
    plan = fused.plan(16000, backend="onnx", measure=True)
    assert [node["compute_ms"] for node in plan["nodes"][1:4]] == [None] * 3
    assert plan["regions"][0]["compute_ms"] > 0
    assert cost.measure(engine_of(fused, "onnx"), hops=3).heaviest == "fir+osc+level"


def test_timing_changes_no_sample_and_runs_only_when_asked(fused):
    engine, x = engine_of(fused), {"input": noise(1, 1024)}
    with Profile().feed(engine) as feed:
        timed = feed.push(x)["output"]
    stopwatch = engine.regions[0].executors[0].stopwatch
    before = stopwatch.memory.copy()
    with hopline.Feed(engine) as feed:
        assert np.array_equal(feed.push(x)["output"], timed)
    assert before.any() and np.array_equal(stopwatch.memory, before) and engine.laps is None


def test_a_hop_that_is_slow_in_every_round_counts(tmp_path):
    nodes = "nap: {type: 'models.py:Sleeper', seconds: 0.03, every: 4}"
    measured = cost.measure(engine_of(hopline.load(slow_graph(tmp_path, nodes))), 8, rounds=2)
    assert measured.high >= 0.03 and measured.heaviest == "nap"


def test_a_slow_nodes_time_is_counted_apart_from_the_hops(tmp_path):
    nodes = "nap: {type: 'models.py:SlowSleeper', seconds: 0.02}"
    profile = Profile(keeps_trace=True)
    with profile.feed(engine_of(hopline.load(slow_graph(tmp_path, nodes)))) as feed:
        for _ in range(3):
            feed.push({"input": noise(1, 160)})
        feed.flush()
    assert profile.report()["worker_seconds"]["nap"] >= 0.06
    tracks = [x["args"]["name"] for x in profile.trace.as_json()["traceEvents"] if x["ph"] == "M"]
    assert tracks == ["audio", "worker of nap"]
