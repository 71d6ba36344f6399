"""A long file through the studio's socket: how fast it is, and what it does to live clients."""

from __future__ import annotations

import asyncio
import json
import multiprocessing
import tempfile
import time
import wave
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from websockets.sync.client import connect

from hopline.errors import RunError
from hopline.tools.bench import Rows
from hopline.tools.bench.material import command
from hopline.tools.bench.serve import call, serving_denoise, speech_packets

_FILE_SECONDS, _RATE, _CLIENTS, _HOP_MS = 620, 16000, 10, 16


def _upload(port: int, path: Path) -> tuple[bytes, float, float]:
    """The result, and the seconds until it can be saved and until it can be played."""
    began, pieces, result, saved = time.perf_counter(), list[bytes](), b"", 0.0
    url = f"ws://127.0.0.1:{port}/v1/file"
    with (
        connect(url, compression=None, proxy=None, max_size=None) as socket,
        path.open("rb") as file,
    ):
        request = {"type": "file", "bytes": path.stat().st_size, "suffix": path.suffix, "set": {}}
        socket.send(json.dumps(request))
        for data in socket:
            if isinstance(data, bytes):
                pieces.append(data)
                socket.send('{"type": "more"}')
            elif (message := json.loads(data))["type"] == "more":
                socket.send(file.read(message["bytes"]))
            elif message["type"] == "result":
                result, saved = b"".join(pieces), time.perf_counter() - began
            elif message["type"] == "error":
                raise RunError(message["message"])
    return result, saved, time.perf_counter() - began


def _upload_for(port: int, path: Path, seconds: float) -> None:
    until = time.perf_counter() + seconds
    while time.perf_counter() < until:
        _upload(port, path)


async def _live(port: int, seconds: float) -> dict[str, float | str]:
    packets = speech_packets()
    callers = await asyncio.gather(*(call(port, packets, seconds, x) for x in range(_CLIENTS)))
    waits = np.concatenate([caller.waits for caller in callers]) * 1000
    late = f"{(waits > _HOP_MS).sum()} of {len(waits)}"
    return {"live p99 ms": float(np.percentile(waits, 99)), "live hops over 16 ms": late}


def run(seconds: float = 60) -> Rows:
    with tempfile.TemporaryDirectory() as folder, serving_denoise() as (port, _):
        source, target = Path(folder, "in.wav"), Path(folder, "out.wav")
        with wave.open(str(source), "wb") as file:
            file.setparams((1, 2, _RATE, 0, "NONE", ""))
            samples = np.resize(speech_packets(), _FILE_SECONDS * _RATE)
            file.writeframes((samples * 32767).astype("<i2").tobytes())
        arguments = ("run", "denoise", "-i", source, "-o", target, "--force")
        command(*arguments, "--duration", "0.1")  # compiles
        by_command, _ = command(*arguments)
        result, saved, playable = _upload(port, source)
        if result != target.read_bytes():
            raise RunError("the studio's result differs from that of `hopline run`.")
        alone = asyncio.run(_live(port, seconds))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as elsewhere:
            elsewhere.submit(_upload_for, port, source, 0).result()
            uploads = elsewhere.submit(_upload_for, port, source, seconds)
            beside = asyncio.run(_live(port, seconds))
            uploads.result()
    return [
        {"case": f"`hopline run`, {_FILE_SECONDS} s", "saved after s": by_command},
        {"case": "the same in the studio", "saved after s": saved, "playable after s": playable},
        {"case": f"{_CLIENTS} live clients"} | alone,
        {"case": "the same, beside file after file"} | beside,
    ]
