"""Rates and durations, as people write them."""

from __future__ import annotations

import re
import unicodedata
from fractions import Fraction
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

LOWEST_RATE, HIGHEST_RATE = 1000, 768_000
HIGHEST_FRAME_RATE = 1000
_FRAMES = {"": 1, "fps": 1, "hz": 1}
_QUANTITY = re.compile(r"\s*(\d{1,12}(?:\.\d{0,12})?|\.\d{1,12})(e[+-]?\d)?\s*([a-zμ]*)\s*")
_SECONDS = {
    "s": 1,
    "ms": Fraction(1, 1000),
    "us": Fraction(1, 10**6),
    "μs": Fraction(1, 10**6),
    "sec": 1,
    "min": 60,
}
_HERTZ = {"": 1, "hz": 1, "k": 1000, "khz": 1000}


def _quantity(given: Any, units: dict[str, Any], examples: str) -> Fraction:
    text = unicodedata.normalize("NFKC", str(given)[:100]).lower()
    if re.search(r"\d,\d", text):
        raise ValueError(f"the comma in '{text}' could mean two things. Write it as {examples}")
    match = _QUANTITY.fullmatch(text)
    if not match or match[3] not in units:
        raise ValueError(f"cannot read '{text}'. Write it as {examples}")
    return Fraction(match[1] + (match[2] or "")) * Fraction(units[match[3]])


def seconds(given: Any) -> Fraction:
    """A bare number is refused: 48 could be seconds or milliseconds."""
    if isinstance(given, Fraction):
        return given
    if ratio := re.fullmatch(r"(\d{1,18}/[1-9]\d{0,17}) ?s", str(given)[:100]):  # as in 1/30s
        return Fraction(ratio[1])
    return Fraction(0) if given in (0, "0") else _quantity(given, _SECONDS, "48ms or 1.5s")


def sample_rate(given: Any) -> int:
    rate = _quantity(given, _HERTZ, "16000, 16k or 44.1 kHz")
    if rate.denominator > 1 or not LOWEST_RATE <= rate <= HIGHEST_RATE:
        raise ValueError(
            f"{float(rate):g} Hz is not a sample rate. "
            f"Give a whole number from {LOWEST_RATE} to {HIGHEST_RATE}"
        )
    return int(rate)


def frame_rate(given: Any) -> Fraction:
    """29.97 and its kin are read as the exact 30000/1001."""
    over, _, under = str(given).partition("/")
    examples = "25, 29.97 or 30000/1001"
    rate, parts = (_quantity(x, _FRAMES, examples) for x in (over, under or 1))
    if not parts or not Fraction(1, 1000) <= rate / parts <= HIGHEST_FRAME_RATE:
        raise ValueError(f"{given} is not a frame rate. Give one up to {HIGHEST_FRAME_RATE}")
    broadcast = Fraction(round(rate * 1.001) * 1000, 1001)
    is_broadcast = not under and rate > 20 and abs(rate - broadcast) < 0.005
    return broadcast if is_broadcast else (rate / parts).limit_denominator(100_000)


def bit_rate(given: Any) -> int:
    units = {"": 1, "k": 1000, "kbps": 1000, "kbit": 1000}
    rate = _quantity(given, units, "96k or 96000")
    if not 500 <= rate <= 10**7:
        raise ValueError(f"{float(rate):g} bits a second is no bit rate. Write it as 96k")
    return round(rate)


def _frequency(given: Any) -> Any:
    return float(_quantity(given, _HERTZ, "80, 80 Hz or 3k")) if isinstance(given, str) else given


def _decibels(given: Any) -> Any:
    return (
        re.sub(r"(?i)\s*(db|dbfs|lufs)\s*$", "", given[:100]) if isinstance(given, str) else given
    )


def hertz(rate: Fraction | int) -> str:
    return f"{float(rate):.6g} Hz"


def milliseconds(time: Fraction | float) -> str:
    return f"{round(float(time) * 1000, 2):g} ms"


def compute_time(seconds: float) -> str:
    if seconds < 1e-6:
        return "<1 µs"
    return f"{seconds * 1000:.2f} ms" if seconds >= 0.001 else f"{seconds * 1e6:.0f} µs"


def unit(symbol: str) -> Any:
    """Marks a parameter with the unit that the studio shows beside its value."""
    return Field(json_schema_extra={"unit": symbol})


Rate = Annotated[int, BeforeValidator(sample_rate)]
IN_HERTZ, IN_DECIBELS = BeforeValidator(_frequency), BeforeValidator(_decibels)
FrameRate = Annotated[Fraction, BeforeValidator(frame_rate)]
Duration = Annotated[Fraction, BeforeValidator(seconds), unit("s")]
