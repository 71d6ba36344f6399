"""SMPTE timecodes, as HH:MM:SS:FF. A semicolon before the frames marks drop-frame counting."""

from __future__ import annotations

import re
from fractions import Fraction

_FORM = re.compile(r"(\d\d):(\d\d):(\d\d)([:;.])(\d+)")


def moved(timecode: str, seconds: Fraction, rate: Fraction, new_rate: Fraction) -> str:
    """That of the frame so many seconds later, in video that now has `new_rate`."""
    if not (match := _FORM.fullmatch(timecode)) or (not seconds and rate == new_rate):
        return timecode
    hours, minutes, whole_seconds, frames = (int(match[group]) for group in (1, 2, 3, 5))
    minutes += 60 * hours
    # Drop-frame counting skips the first numbers of each minute, but not of every tenth.
    skipped = round(rate) // 15 if match[4] != ":" else 0
    count = (60 * minutes + whole_seconds) * round(rate) + frames
    count -= skipped * (minutes - minutes // 10)
    base = max(round(new_rate), 1)
    count = count * base // max(round(rate), 1) + round(seconds * new_rate)
    skipped = base // 15 if skipped and base % 30 == 0 else 0
    tens, rest = divmod(count, 600 * base - 9 * skipped)
    count += skipped * (9 * tens + max(rest - skipped, 0) // (60 * base - skipped))
    whole, frames = divmod(count, base)
    mark = ";" if skipped else ":"
    return f"{whole // 3600 % 24:02}:{whole // 60 % 60:02}:{whole % 60:02}{mark}{frames:02}"
