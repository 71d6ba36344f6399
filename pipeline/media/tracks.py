"""The input's tracks that go round the graph: which go to an output, and how."""

from __future__ import annotations

import re
import warnings
from collections.abc import Collection
from fractions import Fraction
from typing import Any

import av

from hopline.errors import HoplineWarning
from hopline.media.demuxer import is_cover
from hopline.media.formats import Destination
from hopline.media.reader import MediaReader

_TEXT_SUBTITLES = ("subrip", "srt", "ass", "ssa", "mov_text", "webvtt", "text")
_MP4_COVERS = ("mjpeg", "png")
_APPLE_HEVC_TAGS = ("hvc1", "dvh1")  # its players take no hev1, which FFmpeg would write
_STORE_ROTATION = ("mp4", "mov", "matroska", "webm")
_FONT_TYPE = re.compile(r"font|opentype|truetype", re.IGNORECASE)
_MILLISECOND = Fraction(1, 1000)
_PLAIN_STYLE = (
    b"[Script Info]\nScriptType: v4.00+\n\n[V4+ Styles]\n"
    b"Format: Name, Fontname, Fontsize, PrimaryColour, Alignment\n"
    b"Style: Default,Arial,16,&Hffffff,2\n\n[Events]\n"
    b"Format: Layer, Start, End, Style, Name, MarginL, MarginR, MarginV, Effect, Text\n"
)


def _codec_of(stream: Any) -> str | None:
    if stream.type == "data":
        return stream.name  # type: ignore[no-any-return]
    return stream.codec_context.codec.canonical_name if stream.codec_context else None


def _may_give_room_away(stream: Any) -> bool:
    """A cover is often a frame of the film, and a camera's data may say where it was shot."""
    if stream.type == "attachment":
        return not _FONT_TYPE.search(stream.metadata.get("mimetype", ""))  # subtitles need those
    return is_cover(stream) or stream.type == "data"


def _has_place(stream: Any, like: MediaReader, to: Destination) -> bool:
    form = to.form
    if to.hides_room and _may_give_room_away(stream):
        return False
    if is_cover(stream):
        return form.has_cover and (form.container != "mp4" or _codec_of(stream) in _MP4_COVERS)
    if stream.type in ("audio", "video"):
        return bool(form.own(stream.type))
    # The rest belongs to a film as a whole, and may say where it was shot.
    if not form.own("video") and (like.tracks("video") or not to.is_like_input):
        return False
    if stream.type == "data":
        is_telemetry = "GoPro MET" in stream.metadata.get("handler_name", "")
        return to.is_like_input and (is_telemetry or _codec_of(stream) in form.codecs.split())
    if stream.type == "attachment":
        return form.container == "matroska"
    return stream.type == "subtitle" and bool(form.own("audio"))


def _must_be_cut_exactly(stream: Any, like: MediaReader) -> bool:
    """A copy of video has to begin at a key frame. Lossless sound loses nothing by being cut."""
    if stream.type == "video":
        return bool(like.start)
    codec = stream.codec_context.codec
    is_cheap = codec.canonical_name.startswith(("pcm_", "flac", "alac"))
    return is_cheap and (bool(like.start) or like.duration is not None)


def other_tracks(
    like: MediaReader, to: Destination, written: Collection[str], replaced: Collection[int]
) -> tuple[list[int], list[int]]:
    """The tracks whose packets go to this output, and those that must be encoded again for it.

    The graph gives this output the kinds in `written`, and replaces the tracks in `replaced`.
    """
    copied, recoded, kinds = list[int](), list[int](), set(written)
    for stream in like.demuxer.container.streams:
        if stream.index in replaced or not _has_place(stream, like, to):
            continue
        kind, codec = stream.type, _codec_of(stream)
        if is_cover(stream) or kind in ("attachment", "data"):
            copied.append(stream.index)
        elif kind == "subtitle":
            is_convertible = codec in _TEXT_SUBTITLES and to.form.subtitles
            if codec and (to.form.can_copy(codec) or is_convertible):
                copied.append(stream.index)
            else:
                _warn(f"{to.name} cannot hold the subtitles in {codec}, so they are left out")
        elif kind in kinds and not to.form.has_tracks:
            continue
        elif kind == "video" and to.hides_room:
            problem = (
                f"track {stream.index + 1} of {like.name} is video that the graph does not read, "
                "so it could show the room"
            )
            to.encoding.refuse_unless_allowed("tracks", problem, "Remove that track first")
        elif not codec:
            _leave_out_undecodable(stream, like, to)
        else:
            is_asked = kind not in written and to.encoding.asks_for(kind)
            would_lie_sideways = to.form.container not in _STORE_ROTATION and like.is_turned(stream)
            must_recode = is_asked or would_lie_sideways or _must_be_cut_exactly(stream, like)
            is_copied = to.form.can_copy(codec) and not must_recode
            (copied if is_copied else recoded).append(stream.index)
            kinds.add(kind)
            if not is_copied and not must_recode:
                _warn(f"{to.name} cannot hold {codec}, so the {kind} is encoded again")
    return copied, recoded


def _warn(message: str) -> None:
    warnings.warn(message, HoplineWarning, stacklevel=3)


def _leave_out_undecodable(stream: Any, like: MediaReader, to: Destination) -> None:
    problem = f"track {stream.index + 1} of {like.name} is in a codec that FFmpeg does not know"
    # Beside its stereo track, an iPhone records the same sound in a spatial codec of Apple's.
    if stream.type == "audio" and "com.apple.quicktime.make" in like.tags:
        _warn(f"{problem}, so it is left out")
    else:
        to.encoding.refuse_unless_allowed("tracks", problem, "Convert it first")


class TrackCopier:
    """One track's packets, as they are."""

    def __init__(self, container: Any, original: Any, is_cut: bool) -> None:
        self.stream = container.add_stream_from_template(original, opaque=True)
        if original.type == "video" and original.sample_aspect_ratio:
            self.stream.codec_context.sample_aspect_ratio = original.sample_aspect_ratio
        if original.type == "video" and original.average_rate:  # a timecode track needs it
            self.stream.codec_context.framerate = original.average_rate
        is_in_quicktime = container.format.name in ("mp4", "mov")
        tag = original.codec_context.codec_tag if _codec_of(original) == "hevc" else None
        if is_in_quicktime and tag in _APPLE_HEVC_TAGS:
            self.stream.codec_context.codec_tag = tag
        # Only an edit list can hide what comes before a cut.
        self._drops_lead_in = is_cut and original.type == "audio" and not is_in_quicktime
        self._last: int | None = None

    def convert(self, original: Any) -> list[Any]:
        """Muxing changes a packet, and other outputs may want it too."""
        if self._drops_lead_in and (original.pts or 0) < 0:
            return []
        packet = av.Packet(bytes(original))
        packet.stream, packet.time_base = self.stream, original.time_base
        packet.pts, packet.dts, packet.duration = original.pts, original.dts, original.duration
        packet.is_keyframe = original.is_keyframe
        for side_data in original.iter_sidedata():
            packet.set_sidedata(side_data)
        if packet.dts is not None:
            if self._last is not None and packet.dts <= self._last:  # a muxer would refuse it
                packet.dts = self._last + 1
                packet.pts = max(packet.pts or 0, packet.dts)
            self._last = packet.dts
        return [packet]


class SubtitleConverter:
    """Text subtitles, into the codec that the output takes."""

    def __init__(self, container: Any, original: Any, to: Destination) -> None:
        self._to, source = to, original.codec_context
        self._decoder: Any = av.CodecContext.create(source.name, "r")
        self._decoder.extradata = source.extradata
        self._decoder.open()
        self.stream = container.add_stream(to.form.subtitles)
        context = self.stream.codec_context
        context.subtitle_header = self._decoder.subtitle_header or _PLAIN_STYLE
        context.time_base = self.stream.time_base = _MILLISECOND
        self._last = -1

    def convert(self, original: Any) -> list[Any]:
        scale = original.time_base.numerator / original.time_base.denominator / _MILLISECOND
        start = max(round((original.pts or 0) * scale), self._last + 1)
        try:
            subtitle = self._decoder.decode2(original)
        except av.FFmpegError:
            problem = f"the subtitle at {start / 1000:.2f} s is damaged, or is not UTF-8"
            self._to.encoding.refuse_unless_allowed("tracks", problem, "Write the input's format")
            return []
        if not subtitle or not any(each.dialogue for each in subtitle):  # MP4 fills its gaps
            return []
        packet = self.stream.codec_context.encode_subtitle(subtitle)
        packet.stream, packet.time_base, packet.is_keyframe = self.stream, _MILLISECOND, True
        packet.pts = packet.dts = self._last = start
        packet.duration = round((original.duration or 0) * scale)
        return [packet]


def carrier_for(
    container: Any, original: Any, to: Destination, is_cut: bool
) -> TrackCopier | SubtitleConverter:
    if original.type == "subtitle" and not to.form.can_copy(_codec_of(original) or ""):
        return SubtitleConverter(container, original, to)
    return TrackCopier(container, original, is_cut)
