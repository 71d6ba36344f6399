"""Reads a file, a pipe or a network stream: some tracks decoded, and some as packets."""

from __future__ import annotations

import math
import warnings
from collections import deque
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

from hopline.errors import HoplineError, HoplineWarning
from hopline.graph.spec import Spec
from hopline.media import targets
from hopline.media.damage import Damage
from hopline.media.decoder import Decoder
from hopline.media.demuxer import Demuxer, is_cover
from hopline.media.formats import FORMATS, Format
from hopline.media.network import Network
from hopline.media.picture_decoder import PictureDecoder
from hopline.media.sound_decoder import SoundDecoder
from hopline.media.survey import Survey
from hopline.media.timeline import Timed, exact

_BLOCK_SECONDS = 2
_LEAD_IN_SECONDS = 0.15  # of the packets that a copy's decoder needs before the start
_UNNOTICED_SECONDS = 0.1  # that a part may begin without a picture


class MediaReader:
    """Say what is wanted with `decode_sound`, `decode_pictures`, `decode_aside` and `carried`.

    Then read `items`.
    """

    def __init__(
        self,
        target: str,
        is_live: bool = False,
        start: float = 0,
        network: Network | None = None,
        duration: float | None = None,
    ) -> None:
        """The caller stops after `duration`. Here, it only cuts what goes round the graph."""
        self.target, self.demuxer = target, Demuxer(target, network)
        self.name, self.close, self.duration = self.demuxer.name, self.demuxer.close, duration
        self._is_live = is_live or target == targets.PIPE
        self.path = Path(target) if self.demuxer.is_file else None
        """Of a plain file, which can be read again."""
        self.sound: SoundDecoder | None = None
        self.pictures: PictureDecoder | None = None
        self.aside: dict[str, Decoder] = {}
        """Those of the tracks that go round the graph, by the kind of their items."""
        self.is_whole = True
        """False once reading has met damage."""
        self.carried: set[int] = set()
        """The tracks whose packets are wanted as they are."""
        self._decoders: dict[int, Decoder] = {}
        self._early, self._skipped = list[tuple[int, Timed]](), deque[Timed]()
        container = self.demuxer.container
        self.seconds = self.demuxer.stated_seconds()
        in_tracks = container.streams.audio[:1] if container.format.name == "ogg" else ()
        self.tags = {k: v for x in (container, *in_tracks) for k, v in x.metadata.items()}
        self.start = Fraction(start).limit_denominator(10**6)
        if start:
            if self.seconds is not None and start >= self.seconds:
                self.close()
                raise HoplineError(
                    f"{self.name} ends at {self.seconds:.2f} s.\n"
                    "Give the start option an earlier time."
                )
            self.seconds = self.seconds and self.seconds - start
            # Sound alone is counted from its first sample, which is exact where stamps may not be.
            self.demuxer.begin_at(self.start, seeks=bool(self.tracks("video")))

    def tracks(self, kind: str) -> list[Any]:
        """Cover art is not video."""
        streams = self.demuxer.container.streams
        return [stream for stream in streams if stream.type == kind and not is_cover(stream)]

    def has_lossless_track(self) -> bool:
        tracks = [*self.tracks("audio"), *self.tracks("video")]
        return any(Decoder(x, self._survey(x)).is_lossless for x in tracks if x.codec_context)

    def is_turned(self, stream: Any) -> bool:
        """Only a file can tell before it is read."""
        if not self.path or stream.type != "video":
            return False
        return Survey(self.target, stream, 0, None).is_turned

    def is_stored_as(self, form: Format) -> bool:
        """A name tells .mov from .mp4, and .webm from .mkv, which FFmpeg reads alike."""
        if self.demuxer.is_network:
            return False
        named = FORMATS.get(Path(self.target).suffix.lower())
        name = self.demuxer.container.format.name
        read_as = ["adts"] if name == "aac" else name.split(",")  # as the muxers are called
        return form.container in read_as and (named is form or not named)

    def covers(self) -> list[tuple[str, bytes]]:
        """The type and content of each. They are the first packets of a file."""
        packets = (item.data for item in self._skipped if is_cover(item.data.stream))
        kinds = {b"\x89P": "image/png", b"GI": "image/gif", b"BM": "image/bmp", b"RI": "image/webp"}
        return [(kinds.get(bytes(x)[:2], "image/jpeg"), bytes(x)) for x in packets if x.size]

    def _chosen(self, kind: str, number: int | None) -> Any:
        tracks = self.tracks(kind)
        if not tracks:
            what = "sound" if kind == "audio" else "video"
            raise HoplineError(f"{self.name} has no {what}.\nGive a file that has some.")
        if number is not None and not 1 <= number <= len(tracks):
            raise HoplineError(
                f"{self.name} has no {kind} track {number}.\nChoose from 1 to {len(tracks)}."
            )
        best = self.demuxer.container.streams.best(kind)
        stream = tracks[number - 1] if number else best if best in tracks else tracks[0]
        if not stream.codec_context:
            raise HoplineError(f"PyAV cannot decode the {kind} in {self.name}.\nConvert it first.")
        return stream

    def _survey(self, stream: Any) -> Survey | None:
        if not self.path or self._is_live:
            return None
        return Survey(self.target, stream, float(self.start), self.duration)

    def decode_sound(self, track: int | None = None) -> Spec:
        keeps_time = bool(self.tracks("video")) or self.demuxer.is_network
        self.sound = self._sound_decoder(self._chosen("audio", track), keeps_time)
        if self.demuxer.is_damaged and self.sound.end == self.sound.start:
            raise self._nothing_to_decode("audio")  # though its header describes some
        return self._spec(self.sound)

    def decode_pictures(self, as_rgb: bool = False, keeps_depth: bool = True) -> Spec:
        self.pictures = self._picture_decoder(self._chosen("video", None), as_rgb, keeps_depth)
        return self._spec(self.pictures)

    def decode_aside(self, index: int) -> str:
        """Decodes a track that is to be encoded again as it is. Returns the kind of its items."""
        stream = self.demuxer.container.streams[index]
        decoder = self._decoders.get(index) or (
            self._sound_decoder(stream, keeps_time=True)
            if stream.type == "audio"
            else self._picture_decoder(stream, as_rgb=False, keeps_depth=True)
        )
        self._spec(decoder)
        if isinstance(decoder, PictureDecoder) and decoder is not self.pictures:
            decoder.spec = decoder.spec_in_planes or decoder.spec
        kind = f"{stream.type} {index}"
        self.aside[kind] = decoder
        return kind

    def _sound_decoder(self, stream: Any, keeps_time: bool) -> SoundDecoder:
        block = None if self._is_live else _BLOCK_SECONDS
        decoder = SoundDecoder(stream, self._survey(stream), block, keeps_time, -self.start)
        self._start(decoder)
        if not decoder.is_ready and stream.codec_context.sample_rate and not decoder.damage:
            decoder.describe(stream.codec_context)
        return decoder

    def _picture_decoder(self, stream: Any, as_rgb: bool, keeps_depth: bool) -> PictureDecoder:
        survey, is_live = self._survey(stream), self.demuxer.is_network
        decoder = PictureDecoder(stream, survey, as_rgb, keeps_depth, is_live, -self.start)
        self._start(decoder)
        return decoder

    def _start(self, decoder: Decoder) -> None:
        """Decodes up to the first frame. The other tracks' packets wait, still encoded."""
        index, waiting, self._skipped = decoder.stream.index, self._skipped, deque()
        self._decoders[index] = decoder
        while not decoder.is_ready:
            if (item := waiting.popleft() if waiting else next(self.demuxer.packets, None)) is None:
                break
            if item.data.stream.index != index:
                self._skipped.append(item)
                continue
            try:
                self._early += [(index, each) for each in (item, *decoder.decode(item.data))]
            except HoplineError as error:
                raise HoplineError(f"{self.name}: {error}") from None
        self._skipped += waiting

    def _spec(self, decoder: Decoder) -> Spec:
        if not decoder.is_ready:
            raise self._nothing_to_decode(decoder.stream.type)
        return decoder.spec

    def _nothing_to_decode(self, kind: str) -> HoplineError:
        fix = "It may be damaged."
        if not self.path and "mp4" in self.demuxer.container.format.name:
            fix = "Give the file by its name. A pipe cannot go back from an MP4's index at its end."
        return HoplineError(f"no {kind} in {self.name} can be decoded.\n{fix}")

    def items(self) -> Iterator[Timed]:
        for index, item in self._with_first_frames(self._all_items()):
            if item.kind == "packet":
                yield from self._packet_in_part(index, item)
                continue
            decoder = self._decoders[index]
            if self.start and item.seconds < 0:
                block = item.data[:, round(-item.seconds * decoder.spec.rate) :]
                if not block.size:
                    continue
                item = Timed("audio", block, Fraction(0))
            item = decoder.converted(item)
            if decoder in (self.sound, self.pictures):
                yield item
            if (kind := f"{item.kind} {index}") in self.aside:
                if item.kind == "audio" and self.duration is not None:
                    room = max(round((self.duration - item.seconds) * decoder.spec.rate), 0)
                    item = item._replace(data=item.data[:, :room])
                yield item._replace(kind=kind)

    def _with_first_frames(self, items: Iterator[tuple[int, Timed]]) -> Iterator[tuple[int, Timed]]:
        """Drops the frames before the start, but for one that stays on screen, as a slide does."""
        on_screen: dict[int, Timed] = {}
        for index, item in items:
            if item.kind == "video" and self.start and item.seconds < 0:
                on_screen[index] = item._replace(seconds=Fraction(0))
                continue
            held = on_screen.pop(index, None) if item.kind == "video" else None
            if held and item.seconds > _UNNOTICED_SECONDS:
                yield index, held
            yield index, item
        yield from on_screen.items()

    def _packet_in_part(self, index: int, item: Timed) -> Iterator[Timed]:
        """A subtitle that is on screen at either end of the part is shortened."""
        packet = item.data
        if index not in self.carried or not packet.size:
            return
        stream, tick = self.demuxer.container.streams[index], exact(packet.time_base)
        is_early = self.start and item.seconds < 0
        if stream.type == "subtitle" and tick and packet.pts is not None and packet.duration:
            first = 0 if is_early else packet.pts
            last = packet.pts + packet.duration
            last = last if self.duration is None else min(last, round(self.duration / tick))
            if last > first:
                packet.pts, packet.dts, packet.duration = first, first, last - first
                yield item._replace(seconds=first * tick)
        elif (
            not is_early
            or is_cover(stream)
            or (stream.type == "audio" and item.seconds > -_LEAD_IN_SECONDS)
        ):
            yield item

    def _all_items(self) -> Iterator[tuple[int, Timed]]:
        """Every packet, and what is decoded from it, with the number of its track."""
        early, self._early = self._early, []
        yield from early
        while (
            item := self._skipped.popleft() if self._skipped else next(self.demuxer.packets, None)
        ):
            if decoder := self._decoders.get(index := item.data.stream.index):
                decoder.note_splices(self.demuxer.splices)
                yield from ((index, each) for each in decoder.decode(item.data))
            yield index, item
        for index, decoder in self._decoders.items():
            yield from ((index, each) for each in decoder.flush())
        self.report_damage()

    def report_damage(self, until: float = math.inf) -> None:
        """`until` is where the caller stopped reading, if that was before the end."""
        damage = Damage(self.demuxer, self.path, self.start)
        for decoder in self._decoders.values():
            if problems := damage.problems(decoder, until):
                self.is_whole = False
                warnings.warn(f"{self.name} {', and '.join(problems)}", HoplineWarning, 2)
