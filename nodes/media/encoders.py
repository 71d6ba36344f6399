"""A graph's steps to one track's packets."""

from __future__ import annotations

import os
import warnings
from fractions import Fraction
from typing import Any

import av
import numpy as np

from hopline.errors import HoplineError, HoplineWarning
from hopline.graph.spec import RGB, Spec
from hopline.nodes.media import pixels
from hopline.nodes.media.decoders import PictureDecoder, SoundDecoder
from hopline.nodes.media.formats import PICTURE_CODECS, SOUND_CODECS
from hopline.nodes.media.timeline import SteadyRate, Timed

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
_FINE_TICK = Fraction(1, 90000)


def _layout(given: str | None, channels: int) -> str:
    """The input's speaker positions, if it names them and they still apply."""
    if given and "channels" not in given and av.AudioLayout(given).nb_channels == channels:
        return given
    usual = ("mono", "stereo", "3.0", "quad", "5.0", "5.1", "6.1", "7.1")
    return usual[channels - 1] if channels <= len(usual) else f"{channels} channels"


def _depth_and_encoder(given: str, codec: str, container: str) -> tuple[str, str]:
    """The nearest sample format to the given one that the codec and its container can hold."""
    if given in ("u8", "mulaw", "alaw"):
        if codec == "pcm" and container in ("wav", "w64", "aiff", "mov"):
            return given, "pcm_s8" if (given, container) == ("u8", "aiff") else f"pcm_{given}"
        given = "s16"
    if codec == "pcm":
        return given, f"pcm_{given}{'be' if container == 'aiff' else 'le'}"
    return "s16" if given == "s16" else "s24", SOUND_CODECS[codec].encoder


def _count_all_padding(before: Any, last: Any) -> None:
    """LAME may end on a frame of pure padding. FFmpeg 8's muxer notes only the last frame's
    padding, and later ones add up every frame's, so all of it is moved to the last.
    """
    marks = [packet.get_sidedata("skip_samples") for packet in (before, last)]
    if all(marks):
        padding = sum(int.from_bytes(bytes(mark)[4:8], "little") for mark in marks)
        marks[1].update(bytes(4) + padding.to_bytes(4, "little") + bytes(2))
        last.set_sidedata(marks[1])
        marks[0].update(bytes(marks[0])[:4] + bytes(6))
        before.set_sidedata(marks[0])


class SoundEncoder:
    """It keeps the sample format of `like`, where the codec can hold it."""

    def __init__(
        self,
        container: Any,
        name: str,
        spec: Spec,
        codec_name: str,
        bit_rate: int | None,
        like: SoundDecoder | None,
    ) -> None:
        self._name, self._rate, codec = name, int(spec.rate), SOUND_CODECS[codec_name]
        if spec.channels > codec.most_channels:
            raise HoplineError(
                f"{name} can hold {codec.most_channels} channels, not {spec.channels}.\n"
                "Write a .wav, or add a `downmix` node."
            )
        if bit_rate and not codec.bits_per_channel:
            raise HoplineError(
                f"{codec_name} is lossless, and has no bit rate.\nRemove --bit-rate."
            )
        given = like.sample_format if like else "s16"
        sample_format, encoder = _depth_and_encoder(given, codec_name, container.format.name)
        self._stored, self._bits = _STORED_AS["f32" if codec.bits_per_channel else sample_format]
        # These codecs know one layout for each count, with its channels in the same order.
        is_fixed = codec_name in ("opus", "aac") and like and like.layout.endswith("(side)")
        self._layout = _layout(like.layout if like and not is_fixed else None, spec.channels)
        self._is_lossy = bool(codec.bits_per_channel)
        self._position: int | None = None
        self._clipped = 0
        rates = sorted(av.Codec(encoder, "w").audio_rates or [self._rate])
        nearest = next((each for each in rates if each >= self._rate), rates[-1])
        if nearest != self._rate and codec_name != "opus":  # Opus always plays at 48 kHz
            message = f"{name} cannot hold {self._rate} Hz, so it is {nearest} Hz"
            warnings.warn(message, HoplineWarning, 2)
        self.stream = container.add_stream(encoder, nearest)
        context = self.stream.codec_context
        context.layout = self._layout
        if codec.bits_per_channel:
            context.bit_rate = bit_rate or min(codec.bits_per_channel, 4 * nearest) * spec.channels
        else:
            context.format = self._stored + "p" * (codec_name == "alac")

    def encode(self, item: Timed) -> list[Any]:
        """Only the first chunk's time counts. The rest follow it."""
        if not (count := item.data.shape[1]):
            return []
        is_wide = self._stored in ("dbl", "s32")
        samples = np.ascontiguousarray(item.data.T, np.float64 if is_wide else None)
        if self._bits or self._is_lossy:
            self._clipped += int(np.count_nonzero(np.abs(samples) > 1.0001))
            samples = samples.clip(-1, 1) if self._bits else samples.clip(-2, 2)
        if self._bits:
            top = 2.0 ** (self._bits - 1)
            whole = np.minimum(np.rint(samples * top), top - 1)
            if self._bits == 8:
                samples = (whole + top).astype(np.uint8)
            else:
                is_short = self._bits == 16
                samples = (
                    whole.astype(np.int16)
                    if is_short
                    else whole.astype(np.int32) << 32 - self._bits
                )
        frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), self._stored, self._layout)
        frame.sample_rate, frame.time_base = self._rate, Fraction(1, self._rate)
        start = round(item.seconds * self._rate) if self._position is None else self._position
        frame.pts, self._position = start, start + count
        return list(self.stream.encode(frame))

    def flush(self) -> list[Any]:
        if self._clipped:
            message = f"{self._clipped} samples clipped in {self._name}. Lower the gain"
            warnings.warn(message, HoplineWarning, stacklevel=2)
        packets = list(self.stream.encode(None))
        if (
            self.stream.codec_context.name == "libmp3lame"
            and packets[1:]
            and not packets[-1].duration
        ):
            _count_all_padding(*packets[-2:])
        return packets


class PictureEncoder:
    """Frames keep their own times, and the colour tags and pixel shape of `like`."""

    def __init__(
        self,
        container: Any,
        name: str,
        spec: Spec,
        codec_name: str,
        quality: int | None,
        like: PictureDecoder | None,
        is_live: bool,
    ) -> None:
        codec, (width, height) = PICTURE_CODECS[codec_name], spec.size
        if quality is not None and codec.quality is None:
            raise HoplineError(f"{codec_name} is lossless, and has no quality.\nRemove --quality.")
        self._given, self._converter = spec.colour or RGB, pixels.Converter()
        own = like.own_colour if like else RGB
        candidates = (self._given, own, pixels.usual_colour(width, height))
        self._colour = next(colour for colour in candidates if colour != RGB)
        self._is_lossy = codec.quality is not None
        is_halved = self._is_lossy or (like and like.is_subsampled and self._given != RGB)
        self._layout = "yuv420p" if is_halved else "yuv444p"
        if self._is_lossy and (width % 2 or height % 2):
            width, height = width + width % 2, height + height % 2
            message = f"{codec_name} needs even sides, so {name} repeats an edge: {width}×{height}"
            warnings.warn(message, HoplineWarning, stacklevel=2)
        options = dict(codec.options + codec.live_options * is_live)
        if self._is_lossy:
            options["crf"] = str(codec.quality if quality is None else quality)
        os.environ.setdefault("SVT_LOG", "1")  # it prints a page of settings otherwise
        self._steady = SteadyRate(spec.rate) if codec_name == "raw" else None  # .y4m has no stamps
        self._tick = 1 / spec.rate if self._steady else self._finest(spec.rate, like)
        self._last, self._length = -(2**62), max(round(1 / spec.rate / self._tick), 1)
        self.stream = container.add_stream(codec.encoder, spec.rate, options)
        context = self.stream.codec_context
        context.width, context.height, context.pix_fmt = width, height, self._layout
        context.time_base = self.stream.time_base = self._tick
        context.colorspace, context.color_range = pixels.tags_of(self._colour)
        context.thread_type = "SLICE" if is_live else "AUTO"
        if like:
            context.color_primaries, context.color_trc = like.primaries, like.transfer
            context.sample_aspect_ratio = like.aspect
        if is_live:  # a viewer who joins waits for the next key frame
            context.gop_size = max(round(spec.rate), 1)

    @staticmethod
    def _finest(rate: Fraction, like: PictureDecoder | None) -> Fraction:
        if like and like.tick and like.spec.rate == rate and like.tick <= Fraction(1, 600):
            return like.tick
        return _FINE_TICK if (1 / rate / _FINE_TICK).denominator == 1 else 1 / rate / 1000

    def encode(self, item: Timed) -> list[Any]:
        packets = []
        for each in self._steady(item) if self._steady else [item]:
            array = pixels.made_even(each.data) if self._is_lossy else each.data
            frame = self._converter.to_frame(array, self._given, self._layout, self._colour)
            self._last = max(round(each.seconds / self._tick), self._last + 1)
            frame.pts, frame.time_base = self._last, self._tick
            packets += self.stream.encode(frame)
        return self._lasting(packets)

    def _lasting(self, packets: list[Any]) -> list[Any]:
        """Without a duration, a file's last frame would be cut off."""
        for packet in packets:
            packet.duration = packet.duration or self._length
        return packets

    def flush(self) -> list[Any]:
        return self._lasting(self.stream.encode(None))
