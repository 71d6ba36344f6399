"""The file that a stopped run resumes from."""

from __future__ import annotations

import io
from pathlib import Path
from typing import Any

import torch

from hopline.errors import HoplineError
from hopline.files import write_atomically

CHECKPOINT_VERSION = 2
START_AGAIN = "Delete it to start again, or choose another output."


def checkpoint_path(output: Path) -> Path:
    return output.with_name(output.name + ".checkpoint")


def write_checkpoint(path: Path, state: dict[str, Any]) -> None:
    content = io.BytesIO()
    torch.save({"version": CHECKPOINT_VERSION, **state}, content)
    write_atomically(path, content.getvalue())


def read_checkpoint(path: Path) -> dict[str, Any]:
    """In today's format, whichever version wrote it."""
    try:
        state: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
        version, _ = state["version"], state["started_with"]  # every version has these two
    except Exception as error:  # torch raises many kinds for a damaged file
        raise HoplineError(f"{path} is not a readable checkpoint.\n{START_AGAIN}") from error
    if version > CHECKPOINT_VERSION:
        raise HoplineError(f"{path} has checkpoint format {version}. Upgrade Hopline.")
    if version == 1:
        return state | {"inputs": None, "best": None, "began_in_version_1": True}
    return state


def began_in_version_1(path: Path) -> bool:
    """Such a run goes on as it began: with the models of that time, and on all of its data."""
    return path.exists() and read_checkpoint(path)["began_in_version_1"]
