"""Encodes a graph's output to a file or a pipe, a block at a time."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, Protocol

import av
import numpy as np

from hopline.errors import HoplineError, HoplineWarning, RunError, suggest
from hopline.graph.spec import Spec
from hopline.nodes.media.output_file import OutputFile
from hopline.nodes.media.reader import PIPE
from hopline.program.value import Array


@dataclass(frozen=True)
class Format:
    container: str
    codec: str
    most_channels: int = 8
    bits_per_channel: int = 0  # a second, for lossy codecs


FORMATS = {
    ".wav": Format("wav", "pcm", 64),
    ".flac": Format("flac", "flac"),
    ".mp3": Format("mp3", "libmp3lame", 2, 96_000),
    ".m4a": Format("ipod", "aac", 8, 96_000),
    ".aac": Format("adts", "aac", 8, 96_000),
    ".opus": Format("ogg", "libopus", 8, 64_000),
    ".ogg": Format("ogg", "libopus", 8, 64_000),
}
_STORED_AS = {
    "s16": ("s16", 16),
    "s24": ("s32", 24),
    "s32": ("s32", 32),
    "f32": ("flt", 0),
    "f64": ("dbl", 0),
}
_STALE_TAGS = {"encoder", "major_brand", "minor_version", "compatible_brands", "itunsmpb"}


class Writer(Protocol):
    def write(self, steps: Array) -> None: ...

    def finish(self) -> None:
        """Complete the output and give it its name."""

    def discard(self) -> None:
        """Leave nothing behind. Harmless after `finish`."""


@contextlib.contextmanager
def _writing(target: str) -> Iterator[None]:
    try:
        yield
    except (OSError, av.FFmpegError) as error:
        raise RunError(f"cannot write {target}: {error.strerror}.") from error


def audio_format(target: str) -> Format:
    suffix = ".wav" if target == PIPE else Path(target).suffix.lower()
    if suffix not in FORMATS:
        raise HoplineError(
            f"cannot tell a format to write from the name {target}.\n{suggest(suffix, FORMATS)}"
        )
    return FORMATS[suffix]


class AudioWriter:
    """`sample_format` is kept where the format can hold it. A pipe gets WAV."""

    def __init__(
        self,
        target: str,
        spec: Spec,
        force: bool = False,
        sample_format: str = "s16",
        layout: str | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        self._target, self._spec, form = target, spec, audio_format(target)
        if spec.channels > form.most_channels:
            raise HoplineError(
                f"{target} can hold {form.most_channels} channels, not {spec.channels}.\n"
                "Write a .wav, or add a `downmix` node."
            )
        if target == PIPE and sys.stdout.isatty():
            raise HoplineError("-o - would write audio to the terminal.\nPipe it into a program.")
        if form.codec == "flac" and sample_format != "s16":
            sample_format = "s24"
        self._stored, self._bits = _STORED_AS["f32" if form.bits_per_channel else sample_format]
        self._layout = _layout(layout, spec.channels)
        self._file = None if target == PIPE else OutputFile(target, force)
        self._count = self._clipped = 0
        self._container: Any = None
        try:
            self._open(form, sample_format, tags or {})
        except (av.FFmpegError, ValueError) as error:
            self.discard()
            raise HoplineError(
                f"cannot write {spec} to {target}: {error}.\nWrite a .wav."
            ) from error

    def _open(self, form: Format, sample_format: str, tags: Mapping[str, str]) -> None:
        url = f"file:{self._file.partial}" if self._file else "pipe:1"
        options = {"flush_packets": "1"} | (
            {"rf64": "auto"} if form.container == "wav" and self._file else {}
        )
        if form.container == "ipod":
            options["movie_timescale"] = str(int(self._spec.rate))  # so the length is exact
        self._container = av.open(url, "w", form.container, options=options)
        self._container.metadata.update(
            {k: v for k, v in tags.items() if k.lower() not in _STALE_TAGS}
        )
        codec, rate = (
            f"pcm_{sample_format}le" if form.codec == "pcm" else form.codec,
            int(self._spec.rate),
        )
        rates = sorted(av.Codec(codec, "w").audio_rates or [rate])
        nearest = next((each for each in rates if each >= rate), rates[-1])
        if nearest != rate and form.codec != "libopus":  # Opus always plays at 48 kHz
            warnings.warn(
                f"{self._target} cannot hold {rate} Hz, so it is {nearest} Hz", HoplineWarning, 2
            )
        self._stream = self._container.add_stream(codec, nearest, layout=self._layout)
        if form.bits_per_channel:
            self._stream.bit_rate = min(form.bits_per_channel, 4 * nearest) * self._spec.channels
        else:
            self._stream.format = self._stored
        self._container.start_encoding()

    def write(self, steps: Array) -> None:
        if not steps.shape[1]:
            return
        samples = np.ascontiguousarray(
            steps.T, np.float64 if self._stored in ("dbl", "s32") else None
        )
        if self._bits:
            top = 2.0 ** (self._bits - 1)
            self._clipped += int(np.count_nonzero(np.abs(samples) > 1.0001))
            whole = np.rint(samples * top).clip(-top, top - 1)
            samples = (
                whole.astype(np.int16)
                if self._bits == 16
                else whole.astype(np.int32) << (32 - self._bits)
            )
        frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), self._stored, self._layout)
        frame.sample_rate, frame.time_base = int(self._spec.rate), Fraction(1, int(self._spec.rate))
        frame.pts, self._count = self._count, self._count + steps.shape[1]
        with _writing(self._target):
            self._container.mux(self._stream.encode(frame))

    def finish(self) -> None:
        with _writing(self._target):
            self._container.mux(self._stream.encode(None))
            self._container.close()
            if self._file:
                self._file.commit()
        if self._clipped:
            message = f"{self._clipped} samples clipped in {self._target}. Lower the gain"
            warnings.warn(message, HoplineWarning, stacklevel=2)

    def discard(self) -> None:
        if self._container:
            with contextlib.suppress(OSError, av.FFmpegError):
                self._container.close()
        if self._file:
            self._file.discard()


def _layout(given: str | None, channels: int) -> str:
    """The input's speaker positions, if it names them and they still apply."""
    if given and "channels" not in given and av.AudioLayout(given).nb_channels == channels:
        return given
    usual = ("mono", "stereo", "3.0", "quad", "5.0", "5.1", "6.1", "7.1")
    return usual[channels - 1] if channels <= len(usual) else f"{channels} channels"


class ArrayWriter:
    """A .npy file of (*frame, steps), in Fortran order so that it can grow at its end."""

    def __init__(self, target: str, spec: Spec, force: bool = False) -> None:
        if Path(target).suffix.lower() != ".npy":
            raise HoplineError(f"{target} cannot hold {spec.kind}.\nName a .npy file.")
        self._target, self._spec, self._count = target, spec, 0
        self._file = OutputFile(target, force)
        self._stream = self._file.partial.open("wb")
        self._write_header()

    def _write_header(self) -> None:
        """NumPy leaves room in it for the last axis to grow."""
        descr, shape = np.dtype(self._spec.dtype).str, (*self._spec.shape, self._count)
        np.lib.format.write_array_header_1_0(
            self._stream, {"descr": descr, "fortran_order": True, "shape": shape}
        )

    def write(self, steps: Array) -> None:
        with _writing(self._target):
            self._stream.write(steps.tobytes("F"))
        self._count += steps.shape[-1]

    def finish(self) -> None:
        with _writing(self._target):
            self._stream.seek(0)
            self._write_header()
            self._stream.close()
            self._file.commit()

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self._stream.close()
        self._file.discard()
