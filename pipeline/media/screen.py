"""What a window and a virtual camera share: each shows a frame when its time has come."""

from __future__ import annotations

import threading
import time
from collections import deque
from typing import NamedTuple

from hopline.graph.spec import Spec
from hopline.live.figures import Statistics
from hopline.media.timeline import Timed
from hopline.program.value import Array


class _Waiting(NamedTuple):
    frame: Timed
    due: float
    """By `time.monotonic`."""


def size_in_square_pixels(spec: Spec) -> tuple[int, int]:
    """A screen knows no other pixels, so frames are widened or narrowed to keep their shape."""
    width, height = spec.size
    return max(round(width * spec.pixel_aspect), 1), height


class Screen:
    """`show` never waits. Of the frames whose time has come, only the newest is drawn.

    It draws on a thread of its own, so that converting a frame overlaps making the next.
    """

    def __init__(self, name: str) -> None:
        """A subclass calls this once it is ready to draw."""
        self._waiting = deque[_Waiting]()  # as many as the sound's latency holds back
        self._changed, self._is_ending = threading.Condition(), False
        self.dropped, self.latency = 0, Statistics()
        self._failure: Exception | None = None
        self._thread = threading.Thread(target=self._run, name=f"hopline-{name}", daemon=True)
        self._thread.start()

    @property
    def was_closed(self) -> bool:
        """By the user, which ends the run."""
        return False

    def show(self, frame: Timed, in_seconds: float = 0) -> None:
        """Raises if an earlier frame could not be drawn."""
        self._raise_failure()
        with self._changed:
            self._waiting.append(_Waiting(frame, time.monotonic() + in_seconds))
            self._drop_overtaken()  # here too, so that frames do not pile up behind a stuck `_draw`
            self._changed.notify()

    def _drop_overtaken(self) -> None:
        while len(self._waiting) > 1 and self._waiting[1].due <= time.monotonic():
            self._waiting.popleft()
            self.dropped += 1

    def _next(self) -> Timed | None:
        with self._changed:
            while not self._is_ending:
                self._drop_overtaken()
                early = self._waiting[0].due - time.monotonic() if self._waiting else None
                if early is not None and early <= 0:
                    break
                self._changed.wait(early)
            return self._waiting.popleft().frame if self._waiting else None

    def _run(self) -> None:
        try:
            while frame := self._next():
                self._draw(frame.data)
                if frame.arrived is not None:
                    self.latency.count_hop(time.monotonic() - frame.arrived)
        except Exception as error:
            self._failure = error

    def _draw(self, pixels: Array) -> None:
        raise NotImplementedError

    def close(self) -> None:
        """The frames that still wait are drawn at once."""
        with self._changed:
            self._is_ending = True
            self._changed.notify()
        self._thread.join()
        self._raise_failure()

    def _raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure:
            raise failure
