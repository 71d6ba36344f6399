"""Codecs, disks and networks are slow, so in a live run each has a thread and a bounded queue."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable

from hopline.errors import RunError
from hopline.nodes.media.timeline import Timed
from hopline.nodes.media.writer import Writer

_MOST_CHUNKS = 8192  # two minutes of 16 ms hops
_MOST_FRAMES = 30


class Worker:
    """A thread that keeps the exception that ended it."""

    def __init__(self, name: str, work: Callable[[], None]) -> None:
        self.error: BaseException | None = None

        def guarded() -> None:
            try:
                work()
            except BaseException as error:
                self.error = error

        self.thread = threading.Thread(target=guarded, name=f"hopline-{name}", daemon=True)
        self.thread.start()


class Recorder:
    """If its writer falls behind, frames are dropped and counted. Sound never is."""

    def __init__(self, name: str, writer: Writer) -> None:
        self._name, self._writer = name, writer
        self._items, self._room = (
            queue.SimpleQueue[Timed | None](),
            threading.Semaphore(_MOST_FRAMES),
        )
        self.dropped = 0
        self.worker = Worker(name, self._write)

    def __call__(self, item: Timed) -> None:
        if self._items.qsize() > _MOST_CHUNKS:
            raise RunError(
                f"{self._name} cannot be written fast enough.\nUse a faster disk, or .wav."
            )
        if item.kind == "video" and not self._room.acquire(blocking=False):
            self.dropped += 1
        else:
            self._items.put(item)

    def _write(self) -> None:
        while item := self._items.get():
            self._writer.write(item)
            if item.kind == "video":
                self._room.release()

    def end(self) -> None:
        self._items.put(None)
        self.worker.thread.join()

    def finish(self) -> None:
        """Keeps what was recorded, even after a failure."""
        self.end()
        self._writer.finish()
