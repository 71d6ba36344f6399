"""Live clients on `hopline serve`, timed at their own end, while others misbehave."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import itertools
import json
import multiprocessing
import re
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from websockets.asyncio.client import connect
from websockets.exceptions import WebSocketException

import hopline
from hopline.errors import RunError
from hopline.program.value import Array
from hopline.tools.bench import Rows
from hopline.tools.commands.demo import CLIP
from hopline.tools.recordings import read_mono

_CLIENTS, _EVERY_SLOT = 30, sys.maxsize
_RATE, _PACKET, _HOP = 16000, 320, 256
_JITTER_SECONDS, _STALL_SECONDS, _STALLS = 0.015, 0.1, 0.002
_NUISANCE_SECONDS, _NAP_SECONDS, _CHECKED_PACKETS = 0.2, 0.01, 250


@dataclass
class _Caller:
    """What one client has measured, and the start of what it heard."""

    waits: list[float] = field(default_factory=list)
    """For each hop, from sending the packet that completes it until its output is back."""
    output: list[bytes] = field(default_factory=list)


def _socket(port: int) -> connect:
    url = f"ws://127.0.0.1:{port}/v1/stream?rate={_RATE}"
    return connect(url, compression=None, proxy=None, max_size=None, close_timeout=1)


async def call(port: int, packets: Array, seconds: float, seed: int) -> _Caller:
    rng, caller, sent_at = np.random.default_rng(seed), _Caller(), deque[float]()
    count = int(seconds * _RATE / _PACKET)
    delays = rng.uniform(0, _JITTER_SECONDS, count) + _STALL_SECONDS * (rng.random(count) < _STALLS)
    async with _socket(port) as socket:
        if (first := json.loads(await socket.recv()))["type"] != "ready":
            raise RunError(f"client {seed} was refused: {first['message']}")

        async def send() -> None:
            start = time.perf_counter() + 0.5 + rng.uniform(0, _PACKET / _RATE)
            for index, delay in enumerate(delays):
                await asyncio.sleep(start + index * _PACKET / _RATE + delay - time.perf_counter())
                # The first hop is look-ahead, and gives nothing.
                done = [max(n * _PACKET // _HOP - 1, 0) for n in (index, index + 1)]
                sent_at.extend([time.perf_counter()] * (done[1] - done[0]))
                await socket.send(packets[index % len(packets)].tobytes())
            await socket.send('{"type": "end"}')

        sending = asyncio.create_task(send())
        async for message in socket:
            now = time.perf_counter()
            if isinstance(message, bytes):
                hops = min(len(message) // 4 // _HOP, len(sent_at))
                caller.waits += [now - sent_at.popleft() for _ in range(hops)]
                if len(caller.output) < _CHECKED_PACKETS:
                    caller.output.append(message)
        await sending
    if sent_at:
        raise RunError(f"client {seed} never got {len(sent_at)} hops back.")
    return caller


async def _misbehave(port: int, kind: int, rng: np.random.Generator) -> None:
    """Kind 0 is no HTTP at all. The others send one message, good or bad, and then vanish."""
    if kind == 0:
        _, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(rng.bytes(2000))
        writer.close()
        return
    speech = (0.1 * rng.standard_normal(_RATE, np.float32)).tobytes()
    async with _socket(port) as socket:
        await socket.recv()
        messages: list[str | bytes] = [rng.bytes(4001), "{]" * 50, speech[:1280], speech]
        await socket.send(messages[kind - 1])
        await asyncio.sleep(0.1)
        socket.transport.abort()


async def _load(
    port: int, clients: int, packets: Array, seconds: float
) -> tuple[list[_Caller], int]:
    calls = asyncio.gather(*(call(port, packets, seconds, seed) for seed in range(clients)))
    rng = np.random.default_rng(0)
    await asyncio.sleep(0.5)
    for visits in itertools.count():
        if (await asyncio.wait([calls], timeout=_NUISANCE_SECONDS))[0]:
            break
        with contextlib.suppress(OSError, WebSocketException):
            await _misbehave(port, visits % 5, rng)
    return calls.result(), visits


def _longest_stall(seconds: float) -> float:
    """Of a process that only sleeps: what the machine alone does to a deadline."""
    longest, until = 0.0, time.perf_counter() + seconds
    while (began := time.perf_counter()) < until:
        time.sleep(_NAP_SECONDS)
        longest = max(longest, time.perf_counter() - began - _NAP_SECONDS)
    return longest


@contextlib.contextmanager
def serving_denoise() -> Iterator[tuple[int, int]]:
    """Gives the server's port, and its slots."""
    command = ["serve", "denoise", "--port", "0", "--rate", str(_RATE)]
    with subprocess.Popen(
        [sys.executable, "-m", "hopline.tools", *command], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            said = ""
            for line in server.stderr or ():
                if ready := re.match(r"Ready, with room for (\d+).*:(\d+)/", said := line):
                    break
            else:
                raise RunError(f"the server did not start: {said}")
            gc.collect()
            gc.freeze()  # a collection here would count against the server
            yield int(ready[2]), int(ready[1])
        finally:
            gc.unfreeze()
            server.terminate()


def speech_packets() -> Array:
    clip = read_mono(CLIP, _RATE)
    return clip[: len(clip) // _PACKET * _PACKET].reshape(-1, _PACKET)


def _row(most_clients: int, seconds: float) -> dict[str, Any]:
    packets = speech_packets()
    wanted = hopline.load("denoise").process(np.tile(packets.ravel(), 2), _RATE)
    with (
        serving_denoise() as (port, slots),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as elsewhere,
    ):
        elsewhere.submit(_longest_stall, 0).result()
        stall = elsewhere.submit(_longest_stall, seconds)
        callers, visits = asyncio.run(_load(port, min(most_clients, slots), packets, seconds))
    for caller in callers:
        heard = np.frombuffer(b"".join(caller.output), "f")[: len(caller.waits) * _HOP]
        if not abs(heard - wanted[: len(heard)]).max() < 1e-4:
            raise RunError("a client's output differs from the file run.")
    waits = np.concatenate([caller.waits for caller in callers]) * 1000
    late = int((waits > 1000 * _HOP / _RATE).sum())
    p50, p99, most = map(float, np.percentile(waits, [50, 99, 100]))
    return {
        "clients": len(callers),
        "slots": slots,
        "misbehaving visits": visits,
        "hops": len(waits),
        "p50 ms": p50,
        "p99 ms": p99,
        "max ms": most,
        "over 16 ms": late,
        "share": f"{late / len(waits):.3%}",
        "machine's longest stall ms": 1000 * stall.result(),
    }


def run(seconds: float = 300) -> Rows:
    """The second row fills every slot, for a fifth of the time."""
    return [_row(_CLIENTS, seconds), _row(_EVERY_SLOT, seconds / 5)]
