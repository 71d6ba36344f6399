"""Whether a file is shorter than its own structure says. FFmpeg reads most such files quietly."""

from __future__ import annotations

import struct
from pathlib import Path
from typing import IO

from hopline.media.ogg import PAGE_HEAD_BYTES

_HEAD_BYTES, _LONGEST_OGG_PAGE = 2**16, 65307
_ASF_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_SOUND_CHUNKS = {
    "wav": (12, b"data", "<4sI"),
    "aiff": (12, b"SSND", ">4sI"),
    "caf": (8, b"data", ">4sq"),
}  # where chunks start, the sound's name, and the form of each one's head
_MOST_CHUNKS = 1000
_SEGMENT = bytes.fromhex("18538067")
_MPEG_1_KBITS = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
_MPEG_2_KBITS = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)


def _is_placeholder(size: int) -> bool:
    """What recorders write while they cannot know the length."""
    return size == 2 * 10**9 or 0x7F000000 <= size <= 0x80001000 or size >= 0xFFFF0000


def _chunk_end(file: IO[bytes], at: int, name: bytes, layout: str) -> int:
    """Chunks are walked, not searched for: a tag may hold the word."""
    for _ in range(_MOST_CHUNKS):
        file.seek(at)
        found, size = struct.unpack(layout, file.read(struct.calcsize(layout)))
        is_riff = layout.endswith("I")
        if not 0 <= size < 2**60 or (is_riff and _is_placeholder(size)):
            break
        at = file.tell() + size
        if found == name:
            return int(at)
        at += size % 2 if is_riff else 0  # RIFF pads a chunk to an even size
    return 0


def _matroska_end(head: bytes) -> int:
    if (at := head.find(_SEGMENT) + 4) < 4:
        return 0
    width = 9 - head[at].bit_length()
    most = 2 ** (7 * width) - 1  # which stands for unknown
    size = int.from_bytes(head[at : at + width]) & most
    return 0 if size == most else at + width + size


def _stated_bytes(file: IO[bytes], container: str) -> int:
    head = file.read(_HEAD_BYTES)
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
    return _chunk_end(file, *_SOUND_CHUNKS[container]) if container in _SOUND_CHUNKS else 0


def _ogg_is_cut(tail: bytes) -> bool:
    """Its last page must be whole, and marked as the last."""
    page = tail[tail.rfind(b"OggS\0") :]
    if len(page) < PAGE_HEAD_BYTES:
        return True
    is_marked_as_last, segments = page[5] & 4, page[PAGE_HEAD_BYTES - 1]
    body = PAGE_HEAD_BYTES + segments  # a table of the segments' sizes comes before it
    return not is_marked_as_last or len(page) < body + sum(page[PAGE_HEAD_BYTES:body])


def is_cut(path: Path, container: str) -> bool:
    """`container` is FFmpeg's name for the format."""
    size = path.stat().st_size
    if container == "mpegts":
        return all(size % packet for packet in (188, 192, 204))
    with path.open("rb") as file:
        if container == "ogg":
            file.seek(max(size - _LONGEST_OGG_PAGE, 0))
            return _ogg_is_cut(file.read())
        try:
            return size < _stated_bytes(file, container)
        except (struct.error, IndexError, OSError):
            return False


def mp3_states_its_length(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(10)
        # The head of an ID3 tag ends with the size of the rest, in four digits of seven bits.
        tag_bytes = sum(digit << 7 * place for place, digit in enumerate(reversed(head[6:])))
        file.seek(len(head) + tag_bytes if head.startswith(b"ID3") else 0)
        first_frame = file.read(64)
    return any(mark in first_frame for mark in (b"Xing", b"Info", b"VBRI"))


def is_partial_mp3_frame(frame: bytes, rate: int) -> bool:
    if len(frame) < 4 or frame[0] != 0xFF or not rate:
        return False
    is_mpeg_1 = frame[1] & 0x18 == 0x18
    samples, kbits = (1152, _MPEG_1_KBITS) if is_mpeg_1 else (576, _MPEG_2_KBITS)
    return len(frame) < samples * kbits[frame[2] >> 4] * 1000 // 8 // rate
