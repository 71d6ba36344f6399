"""One client's stream: what waits to be stepped, and what waits to be sent."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from hopline.engine.feed import Feed
from hopline.serve import limits
from hopline.serve.limits import Refusal

_CREDIT_SECONDS, _CLOCK_TOLERANCE = 0.5, 1.02
_KEPT_TIMES = 256


class Packet(NamedTuple):
    """Input as it came over the wire."""

    data: bytes | memoryview | None
    """None for a gap."""
    steps: int
    arrived: float


class Setting(NamedTuple):
    """A new value for a live parameter, which waits its turn among the packets."""

    checked: dict[str, Any]


class Ending(NamedTuple):
    """Flushes the stream. If the server is the one that ends it, `refusal` says why."""

    refusal: Refusal | None = None


class Caller:
    """What a connection and its batcher share. The first fills `inbox`, the other `outbox`."""

    def __init__(
        self, feed: Feed, wire_format: str, rate: float, wake: Callable[[Caller], None]
    ) -> None:
        self.feed, self.wire_format, self._rate, self._wake = feed, wire_format, rate, wake
        self.inbox = deque[Packet | Setting | Ending]()
        self.outbox = asyncio.Queue[Any]()
        """Bytes, dicts, steps of events, and at last an `Ending`."""
        self.has_room, self.is_released = asyncio.Event(), asyncio.Event()
        self.has_room.set()
        self.is_ending = self.is_dropped = False
        self.steps = self.hops = self.late_hops = self._waiting = self.unread_bytes = 0
        self.hop_times = deque[float](maxlen=_KEPT_TIMES)
        self.has_run_ahead = False
        """Whether it has ever sent more than a live source could have, as a file's sender does."""
        self._opened_at = time.monotonic()
        # The seconds of input that may still step as if they came in real time.
        self._credit, self._credited_at = _CREDIT_SECONDS, self._opened_at

    def put(self, item: Packet | Setting | Ending) -> None:
        if self.is_ending:
            return
        self.inbox.append(item)
        self.is_ending = isinstance(item, Ending)
        if isinstance(item, Packet):
            self._waiting += item.steps
            live_seconds = (item.arrived - self._opened_at) * _CLOCK_TOLERANCE + _CREDIT_SECONDS
            self.has_run_ahead |= self.steps + self._waiting > live_seconds * self._rate
        if self._waiting > limits.WAITING_SECONDS * self._rate:
            self.has_room.clear()
        self._wake(self)

    def is_on_time(self, now: float) -> bool:
        """False while it sends faster than real time."""
        earned = (now - self._credited_at) * _CLOCK_TOLERANCE
        self._credit, self._credited_at = min(self._credit + earned, _CREDIT_SECONDS), now
        return self._credit > 0

    def take(self, most_steps: int) -> list[Packet | Setting | Ending]:
        """Any settings, then a run of packets. An ending comes alone."""
        taken: list[Packet | Setting | Ending] = []
        steps = 0
        while self.inbox and steps < most_steps:
            item = self.inbox[0]
            if (steps and isinstance(item, Setting)) or (taken and isinstance(item, Ending)):
                break
            taken.append(self.inbox.popleft())
            steps += item.steps if isinstance(item, Packet) else 0
        self._waiting -= steps
        self.steps += steps
        self._credit = max(self._credit - steps / self._rate, -_CREDIT_SECONDS)
        if self._waiting <= limits.WAITING_SECONDS * self._rate:
            self.has_room.set()
        return taken

    def send(self, message: Any) -> None:
        if self.is_dropped:
            return
        self.outbox.put_nowait(message)
        self.unread_bytes += self.weight(message)
        if self.unread_bytes > limits.UNREAD_BYTES:
            while not self.outbox.empty():
                self.outbox.get_nowait()
            self.drop(limits.backlog())

    @staticmethod
    def weight(message: Any) -> int:
        """About the memory that it holds."""
        return len(message) + 64 if isinstance(message, bytes) else 1024

    def drop(self, refusal: Refusal | None = None) -> None:
        """Gives the slot up without a flush."""
        if not self.is_dropped:
            self.is_dropped = self.is_ending = True
            self.inbox.clear()
            self.outbox.put_nowait(Ending(refusal))
            self.has_room.set()
            self._wake(self)
