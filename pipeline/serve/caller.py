"""One client's stream: what waits to be stepped, and what waits to be sent."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from hopline.engine.feed import Feed
from hopline.serve import limits
from hopline.serve.deadlines import CLOCK_TOLERANCE, LEAD_SECONDS, Lateness
from hopline.serve.refusals import Refusal, unread_output

_KEPT_TIMES = 256


class Packet(NamedTuple):
    """Input as it came over the wire."""

    data: bytes | memoryview | None
    """None for a gap."""
    steps: int
    due: float | None
    """When it should have been read. None if it came faster than real time, and so can wait."""


class Setting(NamedTuple):
    """A new value for a live parameter, which waits its turn among the packets."""

    checked: dict[str, Any]


class Ending(NamedTuple):
    """Flushes the stream. If the server is the one that ends it, `refusal` says why."""

    refusal: Refusal | None = None


Item = Packet | Setting | Ending


class Caller:
    """What a connection and its batcher share. The first fills `inbox`, the other `outbox`."""

    def __init__(
        self, feed: Feed, wire_format: str, rate: float, wake: Callable[[Caller], None]
    ) -> None:
        self.feed, self.wire_format = feed, wire_format
        self._rate, self._wake = rate, wake
        self.inbox = deque[Item]()
        self.outbox = asyncio.Queue[Any]()
        """Bytes, dicts, steps of events, and at last an `Ending`."""
        self.unread_bytes = 0
        """About the memory that the outbox holds."""
        self.has_room = asyncio.Event()
        """Clear while the inbox is so full that the socket should not be read."""
        self.has_room.set()
        self.is_released = asyncio.Event()
        """Set once its slot is free again."""
        self.is_ending = self.is_dropped = False
        self.steps = 0
        """That have been taken from the inbox."""
        self._waiting_steps = 0
        self.hops = self.late_hops = 0
        self.lateness = Lateness()
        self.hop_times = deque[float](maxlen=_KEPT_TIMES)
        self.has_run_ahead = False
        """Whether it has ever sent more than a live source could have, as a file's sender does."""
        self._opened_at = time.monotonic()

    def put(self, item: Item) -> None:
        if self.is_ending:
            return
        self.inbox.append(item)
        self.is_ending = isinstance(item, Ending)
        if isinstance(item, Packet):
            self._waiting_steps += item.steps
            live_seconds = (time.monotonic() - self._opened_at) * CLOCK_TOLERANCE + LEAD_SECONDS
            self.has_run_ahead |= self.steps + self._waiting_steps > live_seconds * self._rate
        if self._waiting_steps > limits.WAITING_SECONDS * self._rate:
            self.has_room.clear()
        self._wake(self)

    @property
    def keeps_real_time(self) -> bool:
        """False while it sends faster than that."""
        packets = (item for item in self.inbox if isinstance(item, Packet))
        return next((packet.due is not None for packet in packets), True)

    def take(self, most_steps: int) -> list[Item]:
        """Any settings, then a run of packets. An ending comes alone."""
        taken: list[Item] = []
        steps = 0
        while self.inbox and steps < most_steps:
            item = self.inbox[0]
            if (steps and isinstance(item, Setting)) or (taken and isinstance(item, Ending)):
                break
            taken.append(self.inbox.popleft())
            steps += item.steps if isinstance(item, Packet) else 0
        self._waiting_steps -= steps
        self.steps += steps
        if self._waiting_steps <= limits.WAITING_SECONDS * self._rate:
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
            self.drop(unread_output())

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
