"""Whether a file is shorter than its own structure says. FFmpeg reads most such files quietly."""

from __future__ import annotations

import struct
from pathlib import Path

_HEAD_BYTES, _LONGEST_OGG_PAGE = 2**16, 65307
_ASF_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_SEGMENT = bytes.fromhex("18538067")
_MP3_KBITS = (
    (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0),
    (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0),
)


def _is_placeholder(size: int) -> bool:
    """What recorders write while they cannot know the length."""
    return size == 2 * 10**9 or 0x7F000000 <= size <= 0x80001000 or size >= 0xFFFF0000


def _chunk_end(head: bytes, name: bytes, layout: str) -> int:
    if (at := head.find(name)) < 0:
        return 0
    (size,) = struct.unpack_from(layout, head, at + len(name))
    is_unknown = size < 0 or (layout[1] == "I" and _is_placeholder(size))
    return 0 if is_unknown else int(at + len(name) + struct.calcsize(layout) + size)


def _matroska_end(head: bytes) -> int:
    if (at := head.find(_SEGMENT) + 4) < 4:
        return 0
    width = 9 - head[at].bit_length()
    most = 2 ** (7 * width) - 1  # which stands for unknown
    size = int.from_bytes(head[at : at + width]) & most
    return 0 if size == most else at + width + size


def _stated_bytes(head: bytes, container: str) -> int:
    if container == "wav" and head.startswith((b"RF64", b"BW64")):
        return int(struct.unpack_from("<q", head, 20)[0] + 7)
    if container == "w64":
        return size if (size := int(struct.unpack_from("<q", head, 16)[0])) < 2**62 else 0
    if container == "asf" and (at := head.find(_ASF_PROPERTIES)) > 0:
        return int(struct.unpack_from("<q", head, at + 40)[0])
    if container == "au":
        start, size = struct.unpack_from(">II", head, 4)
        return 0 if _is_placeholder(size) else int(start + size)
    if container.startswith("matroska"):
        return _matroska_end(head)
    chunks = {"wav": (b"data", "<I"), "aiff": (b"SSND", ">I"), "caf": (b"data", ">q")}
    return _chunk_end(head, *chunks[container]) if container in chunks else 0


def _ogg_is_cut(tail: bytes) -> bool:
    """Its last page must be whole, and marked as the last."""
    page = tail[tail.rfind(b"OggS\0") :]
    return (
        len(page) < 27 or not page[5] & 4 or len(page) < 27 + page[26] + sum(page[27:][: page[26]])
    )


def is_cut(path: Path, container: str) -> bool:
    """`container` is FFmpeg's name for the format."""
    with path.open("rb") as file:
        head, size = file.read(_HEAD_BYTES), file.seek(0, 2)
        if container == "ogg":
            file.seek(max(size - _LONGEST_OGG_PAGE, 0))
            return _ogg_is_cut(file.read())
    if container == "mpegts":
        return all(size % packet for packet in (188, 192, 204))
    try:
        return size < _stated_bytes(head, container)
    except (struct.error, IndexError):
        return False


def is_partial_mp3_frame(frame: bytes, rate: int) -> bool:
    if len(frame) < 4 or frame[0] != 0xFF or not rate:
        return False
    is_mpeg_1 = frame[1] & 0x18 == 0x18
    return len(frame) < 72_000 * (1 + is_mpeg_1) * _MP3_KBITS[is_mpeg_1][frame[2] >> 4] // rate
