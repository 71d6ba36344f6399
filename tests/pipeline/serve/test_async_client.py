"""`AsyncClient`, against a real server."""

import asyncio
import json

import numpy as np
import pytest
from websockets.asyncio.server import serve

import hopline
from hopline.tools import AsyncClient

from support.async_streams import joined, run, turns
from support.graphs import graph_file, noise
from support.server import serving, wait_until
from support.streams import assert_close

READY = {"type": "ready", "delay": 0, "parameters": {}, "output": None, "channels": 1}


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    path = graph_file(tmp_path_factory.mktemp("graph"), "level: {type: gain, db: -20}")
    with serving(path, "--slots", 1, "--rate", "16k", forked=True) as server:
        yield server


@pytest.fixture
def server(started):
    wait_until(lambda: started.metric("streams") == 0)
    return started


def test_a_long_push_a_gap_and_a_setting_arrive_in_order(server):
    x = noise(2**20 + 99)  # longer than the stretches that may be under way

    async def call():
        async with AsyncClient(server.url, 16000) as client:
            reading = asyncio.create_task(joined(client))
            await client.push(x)
            await client.gap(160)
            with pytest.raises(hopline.HoplineError, match="not a live parameter"):
                await client.set("cheese", 1)
            await client.set("level.db", 0)
            await client.push(x[:4000])
            await client.flush()
            with pytest.raises(hopline.HoplineError, match="is flushed"):
                await client.push(x[:1])
            return await reading

    made = run(call())
    assert_close(made[: len(x) + 160], np.pad(x, (0, 160)) / 10)
    assert_close(made[len(x) + 2160 :], x[2000:4000])


def test_a_push_waits_for_the_reader_and_cancelling_frees_the_servers_slot(server):
    async def call(is_held_back):
        async with AsyncClient(server.url, 16000, max_unread=0.5) as client:
            await client.push(noise(16000))
            await client._outbox.until(lambda: client._outbox._seconds > 0.5)
            is_held_back.set()
            await client.push(noise(16000))
            pytest.fail("nothing was read, and yet the push went through")

    async def cancelled():
        task = asyncio.create_task(call(is_held_back := asyncio.Event()))
        await is_held_back.wait()
        with pytest.raises(hopline.PoolFull):
            await AsyncClient(server.url, 16000)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()

    run(cancelled())
    wait_until(lambda: server.metric("streams") == 0, 30)


@pytest.mark.parametrize(("hangs_up", "says"), [(True, "was lost"), (False, "no answer for 1 s")])
def test_what_came_before_a_failure_is_read_and_then_pusher_and_reader_both_fail(hangs_up, says):
    event = {"type": "final", "start": 0, "end": 1, "text": "bye"}

    async def failing(socket):
        await socket.send(json.dumps(READY))
        await socket.send(json.dumps({"type": "event", "event": event | {"of a later release": 1}}))
        await (socket.recv() if hangs_up else socket.wait_closed())

    async def call():
        async with serve(failing, "127.0.0.1", 0) as server:
            url = f"ws://127.0.0.1:{server.sockets[0].getsockname()[1]}"
            async with AsyncClient(url, 16000, timeout=60 if hangs_up else 1) as client:
                with pytest.raises(hopline.RunError, match=says):
                    await client.flush()
                assert await anext(client) == hopline.Event(**event)
                with pytest.raises(hopline.RunError, match=says):
                    await anext(client)
        await turns()

    run(call())
