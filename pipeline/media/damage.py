"""Says where an input was damaged, from what its decoders met and what its header promised."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import av

from hopline.media import integrity
from hopline.media.decoder import Decoder
from hopline.media.demuxer import Demuxer

_SHORTFALL_SECONDS = 0.15  # headers of lossy formats count their padding too


@dataclass(frozen=True)
class Damage:
    """Puts into words what was found wrong with an input."""

    demuxer: Demuxer
    path: Path | None
    start: Fraction

    def problems(self, decoder: Decoder, until: float) -> list[str]:
        """Each completes a sentence that begins with the input's name."""
        at_end = self._problems_at_end(decoder) if until == math.inf else []
        return self._problems_inside(decoder, until) + at_end

    def _problems_inside(self, decoder: Decoder, until: float) -> list[str]:
        first = 0 if self.start else -math.inf  # a seek may land in mid-frame
        last = decoder.end - _SHORTFALL_SECONDS if until == math.inf else until
        if inside := [at for at in decoder.damage if first < at < last]:
            return [f"is damaged at {float(inside[0]):.2f} s ({len(inside)} packet(s) in all)"]
        holes = [x for x in decoder.holes if first < x[0] < until and not self.demuxer.is_network]
        return [f"lacks {float(x):.2f} s of sound at {float(at):.2f} s" for at, x in holes[:1]]

    def _problems_at_end(self, decoder: Decoder) -> list[str]:
        decoded, path = float(decoder.end - decoder.start), self.path
        promised = self._promised_seconds(decoder, path) if path and not self.start else 0
        if promised > decoded + _SHORTFALL_SECONDS:
            return [f"ends at {decoded:.2f} s, but its header says {promised:.2f} s"]
        is_cut = self.demuxer.is_damaged or any(
            at >= decoder.end - _SHORTFALL_SECONDS for at in decoder.damage
        )
        is_cut = is_cut or bool(path and integrity.is_cut(path, self.demuxer.container.format.name))
        return [f"is cut off or damaged at its end, at {decoded:.2f} s"] if is_cut else []

    def _promised_seconds(self, decoder: Decoder, path: Path) -> float:
        kind, stream = self.demuxer.container.format.name, decoder.stream
        # Their lengths are placeholders, guesses, or those of the whole file.
        is_estimate = kind in ("wav", "aiff", "au", "aac", "ac3", "eac3", "asf") or (
            kind == "mp3" and not integrity.mp3_states_its_length(path)
        )
        if is_estimate:
            return 0
        hours, _, rest = stream.metadata.get("DURATION", "").partition(":")  # Matroska's
        if hours.isdecimal() and re.fullmatch(r"\d\d:\d\d\.\d*", rest):
            end = 3600 * int(hours) + 60 * int(rest[:2]) + float(rest[3:])
            seconds = end - float(decoder.start) - (stream.container.start_time or 0) / av.time_base
        else:
            seconds = float((stream.duration or 0) * (stream.time_base or 0))
        # A film's last frame may be held on screen, so its pictures may end a second early.
        return seconds - 1 if stream.type == "video" else seconds
