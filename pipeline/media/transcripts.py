"""Events as text: for a terminal, as JSON Lines, or as subtitles. Their words stay words."""

from __future__ import annotations

import bisect
import dataclasses
import html
import itertools
import json
import math
import shutil
import sys
import textwrap
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from hopline.errors import HoplineError, suggest
from hopline.events import Event, events_in
from hopline.media.output_file import OutputFile
from hopline.media.targets import EVENT_SUFFIXES, PIPE, TERMINAL
from hopline.media.timeline import Timed, clock
from hopline.media.writer import writing

LINE_LETTERS = 42  # with two lines to a cue
_CLEAR_LINE = "\r\x1b[K"
_JOINER = "\N{WORD JOINER}"


def plain(text: str) -> str:
    """One line, without the control characters that a terminal would obey."""
    return " ".join("".join(" " if unicodedata.category(c) == "Cc" else c for c in text).split())


def _label(event: Event) -> str:
    """What a reader sees of an event that is over. Others have nothing to show."""
    if event.type in ("partial", "speech_start"):
        return ""
    return "[speech]" if event.type == "speech_end" else plain(event.text)


def cues(event: Event, letters: int = LINE_LETTERS) -> Iterator[tuple[float, float, list[str]]]:
    """A long text gives several cues, each of which lasts until the next one's first word."""
    words = _label(event)
    count = max(math.ceil(len(words) / (1.7 * letters)), 1)
    even = len(words) // (2 * count) + 6  # so that no cue is left with a word or two
    lines = textwrap.wrap(words, letters if len(words) <= letters else min(even, letters))
    start = event.start
    for first in range(0, len(lines), 2):
        end = _time_of_rest(event, lines[: first + 2], lines[first + 2 :])
        yield start, end, lines[first : first + 2]
        start = end


def _time_of_rest(event: Event, shown: list[str], rest: list[str]) -> float:
    """Without times that fit its words, a text is shared out evenly by its letters."""
    if not rest:
        return event.end
    words = event.words or ()
    counts = [_letter_count(word.text) for word in words]
    if sum(counts) != _letter_count("".join(shown + rest)):  # a node may have changed the text
        share = sum(map(len, shown)) / sum(map(len, shown + rest))
        return event.start + share * (event.end - event.start)
    passed = bisect.bisect(list(itertools.accumulate(counts)), _letter_count("".join(shown)))
    return words[passed].start


def _letter_count(text: str) -> int:
    return len(plain(text).replace(" ", ""))


def _for_srt(line: str) -> str:
    """SubRip has no escapes, so what a player would read as markup is parted by an unseen mark."""
    for markup in ("-->", "<", "{", "\\"):
        line = line.replace(markup, markup[:2] + _JOINER + markup[2:])
    return line + _JOINER if line.isdecimal() else line  # a bare number would begin a cue


def _for_vtt(line: str) -> str:
    return html.escape(line, quote=False)


def _as_json_line(event: Event) -> str:
    fields = {name: x for name, x in dataclasses.asdict(event).items() if x not in (None, "")}
    return json.dumps(fields | {"start": round(event.start, 3), "end": round(event.end, 3)}) + "\n"


class TranscriptWriter:
    """Writes events as JSON lines, subtitles or plain text, to a file or to standard output."""

    def __init__(self, target: str, force: bool = False, live: bool = False) -> None:
        self._form = {TERMINAL: TERMINAL, PIPE: ".jsonl"}.get(target) or Path(target).suffix.lower()
        if self._form not in (TERMINAL, *EVENT_SUFFIXES):
            raise HoplineError(
                f"{target} cannot hold events.\n{suggest(self._form, EVENT_SUFFIXES)}"
            )
        self._target, self._count = target, 0
        self.file = None if target in (TERMINAL, PIPE) else OutputFile(target, force, live)
        self._stream: IO[str] = (
            self.file.open("w", encoding="utf-8", newline="\n") if self.file else sys.stdout
        )
        if self._form == ".vtt":
            self._send("WEBVTT\n\n")

    def _send(self, text: str) -> None:
        with writing(self._target):
            encoding = self._stream.encoding  # type: ignore[attr-defined]
            self._stream.write(text.encode(encoding, "replace").decode(encoding))
            self._stream.flush()

    def write(self, item: Timed) -> None:
        for event in events_in(item.data):
            self._send(self._text(event))

    def _text(self, event: Event) -> str:
        if self._form == ".jsonl":
            return _as_json_line(event)
        if self._form == ".txt":
            return f"{label}\n" if (label := _label(event)) else ""
        if self._form == TERMINAL:
            return self._for_terminal(event)
        return "".join(self._numbered_cue(*cue) for cue in cues(event))

    def _numbered_cue(self, start: float, end: float, lines: list[str]) -> str:
        self._count += 1
        mark, escape = (",", _for_srt) if self._form == ".srt" else (".", _for_vtt)
        times = f"{clock(start, mark)} --> {clock(end, mark)}"
        return "\n".join([str(self._count), times, *map(escape, lines)]) + "\n\n"

    def _for_terminal(self, event: Event) -> str:
        clear = _CLEAR_LINE if self._stream.isatty() else ""
        if event.type == "partial" and clear:
            text, room = plain(event.text), shutil.get_terminal_size().columns - 1
            hidden = max(len(text) - room, 0)
            settled = max(event.settled or 0, hidden)
            return f"{clear}{text[hidden:settled]}\x1b[2m{text[settled:]}\x1b[0m"
        times = f"{clock(event.start, '.')[:-1]}  {clock(event.end, '.')[:-1]}"
        return f"{clear}{times}  {label}\n" if (label := _label(event)) else clear

    def finish(self) -> None:
        if self.file:
            with writing(self._target):
                self.file.commit()

    def discard(self) -> None:
        if self.file:
            self.file.discard()
