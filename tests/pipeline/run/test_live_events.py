"""A live run's events, as they come."""

import asyncio
import json
import threading
from contextlib import contextmanager

import numpy as np
import pytest

import hopline
from hopline.events import event_steps
from hopline.tools import AsyncLiveRun, LiveRun

from support.async_streams import run
from support.peers import serving
from support.programs import ffmpeg
from support.server import wait_until


class Seconds(hopline.HostNode):
    """An event for each second, and one at the end."""

    fails_at: int = 99

    def output_specs(self, inputs):
        return hopline.Spec.events(inputs["in"].rate)

    def open(self, inputs):
        self.seen = 0

    def process(self, chunk):
        before, self.seen = self.seen // 8000, self.seen + chunk.shape[-1]
        if before >= self.fails_at:
            raise ValueError("out of cheese")
        ticks = [hopline.Event("tick", x, x) for x in range(before + 1, self.seen // 8000 + 1)]
        return event_steps(chunk.shape[-1], ticks)

    def flush(self):
        return event_steps(0, [hopline.Event("last", 0, 0, "over")])


def counting(**settings):
    build = hopline.GraphBuilder()
    build.add("events_out", build.add(Seconds, build.add("audio_in"), **settings))
    return build.build()


@contextmanager
def sender():
    """Sends 20 s of sound at once, and then stays connected. Yields its URL."""
    sound = ffmpeg("-f", "lavfi", "-i", "sine=r=8000:d=20", "-f", "wav", "-")
    over = threading.Event()
    with serving(lambda connection: connection.sendall(sound) or over.wait()) as port:
        try:
            yield f"tcp://127.0.0.1:{port}"
        finally:
            over.set()


def test_events_come_while_it_runs_and_a_file_gets_them_too(tmp_path):
    async def listen(url):
        async with AsyncLiveRun(counting(), url, str(tmp_path / "e.jsonl"), timeout=60) as live:
            first = await anext(live)
            live.stop()
            return [first] + [event async for event in live]

    with sender() as url:
        *ticks, last = run(listen(url))
    assert [tick.start for tick in ticks] == list(np.arange(len(ticks)) + 1) and last.text == "over"
    written = [json.loads(line) for line in (tmp_path / "e.jsonl").read_text().splitlines()]
    assert [line["type"] for line in written] == ["tick"] * len(ticks) + ["last"]


def test_a_callback_takes_the_place_of_the_terminal(capfd):
    events = []
    with sender() as url, LiveRun(counting(), url, on_event=events.append, timeout=60):
        wait_until(lambda: events)
    assert events[-1].text == "over" and "over" not in capfd.readouterr().out


def test_a_failure_is_raised_in_the_readers_loop():
    async def listen(url):
        async with AsyncLiveRun(counting(fails_at=2), url, timeout=60) as live:
            with pytest.raises(hopline.RunError, match="out of cheese"):
                _ = [event async for event in live]

    with sender() as url:
        run(listen(url))


def test_cancelling_its_task_ends_the_run():
    async def listen(url, has_heard):
        async with AsyncLiveRun(counting(), url, timeout=60) as live:
            async for _ in live:
                has_heard.set()

    async def cancelled(url):
        task = asyncio.create_task(listen(url, has_heard := asyncio.Event()))
        await has_heard.wait()
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()
        assert "hopline-real-time" not in [thread.name for thread in threading.enumerate()]

    with sender() as url:
        run(cancelled(url))
