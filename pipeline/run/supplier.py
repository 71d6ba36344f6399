"""Brings a live run's camera, file or stream to its sound, its pictures and its recordings."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

from hopline.errors import RunError
from hopline.media import targets
from hopline.media.camera import Camera
from hopline.media.reader import MediaReader
from hopline.media.timeline import Timed
from hopline.run.pictures import Pictures
from hopline.run.recorder import Recorder
from hopline.run.sound_inputs import Inlet

log = logging.getLogger("hopline")
_READ_AHEAD_SECONDS = 1.0  # of a file, whose tracks lie in it that far apart
_MOST_SKIPPING_SECONDS = 0.5
_POLL_SECONDS = 0.005


def _skip_stale_frames(camera: Camera) -> None:
    """Those that piled up before the run began. Such a frame is there without any wait."""
    until = time.monotonic() + _MOST_SKIPPING_SECONDS
    while (asked := time.monotonic()) < until and camera.skip():
        if time.monotonic() - asked > 0.5 / camera.spec.rate:
            return


@dataclass
class Supplier:
    """The work of one source's thread. It has only the `sound` and `pictures` that it supplies."""

    sound: Inlet | None
    pictures: Pictures | None
    stopping: threading.Event
    duration: float

    def film(self, camera: Camera, clock: Callable[[], float], reconnect: bool) -> None:
        assert self.pictures
        # A sender can be kept waiting, but a real camera would drop frames that no one counts.
        can_wait = self.pictures.keeps_every_frame and targets.is_url(camera.name)
        if camera.is_live:
            _skip_stale_frames(camera)
        while not self.stopping.is_set():
            if (pixels := camera.read()) is None:
                self._wait_for(camera, reconnect)
                continue
            if (now := clock()) >= self.duration:
                break
            while can_wait and self.pictures.is_full() and not self.stopping.wait(_POLL_SECONDS):
                pass
            seconds = Fraction(round(max(now, 0) * 1e5), 10**5)
            self.pictures.offer(Timed("video", pixels, seconds, arrived=camera.arrived))
        self._end()

    def _wait_for(self, camera: Camera, reconnect: bool) -> None:
        if not reconnect:
            raise RunError(f"{camera.name} stopped.\nPass reconnect=True to wait for it.")
        log.info("%s is gone. Waiting for it.", camera.name)
        while not camera.open():
            if self.stopping.wait(0.3):
                return
        log.info("%s is back.", camera.name)

    def read(
        self,
        reader: MediaReader,
        playhead: Callable[[], float],
        passing: Mapping[str, Sequence[Recorder]],
        recorders: Sequence[Recorder],
    ) -> None:
        """`passing` has the recorders for each kind of item that goes round the graph."""
        is_played = self.pictures or (self.sound and self.sound.is_played)
        lead = _READ_AHEAD_SECONDS if is_played else 0.1
        kept = [recorder for recorder in recorders if not recorder.is_network]

        def must_wait(item: Timed) -> bool:
            needs_sound = bool(self.sound and self.sound.wants_more)
            if self.pictures and item.kind == "video" and self.pictures.is_full(needs_sound):
                return True
            if any(recorder.backlog > 1 / 4 for recorder in kept):
                return True
            # A speaker without sound stops the playhead, so reading must not wait for that.
            if reader.demuxer.is_network or needs_sound:
                return False
            return item.seconds > playhead() + lead

        for item in reader.items():
            while must_wait(item) and not self.stopping.wait(_POLL_SECONDS):
                pass
            if self.stopping.is_set() or item.seconds > self.duration + lead:
                break
            if item.seconds >= self.duration:
                continue
            if self.pictures and item.kind == "video":
                self.pictures.offer(item)
            elif self.sound and item.kind == "audio":
                self.sound.put(item.data)
            else:
                for recorder in passing[item.kind]:
                    recorder(item)
        self._end()

    def _end(self) -> None:
        if self.pictures:
            self.pictures.end()
        if self.sound:
            self.sound.end()
