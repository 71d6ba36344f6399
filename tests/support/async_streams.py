"""Nodes and helpers for the tests of asyncio."""

import asyncio
import threading

import numpy as np

import hopline

FAIL, WAIT = 0.75, 0.875  # a sample of one of these values makes `Moody` do that


class Moody(hopline.HostNode):
    """Halves its input. All its copies share the class's attributes."""

    open_count = 0
    is_waiting, may_go_on = threading.Event(), threading.Event()

    def open(self, inputs):
        Moody.open_count += 1

    def process(self, chunk):
        if (chunk == FAIL).any():
            raise ValueError("out of cheese")
        if (chunk == WAIT).any():
            Moody.is_waiting.set()
            assert Moody.may_go_on.wait(60)
        return chunk / 2

    def close(self):
        Moody.open_count -= 1


def graph_of(*nodes):
    build = hopline.GraphBuilder()
    last = build.add("audio_in")
    for node in nodes:
        last = build.add(node, last)
    build.add("audio_out", last)
    return build.build()


def run(coroutine, seconds=120):
    """Fails if it hangs, leaves a task, or makes the loop log an error."""

    async def checked():
        logged = []
        asyncio.get_running_loop().set_exception_handler(lambda _, context: logged.append(context))
        async with asyncio.timeout(seconds):
            result = await coroutine
        assert asyncio.all_tasks() == {asyncio.current_task()} and not logged
        return result

    return asyncio.run(checked())


async def joined(stream):
    return np.concatenate([part async for part in stream], -1)


async def turns(count=50):
    """Lets every other task go as far as it can without a thread's help."""
    for _ in range(count):
        await asyncio.sleep(0)
