"""A pool that moves its streams' steps as blocks gives each what it would get alone."""

import asyncio
import time
from unittest import mock

import numpy as np
import pytest

import hopline
from hopline.engine.resample_stage import ResampleStage
from hopline.runtime.queue_bank import FEWEST_IN_BLOCK
from hopline.runtime.resampler import Resampler
from hopline.runtime.runner import Runner
from hopline.serve import wire
from hopline.serve.batcher import Batcher
from hopline.serve.caller import Ending, Packet
from hopline.serve.metrics import Metrics
from hopline.serve.offer import Offer

from support.graphs import load, noise, streamed
from support.streams import assert_close

RATE, SLOTS = 11025, FEWEST_IN_BLOCK + 5
NODES = """
import torch, hopline

class AsControl(hopline.HostNode):
    def process(self, x):
        return -x

    def output_specs(self, inputs):
        return inputs["in"].but(kind="features")

class Product(hopline.TensorNode):
    input_ports = ("a", "b")

    def build(self, inputs):
        return torch.mul
"""
GRAPH = """
narrow: {type: resample, rate: 8000, keep_offset: true}
level: {type: gain}
net: {type: torch, module: support.touchy:Touchy, args: {limit: 2}}
back: {type: resample, like: input}
control: {type: nodes.py:AsControl, from: narrow}
held: {type: resample, like: input}
joined: {type: nodes.py:Product, from: {a: back, b: held}}
"""


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    folder = tmp_path_factory.mktemp("blocks")
    (folder / "nodes.py").write_text(NODES)
    return load(folder, GRAPH, "hop: 8ms\n")


@pytest.fixture
def pool(graph):
    with graph.open_pool(SLOTS, RATE, 2, backend="native", realtime=False) as pool:
        yield pool


@pytest.fixture
def stepped(monkeypatch):
    """The number of slots in each block that resamplers, and that regions, have stepped."""
    sizes = {Resampler: [], Runner: []}
    for kind, seen in sizes.items():

        def counted(self, slots, *rest, step=kind.step_block, seen=seen):
            seen.append(len(slots))
            return step(self, slots, *rest)

        monkeypatch.setattr(kind, "step_block", counted)
    return sizes


def signal(steps, seed):
    return noise(2, steps, seed=seed, level=0.02) + np.float32([[0.5], [-0.01]])


@pytest.mark.long
def test_streams_that_come_go_and_change_get_what_each_would_alone(graph, pool, stepped):
    rng, running, ended = np.random.default_rng(0), {}, 0
    for turn in range(70):
        while len(pool) < SLOTS:
            constant = bool(rng.random() < 0.2)
            running[pool.open(constant=constant)] = graph.open(RATE, 2, constant=constant)
        for stream, alone in running.items():
            if rng.random() < 0.02:
                stream.set("level.db", -turn / 10)
                alone.set("level.db", -turn / 10)
        streams = [stream for stream in running if rng.random() < 0.95]
        rng.shuffle(streams)
        if turn % 2:
            chunks = np.stack([signal(1 + turn * 3, turn + row) for row in range(len(streams))])
        else:
            sizes = rng.choice([0, 3, 90, 250, 3000], len(streams), p=[0.1, 0.1, 0.4, 0.38, 0.02])
            chunks = [signal(size, turn + row) for row, size in enumerate(sizes)]
        for stream, chunk, made in zip(streams, chunks, pool.push(streams, chunks), strict=True):
            np.testing.assert_allclose(made, running[stream].push(chunk), atol=1e-5, strict=True)
            assert stream.feed.released == running[stream].feed.released
        for stream in [stream for stream in running if rng.random() < 0.04]:
            with stream, running.pop(stream) as alone:
                np.testing.assert_allclose(stream.flush(), alone.flush(), atol=1e-5, strict=True)
                pool.step()  # while it is flushed, and still has its slot
                ended += 1
    assert ended > 20 and all(len(sizes) > 50 for sizes in stepped.values())


def test_a_hop_takes_one_step_of_one_executor_in_each_resampler(pool, stepped):
    streams, hop = [pool.open() for _ in range(SLOTS)], np.stack([signal(89, 0)] * SLOTS)
    for _ in range(5):
        stepped[Resampler].clear()
        pool.push(streams, hop)
    assert stepped[Resampler] == [SLOTS] * 3
    stages = [x for x in streams[0].feed.engine.stages if isinstance(x, ResampleStage)]
    assert [[each.slots for each in stage.executors] for stage in stages] == [[SLOTS]] * 3


def test_a_model_s_nan_stays_in_its_own_stream(graph, pool):
    streams = [pool.open() for _ in range(SLOTS)]
    clean = np.stack([signal(3000, seed) for seed in range(SLOTS)])
    x = clean.copy()
    x[4, :, 1000:1004] = 5
    with pytest.warns(hopline.HoplineWarning, match="'net' gave NaN"):
        parts = [pool.push(streams, x[..., at : at + 100]) for at in range(0, 3000, 100)]
    y = np.concatenate([*parts, [stream.flush() for stream in streams]], -1)
    assert [row for row, stream in enumerate(streams) if stream.bad_samples] == [4]
    assert np.isfinite(y).all()
    for row, start in [(3, 0), (4, 1400), (5, 0)]:
        assert_close(y[row, :, start:], streamed(graph, clean[row], RATE)[:, start:])


@pytest.mark.parametrize("count", [2, SLOTS])
def test_ctrl_c_in_a_step_does_no_harm_to_later_streams(graph, pool, count, monkeypatch):
    streams, x = [pool.open() for _ in range(count)], signal(1000, 0)
    executor = streams[0].feed.engine.regions[0].runner.executor
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(executor, "step", mock.Mock(side_effect=KeyboardInterrupt))
        pool.push(streams, [x] * count)
    for stream in streams:
        stream.close()
    for stream in [pool.open(), pool.open()]:  # the second is idle while the first is stepped
        assert_close(np.concatenate([stream.push(x), stream.flush()], -1), graph.process(x, RATE))


def test_a_resampler_s_nan_lasts_as_long_as_its_filter_and_stays_in_its_own_stream(tmp_path):
    (tmp_path / "nodes.py").write_text(
        "import hopline, numpy as np\nclass Burst(hopline.HostNode):\n"
        "    def process(self, x):\n        return np.where(x > 2, np.float32(3.4e38), x)\n"
    )
    graph = load(tmp_path, "a: {type: 'nodes.py:Burst'}\nb: {type: resample, rate: 16000}")
    clean = noise(SLOTS, 1, 800)
    x = clean.copy()
    x[2, :, 400:410] = 3
    with (
        graph.open_pool(SLOTS, 8000, realtime=False) as pool,
        pytest.warns(hopline.HoplineWarning, match="'b' gave NaN"),
    ):
        streams = [pool.open() for _ in x]
        parts = [pool.push(streams, x[..., at : at + 80]) for at in range(0, 800, 80)]
        y = np.concatenate([*parts, [stream.flush() for stream in streams]], -1)
        assert_close(y[2], streamed(graph, x[2], 8000))
    assert [row for row, stream in enumerate(streams) if stream.bad_samples] == [2]
    assert_close(y[2, :, 900:], graph.process(clean[2], 8000)[:, 900:])
    assert_close(y[3], graph.process(clean[3], 8000))


@pytest.mark.parametrize("saved_after", [0, 10, 700])
def test_state_moves_from_a_pool_to_a_lone_stream_and_back(graph, pool, saved_after):
    streams, x = [pool.open() for _ in range(SLOTS)], signal(2000, 0)

    def in_pool(chunk, row):
        return pool.push(streams, np.stack([chunk] * SLOTS))[row]

    parts = [in_pool(x[:, :saved_after], 3)]
    streams[3].queue(x[:, saved_after : 2 * saved_after])  # which no step has seen yet
    with graph.open(RATE, 2) as alone:
        alone.load_state(streams[3].save_state())
        parts.append(alone.push(x[:, 2 * saved_after : 1500]))
        streams[7].load_state(alone.save_state())
    parts += [in_pool(x[:, 1500:], 7), streams[7].flush()]
    assert_close(np.concatenate(parts, -1), graph.process(x, RATE))


@pytest.mark.parametrize("together", [np.asarray, list])
def test_rows_without_a_channel_axis_come_back_without_one(together, tmp_path):
    graph, x = load(tmp_path, "a: {type: resample, rate: 16000}"), noise(SLOTS, 300)
    with graph.open_pool(SLOTS, 8000, realtime=False) as pool:
        streams = [pool.open() for _ in x]
        y = np.concatenate([pool.push(streams, together(x)), [x.flush() for x in streams]], -1)
    assert_close(y, graph.process(x, 8000))


def test_the_server_queues_like_packets_together_and_drops_only_a_faulty_caller(graph, stepped):
    formats, size = ["f32"] * SLOTS + ["s16"] * FEWEST_IN_BLOCK, 50
    x = [signal(1000, seed) for seed in range(len(formats))]
    x[2][:, 500] = 30000
    sent = [wire.bytes_from(*each) for each in zip(x, formats, strict=True)]

    async def serve():
        engine = hopline.Engine(graph.plan_at(RATE, 2, "native"), len(formats))
        batcher = Batcher(engine, Offer(1, False, "", {}, {}), Metrics())
        callers = [await batcher.open(each) for each in formats]
        for turn in range(1000 // size):
            for caller, data in zip(callers, sent, strict=True):
                length = len(data) * size // 1000
                caller.put(Packet(data[turn * length :][:length], size, time.monotonic()))
            while any(caller.inbox for caller in callers):
                await asyncio.sleep(0)
        for caller in callers:
            caller.put(Ending())
            await caller.is_released.wait()
        batcher.close()
        return [[x.outbox.get_nowait() for _ in range(x.outbox.qsize())] for x in callers]

    for row, (*messages, ending) in enumerate(asyncio.run(serve())):
        if row == 2:
            assert ending.refusal.reason == "bad_data"
            continue
        found = wire.samples_from(b"".join(messages), formats[row], 2)
        assert_close(
            found, graph.process(wire.samples_from(sent[row], formats[row], 2), RATE), 2e-4
        )
    assert max(stepped[Resampler]) == len(formats)
