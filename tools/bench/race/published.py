"""Published models at full size, from their authors' packages, with random weights."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import io
import sys
import warnings
from unittest import mock

import torch
from torch import nn

BIGVGAN_BANDS, BIGVGAN_FRAME_SECONDS = 100, 256 / 24000
_BIGVGAN_BASE = {
    "num_mels": BIGVGAN_BANDS,
    "upsample_initial_channel": 512,
    "upsample_rates": [8, 8, 2, 2],
    "upsample_kernel_sizes": [16, 16, 4, 4],
    "resblock": "1",
    "resblock_kernel_sizes": [3, 7, 11],
    "resblock_dilation_sizes": [[1, 3, 5]] * 3,
    "activation": "snakebeta",
    "snake_logscale": True,
}
# The package imports these for its trainer, and the model never calls them.
_ONLY_FOR_TRAINING = ("matplotlib", "matplotlib.pylab", "bigvgan.meldataset")


def bigvgan_base() -> nn.Module | None:
    """None if its package is not installed."""
    if not importlib.util.find_spec("bigvgan"):
        return None
    stand_ins = [name for name in _ONLY_FOR_TRAINING if name not in sys.modules]
    sys.modules.update({name: mock.MagicMock(__all__=[]) for name in stand_ins})
    try:
        package = importlib.import_module("bigvgan.bigvgan")
    finally:
        for name in stand_ins:
            del sys.modules[name]
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        model: nn.Module = package.BigVGAN(package.AttrDict(_BIGVGAN_BASE))
        package.BigVGAN.remove_weight_norm(model)
    return model.eval()
