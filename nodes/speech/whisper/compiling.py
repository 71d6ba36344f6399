"""Takes a Whisper checkpoint through the compiler. Only a first start imports this."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hopline import progress
from hopline.compiler.analysis import Analysis
from hopline.compiler.options import Options
from hopline.compiler.teacher_forced import compile_decoder
from hopline.compiler.tracing.traced_model import TracedModel
from hopline.errors import HoplineError
from hopline.models import hub
from hopline.models.speech import whisper as network
from hopline.nodes.speech.whisper.blocks import Block, sampled, trial_inputs
from hopline.nodes.speech.whisper.encoder import CompiledEncoder, with_frame_axes
from hopline.nodes.speech.whisper.features import MelSpectrogram
from hopline.nodes.speech.whisper.padding import frame_distances, reference_sound
from hopline.program.decoding import DecoderPrograms

_EXAMPLE_FRAMES = 16
_PROMPT_HOP = 16  # tokens


def _block(
    module: Callable[..., Any], example: tuple[Tensor, ...], axes: Sequence[int | None], frames: int
) -> Block:
    """To the compiler, the module is a stream of frames, and a block is its hop."""
    model = TracedModel(module, example, list(axes))
    streaming = Analysis(model, Options(), borrows_weights=True).lower(frames)
    assert streaming.is_stateless
    expected = model.offline([torch.from_numpy(x) for x in trial_inputs(streaming)])
    keyed = replace(streaming, program=streaming.program.with_key())
    return Block(keyed, tuple(sampled(y.numpy()) for y in expected))


def _encoder(whisper: Any, mel: MelSpectrogram, block_frames: int) -> CompiledEncoder:
    config = whisper.config
    heads, width = config.encoder_attention_heads, config.d_model // config.encoder_attention_heads
    mels = torch.zeros(_EXAMPLE_FRAMES, config.num_mel_bins, 5)
    positions = torch.zeros(_EXAMPLE_FRAMES, dtype=torch.int64)
    x = torch.zeros(_EXAMPLE_FRAMES, config.d_model)
    stem, *others = modules = network.encoder_parts(whisper.model)
    parts = [_block(stem, (mels, positions), (0, 0), block_frames)]
    parts += [_block(part, (x, x.clone()), (0, 0), block_frames) for part in others]
    shapes = (heads, _EXAMPLE_FRAMES, width), (heads, width, mel.frames), (heads, mel.frames, width)
    example = tuple(map(torch.zeros, shapes))
    attention = _block(network.attention, example, (1, None, None), block_frames)
    progress.report("encoding a window of silence")
    with torch.no_grad():
        found = network.keys_and_values(modules, torch.tensor(mel(reference_sound())))
    references = [[y.contiguous().numpy() for y in each] for each in found]
    by_frame = (y.swapaxes(0, axis) for each in references for y, axis in with_frame_axes(each))
    return CompiledEncoder(parts, attention, references, frame_distances(by_frame))


def _alignment(whisper: Any) -> list[tuple[int, slice]]:
    """The heads that follow the speech. Where none are named, those of the later layers do."""
    layers, heads = whisper.config.decoder_layers, whisper.config.decoder_attention_heads
    named = getattr(whisper.generation_config, "alignment_heads", None)
    # A distilled model may still name the heads of its teacher.
    if named and all(0 <= layer < layers and 0 <= head < heads for layer, head in named):
        return [(layer, slice(head, head + 1)) for layer, head in named]
    return [(layer, slice(0, heads)) for layer in range(layers // 2, layers)]


def _decoder(whisper: Any) -> DecoderPrograms:
    config = whisper.config
    stacked = config.decoder_layers, config.decoder_attention_heads
    frames, width = config.max_source_positions, config.d_model // config.decoder_attention_heads
    context = {
        "keys": torch.zeros(*stacked, width, frames),
        "values": torch.zeros(*stacked, frames, width),
    }
    return compile_decoder(
        network.Decoder(whisper, _alignment(whisper)),
        config.max_target_positions,
        prompt_hop=_PROMPT_HOP,
        context=context,
        output=[0, 1],
        cached=False,
    )


def _mel_spectrogram(folder: Path, config: Any) -> MelSpectrogram:
    try:
        extractor = hub.transformers().WhisperFeatureExtractor.from_pretrained(folder)
    except (OSError, ValueError) as error:
        raise HoplineError(
            f"cannot load the feature extractor in {folder}: {error}\nFetch or save it again."
        ) from error
    if extractor.feature_size != config.num_mel_bins:
        raise HoplineError(
            f"the feature extractor in {folder} makes {extractor.feature_size} Mel bands, but the "
            f"model takes {config.num_mel_bins}.\nSave the model's own processor there."
        )
    filters = np.array(extractor.mel_filters)
    return MelSpectrogram(
        filters, extractor.n_fft, extractor.hop_length, config.max_source_positions
    )


def compile_whisper(
    folder: Path, block_frames: int
) -> tuple[MelSpectrogram, CompiledEncoder, DecoderPrograms]:
    progress.report("reading its weights")
    whisper = hub.load(folder, "WhisperForConditionalGeneration")
    mel = _mel_spectrogram(folder, whisper.config)
    return mel, _encoder(whisper, mel, block_frames), _decoder(whisper)
