""".npy files of (*frame, steps)."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from hopline.engine.samples import as_features
from hopline.errors import HoplineError
from hopline.graph.spec import RGB, Spec
from hopline.media.output_file import OutputFile
from hopline.media.pixels import Converter, unpacked
from hopline.media.timeline import Timed
from hopline.media.writer import writing

_BLOCK = 128


class ArrayReader:
    """Features of (channels, values, frames), or of (values, frames) for one channel."""

    def __init__(self, target: str) -> None:
        self.name, self.seconds, self.is_whole = target, None, True
        try:
            self._array = np.load(target, mmap_mode="r", allow_pickle=False)
            self.channels = len(self._array) if self._array.ndim > 2 else 1
        except (OSError, ValueError, EOFError, AttributeError) as error:
            problem = "is not a NumPy array" if Path(target).exists() else "does not exist"
            raise HoplineError(f"{target} {problem}.\nSave one with numpy.save.") from error

    def expect(self, spec: Spec) -> None:
        self._spec = spec
        try:
            as_features(self._array, spec, check_only=True)
        except HoplineError as error:
            raise HoplineError(f"{self.name}: {error}") from None

    def items(self) -> Iterator[Timed]:
        for start in range(0, self._array.shape[-1], _BLOCK):
            block = as_features(self._array[..., start : start + _BLOCK], self._spec)
            yield Timed(self._spec.kind, block, start / self._spec.rate)

    def close(self) -> None:
        del self._array


class ArrayWriter:
    """In Fortran order, so that it can grow at its end."""

    def __init__(self, target: str, spec: Spec, force: bool = False, live: bool = False) -> None:
        if Path(target).suffix.lower() != ".npy":
            raise HoplineError(f"{target} cannot hold {spec.kind}.\nName a .npy file.")
        self._target, self._spec, self._count = target, spec, 0
        self.file = OutputFile(target, force, live)
        self._stream = self.file.open("wb")
        self._write_header()

    def _write_header(self) -> None:
        """NumPy leaves room in it for the last axis to grow."""
        descr, shape = np.dtype(self._spec.dtype).str, (*self._spec.shape, self._count)
        np.lib.format.write_array_header_1_0(
            self._stream, {"descr": descr, "fortran_order": True, "shape": shape}
        )

    def write(self, item: Timed) -> None:
        if item.kind != "packet":
            with writing(self._target):
                self._stream.write(item.data.tobytes("F"))
                self._count += 1 if item.kind == "video" else item.data.shape[-1]
                self._stream.seek(0)  # so that it can be loaded at any moment
                self._write_header()
                self._stream.seek(0, 2)

    def finish(self) -> None:
        with writing(self._target):
            self.file.commit()

    def discard(self) -> None:
        self.file.discard()


class FullFrameWriter(ArrayWriter):
    """Takes frames in planes, and writes them as (3, height, width), in RGB or their own colour."""

    def __init__(self, target: str, spec: Spec, colour: str, force: bool, live: bool) -> None:
        self._given, self._converter = spec, Converter()
        self._colour = RGB if colour == RGB else spec.colour or RGB
        super().__init__(target, Spec.video(spec.rate, *spec.size), force, live)

    def write(self, item: Timed) -> None:
        frame, size = unpacked(item.data, self._given), self._given.size
        super().write(item._replace(data=self._converter.to_array(frame, self._colour, size)))
