"""Streams and pools on asyncio: the same output, and nothing left behind however they end."""

import asyncio
import contextlib
import gc
import itertools
import os
import random
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import Future

import numpy as np
import pytest

import hopline
from hopline.events import event_steps
from hopline.tools.commands.demo import CLIP
from hopline.tools.recordings import read_mono

from support.async_streams import FAIL, WAIT, Moody, graph_of, joined, run, turns
from support.graphs import noise
from support.server import wait_until
from support.streams import assert_close, random_cuts
from support.voices import write_voice


@pytest.fixture
def moody():
    Moody.is_waiting.clear()
    Moody.may_go_on.clear()
    yield graph_of(Moody)
    Moody.may_go_on.set()
    wait_until(lambda: not Moody.open_count and not steppers(), 30)


def steppers():
    return [thread for thread in threading.enumerate() if thread.name == "hopline-stepper"]


def holding(value, count=160):
    return np.full(count, value, "f")


async def push_all(stream, x, seed=0):
    for a, b in itertools.pairwise(random_cuts(x.shape[-1], seed)):
        await stream.push(x[..., a:b])
    await stream.flush()


def test_the_output_is_the_file_runs_whether_it_is_read_meanwhile_or_afterwards():
    graph, x = hopline.load("denoise"), noise(16000)

    async def both_ways():
        async with graph.open_async(rate=16000) as stream:
            meanwhile, _ = await asyncio.gather(joined(stream), push_all(stream, x))
        async with graph.open_async(rate=16000) as stream:
            await stream.push(x)
            await stream.flush()
            return meanwhile, await joined(stream)

    for made in run(both_ways()):
        assert_close(made, graph.process(x, 16000))


def test_events_come_one_by_one_and_before_the_flush():
    graph, x = hopline.load("vad"), read_mono(CLIP, 16000)

    async def listen():
        async with graph.open_async(rate=16000) as stream:
            await stream.push(x)
            first = await anext(stream)
            await stream.flush()
            return [first] + [event async for event in stream]

    assert run(listen()) == graph.process(x, 16000)


def test_several_inputs_and_outputs_are_dicts():
    build = hopline.GraphBuilder()
    for name in "ab":
        build.add("audio_out", build.add(Moody, build.add("audio_in", name=name)), name=2 * name)
    given = {"a": noise(9000), "b": noise(5000, seed=1)}

    async def through():
        async with build.build().open_async({"a": 16000, "b": 8000}) as stream:
            await stream.push(given)
            await stream.flush()
            return [item async for item in stream]

    items = run(through())
    for name, x in given.items():
        assert np.array_equal(np.concatenate([item[2 * name] for item in items]), x / 2)


def test_a_push_waits_for_a_slow_reader_and_takes_nothing_if_cancelled_there(moody):
    async def slowly():
        async with moody.open_async(1000, max_unread=0.25) as stream:
            for value in (0.1, 0.2, 0.3):
                await stream.push(holding(value, 100))
            cancelled, waiting = (
                asyncio.create_task(stream.push(holding(value, 100))) for value in (0.4, 0.5)
            )
            await stream.save_state()  # comes after any step that they had been allowed
            assert not cancelled.done() and not waiting.done()
            cancelled.cancel()
            first = await anext(stream)
            await waiting
            await stream.flush()
            return np.concatenate([first, await joined(stream)])

    assert_close(run(slowly())[::100], np.array([0.05, 0.1, 0.15, 0.25], "f"))


def test_the_loop_goes_on_during_a_step_and_a_push_that_is_cancelled_then_loses_nothing(moody):
    x = np.concatenate([holding(WAIT), noise(20000)])

    async def interrupted():
        async with moody.open_async(16000) as stream:
            pushing = asyncio.create_task(stream.push(x))
            await asyncio.to_thread(Moody.is_waiting.wait)
            pushing.cancel()
            await asyncio.wait([pushing])
            Moody.may_go_on.set()
            await stream.flush()
            return await joined(stream)

    assert np.array_equal(run(interrupted()), x / 2)


def test_a_task_that_is_cancelled_while_it_opens_ends_at_once_and_its_stream_is_closed(moody):
    class SlowToOpen(Moody):
        def open(self, inputs):
            super().open(inputs)
            self.process(holding(WAIT))

    async def cancelled():
        opening = asyncio.ensure_future(graph_of(SlowToOpen).open_async(16000))
        await asyncio.to_thread(Moody.is_waiting.wait)
        opening.cancel()
        await asyncio.wait([opening])
        assert Moody.open_count == 1  # the fixture waits for it to be closed

    run(cancelled())


def test_a_stream_that_nobody_closes_is_freed_with_its_last_reference(moody):
    async def careless():
        await (await moody.open_async(16000)).push(noise(100))
        await turns()
        gc.collect()
        await asyncio.to_thread(wait_until, lambda: not Moody.open_count, 30)

    run(careless())


def test_misuse_is_refused_and_bad_input_leaves_the_stream_as_it_was(moody):
    async def misuse():
        stream = moody.open_async(16000)
        with pytest.raises(hopline.HoplineError, match="not open yet"):
            await stream.push(noise(10))
        async with stream:
            with pytest.raises(hopline.HoplineError, match="divide them by 32768"):
                await stream.push(np.concatenate([noise(16000), holding(20000)]))
            with pytest.raises(hopline.HoplineError, match="not a live parameter"):
                await stream.set("cheese", 1)
            await push_all(stream, x := noise(500))
            with pytest.raises(hopline.HoplineError, match="is flushed"):
                await stream.push(x)
            assert np.array_equal(await joined(stream), x / 2)
        with pytest.raises(hopline.HoplineError, match="is closed"):
            await stream.push(x)

    run(misuse())


def test_events_that_a_node_owes_are_waited_for_and_their_failure_is_the_streams():
    owed = [Future(), Future()]
    handed_out = iter(owed)

    class Late(hopline.HostNode):
        def output_specs(self, inputs):
            return hopline.Spec.events(inputs["in"].rate)

        def process(self, chunk):
            return event_steps(chunk.shape[-1], [next(handed_out)])

    build, event = hopline.GraphBuilder(), hopline.Event("final", 0, 1, "at last")
    build.add("events_out", build.add(Late, build.add("audio_in")))

    async def wait():
        async with build.build().open_async(16000) as stream:
            pushing = asyncio.create_task(stream.push(noise(10)))
            await turns()
            owed[0].set_result([event])
            owed[1].set_exception(ValueError("out of cheese"))
            await pushing
            with pytest.raises(hopline.RunError, match="out of cheese"):
                await stream.push(noise(10))
            assert await anext(stream) == event

    run(wait())


@pytest.mark.long
def test_pooled_streams_give_the_file_runs_and_one_failure_reaches_only_its_own_tasks(moody):
    graph, signals = hopline.load("denoise"), noise(14, 6000)

    async def call(pool, index):
        async with pool.open() as stream:
            made, _ = await asyncio.gather(joined(stream), push_all(stream, signals[index], index))
            return made

    async def all_at_once():
        async with graph.open_pool_async(14, 16000, realtime=False) as pool:
            made = await asyncio.gather(*(call(pool, index) for index in range(14)))
        async with moody.open_pool_async(3, 16000, realtime=False) as pool:
            streams = [await pool.open() for _ in range(3)]
            await streams[1].push(holding(0.5))
            pushes = (s.push(holding(x)) for s, x in zip(streams, (0.2, FAIL, 0.4), strict=True))
            first, failure, last = await asyncio.gather(*pushes, return_exceptions=True)
            assert first is last is None and "out of cheese" in str(failure)
            assert [(await anext(s))[0] for s in streams] == pytest.approx([0.1, 0.25, 0.2])
            with pytest.raises(hopline.RunError, match="out of cheese"):
                await anext(streams[1])
            newcomer = await pool.open()  # in the slot that the failure freed
            with pytest.raises(hopline.PoolFull):
                await pool.open()
        with pytest.raises(hopline.HoplineError, match="pool was closed"):
            await anext(newcomer)
        return made

    for x, made in zip(signals, run(all_at_once()), strict=True):
        assert_close(made, graph.process(x, 16000))


@pytest.mark.long
def test_500_streams_that_are_cancelled_and_fail_at_random_leave_nothing_behind(moody):
    draw, endings = random.Random(0), []

    async def call(opening, fails):
        x = noise(2000, seed=draw.randrange(999))
        x[draw.randrange(2000)] = FAIL if fails else 0
        async with opening as stream, asyncio.TaskGroup() as group:
            reading = group.create_task(joined(stream))
            for chunk in np.split(x, 4):
                await stream.push(chunk)
            await stream.flush()
        assert not fails and np.array_equal(reading.result(), x / 2)

    async def attempt(pool, room):
        async with room:
            options = {"max_unread": draw.choice([0, 60])}
            opening = draw.choice([pool.open, lambda **x: moody.open_async(16000, **x)])(**options)
            task = asyncio.create_task(call(opening, fails=draw.random() < 0.3))
            for _ in range(draw.choice([0, 1, 1, 2])):  # a second cancel may come while it closes
                await asyncio.sleep(draw.choice([0, 0.03 * draw.random()]))
                task.cancel()
            try:
                with contextlib.suppress(asyncio.CancelledError):
                    await task
                endings.append("cancelled" if task.cancelled() else "done")
            except* hopline.RunError:
                endings.append("failed")

    async def memory_after(pool, count):
        room = asyncio.Semaphore(8)  # as many as the pool has, so a slot that is not freed shows
        await asyncio.gather(*(attempt(pool, room) for _ in range(count)))
        # A pool remembers its last streams, up to one for each slot. Now those are alike each time.
        async with contextlib.AsyncExitStack() as closing:
            for _ in range(8):
                await closing.enter_async_context(pool.open())
        await asyncio.to_thread(wait_until, lambda: not Moody.open_count and len(steppers()) == 1)
        gc.collect()
        await asyncio.sleep(0.05)  # a collected stream leaves its last step to the loop
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    async def growth():
        async with moody.open_pool_async(8, 16000, realtime=False) as pool:
            early = await memory_after(pool, 100)
            return await memory_after(pool, 400) - early

    tracemalloc.start()
    try:
        assert run(growth()) < 400 * 250  # far less than one chunk or one task for each stream
    finally:
        tracemalloc.stop()
    assert min(map(endings.count, ("cancelled", "done", "failed"))) >= 20


FIRST_START = """
import asyncio, sys, numpy, hopline

async def main():
    build = hopline.GraphBuilder()
    build.add("audio_out", build.add("gain", build.add("audio_in"), db=-20))
    async with build.build().open_async(16000) as stream:
        await stream.push(numpy.ones(1600, "f"))
        assert abs(await anext(stream) - 0.1).max() < 1e-6

asyncio.run(main())
assert "torch" not in sys.modules
"""


@pytest.mark.long
def test_a_first_start_leaves_torch_whose_import_would_stop_the_loop_to_another_process(tmp_path):
    environment = os.environ | {"HOPLINE_CACHE": str(tmp_path)}
    subprocess.run([sys.executable, "-c", FIRST_START], env=environment, check=True)


def test_text_becomes_sound_only_as_it_is_read_and_can_be_cancelled(tmp_path):
    write_voice(tmp_path / "tiny.onnx")
    graph, text = hopline.load("speak", voice=str(tmp_path / "tiny.onnx")), "One two three. " * 9

    async def speak():
        async with graph.open_async() as stream:
            reading = asyncio.create_task(anext(stream))
            await stream.push(text)
            first = await reading
            await stream.cancel()
            await stream.flush()
            cancelled = [first] + [piece async for piece in stream]
        async with graph.open_async() as stream:
            for token in text:
                await stream.push(token)
            await stream.flush()
            return cancelled, [piece async for piece in stream]

    cancelled, whole = (np.hstack([piece["speech"] for piece in x]) for x in run(speak()))
    assert_close(whole, graph.process(text)["speech"])
    assert 0 < len(cancelled) < len(whole) / 4
