"""Tags, chapters, markers and cover art, from an input to an output."""

from __future__ import annotations

import base64
import io
import math
import re
import struct
from collections.abc import Collection, Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

from hopline.graph.spec import Spec
from hopline.media import chunks, mp4_tags, timecode
from hopline.media.containers import open_container
from hopline.media.formats import Destination
from hopline.media.reader import MediaReader
from hopline.media.timeline import clock, exact

# These describe how the input was stored, and the output's muxer writes its own.
_OF_THE_OLD_FILE = re.compile(
    r"encoder|major_brand|minor_version|compatible_brands|vendor_id|itunsmpb|gapless_playback"
    r"|(duration|bps|number_of_\w+|_statistics_\w+)(-\w+)?|waveformatextensible_channel_mask"
    r"|alpha_mode|rotate|tlen",
    re.IGNORECASE,
)
_MEASURED_FROM_THE_SOUND = re.compile(
    r"replaygain_\w+|r128_\w+|mp3gain_\w+|itunnorm|acoustid.fingerprint|(track|album)_(gain|peak)",
    re.IGNORECASE,
)
# From FFmpeg 9 on, the notes that iTunes puts in ID3 comments come under a longer name.
_ITUNES_COMMENT = re.compile(r"^comment-(iTun\w+)-\w*$")
_PLACE = re.compile(r"location|gps|xyz|latitude|longitude|xmp", re.IGNORECASE)
_PICTURE = re.compile(r"picture|cover.?art|thumbnail|preview|id3v2_priv", re.IGNORECASE)
# Bytes that are not UTF-8 arrive as surrogates. Old Western taggers wrote Windows-1252.
_FROM_WINDOWS_1252 = {
    0xDC00 + byte: bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in range(128, 256)
}
_FRONT_COVER = 3
_MILLISECOND = Fraction(1, 1000)


class _Chapter(NamedTuple):
    start: Fraction
    end: Fraction
    tags: dict[str, str]


def _picture_block(mime: str, picture: bytes) -> str:
    head = struct.pack(">II", _FRONT_COVER, len(mime)) + mime.encode()
    return base64.b64encode(head + bytes(20) + struct.pack(">I", len(picture)) + picture).decode()


def _id3_tag(tags: Mapping[str, str]) -> bytes:
    """An MP3 without any sound is only its tag."""
    file = io.BytesIO()
    with open_container(file, "w", format="mp3", options={"write_xing": "0"}) as empty:
        empty.add_stream("libmp3lame")
        empty.metadata.update(tags)
        empty.start_encoding()
    return file.getvalue()


class Tags:
    """What is still true of the input's, for one output."""

    def __init__(
        self,
        like: MediaReader,
        to: Destination,
        specs: Mapping[str, Spec],
        unchanged: Collection[str],
        copied: Collection[int],
    ) -> None:
        """`specs` are the encoded tracks', of which the graph changed all but `unchanged`."""
        self._like, self._to, self._container = like, to, to.form.container
        self._chunks = chunks.Chunks(like.path)
        self._is_part = bool(like.start) or like.duration is not None
        self._frame_rate = next((x.rate for x in specs.values() if x.kind == "video"), None)
        filmed = {track.index for track in like.tracks("video")}
        is_only_the_sound = filmed and not self._frame_rate and filmed.isdisjoint(copied)
        # People share sound, and publish streams, without a thought of where it was filmed.
        self._hides_place = to.is_network or is_only_the_sound or to.hides_room
        contexts = (track.codec_context for track in like.tracks("audio"))
        rate = next((each.sample_rate for each in contexts if each and each.sample_rate), 1)
        new_rate = int(specs["audio"].rate) if "audio" in specs else rate
        self._retiming = chunks.Retiming(like.start, rate, new_rate)
        self._of_file = self._still_true(like.tags, "audio" in specs and "audio" not in unchanged)
        for track in like.tracks("video")[:1]:  # QuickTime keeps it with the picture
            own = self._still_true(track.metadata, False)
            self._of_file |= {"timecode": own["timecode"]} if "timecode" in own else {}
        if self._container == "wav" and "time_reference" in self._of_file:
            self._of_file |= self._chunks.broadcast_tags()
        self._chapters = self._chapters_in_part()

    @property
    def muxer_options(self) -> dict[str, str]:
        is_broadcast = self._container == "wav" and "time_reference" in self._of_file
        return {"write_bext": "1"} if is_broadcast else {}

    def _text(self, text: str) -> str:
        """A WAV's tags have no stated encoding, so from WAV to WAV their bytes stay as they are."""
        is_as_stored = self._container == "wav" and self._to.is_like_input
        return text if is_as_stored else text.translate(_FROM_WINDOWS_1252)

    def _still_true(self, tags: Mapping[str, str], is_changed: bool) -> dict[str, str]:
        kept = {}
        for name, value in tags.items():
            key = _ITUNES_COMMENT.sub(r"\1", name)
            is_stale = (is_changed or self._is_part) and _MEASURED_FROM_THE_SOUND.fullmatch(key)
            is_private = self._hides_place and _PLACE.search(key)
            may_show_room = self._to.hides_room and _PICTURE.search(key)
            if is_stale or is_private or may_show_room or _OF_THE_OLD_FILE.fullmatch(key):
                continue
            if key.lower() == "time_reference" and re.fullmatch(r"\d{1,19}", value):
                key, value = key.lower(), str(self._retiming.time_of_day(int(value)))
            elif key.lower() == "timecode":
                key, value = key.lower(), self._moved_timecode(value)
            kept[self._text(key)] = self._text(value)
        return kept

    def _moved_timecode(self, value: str) -> str:
        tracks = self._like.tracks("video")
        rate = tracks and (exact(tracks[0].average_rate) or exact(tracks[0].guessed_rate))
        if not rate:
            return value
        is_same = not self._frame_rate or round(self._frame_rate) == round(rate)
        new_rate = rate if is_same else self._frame_rate
        return timecode.moved(value, self._like.start, rate, new_rate or rate)

    def _chapters_in_part(self) -> list[_Chapter]:
        """A marker is a chapter of no length."""
        found = [
            _Chapter(
                Fraction(marker.sample, self._retiming.rate),
                Fraction(marker.sample + marker.length, self._retiming.rate),
                {"title": marker.title},
            )
            for marker in self._chunks.markers()
        ]
        for chapter in self._like.demuxer.container.chapters() if not found else ():
            tick = exact(chapter["time_base"]) or _MILLISECOND
            found.append(
                _Chapter(chapter["start"] * tick, chapter["end"] * tick, chapter["metadata"])
            )
        first, duration = self._like.start, self._like.duration
        last = math.inf if duration is None else first + Fraction(duration)
        return [
            _Chapter(
                max(start, first) - first,
                Fraction(min(end, last)) - first,
                {key: self._text(value) for key, value in tags.items()},
            )
            for start, end, tags in found
            if start < last and (end > first or start >= first)
        ]

    def of_track(self, original: Any, is_changed: bool) -> dict[str, str]:
        if self._like.demuxer.container.format.name == "ogg":  # there, they are the file's tags
            return {
                k: self._text(x) for k, x in original.metadata.items() if k.lower() == "language"
            }
        tags = self._still_true(original.metadata, is_changed)
        if self._container not in ("mp4", "mov"):
            tags.pop("handler_name", None)
        return tags

    def put_in_header(self, container: Any) -> None:
        """Where a cover is a track, it is copied as one instead."""
        container.metadata.update(self._of_file)
        if self._container in ("flac", "ogg"):
            for number, chapter in enumerate(self._chapters):
                container.metadata[f"CHAPTER{number:03}"] = clock(float(chapter.start), ".")
                container.metadata[f"CHAPTER{number:03}NAME"] = chapter.tags.get("title", "")
        else:
            container.set_chapters(self._chapters_for_ffmpeg())
        covers = [] if self._to.hides_room else self._like.covers()
        for number, (mime, picture) in enumerate(covers):
            if self._container == "matroska":
                container.add_attachment(f"cover{number or ''}.{mime[6:]}", mime, picture)
            elif self._container == "ogg" and not number:
                container.metadata["METADATA_BLOCK_PICTURE"] = _picture_block(mime, picture)

    def _chapters_for_ffmpeg(self) -> list[dict[str, Any]]:
        """A marker lasts until the next one, as a chapter does."""
        chapters = self._chapters
        if chapters and chapters[0].start and self._container in ("mp4", "mov"):
            # Their chapters follow one another from zero, so a first one would be moved there.
            chapters = [_Chapter(Fraction(0), chapters[0].start, {"title": ""}), *chapters]
        ends = [*(chapter.start for chapter in chapters[1:]), self._like.seconds or 0]
        return [
            {
                "id": number,
                "start": round(start / _MILLISECOND),
                "end": round((end if end > start else max(following, start)) / _MILLISECOND),
                "time_base": _MILLISECOND,
                "metadata": tags,
            }
            for number, ((start, end, tags), following) in enumerate(
                zip(chapters, ends, strict=False), 1
            )
        ]

    def append_the_rest(self, path: Path) -> None:
        """To the finished file: what its format has a place for, and FFmpeg does not write."""
        if self._container in ("wav", "aiff") and (extra := self._extra_chunks()):
            chunks.append(path, extra)
        elif self._container in ("mp4", "mov") and self._of_file:
            with open_container(f"file:{path}") as written:
                present = {key.lower() for key in (*written.metadata, "timecode")}
            if missing := {k: x for k, x in self._of_file.items() if k.lower() not in present}:
                mp4_tags.append(path, missing)

    def _extra_chunks(self) -> bytes:
        rate, is_from_markers = self._retiming.new_rate, bool(self._chunks.markers())
        markers = [
            chunks.Marker(
                round(start * rate),
                tags.get("title", ""),
                round((end - start) * rate) if is_from_markers else 0,
            )
            for start, end, tags in self._chapters
        ]
        extra = chunks.marker_chunks(self._container, markers)
        if self._container == "wav" and self._to.is_like_input:
            length = math.inf if self._like.duration is None else self._like.duration * rate
            extra += self._chunks.for_wav(self._retiming, length)
            if self._chunks.has_id3:
                tags = {k: x.translate(_FROM_WINDOWS_1252) for k, x in self._of_file.items()}
                extra += chunks.id3_chunk(_id3_tag(tags))
        return extra
