"""Packets from a file, a pipe or the network, on a timeline that starts at zero and never jumps."""

from __future__ import annotations

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import av

from hopline.errors import HoplineError, RunError
from hopline.media import targets
from hopline.media.containers import open_container
from hopline.media.network import Network, problem_of
from hopline.media.ogg import link_urls
from hopline.media.pipe import PipeReader
from hopline.media.receiver import Receiver, interruptibly
from hopline.media.timeline import Timed, exact

log = logging.getLogger("hopline")
_RUN_UP, _RUN_UP_FOR_SUBTITLES = 2, 15  # seconds
_BACKWARD, _FORWARD = Fraction(1, 2), 10  # seconds: a larger step in the stamps is a new start
_JOIN = Fraction(1, 10)  # seconds from the last packet before a new start to the first after it


def is_cover(stream: Any) -> bool:
    return bool(stream.disposition & av.stream.Disposition.attached_pic)


def _open_local(target: str, url: str) -> Any:
    # Names go to FFmpeg as plain files, and no playlist can lead it to another protocol.
    options = {"protocol_whitelist": "file,subfile" if url.startswith("subfile") else "file,pipe"}
    if target == targets.PIPE:
        if sys.stdin.isatty():
            raise HoplineError(
                "input='-' reads a pipe, but there is none.\nPipe audio in, or name a file."
            )
        options["probesize"] = "4096"  # so that a live pipe starts at once
    elif not (path := Path(target)).exists() or path.is_dir():
        problem = "is a folder" if path.is_dir() else "does not exist"
        fix = "Streams may be udp, tcp, rtp, rtsp, rtmp or srt." if targets.is_url(target) else ""
        raise HoplineError(
            f"{targets.shown(target)} {problem}.\n{fix or 'Give the path of a media file.'}"
        )
    try:
        return open_container(url, options=options)
    except av.FFmpegError as error:
        raise HoplineError(
            f"cannot decode {target}: {error.strerror}.\n"
            "Check that it is a whole audio or video file."
        ) from None


class Demuxer:
    """Opens a file, a pipe or a URL, and gives its packets with their times."""

    def __init__(self, target: str, network: Network | None = None) -> None:
        self._network = network = network or Network()
        self.name, self.is_network = targets.shown(target), bool(targets.scheme_of(target))
        self.is_file = target != targets.PIPE and not self.is_network and Path(target).is_file()
        self.stop, self.reconnections, self.is_damaged = threading.Event(), 0, False
        self._receiver = receiver = Receiver(target, network) if self.is_network else None
        self._target, self._later_links = target, list[str]()
        if receiver:
            self.container = receiver.connect(self.stop)
        else:
            first, *self._later_links = ["pipe:0"] if target == targets.PIPE else link_urls(target)
            self.container = interruptibly(lambda: _open_local(target, first))
        is_pipe = not self.is_network and not self.is_file
        self._stream_reader = PipeReader(self.container) if is_pipe else receiver
        self._origin = Fraction(self.container.start_time or 0, av.time_base)
        self._may_jump = (
            self.is_network or self.container.format.flags & av.format.Flags.ts_discont.value
        )
        self._streams: dict[int, tuple[Fraction, Fraction]] = {}  # origin, last time
        self._latest, self._heard_at, self._is_new = Fraction(0), time.monotonic(), False
        self.splices = 0
        """How often the stamps started afresh, as they do where streams were joined."""
        self.packets = self._read()

    def stated_seconds(self) -> float | None:
        lengths = [self.container.duration, *(link.duration for link in self._links())]
        return sum(filter(None, lengths)) / av.time_base or None

    def _links(self) -> Iterator[Any]:
        """Those of a chained Ogg file after its first, each open in its turn."""
        for url in self._later_links:
            try:
                link = _open_local(self._target, url)
            except HoplineError:
                self.is_damaged = True
                continue
            with link:
                yield link

    def _file_packets(self) -> Iterator[Any]:
        yield from self.container.demux()
        tracks = [(stream.index, stream.type) for stream in self.container.streams]
        for link in self._links():
            self._is_new = True
            self._streams.clear()
            yield from link.demux([x for x in link.streams if (x.index, x.type) in tracks])

    def begin_at(self, seconds: Fraction, seeks: bool) -> None:
        """Makes that time zero. Packets still start earlier: at a key frame, or at the first."""
        self._origin += seconds
        if not seeks or not self.is_file or self._later_links:
            return
        run_up = _RUN_UP_FOR_SUBTITLES if self.container.streams.subtitles else _RUN_UP
        while run_up < seconds:
            position = int((self._origin - run_up) * av.time_base)
            if self._finds_key_frames_in_time(position):
                self.container.seek(position)
                return
            run_up *= 4

    def _finds_key_frames_in_time(self, position: int) -> bool:
        """Whether, after a seek to there, each video track has a key frame by time zero.

        In MPEG-TS a seek lands between key frames, and in some formats it fails and spoils all
        further reading. So it is tried on a container of its own.
        """
        with (
            contextlib.suppress(av.FFmpegError),
            _open_local(self._target, f"file:{self._target}") as trial,
        ):
            waiting = {track.index for track in trial.streams.video if not is_cover(track)}
            trial.seek(position)
            for packet in trial.demux(*(trial.streams[index] for index in waiting)):
                if (stamp := packet.dts if packet.pts is None else packet.pts) is None:
                    continue
                is_late = stamp * exact(packet.time_base) > self._origin
                if is_late and packet.stream.index in waiting:
                    return False
                if packet.is_keyframe:
                    waiting.discard(packet.stream.index)
                if not waiting:
                    return True
        return False

    def _read(self) -> Iterator[Timed]:
        """A connection ends with an empty packet for each stream, which drains its decoder."""
        while True:
            try:
                reader = self._stream_reader
                for packet in reader.packets() if reader else self._file_packets():
                    yield Timed("packet", packet, self._retimed(packet))
            except (av.FFmpegError, OSError, IndexError) as error:
                self.is_damaged = not self.is_network
                if self.is_network and not self._network.reconnect:
                    raise RunError(
                        f"{self.name} stopped: {problem_of(error)}.\n"
                        "Pass reconnect=True to wait for it."
                    ) from None
            if not (
                self._receiver and self._network.reconnect and self._connect_again(self._receiver)
            ):
                return

    def _connect_again(self, receiver: Receiver) -> bool:
        log.info("%s is gone. Waiting for it.", self.name)
        kinds = [stream.type for stream in self.container.streams]
        self.container.close()
        with contextlib.suppress(HoplineError):  # raised only once the run has stopped
            self.container = receiver.connect(self.stop)
        if self.stop.is_set():
            return False
        if [stream.type for stream in self.container.streams] != kinds:
            raise RunError(f"{self.name} came back with other tracks.\nStart again.")
        log.info("%s is back.", self.name)
        self.reconnections, self._is_new = self.reconnections + 1, True
        self._streams.clear()
        return True

    def _retimed(self, packet: Any) -> Fraction:
        """Moves the packet's stamps onto the timeline, and returns its time there."""
        stamp = packet.pts if packet.dts is None else packet.dts
        if stamp is None or not (tick := exact(packet.time_base)):
            return self._latest
        own = stamp * tick
        origin, last = self._streams.get(packet.stream.index, (self._origin, None))
        jumped = last is not None and not -_BACKWARD <= own - origin - last <= _FORWARD
        if self._is_new or (jumped and self._may_jump and packet.stream.type != "subtitle"):
            # The first stream to jump finds the new origin, and the others follow it.
            if self._is_new or origin == self._origin:
                pause = time.monotonic() - self._heard_at if self.is_network else 0
                self._origin = own - self._latest - Fraction(round(pause * 1000), 1000) - _JOIN
            origin, self._is_new, self.splices = self._origin, False, self.splices + 1
        shift = round(origin / tick)
        packet.pts, packet.dts = (
            None if x is None else x - shift for x in (packet.pts, packet.dts)
        )
        self._streams[packet.stream.index] = (origin, own - origin)
        self._latest, self._heard_at = max(self._latest, own - origin), time.monotonic()
        return own - origin  # type: ignore[no-any-return]

    def close(self) -> None:
        (self._stream_reader or self.container).close()
