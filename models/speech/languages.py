"""Which language a stream is in, from one utterance to the next. This needs no torch."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

_MEMORY_SECONDS = 5  # of speech
_UNHEARD_SECONDS = 0.3  # what a language that nobody has spoken yet counts for
_TELLING_SECONDS = 2.5  # a shorter utterance is believed less than it claims, and a longer more


@dataclass
class LanguageFollower:
    """Chooses each utterance's language, with a preference for those that were just spoken.

    A word or two tell little. The longer an utterance is, the less that preference matters.
    """

    recent_seconds: dict[str, float] = field(default_factory=dict)

    def choose(self, chances: Mapping[str, float], seconds: float) -> str:
        """Takes the chance of each language, by one utterance alone, and remembers it."""
        recent = self.recent_seconds
        power = seconds / _TELLING_SECONDS
        kept = math.exp(-seconds / _MEMORY_SECONDS)
        self.recent_seconds = {
            name: kept * recent.get(name, 0) + (1 - kept) * _MEMORY_SECONDS * chance
            for name, chance in chances.items()
        }
        return max(
            chances, key=lambda x: chances[x] ** power * (recent.get(x, 0) + _UNHEARD_SECONDS)
        )
