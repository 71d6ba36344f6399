"""Adds the tags that FFmpeg reads from MP4 and QuickTime files but does not write to them."""

from __future__ import annotations

import io
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO

_NO_FLAGS, _UTF_8 = bytes(4), struct.pack(">II", 1, 0)


def _box(name: bytes, *parts: bytes) -> bytes:
    return struct.pack(">I4s", 8 + sum(map(len, parts)), name) + b"".join(parts)


def _boxes(file: IO[bytes]) -> Iterator[tuple[bytes, int, int]]:
    """Each box's name, where it starts, and its size."""
    while len(head := file.read(8)) == 8:
        (size, name), start = struct.unpack(">I4s", head), file.tell() - 8
        size = int.from_bytes(file.read(8)) if size == 1 else size
        yield name, start, size
        file.seek(start + max(size, 8))


def _handler(kind: bytes) -> bytes:
    return _box(b"hdlr", _NO_FLAGS, bytes(4), kind, bytes(13))


def _extended(content: bytes, path: list[bytes], addition: bytes) -> bytes:
    """A run of boxes, with more inside the one at this path, which is made if it is missing."""
    if not path:
        return content + addition
    name, file = path[0], io.BytesIO(content)
    start, size = next((box[1:] for box in _boxes(file) if box[0] == name), (len(content), 0))
    inner, flags = content[start + 8 : start + size], b""
    if name == b"meta":
        flags, inner = _NO_FLAGS, inner[4:] or _handler(b"mdir")
    changed = _box(name, flags, _extended(inner, path[1:], addition))
    return content[:start] + changed + content[start + size :]


def _itunes_items(tags: Mapping[str, str]) -> bytes:
    return b"".join(
        _box(
            b"----",
            _box(b"mean", _NO_FLAGS, b"com.apple.iTunes"),
            _box(b"name", _NO_FLAGS, key.encode()),
            _box(b"data", _UTF_8, value.encode()),
        )
        for key, value in tags.items()
    )


def _quicktime_metadata(tags: Mapping[str, str]) -> bytes:
    keys = (_box(b"mdta", key.encode()) for key in tags)
    values = (
        _box(number.to_bytes(4), _box(b"data", _UTF_8, value.encode()))
        for number, value in enumerate(tags.values(), 1)
    )
    key_list = _box(b"keys", _NO_FLAGS, len(tags).to_bytes(4), *keys)
    return _box(b"meta", _handler(b"mdta"), key_list, _box(b"ilst", *values))


def append(path: Path, tags: Mapping[str, str]) -> None:
    """Cameras' keys, such as com.apple.quicktime.make, go where cameras put them.

    The others go where music taggers put theirs. FFmpeg writes the movie's header last, so it
    can grow without moving any sound or picture.
    """
    of_cameras = {key: value for key, value in tags.items() if key.startswith("com.")}
    others = {key: value for key, value in tags.items() if key not in of_cameras}
    with path.open("r+b") as file:
        start, size = [box[1:] for box in _boxes(file) if box[0] == b"moov"][-1]
        file.seek(start + 8)
        movie, rest = file.read(size - 8), file.read()
        if others:
            movie = _extended(movie, [b"udta", b"meta", b"ilst"], _itunes_items(others))
        if of_cameras:
            movie += _quicktime_metadata(of_cameras)
        file.seek(start)
        file.write(_box(b"moov", movie) + rest)
