"""A flow's steps change while it runs."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hopline
from hopline.live.governor import Governor

from support.graphs import noise, streamed, tone
from support.streams import Net, assert_close
from support.velocity import Samples, plain_loop, seeded, sound_graph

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
    graph = sound_graph(network, steps=2, sigma=0, after=("delay", {"time": "50ms"}))
    x = np.full(1000, 0.3, np.float32)
    with graph.open(RATE) as stream:
        head = stream.push(x[:400])
        stream.set("steps", 1)
        found = np.concatenate([head, stream.push(x[400:]), stream.flush()])[300:]
    gap = abs(found[0] - found[-1])
    assert gap > 0.1 and abs(np.diff(found)).max() < 0.06 * gap


def test_each_stream_of_a_pool_has_its_own_steps(graph, network):
    x = noise(3, 1, 640)
    with graph.open_pool(3, RATE, realtime=False) as pool:
        streams = [pool.open() for _ in x]
        hop = int(streams[0].feed.engine.hop * RATE)
        streams[1].set("steps", 1)
        streams[2].set("steps", 2)
        hops = [pool.push(streams, x[..., at : at + hop]) for at in range(0, 640, hop)]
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


def test_the_governor_falls_below_what_the_user_set():
    governor = Governor({8: 0.008, 4: 0.004, 2: 0.002, 1: 0.001}, limit=0.01)
    for hop in range(3):
        governor.observe(hop / 100, 0.02, in_use=3)
    assert governor.steps == 2


def test_a_network_that_looks_ahead_streams_but_keeps_its_steps():
    net = seeded(lambda: Net(lambda conv, x, t, given: conv(x) - given, nn.Conv1d(1, 1, 3, 1, 1)))
    x = noise(400)
    with sound_graph(net, steps=2, sigma=0).open(RATE) as stream:
        with pytest.raises(hopline.HoplineError, match="looks ahead"):
            stream.set("steps", 1)
        assert_close(np.concatenate([stream.push(x), stream.flush()]), solved(net, x, 2))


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
