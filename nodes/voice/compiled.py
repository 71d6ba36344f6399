"""A voice as the compile cache keeps it, and the inputs of its encoder."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hopline.program.streaming import StreamingProgram
from hopline.program.value import Array

_NOISE_VALUES = 65521  # a prime, so that no channel of a latent repeats another in step


@dataclass(frozen=True)
class Delivery:
    """How a phrase is to be said. The scales have Piper's names."""

    speaker: int
    noise_scale: float
    length_scale: float
    noise_w: float
    seed: int


@dataclass(frozen=True)
class Encoder:
    """The part that needs a whole phrase. It stays an ONNX model."""

    model: Array
    """Its file's bytes."""
    noises: list[str]
    """The inputs that stand for its draws of noise."""
    has_speakers: bool
    durations: str
    latent: str

    def settings(self, delivery: Delivery) -> dict[str, Array]:
        """The inputs that are the same for every phrase."""
        scales = [delivery.noise_scale, delivery.length_scale, delivery.noise_w]
        rng = np.random.default_rng(delivery.seed)
        inputs = {name: rng.standard_normal(_NOISE_VALUES, np.float32) for name in self.noises}
        speaker = {"sid": np.array([delivery.speaker], np.int64)} if self.has_speakers else {}
        return inputs | speaker | {"scales": np.array(scales, np.float32)}


def phrase_inputs(ids: Sequence[int]) -> dict[str, Array]:
    return {"input": np.array([ids], np.int64), "input_lengths": np.array([len(ids)], np.int64)}


@dataclass(frozen=True)
class StreamedPart:
    """Its first input is the frames, and each other one an output of the encoder."""

    streaming: StreamingProgram
    conditions: list[str]


@dataclass(frozen=True)
class Trial:
    """What ONNX Runtime gave for a phrase, with the whole voice. Each backend must match it."""

    ids: list[int]
    delivery: Delivery
    sound: Array


@dataclass(frozen=True)
class CompiledVoice:
    encoder: Encoder
    flow: StreamedPart
    decoder: StreamedPart
    trial: Trial
