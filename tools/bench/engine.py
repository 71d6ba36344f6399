"""What `push` itself costs, and a chain of filters beside GStreamer and pedalboard."""

from __future__ import annotations

import importlib.util
import tempfile
from pathlib import Path

import numpy as np

import hopline
from hopline.errors import RunError
from hopline.models.dynamics import Section
from hopline.program.value import Array
from hopline.tools.bench import NOT_INSTALLED, Rows
from hopline.tools.bench.gstreamer import GStreamer
from hopline.tools.bench.timing import Contender, race, require_agreement

_RATE, _CHUNK, _ROUNDS = 48000, 480, 6
_GSTREAMER_CHUNKS = 4000
_TONE = f"audiotestsrc samplesperbuffer={_CHUNK} num-buffers={_GSTREAMER_CHUNKS}"
# A link of a chain is a filter, or a gain in decibels.
_BANDS: list[Section | float] = [
    Section("low_shelf", 200, 0.707, 2),
    *(Section("peak", round(200 * 1.3**n), 1.0, 3 * (-1) ** n) for n in range(1, 15)),
    Section("high_shelf", 9000, 0.707, 2),
]
_GAINS: list[Section | float] = [-1.0]
_CHAIN = [link for n in range(0, 16, 4) for link in _BANDS[n : n + 4] + _GAINS]


def _hopline(chain: list[Section | float]) -> Contender:
    nodes = ["{type: audio_in}", *map(_node, chain), "{type: audio_out}"]
    lines = "".join(f"  n{index}: {node}\n" for index, node in enumerate(nodes))
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "graph.yaml")).write_text(f"version: 1\nhop: 10ms\nnodes:\n{lines}")
        return hopline.load(path).open(_RATE).push


def _node(link: Section | float) -> str:
    if not isinstance(link, Section):
        return f"{{type: gain, db: {link}}}"
    band = f"{{shape: {link.shape}, hz: {link.hertz}, q: {link.q}, db: {link.db}}}"
    return f"{{type: eq, bands: [{band}]}}"


def _pedalboard() -> Contender:
    import pedalboard as p

    kinds = {"peak": p.PeakFilter, "low_shelf": p.LowShelfFilter, "high_shelf": p.HighShelfFilter}
    board = p.Pedalboard(
        [
            kinds[x.shape](x.hertz, x.db, x.q) if isinstance(x, Section) else p.Gain(x)
            for x in _CHAIN
        ]
    )
    return lambda chunk: board.process(chunk, _RATE, _CHUNK, False)


def _gstreamer(runtime: GStreamer, source: str, chain: list[Section | float], sink: str) -> float:
    """Microseconds for each chunk."""
    elements, taps = [source, f"audio/x-raw,format=F32LE,rate={_RATE},channels=1"], {}
    for index, link in enumerate(chain):
        if isinstance(link, Section):
            a, b, c, d = link.system(_RATE)
            taps[f"n{index}", "a"] = poles = np.poly(a)
            taps[f"n{index}", "b"] = np.poly(a - np.outer(b, c)) + (d - 1) * poles
            elements.append(f"audioiirfilter name=n{index}")
        else:
            elements.append(f"volume volume={10 ** (link / 20)}")
    return runtime.seconds(" ! ".join([*elements, sink]), taps) / _GSTREAMER_CHUNKS * 1e6


def _require_agreement_of_gstreamer(runtime: GStreamer, chunks: Array, ours: Array) -> None:
    parser = f"rawaudioparse pcm-format=f32le sample-rate={_RATE} num-channels=1"
    with tempfile.TemporaryDirectory() as folder:
        source, sink = Path(folder, "in.raw"), Path(folder, "out.raw")
        chunks.tofile(source)
        _gstreamer(
            runtime, f"filesrc location={source} ! {parser}", _CHAIN, f"filesink location={sink}"
        )
        theirs = np.fromfile(sink, "f")
    if not abs(theirs - ours).max() < 1e-3 * abs(ours).max():
        raise RunError("GStreamer differs from the others, so its time means nothing.")


def _row(way: str, times: Array, paced: Array) -> dict[str, object]:
    p50, p99 = map(float, np.percentile(times, [50, 99]))
    return {"way": way, "p50 µs": p50, "p99 µs": p99, "paced p50 µs": float(np.median(paced))}


def run() -> Rows:
    shape = (_GSTREAMER_CHUNKS, 1, _CHUNK)
    chunks = 0.1 * np.random.default_rng(0).standard_normal(shape, np.float32)
    ways, absent = {"20 nodes: Hopline": _hopline(_CHAIN)}, {}
    if importlib.util.find_spec("pedalboard"):
        ways["20 nodes: pedalboard"] = _pedalboard()
        require_agreement(ways, chunks[:100], 1e-3)
    else:
        absent["pedalboard"] = NOT_INSTALLED
    if runtime := GStreamer.installed():
        _require_agreement_of_gstreamer(runtime, chunks, _hopline(_CHAIN)(chunks.reshape(1, -1)))
    else:
        absent["GStreamer"] = "not installed: gstreamer1.0-plugins-good"
    ways["gain alone: Hopline"] = _hopline(_GAINS)

    rounds, gstreamers = [], []
    for _ in range(_ROUNDS):
        rounds.append(race(ways, chunks[:2000], 1))
        if runtime:
            full, empty = (_gstreamer(runtime, _TONE, x, "fakesink") for x in (_CHAIN, []))
            gstreamers.append(full - empty)
    paced = race(ways, chunks[:25], 4, _CHUNK / _RATE)

    rows = [_row(way, np.concatenate([each[way] for each in rounds]), paced[way]) for way in ways]
    if runtime:
        mean, note = float(np.median(gstreamers)), "a mean, less an empty pipeline's"
        rows.insert(-1, {"way": "20 nodes: GStreamer", "p50 µs": mean, "note": note})
    return rows + [{"way": f"20 nodes: {way}", "note": why} for way, why in absent.items()]
