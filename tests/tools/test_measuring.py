"""`plan`, `--report`, `--trace` and `--realtime`. Slow nodes sleep, so no machine is too fast."""

import json
import os
import re
import socket
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import hopline
from hopline.engine import cost
from hopline.live import realtime
from hopline.tools import LiveRun

from support.commands import invoke
from support.graphs import graph_file, noise
from support.programs import decode, encode, ffmpeg
from support.slow_models import slow_graph
from support.streams import assert_close

RATE = 8000
SLEEPER = "nap: {type: 'models.py:Sleeper', seconds: %s, every: %s}"
BOTH_KINDS = """
sound: {type: audio_in}
voice: {type: 'models.py:Sleeper'}
heard: {type: audio_out}
picture: {type: video_in}
look: {type: 'models.py:Sleeper', seconds: %s}
seen: {type: video_out}
"""


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(name):
    return json.loads(Path(name).read_text())


def spans_by_track(trace):
    events = trace["traceEvents"]
    names = {x["tid"]: x["args"]["name"] for x in events if x["ph"] == "M"}
    return {
        name: {x["name"] for x in events if x["ph"] == "X" and x["tid"] == track}
        for track, name in names.items()
    }


def film():
    sources = ("-f", "lavfi", "-i", "testsrc=s=32x24:r=10:d=0.6", "-f", "lavfi", "-i", "sine=d=0.6")
    ffmpeg(*sources, "-pix_fmt", "yuv420p", "in.mp4")
    return "in.mp4"


def test_plan_refuses_what_it_measures_and_its_setting_works(tmp_path):
    graph = slow_graph(tmp_path, SLEEPER % (0.002, 1), "latency: 1ms\n")
    with pytest.raises(hopline.HoplineError, match="most of it in node 'nap'") as refusal:
        invoke("plan", graph)
    assert "Compute is assumed" in invoke("plan", graph, "--no-measure").stdout
    (offered,) = re.findall(r"the setting latency=(\d+)ms", str(refusal.value))
    assert int(offered) >= 3
    plan = json.loads(invoke("plan", graph, "--json", "--set", "latency=1s").stdout)
    assert plan["latency_ms"]["total"] == plan["latency_ms"]["compute"] >= 2
    assert plan["nodes"][1]["compute_ms"] >= 2


@pytest.mark.long
def test_plan_offers_no_setting_where_none_would_help(tmp_path):
    graph = slow_graph(tmp_path, SLEEPER % (0.012, 1))
    assert "too slow to keep up live. Most of it is in node 'nap'" in invoke("plan", graph).stdout
    with pytest.raises(hopline.HoplineError, match=r"every 10 ms.\nMake node 'nap' lighter"):
        invoke("plan", graph, "--set", "latency=1s")


def test_a_longer_hop_is_offered_with_the_budget_that_it_needs(tmp_path, monkeypatch):
    """As for a model whose time goes into reading its weights, at any hop."""
    five_ms = cost.Cost(0.005, 0.005, "late", 0.005, {"late": 0.005})
    monkeypatch.setattr(cost, "measure", lambda *_, **__: five_ms)
    graph = graph_file(tmp_path, "late: {type: delay, steps: 8}", head="latency: 9ms\n")
    with pytest.raises(hopline.HoplineError, match="a new one comes every 2 ms") as refusal:
        invoke("plan", graph, "--rate", RATE)
    offered = re.findall(r"the setting (\S+)", str(refusal.value))
    assert offered == ["hop=10ms", "latency=18ms"]
    invoke("plan", graph, "--rate", RATE, *(f"--set={setting}" for setting in offered))


LAYERS = """
from torch import nn
import torch.nn.functional as F

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.causal, self.again = nn.Conv1d(1, 1, 33), nn.Conv1d(1, 1, 33)
        self.centred = nn.Conv1d(1, 1, 17, padding=8)
        self.near, self.far = nn.Conv1d(1, 1, 9, padding=4), nn.Conv1d(1, 1, 49, padding=24)

    def forward(self, x):
        x = self.centred(self.causal(F.pad(x, (32, 0))))
        x = self.again(F.pad(x, (32, 0)))
        return self.near(x) + self.far(x)

class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Conv1d(1, 2, 80, 80), nn.ConvTranspose1d(2, 1, 80, 80)

    def forward(self, x):
        return self.up(self.down(x))
"""


def test_plan_names_the_layers_that_add_the_delay(tmp_path):
    (tmp_path / "net.py").write_text(LAYERS)
    graph = graph_file(tmp_path, "net: {type: torch, module: 'net.py:Net'}")
    shown = invoke("plan", graph, "--rate", RATE, "--no-measure").stdout
    found = re.findall(r"([\d.]+) ms .*net.py:(\d+) \(layer 'net.model.(\w+)'\)", shown)
    assert found == [("1", "13", "centred"), ("3", "15", "far")]
    assert "4 ms look-ahead" in shown


def test_a_budget_that_is_too_short_names_what_makes_the_wait(tmp_path):
    (tmp_path / "net.py").write_text(LAYERS)
    nodes = "late: {type: delay, steps: 8}\nnet: {type: torch, module: 'net.py:Blocks'}"
    path = graph_file(tmp_path, nodes, head="latency: 5ms\n")
    with pytest.raises(hopline.HoplineError, match="shorten the stride inside 'net'"):
        hopline.load(path).open(RATE)
    path = graph_file(tmp_path, "late: {type: delay, steps: 8}", head="latency: 5ms\nhop: 9ms\n")
    with pytest.raises(hopline.HoplineError, match="shorten the graph's `hop`"):
        hopline.load(path).open(RATE)


def test_a_file_run_gives_time_by_node_for_audio_and_video(tmp_path):
    graph = slow_graph(tmp_path, BOTH_KINDS % 0.01)
    invoke("run", graph, "-i", film(), "-o", "out.mkv", "--trace", "t.json", "--report", "r.json")
    spans, report = spans_by_track(read("t.json")), read("r.json")
    assert {"step", "voice"} <= spans["audio"] and {"step", "look"} <= spans["video"]
    assert "voice" not in spans["video"]
    assert report["compute_seconds"] >= report["node_seconds"]["look"] >= 6 * 0.01


@pytest.mark.long
def test_a_live_run_traces_and_taps_its_audio_and_its_video(tmp_path):
    graph = hopline.load(slow_graph(tmp_path, BOTH_KINDS % 0))
    with socket.socket(type=socket.SOCK_DGRAM) as receiver:
        receiver.bind(("127.0.0.1", 0))
        url = f"udp://127.0.0.1:{receiver.getsockname()[1]}"
        with LiveRun(graph, film(), url, trace=True, tap=["voice=a.npy", "look=v.npy"]) as run:
            run.wait()
    spans, report = spans_by_track(run.trace()), run.report()
    assert "voice" in spans["audio"] and "look" in spans["video"]
    assert {"voice", "look"} <= set(report["node_seconds"])
    assert np.load("v.npy").shape == (3, 24, 32, report["video"]["frames"])
    assert np.load("a.npy").shape[-1] == pytest.approx(report["seconds"] * 44100, abs=44)


@pytest.mark.long
def test_realtime_keeps_the_pace_and_the_samples(tmp_path):
    nodes = "a: {type: audio_in}\nb: {type: audio_in}\nup: {type: resample, like: a}\nm: {type: mix, from: [a, up]}"
    graph = graph_file(tmp_path, nodes, head="latency: 5s\n")
    encode("a.wav", noise(6615), 11025, "-c:a", "pcm_f32le")
    encode("b.wav", noise(2000, seed=1), RATE, "-c:a", "pcm_f32le")
    command = ("run", graph, "-i", "a=a.wav", "-i", "b=b.wav", "--report", "r.json", "--force")
    invoke(*command, "-o", "fast.wav")
    began = time.monotonic()
    said = invoke(*command, "-o", "paced.wav", "--realtime").stderr
    assert time.monotonic() - began >= 0.6 and "All 60 hops were in time" in said
    assert read("r.json")["late_hops"] == 0
    assert_close(decode("paced.wav"), decode("fast.wav"))


MISSES = {
    "one slow hop": (SLEEPER % (0.1, 15), "latency: 50ms\n", "of 20 hops were late"),
    "no budget": (SLEEPER % (0.1, 15), "", "against the 10 ms in which it keeps up"),
    "falling behind": (SLEEPER % (0.02, 1), "latency: 60s\n", "took longer than they last"),
}


@pytest.mark.parametrize("case", MISSES)
def test_realtime_fails_a_missed_budget_and_keeps_the_output(case, tmp_path):
    nodes, head, words = MISSES[case]
    encode("in.wav", noise(RATE // 5), RATE)
    with pytest.raises(hopline.RunError, match=rf"(?s){words}.*graph.yaml:\d: .* node 'nap'"):
        invoke(
            "run", slow_graph(tmp_path, nodes, head), "-i", "in.wav", "-o", "o.wav", "--realtime"
        )
    assert np.array_equal(decode("o.wav"), decode("in.wav"))


@pytest.mark.long
def test_realtime_holds_video_to_the_budget_on_a_clock_of_its_own(tmp_path):
    graph = slow_graph(tmp_path, BOTH_KINDS % 0.26, "latency: 250ms\n")
    with pytest.raises(hopline.RunError, match=r"(?s)6 of 6 frames were late.*node 'look'"):
        invoke("run", graph, "-i", film(), "-o", "o.mkv", "--realtime", "--report", "r.json")
    assert read("r.json")["realtime"]["audio"]["late_hops"] == 0


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's scheduling policy")
def test_a_thread_gets_its_priority_back():
    with realtime.promoted() as is_granted:
        during = os.sched_getparam(0).sched_priority
    assert (during > 0, os.sched_getparam(0).sched_priority) == (is_granted, 0)


def test_a_notebook_draws_a_graph_without_an_input():
    drawing = ElementTree.fromstring(hopline.load("call")._repr_svg_())
    words = {text.text for text in drawing.iter("{http://www.w3.org/2000/svg}text")}
    assert {"voice/flow", "steady/clean", "video_denoise"} <= words
