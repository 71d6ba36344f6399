"""Packets from a pipe, read so that a signal never has to wait for the writer."""

from __future__ import annotations

import queue
import threading
from collections.abc import Iterator
from typing import Any

_MOST_WAITING_PACKETS = 32
_POLL_SECONDS = 0.1  # on Windows, Ctrl-C does not end a wait that has no limit


class PipeReader:
    """A pipe may stay silent for ever, and FFmpeg goes on waiting after a signal.

    So a thread of its own reads it, and can be left behind.
    """

    def __init__(self, container: Any) -> None:
        self._container, self._is_closed = container, False
        self._waiting = queue.Queue[Any](_MOST_WAITING_PACKETS)
        self._reading = threading.Lock()

    def packets(self) -> Iterator[Any]:
        threading.Thread(target=self._read_all, name="hopline-pipe", daemon=True).start()
        while not self._is_closed:
            try:
                packet = self._waiting.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                continue
            if isinstance(packet, StopIteration):
                return
            if isinstance(packet, Exception):
                raise packet
            yield packet

    def _read_all(self) -> None:
        demuxed = self._container.demux()
        try:
            while True:
                with self._reading:
                    if self._is_closed:
                        return
                    packet = next(demuxed)
                self._waiting.put(packet)
        except Exception as ending:
            self._waiting.put(ending)

    def close(self) -> None:
        """Closing under a read would crash. Such a container closes once it is garbage."""
        self._is_closed = True
        if self._waiting.full():  # the thread may be waiting for room
            self._waiting.get_nowait()
        if not self._reading.locked():
            self._container.close()
