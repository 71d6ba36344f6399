"""The rings between audio callbacks and the real-time thread. Each has one writer and one reader.

Callbacks copy a block, note the time, and wake the thread. They never wait.
"""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable

import numpy as np

from hopline.program.value import Array

_RING_SECONDS = 10
_FADE_SECONDS = 0.005
_RECENT_SECONDS = 0.25


class Ring:
    """Frames of (n, channels), addressed by their position in the stream."""

    def __init__(
        self, rate: int, channels: int, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self.rate, self.channels, self.capacity = rate, channels, _RING_SECONDS * rate
        self._frames = np.zeros((self.capacity, channels), np.float32)
        self._frames.fill(0)  # touches every page now, not in a callback
        self._clock = clock
        self.position = 0
        self.offsets = deque[float](maxlen=512)
        """The stream's time less the clock's, at each recent callback."""
        self.block = 0
        """The most frames that one callback has moved."""
        self.last_call = clock()
        self.glitches = 0
        """Overflows or underflows that the device itself reported."""
        self.wake: Callable[[], object] = lambda: None

    def store(self, position: int, frames: Array) -> None:
        start = position % self.capacity
        head = min(len(frames), self.capacity - start)
        self._frames[start : start + head] = frames[:head]
        if head < len(frames):
            self._frames[: len(frames) - head] = frames[head:]

    def fetch(self, position: int, into: Array) -> None:
        start = position % self.capacity
        head = min(len(into), self.capacity - start)
        into[:head] = self._frames[start : start + head]
        if head < len(into):
            into[head:] = self._frames[: len(into) - head]

    def _called(self, position: int, count: int) -> None:
        self.last_call, self.block = self._clock(), max(self.block, count)
        self.offsets.append(position / self.rate - self.last_call)
        self.position += count
        self.wake()


class Capture(Ring):
    """What an input has delivered, until the real-time thread reads it."""

    def best_offset(self) -> float:
        """The ring's time less the clock's, by the recent callback that was least late.

        A callback can be late but never early, so this is steadier than any mean.
        """
        count = math.ceil(_RECENT_SECONDS * self.rate / self.block)
        return max(list(self.offsets)[-count:])

    def write(self, block: Array) -> None:
        """The input callback."""
        self.store(self.position, block)
        self._called(self.position + len(block), len(block))


class Playback(Ring):
    """What the real-time thread has made, until an output plays it.

    Its position moves on whether or not there is sound, so a late hop can never add latency.
    """

    def __init__(
        self, rate: int, channels: int, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        super().__init__(rate, channels, clock)
        self.written = 0
        """The position of the next frame to place."""
        self._audible_until, self._after_gap = 0, False
        size = max(int(_FADE_SECONDS * rate), 1)
        self._fade_in = np.sin(np.linspace(0, np.pi / 2, size, dtype=np.float32))[:, None] ** 2
        self._tail = np.zeros((size, channels), np.float32)
        self._fading = size  # how much of a fade-in is done

    def read(self, block: Array) -> None:
        """The output callback."""
        count = max(min(len(block), self._audible_until - self.position), 0)
        self.fetch(self.position, block[:count])
        if count < len(block):
            block[count:] = 0
        self._called(self.position, len(block))

    def place(self, frames: Array) -> int:
        """Add frames. Returns how many came too late to be played, and were dropped."""
        start, end = max(self.written, self.position), self.written + len(frames)
        late = min(start - self.written, len(frames))
        self._after_gap |= late > 0
        if start < end:
            frames = frames[late:]
            if self._after_gap:
                self._after_gap, self._fading = False, 0
                self._silence(start)
            self._write(start, frames)
        self.written = end
        return late

    def move_to(self, position: int) -> None:
        """Go on from another position: the sound fades out here, and in there."""
        self.written, self._after_gap = position, True
        if position < self._audible_until:
            self._audible_until = max(position, self.position)
            count = min(len(self._tail), self._audible_until - self.position)
            last = np.empty((count, self.channels), np.float32)
            self.fetch(self._audible_until - count, last)
            self.store(self._audible_until - count, last * self._fade_in[:count][::-1])

    def _silence(self, start: int) -> None:
        """Clear what an earlier turn of the ring left in a gap, and a fade's length around it."""
        first = max(self._audible_until, self.position - len(self._tail))
        count = max(min(start + len(self._tail) - first, self.capacity), 0)
        self.store(first, np.zeros((count, self.channels), np.float32))

    def _write(self, start: int, frames: Array) -> None:
        size, end = len(self._tail), start + len(frames)
        if self._fading < size:
            rise = self._fade_in[self._fading : self._fading + len(frames)]
            under = np.zeros((len(rise), self.channels), np.float32)
            if not self._fading:  # the fade-out may still be sounding
                self.fetch(start, under)
            frames = np.broadcast_to(frames, (len(frames), self.channels)).copy()
            frames[: len(rise)] = frames[: len(rise)] * rise + under * (1 - rise)
            self._fading += len(rise)
        self.store(start, frames)
        # In case the next hop is late, the sound is carried on, mirrored and fading out.
        # The next hop overwrites this if it is in time, so the callback has nothing to decide.
        self.fetch(end - size, self._tail)
        self._tail *= self._fade_in
        self.store(end, self._tail[::-1])
        self._audible_until = end + size
