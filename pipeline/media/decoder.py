"""What the decoders of sound and of pictures share: times, damage and joins."""

from __future__ import annotations

from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import av

from hopline.graph.spec import Spec
from hopline.media.survey import Survey
from hopline.media.timeline import Timed, exact

_PACKETS_AROUND_A_JOIN = 3
_HELD_FRAMES = 4  # the most that a decoder may still give from before a join


class Decoder:
    """Turns one track's packets into a graph's steps, at one spec even if the track changes.

    `spec` and `start` are known once `is_ready`.
    """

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
        """`count` is how many joins the demuxer has passed so far."""
        if count != self._splices:
            self._splices, self._unsure_frames = count, _HELD_FRAMES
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
