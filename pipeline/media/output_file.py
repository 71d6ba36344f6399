"""An output that appears whole, by a rename, and never replaces a file unasked."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
from pathlib import Path
from typing import IO, Any

from hopline.errors import HoplineError, RunError
from hopline.files import create_draft, publish


def _free_name(path: Path, mark: str) -> Path:
    names = (path.with_stem(f"{path.stem}.{mark}{n or ''}") for n in itertools.count())
    return next(name for name in names if not os.path.lexists(name))


class OutputFile:
    """Write to `partial`, or to what `open` gives. Then `commit` or `discard`.

    A `live` recording cannot be made again, so it grows in plain sight: under its own name, or
    beside the file that it is to replace.
    """

    _stream: IO[Any] | None = None

    def __init__(self, target: str | Path, force: bool, live: bool = False) -> None:
        self.path, self._force = self.place(target, force), force
        name = None
        if live:
            name = (_free_name(self.path, "unfinished") if self.path.exists() else self.path).name
        self.is_kept = False
        """Whether `discard` leaves what was written."""
        try:
            self.partial = create_draft(self.path, name)
        except OSError as error:
            kind = RunError if error.errno in (errno.ENOSPC, errno.EDQUOT) else HoplineError
            raise kind(f"cannot write {target}: {error.strerror}.\nChoose another place.") from None

    @staticmethod
    def place(target: str | Path, force: bool) -> Path:
        """Where the output goes, if it may. A link keeps pointing where it did."""
        path = Path(os.path.realpath(target))
        if len(os.fsencode(path.name)) > 255:
            raise HoplineError(f"the name {target} is too long.\nShorten it.")
        if path.is_dir():
            raise HoplineError(f"{target} is a folder.\nName a file.")
        if path.exists() and not path.is_file():
            raise HoplineError(f"{target} is not a plain file.\nFor a pipe, use output='-'.")
        if path.exists() and not force:
            raise HoplineError(f"{target} already exists.\nPass force=True to replace it.")
        if not path.parent.is_dir():
            raise HoplineError(f"the folder {path.parent} does not exist.\nCreate it first.")
        return path

    def open(self, mode: str, **options: Any) -> IO[Any]:
        self._stream = self.partial.open(mode, **options)
        return self._stream

    def commit(self) -> None:
        if self._stream:
            self._stream.close()
        if self.partial != self.path and self.path.exists() and not self._force:
            publish(self.partial, aside := _free_name(self.path, "new"))
            raise RunError(f"{self.path} appeared during the run.\nThe output is {aside.name}.")
        publish(self.partial, self.path)
        self.is_kept = True

    def discard(self) -> None:
        if self._stream:
            with contextlib.suppress(OSError):
                self._stream.close()
        if not self.is_kept:
            self.partial.unlink(missing_ok=True)

    def write(self, content: bytes) -> None:
        try:
            self.partial.write_bytes(content)
            self.commit()
        except OSError as error:
            raise RunError(f"cannot write {self.path}: {error.strerror}.") from error
        finally:
            self.discard()
