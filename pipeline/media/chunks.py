"""The chunks of WAV and AIFF files that FFmpeg leaves out: markers, loops and recorders' notes."""

from __future__ import annotations

import io
import itertools
import re
import struct
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import IO, NamedTuple

_MOST_CHUNKS, _LARGEST_CHUNK = 100_000, 2**24
_WANTED = (b"bext", b"cue ", b"LIST", b"iXML", b"axml", b"smpl", b"inst", b"acid", b"id3 ", b"MARK")
_BROADCAST_FIELDS = {
    "description": 256,
    "originator": 32,
    "originator_reference": 32,
    "origination_date": 10,
    "origination_time": 8,
}
_CUE, _LOOP = struct.Struct("<II4sIII"), struct.Struct("<6I")
_SAMPLER_HEAD = struct.Struct("<9I")
_IXML_TIME = re.compile(
    rb"<((?:TIMESTAMP_SAMPLES_SINCE_MIDNIGHT|BWF_TIME_REFERENCE)_)(\w+)>(\d{1,10})<"
)
_IXML_RATE = re.compile(rb"(<(?:FILE|TIMESTAMP)_SAMPLE_RATE>)\d+")


class Marker(NamedTuple):
    sample: int
    title: str
    length: int = 0
    """In samples, if it marks a region."""


class Retiming(NamedTuple):
    """How the input's sample positions become the output's."""

    start: Fraction
    rate: int
    new_rate: int

    def position(self, sample: int) -> int:
        return round((Fraction(sample, self.rate) - self.start) * self.new_rate)

    def time_of_day(self, sample: int) -> int:
        return round((Fraction(sample, self.rate) + self.start) * self.new_rate)


def _text(content: bytes) -> str:
    return content.partition(b"\0")[0].decode(errors="surrogateescape")


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _walk(file: IO[bytes], order: str) -> Iterator[tuple[bytes, int]]:
    """Each chunk's name and size, with the file at its content."""
    long_size = 0  # RF64 states the size of its sound apart
    for _ in range(_MOST_CHUNKS):
        if len(head := file.read(8)) < 8:
            return
        (name, size), at = struct.unpack(f"{order}4sI", head), file.tell()
        if name == b"ds64":
            long_size = int.from_bytes(file.read(16)[8:], "little")
        size = long_size if name == b"data" and long_size else size
        yield name, size
        file.seek(min(at + size + size % 2, 2**60))


def _chunk(name: bytes, content: bytes, order: str = "<") -> bytes:
    return struct.pack(f"{order}4sI", name, len(content)) + content + bytes(len(content) % 2)


class Chunks:
    """Those of one input. Any other kind of file has none."""

    def __init__(self, path: Path | None) -> None:
        self._found: dict[bytes, bytes] = {}
        if not path:
            return
        with path.open("rb") as file:
            kind = file.read(12)[8:]
            order = {b"WAVE": "<", b"AIFF": ">", b"AIFC": ">"}.get(kind)
            for name, size in _walk(file, order) if order else ():
                name = b"id3 " if name == b"ID3 " else name
                if name in _WANTED and size <= _LARGEST_CHUNK:
                    content = file.read(size)
                    self._found[content[:4] if name == b"LIST" else name] = content

    @property
    def has_id3(self) -> bool:
        return b"id3 " in self._found

    def broadcast_tags(self) -> dict[str, str]:
        """By the names that FFmpeg writes them from. It reads them under other names."""
        file = io.BytesIO(self._found.get(b"bext", b""))
        fields = {name: _text(file.read(size)) for name, size in _BROADCAST_FIELDS.items()}
        return {name: value for name, value in fields.items() if value}

    def markers(self) -> list[Marker]:
        return sorted(self._aiff_markers() if b"MARK" in self._found else self._cues())

    def _cues(self) -> Iterator[Marker]:
        titles, lengths, notes = {}, {}, io.BytesIO(self._found.get(b"adtl", b"")[4:])
        for name, size in _walk(notes, "<"):
            content = notes.read(size)
            if name == b"labl":
                titles[content[:4]] = _text(content[4:])
            elif name == b"ltxt":
                lengths[content[:4]] = int.from_bytes(content[4:8], "little")
        cues = self._found.get(b"cue ", b"")
        for at in range(4, len(cues) - _CUE.size + 1, _CUE.size):
            key, sample = cues[at : at + 4], _CUE.unpack_from(cues, at)[-1]
            yield Marker(sample, titles.get(key, ""), lengths.get(key, 0))

    def _aiff_markers(self) -> Iterator[Marker]:
        file = io.BytesIO(self._found[b"MARK"][2:])
        while len(head := file.read(7)) == 7:
            _, sample, letters = struct.unpack(">HIB", head)
            yield Marker(sample, _text(file.read(letters)))
            file.read(1 - letters % 2)

    def for_wav(self, retiming: Retiming, length: float) -> bytes:
        """A sampler's and a recorder's chunks, for an output of `length` samples."""
        made = {name: self._found.get(name) for name in (b"axml", b"inst", b"acid")}
        made[b"smpl"] = _retimed_loops(self._found.get(b"smpl", b""), retiming, length)
        made[b"iXML"] = _retimed_ixml(self._found.get(b"iXML", b""), retiming)
        return b"".join(_chunk(name, content) for name, content in made.items() if content)


def _retimed_loops(sampler: bytes, retiming: Retiming, length: float) -> bytes:
    if len(sampler) < _SAMPLER_HEAD.size:
        return b""
    head, loops = list(_SAMPLER_HEAD.unpack_from(sampler)), []
    places = range(_SAMPLER_HEAD.size, len(sampler) - _LOOP.size + 1, _LOOP.size)
    for at in itertools.islice(places, head[7]):
        key, kind, first, last, fraction, plays = _LOOP.unpack_from(sampler, at)
        first, last = retiming.position(first), retiming.position(last + 1) - 1
        if 0 <= first <= last < min(length, 2**32):
            loops.append(_LOOP.pack(key, kind, first, last, fraction, plays))
    head[2], head[7], head[8] = 10**9 // retiming.new_rate, len(loops), 0
    return _SAMPLER_HEAD.pack(*head) + b"".join(loops)


def _retimed_ixml(xml: bytes, retiming: Retiming) -> bytes:
    """It states the time of day again, as the low and the high 32 bits of a count of samples."""
    halves = {(name, half[:2]): int(number) for name, half, number in _IXML_TIME.findall(xml)}

    def retimed(match: re.Match[bytes]) -> bytes:
        name, half, _ = match.groups()
        count = (halves.get((name, b"HI"), 0) << 32) + halves.get((name, b"LO"), 0)
        high, low = divmod(retiming.time_of_day(count), 2**32)
        return b"<%s%s>%d<" % (name, half, high if half.startswith(b"HI") else low)

    return _IXML_RATE.sub(rb"\g<1>%d" % retiming.new_rate, _IXML_TIME.sub(retimed, xml))


def marker_chunks(container: str, markers: list[Marker]) -> bytes:
    markers = [marker for marker in markers if marker.sample + marker.length < 2**32]
    if not markers:
        return b""
    if container == "aiff":
        parts = []
        for key, (sample, title, _) in enumerate(markers[: 2**15 - 1], 1):
            name = _bytes(title)[:255]
            parts.append(
                struct.pack(">HIB", key, sample, len(name)) + name + bytes(1 - len(name) % 2)
            )
        return _chunk(b"MARK", struct.pack(">H", len(parts)) + b"".join(parts), ">")
    cues, notes = [struct.pack("<I", len(markers))], [b"adtl"]
    for key, (sample, title, _) in enumerate(markers, 1):
        cues.append(_CUE.pack(key, sample, b"data", 0, 0, sample))
        notes.append(_chunk(b"labl", struct.pack("<I", key) + _bytes(title) + b"\0"))
    for key, marker in enumerate(markers, 1):  # after the labels, where FFmpeg stops reading
        if marker.length:
            notes.append(_chunk(b"ltxt", struct.pack("<II4s8x", key, marker.length, b"rgn ")))
    return _chunk(b"cue ", b"".join(cues)) + _chunk(b"LIST", b"".join(notes))


def id3_chunk(tag: bytes) -> bytes:
    return _chunk(b"id3 ", tag)


def append(path: Path, chunks: bytes) -> None:
    """Adds them to a finished file, and corrects the size in its header."""
    with path.open("r+b") as file:
        kind = file.read(4)
        file.write(bytes(file.seek(0, io.SEEK_END) % 2) + chunks)
        size = file.tell() - 8
        at, form = {b"RIFF": (4, "<I"), b"RF64": (20, "<Q"), b"FORM": (4, ">I")}[kind]
        file.seek(at)
        file.write(struct.pack(form, size if kind == b"RF64" else min(size, 2**32 - 1)))
