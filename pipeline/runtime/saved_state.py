"""A stream's state as bytes: a NumPy archive, without pickles, that has a format version."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from hopline.errors import HoplineError
from hopline.program.value import Array, Shape

FORMAT_VERSION = 2
_WEIGHTS_TOLERANCE = 2e-5  # between two records of weights. Another machine's rounding is less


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


def require_same_model(saved: Mapping[str, Array], now: Mapping[str, Array]) -> None:
    """Raises unless two snapshots of a runner have the same state, hop and weights."""

    def form(arrays: Mapping[str, Array]) -> dict[str, Shape | None]:
        return {name: x.shape if name.startswith("state/") else None for name, x in arrays.items()}

    def hop(arrays: Mapping[str, Array]) -> int:
        return int(arrays["position"][2])

    if form(saved) != form(now) or hop(saved) != hop(now):
        raise HoplineError(
            "this state was saved from another model, or with another hop.\n"
            "Open the stream as it was opened when the state was saved."
        )
    for name, ours in named_under("weights/", now).items():
        theirs = saved[f"weights/{name}"]
        if theirs.shape != ours.shape or abs(theirs - ours).max() > _WEIGHTS_TOLERANCE:
            raise HoplineError(
                "this state was saved from a model with other weights.\n"
                "Load the weights that it was saved with, or start a new signal."
            )


def named_under(prefix: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """The arrays whose names begin with the prefix, by the rest of their names."""
    return {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}
