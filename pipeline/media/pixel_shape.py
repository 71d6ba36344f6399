"""Writes the shape of pixels into Matroska, WebM and Y4M headers, which PyAV 18 cannot do.

Each header is edited in place once its file is finished, and keeps its length.
"""

from __future__ import annotations

import io
import re
from collections.abc import Iterator, Mapping
from fractions import Fraction
from pathlib import Path
from typing import IO

ROOM = " " * 32
"""Ends the title of a Matroska track that is to be given a shape, to make room for it."""
_SEGMENT, _TRACKS, _NAME, _VIDEO, _VOID = 0x18538067, 0x1654AE6B, 0x536E, 0xE0, 0xEC
_WIDTH, _HEIGHT, _SHOWN_WIDTH, _SHOWN_HEIGHT, _SHOWN_UNIT = 0xB0, 0xBA, 0x54B0, 0x54BA, 0x54B2


def _variable_integer(file: IO[bytes]) -> bytes:
    """Its leading zero bits say how many more bytes it has."""
    first = file.read(1)
    return first and first + file.read(8 - first[0].bit_length())


def _elements(file: IO[bytes]) -> Iterator[tuple[int, int]]:
    """Each element's ID and size, with the file at its content."""
    while name := _variable_integer(file):
        coded = _variable_integer(file)
        size, at = int.from_bytes(coded) & (2 ** (7 * len(coded)) - 1), file.tell()
        yield int.from_bytes(name), size
        file.seek(at + size)


def _children(content: bytes) -> list[tuple[int, bytes]]:
    file = io.BytesIO(content)
    return [(name, file.read(size)) for name, size in _elements(file)]


def _element(name: int, content: bytes) -> bytes:
    width = next(n for n in range(1, 9) if len(content) < 2 ** (7 * n) - 1)
    size = (len(content) | 1 << 7 * width).to_bytes(width)
    return name.to_bytes((name.bit_length() + 7) // 8) + size + content


def _shaped_track(track: bytes, aspect: Fraction) -> bytes:
    parts = []
    for name, content in _children(track):
        if name == _VIDEO:
            video = dict(_children(content))
            video.pop(_SHOWN_UNIT, None)
            video[_SHOWN_WIDTH] = round(int.from_bytes(video[_WIDTH]) * aspect).to_bytes(4)
            video[_SHOWN_HEIGHT] = video[_HEIGHT]
            content = b"".join(_element(*each) for each in video.items())
        elif name == _NAME and not (content := content.removesuffix(ROOM.encode())):
            continue
        parts.append(_element(name, content))
    shaped = b"".join(parts)
    spare = len(track) - len(shaped) - 9  # an element of nothing, with a size of 8 bytes
    return shaped + bytes([_VOID, 1]) + spare.to_bytes(7) + bytes(spare)


def set_in_matroska(path: Path, aspects: Mapping[int, Fraction]) -> None:
    """By the number of each track, from 0. The file must have been written without check sums."""
    with path.open("r+b") as file:
        next(size for name, size in _elements(file) if name == _SEGMENT)
        size = next(size for name, size in _elements(file) if name == _TRACKS)
        start, tracks = file.tell(), io.BytesIO(file.read(size))
        for number, (_, size) in enumerate(_elements(tracks)):
            if number in aspects:
                file.seek(start + tracks.tell())
                file.write(_shaped_track(tracks.read(size), aspects[number]))


def set_in_y4m(path: Path, aspect: Fraction) -> None:
    """The room comes from FFmpeg's XYSCSS field, which only repeats the colour format."""
    with path.open("r+b") as file:
        header = file.readline().rstrip(b"\n")
        shaped = re.sub(rb" A\d+:\d+", b" A%d:%d" % aspect.as_integer_ratio(), header)
        shaped = re.sub(rb" XYSCSS=\S+", b"", shaped)
        if len(shaped) > len(header):  # grey has no such field, and is read as full range anyway
            shaped = shaped.replace(b" XCOLORRANGE=FULL", b"")
        file.seek(0)
        file.write(shaped.ljust(len(header)))
