"""One track's packets to a graph's steps, at one spec even if the track changes part way."""

from __future__ import annotations

from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import av
import numpy as np

from hopline.graph.spec import Spec
from hopline.media.integrity import is_partial_mp3_frame
from hopline.media.layouts import speakers_of
from hopline.media.survey import Survey
from hopline.media.timeline import Timed, exact

_MOST_PADDING = 4096  # samples
_SLIP, _LONGEST_GAP = Fraction(3, 100), 3600  # seconds
_JITTER = Fraction(45, 1000)  # of the stamps that browsers and phones write
_HOLE = Fraction(1, 4)
_PACKETS_AROUND_A_JOIN = 3
_FULL_BAND_RATE = 44100  # from which a rate holds all that can be heard
_CHECKED_CODECS = ("flac", "wavpack", "tta", "ac3", "eac3")  # whose packets have check sums
_PCM_FORMATS = ("u8", "mulaw", "alaw", "s24", "s32", "f32", "f64")


class Decoder:
    """`spec` and `start` are known once `is_ready`."""

    spec: Spec

    def __init__(self, stream: Any, survey: Survey | None) -> None:
        """Only a file can be surveyed."""
        self.stream, self._survey, self.is_ready = stream, survey, False
        codec = stream.codec_context.codec
        self.codec: str = codec.canonical_name
        self._is_lossless = bool(codec.lossless and not codec.lossy)
        self._stated_bit_rate: int = stream.codec_context.bit_rate or 0
        self.damage: list[Fraction] = []
        """When each packet that could not be decoded was due."""
        self.holes: list[tuple[Fraction, Fraction]] = []
        """The start and length of each stretch that a film's sound leaves out."""
        self.start = self.end = Fraction(0)
        self._splices = self._unsure_frames = 0
        self._packets_since_partial = _PACKETS_AROUND_A_JOIN

    @property
    def is_lossless(self) -> bool:
        return self._is_lossless or bool(self._survey and self._survey.is_lossless)

    @property
    def bit_rate(self) -> int:
        """Zero where it is unknown."""
        return max(self._stated_bit_rate, self._survey.bit_rate if self._survey else 0)

    def note_splices(self, count: int) -> None:
        if count != self._splices:  # a decoder may still hold frames from before it
            self._splices, self._unsure_frames = count, 4
            # MPEG-TS numbers its packets, and takes the break in that count at a join for damage.
            if self._packets_since_partial < _PACKETS_AROUND_A_JOIN:
                self.damage.pop()
                self._packets_since_partial = _PACKETS_AROUND_A_JOIN

    def decode(self, packet: Any) -> Iterator[Timed]:
        try:
            frames = self._frames(packet)
        except av.FFmpegError:
            self.damage.append(self.end)
            return
        self._packets_since_partial += 1
        if self._is_partial(packet):
            self.damage.append(self.end)
            self._packets_since_partial = 0
        for frame in frames:
            tick = exact(frame.time_base) or exact(packet.stream.time_base)
            seconds = None if frame.pts is None or not tick else frame.pts * tick
            yield from self._take(frame, seconds, packet.stream.codec_context)

    def _frames(self, packet: Any) -> Any:
        return packet.decode()

    def _is_partial(self, packet: Any) -> bool:
        return bool(packet.is_corrupt)

    def _take(self, frame: Any, seconds: Fraction | None, context: Any) -> Iterator[Timed]:
        raise NotImplementedError

    def flush(self) -> Iterator[Timed]:
        yield from ()

    def converted(self, item: Timed) -> Timed:
        """What `decode` or `flush` gave, in the form that the spec has by now."""
        return item


class SoundDecoder(Decoder):
    """Turns one sound track's packets into samples of one rate and layout."""

    def __init__(
        self,
        stream: Any,
        survey: Survey | None,
        block_seconds: float | None,
        keeps_time: bool,
        start: Fraction,
    ) -> None:
        """With `keeps_time`, the sound follows its stamps, so that it stays with the pictures."""
        super().__init__(stream, survey)
        self._block_seconds, self._keeps_time = block_seconds, keeps_time
        self.start = self.end = start
        self._converter: Any = None
        self._form: tuple[Any, ...] = ()
        self._count, self._first_stamp = 0, Fraction(0)
        # MP4 states the exact length, but its decoders still give the last frame's padding.
        is_exact = "mp4" in stream.container.format.name and stream.frames and stream.duration
        self._exact_seconds = stream.duration * exact(stream.time_base) if is_exact else 0
        name, stored = self.codec, stream.codec_context.format
        # WavPack has a lossy mode too, but hardly anyone uses it.
        self._is_lossless |= name == "wavpack"
        if name in _CHECKED_CODECS:
            stream.codec_context.options = {"err_detect": "crccheck+explode"}
        self._damage_filled = 0  # how much of `damage` has had its silence
        self.sample_format = "s24" if stored and stored.name.startswith("s32") else "s16"
        """The least that holds its samples, by FFmpeg's name. Lossy tracks get s16."""
        if name.startswith("pcm_"):
            own = (x for x in _PCM_FORMATS if x in name.replace("s8", "u8"))
            self.sample_format = next(own, "s16")
        elif stored and stored.name.startswith("flt") and name == "wavpack":
            self.sample_format = "f32"
        self.is_float = self.sample_format in ("f32", "f64")
        self._peaks: list[tuple[Fraction, float]] = []  # each block that is the loudest so far

    def peak_until(self, seconds: Fraction) -> float:
        """Decoding runs ahead on its own thread, and the answer must not depend on how far."""
        return next((peak for at, peak in reversed(self._peaks) if at < seconds), 0.0)

    def decode(self, packet: Any) -> Iterator[Timed]:
        # In a pipe, chained Opus shares one decoder, whose old state would make a new link burst.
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
        """From the first frame, or for a track without any, from its header.

        A track whose format changes is given at its widest, so that no part loses anything.
        """
        later = self._survey.sound_forms if self._survey else []
        rates = [source.sample_rate, *(form.rate for form in later)]
        rate = max(rates, key=lambda rate: min(rate, _FULL_BAND_RATE))
        layouts = [source.layout, *(av.AudioLayout(form.layout) for form in later)]
        layout = max(layouts, key=lambda layout: layout.nb_channels)
        self.spec = Spec.audio(rate, layout.nb_channels, speakers_of(layout))
        self._layout: str = layout.name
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
        follows_damage = len(self.damage) > self._damage_filled
        is_exact = follows_damage or (self.codec in _CHECKED_CODECS and not self._keeps_time)
        least = _SLIP / 10 if is_exact else _SLIP if self._keeps_time else _JITTER
        is_spliced, self._unsure_frames = self._unsure_frames > 0, max(self._unsure_frames - 1, 0)
        if is_spliced and not self._keeps_time:
            self._first_stamp += gap
        elif least < gap < _LONGEST_GAP:  # silence keeps the place of what is missing
            if not follows_damage and not self._keeps_time:
                self.damage.append(self.end)
            if gap > _HOLE and not self.holes and not is_spliced:
                self.holes.append((self.end, gap))
            yield from self.flush()
            yield from self._silence(round(gap * self.spec.rate))
        elif not self._keeps_time and not -1 < gap < 0:
            self._first_stamp += gap  # only a sudden step counts, not drift or an early stamp
        self._damage_filled = len(self.damage)
        # PyAV's resampler stops checking formats once it passes through, so each gets its own.
        if form != self._form:
            yield from self.flush()
            rate = int(self.spec.rate)
            size = int(self._block_seconds * rate) if self._block_seconds else None
            # Mono goes to both sides as it is. The resampler would lower it by 3 dB.
            is_doubled = (frame.layout.nb_channels, self.spec.channels) == (1, 2)
            layout = frame.layout.name if is_doubled else self._layout
            self._converter, self._form = av.AudioResampler("flt", layout, rate, size), form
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
            if len(block) < self.spec.channels:
                block = block.repeat(2, 0)
            padding = self._count + frame.samples - round(self._exact_seconds * self.spec.rate)
            is_padded = self._exact_seconds and 0 < padding < _MOST_PADDING
            yield self._timed(block[:, :-padding] if is_padded else block)

    def _timed(self, block: Any) -> Timed:
        seconds, self._count = (
            self.start + self._count / self.spec.rate,
            self._count + block.shape[1],
        )
        peak = float(np.abs(block).max(initial=0))
        if peak > (self._peaks[-1][1] if self._peaks else 0):
            self._peaks.append((seconds, peak))
        return Timed("audio", block, seconds)

    def flush(self) -> Iterator[Timed]:
        converter, self._converter, self._form = self._converter, None, ()
        yield from self._blocks(converter.resample(None) if converter else [])
