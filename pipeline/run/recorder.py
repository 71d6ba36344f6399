"""Codecs, disks and networks are slow, so in a live run each has a thread and a bounded queue."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable

from hopline.errors import RunError
from hopline.events import Event, events_in, late_events
from hopline.live.figures import Statistics
from hopline.media import targets
from hopline.media.timeline import Timed
from hopline.media.writer import Writer
from hopline.run.threads import Threads

_MOST_CHUNKS = 8192  # two minutes of 16 ms hops
_MOST_FRAMES = 30
_POLL_SECONDS = 0.02


def _is_frame(item: Timed) -> bool:
    return item.kind.startswith("video")  # a track that goes round the graph is "video 0"


class Recorder:
    """If its writer falls behind, a frame for a URL is dropped and counted.

    A frame for a file or a pipe waits for room instead, and sound is never dropped.
    """

    thread: threading.Thread

    def __init__(self, target: str, writer: Writer, threads: Threads) -> None:
        self.name, self.is_network = targets.shown(target), bool(targets.scheme_of(target))
        self.is_file = writer.file is not None
        self._writer, self._threads = writer, threads
        self._items = queue.SimpleQueue[Timed | None]()
        self._room = threading.Semaphore(_MOST_FRAMES)
        self._is_cut_short = False
        self._on_event: Callable[[Event], None] | None = None
        self._is_terminal = target == targets.TERMINAL
        self.dropped, self.latency = 0, Statistics()

    def hand_events_to(self, on_event: Callable[[Event], None]) -> None:
        """It takes the place of the terminal, and a file gets them as well."""
        self._on_event = on_event

    def start(self, subject: str) -> None:
        """From now on its thread owns the writer, and keeps what was recorded whatever happens."""
        jobs = (self._write, self._writer.finish, self._writer.discard)
        self.thread = self._threads.start("recorder", subject, *jobs)

    @property
    def backlog(self) -> float:
        """The share of its queue that is taken."""
        return self._items.qsize() / _MOST_CHUNKS

    def __call__(self, item: Timed) -> None:
        if self.backlog > 1 and self._on_event:
            raise RunError("the run's events were not read for minutes.\nRead them sooner.")
        if self.backlog > 1:
            raise RunError(
                f"{self.name} cannot be written fast enough.\nUse a faster disk, or .wav."
            )
        if not _is_frame(item) or self._make_room():
            self._items.put(item)
        else:
            self.dropped += 1

    def _make_room(self) -> bool:
        if self.is_network:
            return self._room.acquire(blocking=False)
        while not self._room.acquire(timeout=_POLL_SECONDS):
            if self._is_cut_short or not self.thread.is_alive():
                return False
        return True

    def _write(self) -> None:
        while (item := self._items.get()) is not None:
            if item.kind == "events":
                self._wait_for_texts(item)
            if self._is_cut_short:
                raise RunError(f"the run was stopped before all of {self.name} was written.")
            if not (self._on_event and self._is_terminal):
                self._writer.write(item)
            if self._on_event:
                for event in events_in(item.data):
                    self._on_event(event)
            if _is_frame(item):
                self._room.release()
            if item.arrived is not None:
                self.latency.count_hop(time.monotonic() - item.arrived)

    def _wait_for_texts(self, item: Timed) -> None:
        """The writer would wait for them too, but could not be told to give up."""
        while not self._is_cut_short and late_events(item.data):
            time.sleep(_POLL_SECONDS)

    def end(self) -> None:
        """Finish the output, after all that waits."""
        self._items.put(None)

    def cut_short(self) -> None:
        """Finish the output without what still waits."""
        self._is_cut_short = True
