"""One sound track's packets to a graph's samples, with silence in place of what is missing."""

from __future__ import annotations

from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import av
import numpy as np

from hopline.graph.spec import Spec
from hopline.media.decoder import Decoder
from hopline.media.integrity import is_partial_mp3_frame
from hopline.media.layouts import speakers_of
from hopline.media.survey import Survey
from hopline.media.timeline import Timed, exact

_MOST_PADDING = 4096  # samples
# A gap is how many seconds a frame's stamp lies after the end of the sound before it.
_SLIP = Fraction(3, 100)  # the largest gap that may be left between sound and pictures
_JITTER = Fraction(45, 1000)  # the largest that browsers and phones write where nothing is missing
_HOLE = Fraction(1, 4)  # the smallest that the user is told of, in a film
_LONGEST_GAP = 3600  # beyond this, the stamp itself is taken to be wrong
_FULL_BAND_RATE = 44100  # from which a rate holds all that can be heard
_CHECKED_CODECS = ("flac", "wavpack", "tta", "ac3", "eac3")  # whose packets have check sums
_PCM_FORMATS = ("u8", "mulaw", "alaw", "s24", "s32", "f32", "f64")


def _sample_format(codec: str, decoded: Any) -> str:
    """The least that holds a track's samples, by FFmpeg's name. Lossy tracks get s16."""
    if codec.startswith("pcm_"):
        return next((x for x in _PCM_FORMATS if x in codec.replace("s8", "u8")), "s16")
    name = decoded.name if decoded else ""
    if codec == "wavpack" and name.startswith("flt"):
        return "f32"
    return "s24" if name.startswith("s32") else "s16"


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
        # WavPack has a lossy mode too, but hardly anyone uses it.
        self._is_lossless |= self.codec == "wavpack"
        if self.codec in _CHECKED_CODECS:
            stream.codec_context.options = {"err_detect": "crccheck+explode"}
        self._damage_filled = 0  # how much of `damage` has had its silence
        self.sample_format = _sample_format(self.codec, stream.codec_context.format)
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
            return  # the sound has already passed this frame's time
        yield from self._close_gap(gap)
        yield from self._convert(frame)

    def _close_gap(self, gap: Fraction) -> Iterator[Timed]:
        """Gives silence for sound that is missing. Other gaps only show that the stamps are off."""
        follows_damage = len(self.damage) > self._damage_filled
        is_spliced, self._unsure_frames = self._unsure_frames > 0, max(self._unsure_frames - 1, 0)
        if is_spliced and not self._keeps_time:
            self._first_stamp += gap
        elif self._harmless_gap(follows_damage) < gap < _LONGEST_GAP:
            if not follows_damage and not self._keeps_time:
                self.damage.append(self.end)
            if gap > _HOLE and not self.holes and not is_spliced:
                self.holes.append((self.end, gap))
            yield from self.flush()
            yield from self._silence(round(gap * self.spec.rate))
        elif not self._keeps_time and not -1 < gap < 0:
            self._first_stamp += gap  # only a sudden step counts, not drift or an early stamp
        self._damage_filled = len(self.damage)

    def _harmless_gap(self, follows_damage: bool) -> Fraction:
        """The largest that does not mean that sound is missing."""
        has_exact_stamps = self.codec in _CHECKED_CODECS and not self._keeps_time
        if follows_damage or has_exact_stamps:
            return _SLIP / 10
        return _SLIP if self._keeps_time else _JITTER

    def _convert(self, frame: Any) -> Iterator[Timed]:
        # PyAV's resampler stops checking formats once it passes through, so each gets its own.
        form = (frame.format.name, frame.layout.name, frame.sample_rate)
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
        seconds = self.start + self._count / self.spec.rate
        self._count += block.shape[1]
        peak = float(np.abs(block).max(initial=0))
        if peak > (self._peaks[-1][1] if self._peaks else 0):
            self._peaks.append((seconds, peak))
        return Timed("audio", block, seconds)

    def flush(self) -> Iterator[Timed]:
        converter, self._converter, self._form = self._converter, None, ()
        yield from self._blocks(converter.resample(None) if converter else [])
