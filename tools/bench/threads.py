"""What more threads do for one hop, in Hopline and in ONNX Runtime."""

from __future__ import annotations

import functools
import itertools
import math
import time
from collections.abc import Iterable, Sequence

import numpy as np

from hopline.backends import choice
from hopline.backends.onnx_backend import OnnxExecutor
from hopline.errors import RunError
from hopline.program.value import Array
from hopline.threads import allowed_cores, one_thread
from hopline.tools.bench import NOT_INSTALLED, Rows
from hopline.tools.bench.race import entries, peers, published
from hopline.tools.bench.timing import Contender, cycled, require_agreement, stepping, timed

_ROUNDS, _ROUND_SECONDS, _PACED_SECONDS = 6, 0.06, 1.5
_SETTLING_SECONDS = 0.05  # in which the threads of the way before stop spinning


def _ours(heat: entries.Heat, threads: int) -> Contender:
    executor = choice.start("native", heat.streaming.program)
    executor.threads = threads
    return stepping(heat.streaming, executor)


def _onnx_runtime(heat: entries.Heat, threads: int) -> Contender:
    """The faster of the step that Hopline derived and the forms by hand."""
    opener = functools.partial(peers.session, threads=threads)
    forms = [stepping(heat.streaming, OnnxExecutor(heat.streaming.program, 1, opener))]
    forms += [peers.onnx_runtime(step(), heat.hops[0], threads) for step in heat.steps_by_hand]
    named = {f"ONNX Runtime {number}": form for number, form in enumerate(forms, 1)}
    require_agreement({"": _ours(heat, 1)} | named, heat.hops, heat.tolerance, heat.settling)
    return min(forms, key=lambda form: np.median(_turn(form, heat.hops, 5)))


def _turn(way: Contender, hops: Array, count: int, period: float = 0) -> Array:
    """Microseconds for each hop but the first."""
    time.sleep(_SETTLING_SECONDS)
    return timed(way, cycled(hops, count + 1), period)[1:]


def _row(model: str, heat: entries.Heat, threads: int) -> dict[str, object]:
    ours = [_ours(heat, count) for count in (1, threads)]
    if not all(np.array_equal(ours[0](hop), ours[1](hop)) for hop in heat.hops):
        raise RunError(f"{model} gives other bits on {threads} threads than on one.")
    ways = [*ours, *(_onnx_runtime(heat, count) for count in (1, threads))]
    usual = [np.median(_turn(way, heat.hops, 3)) / 1e6 for way in ways]
    counts = [min(max(math.ceil(_ROUND_SECONDS / seconds), 3), 400) for seconds in usual]
    rounds = [
        [_turn(way, heat.hops, count) for way, count in zip(ways, counts, strict=True)]
        for _ in range(_ROUNDS)
    ]
    one, many, onnx_one, onnx_many = (
        float(np.median(np.concatenate(times))) for times in zip(*rounds, strict=True)
    )
    paced = _turn(ours[1], heat.hops, math.ceil(_PACED_SECONDS / heat.seconds), heat.seconds)
    return {
        "model": f"{model}, {heat.seconds * 1000:.0f} ms",
        "threads": threads,
        "on one, µs": one,
        "on all, µs": many,
        "gain": one / many,
        "paced p50 µs": float(np.median(paced)),
        "paced p99 µs": float(np.percentile(paced, 99)),
        "ONNX Runtime on one, µs": onnx_one,
        "ONNX Runtime on all, µs": onnx_many,
    }


def _heats(name: str) -> Iterable[entries.Heat]:
    if name in published.MODELS:
        return itertools.islice(published.heats(name), 1)
    return entries.heats(name)


def run(models: Sequence[str] = (*entries.MODELS, published.BIGVGAN)) -> Rows:
    rows: Rows = []
    with one_thread():
        for name in models:
            found = [_row(name, heat, allowed_cores()) for heat in _heats(name)]
            rows += found or [{"model": name, "note": NOT_INSTALLED}]
    return rows
