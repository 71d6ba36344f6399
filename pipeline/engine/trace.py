"""A run's events, in the Trace Event format that Perfetto opens."""

from __future__ import annotations

from collections import deque
from typing import Any, NamedTuple

_MOST_EVENTS = 1_000_000


class _Event(NamedTuple):
    track: str
    name: str
    began: float
    seconds: float | None


class Trace:
    """Keeps the latest events. Any thread may add to it."""

    def __init__(self) -> None:
        self._events = deque[_Event](maxlen=_MOST_EVENTS)

    def add(self, track: str, name: str, began: float, seconds: float | None = None) -> None:
        """An event without `seconds` is a moment. Each track is shown as a thread."""
        self._events.append(_Event(track, name, began, seconds))

    def as_json(self) -> dict[str, Any]:
        events = self._events.copy()
        origin = min((event.began for event in events), default=0)
        tracks = dict.fromkeys(event.track for event in events)
        places = {track: {"pid": 1, "tid": number} for number, track in enumerate(tracks, 1)}
        written: list[dict[str, Any]] = [
            {"name": "thread_name", "ph": "M", "ts": 0, "args": {"name": track}, **place}
            for track, place in places.items()
        ]
        for track, name, began, seconds in events:
            event = {"name": name, "ts": _microseconds(began - origin), **places[track]}
            if seconds is None:
                written.append(event | {"ph": "i", "s": "t"})
            else:
                written.append(event | {"ph": "X", "dur": _microseconds(seconds)})
        return {"traceEvents": written, "displayTimeUnit": "ms"}


def _microseconds(seconds: float) -> float:
    return round(seconds * 1e6, 3)
