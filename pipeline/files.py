"""Files that appear whole or not at all."""

from __future__ import annotations

import secrets
from pathlib import Path


def partial_path(path: Path) -> Path:
    """An unused name in the same folder, so that a rename to `path` is atomic."""
    return path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.part")


def write_atomically(path: Path, content: bytes) -> None:
    partial = partial_path(path)
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
