"""An output that appears whole, by a rename, and never replaces a file unasked."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import IO, Any

from hopline.errors import HoplineError
from hopline.files import partial_path


class OutputFile:
    """Write to `partial`, or to what `open` gives. Then `commit` or `discard`."""

    _stream: IO[Any] | None = None

    def __init__(self, target: str | Path, force: bool) -> None:
        self.path = self.place(target, force)
        self.partial = partial_path(self.path)
        try:
            self.partial.touch(exist_ok=False)
        except OSError as error:
            raise HoplineError(
                f"cannot write {target}: {error.strerror}.\nChoose another place."
            ) from None

    @staticmethod
    def place(target: str | Path, force: bool) -> Path:
        """Where the output goes, if it may. A link keeps pointing where it did."""
        path = Path(os.path.realpath(target))
        if path.is_dir():
            raise HoplineError(f"{target} is a folder.\nName a file.")
        if path.exists() and not path.is_file():
            raise HoplineError(f"{target} is not a plain file.\nFor a pipe, use -o -.")
        if path.exists() and not force:
            raise HoplineError(f"{target} already exists.\nPass --force to replace it.")
        if not path.parent.is_dir():
            raise HoplineError(f"the folder {path.parent} does not exist.\nCreate it first.")
        return path

    def open(self, mode: str, **options: Any) -> IO[Any]:
        self._stream = self.partial.open(mode, **options)
        return self._stream

    def commit(self) -> None:
        if self._stream:
            self._stream.close()
        with self.partial.open("r+b") as file:
            os.fsync(file.fileno())
        self.partial.replace(self.path)

    def discard(self) -> None:
        if self._stream:
            with contextlib.suppress(OSError):
                self._stream.close()
        self.partial.unlink(missing_ok=True)

    def write(self, content: bytes) -> None:
        try:
            self.partial.write_bytes(content)
            self.commit()
        finally:
            self.discard()
