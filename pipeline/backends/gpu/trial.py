"""Whether `auto` takes a GPU: only if it gives the CPU's output on this machine, and is faster."""

from __future__ import annotations

import logging
import statistics
import warnings
from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

import numpy as np

from hopline import gpu
from hopline.backends.executor import Executor
from hopline.backends.gpu import cuda_ways
from hopline.backends.gpu.timings import NotRemembered, remembered
from hopline.errors import HoplineWarning
from hopline.program.program import Program
from hopline.program.streaming import StreamingProgram, input_name
from hopline.program.value import Array

log = logging.getLogger("hopline")

# A trial takes seconds, so these estimates spare those that a GPU has no chance in.
_LEAST_MULTIPLY_ADDS = 50_000_000  # about 2 ms of one core
_MULTIPLY_ADDS_AN_OPERATION = 25_000  # what one core does in the microsecond that a GPU needs

_TIMED_HOPS = 12
_TOLERANCE = 1e-4  # of the output's peak
_MOST_TIME = 0.8  # of the CPU's. A smaller gain may be noise in the timing

Start = Callable[[str, Program, int], Executor]


class Verdict(NamedTuple):
    """Whether `auto` takes the GPU for a Program, and the reason that `hopline plan` shows."""

    takes_gpu: bool
    why: str


def verdict(streaming: StreamingProgram, slots: int, start: Start) -> Verdict:
    """Runs a trial if a GPU has a chance. Only a trial imports torch."""
    program = streaming.program
    work = slots * program.multiply_adds
    # Each operation waits for the one before it, however many threads a card has.
    if work < max(_LEAST_MULTIPLY_ADDS, program.operation_count * _MULTIPLY_ADDS_AN_OPERATION):
        return Verdict(False, f"{work:,} multiply-adds a hop are too few for a GPU")
    if not gpu.cards():
        return Verdict(False, f"{work:,} multiply-adds a hop, but there is no CUDA device")
    from hopline.backends.cpu.machine import host_target, target_key

    question = f"gpu trial {slots} {target_key(host_target())}"
    return Verdict(*remembered(program, question, lambda: _trial(streaming, slots, start)))


def _reported(problem: str) -> Verdict:
    warnings.warn(f"{problem}, so this runs on the CPU", HoplineWarning, stacklevel=2)
    return Verdict(False, problem)


def _trial(streaming: StreamingProgram, slots: int, start: Start) -> Verdict:
    # What is installed is the user's choice, and no fault of the card. It may also change.
    if reason := cuda_ways.why_unusable(list(cuda_ways.WAYS)):
        raise NotRemembered(Verdict(False, reason))
    log.info("Trying the GPU beside the CPU (the result is kept for later starts).")
    on_cpu = start("native", streaming.program, slots)
    try:
        on_gpu = start("cuda", streaming.program, slots)
        error, cpu_seconds, gpu_seconds = _race(streaming, on_cpu, on_gpu)
    except Exception as failure:  # torch's errors share no base
        raise NotRemembered(_reported(gpu.first_line(failure))) from failure
    if error is None:
        return Verdict(False, "it is silent on noise, so the GPU's output could not be checked")
    if not error <= _TOLERANCE:
        return _reported(f"the GPU's output differed from the CPU's by {error:.1g} of the peak")
    times = f"{gpu_seconds * 1000:.2f} ms a hop, and the CPU {cpu_seconds * 1000:.2f} ms"
    return Verdict(gpu_seconds < _MOST_TIME * cpu_seconds, f"the GPU agreed and took {times}")


def _race(
    streaming: StreamingProgram, on_cpu: Executor, on_gpu: Executor
) -> tuple[float | None, float, float]:
    """Steps both on the same noise. Returns the GPU's error, if there was output to compare, and
    each one's time for a hop of all slots.
    """
    lead_in = streaming.hops_before_output
    # A GPU has other code for a pool that is partly empty, so the last hops use ever fewer slots.
    counts = [on_cpu.slots] * (lead_in + _TIMED_HOPS)
    counts += [on_cpu.slots >> halvings for halvings in range(1, on_cpu.slots.bit_length())]
    for name, value in streaming.steady_inputs.items():
        on_cpu.inputs[name][:] = value
    rng, cpu_times, gpu_times = np.random.default_rng(0), [], []
    differences, peaks = np.zeros((2, len(on_cpu.outputs)))
    for hop, count in enumerate(counts):
        for index in range(len(streaming.inputs)):
            _fill_with_noise(on_cpu.inputs[input_name(index)], rng)
        for name, given in on_cpu.inputs.items():
            on_gpu.inputs[name][:] = given
        cpu_times.append(_timed_step(on_cpu, count))
        gpu_times.append(_timed_step(on_gpu, count))
        if hop >= lead_in:
            pairs = [
                (x[:count], y[:count]) for x, y in zip(on_cpu.outputs, on_gpu.outputs, strict=True)
            ]
            differences = np.maximum(differences, [_difference(*pair) for pair in pairs])
            peaks = np.maximum(
                peaks, [abs(wanted.astype(float)).max(initial=0) for wanted, _ in pairs]
            )
    timed = slice(lead_in, lead_in + _TIMED_HOPS)
    error = float(np.max(differences / np.maximum(peaks, 1e-30))) if peaks.any() else None
    return error, statistics.median(cpu_times[timed]), statistics.median(gpu_times[timed])


def _fill_with_noise(buffer: Array, rng: np.random.Generator) -> None:
    if buffer.dtype.kind == "f":
        buffer[:] = rng.normal(0, 0.1, buffer.shape)
    else:  # pixels take any byte; tokens and masks are safe at 0 and 1
        buffer[:] = rng.integers(256 if buffer.dtype == np.uint8 else 2, size=buffer.shape)


def _timed_step(executor: Executor, active_slots: int) -> float:
    executor.active[:] = np.arange(executor.slots) < active_slots
    began = perf_counter()
    executor.step()
    return perf_counter() - began


def _difference(wanted: Array, found: Array) -> float:
    """A pixel may be rounded to the next level. NaN on either side gives NaN, which fails."""
    rounding = 1 if wanted.dtype == np.uint8 else 0
    return float(np.maximum(abs(wanted.astype(float) - found).max(initial=0) - rounding, 0))
