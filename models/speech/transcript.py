"""A text with the time of each character, so that it can be cut and joined. This needs no torch."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass

from hopline.events import Word
from hopline.models.speech.repetition import first_loop

Span = tuple[float, float]
# As their letters' names begin in Unicode. These scripts put no space between words.
_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")


def _is_unspaced(character: str) -> bool:
    return character.isalpha() and unicodedata.name(character, "").startswith(_UNSPACED)


@dataclass(frozen=True)
class Transcript:
    """What a recogniser heard in one stretch of sound."""

    text: str = ""
    spans: tuple[Span, ...] = ()
    """For each character, the seconds at which its token starts and ends."""

    @classmethod
    def of(cls, pieces: Iterable[tuple[str, Span]]) -> Transcript:
        """The pieces in a row, with one space between words and none at the ends."""
        characters = [(character, span) for text, span in pieces for character in text]
        text = "".join(character for character, _ in characters)
        kept = [
            (" " if run[0].isspace() else run[0], characters[run.start()][1])
            for run in re.finditer(r"\S|(?<=\S)\s+(?=\S)", text)
        ]
        return cls("".join(character for character, _ in kept), tuple(span for _, span in kept))

    def then(self, other: Transcript, seconds: float) -> Transcript:
        """With `other` after it, whose sound began so much later."""
        later = [(start + seconds, end + seconds) for start, end in other.spans]
        pieces = zip(f"{self.text} {other.text}", [*self.spans, (0, 0), *later], strict=True)
        return Transcript.of(pieces)

    def without_loops(self) -> Transcript:
        """With one round of each."""
        text, spans = self.text, self.spans
        while loop := first_loop(text):
            text = text[: loop.start] + text[loop.stop :]
            spans = spans[: loop.start] + spans[loop.stop :]
        return Transcript(text, spans)

    def words(self, offset: float, start: float, end: float) -> tuple[Word, ...]:
        """Their times are `offset` later than the spans, and lie between `start` and `end`."""

        def moved(seconds: float) -> float:
            return min(max(round(seconds + offset, 3), start), end)

        words = []
        for places in self._places_of_words():
            # Whisper gives the pause after a word to its punctuation.
            said = [place for place in places if self.text[place].isalnum()] or places
            text = self.text[places[0] : places[-1] + 1]
            words.append(Word(text, moved(self.spans[said[0]][0]), moved(self.spans[said[-1]][1])))
        return tuple(words)

    def _places_of_words(self) -> list[list[int]]:
        """In a script without spaces, each token counts as a word."""
        words: list[list[int]] = []
        for run in re.finditer(r"\S+", self.text):
            words.append([])
            for place in range(*run.span()):
                is_new_token = self.spans[place] != self.spans[place - 1]
                may_start_word = is_new_token and _is_unspaced(self.text[place])
                if may_start_word and any(self.text[x].isalnum() for x in words[-1]):
                    words.append([])
                words[-1].append(place)
        return words
