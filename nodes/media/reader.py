"""Decodes a file or a pipe, a block at a time."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import av
import numpy as np

from hopline.errors import HoplineError, HoplineWarning
from hopline.graph.spec import Spec
from hopline.program.value import Array

PIPE = "-"
_BLOCK_SECONDS = 2
_MOST_PADDING = 4096  # samples
_SHORTFALL_SECONDS = 0.15  # headers of lossy formats count their padding too


def _open(target: str, closing: ExitStack) -> Any:
    # Names go to FFmpeg as plain files, and no playlist can lead it to another protocol.
    options = {"protocol_whitelist": "file,pipe"}
    if target == PIPE:
        if sys.stdin.isatty():
            raise HoplineError(
                "-i - reads a pipe, but there is none.\nPipe audio in, or name a file."
            )
        options["probesize"] = "4096"  # so that a live pipe starts at once
    else:
        path = Path(target)
        if not path.exists() or path.is_dir():
            problem = "is a folder" if path.is_dir() else "does not exist"
            raise HoplineError(f"{target} {problem}.\nGive the path of an audio file.")
    try:
        url = "pipe:0" if target == PIPE else f"file:{target}"
        return closing.enter_context(av.open(url, options=options, metadata_errors="replace"))
    except av.FFmpegError as error:
        raise HoplineError(
            f"cannot decode {target}: {error.strerror}.\n"
            "Check that it is a whole audio or video file."
        ) from None


class AudioReader:
    """Gives float32 (channels, n) at `spec`, even if the file changes format part way."""

    def __init__(self, target: str, track: int | None = None) -> None:
        self.target, self._damage = target, list[float]()
        with ExitStack() as closing:
            self._container = _open(target, closing)
            self._stream = self._track(track)
            self._count, self._frames = 0, self._decode()
            self._first = next(self._frames, None)
            source = self._first or self._stream.codec_context
            if not source or not source.sample_rate or (self._damage and not self._first):
                raise HoplineError(
                    f"no audio in {target} can be decoded.\nThe file may be damaged."
                )
            try:
                self.spec = Spec.audio(source.sample_rate, source.layout.nb_channels)
            except HoplineError as error:
                raise HoplineError(f"{target}: {error}") from None
            self.layout: str = source.layout.name
            self.close = closing.pop_all().close
        self.tags: dict[str, str] = {**self._container.metadata, **self._ogg_tags()}
        stream = self._stream
        self.seconds = float(stream.duration * stream.time_base) if stream.duration else None

    def _track(self, track: int | None) -> Any:
        tracks = self._container.streams.audio
        if not tracks:
            raise HoplineError(f"{self.target} has no sound.\nGive a file with an audio track.")
        if track is not None and not 1 <= track <= len(tracks):
            raise HoplineError(
                f"{self.target} has no audio track {track}.\nChoose from 1 to {len(tracks)}."
            )
        return (
            (self._container.streams.best("audio") or tracks[0])
            if track is None
            else tracks[track - 1]
        )

    def _ogg_tags(self) -> dict[str, str]:
        return self._stream.metadata if self._container.format.name == "ogg" else {}

    @property
    def sample_format(self) -> str:
        """s16, s24, s32, f32 or f64: the least that holds its samples. Lossy files get s16."""
        context = self._stream.codec_context
        name, stored = (
            context.codec.canonical_name,
            context.format.name.rstrip("p") if context.format else "",
        )
        if name.startswith("pcm_"):
            return next((kind for kind in ("s24", "s32", "f32", "f64") if kind in name), "s16")
        return "s24" if stored == "s32" else "s16"

    def _decode(self) -> Iterator[Any]:
        seconds = 0.0
        try:
            for packet in self._container.demux(self._stream):
                try:
                    for frame in packet.decode():
                        # The MP3 decoder stamps a frame with the rate of the one before it.
                        frame.sample_rate = self._stream.codec_context.sample_rate
                        seconds += frame.samples / frame.sample_rate
                        yield frame
                except av.FFmpegError:
                    self._damage.append(seconds)
        except av.FFmpegError:
            self._damage.append(seconds)

    def _converted(self) -> Iterator[Array]:
        """A pipe's blocks are as short as they come, so that nothing waits."""
        converter, form, frame, rate = None, None, self._first, int(self.spec.rate)
        size = None if self.target == PIPE else int(_BLOCK_SECONDS * rate)
        while frame is not None or converter:
            now = frame and (frame.format.name, frame.layout.name, frame.sample_rate)
            # PyAV's resampler stops checking formats once it passes through, so each gets its own.
            frames = converter.resample(None) if converter and now != form else []
            if now != form:
                converter = frame and av.AudioResampler("flt", self.layout, rate, size)
            if converter and frame:
                frame.pts, form = None, now
                frames += converter.resample(frame)
            for each in frames:
                yield (each.to_ndarray().reshape(each.samples, -1).T)
            frame = next(self._frames, None)

    def blocks(self) -> Iterator[Array]:
        # MP4 states the exact length, but its decoders still give the last frame's padding.
        is_exact = "mp4" in self._container.format.name and self._stream.frames
        last = round((self.seconds or 0) * self.spec.rate) if is_exact else 0
        for block in self._converted():
            padding = self._count + block.shape[1] - last
            self._count += block.shape[1]
            yield block[:, :-padding] if last and 0 < padding < _MOST_PADDING else block
        self._report_damage()

    def _report_damage(self) -> None:
        decoded = float(self._count / self.spec.rate)
        if self._damage:
            where = f"{self._damage[0]:.2f} s"
            message = f"is damaged at {where}: {len(self._damage)} packet(s) could not be decoded"
        elif (promised := self._promised_seconds()) > decoded + _SHORTFALL_SECONDS:
            message = f"ends at {decoded:.2f} s, but its header says {promised:.2f} s"
        else:
            return
        warnings.warn(f"{self.target} {message}", HoplineWarning, stacklevel=2)

    def _promised_seconds(self) -> float:
        kind = self._container.format.name
        if self.target == PIPE or not Path(self.target).is_file() or kind == "aac":
            return 0
        with Path(self.target).open("rb") as file:
            head = file.read(2**16)
        if kind == "wav" and (at := head.find(b"data")) > 0 and self._stream.bit_rate:
            size = int.from_bytes(head[at + 4 : at + 8], "little")
            return 8 * size / self._stream.bit_rate if size < 2 * 10**9 else 0
        estimated = kind == "mp3" and b"Xing" not in head and b"Info" not in head
        return 0 if estimated else self.seconds or 0


def read_mono(path: Path, rate: int) -> Array:
    """A whole file, for training and evaluation."""
    reader = AudioReader(str(path))
    try:
        signal = np.concatenate(
            [np.zeros(0, np.float32), *(block.mean(0) for block in reader.blocks())]
        )
    finally:
        reader.close()
    return resampled(signal, int(reader.spec.rate), rate)


def resampled(signal: Array, rate: int, new_rate: int) -> Array:
    from hopline.nodes.resample import Resample

    if rate == new_rate or not signal.size:
        return signal
    node = Resample(rate=new_rate, quality=120)
    node.open({"in": Spec.audio(rate, 1)})
    head = node.process(signal[None]).copy()
    return np.append(head, node.flush())  # type: ignore[arg-type]
