"""Each shipped runner steps most hops of a plain graph on the fast path."""

import asyncio
import time

import numpy as np
import pytest

import hopline
from hopline.run.files import run_files
from hopline.serve.batcher import Batcher
from hopline.serve.caller import Ending, Packet
from hopline.serve.metrics import Metrics
from hopline.serve.offer import Offer
from hopline.tools.bench.room import Room

from support.graphs import load, noise
from support.programs import encode

NODES = "a: {type: gain}\nb: {type: stft, window: 32, hop: 16}\nc: {type: istft}"


def on_files(graph, x, folder):
    source = encode(folder / "in.wav", np.tile(x, 20), 8000)
    run_files(graph, {"input": str(source)}, {"output": str(folder / "out.wav")})


def on_arrays(graph, x, folder):
    graph.process(np.tile(x, 20), 8000)


def on_devices(graph, x, folder):
    Room(graph, np.sin, 8000).run(1)


def in_a_pool(graph, x, folder):
    with graph.open_pool(2, 8000, realtime=False) as pool:
        streams = [pool.open(), pool.open()]
        for chunk in x.reshape(-1, 1, 16):
            pool.push(streams, np.stack([chunk, chunk]))


def on_the_server(graph, x, folder):
    async def serve():
        engine = hopline.Engine(graph.plan_at(8000, 1, "native"), slots=2)
        batcher = Batcher(engine, Offer(0.01, False, "", {}, {}), Metrics())
        callers = [await batcher.open("f32") for _ in range(2)]
        for caller in callers:
            for packet in x.reshape(-1, 100):  # which is no whole number of hops
                caller.put(Packet(packet.tobytes(), len(packet), time.monotonic()))
            caller.put(Ending())
        for caller in callers:
            await caller.is_released.wait()
        batcher.close()

    asyncio.run(serve())


@pytest.mark.parametrize("run", [on_files, on_arrays, on_devices, in_a_pool, on_the_server])
def test_a_shipped_runner_takes_it_for_most_hops(run, tmp_path, monkeypatch):
    engines, start = set(), hopline.Engine.start
    monkeypatch.setattr(hopline.Engine, "start", lambda self: engines.add(self) or start(self))
    run(load(tmp_path, NODES), noise(8000), tmp_path)
    (engine,) = engines
    runner = engine.regions[0].runner
    assert runner.fast_path.hops > 0.8 * runner.hops > 0
