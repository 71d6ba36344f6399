"""Files in a live run. Codecs and disks are slow, so each has a thread and a bounded queue."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Iterable

from hopline.errors import RunError
from hopline.live.rings import Capture
from hopline.nodes.media.writer import Writer
from hopline.program.value import Array

_MOST_CHUNKS = 8192  # two minutes of 16 ms hops
_READ_AHEAD_SECONDS = 3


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
    def __init__(self, name: str, writer: Writer) -> None:
        self._name, self._writer = name, writer
        self._chunks = queue.SimpleQueue[Array | None]()
        self.worker = Worker(name, self._write)

    def __call__(self, steps: Array) -> None:
        if self._chunks.qsize() > _MOST_CHUNKS:
            raise RunError(
                f"{self._name} cannot be written fast enough.\nUse a faster disk, or .wav."
            )
        self._chunks.put(steps)

    def _write(self) -> None:
        while (steps := self._chunks.get()) is not None:
            self._writer.write(steps)

    def finish(self) -> None:
        """Keeps what was recorded, even after a failure."""
        self._chunks.put(None)
        self.worker.thread.join()
        self._writer.finish()


def feed(
    blocks: Iterable[Array], ring: Capture, consumed: Callable[[], int], stop: threading.Event
) -> None:
    for block in blocks:
        while ring.position - consumed() > _READ_AHEAD_SECONDS * ring.rate:
            if stop.wait(0.05):
                return
        ring.write(block.T)
