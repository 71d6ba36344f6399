"""Streams one model, and gives its cells of the manual's table."""

import itertools
import statistics
import time

import torch
from torch import nn

import hopline

from support.streams import random_cuts

TOLERANCE = 1e-4  # of the offline output's peak
TIMED_HOPS = 20


@torch.no_grad()
def measure(entry):
    """Gives the cells, and whether the model did as the entry expects."""
    torch.manual_seed(0)
    case = entry.make()
    if isinstance(case.model, nn.Module):
        case.model.eval()
    signals = case.inputs[: len(case.inputs) - case.static_inputs]
    statics = case.inputs[len(signals) :]

    def part(start, end):
        return (*(x.narrow(case.time_axis, start, end - start) for x in signals), *statics)

    axes = (case.time_axis,) * len(signals) + (None,) * len(statics)
    began = time.perf_counter()
    try:
        stream = hopline.streamify(case.model, part(0, case.example_steps), axes, **case.options)
    except hopline.NotStreamable as refusal:
        print(refusal)
        return ["refused", "", "", ""], entry.is_refused
    compile_seconds = time.perf_counter() - began

    steps = signals[0].shape[case.time_axis]
    chunks = [stream(*part(*ends)) for ends in itertools.pairwise(random_cuts(steps, seed=0))]
    streamed = torch.cat([*chunks, stream.flush()], case.output_axis)
    error = _error(streamed, _offline(case, stream), case.output_axis)
    is_exact = error <= TOLERANCE

    seconds, output_steps = _time_of_a_hop(stream, part(0, stream.hop), case.output_axis)
    delay = stream.delay / output_steps * stream.hop  # in steps of the input
    cells = [
        f"{'yes' if is_exact else '**no**'}, {error:.0e}",
        _duration(delay, case.steps_per_second),
        f"{compile_seconds:.1f} s",
        f"{_milliseconds(seconds)} for {_duration(stream.hop, case.steps_per_second)}",
    ]
    return cells, is_exact and not entry.is_refused


def _offline(case, stream):
    if case.offline:
        return torch.as_tensor(case.offline(stream, *case.inputs))
    result = case.model(*case.inputs)
    return result[case.options["output"]] if "output" in case.options else result


def _error(streamed, offline, axis):
    assert streamed.shape == offline.shape, f"it gave {streamed.shape}, not {offline.shape}"
    peak = offline.abs().max()
    movement = (offline.amax(axis) - offline.amin(axis)).max()
    assert movement > 100 * TOLERANCE * peak, "its output hardly moves, so agreeing proves nothing"
    return float((streamed - offline).abs().max() / peak)


def _time_of_a_hop(stream, hop, axis):
    """The median, once output has begun. Also gives the steps of output that a hop brings."""
    stream.reset()
    while not stream(*hop).shape[axis]:
        pass
    times = []
    for _ in range(TIMED_HOPS):
        began = time.perf_counter()
        output = stream(*hop)
        times.append(time.perf_counter() - began)
    return statistics.median(times), output.shape[axis]


def _duration(steps, steps_per_second):
    if steps_per_second is None:
        return "1 token" if steps == 1 else f"{steps:g} tokens"
    return _milliseconds(steps / steps_per_second)


def _milliseconds(seconds):
    return f"{float(f'{1000 * seconds:.3g}'):,g} ms"
