"""Text from a file, or from standard input as it comes."""

from __future__ import annotations

import codecs
import itertools
import json
import os
import queue
import threading
from collections.abc import Iterator
from pathlib import Path

from hopline import files
from hopline.errors import HoplineError
from hopline.media import targets

MOST_FILE_BYTES = 2**24
_PART = 4096  # characters of a file, or bytes of a pipe
_STDIN, _POLL_SECONDS = 0, 0.25


def read_text(target: str) -> Iterator[str]:
    """The text in parts. A file is checked at once. A silent pipe gives "" now and then."""
    if target == targets.PIPE:
        return _decoded(_standard_input())
    if targets.is_live(target) or targets.is_url(target) or Path(target).is_dir():
        raise HoplineError(
            f"this graph takes text, which {targets.shown(target)} is not.\n"
            "Give it one text file, or - for standard input."
        )
    text = _without_nul(files.read_text(Path(target), MOST_FILE_BYTES), target)
    return (text[start : start + _PART] for start in range(0, len(text), _PART))


def _without_nul(text: str, name: str) -> str:
    if "\0" in text:
        raise HoplineError(f"{name} is not plain text: it holds NUL.\nSave it as UTF-8 text.")
    return text


def _standard_input() -> Iterator[bytes]:
    """A pipe may stay silent for ever, so a thread reads it, and can be left behind."""
    parts = queue.Queue[bytes | OSError](1)

    def read_all() -> None:
        try:
            while part := os.read(_STDIN, _PART):
                parts.put(part)
            parts.put(b"")
        except OSError as error:
            parts.put(error)

    threading.Thread(target=read_all, name="hopline-text", daemon=True).start()
    while True:
        try:
            part = parts.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            yield b""
            continue
        if isinstance(part, OSError):
            raise HoplineError(f"cannot read standard input: {part.strerror}.\nGive a file.")
        if not part:
            return
        yield part


def _tells_encoding(first: bytes) -> bool:
    """Four bytes always do. A line as short as "Hi" must not wait for the next, though."""
    return len(first) >= 4 or (len(first) >= 2 and first.isascii() and b"\0" not in first)


def _decoded(parts: Iterator[bytes]) -> Iterator[str]:
    """In the encodings that a file may have."""
    first = b""
    while not _tells_encoding(first) and (part := next(parts, None)) is not None:
        first += part
        yield ""
    decoder = codecs.getincrementaldecoder(json.detect_encoding(first))()
    try:
        for part in itertools.chain([first], parts):
            yield _without_nul(decoder.decode(part), "standard input")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError:
        raise HoplineError("standard input is not UTF-8 text.\nSend it as UTF-8.") from None
