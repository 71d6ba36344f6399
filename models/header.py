"""Finds a weights file and reads what it says about itself. This needs no torch."""

from __future__ import annotations

import importlib.resources
import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from hopline.errors import HoplineError

FORMAT_VERSION = 2


def shipped_models() -> dict[str, Path]:
    folder = Path(str(importlib.resources.files("hopline.models"))) / "weights"
    return {path.stem: path for path in sorted(folder.glob("*.safetensors"))}


def has_header(path: Path) -> bool:
    """False for any other file, and for one that cannot be read: its loader will say why."""
    try:
        with safe_open(path, "np") as file:
            return "hopline" in (file.metadata() or {})
    except (OSError, SafetensorError):
        return False


def read_header(path: Path, kind: str | None = None) -> tuple[str, dict[str, Any]]:
    """The kind of model, which must be `kind` if that is given, and its configuration."""
    try:
        with safe_open(path, "np") as file:
            header = json.loads((file.metadata() or {})["hopline"])
        if header["version"] > FORMAT_VERSION:
            raise HoplineError(f"{path} has weights format {header['version']}. Upgrade Hopline.")
        found, config = header["model"], dict(header["config"])
    except (OSError, SafetensorError, KeyError, ValueError, TypeError) as error:
        raise HoplineError(
            f"{path} is not a Hopline weights file ({error}).\n"
            "Use a file that `hopline train` wrote, or a `torch` node for a model of your own."
        ) from error
    if kind not in (None, found):
        raise HoplineError(f"{path} holds a {found} model.\nGive a {kind} model.")
    return found, config
