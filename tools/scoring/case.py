"""One scored file, and the means over many."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from hopline.program.value import Array
from hopline.tools.scoring.measures import OCTAVE_CENTRES_HZ

HEADINGS = {
    "pesq": "PESQ",
    "stoi": "STOI",
    "estoi": "ESTOI",
    "si_sdr": "SI-SDR dB",
    "top_si_sdr": "SI-SDR over 8.5 kHz, dB",
    "upper_lsd": "LSD over 4 kHz, dB",
    "dnsmos_voice": "DNSMOS voice",
    "dnsmos_background": "DNSMOS background",
    "dnsmos_overall": "DNSMOS overall",
    "far_echo": "AECMOS echo, far end alone",
    "double_echo": "AECMOS echo, double talk",
    "double_voice": "AECMOS voice, double talk",
    "near_voice": "AECMOS voice, near end alone",
    "level": "Level change dB",
    **{f"octave_{centre}": f"Change at {centre} Hz, dB" for centre in OCTAVE_CENTRES_HZ},
    "start_error": "Start error ms",
    "end_error": "End error ms",
    "within": "% within 100 ms",
    "accuracy": "% right",
    "false_alarms": "False alarms an hour",
    "wer": "Word errors %",
    "psnr": "Luma PSNR dB",
    "flicker": "Mask flicker, ‰ of the frame",
    "still_change": "Mask change where still, ‰",
    "lag": "Mask lag, frames",
    "psnr_sensor": "PSNR with sensor noise, dB",
    "psnr_behind": "PSNR behind motion, dB",
    "psnr_cut": "PSNR after a cut, dB",
    "ssim": "SSIM",
    "luma_flicker": "Flicker, of 255",
    "psnr_compressed": "PSNR with compressed noise, dB",
    "psnr_clean": "PSNR of clean video, dB",
    "itd_error": "ITD error µs",
    "ild_error": "ILD error dB",
    "processor": "% of a core",
}
Scores = dict[str, dict[str, float]]
"""By version, and then by metric. A version is the input, a baseline, a peer or the output."""


@dataclass
class Case:
    """One scored file. `samples` holds each version's sound or picture, and the reference's."""

    name: str
    scores: Scores
    samples: dict[str, Array]
    rate: int | None
    """That of the samples, if they are sound. Otherwise they are RGB pictures."""
    weights: dict[str, float] = field(default_factory=dict)
    """What the case counts for in a metric's mean, where that is not 1: its words, or seconds."""


def means(cases: Sequence[Case]) -> Scores:
    """Each metric's mean is over the cases that have it."""
    values: dict[str, dict[str, list[tuple[float, float]]]] = {}
    for case in cases:
        for version, scores in case.scores.items():
            for metric, value in scores.items():
                weighted = (value, case.weights.get(metric, 1))
                values.setdefault(version, {}).setdefault(metric, []).append(weighted)
    return {
        version: {metric: _weighted_mean(pairs) for metric, pairs in metrics.items()}
        for version, metrics in values.items()
    }


def _weighted_mean(pairs: Sequence[tuple[float, float]]) -> float:
    return statistics.fmean([value for value, _ in pairs], [weight for _, weight in pairs])


def as_rows(scores: Scores) -> list[list[str]]:
    """A table's cells: for each metric its heading, and then its value in each version."""
    return [
        [heading, *(f"{each[metric]:.3f}" if metric in each else "" for each in scores.values())]
        for metric, heading in HEADINGS.items()
        if any(metric in each for each in scores.values())
    ]
