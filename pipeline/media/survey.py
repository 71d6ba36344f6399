"""A quick pass over a file, for what its header does not say or says only of its beginning."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import Counter
from collections.abc import Iterator
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

import av

from hopline.media.containers import open_container
from hopline.media.ogg import link_urls
from hopline.media.pixels import OPAQUE, Converter
from hopline.media.placement import UNTURNED, display_matrix
from hopline.media.timeline import exact

_MOST_MEASURED_PACKETS, _MOST_MEASURED_BYTES = 100_000, 2**28
_SOUND_SAMPLED_EVERY, _PICTURES_SAMPLED_EVERY = 8, 30  # packets
# In these each frame has its own header, so recordings can be joined by joining the files.
_JOINABLE = ("mp3", "aac", "ac3", "eac3", "mpegts", "mpeg")
_RESIZABLE_CODECS = ("h264", "hevc", "vp8", "vp9", "av1", "mpeg2video", "mpeg4", "mjpeg")


class SoundForm(NamedTuple):
    rate: int
    layout: str


class PictureForm(NamedTuple):
    width: int
    height: int
    pixel_aspect: Fraction


def coded_aspect(context: Any) -> Fraction:
    return exact(context.sample_aspect_ratio) or Fraction(1)


class Survey:
    """Of one track, in the part that will be read. Each question reads the file when asked."""

    def __init__(self, target: str, stream: Any, start: float, duration: float | None) -> None:
        self._urls, self._index = link_urls(target), stream.index
        self._container_name = stream.container.format.name
        self._codec = stream.codec_context.codec.canonical_name
        self._start, self._end = start, math.inf if duration is None else start + duration

    def _packets(self, **decoder_options: str) -> Iterator[Any]:
        """Damage ends the survey early. It is for the real reading to report."""
        for url in self._urls:
            with (
                contextlib.suppress(av.FFmpegError, IndexError),
                open_container(url, options={"protocol_whitelist": "file,subfile"}) as file,
            ):
                stream = file.streams[self._index]
                stream.codec_context.options = decoder_options
                origin, tick = (file.start_time or 0) / av.time_base, float(stream.time_base)
                if self._start and stream.type == "video":
                    file.seek(int((origin + self._start) * av.time_base))
                for packet in file.demux(stream):
                    if (packet.dts or 0) * tick > origin + self._end:
                        break
                    if packet.size:
                        yield packet

    @cached_property
    def bit_rate(self) -> int:
        """The average, which many containers do not state."""
        size, seconds, stamps = 0, 0.0, []
        for packet in itertools.islice(self._packets(), _MOST_MEASURED_PACKETS):
            size, tick = size + packet.size, float(packet.time_base)
            seconds += (packet.duration or 0) * tick
            if packet.pts is not None:
                stamps.append(packet.pts * tick)
            if size > _MOST_MEASURED_BYTES:
                break
        seconds = seconds or max(stamps, default=0) - min(stamps, default=0)
        return round(8 * size / seconds) if seconds else 0

    @cached_property
    def sound_forms(self) -> list[SoundForm]:
        """Empty where the format cannot change."""
        if len(self._urls) == 1 and self._container_name not in _JOINABLE:
            return []
        seen = Counter[SoundForm]()
        for packet in itertools.islice(self._packets(), 0, None, _SOUND_SAMPLED_EVERY):
            with contextlib.suppress(av.FFmpegError):
                for frame in packet.decode():
                    seen[SoundForm(packet.stream.codec_context.sample_rate, frame.layout.name)] += 1
        return [form for form, count in seen.items() if count > 1]  # a lone one may be damage

    @cached_property
    def picture_forms(self) -> list[PictureForm]:
        """Of the key frames, since only they change it. Empty where it cannot change."""
        forms: dict[PictureForm, None] = {}
        follows_key_frame = False
        packets = self._packets() if self._codec in _RESIZABLE_CODECS else ()
        for number, packet in enumerate(packets):
            # In a run of key frames, as Motion JPEG is, only a few are worth decoding.
            is_due = not follows_key_frame or number % _PICTURES_SAMPLED_EVERY == 0
            follows_key_frame = packet.is_keyframe
            for frame in _decoded_alone(packet) if packet.is_keyframe and is_due else ():
                aspect = coded_aspect(packet.stream.codec_context)
                forms[PictureForm(frame.width, frame.height, aspect)] = None
        return list(forms)

    @cached_property
    def is_lossless(self) -> bool:
        """For the codecs that are lossless only if their encoder was told to be."""
        if self._codec not in ("h264", "hevc", "vp9"):
            return False
        for packet in self._packets(export_side_data="venc_params"):
            if self._codec == "hevc":  # x265 writes its settings into the stream
                header = packet.stream.codec_context.extradata or b""
                return b" lossless " in header + bytes(packet)
            for frame in _decoded_alone(packet):
                settings = frame.side_data.get("VIDEO_ENC_PARAMS")
                return settings is not None and settings.qp == 0
        return False

    @cached_property
    def is_turned(self) -> bool:
        """Whether a player has to turn or mirror the picture."""
        frames = (frame for x in self._packets() if x.is_keyframe for frame in _decoded_alone(x))
        return any(display_matrix(frame) != UNTURNED for frame in itertools.islice(frames, 1))

    @cached_property
    def is_transparent(self) -> bool:
        """GIFs and screen recordings often have an alpha channel that they never use."""
        converter = Converter()
        for packet in self._packets():
            with contextlib.suppress(av.FFmpegError):
                for frame in packet.decode():
                    if converter.matte_of(frame, (frame.width, frame.height)).min() < OPAQUE:
                        return True
        return False


def _decoded_alone(packet: Any) -> list[Any]:
    context, frames = packet.stream.codec_context, []
    with contextlib.suppress(av.FFmpegError):
        frames = [*context.decode(packet), *context.decode(None)]
    context.flush_buffers()
    return frames
