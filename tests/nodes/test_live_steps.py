"""A flow's steps change while it runs."""

import json
import subprocess
import sys
import threading
import time
from contextlib import closing
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hopline
from hopline.engine import cost
from hopline.engine.engine import Engine
from hopline.engine.timed_feed import Profile
from hopline.live.budget import calibrate
from hopline.live.governor import Governor
from hopline.media.timeline import Timed
from hopline.run import pictures
from hopline.runtime.queue_bank import FEWEST_IN_BLOCK
from hopline.tools import Client
from hopline.tools.bench.loopback import Loopback
from hopline.tools.bench.room import Room

from support.graphs import graph_file, noise, streamed, tone
from support.programs import decode, require
from support.server import serving
from support.streams import Net, assert_close
from support.velocity import Pictures, Samples, plain_loop, seeded, sound_graph

RATE = 4000
SETTLED = 200  # samples, by which a change is over


@pytest.fixture(scope="module")
def network():
    return seeded(Samples)


@pytest.fixture(scope="module")
def graph(network):
    return sound_graph(network, sigma=0)


def solved(network, x, steps):
    given = torch.tensor(x)[None, None]
    return plain_loop(network, given, [given], steps=steps)[0, 0].numpy()


def work_of(stream):
    """The multiply-adds of the stream's next hop."""
    (region,) = stream.feed.engine.regions
    return region.runners[stream.feed.slot].streaming.program.multiply_adds


def test_each_change_reaches_the_plain_loop_without_a_click_and_costs_what_it_should(
    graph, network
):
    order, length = [4, 1, 3, 2, 1, 4], 500
    x = tone(5, RATE, len(order) * length / RATE) + 0.3
    parts, work = [], {}
    with graph.open(RATE) as stream:
        assert len(stream.feed.engine.regions[0].executors) == 4  # so that no `set` compiles
        for steps, part in zip(order, np.split(x, len(order)), strict=True):
            stream.set("steps", steps)
            parts += [stream.push(chunk) for chunk in np.split(part, [1, 30, 100, 333])]
            work[steps] = work_of(stream)
        found = np.concatenate([*parts, stream.flush()])
    steady = {steps: solved(network, x, steps) for steps in set(order)}
    for index, steps in enumerate(order):
        span = slice(index * length + SETTLED, (index + 1) * length - 50)
        assert_close(found[span], steady[steps][span])
    # To switch at once would jump by the whole gap, in one sample.
    gap = abs(steady[4] - steady[1])[SETTLED:].max()
    assert gap > 0.3 and abs(np.diff(found[SETTLED:])).max() < 0.06 * gap
    assert work[1] <= work[4] / 3 and work[1] < work[2] < work[3] < work[4]


def test_a_delay_after_the_flow_does_not_bring_the_click_back(network):
    graph = sound_graph(network, steps=2, sigma=0, delay="50ms")
    x = np.full(1000, 0.3, np.float32)
    with graph.open(RATE) as stream:
        head = stream.push(x[:400])
        stream.set("steps", 1)
        found = np.concatenate([head, stream.push(x[400:]), stream.flush()])[300:]
    gap = abs(found[0] - found[-1])
    assert gap > 0.1 and abs(np.diff(found)).max() < 0.06 * gap


@pytest.mark.parametrize("slots", [3, FEWEST_IN_BLOCK])
def test_each_stream_of_a_pool_has_its_own_steps(graph, network, slots):
    x = noise(slots, 1, 640)
    with graph.open_pool(slots, RATE, realtime=False) as pool:
        streams = [pool.open() for _ in x]
        hop = int(streams[0].feed.engine.hop * RATE)
        streams[1].set("steps", 1)
        streams[2].set("steps", 2)
        size = hop if slots == 3 else hop + 5  # which takes the queues, as blocks
        hops = [pool.push(streams, x[..., at : at + size]) for at in range(0, 640, size)]
        for row, steps in enumerate([4, 1, 2]):
            found = np.concatenate([*(made[row] for made in hops), streams[row].flush()], -1)
            assert_close(found[0], solved(network, x[row, 0], steps))
        streams[1].close()
        with pool.open() as next_user:
            found = np.concatenate([next_user.push(x[0, 0]), next_user.flush()])
        assert_close(found, solved(network, x[0, 0], 4))


@pytest.mark.parametrize("saved_after", [0, 20, 300])
def test_state_saved_before_during_and_after_a_change_goes_on_exactly(graph, saved_after):
    x = noise(900)
    with graph.open(RATE) as first, graph.open(RATE) as second:
        first.push(x[:200])
        first.set("steps", 2)
        first.push(x[200 : 200 + saved_after])
        second.set("steps", 1)
        second.push(x[:100])
        second.load_state(first.save_state())
        rest = x[200 + saved_after :]
        assert np.array_equal(second.push(rest), first.push(rest))
        assert second.feed.controls.get("steps") == 2


def test_steps_outside_the_range_are_refused_and_the_stream_goes_on(graph, network):
    x = noise(400)
    with graph.open(RATE) as stream, sound_graph(network, 1, sigma=0).open(RATE) as light:
        controls = stream.feed.controls
        assert controls.names[0] == "steps" and "steps" not in light.feed.controls.names
        assert (controls.schema("steps")["minimum"], controls.schema("steps")["maximum"]) == (1, 4)
        for value, message in [(5, "opened with 4"), (0, "at least 1"), (1.5, "integer")]:
            with pytest.raises(hopline.HoplineError, match=message):
                stream.set("steps", value)
        with pytest.raises(hopline.HoplineError, match="opened with 1"):
            light.load_state(stream.save_state())
        for each, steps in [(stream, 4), (light, 1)]:
            assert_close(np.concatenate([each.push(x), each.flush()]), solved(network, x, steps))


def test_overload_limits_the_steps_and_gives_back_what_the_user_set(graph):
    with graph.open(RATE) as stream:
        (region,), seen = stream.feed.engine.regions, []
        assert [region.prepare(limit) for limit in (2, 1, 0)] == [True, True, False]
        stream.set("steps", 3)
        for limit in (4, 2, 1, 4):
            region.use(limit)
            stream.push(noise(400))
            seen += stream.feed.snapshot()["flow.out:steps"].tolist()
    assert seen == [3, 2, 1, 3]


def test_under_load_a_live_run_falls_to_one_step_and_climbs_back(graph, monkeypatch):
    monkeypatch.setattr(cost, "measure", lambda engine, hops=0: cost.Cost(1e-4, 1e-4, "flow"))
    assert list(calibrate(Engine(graph.plan_at(RATE, 1, "native"))).costs) == [4, 2, 1]
    load, seen = [1], []
    room = Room(graph, np.sin, RATE, levels=(4, 2, 1), cost=lambda steps: load[0] * 1e-4 * steps)
    for load[0], seconds in [(1, 0.2), (12, 0.5), (1, 5)]:
        room.run(seconds)
        seen.append(room.session.solver_steps)
    assert seen == [4, 1, 4]


def test_the_governor_falls_below_what_the_user_set():
    governor = Governor({8: 0.008, 4: 0.004, 2: 0.002, 1: 0.001}, limit=0.01)
    for hop in range(3):
        governor.observe(hop / 100, 0.02, in_use=3)
    assert governor.steps == 2


def test_slow_pictures_give_up_steps_and_climb_back(monkeypatch):
    net, build = seeded(Pictures), hopline.GraphBuilder()
    made = build.add("flow", build.add("video_in"), velocity=net, sigma=0, steps=2)
    build.add("video_out", made)
    plan = build.build().plan_at(25, 1, "auto", size=(8, 6))
    source = SimpleNamespace(demuxer=SimpleNamespace(is_network=False))
    profile = Profile(keeps_trace=True)
    run = pictures.Pictures(plan, source, ["window"], threading.Event(), profile)
    frame, seen, clock = np.full((3, 6, 8), 99, np.uint8), [], [0.0]

    def now():
        """The first ten frames take 100 ms each, and the others no time."""
        clock[0] += 0.1 * (len(seen) < 10)
        return clock[0]

    def show(item):
        seen.append((run.report()["solver_steps"], item.data))
        clock[0] += 0.5 * (len(seen) > 10)
        if len(seen) < 24:
            run.offer(Timed("video", frame, Fraction(len(seen), 25)))
        else:
            run.end()

    monkeypatch.setattr(
        pictures, "time", SimpleNamespace(perf_counter=now, monotonic=time.monotonic)
    )
    run.offer(Timed("video", frame, Fraction(0)))
    with run.feed:
        run.run(lambda: 100, {"video_out": show})
    given = torch.tensor(frame)[None] / 255
    for index, steps in [(0, 2), (9, 1), (23, 2)]:
        wanted = 255 * plain_loop(net, given, [given], steps=steps)[0].numpy()
        assert seen[index][0] == steps
        assert abs(seen[index][1].reshape(wanted.shape) - wanted).max() < 0.51
    marks = [event["name"] for event in profile.trace.as_json()["traceEvents"]]
    assert [name for name in marks if "solver" in name] == ["1 solver steps", "2 solver steps"]


def test_a_network_that_looks_ahead_streams_but_keeps_its_steps():
    net = seeded(lambda: Net(lambda conv, x, t, given: conv(x) - given, nn.Conv1d(1, 1, 3, 1, 1)))
    x = noise(400)
    with sound_graph(net, steps=2, sigma=0).open(RATE) as stream:
        assert not stream.feed.controls.names  # or a key in the terminal would end a live run
        with pytest.raises(hopline.HoplineError, match="looks ahead"):
            stream.set("steps", 1)
        assert_close(np.concatenate([stream.push(x), stream.flush()]), solved(net, x, 2))


def test_fewer_steps_are_compiled_ahead_only_where_they_can_be_set(graph):
    (for_a_plan,) = Engine(graph.plan_at(RATE, 1, "auto"), live=True).regions
    assert len(for_a_plan.executors) == 1
    with graph.open(RATE) as stream:
        assert len(stream.feed.engine.regions[0].executors) == 4


class Encoded(nn.Module):
    """Nearly all its work is on the condition: a convolution, and then a recurrent layer."""

    def __init__(self):
        super().__init__()
        self.conv, self.rnn = nn.Conv1d(1, 16, 5), nn.GRU(16, 16, batch_first=True)
        self.read, self.own = nn.Linear(16, 1), nn.GRU(1, 2, batch_first=True)

    def forward(self, x, t, given):
        encoded = self.read(self.rnn(self.conv(F.pad(given, (4, 0))).mT)[0])
        return self.own(x.mT + encoded)[0].mT[:, :1] * (1 + t)


def test_work_on_the_conditions_is_shared_between_calls():
    net, x = seeded(Encoded), noise(300)
    graph = sound_graph(net, steps=2, sigma=0)
    assert_close(streamed(graph, x, 1000), solved(net, x, 2))
    with graph.open(1000) as stream:
        both = work_of(stream)
        stream.set("steps", 1)
        stream.push(x)
        assert work_of(stream) < both < 1.05 * work_of(stream)


def test_two_flows_in_one_region_change_apart():
    net = Net(lambda x, t, given: (F.pad(x, (1, -1)) - 2 * x) * (1 + t))

    def chain(first, second):
        build = hopline.GraphBuilder()
        made = build.add("stft", build.add("audio_in"), window=32, hop=16)
        for name, steps in (("first", first), ("second", second)):
            made = build.add("flow", made, name=name, velocity=net, sigma=0, steps=steps)
        build.add("audio_out", build.add("istft", made))
        return build.build()

    x = noise(800)
    with chain(2, 2).open(1000) as stream:
        head = stream.push(x[:400])
        stream.set("second.steps", 1)
        found = np.concatenate([head, stream.push(x[400:]), stream.flush()])
    assert_close(found[500:], chain(2, 1).process(x, 1000)[500:])


DECAY = """
import torch

class Decay(torch.nn.Module):
    def forward(self, x, t, given):
        return -x
"""


@pytest.fixture
def decay(tmp_path):
    """Two steps leave a quarter of the sound, and one step leaves none."""
    (tmp_path / "net.py").write_text(DECAY)
    node = "flow: {type: flow, velocity: 'net.py:Decay', sigma: 0, steps: $steps}"
    return graph_file(tmp_path, node, head="params: {steps: 2}\n")


@pytest.mark.long
def test_a_client_changes_its_own_steps(decay):
    x = np.full(4000, 0.4, np.float32)
    with (
        serving(decay, "--rate", 8000) as server,
        Client(server.url, 8000) as ours,
        Client(server.url, 8000) as other,
    ):
        with pytest.raises(hopline.HoplineError, match="opened with 2"):
            ours.set("steps", 3)
        head = ours.push(x)
        ours.set("steps", 1)
        found = np.concatenate([head, ours.push(x), ours.flush()])
        assert_close(np.append(other.push(x), other.flush()), x / 4)
    assert_close(found[:4000], x / 4)
    assert not found[4200:].any() and abs(np.diff(found)).max() < 0.003


@pytest.mark.loopback
def test_a_live_run_changes_its_steps(decay, tmp_path):
    require("pulseaudio", "paplay")
    script = (
        "import json, sys, hopline\nfrom hopline.tools import LiveRun\n"
        "with LiveRun(hopline.load(sys.argv[1]), 'mic:pulse', 'out.wav', rate=48000, duration=2) as run:\n"
        "    run.wait(1)\n    run.set('steps', 1)\n    run.wait()\nprint(json.dumps(run.report()))"
    )
    with closing(Loopback()) as loop, loop.speaking(noise(120 * 48000)):
        command = [sys.executable, "-c", script, decay]
        printed = subprocess.check_output(command, env=loop.environment, cwd=tmp_path)
    heard = decode(tmp_path / "out.wav", 1).ravel()
    assert json.loads(printed)["solver_steps"] == 1
    assert abs(heard[:48000]).max() > 0.02 and not heard[-4800:].any()
