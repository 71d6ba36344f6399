"""The compile cache: one private folder of entries, and of the weight store's arrays.

Any number of processes may use it at once. Each file appears whole, by a rename, and is checked
before use, so a file that is damaged, or could be someone else's, is never used.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.metadata
import importlib.util
import math
import os
import re
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path

import platformdirs

from hopline import mapping
from hopline.errors import HoplineWarning
from hopline.files import STARTED_NS, create_draft, was_edited_since_start

_DIGEST_BYTES = 32
_MOST_BYTES = 4 * 2**30  # of the files that no process is using
_MOST_GROWTH = 1 / 64  # of that limit, which a process may write between two evictions
_ABANDONED_SECONDS = 24 * 3600
# Only such files are ever deleted, since HOPLINE_CACHE may name a folder that holds others too.
_OUR_FILE = re.compile(r"[0-9a-f]{64}\.(entry|array)")
_OUR_DRAFT = re.compile(r"\.[0-9a-f]{56}\.[0-9a-f]{8}\.part")

# The packages whose code can change what is compiled. An edit to any other leaves the cache valid.
COMPILED_FROM = (
    "backends",
    "codegen",
    "compiler",
    "graph",
    "media",
    "models",
    "nodes",
    "plan",
    "program",
    "runtime",
)
_before_miss: ContextVar[Callable[[], None] | None] = ContextVar("before_miss", default=None)
_written_since_eviction = math.inf  # bytes. A new process cannot know what others have written


def folder() -> Path:
    return Path(os.environ.get("HOPLINE_CACHE") or platformdirs.user_cache_dir("hopline"))


def source_files() -> list[Path]:
    """Python is asked where each package lies, since in a clone they do not share one folder."""
    files = sorted(Path(__file__).parent.glob("*.py"))
    for package in COMPILED_FROM:
        spec = importlib.util.find_spec(f"hopline.{package}")
        assert spec is not None and spec.origin is not None
        files += sorted(Path(spec.origin).parent.rglob("*.py"))
    return files


@functools.cache
def code_digest() -> str:
    """A digest of Hopline's own source, and of the versions of what it compiles with."""
    versions = [sys.version, *map(importlib.metadata.version, ("torch", "numpy"))]
    digest = hashlib.sha256(repr(versions).encode())
    for path in source_files():
        digest.update(path.read_bytes())
        if was_edited_since_start(path):
            # This process may still run the file as it was before the edit. What it compiles must
            # not be served to a later process, which runs the new text.
            digest.update(str(STARTED_NS).encode())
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


def _entry_path(key: str) -> Path | None:
    root = _private_folder()
    return root and root / f"{hashlib.sha256(key.encode()).hexdigest()}.entry"


def array_path(digest: str) -> Path | None:
    """Where the weight store keeps the array with this digest. None if there is no cache."""
    root = _private_folder()
    return root and root / f"{digest}.array"


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """What `build` gave for this key before, or gives now."""
    content = read(key)
    if content is None:
        content = build()
        write(key, content)
    return content


@contextlib.contextmanager
def before_first_miss(function: Callable[[], None]) -> Iterator[None]:
    """In this block, the first entry that is missing calls `function` and is looked for again."""
    token = _before_miss.set(function)
    try:
        yield
    finally:
        _before_miss.reset(token)


def read(key: str) -> bytes | None:
    if path := _entry_path(key):
        with contextlib.suppress(OSError):
            stored = path.read_bytes()
            seal, content = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
            if seal == _seal(path.name, content):
                mark_used(path)
                return content
        if function := _before_miss.get():
            _before_miss.set(None)
            function()
            return read(key)
    return None


def write(key: str, content: bytes) -> None:
    if path := _entry_path(key):
        write_file(path, _seal(path.name, content) + content)
        evict_if_grown()


def write_file(path: Path, content: bytes | memoryview) -> bool:
    """Writes the whole file or none of it. Returns False, with a warning, if it could not.

    It does not wait for the disk, since a file that a power cut damages fails its check.
    """
    global _written_since_eviction
    try:
        draft = create_draft(path)
        try:
            draft.write_bytes(content)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        _bypass(f"cannot be written ({error.strerror})")
        return False
    _written_since_eviction += len(content)
    return True


def mark_used(path: Path) -> None:
    with contextlib.suppress(OSError):  # a cache on a read-only disk still serves
        os.utime(path)


def evict_if_grown() -> None:
    """Evicting looks at every file, and in a full cache that takes longer than a small compile."""
    global _written_since_eviction
    if _written_since_eviction >= _MOST_GROWTH * _MOST_BYTES:
        _written_since_eviction = 0
        evict()


def evict() -> None:
    """Deletes the files that were used longest ago, until the rest fit the limit.

    Arrays that are in use stay, and do not count. So a model of any size never evicts itself.
    """
    if (root := _private_folder()) is None:
        return
    files, abandoned_before = [], time.time() - _ABANDONED_SECONDS
    for path in root.glob("*"):
        with contextlib.suppress(OSError):  # here and below: another process may be evicting too
            status = path.stat()
            if _OUR_FILE.fullmatch(path.name):
                files.append((status.st_mtime_ns, status.st_size, path))
            elif _OUR_DRAFT.fullmatch(path.name) and status.st_mtime < abandoned_before:
                path.unlink()  # its writer was killed
    if sum(size for _, size, _ in files) <= _MOST_BYTES:
        return
    room = _MOST_BYTES
    for _, size, path in sorted(files, reverse=True):
        with contextlib.suppress(OSError):
            if path.suffix == ".array" and mapping.is_in_use(path):
                continue
            if size <= room:
                room -= size
            else:
                path.unlink()
