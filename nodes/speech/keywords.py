"""Spoken commands."""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from hopline.events import Event, event_steps
from hopline.files import digest
from hopline.graph.node import Live, Mismatch, Specs
from hopline.graph.roles import Listener
from hopline.graph.spec import Spec
from hopline.models.header import read_header
from hopline.models.speech.configs import HOP
from hopline.nodes.base import BuiltIn
from hopline.nodes.speech.activity import Share, require_mono
from hopline.nodes.weights import Weights
from hopline.program.value import FLOAT, Array

# In seconds.
_SMOOTHING = Fraction(1, 8)
_REST = Fraction(3, 4)  # after each event, so that one word does not give several
_WORD = 1.0  # how long a word is taken to last


def _words(model: str) -> list[str]:
    return list(read_header(Path(model), "keywords")[1]["words"])


class KeywordProbability(BuiltIn):
    """Gives, every 16 ms, the chance that the last second of mono 16 kHz audio held each word."""

    model: Weights = "keywords"
    """A shipped model, or a file that `hopline train` wrote."""

    def output_specs(self, inputs: Specs) -> Spec:
        return Spec("features", require_mono(inputs).rate / HOP, (1, len(_words(self.model))))

    def fingerprint(self) -> str:
        return digest(self.model)

    def build(self, inputs: Specs) -> Callable[..., Any]:
        from hopline.models import storage
        from hopline.models.speech.detectors import Probabilities

        return Probabilities(storage.load(Path(self.model)))


class Keywords(Listener):
    """Gives an event when a word's probability, averaged over 125 ms, passes a threshold."""

    listens_for = "keyword"
    model: Weights = "keywords"
    """The same model as the `keyword_probability` node before it has."""
    threshold: Live[Share] = 0.8
    """Higher gives fewer false alarms, and more misses."""

    def output_specs(self, inputs: Specs) -> Spec:
        spec, count = inputs["in"], len(_words(self.model))
        if spec.shape != (1, count):
            fix = "Connect a `keyword_probability` node with the same model."
            raise Mismatch("in", f"the chances of {count} words", spec.form, fix)
        return Spec.events(spec.rate)

    def open(self, inputs: Specs) -> None:
        rate = inputs["in"].rate
        self._words = np.array(_words(self.model))
        self._recent = np.zeros((len(self._words), math.ceil(_SMOOTHING * rate)), FLOAT)
        self._rate, self._rest = float(rate), math.ceil(_REST * rate)
        self._position = self._resting_until = 0

    def has_heard(self) -> bool:
        return self._resting_until > 0

    def process(self, *chunks: Array) -> Array:
        size, count = self._recent.shape[1], chunks[0].shape[-1]
        chances = np.concatenate([self._recent, chunks[0][0]], 1)
        means = np.lib.stride_tricks.sliding_window_view(chances[:, 1:], size, 1).mean(-1)
        events, first = event_steps(count), self._position
        for index in np.flatnonzero(means.max(0) > self.live("threshold", count)).tolist():
            if first + index >= self._resting_until:
                end = (first + index) / self._rate
                word = str(self._words[means[:, index].argmax()])
                score = round(float(means[:, index].max()), 3)
                events[0, index] = [Event("keyword", max(end - _WORD, 0), end, word, score)]
                self._resting_until = first + index + self._rest
        self._recent = chances[:, -size:]
        self._position += count
        return events
