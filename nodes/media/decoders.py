"""One track's packets to a graph's steps, at one spec even if the track changes part way."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import av
import numpy as np

from hopline.errors import HoplineWarning
from hopline.graph.spec import RGB, Spec
from hopline.nodes.media import pixels
from hopline.nodes.media.integrity import is_partial_mp3_frame
from hopline.nodes.media.timeline import Timed, exact

_MOST_PADDING = 4096  # samples
_SLIP, _LONGEST_GAP = Fraction(3, 100), 3600  # seconds
_JITTER = Fraction(45, 1000)  # of the stamps that browsers and phones write
_HOLE = Fraction(1, 4)
_CHECKED_CODECS = ("flac", "wavpack", "tta", "ac3", "eac3")  # whose packets have check sums
_PCM_FORMATS = ("u8", "mulaw", "alaw", "s24", "s32", "f32", "f64")


class Decoder:
    """`spec` and `start` are known once `is_ready`."""

    spec: Spec

    def __init__(self, stream: Any) -> None:
        self.stream, self.is_ready = stream, False
        self.damage: list[Fraction] = []
        """When each packet that could not be decoded was due."""
        self.holes: list[tuple[Fraction, Fraction]] = []
        """The start and length of each stretch that a film's sound leaves out."""
        self.start = self.end = Fraction(0)
        self._splices = self._unsure_frames = 0

    def note_splices(self, count: int) -> None:
        if count != self._splices:  # a decoder may still hold frames from before it
            self._splices, self._unsure_frames = count, 4

    def decode(self, packet: Any) -> Iterator[Timed]:
        try:
            frames = packet.decode()
        except av.FFmpegError:
            self.damage.append(self.end)
            return
        if self._is_partial(packet):
            self.damage.append(self.end)
        for frame in frames:
            tick = exact(frame.time_base) or exact(packet.stream.time_base)
            seconds = None if frame.pts is None or not tick else frame.pts * tick
            yield from self._take(frame, seconds, packet.stream.codec_context)

    def _is_partial(self, packet: Any) -> bool:
        return bool(packet.is_corrupt)

    def _take(self, frame: Any, seconds: Fraction | None, context: Any) -> Iterator[Timed]:
        raise NotImplementedError

    def flush(self) -> Iterator[Timed]:
        yield from ()


class SoundDecoder(Decoder):
    def __init__(
        self, stream: Any, block_seconds: float | None, keeps_time: bool, start: Fraction
    ) -> None:
        """With `keeps_time`, the sound follows its stamps, so that it stays with the pictures."""
        super().__init__(stream)
        self._block_seconds, self._keeps_time = block_seconds, keeps_time
        self.start = self.end = start
        self._converter: Any = None
        self._form: tuple[Any, ...] = ()
        self._count, self._first_stamp = 0, Fraction(0)
        # MP4 states the exact length, but its decoders still give the last frame's padding.
        is_exact = "mp4" in stream.container.format.name and stream.frames and stream.duration
        self._exact_seconds = stream.duration * exact(stream.time_base) if is_exact else 0
        name, stored = stream.codec_context.codec.canonical_name, stream.codec_context.format
        self.codec: str = name
        if name in _CHECKED_CODECS:
            stream.codec_context.options = {"err_detect": "crccheck+explode"}
        self._mended = 0  # how much of `damage` has had its silence
        self.sample_format = "s24" if stored and stored.name.startswith("s32") else "s16"
        """The least that holds its samples, by FFmpeg's name. Lossy tracks get s16."""
        if name.startswith("pcm_"):
            own = (x for x in _PCM_FORMATS if x in name.replace("s8", "u8"))
            self.sample_format = next(own, "s16")
        elif stored and stored.name.startswith("flt") and name == "wavpack":
            self.sample_format = "f32"

    def decode(self, packet: Any) -> Iterator[Timed]:
        # A chained Opus stream starts afresh, and the last one's state would make it burst.
        skips = self.codec == "opus" and self.is_ready and packet.get_sidedata("skip_samples")
        if skips and any(bytes(skips)[:4]):
            packet.stream.codec_context.flush_buffers()
        return super().decode(packet)

    def _is_partial(self, packet: Any) -> bool:
        if self.codec == "mp3":
            return is_partial_mp3_frame(bytes(packet), self.stream.codec_context.sample_rate)
        # PCM of no stated length always ends in a short packet.
        return super()._is_partial(packet) and not self.codec.startswith("pcm_")

    def describe(self, source: Any) -> None:
        """From the first frame, or for a track without any, from its header."""
        speakers = tuple(channel.name for channel in source.layout.channels)
        is_named = not source.layout.name.endswith("channels")
        self.spec = Spec.audio(source.sample_rate, len(speakers), speakers if is_named else None)
        self.layout: str = source.layout.name
        self.is_ready = True

    def _take(self, frame: Any, seconds: Fraction | None, context: Any) -> Iterator[Timed]:
        frame.sample_rate = context.sample_rate  # MP3 stamps a frame with the one before's rate
        if not self.is_ready:
            self.describe(frame)
            if self._keeps_time:
                self.start = self.end = max(seconds or self.start, self.start)
            self._first_stamp = self.start if self._keeps_time else seconds or Fraction(0)
        elapsed = self.end - self.start
        gap = Fraction(0) if seconds is None else seconds - self._first_stamp - elapsed
        if self._keeps_time and -_LONGEST_GAP < gap < -_SLIP:
            return
        form = (frame.format.name, frame.layout.name, frame.sample_rate)
        follows_damage = len(self.damage) > self._mended
        is_exact = follows_damage or (self.codec in _CHECKED_CODECS and not self._keeps_time)
        least = _SLIP / 10 if is_exact else _SLIP if self._keeps_time else _JITTER
        is_spliced, self._unsure_frames = self._unsure_frames > 0, max(self._unsure_frames - 1, 0)
        if is_spliced and not self._keeps_time:
            self._first_stamp += gap
        elif least < gap < _LONGEST_GAP:  # silence keeps the place of what is missing
            self.damage += [self.end] * (not follows_damage and not self._keeps_time)
            self.holes += [(self.end, gap)] * (gap > _HOLE and not self.holes and not is_spliced)
            yield from self.flush()
            yield from self._silence(round(gap * self.spec.rate))
        elif not self._keeps_time and not -1 < gap < 0:
            self._first_stamp += gap  # only a sudden step counts, not drift or an early stamp
        self._mended = len(self.damage)
        # PyAV's resampler stops checking formats once it passes through, so each gets its own.
        if form != self._form:
            yield from self.flush()
            rate = int(self.spec.rate)
            size = int(self._block_seconds * rate) if self._block_seconds else None
            self._converter, self._form = av.AudioResampler("flt", self.layout, rate, size), form
        self.end += Fraction(frame.samples, frame.sample_rate)
        frame.pts = None
        yield from self._blocks(self._converter.resample(frame))

    def _silence(self, count: int) -> Iterator[Timed]:
        self.end += count / self.spec.rate
        for done in range(0, count, second := int(self.spec.rate)):
            yield self._timed(np.zeros((self.spec.channels, min(count - done, second)), np.float32))

    def _blocks(self, frames: list[Any]) -> Iterator[Timed]:
        for frame in frames:
            block = frame.to_ndarray().reshape(frame.samples, -1).T
            padding = self._count + frame.samples - round(self._exact_seconds * self.spec.rate)
            is_padded = self._exact_seconds and 0 < padding < _MOST_PADDING
            yield self._timed(block[:, :-padding] if is_padded else block)

    def _timed(self, block: Any) -> Timed:
        seconds, self._count = (
            self.start + self._count / self.spec.rate,
            self._count + block.shape[1],
        )
        return Timed("audio", block, seconds)

    def flush(self) -> Iterator[Timed]:
        converter, self._converter, self._form = self._converter, None, ()
        yield from self._blocks(converter.resample(None) if converter else [])


class PictureDecoder(Decoder):
    def __init__(self, stream: Any, as_rgb: bool, is_live: bool) -> None:
        super().__init__(stream)
        self._as_rgb, self._converter = as_rgb, pixels.Converter()
        context = stream.codec_context
        if context.width and context.height:  # before a frame of that size is allocated
            Spec.video(1, context.width, context.height)
        context.thread_type = "SLICE" if is_live else "AUTO"  # frame threads hold frames back
        self.tick = exact(stream.time_base)
        guessed, average = exact(stream.guessed_rate), exact(stream.average_rate)
        # Uneven stamps make the guess as fine as their grid.
        is_sound = guessed and guessed <= 240 and (not average or guessed < 1.9 * average)
        self._rate = min(
            (guessed if is_sound else average or guessed) or Fraction(25), Fraction(1000)
        )

    def _describe(self, frame: Any) -> None:
        self._size, self._matrix = (frame.width, frame.height), pixels.display_matrix(frame)
        self.own_colour, self.is_subsampled = pixels.colour_of(frame), "420" in frame.format.name
        self.primaries, self.transfer = frame.color_primaries, frame.color_trc
        self.aspect = exact(self.stream.sample_aspect_ratio) or Fraction(1)
        sides = self._size
        if not self._matrix[0]:
            sides, self.aspect = (sides[1], sides[0]), 1 / self.aspect
        self.spec = Spec.video(self._rate, *sides, RGB if self._as_rgb else self.own_colour)
        if (bits := frame.format.components[0].bits) > 8:
            warnings.warn(f"the video's {bits} bits are rounded to 8", HoplineWarning, 2)
        self.is_ready = True

    def _take(self, frame: Any, seconds: Fraction | None, context: Any) -> Iterator[Timed]:
        seconds = self.end if seconds is None else seconds
        if not self.is_ready:
            self._describe(frame)
            self.start = seconds
        if frame.is_corrupt:
            self.damage.append(seconds)
        self.end = seconds + 1 / self.spec.rate
        array = self._converter.to_array(frame, self.spec.colour or RGB, self._size)
        yield Timed("video", pixels.upright(array, self._matrix), seconds)
