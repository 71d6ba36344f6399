"""Works out when each packet of a stream was due, which is where a hop's time is counted from.

That is usually when the server read it. But while the event loop stands still, or the graph is so
far behind that the socket is left unread, packets wait there, and their lateness is the server's.
A client's own pauses are not.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable

LEAD_SECONDS, CLOCK_TOLERANCE = 0.5, 1.02
"""A live source may be this far ahead of real time, and its clock this much faster than ours."""
_TICK_SECONDS, _STALL_SECONDS = 0.005, 0.02
# Packets that waited are read back to back. Once the waits between them add up to more than this
# share of their own length, and then some seconds, they are coming at the client's pace again.
_BACKLOG_PACE, _BACKLOG_SLACK_SECONDS = 0.75, 0.05
_RECOVERED_SECONDS, _BEHIND_SECONDS = 1, 3


class Stalls:
    """Knows the last time that the event loop stood still, and so read no socket."""

    def __init__(self) -> None:
        self.began = self.ended = -math.inf
        self.seconds = 0.0
        """Of all stalls so far."""
        self._seen_at = math.inf
        self._is_watching = False

    def look(self, now: float) -> None:
        """Says that the loop is running now. A long time since the last look was a stall."""
        if now - self._seen_at > _STALL_SECONDS:
            if self._seen_at - self.ended > _STALL_SECONDS:  # otherwise the last one goes on
                self.began = self._seen_at
            self.ended = now
            self.seconds += now - self._seen_at
        self._seen_at = now

    def watch_while(self, is_needed: Callable[[], bool]) -> None:
        def tick() -> None:
            self._is_watching = is_needed()
            if self._is_watching:
                self.look(time.monotonic())
                asyncio.get_running_loop().call_later(_TICK_SECONDS, tick)
            else:
                self._seen_at = math.inf

        if not self._is_watching:
            tick()


class StreamClock:
    """Follows one stream's packets, in the order in which they are read."""

    def __init__(self, stalls: Stalls, now: float) -> None:
        self._stalls = stalls
        self._read_at = self._due = now  # of the last message
        self._listening_since = now
        self._stalled = stalls.seconds  # as it stood at that time
        self._waited = 0.0  # for messages, beyond what a backlog would take
        self._lead, self._lead_at = 0.0, now
        self._is_live = True

    def resume(self, now: float) -> None:
        """Says that the socket was left unread from the last message until `now`."""
        if self._is_live:  # a sender that runs ahead is slowed on purpose
            self._stalls.look(now)
            self._listening_since, self._stalled = now, self._stalls.seconds

    def due(self, now: float, seconds: float) -> float:
        """When a message was due that holds `seconds` of the signal, and is read `now`."""
        stalls = self._stalls
        stalls.look(now)
        waited = now - self._listening_since - (stalls.seconds - self._stalled)
        was_left_unread = self._listening_since > self._read_at and waited < _STALL_SECONDS
        self._waited = max(self._waited + waited - _BACKLOG_PACE * seconds, 0)
        follows_on = self._due + seconds
        if self._due < self._read_at and self._waited < _BACKLOG_SLACK_SECONDS:
            due = follows_on
        elif was_left_unread:
            due, self._waited = follows_on, 0
        elif stalls.ended > max(self._read_at, now - _STALL_SECONDS):
            # The client may have paused before the stall, so it is not taken to be due earlier.
            due, self._waited = max(follows_on, stalls.began), 0
        else:
            due = now
        self._read_at = self._listening_since = now
        self._due, self._stalled = min(due, now), stalls.seconds
        return self._due

    def keeps_real_time(self, due: float, seconds: float) -> bool:
        """False for a packet that came sooner than any live source could have sent it."""
        passed = (due - self._lead_at) * CLOCK_TOLERANCE
        lead = max(self._lead - passed, 0)
        self._lead, self._lead_at = min(lead + seconds, LEAD_SECONDS + seconds), due
        self._is_live = lead < LEAD_SECONDS
        return self._is_live


class Lateness:
    """Tells a stream that keeps getting late hops from one that was held up once."""

    def __init__(self) -> None:
        self._first_at = self._last_at = -math.inf

    def note_late_hop(self, now: float) -> None:
        if now - self._last_at > _RECOVERED_SECONDS:
            self._first_at = now
        self._last_at = now

    def is_lasting(self, now: float) -> bool:
        has_recovered = now - self._last_at > _RECOVERED_SECONDS
        return not has_recovered and self._last_at - self._first_at >= _BEHIND_SECONDS
