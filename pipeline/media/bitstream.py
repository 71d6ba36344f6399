"""The .hop bitstream: a header that names the codec, and packets of tokens that stand alone."""

from __future__ import annotations

import json
import struct
import sys
import warnings
import zlib
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import IO, Any

import av
import numpy as np

from hopline.errors import HoplineError, HoplineWarning
from hopline.graph.spec import MOST_CHANNELS, Codebooks, Spec
from hopline.media.layouts import speakers_of
from hopline.media.output_file import OutputFile
from hopline.media.targets import PIPE
from hopline.media.timeline import Timed
from hopline.media.writer import writing
from hopline.program.value import Array
from hopline.tokens import UNUSED

MAGIC, FORMAT_VERSION, _SYNC = b"HOPL", 1, 0xA7
_HEADER = struct.Struct("<4sBH")  # magic, version, bytes of JSON
_PACKET = struct.Struct("<BIBB")  # sync, first frame, frames, stages
_CHECK, _LENGTH = struct.Struct("<I"), struct.Struct("<Q")
_END_BYTES = _PACKET.size + _LENGTH.size + _CHECK.size
_PACKET_SECONDS, _LONGEST_LOSS_SECONDS, _MOST_STAGES = Fraction(2, 5), 600, 64


def _sealed(content: bytes) -> bytes:
    return content + _CHECK.pack(zlib.crc32(content))


def _is_sealed(content: bytes) -> bool:
    return _sealed(content[: -_CHECK.size]) == content


class BitstreamWriter:
    """A pipe gets each frame as soon as it is made. A file gathers them, which saves headers."""

    def __init__(self, target: str, spec: Spec, force: bool = False, live: bool = False) -> None:
        if target != PIPE and Path(target).suffix.lower() != ".hop":
            raise HoplineError(f"{target} cannot hold tokens.\nName a .hop or a .npy file.")
        if target == PIPE and sys.stdout.isatty():
            raise HoplineError("output='-' would write a bitstream to the terminal.\nPipe it on.")
        assert spec.codebooks
        self._target, self._spec, self._bits = target, spec, spec.codebooks.bits
        self.file = None if target == PIPE else OutputFile(target, force, live)
        self._stream: IO[bytes] = self.file.open("wb") if self.file else sys.stdout.buffer
        self._most = min(max(int(spec.rate * _PACKET_SECONDS), 1), 255)
        self._waiting, self._written = np.zeros((*spec.shape, 0), np.int64), 0
        self.length: Fraction | None = None
        """The seconds of sound that the tokens stand for. Their frames may last longer."""
        sizes = {"channels": spec.channels, "stages": spec.shape[1]}
        about = spec.codebooks._asdict() | {"frame_rate": spec.rate.as_integer_ratio()} | sizes
        if spec.speakers:
            about["speakers"] = spec.speakers
        text = json.dumps(about, separators=(",", ":")).encode()
        self._send(_HEADER.pack(MAGIC, FORMAT_VERSION, len(text)) + text)

    def _send(self, content: bytes) -> None:
        with writing(self._target):
            self._stream.write(_sealed(content))
            self._stream.flush()

    def write(self, item: Timed) -> None:
        self._waiting = np.concatenate([self._waiting, item.data], -1)
        self._send_packets(self._most if self.file else 1)

    def _send_packets(self, least: int) -> None:
        while self._waiting.shape[-1] >= least:
            stages = (self._waiting[..., : self._most] > UNUSED).all(0).sum(0)
            count = int((stages != stages[0]).argmax()) or len(stages)
            tokens = self._waiting[:, : stages[0], :count].transpose(2, 0, 1)
            bits = tokens[..., None] >> np.arange(self._bits)[::-1] & 1
            head = _PACKET.pack(_SYNC, self._written, count, stages[0])
            self._send(head + np.packbits(bits.astype(np.uint8)).tobytes())
            self._waiting, self._written = self._waiting[..., count:], self._written + count

    def finish(self) -> None:
        self._send_packets(1)
        seconds = self._written / self._spec.rate if self.length is None else self.length
        self._send(_PACKET.pack(_SYNC, self._written, 0, 0) + _LENGTH.pack(round(seconds * 10**9)))
        if self.file:
            with writing(self._target):
                self.file.commit()

    def discard(self) -> None:
        if self.file:
            self.file.discard()


def _spec_of(about: Any) -> Spec:
    books = Codebooks(str(about["model"])[:200], str(about["digest"])[:64], about["bits"])
    rate, shape = Fraction(*about["frame_rate"]), (about["channels"], about["stages"])
    limits = zip((books.bits, *shape), (16, MOST_CHANNELS, _MOST_STAGES), strict=True)
    if not 0 < rate <= 1000 or not all(type(x) is int and 0 < x <= most for x, most in limits):
        raise ValueError("its sizes are out of range")
    if not (books.model + books.digest).isprintable():
        raise ValueError("its model's name is not text")
    speakers = tuple(about.get("speakers", ())) or None
    if speakers and (
        len(speakers) != shape[0] or speakers_of(av.AudioLayout("+".join(speakers))) != speakers
    ):
        raise ValueError("its speakers do not fit its channels")
    return Spec("tokens", rate, shape, "int64", codebooks=books, speakers=speakers)


class BitstreamReader:
    """Frames that are damaged or missing come out as lost ones, so all others keep their time."""

    def __init__(self, target: str) -> None:
        self.name, self._buffer, self.is_whole = target, bytearray(), True
        self.length: Fraction | None = None
        try:
            self._stream: Any = sys.stdin.buffer if target == PIPE else Path(target).open("rb")  # noqa: SIM115
        except OSError as error:
            raise HoplineError(
                f"cannot read {target}: {error.strerror}.\nCheck the path."
            ) from None
        try:
            self.spec = self._read_header()
        except HoplineError:
            self.close()
            raise
        if target != PIPE and self._stream.seekable():
            resume = self._stream.tell()
            self._stream.seek(max(self._stream.seek(0, 2) - _END_BYTES, 0))
            self._note_end(self._stream.read())
            self._stream.seek(resume)
        self.seconds = self.length and float(self.length)

    def _have(self, count: int) -> bool:
        while len(self._buffer) < count and (more := self._stream.read1(2**16)):
            self._buffer += more
        return len(self._buffer) >= count

    def _read_header(self) -> Spec:
        if not self._have(_HEADER.size) or not self._buffer.startswith(MAGIC):
            raise HoplineError(f"{self.name} is not a .hop bitstream.\nMake one with `encode`.")
        _, version, size = _HEADER.unpack_from(self._buffer)
        if version > FORMAT_VERSION:
            raise HoplineError(f"{self.name} has bitstream format {version}. Upgrade Hopline.")
        end = _HEADER.size + size + _CHECK.size
        try:
            if not self._have(end) or not _is_sealed(bytes(self._buffer[:end])):
                raise ValueError("its check sum is wrong")
            spec = _spec_of(json.loads(self._buffer[_HEADER.size : end - _CHECK.size]))
        except (ValueError, KeyError, TypeError, ZeroDivisionError, RecursionError) as error:
            raise HoplineError(
                f"the header of {self.name} is damaged ({error}).\nGet the file again."
            ) from None
        del self._buffer[:end]
        return spec

    def _note_end(self, packet: bytes) -> None:
        if len(packet) == _END_BYTES and _is_sealed(packet) and not _PACKET.unpack_from(packet)[2]:
            self.length = Fraction(_LENGTH.unpack_from(packet, _PACKET.size)[0], 10**9)

    def _packets(self) -> Iterator[tuple[int, Array]]:
        """Each whole one, with its first frame. The last has no frames."""
        assert self.spec.codebooks
        (channels, most_stages), bits = self.spec.shape, self.spec.codebooks.bits
        while self._have(_PACKET.size):
            sync, first, count, stages = _PACKET.unpack_from(self._buffer)
            values = count * channels * stages
            size = _PACKET.size + -(-values * bits // 8) + _CHECK.size if count else _END_BYTES
            fits = sync == _SYNC and stages <= most_stages and self._have(size)
            if not fits or not _is_sealed(packet := bytes(self._buffer[:size])):
                del self._buffer[: max(self._buffer.find(_SYNC, 1), 0) or len(self._buffer)]
                continue
            del self._buffer[:size]
            self._note_end(packet)
            digits = np.unpackbits(np.frombuffer(packet, np.uint8, offset=_PACKET.size))
            sent = (
                digits[: values * bits].reshape(count, channels, stages, bits)
                @ 2 ** np.arange(bits)[::-1]
            )
            tokens = np.full((channels, most_stages, count), UNUSED)
            tokens[:, :stages] = sent.transpose(1, 2, 0)
            yield first, tokens

    def items(self) -> Iterator[Timed]:
        rate, is_whole = self.spec.rate, False
        position = lost_frames = first_loss = 0
        for first, tokens in self._packets():
            if first < position:
                continue  # sent twice, or too late
            if first > position:
                first_loss = first_loss if lost_frames else position
                lost_frames += first - position
                missing = min(first - position, int(_LONGEST_LOSS_SECONDS * rate))
                for start in range(0, missing, 255):
                    lost = np.full((*self.spec.shape, min(missing - start, 255)), UNUSED)
                    yield Timed("tokens", lost, (position + start) / rate)
            position, is_whole = first + tokens.shape[-1], not tokens.shape[-1]
            yield Timed("tokens", tokens, first / rate)
            if is_whole:
                break
        self.is_whole = is_whole and not lost_frames
        if lost_frames:
            seconds, at = float(lost_frames / rate), float(first_loss / rate)
            warnings.warn(
                f"{self.name} lost {seconds:.2f} s, first at {at:.2f} s", HoplineWarning, 2
            )
        if not is_whole:
            warnings.warn(
                f"{self.name} is cut off at {float(position / rate):.2f} s", HoplineWarning, 2
            )

    def close(self) -> None:
        if self.name != PIPE:
            self._stream.close()
