"""A command line in parts, read leniently, since the real parser has already refused it."""

from __future__ import annotations

import difflib
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from hopline.media import targets
from hopline.tools import console

Option = tuple[str, str | None]
INPUT_FLAGS, OUTPUT_FLAGS = ("-i", "--input"), ("-o", "--output")
OTHER_FLAGS = {
    "--in": "-i",
    "--out": "-o",
    "--overwrite": "--force",
    "-y": "--force",
}
BACKENDS = {"cpu": "native", "cuda": "cuda", "gpu": "cuda"}


class NoGuess(Exception):
    """What was meant is unclear, or would fail too."""


@dataclass
class Line:
    """`takes_value` has every flag of the command."""

    command: str
    takes_value: Mapping[str, bool]
    loose: list[str] = field(default_factory=list)
    """The words that are neither a flag nor its value."""
    options: list[Option] = field(default_factory=list)
    piped_text: str | None = None

    def values(self, *flags: str) -> list[str]:
        return [value for flag, value in self.options if flag in flags and value is not None]

    def as_typed(self) -> str:
        """With the inputs first, and then the outputs."""
        options = sorted(
            self.options, key=lambda each: (each[0] not in INPUT_FLAGS, each[0] not in OUTPUT_FLAGS)
        )
        flags = [word for option in options for word in option if word is not None]
        typed = console.as_typed([self.command, *map(_without_url, [*self.loose, *flags])])
        if self.piped_text is None:
            return typed
        return f"{console.as_typed([_without_url(self.piped_text)], program='echo')} | {typed}"


def _without_url(word: str) -> str:
    """A URL may hold a password or a key, and would not work once those were cut from it."""
    name, equals, rest = word.partition("=")
    if equals and name.isidentifier() and targets.is_url(rest):
        return f"{name}=URL"
    return "URL" if targets.is_url(word) else word


def close_to(word: str, known: Collection[str]) -> str | None:
    """Only a slip of the fingers, since `denoise` must not pass for `devices`."""
    return next(iter(difflib.get_close_matches(word.lower(), known, 1, cutoff=0.75)), None)


def flag_close_to(flag: str, known: Collection[str]) -> str | None:
    """Never `--force`, which would turn a slip such as `--no-force` into a lost file."""
    return close_to(f"--{flag.lstrip('-')}", set(known) - {"--force"})


def _takes_next_word(flag: str, word: str, takes_value: Mapping[str, bool]) -> bool:
    if _is_flag(word) or flag.lstrip("-") in BACKENDS:
        return False
    for meant in (flag, OTHER_FLAGS.get(flag), flag_close_to(flag, takes_value)):
        if meant and meant in takes_value:
            return takes_value[meant]
    return not os.path.lexists(word)


def _is_flag(word: str) -> bool:
    return word.startswith("-") and word.lstrip("-")[:1].isalpha()


def split(command: str, words: Sequence[str], takes_value: Mapping[str, bool]) -> Line:
    line, left = Line(command, takes_value), list(words)
    while left:
        word = left.pop(0)
        flag, equals, value = word.partition("=")
        if not _is_flag(word):
            line.loose.append(word)
        elif equals:
            line.options.append((flag, value))
        elif word == "--set" and len(left) > 1 and "=" not in left[0] and not _is_flag(left[1]):
            line.options.append((flag, f"{left.pop(0)} {left.pop(0)}"))  # a name, and its value
        else:
            follows = bool(left) and _takes_next_word(flag, left[0], takes_value)
            line.options.append((flag, left.pop(0) if follows else None))
    return line
