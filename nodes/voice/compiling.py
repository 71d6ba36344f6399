"""Takes a Piper voice through the compiler. Only a first start imports this."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import torch

from hopline import progress
from hopline.backends.onnx_session import open_session
from hopline.compiler.analysis import Analysis
from hopline.compiler.importers import load_model
from hopline.compiler.importers.onnx.cutting import model_inputs
from hopline.compiler.options import Options
from hopline.compiler.tracing.traced_model import TracedModel
from hopline.errors import HoplineError
from hopline.nodes.voice.compiled import (
    CompiledVoice,
    Delivery,
    Encoder,
    StreamedPart,
    Trial,
    phrase_inputs,
)
from hopline.nodes.voice.parts import Cut, NotAVoice, find_parts, with_given_noise
from hopline.program.value import Array

# In frames. The flow looks 32 ahead and the decoder about 12. As one Program, the decoder, which
# costs far more, would have to run all through the flow's look-ahead before the first sound.
_FLOW_HOP, _DECODER_HOP = 16, 8
_EXAMPLE_FRAMES = 32
# Each lasts at least a frame, so together they outlast the look-ahead. Every voice has these.
_TRIAL_IDS = [1, 0, *[20, 0, 18, 0, 24, 0, 27, 0, 3, 0] * 6, 2]
_TRIAL_DELIVERY = Delivery(speaker=0, noise_scale=0.667, length_scale=1, noise_w=0.8, seed=0)


def _streamed(
    path: Path, cut: Cut, timed: set[str], found: Mapping[str, Array], hop: int
) -> StreamedPart:
    """`found` has an example of each input."""
    names = [cut.frames, *cut.conditions]
    example = tuple(
        torch.tensor(found[name][..., :_EXAMPLE_FRAMES] if name in timed else found[name])
        for name in names
    )
    axes = [-1 if name in timed else None for name in names]
    model = TracedModel(load_model(path, names, cut.output), example, axes)
    streaming = Analysis(model, Options(), borrows_weights=True).lower(hop)
    return StreamedPart(replace(streaming, program=streaming.program.with_key()), cut.conditions)


def compile_voice(path: Path) -> CompiledVoice:
    progress.report("reading its weights")
    try:
        model = onnx.load(path, format="protobuf")
        parts = find_parts(model.graph)
        flow, decoder = parts.flow, parts.decoder
        passed = list(dict.fromkeys([flow.frames, *flow.conditions, *decoder.conditions]))
        front, noises = with_given_noise(model, [parts.durations, *passed])
        has_speakers = "sid" in model_inputs(model.graph)
        content = np.frombuffer(front, np.uint8)
        encoder = Encoder(content, noises, has_speakers, parts.durations, flow.frames)
        progress.report("running it on a phrase")
        names = [*passed, decoder.frames, decoder.output]
        whole = open_session(with_given_noise(model, names)[0])
        inputs = encoder.settings(_TRIAL_DELIVERY) | phrase_inputs(_TRIAL_IDS)
        found = dict(zip(names, whole.run(names, inputs), strict=True))
    except NotAVoice as lack:
        raise HoplineError(
            f"{path} is not a Piper voice: {lack}.\n"
            "Give the .onnx file as Piper exports it, before any optimising or quantising."
        ) from None
    except Exception as error:  # protobuf, onnx and ONNX Runtime raise many kinds
        raise HoplineError(
            f"{path} is not an ONNX model, or is damaged: {error}\n"
            "Download it again. A file of a few lines is only a Git LFS pointer."
        ) from error
    del model, whole
    return CompiledVoice(
        encoder,
        _streamed(path, flow, parts.timed, found, _FLOW_HOP),
        _streamed(path, decoder, parts.timed, found, _DECODER_HOP),
        Trial(_TRIAL_IDS, _TRIAL_DELIVERY, found[decoder.output].reshape(-1)),
    )
