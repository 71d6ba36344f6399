"""A graph's sound to one track's packets, in a codec that keeps what the input had."""

from __future__ import annotations

import warnings
from fractions import Fraction
from typing import Any

import av
import numpy as np

from hopline.errors import HoplineError, HoplineWarning
from hopline.graph.spec import Spec
from hopline.media import exact_length, layouts
from hopline.media.formats import SOUND_CODECS, Destination
from hopline.media.overload import Overload
from hopline.media.sound_decoder import SoundDecoder
from hopline.media.timeline import Timed
from hopline.program.value import Array

# For each depth: the format in which FFmpeg takes it, and its bits, or zero for floats.
_STORED_AS = {
    "u8": ("u8", 8),
    "mulaw": ("s16", 16),
    "alaw": ("s16", 16),
    "s16": ("s16", 16),
    "s24": ("s32", 24),
    "s32": ("s32", 32),
    "f32": ("flt", 0),
    "f64": ("dbl", 0),
}
_MPEG_KBITS = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320)
_FIXED_KBITS = {
    "mp3": _MPEG_KBITS,
    "mp2": (*_MPEG_KBITS, 384),
    "ac3": (*_MPEG_KBITS[3:], 384, 448, 512, 576, 640),
}


def _is_lossless(codec: str) -> bool:
    return not SOUND_CODECS[codec].bits_per_channel


def _chosen_codec(to: Destination, spec: Spec, like: SoundDecoder | None) -> str:
    names = to.codecs("audio")
    if not like or to.encoding.codec("audio"):
        return names[0]
    own = "pcm" if like.codec.startswith("pcm_") else like.codec
    # FFmpeg's Vorbis encoder takes only stereo, and no bit rate.
    is_writable = own in names and spec.channels <= SOUND_CODECS[own].most_channels
    is_writable &= own != "vorbis" or (spec.channels == 2 and not to.encoding.bit_rate)
    if like.is_lossless and to.encoding.bit_rate:
        return names[0]
    if is_writable and (to.is_like_input or own == "alac"):
        return own
    if like.is_float and "pcm" in names and _is_lossless(names[0]):
        return "pcm"  # the only one that holds what lies over full scale
    if like.is_lossless and to.is_like_input:
        if lossless := next(filter(_is_lossless, names), None):
            return lossless
        raise HoplineError(
            f"the sound is lossless, and {to.name} would make it lossy.\n"
            f"Write a .mkv, or pass codec={names[0]!r}."
        )
    return names[0]


def _depth_and_encoder(like: SoundDecoder | None, codec: str, to: Destination) -> tuple[str, str]:
    """The nearest sample format to the input's that the codec and its container can hold."""
    default, container = "f32" if to.wants_floats else "s16", to.form.container
    given = like.sample_format if like else default
    if codec == "pcm" and like and to.is_like_input and to.form.can_copy(like.codec):
        is_plain = like.codec.removeprefix("pcm_").removesuffix("le").removesuffix("be") == given
        if is_plain:
            return given, like.codec
    if given in ("u8", "mulaw", "alaw"):
        if codec == "pcm" and container in ("wav", "w64", "aiff", "mov"):
            return given, "pcm_s8" if (given, container) == ("u8", "aiff") else f"pcm_{given}"
        given = "s16"
    if codec == "pcm":
        return given, f"pcm_{given}{'be' if container == 'aiff' else 'le'}"
    return "s16" if given == "s16" else "s24", SOUND_CODECS[codec].encoder


def _bit_rate(codec: str, rate: int, channels: int, like: SoundDecoder | None) -> int:
    """The default, or as much for each channel as a lossy input had, within the codec's limits."""
    each = min(SOUND_CODECS[codec].bits_per_channel, 4 * rate)
    if like and not like.is_lossless:
        each = max(each, like.bit_rate // like.spec.channels)
    if codec not in _FIXED_KBITS:
        return min(each, {"aac": 6 * rate, "opus": 256_000}.get(codec, each)) * channels
    most = 160 if codec != "ac3" and rate < 32000 else _FIXED_KBITS[codec][-1]
    enough = (x for x in _FIXED_KBITS[codec] if x * 1000 >= 0.99 * each * channels)
    return min(next(enough, most), most) * 1000


def _as_integers(samples: Array, bits: int) -> Array:
    """As FFmpeg holds them: 8 bits without a sign, and 24 in the high bits of 32."""
    top = 2.0 ** (bits - 1)
    whole: Array = np.minimum(np.rint(samples * top), top - 1)
    if bits == 8:
        return (whole + top).astype(np.uint8)
    return whole.astype(np.int16) if bits == 16 else whole.astype(np.int32) << (32 - bits)


class SoundEncoder:
    """Encodes one track. It keeps the codec, bit rate, depth and layout of `like` where it can."""

    def __init__(
        self, container: Any, to: Destination, spec: Spec, like: SoundDecoder | None
    ) -> None:
        self._to, self._rate, name = to, int(spec.rate), _chosen_codec(to, spec, like)
        codec, asked_rate = SOUND_CODECS[name], to.encoding.bit_rate
        if spec.channels > codec.most_channels:
            raise HoplineError(
                f"{to.name} can hold {codec.most_channels} channels, not {spec.channels}.\n"
                "Write a .wav, or add a `downmix` node."
            )
        if asked_rate and (_is_lossless(name) or name == "vorbis"):
            why = "is lossless, and has" if _is_lossless(name) else "takes"
            raise HoplineError(f"{name} {why} no bit rate.\nRemove the bit_rate option.")
        sample_format, encoder = _depth_and_encoder(like, name, to)
        self.is_lossy = not _is_lossless(name)
        self._stored, self._bits = _STORED_AS["f32" if self.is_lossy else sample_format]
        speakers = spec.speakers
        if not speakers and like and like.spec.channels == spec.channels:
            speakers = like.spec.speakers
        self._layout, self._order, self._options = layouts.arrange(
            to, name, encoder, spec.channels, speakers
        )
        self._position: int | None = None
        self._samples, self._opening = 0, list[Any]()  # the frames of the first Opus packet
        self._overload = Overload(to, like, self._rate)
        rates = sorted(av.Codec(encoder, "w").audio_rates or [self._rate])
        nearest = next((each for each in rates if each >= self._rate), rates[-1])
        if nearest != self._rate and name != "opus":  # Opus always plays at 48 kHz
            message = f"{to.name} cannot hold {self._rate} Hz, so it is {nearest} Hz"
            warnings.warn(message, HoplineWarning, 2)
        self.stream = container.add_stream(encoder, nearest)
        context = self.stream.codec_context
        context.layout, context.options = self._layout, dict(self._options)
        if not self.is_lossy:
            context.format = f"{self._stored}p" if name == "alac" else self._stored  # p: planar
            return
        context.bit_rate = asked_rate or _bit_rate(name, nearest, spec.channels, like)
        if name == "vorbis":  # its quality of 10 gives about 150 kbit/s for each channel of music
            context.options["strict"] = "experimental"
            if to.form.container == "ogg":  # FFmpeg misreads the length of a file of one page
                container.container_options["page_duration"] = "20000"
            context.qscale, context.global_quality = True, max(context.bit_rate // 16_000, 10)
        elif name == "opus" and not asked_rate and like and not like.is_lossless:
            context.options["vbr"] = "constrained"  # or it may fall well below the input's

    def encode(self, item: Timed) -> list[Any]:
        """Only the first chunk's time counts. The rest follow it."""
        if not (count := item.data.shape[1]):
            return []
        is_wide = self._stored in ("dbl", "s32")
        samples = np.ascontiguousarray(item.data[self._order].T, np.float64 if is_wide else None)
        if self._bits or self.is_lossy:
            self._overload.count(samples, item.seconds + Fraction(count, self._rate))
            samples = samples.clip(-1, 1) if self._bits else samples.clip(-2, 2)
        if self._bits:
            samples = _as_integers(samples, self._bits)
        frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), self._stored, self._layout)
        frame.sample_rate, frame.time_base = self._rate, Fraction(1, self._rate)
        start = round(item.seconds * self._rate) if self._position is None else self._position
        frame.pts, self._position = start, start + count
        self._samples += count
        if self._fits_one_opus_packet():
            self._opening.append(frame)
        return list(self.stream.encode(frame))

    def _fits_one_opus_packet(self) -> bool:
        is_opus = self.stream.codec_context.name == "libopus"
        is_short = Fraction(self._samples, self._rate) <= exact_length.ONE_OPUS_PACKET
        return is_opus and is_short and self._to.form.container in ("matroska", "webm")

    def flush(self) -> list[Any]:
        self._overload.warn_of_clipping()
        if self._fits_one_opus_packet():
            return exact_length.short_opus_packets(self.stream, self._options, self._opening)
        return exact_length.last_packets(self.stream, self._to.form.container, self._position)
