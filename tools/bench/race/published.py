"""Published models at full size. Only Mimi's weights are the published ones."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import io
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import nn

import hopline
from hopline.models import hub
from hopline.program.value import Array
from hopline.tools.bench.race import dccrn
from hopline.tools.bench.race.entries import Heat, on_our_step
from hopline.tools.commands.demo import CLIP
from hopline.tools.recordings import read_mono

_BANDS, _FRAME_SECONDS = 100, 256 / 24000  # of both vocoders
_BIGVGAN_BASE = {
    "num_mels": _BANDS,
    "upsample_initial_channel": 512,
    "upsample_rates": [8, 8, 2, 2],
    "upsample_kernel_sizes": [16, 16, 4, 4],
    "resblock": "1",
    "resblock_kernel_sizes": [3, 7, 11],
    "resblock_dilation_sizes": [[1, 3, 5]] * 3,
    "activation": "snakebeta",
    "snake_logscale": True,
}


@contextlib.contextmanager
def _standing_in_for(*modules: str) -> Iterator[None]:
    """A package imports these for its trainer, and its model never calls them."""
    absent = [name for name in modules if name not in sys.modules]
    sys.modules.update({name: mock.MagicMock(__all__=[]) for name in absent})
    try:
        yield
    finally:
        for name in absent:
            del sys.modules[name]


def _bigvgan() -> nn.Module:
    with _standing_in_for("matplotlib", "matplotlib.pylab", "bigvgan.meldataset"):
        package = importlib.import_module("bigvgan.bigvgan")
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        model: nn.Module = package.BigVGAN(package.AttrDict(_BIGVGAN_BASE))
        package.BigVGAN.remove_weight_norm(model)
    return model


def vocos() -> nn.Module:
    with _standing_in_for("vocos.pretrained", "torchaudio.functional.functional"):
        models, heads = map(importlib.import_module, ("vocos.models", "vocos.heads"))
    backbone = models.VocosBackbone(_BANDS, 512, 1536, 8)
    return nn.Sequential(backbone, heads.ISTFTHead(512, 1024, 256, "center"))


def _mimi() -> nn.Module:
    model: nn.Module = hub.load(hub.fetch("kyutai/mimi"), "MimiModel")
    return model


def _bands(frames: int) -> Array:
    return np.random.default_rng(0).standard_normal((1, _BANDS, frames), np.float32)


@dataclass(frozen=True)
class _Published:
    """How to make a model, and what to feed it. Hops and lengths are in its input's steps."""

    package: str
    make: Callable[[], nn.Module]
    signal: Callable[[int], Array]
    """Of so many steps, with time last."""
    step_seconds: float
    hop: int
    file_hop: int
    example_steps: int
    options: dict[str, Any] = field(default_factory=dict)

    def heat(self, model: nn.Module, hop: int) -> Heat:
        example = self.signal(self.example_steps)
        stream = hopline.streamify(model, example, -1, hop, backend="native", **self.options)
        streaming = stream.runner.streaming
        settling = streaming.hops_before_output
        count = settling + 8
        hops = np.stack(np.split(self.signal(count * hop), count, -1))
        return Heat(streaming, hops, hop * self.step_seconds, on_our_step, settling, 1e-3)


def _speech(rate: int, *leading_axes: int) -> Callable[[int], Array]:
    return lambda steps: read_mono(CLIP, rate)[:steps].reshape(*leading_axes, steps)


BIGVGAN = "BigVGAN base"
MODELS = {
    "DCCRN": _Published("torch", dccrn.Dccrn, _speech(16000, 1), 1 / 16000, 100, 1600, 3200),
    "Vocos": _Published("vocos", vocos, _bands, _FRAME_SECONDS, 1, 16, 64),
    BIGVGAN: _Published("bigvgan", _bigvgan, _bands, _FRAME_SECONDS, 1, 8, 40),
    "Mimi": _Published(
        "transformers",
        _mimi,
        _speech(24000, 1, 1),
        1 / 24000,
        1920,
        7680,
        7680,
        {"output": "audio_values"},
    ),
}


def heats(name: str) -> Iterator[Heat]:
    """A hop at a time, and then at a file's hop. There is none if its package is not installed."""
    entry = MODELS[name]
    if importlib.util.find_spec(entry.package):
        torch.manual_seed(0)
        model = entry.make().eval()
        yield from (entry.heat(model, hop) for hop in (entry.hop, entry.file_hop))
