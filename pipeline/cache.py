"""The compile cache. An entry that is damaged, or could be someone else's, is never used."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

import platformdirs

from hopline.errors import HoplineWarning
from hopline.files import write_atomically

_DIGEST_BYTES = 32
_MOST_BYTES = 2**30
_LISTED_APART = ("nodes", "models")
# These folders only run what is compiled, so an edit to them leaves the cache valid.
_NOT_COMPILED_IN = ("tools", "serve", "run", "export", "live", "api", "engine")


def folder() -> Path:
    return Path(os.environ.get("HOPLINE_CACHE") or platformdirs.user_cache_dir("hopline"))


def _source_files() -> list[Path]:
    """In a clone, the engine, the nodes and the models lie in separate folders."""
    engine = Path(__file__).parent
    files = [
        path
        for path in sorted(engine.rglob("*.py"))
        if path.relative_to(engine).parts[0] not in _LISTED_APART + _NOT_COMPILED_IN
    ]
    for package in ("hopline.nodes", "hopline.models"):
        spec = importlib.util.find_spec(package)
        assert spec is not None and spec.origin is not None
        files += sorted(Path(spec.origin).parent.rglob("*.py"))
    return files


@functools.cache
def code_digest() -> str:
    """Of Hopline's own source, and the versions of what it compiles with."""
    versions = [sys.version, *map(importlib.metadata.version, ("torch", "numpy"))]
    digest = hashlib.sha256(repr(versions).encode())
    for path in _source_files():
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _private_folder() -> Path | None:
    path = folder()
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = path.stat()
    except OSError as error:
        _bypass(f"cannot be made ({error.strerror})")
        return None
    # Entries are machine code and pickles: whoever can write them can run code as this user.
    if sys.platform != "win32" and (status.st_uid != os.getuid() or status.st_mode & 0o022):
        _bypass("can be written by other users")
        return None
    return path


def _bypass(reason: str) -> None:
    warnings.warn(
        f"the compile cache {folder()} {reason}, so every start compiles. "
        "Set HOPLINE_CACHE to a folder of your own.",
        HoplineWarning,
        stacklevel=2,
    )


def _seal(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """What `build` gave for this key before, or gives now."""
    root = _private_folder()
    if root is None:
        return build()
    entry = root / f"{hashlib.sha256(key.encode()).hexdigest()}.entry"
    with contextlib.suppress(OSError):
        stored = entry.read_bytes()
        if stored[:_DIGEST_BYTES] == _seal(entry.name, stored[_DIGEST_BYTES:]):
            return stored[_DIGEST_BYTES:]
    content = build()
    try:
        write_atomically(entry, _seal(entry.name, content) + content)
    except OSError as error:
        _bypass(f"cannot be written ({error.strerror})")
    _evict_oldest(root)
    return content


def _evict_oldest(root: Path) -> None:
    with contextlib.suppress(OSError):  # another process may be evicting too
        entries = [(entry.stat(), entry) for entry in root.glob("*.entry")]
        total = 0
        for status, entry in sorted(entries, key=lambda pair: -pair[0].st_mtime):
            total += status.st_size
            if total > _MOST_BYTES:
                entry.unlink()
