"""Writes a file, a pipe or a network stream: a graph's outputs, and the input's other tracks."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import os
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, Protocol

import av

from hopline.errors import HoplineError, RunError
from hopline.graph.spec import Spec
from hopline.media import exact_length, pixel_shape, targets
from hopline.media.codec_trial import CodecTrial
from hopline.media.containers import open_container
from hopline.media.decoder import Decoder
from hopline.media.formats import FORMATS, Destination, Encoding, format_of
from hopline.media.network import Network, cannot_open
from hopline.media.output_file import OutputFile
from hopline.media.picture_encoder import PictureEncoder
from hopline.media.reader import MediaReader
from hopline.media.sender import Sender
from hopline.media.sound_encoder import SoundEncoder
from hopline.media.tags import Tags
from hopline.media.timeline import Timed, exact
from hopline.media.tracks import SubtitleConverter, TrackCopier, carrier_for

_MATROSKA = ("matroska", "webm")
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


class Writer(Protocol):
    """What a run needs of any output: media, arrays, tokens or events."""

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


@contextlib.contextmanager
def _keeping_priority() -> Iterator[None]:
    """Under root, SVT-AV1 gives the thread that opens it the highest real-time priority.

    Every later thread and process would inherit that, and could starve the machine.
    """
    if sys.platform != "linux":
        yield
        return
    policy, parameters = os.sched_getscheduler(0), os.sched_getparam(0)
    try:
        yield
    finally:
        if os.sched_getscheduler(0) != policy:
            os.sched_setscheduler(0, policy, parameters)


def destination(
    target: str,
    kinds: Collection[str],
    encoding: Encoding | None = None,
    like: MediaReader | None = None,
    is_live: bool = False,
) -> Destination:
    """For an output of these kinds of track. `like` is the input that it takes after."""
    form, is_network = format_of(target, "video" in kinds), bool(targets.scheme_of(target))
    is_like_input = bool(like and not is_network and like.is_stored_as(form))
    return Destination(target, form, encoding or Encoding(), is_like_input, is_live or is_network)


def _is_readable(path: Path) -> bool:
    try:
        with open_container(f"file:{path}") as file:
            return bool(file.streams.audio or file.streams.video)
    except av.FFmpegError:
        return False


class MediaWriter:
    """Encodes sound and pictures into one container, and copies other tracks beside them."""

    _container: Any = None
    codec_trial: CodecTrial | None = None
    """Only where the graph's sound goes through a lossy codec."""
    _muxer: Any = None
    """What takes the packets: the container itself, or for a URL a `Sender`."""

    def __init__(
        self,
        to: Destination,
        specs: Mapping[str, Spec],
        force: bool = False,
        *,
        like: MediaReader | None = None,
        copied: Sequence[int] = (),
        unchanged: Collection[str] = (),
        network: Network | None = None,
    ) -> None:
        """`specs` has one for each kind of item to encode. `copied` are tracks of `like`.

        `unchanged` are the kinds that the graph gives just as it got them from `like`.
        """
        self._to, target = to, to.target
        if target == targets.PIPE and sys.stdout.isatty():
            raise HoplineError(
                "output='-' would write media to the terminal.\nPipe it into a program."
            )
        is_file = target != targets.PIPE and not to.is_network
        self._like, self._unchanged = like, {*unchanged, *(like.aside if like else ())}
        self._tags = Tags(like, to, specs, unchanged, copied) if like else None
        self.file = OutputFile(target, force, to.is_live) if is_file else None
        self._encoders: dict[str, SoundEncoder | PictureEncoder] = {}
        self._carriers: dict[int, TrackCopier | SubtitleConverter] = {}
        self._aspects: dict[int, Fraction] = {}  # of the tracks whose pixels are not square
        self._is_empty, self._muxed_bytes = True, 0
        try:
            self._open(specs, network or Network())
            with _keeping_priority():
                self._add_tracks(specs, copied)
                self._muxer.start_encoding()
        except BaseException as error:
            self.discard()
            if not isinstance(error, av.FFmpegError | ValueError | OSError):
                raise
            if to.is_network and isinstance(error, OSError):
                raise cannot_open(target, error, "receiver") from None
            what = " and ".join(map(str, specs.values()))
            raise HoplineError(
                f"cannot write {what} to {to.name}: {error}.\nWrite a .wav or a .mkv."
            ) from error

    def _open(self, specs: Mapping[str, Spec], network: Network) -> None:
        form = self._to.form
        if self._to.is_network:
            self._container = open_container(io.BytesIO(), "w", format=form.container)
            self._muxer = Sender(self._to.target, self._container, network)
            return
        # Without `unofficial`, Y4M refuses deep video, and MP4 drops a copy's Dolby Vision.
        options = {"flush_packets": "1", "strict": "unofficial"}
        options |= self._tags.muxer_options if self._tags else {}
        if self.file:
            options |= _FILE_OPTIONS.get(form.container, {})
            if self._to.is_live:
                options |= {"max_interleave_delta": "500000"}
                options |= _RECORDING_OPTIONS.get(form.container, {})
        if form.container in ("mp4", "mov") and "audio" in specs:
            options["movie_timescale"] = str(int(specs["audio"].rate))  # so the length is exact
            options |= {} if form.own("video") else {"brand": "M4A "}
        url = f"file:{self.file.partial}" if self.file else "pipe:1"
        self._container = open_container(url, "w", format=form.container, container_options=options)
        self._muxer = self._container

    def _add_tracks(self, specs: Mapping[str, Spec], copied: Sequence[int]) -> None:
        """In the input's order, so that a player picks the same ones."""
        like = self._like
        decoders: dict[str, Any] = {"audio": like.sound, "video": like.pictures} if like else {}
        decoders |= like.aside if like else {}
        originals = {kind: each.stream.index for kind, each in decoders.items() if each}
        places: list[tuple[int, str]] = [(originals.get(kind, -1), kind) for kind in specs]
        places += [(index, "") for index in copied]  # a copy has no kind of item
        for index, kind in sorted(places):
            original: Any = like.demuxer.container.streams[index] if like and index >= 0 else None
            if kind:
                stream = self._add_encoder(kind, specs[kind], decoders.get(kind))
                aspect: Fraction | None = specs[kind].pixel_aspect
            else:
                is_cut = bool(like and like.start)
                self._carriers[index] = carrier_for(self._container, original, self._to, is_cut)
                stream = self._carriers[index].stream
                aspect = exact(original.sample_aspect_ratio) if stream.type == "video" else None
            if original and self._tags:
                is_changed = bool(kind) and kind not in self._unchanged
                stream.disposition = original.disposition
                stream.metadata.update(self._tags.of_track(original, is_changed))
            if aspect and aspect != 1 and self.file:
                self._make_room_for_shape(stream, aspect)
        if self._tags:
            self._tags.put_in_header(self._container)

    def _add_encoder(self, kind: str, spec: Spec, like: Any) -> Any:
        to = self._to
        if like and self._keeps_codec_in_another_format(kind, like):
            to = dataclasses.replace(to, is_like_input=True)
        if spec.kind == "audio":
            self._encoders[kind] = encoder = SoundEncoder(self._container, to, spec, like)
            if kind == "audio" and encoder.is_lossy:
                self.codec_trial = CodecTrial(to, spec, like)
        else:
            is_unchanged = kind in self._unchanged
            if is_unchanged:  # it has gone round the graph, and still has its noise
                to = dataclasses.replace(to, is_denoised=False)
            self._encoders[kind] = PictureEncoder(self._container, to, spec, like, is_unchanged)
        return self._encoders[kind].stream

    def _keeps_codec_in_another_format(self, kind: str, track: Decoder) -> bool:
        """A track that goes round the graph stays as near to a copy as it can.

        And for lossless tracks, Matroska stands in for the formats that we cannot write.
        """
        like, form = self._like, self._to.form
        if not like or like.demuxer.is_network or self._to.is_network:
            return False
        if kind in like.aside and form.can_copy(track.codec):
            return True
        has_no_own_format = not any(map(like.is_stored_as, FORMATS.values()))
        stands_in = form.container == "matroska" and (kind in like.aside or has_no_own_format)
        return stands_in and track.is_lossless

    def _make_room_for_shape(self, stream: Any, aspect: Fraction) -> None:
        tracks = [each.index for each in self._container.streams if each.type != "attachment"]
        self._aspects[tracks.index(stream.index)] = aspect
        if self._to.form.container in _MATROSKA:
            stream.metadata["title"] = stream.metadata.get("title", "") + pixel_shape.ROOM
            self._container.container_options["write_crc32"] = "0"

    def write(self, item: Timed) -> None:
        self._is_empty = False
        with writing(self._to.name):
            if item.kind != "packet":
                self._mux(self._encoders[item.kind].encode(item))
            elif carrier := self._carriers.get(item.data.stream_index):
                self._mux(carrier.convert(item.data))

    def _mux(self, packets: list[Any]) -> None:
        self._muxed_bytes += sum(packet.size for packet in packets)
        self._muxer.mux(packets)

    def finish(self) -> None:
        with writing(self._to.name):
            for encoder in self._encoders.values():
                self._mux(encoder.flush())
            self._muxer.close()
            if self.file:
                self._complete(self.file.partial)
                self.file.commit()

    def _complete(self, path: Path) -> None:
        """Adds what FFmpeg cannot be made to write."""
        if self._is_empty and not _is_readable(path):
            if self._to.is_live:
                return
            raise HoplineError(
                f"there is nothing to write, and {self._to.name} cannot be empty.\n"
                "Give an input that is not empty, or write sound to a .wav or a .flac."
            )
        if self._to.form.container == "w64":
            exact_length.state_wave64_length(path, self._muxed_bytes)
        if self._tags:
            self._tags.append_the_rest(path)
        if self._aspects and self._to.form.container in _MATROSKA:
            pixel_shape.set_in_matroska(path, self._aspects)
        elif self._aspects and self._to.form.container == "yuv4mpegpipe":
            pixel_shape.set_in_y4m(path, self._aspects[0])

    def discard(self) -> None:
        if self._muxer:
            with contextlib.suppress(OSError, av.FFmpegError):
                self._muxer.close()
        if self.file:
            self.file.discard()
