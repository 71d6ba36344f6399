"""Makes a file read back at its exact length, where FFmpeg's encoders and muxers do not."""

from __future__ import annotations

import struct
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np

_SKIP = struct.Struct("<II2x")  # samples to leave out, at a packet's start and at its end
_OPUS_FRAME, _OPUS_DELAY, _LOW_OPUS_DELAY = Fraction(20, 1000), Fraction(13, 2000), Fraction(1, 400)
ONE_OPUS_PACKET = _OPUS_FRAME - _OPUS_DELAY
"""The seconds of sound that fit in the first packet."""


def _skipped(packet: Any) -> tuple[int, ...]:
    mark = packet.get_sidedata("skip_samples")
    return _SKIP.unpack(bytes(mark)) if mark else (0, 0)


def _skip(packet: Any, at_start: int, at_end: int) -> None:
    kind = av.packet.packet_sidedata_type_from_literal("skip_samples")
    mark = av.packet.PacketSideData(kind, _SKIP.size)  # type: ignore[call-arg]
    mark.update(_SKIP.pack(at_start, at_end))
    packet.set_sidedata(mark)


def _silence(like: Any, samples: int, pts: int) -> Any:
    """`like` is a frame or a codec's context."""
    zeros = np.zeros((1, samples * like.layout.nb_channels), np.float32)
    frame = av.AudioFrame.from_ndarray(zeros, "flt", like.layout)
    frame.sample_rate, frame.time_base = like.sample_rate, Fraction(1, like.sample_rate)
    frame.pts = pts
    return frame


def last_packets(stream: Any, container: str, end: int | None) -> list[Any]:
    """Drains the encoder. `end` is the position after the last sample, or None if there was none.

    Most formats cannot be read without a packet, and the Vorbis encoder never finishes without
    a sample. So an empty track gets one sample of silence, which it is told to leave out.
    """
    context = stream.codec_context
    is_mp3, is_vorbis = context.name == "libmp3lame", context.name == "vorbis"
    is_xiph = is_vorbis or context.name == "libopus"
    is_aac_in_mp4 = context.name == "aac" and container in ("mp4", "mov")
    is_filled = end is None and (container in ("mp3", "matroska") or is_aac_in_mp4 or is_xiph)
    packets = [*(stream.encode(_silence(context, 1, 0)) if is_filled else ()), *stream.encode(None)]
    if is_filled and (is_aac_in_mp4 or is_vorbis):
        return packets[:1]  # the encoder's delay alone, which is never played
    if is_filled or is_vorbis:  # Vorbis is given whole blocks of 64 samples
        last = [packet for packet in packets if packet.duration][-1]
        excess = last.pts + last.duration - (end or 0) if is_vorbis else 1
        _skip(last, _skipped(last)[0], _skipped(last)[1] + excess)
        if is_xiph:  # Ogg goes by the duration
            last.duration -= excess
    if is_mp3 and container == "mp3" and packets[1:] and not packets[-1].duration:
        # LAME may end on a frame of pure padding. FFmpeg 8's muxer notes only the last frame's
        # padding, and later ones add up every frame's, so all of it is moved to the last.
        (delay, padding), last = _skipped(packets[-2]), packets[-1]
        _skip(packets[-2], delay, 0)
        _skip(last, 0, padding + _skipped(last)[1])
    return packets


def short_opus_packets(stream: Any, options: dict[str, str], frames: list[Any]) -> list[Any]:
    """For sound that would fit in one packet, of which FFmpeg trims only one end in Matroska.

    It is encoded in the shortest packets instead. Those have less delay than the header
    promises, so silence makes up the difference. The last of the delay shares a packet with the
    first millisecond of sound, so that is the least that can be written.
    """
    own = stream.codec_context
    context: Any = av.CodecContext.create("libopus", "w")
    context.sample_rate, context.layout, context.format = own.sample_rate, own.layout, own.format
    context.bit_rate, context.options = own.bit_rate, options | {"frame_duration": "2.5"}
    like = frames[0] if frames else own
    lead = round((_OPUS_DELAY - _LOW_OPUS_DELAY) * like.sample_rate)
    silence = _silence(like, lead, (frames[0].pts if frames else 0) - lead)
    packets = [packet for frame in (silence, *frames, None) for packet in context.encode(frame)]
    for packet in packets:
        packet.stream = stream
        if packet.pts < 0:  # the header states the delay, and a mark would override it
            _skip(packet, 0, 0)
    return packets


def state_wave64_length(path: Path, sound_bytes: int) -> None:
    """FFmpeg pads the sound to a multiple of 8 bytes, and counts the padding as sound."""
    with path.open("r+b") as file:
        file.seek(-(sound_bytes + -sound_bytes % 8 + 8), 2)
        file.write(struct.pack("<Q", sound_bytes + 24))
