"""Measures what a low precision does to a Program's output."""

from __future__ import annotations

import hashlib
import wave
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hopline import cache
from hopline.backends import choice
from hopline.backends.executor import Executor
from hopline.program.streaming import Port, StreamingProgram, input_name
from hopline.program.value import Array

_SPEECH = Path(__file__).with_name("speech.wav")  # three seconds of the demo clip
_LEAST_HOPS, _MOST_HOPS = 16, 4096
_MOST_MULTIPLY_ADDS = 10**10  # about a second's work


class Stimulus(NamedTuple):
    """What an error is measured on. A model can be far more sensitive on speech than on noise."""

    name: str
    inputs: Sequence[Array | None] = ()
    """Each laid out as its port is, at any length. An input without one gets noise."""


NOISE = Stimulus("noise")


def speech_for(rates: Sequence[Fraction | None], ports: Sequence[Port]) -> Stimulus:
    """Speech for each input that has a sample rate. Each channel starts at another place in it."""
    if not any(rates):
        return NOISE
    with wave.open(str(_SPEECH)) as file:
        clip = np.frombuffer(file.readframes(file.getnframes()), "<i2") / 2**15
        seconds = Fraction(len(clip), file.getframerate())
    inputs: list[Array | None] = [None] * len(ports)
    for index, (rate, port) in enumerate(zip(rates, ports, strict=True)):
        if rate:
            steps = round(seconds * rate)
            speech = np.fft.irfft(np.fft.rfft(clip), steps) * steps / len(clip)
            starts = (index + np.indices(port.shape[:-1]).sum(0)[..., None]) * (steps // 7)
            inputs[index] = speech.astype(np.float32)[(starts + np.arange(steps)) % steps]
    return Stimulus("speech", inputs)


def precision_error(
    streaming: StreamingProgram, backend: str, signal: Stimulus = NOISE
) -> float | None:
    """The largest difference from float32, as a share of the peak. None in float32."""
    name, precision = backend.partition("+")[0], choice.precision_of(backend)
    if precision == "fp32":
        return None

    def measured() -> bytes:
        low = f"{name}+{precision}"
        return str(_largest_error(streaming, low, without_low_precision(low), signal)).encode()

    if key := streaming.program.key:
        given = [x is None or hashlib.sha256(x.tobytes()).hexdigest() for x in signal.inputs]
        about = f"precision {key} {cache.code_digest()} {name} {precision} {given}"
        return float(cache.cached(about, measured))
    return float(measured())


def _largest_error(streaming: StreamingProgram, low: str, full: str, signal: Stimulus) -> float:
    executors = [choice.start(backend, streaming.program) for backend in (low, full)]
    given, rng = dict(enumerate(signal.inputs)), np.random.default_rng(0)
    errors, peaks = np.zeros((2, len(streaming.outputs)))
    for hop in range(streaming.hops_before_output + _hops_in(signal, streaming)):
        inputs: dict[str, Array | float] = dict(streaming.steady_inputs)
        for index, port in enumerate(streaming.inputs):
            x, buffer = given.get(index), executors[0].inputs[input_name(index)][0]
            inputs[input_name(index)] = _noise(buffer, rng) if x is None else _hop_of(x, port, hop)
        for executor in executors:
            for name, values in inputs.items():
                executor.inputs[name][0] = values
            executor.step()
        if hop >= streaming.hops_before_output:
            found, wanted = ([y.astype(float) for y in each.outputs] for each in executors)
            pairs = zip(found, wanted, strict=True)
            errors = np.maximum(errors, [abs(ours - theirs).max() for ours, theirs in pairs])
            peaks = np.maximum(peaks, [abs(y).max() for y in wanted])
    return float(np.max(errors / (peaks + 1e-30)))


def _hops_in(signal: Stimulus, streaming: StreamingProgram) -> int:
    """How many hops to measure: as many as the signal fills, or fewer for a large model."""
    lengths = [
        x.shape[port.axis] // port.steps
        for x, port in zip(signal.inputs, streaming.inputs, strict=False)
        if x is not None and port.axis is not None
    ]
    affordable = _MOST_MULTIPLY_ADDS // max(streaming.program.multiply_adds, 1)
    return max(min(max(lengths, default=0), affordable, _MOST_HOPS), _LEAST_HOPS)


def _noise(like: Array, rng: np.random.Generator) -> Array:
    """Noise for an input of sound or pixels. Tokens and masks stay zero."""
    centre, spread = {"f": (0, 0.1), "u": (128, 25)}.get(like.dtype.kind, (0, 0))
    return rng.normal(centre, spread, like.shape)


def _hop_of(x: Array, port: Port, hop: int) -> Array:
    """One hop of a signal, which repeats when it ends."""
    if port.axis is not None:
        x = x.take(hop * port.steps + np.arange(port.steps), port.axis, mode="wrap")
    return np.stack([x.real, x.imag], -1) if port.dtype.kind == "c" else x


def in_float32(executor: Executor, backend: str) -> Executor:
    """The executor, or if it has a low precision, the same backend without that.

    Only this can be held to the offline output. `precision_error` measures the rest.
    """
    full = without_low_precision(backend)
    return executor if full == backend else choice.start(full, executor.program, executor.slots)


def without_low_precision(backend: str) -> str:
    name, options = choice.parse(backend)
    kept = [each for each in options if each not in choice.LOW_PRECISIONS]
    if name == "cuda" and options and not kept:  # plain `cuda` could take its other way
        kept = ["graph"]
    return "+".join([backend.partition("+")[0], *kept])


def describe(error: float, signal: Stimulus) -> str:
    return f"low precision changes its output by up to {error:.1g} of the peak, on {signal.name}"
