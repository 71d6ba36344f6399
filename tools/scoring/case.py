"""One scored file."""

from __future__ import annotations

from dataclasses import dataclass

from hopline.program.value import Array

HEADINGS = {
    "pesq": "PESQ",
    "stoi": "STOI",
    "estoi": "ESTOI",
    "si_sdr": "SI-SDR dB",
    "upper_lsd": "LSD over 4 kHz, dB",
    "start_error": "Start error ms",
    "end_error": "End error ms",
    "within": "% within 100 ms",
    "accuracy": "% right",
    "false_alarms": "False alarms an hour",
    "wer": "Word errors %",
    "psnr": "Luma PSNR dB",
    "itd_error": "ITD error µs",
    "ild_error": "ILD error dB",
}


@dataclass
class Case:
    """A *version* is the input, a baseline or the output. `samples` also has the reference."""

    name: str
    scores: dict[str, dict[str, float]]
    samples: dict[str, Array]
    rate: int | None
    """That of the samples, if they are sound. Otherwise they are RGB pictures."""
