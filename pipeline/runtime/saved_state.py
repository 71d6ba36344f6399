"""A stream's state as bytes: a NumPy archive, without pickles, that has a format version."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Mapping

import numpy as np

from hopline.errors import HoplineError
from hopline.program.value import Array

FORMAT_VERSION = 1


def pack(arrays: Mapping[str, Array]) -> bytes:
    content = io.BytesIO()
    np.savez(content, allow_pickle=False, version=np.array(FORMAT_VERSION), **arrays)
    return content.getvalue()


def unpack(content: bytes) -> dict[str, Array]:
    try:
        arrays = dict(np.load(io.BytesIO(content), allow_pickle=False))
        version = int(arrays.pop("version"))
    except (zipfile.BadZipFile, ValueError, KeyError, EOFError, TypeError, OSError) as error:
        raise HoplineError(
            "this is not a saved stream state, or it is damaged.\nPass what save_state() returned."
        ) from error
    if version > FORMAT_VERSION:
        raise HoplineError(f"this state has format {version}. Upgrade Hopline.")
    return arrays
