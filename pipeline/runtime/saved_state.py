"""A stream's state as bytes: a NumPy archive, without pickles, that has a format version."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from hopline.errors import HoplineError
from hopline.program.value import Array

FORMAT_VERSION = 2


@dataclass(frozen=True)
class SavedState:
    """What `unpack` has read. Its arrays may still need a migration."""

    arrays: dict[str, Array]
    version: int
    as_version_1: bool
    """Whether the stream had the delay and state of version 1, since it went on from such state."""


def pack(arrays: Mapping[str, Array], as_version_1: bool) -> bytes:
    content = io.BytesIO()
    about = {"version": np.array(FORMAT_VERSION), "as_version_1": np.array(as_version_1)}
    np.savez(content, allow_pickle=False, **about, **arrays)
    return content.getvalue()


def unpack(content: bytes) -> SavedState:
    try:
        # NumPy stops reading where an array's header says, and so may never reach its checksum.
        if name := zipfile.ZipFile(io.BytesIO(content)).testzip():
            raise zipfile.BadZipFile(f"{name} fails its checksum")
        arrays = dict(np.load(io.BytesIO(content), allow_pickle=False))
        version = int(arrays.pop("version"))
    except Exception as error:  # the errors of zipfile, its codecs and NumPy share no base
        raise HoplineError(
            "this is not a saved stream state, or it is damaged.\nPass what save_state() returned."
        ) from error
    if version > FORMAT_VERSION:
        raise HoplineError(f"this state has format {version}. Upgrade Hopline.")
    return SavedState(arrays, version, bool(arrays.pop("as_version_1", version == 1)))


def named_under(prefix: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """The arrays whose names begin with the prefix, by the rest of their names."""
    return {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}
