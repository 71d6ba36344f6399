"""Hopline's weights file: safetensors, with a format version and the model's configuration."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save
from torch import nn

from hopline.errors import HoplineError
from hopline.models.echo.canceller import EchoCanceller
from hopline.models.echo.config import SuppressorConfig
from hopline.models.flow.factoring import factor
from hopline.models.flow.model import FlowModel
from hopline.models.flow.rephaser import Rephaser
from hopline.models.flow.restorer import Restorer
from hopline.models.flow.spatialiser import Spatialiser
from hopline.models.flow.tasks import FlowConfig, VelocityConfig
from hopline.models.header import FORMAT_VERSION, read_header
from hopline.models.migrations import is_unet_denoiser
from hopline.models.speech.codec import Codec, StoredCodecConfig
from hopline.models.speech.configs import KeywordConfig, VoiceConfig
from hopline.models.speech.detectors import KeywordSpotter, VoiceDetector
from hopline.models.video.denoiser.model import VideoDenoiser, VideoDenoiserConfig
from hopline.models.video.unet_denoiser import UNetDenoiser, UNetDenoiserConfig
from hopline.models.video.upscaler import Upscaler, UpscalerConfig

_FAMILIES = {"restorer": Restorer, "rephaser": Rephaser, "spatialiser": Spatialiser}


def flow_model(config: FlowConfig) -> FlowModel:
    """With random weights."""
    model = _FAMILIES[config.family](config)
    if config.rank:
        factor(model.flow, config.rank)
    return model


def _video_denoiser(fields: dict[str, Any]) -> nn.Module:
    if is_unet_denoiser(fields):
        return UNetDenoiser(UNetDenoiserConfig(**fields))
    return VideoDenoiser(VideoDenoiserConfig(**fields))


_MAKERS: dict[str, Callable[[dict[str, Any]], Any]] = {
    "flow": lambda fields: flow_model(FlowConfig.from_json(fields)),
    "codec": lambda fields: Codec(
        dataclasses.replace(
            StoredCodecConfig(**fields), vocoder=FlowConfig.from_json(fields["vocoder"])
        )
    ),
    "cancel-echo": lambda fields: EchoCanceller(SuppressorConfig(**fields)),
    "vad": lambda fields: VoiceDetector(VoiceConfig(**fields)),
    "keywords": lambda fields: KeywordSpotter(KeywordConfig((*fields["words"],), fields["width"])),
    "upscale": lambda fields: Upscaler(UpscalerConfig(**fields)),
    "video-denoise": _video_denoiser,
}


def serialise(model: Any) -> bytes:
    return _serialised(model, model.kind, model.config)


def serialise_velocity(network: nn.Module, config: VelocityConfig) -> bytes:
    """For the `weights` of a `flow` node."""
    return _serialised(network, config.kind, config)


def _serialised(model: nn.Module, kind: str, config: Any) -> bytes:
    header = {"version": FORMAT_VERSION, "model": kind, "config": dataclasses.asdict(config)}
    # Copies, since safetensors refuses tied weights that share their memory.
    tensors = {name: x.cpu().contiguous().clone() for name, x in model.state_dict().items()}
    return save(tensors, {"hopline": json.dumps(header)})


def load(path: Path, kind: str | None = None) -> Any:
    kind, fields = read_header(path, kind)
    try:
        model = _MAKERS[kind](fields)
        model.load_state_dict(load_file(path))
    except (KeyError, TypeError, RuntimeError) as error:
        raise HoplineError(
            f"{path} does not fit this version's {kind} model: {str(error)[:200]}\n"
            "Upgrade Hopline, or train it again."
        ) from error
    return model.eval()
