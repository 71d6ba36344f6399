"""Files that appear whole or not at all, and text as editors save it."""

from __future__ import annotations

import codecs
import secrets
from pathlib import Path

from hopline.errors import HoplineError


def read_text(path: Path, most_bytes: int) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(most_bytes + 1)
    except OSError as error:
        raise HoplineError(f"cannot read {path}: {error.strerror}.\nCheck the path.") from None
    if len(raw) > most_bytes:
        raise HoplineError(f"{path} is over {most_bytes >> 20} MiB: too large.\nCheck the path.")
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if wide else "utf-8-sig")
        if "\0" in text[:100]:  # as UTF-16 without its mark is
            raise UnicodeDecodeError("utf-8", raw, 0, 1, "")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise HoplineError(f"{path}:{line}: this is not UTF-8 text.\nSave it as UTF-8.") from None
    return text.replace("\N{NO-BREAK SPACE}", " ")


def partial_path(path: Path) -> Path:
    """An unused name in the same folder, so that a rename to `path` is atomic."""
    return path.with_name(f".{path.name[:56]}.{secrets.token_hex(4)}.part")


def write_atomically(path: Path, content: bytes) -> None:
    partial = partial_path(path)
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
