"""What the shipped models were in version 1, which stored files refer to only by name.

The obvious name is always the best model, at its best setting. State, checkpoints and weights that
were stored with an earlier one go on with that one.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

from hopline.models.header import shipped_models


class FormerModel(NamedTuple):
    file: str
    """Where its weights lie today, in the folder of shipped models."""
    steps: int | None = None
    """Its default solver steps, if they have changed."""


_MODELS_IN_VERSION_1 = {
    "denoise": FormerModel("denoise-16k.safetensors", steps=1),
    # These change the level or the tone of speech, so they have no name. Only state reaches them.
    "denoise-fast": FormerModel("version1/denoise-fast.safetensors"),
    "dereverb": FormerModel("version1/dereverb.safetensors"),
    "postfilter": FormerModel("version1/postfilter.safetensors"),
}
_NAMES_IN_VERSION_1 = {"denoise": "denoise-16k"}

# The other tasks of version 1 had FlowConfig's default rate and frames.
_FRAMING_IN_VERSION_1 = {"denoise-fast": {"hop": 64, "synthesis": 128}, "binaural": {"rate": 48000}}


def name_in_version_1(name: str) -> str:
    """Today's name for the model, or the training task, that `name` stood for."""
    return _NAMES_IN_VERSION_1.get(name, name)


def model_in_version_1(path: str) -> tuple[str, FormerModel] | None:
    """The path and defaults that a shipped model had, or None if nothing about it has changed."""
    shipped = shipped_models()
    for name, former in _MODELS_IN_VERSION_1.items():
        if shipped[name] == Path(path):
            return str(shipped[name].parent / former.file), former
    return None


def with_framing(header: dict[str, Any]) -> dict[str, Any]:
    """A flow model's header of version 1 names only its task, which set the rate and frames."""
    if "rate" in header:
        return header
    return _FRAMING_IN_VERSION_1.get(header.get("task", ""), {}) | header
