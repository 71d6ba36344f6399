"""Phonemes from espeak-ng. Its licence is the GPL, so it runs as a program that users install."""

from __future__ import annotations

import re
import shutil
import subprocess
import unicodedata
from collections.abc import Sequence

from hopline.errors import HoplineError

_PATIENCE_SECONDS = 30
# It prints a line for each clause that it finds, so its lines cannot be counted off against ours.
# This goes between them. It is given as phonemes, in an order that no language has.
_SEPARATOR = "[[kptkp]]"
# It makes sound of its own even when told to be quiet. At its top speed that takes half as long.
_HURRIED = ("-s", "449", "-z")
_BRACKETS = str.maketrans("[]", "()")
_CHANGE_OF_LANGUAGE = re.compile(r"\([\w-]+\)")


def find_program() -> str:
    if program := shutil.which("espeak-ng"):
        return program
    raise HoplineError(
        "speaking needs the program espeak-ng, which is not on the PATH.\n"
        "Install it: `apt install espeak-ng`, `dnf install espeak-ng`, `brew install espeak-ng`, "
        "or on Windows `winget install eSpeak-NG.eSpeak-NG`."
    )


def _as_plain_line(text: str) -> str:
    """espeak-ng takes what follows [[ as phonemes, and control characters as commands."""
    is_special = ("Cc", "Co", "Cs")
    plain = "".join(" " if unicodedata.category(c) in is_special else c for c in text)
    return plain.translate(_BRACKETS)


def _run(command: list[str], lines: str) -> subprocess.CompletedProcess[bytes]:
    def once() -> subprocess.CompletedProcess[bytes]:
        return subprocess.run(
            command, input=lines.encode(), capture_output=True, timeout=_PATIENCE_SECONDS
        )

    try:
        return once()
    except subprocess.TimeoutExpired:  # the time also passes while we are suspended, as by Ctrl-Z
        return once()


def to_ipa(texts: Sequence[str], language: str) -> list[str]:
    """The phonemes of each text, with spaces between words and without punctuation.

    The texts go to its standard input, where none can be an option, and SSML is not switched on.
    Each must be under 1,000 bytes, which is as much as it reads of a line at once.
    """
    lines = "".join(f"{_SEPARATOR}\n{_as_plain_line(text)}\n" for text in texts)
    command = [find_program(), "-q", "--ipa", "-b", "1", *_HURRIED, "-v", language]
    try:
        done = _run(command, lines)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise HoplineError(f"cannot run espeak-ng: {error}.\nInstall it again.") from None
    separator, *printed = done.stdout.decode(errors="replace").strip().splitlines() or [""]
    found: list[list[str]] = [[]]
    for line in printed:
        if line.strip() == separator.strip():
            found.append([])
        else:
            found[-1] += _CHANGE_OF_LANGUAGE.sub("", line).split()
    if done.returncode or not separator or len(found) != len(texts):
        said = " ".join(done.stderr.decode(errors="replace").split())[:200].rstrip(".")
        raise HoplineError(
            f"espeak-ng failed on {texts[0][:60]!r} in the language '{language}': "
            f"{said or f'its status was {done.returncode}'}.\n"
            "See that `espeak-ng --voices` lists that language, or install a later version."
        )
    return [" ".join(words) for words in found]
