"""What the shipped models were in version 1, which stored files refer to only by name.

The obvious name is always the best model, at its best setting. State, checkpoints and weights that
were stored with an earlier one go on with that one.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from hopline.models.header import shipped_models

_TASKS_IN_VERSION_1 = {"denoise": "denoise-16k", "video-denoise": "video-denoise-unet"}

# The other tasks of version 1 had FlowConfig's default rate and frames.
_FRAMING_IN_VERSION_1 = {"denoise-fast": {"hop": 64, "synthesis": 128}, "binaural": {"rate": 48000}}


def task_in_version_1(name: str) -> str:
    """Today's name for the training task that `name` stood for."""
    return _TASKS_IN_VERSION_1.get(name, name)


def weights_in_version_1(path: str) -> str:
    """For a shipped model that has changed, the file that it was."""
    file = Path(path)
    former = file.parent / "version1" / file.name
    return str(former) if file in shipped_models().values() and former.exists() else path


def is_unet_denoiser(header: dict[str, Any]) -> bool:
    """Whether a `video-denoise` header is for version 1's layers, whose only setting this was."""
    return "widths" in header


def with_framing(header: dict[str, Any]) -> dict[str, Any]:
    """A flow model's header of version 1 names only its task, which set the rate and frames."""
    if "rate" in header:
        return header
    return _FRAMING_IN_VERSION_1.get(header.get("task", ""), {}) | header
