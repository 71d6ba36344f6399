"""Hopline against its peers on six models, and against the floor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from hopline.backends import choice, precision
from hopline.program.value import Array
from hopline.threads import one_thread
from hopline.tools.bench import Rows
from hopline.tools.bench.race import entries, floor
from hopline.tools.bench.race.entries import Heat
from hopline.tools.bench.timing import Contender, cycled, race, require_agreement, stepping, timed

OURS, FLOOR = "Hopline", "floor"
_NARROW = ("native+fp16", "native+int8")
_ROUNDS, _ROUND_SECONDS = 10, 0.04  # for each way
_PACED_ROUNDS, _PACED_HOPS = 8, 16


def _fastest(forms: Sequence[Contender], hops: Array) -> Contender:
    times = race({str(index): form for index, form in enumerate(forms)}, hops[:10], 3)
    return forms[int(np.argmin([np.median(each) for each in times.values()]))]


def _back_to_back(ways: dict[str, Contender], hops: Array) -> dict[str, Array]:
    """Quick ways take more hops in a round, so that each runs for about as long."""
    usual = {name: np.median(x) / 1e6 for name, x in race(ways, hops[:3], 1).items()}
    counts = {name: min(max(math.ceil(_ROUND_SECONDS / usual[name]), 4), 400) for name in ways}
    rounds = [
        {name: timed(way, cycled(hops, counts[name]))[1:] for name, way in ways.items()}
        for _ in range(_ROUNDS)
    ]
    return {name: np.concatenate([each[name] for each in rounds]) for name in ways}


def rows_of(model: str, heat: Heat, is_paced: bool = False) -> Rows:
    """A paced race also has the narrow weights, and says which peers cannot take part."""
    model, program = f"{model}, {heat.seconds * 1000:.0f} ms", heat.streaming.program
    backend = choice.choose("auto", heat.streaming).name
    ours = stepping(heat.streaming, backend)
    peers = heat.prepare_peers(heat)
    every = {f"{way} {n}": x for way, forms in peers.forms.items() for n, x in enumerate(forms, 1)}
    require_agreement({OURS: ours} | every, heat.hops, heat.tolerance, heat.settling)
    narrow = _NARROW if is_paced else ()
    errors = {name: precision.precision_error(heat.streaming, name) for name in narrow}
    read = floor.reading(program.weight_bytes)
    ways: dict[str, Any] = {OURS: ours}
    ways |= {name: stepping(heat.streaming, name) for name in errors}
    present = (way for way in entries.WAYS if way in peers.forms)
    ways |= {way: _fastest(peers.forms[way], heat.hops) for way in present}
    ways[FLOOR] = lambda _: read()
    tables = {"": _back_to_back(ways, heat.hops)}
    if is_paced:
        tables["paced "] = race(ways, heat.hops[:_PACED_HOPS], _PACED_ROUNDS, heat.seconds)
    arithmetic = 1e6 * program.multiply_adds / floor.peak_multiply_adds_a_second()
    rows: Rows = [{"model": model, "way": way} for way in ways]
    for prefix, times in tables.items():
        times[FLOOR] = np.maximum(times[FLOOR], arithmetic)
        for row in rows:
            p50, p99 = map(float, np.percentile(times[row["way"]], [50, 99]))
            ratio = p50 / float(np.median(times[OURS]))
            row |= {f"{prefix}p50 µs": p50, f"{prefix}p99 µs": p99, f"{prefix}× Hopline": ratio}
    rows[0]["note"] = backend
    for row, error in zip(rows[1:], errors.values(), strict=False):
        row["note"] = f"off by {error:.1g} of the peak"
    rows[-1]["note"] = (
        f"{program.weight_bytes / 1e6:.1f} MB, {program.multiply_adds / 1e6:.2f}M multiply-adds"
    )
    absent = peers.absent.items() if is_paced else ()
    return rows + [{"model": model, "way": way, "note": why} for way, why in absent]


def run(models: Sequence[str] = entries.MODELS) -> Rows:
    with one_thread():
        return [
            row
            for name in models
            for index, heat in enumerate(entries.heats(name))
            for row in rows_of(name, heat, is_paced=not index)
        ]
