"""Sends packets to a URL, from a process of its own.

PyAV holds the GIL while it connects and while it hangs up. In this process, a receiver that did
not answer would stop the sound, every recording and Ctrl-C. Another process can be ended at will.
"""

from __future__ import annotations

import contextlib
import errno
import math
import pickle
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hopline.media.network import Network

Failure = tuple[int, str]  # an error's number and text
_SCRIPT = Path(__file__).with_name("sender_process.py")


def _exact(ratio: Any) -> tuple[int, int] | None:
    return (ratio.numerator, ratio.denominator) if ratio else None


def _described(stream: Any) -> dict[str, Any]:
    """What a muxer needs to know of a track, as plain data."""
    context = stream.codec_context
    if context.is_encoder:
        context.open(strict=False)  # which makes the codec's header
    track = {
        "codec": context.codec.canonical_name,
        "tags": dict(stream.metadata),
        "disposition": int(stream.disposition),
    }
    settings = {"extradata": context.extradata, "bit_rate": context.bit_rate or 0}
    if stream.type == "video":
        settings |= {"width": context.width, "height": context.height}
        track["frame_rate"] = _exact(stream.average_rate)
    elif stream.type == "audio":
        settings |= {"sample_rate": context.sample_rate, "layout": context.layout.name}
    return track | {"settings": settings}


class Sender:
    """Takes the place of an output container's `start_encoding`, `mux` and `close`.

    That container only holds the tracks and their encoders, and is never started. Each call waits
    for at most the network's timeout, and a failure is an OSError that does not quote the URL.
    """

    def __init__(self, url: str, container: Any, network: Network) -> None:
        self._url, self._container, self._network = url, container, network
        self._process: subprocess.Popen[bytes] | None = None
        self._replies = queue.SimpleQueue[Failure | None]()

    def start_encoding(self) -> None:
        tracks = [_described(stream) for stream in self._container.streams]
        self._process = process = subprocess.Popen(
            [sys.executable, "-P", _SCRIPT, str(self._network.timeout)],
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is for the run, which then ends the stream in order
        )  # fmt: skip
        threading.Thread(
            target=self._listen, args=(process,), name="hopline-sender", daemon=True
        ).start()
        self._await_reply(math.inf)  # Python's start is not the network's time
        options = self._network.output_options(self._url)
        form, tags = self._container.format.name, dict(self._container.metadata)
        self._call("connect", self._url, form, options, tags, tracks)

    def mux(self, packets: Any) -> None:
        """Takes one packet or several."""
        for packet in packets if isinstance(packets, Sequence) else [packets]:
            times = (packet.pts, packet.dts, packet.duration, _exact(packet.time_base))
            side_data = {each.data_type: bytes(each) for each in packet.iter_sidedata()}
            self._call(
                "send", packet.stream_index, bytes(packet), times, packet.is_keyframe, side_data
            )

    def close(self) -> None:
        if self._process:
            try:
                self._call("close")
            finally:
                self._end_process()

    def _listen(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdout
        with process.stdout, contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                self._replies.put(pickle.load(process.stdout))
        self._replies.put((errno.EPIPE, "the process that sends it has ended"))

    def _call(self, *request: Any) -> None:
        if not self._process or not self._process.stdin:
            raise OSError(errno.ENOTCONN, "the connection is closed")
        with contextlib.suppress(OSError):  # then the reply says that the process has ended
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()
        self._await_reply(self._network.timeout)

    def _await_reply(self, seconds: float) -> None:
        try:
            failure = self._next_reply(seconds)
        except BaseException:
            self._end_process()
            raise
        if failure:
            self._end_process()
            raise OSError(*failure)

    def _next_reply(self, seconds: float) -> Failure | None:
        until = time.monotonic() + seconds
        while not self._network.hang_up.is_set():
            with contextlib.suppress(queue.Empty):
                return self._replies.get(timeout=0.05)
            if time.monotonic() > until:
                return errno.ETIMEDOUT, f"the receiver took nothing for {seconds:g} s"
        return errno.ECANCELED, "the receiver had not taken all of it when the run ended"

    def _end_process(self) -> None:
        process, self._process = self._process, None
        if process and process.stdin:
            process.kill()
            process.wait()
            with contextlib.suppress(OSError):
                process.stdin.close()
