"""The inputs of sound of a live run: which of them is the master, and how the others follow."""

from __future__ import annotations

import threading
from collections.abc import Mapping

import numpy as np

from hopline.graph.spec import Spec
from hopline.live.follower import DeviceFollower, Follower
from hopline.live.rings import Capture
from hopline.live.session import Session
from hopline.media.devices import Microphone
from hopline.media.reader import MediaReader
from hopline.program.value import FLOAT, Array

Source = Microphone | MediaReader
NETWORK_SLACK = 0.3
_MOST_WAITING_SECONDS, _LEAST_WAITING_SECONDS = 4, 0.3  # of a file's or a stream's sound
_POLL_SECONDS = 0.05


def is_stream(source: Source) -> bool:
    return isinstance(source, MediaReader) and source.demuxer.is_network


def _rank_as_clock(source: Source) -> int:
    if isinstance(source, Microphone):
        return 1 if source.is_monitor else 0
    return 2 if is_stream(source) else 3


def master_of(sources: Mapping[str, Source]) -> str:
    """The port of the first microphone, or else of the first monitor, stream or file."""
    return min(sources, key=lambda port: _rank_as_clock(sources[port]))


def ring_for(source: Source, spec: Spec) -> Capture:
    return source.ring if isinstance(source, Microphone) else Capture(int(spec.rate), spec.channels)


def follower_for(source: Source, spec: Spec, master: Source, slack: float | None) -> Follower:
    """A device must have been running for a moment."""
    ring = ring_for(source, spec)
    if isinstance(source, Microphone):
        return DeviceFollower(ring, slack)
    if is_stream(source):
        return Follower(ring, refill=NETWORK_SLACK if slack is None else slack)
    return Follower(ring, is_waited_for=isinstance(master, MediaReader))


class Inlet:
    """Where a reader's thread puts the sound of one file or stream."""

    def __init__(self, session: Session, port: str, stopping: threading.Event) -> None:
        self._session, self._stop = session, stopping
        self._follower = session.followers.get(port)
        self._ring = self._follower.capture if self._follower else session.capture
        self.is_played = bool(session.speaker or self._follower)
        """Whether something else than its reader sets its pace."""

    @property
    def _waiting_seconds(self) -> float:
        read = self._follower.position if self._follower else self._session.consumed
        return (self._ring.position - read) / self._ring.rate

    @property
    def wants_more(self) -> bool:
        return self.is_played and self._waiting_seconds < _LEAST_WAITING_SECONDS

    def put(self, block: Array) -> None:
        while self._waiting_seconds > _MOST_WAITING_SECONDS and not self._session.is_done:
            if self._stop.wait(_POLL_SECONDS):
                return
        self._ring.write(block.T)

    def end(self) -> None:
        if self._follower:
            self._follower.has_ended = True
        else:
            self._last_as_long_as_other_files()
            self._session.end_at(self._ring.position)

    def _last_as_long_as_other_files(self) -> None:
        """The master goes on as silence, as a shorter input does in a run on files."""
        session, ring = self._session, self._ring
        files = [each for each in session.followers.values() if each.is_waited_for]
        while files and not self._stop.is_set() and not session.is_done:
            have_ended = all(each.has_ended for each in files)
            longest = max(each.capture.position / each.capture.rate for each in files)
            if (missing := round(longest * ring.rate) - ring.position) > 0:
                self.put(np.zeros((ring.channels, min(missing, ring.rate)), FLOAT))
            elif have_ended:
                return
            else:
                self._stop.wait(_POLL_SECONDS)
