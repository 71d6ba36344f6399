"""Writes a file, a pipe or a network stream: a graph's outputs, and the input's other tracks."""

from __future__ import annotations

import contextlib
import io
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import av

from hopline.errors import HoplineError, HoplineWarning, RunError
from hopline.graph.spec import Spec
from hopline.nodes.media import tags, targets
from hopline.nodes.media.containers import open_container
from hopline.nodes.media.encoders import PictureEncoder, SoundEncoder
from hopline.nodes.media.formats import Encoding, Format, format_of
from hopline.nodes.media.network import Network, cannot_open
from hopline.nodes.media.output_file import OutputFile
from hopline.nodes.media.reader import MediaReader, is_cover
from hopline.nodes.media.sender import Sender
from hopline.nodes.media.timeline import Timed

_FILE_OPTIONS = {"wav": {"rf64": "auto"}, "aiff": {"write_id3v2": "1"}}
# So that all but the last moment is on disk, in a form that plays without its ending.
_FRAGMENTS = {"movflags": "hybrid_fragmented+delay_moov", "frag_duration": "400000"}
_CLUSTERS = {"cluster_time_limit": "400"}
_RECORDING_OPTIONS = {
    "mp4": _FRAGMENTS,
    "mov": _FRAGMENTS,
    "matroska": _CLUSTERS,
    "webm": _CLUSTERS,
    "ogg": {"page_duration": "200000"},
}
_TRACK_TAGS = ("language", "title", "filename", "mimetype", "comment")


class Writer(Protocol):
    @property
    def file(self) -> OutputFile | None: ...

    def write(self, item: Timed) -> None: ...

    def finish(self) -> None:
        """Complete the output and give it its name."""

    def discard(self) -> None:
        """Leave nothing behind, unless its file is kept. Harmless after `finish`."""


@contextlib.contextmanager
def writing(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, av.FFmpegError) as error:
        raise RunError(f"cannot write {name}: {error.strerror}.") from error


def other_tracks(
    like: MediaReader, target: str, form: Format, encoding: Encoding, taken: Sequence[str]
) -> tuple[list[int], list[str]]:
    """The input's tracks that can be copied as they are, and the kinds to encode again.

    `taken` are the kinds that the graph reads.
    """
    streams = like.demuxer.container.streams
    copied = [s.index for s in streams if s.type == "video" and is_cover(s) and form.has_cover]
    recoded: list[str] = []
    if not form.own("video"):
        return copied, recoded
    used = [decoder.stream.index for decoder in (like.sound, like.pictures) if decoder]
    for stream in (s for s in streams if s.index not in used and not is_cover(s)):
        kind, context = stream.type, stream.codec_context
        if kind == "attachment" and form.container == "matroska":
            copied.append(stream.index)
        if kind not in ("audio", "video", "subtitle") or not form.own("audio"):
            continue
        codec = context.codec.canonical_name if context else "an unknown codec"
        is_asked = kind not in (*taken, *recoded, "subtitle") and (
            encoding.asks_for(kind)
            or (kind == "video" and bool(like.start))  # a copy needs a key frame
        )
        if context and form.can_copy(codec) and not is_asked:
            copied.append(stream.index)
        elif context and kind not in (*taken, *recoded, "subtitle"):
            recoded.append(kind)
            if not is_asked:
                message = f"{target} cannot hold {codec}, so the {kind} is encoded again"
                warnings.warn(message, HoplineWarning, stacklevel=2)
        else:
            message = f"{target} cannot hold the {kind} track in {codec}, so it is left out"
            warnings.warn(message, HoplineWarning, stacklevel=2)
    return copied, recoded


class MediaWriter:
    _container: Any = None
    _muxer: Any = None
    """What takes the packets: the container itself, or for a URL a `Sender`."""

    def __init__(
        self,
        target: str,
        specs: Mapping[str, Spec],
        force: bool = False,
        like: MediaReader | None = None,
        copied: Sequence[int] = (),
        encoding: Encoding | None = None,
        network: Network | None = None,
        live: bool = False,
    ) -> None:
        """`specs` has one for each kind to encode. `copied` are tracks of `like`."""
        self._name, form = targets.shown(target), format_of(target, "video" in specs)
        self._is_network, self._is_live = bool(targets.scheme_of(target)), live
        if target == targets.PIPE and sys.stdout.isatty():
            raise HoplineError("-o - would write media to the terminal.\nPipe it into a program.")
        is_file = target != targets.PIPE and not self._is_network
        self.file = OutputFile(target, force, live) if is_file else None
        self._encoders: dict[str, SoundEncoder | PictureEncoder] = {}
        self._copies: dict[int, Any] = {}
        self._last_stamps: dict[int, int] = {}
        network = network or Network()
        try:
            self._open(target, form, specs, network)
            self._add_tracks(form, specs, like, copied, encoding or Encoding())
            self._muxer.start_encoding()
        except BaseException as error:
            self.discard()
            if not isinstance(error, av.FFmpegError | ValueError | OSError):
                raise
            if self._is_network and isinstance(error, OSError):
                raise cannot_open(target, error, "receiver") from None
            what = " and ".join(map(str, specs.values()))
            raise HoplineError(
                f"cannot write {what} to {self._name}: {error}.\nWrite a .wav or a .mkv."
            ) from error

    def _open(self, target: str, form: Format, specs: Mapping[str, Spec], network: Network) -> None:
        url, options = (
            f"file:{self.file.partial}" if self.file else "pipe:1",
            {"flush_packets": "1"},
        )
        if self._is_network:
            self._container = open_container(io.BytesIO(), "w", format=form.container)
            self._muxer = Sender(target, self._container, network)
            return
        if self.file:
            options |= _FILE_OPTIONS.get(form.container, {})
            if self._is_live:
                options |= {"max_interleave_delta": "500000"}
                options |= _RECORDING_OPTIONS.get(form.container, {})
        if form.container in ("mp4", "mov") and "audio" in specs:
            options["movie_timescale"] = str(int(specs["audio"].rate))  # so the length is exact
            options |= {} if form.own("video") else {"brand": "M4A "}
        self._container = open_container(url, "w", format=form.container, container_options=options)
        self._muxer = self._container

    def _add_tracks(
        self,
        form: Format,
        specs: Mapping[str, Spec],
        like: MediaReader | None,
        copied: Sequence[int],
        encoding: Encoding,
    ) -> None:
        """In the input's order, so that a player picks the same ones."""
        container, name = self._container, self._name
        decoders = {"audio": like and like.sound, "video": like and like.pictures}
        originals = {kind: each.stream.index for kind, each in decoders.items() if each}
        places: list[tuple[int, str]] = [(originals.get(kind, -1), kind) for kind in specs]
        for index, kind in sorted(places + [(index, "") for index in copied]):
            original = like.demuxer.container.streams[index] if like and index >= 0 else None
            if kind == "audio":
                sound = like.sound if like else None
                codec = encoding.codec(kind, form, name, sound.codec if sound else "")
                self._encoders[kind] = SoundEncoder(
                    container, name, specs[kind], codec, encoding.bit_rate, sound
                )
            elif kind:
                codec, pictures = encoding.codec(kind, form, name), like.pictures if like else None
                self._encoders[kind] = PictureEncoder(
                    container,
                    name,
                    specs[kind],
                    codec,
                    encoding.quality,
                    pictures,
                    self._is_network or self._is_live,
                )
            else:
                self._copies[index] = container.add_stream_from_template(original, opaque=True)
            if original:
                stream = self._encoders[kind].stream if kind else self._copies[index]
                stream.disposition = original.disposition
                stream.metadata.update(
                    {k: v for k, v in original.metadata.items() if k in _TRACK_TAGS}
                )
        if like:
            tags.carry_over(like, container, form)

    def write(self, item: Timed) -> None:
        with writing(self._name):
            if item.kind != "packet":
                self._muxer.mux(self._encoders[item.kind].encode(item))
            elif stream := self._copies.get(item.data.stream_index):
                self._copy(item.data, stream)

    def _copy(self, original: Any, stream: Any) -> None:
        """Muxing changes a packet, and other outputs may want it too."""
        packet, last = av.Packet(bytes(original)), self._last_stamps.get(stream.index)
        packet.stream, packet.time_base = stream, original.time_base
        packet.pts, packet.dts, packet.duration = original.pts, original.dts, original.duration
        packet.is_keyframe = original.is_keyframe
        for side_data in original.iter_sidedata():
            packet.set_sidedata(side_data)
        if packet.dts is not None:
            if last is not None and packet.dts <= last:  # a muxer would refuse it
                packet.dts = last + 1
                packet.pts = max(packet.pts or 0, packet.dts)
            self._last_stamps[stream.index] = packet.dts
        self._muxer.mux(packet)

    def finish(self) -> None:
        with writing(self._name):
            for encoder in self._encoders.values():
                self._muxer.mux(encoder.flush())
            self._muxer.close()
            if self.file:
                self.file.commit()

    def discard(self) -> None:
        if self._muxer:
            with contextlib.suppress(OSError, av.FFmpegError):
                self._muxer.close()
        if self.file:
            self.file.discard()
