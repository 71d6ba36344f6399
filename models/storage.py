"""Hopline's weights file: safetensors, with a format version and the model's configuration."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from hopline import HoplineError
from hopline.models.denoiser import Denoiser, DenoiserConfig

FORMAT_VERSION = 1


def serialise(model: Denoiser) -> bytes:
    header = {"version": FORMAT_VERSION, "model": "denoiser"}
    header["config"] = dataclasses.asdict(model.config)
    tensors = {name: value.cpu().contiguous() for name, value in model.state_dict().items()}
    return save(tensors, {"hopline": json.dumps(header)})


def load(path: Path) -> Denoiser:
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})["hopline"])
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError, KeyError, ValueError) as error:
        raise HoplineError(
            f"{path} is not a Hopline weights file ({error}).\n"
            "Use a file that `hopline train` wrote, or a `torch` node for a model of your own."
        ) from error
    if header["version"] > FORMAT_VERSION:
        raise HoplineError(f"{path} has weights format {header['version']}. Upgrade Hopline.")
    model = Denoiser(DenoiserConfig(**header["config"]))
    model.load_state_dict(tensors)
    return model.eval()
