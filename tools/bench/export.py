"""A graph's C export beside its `Stream`, with its size and the time to start it."""

from __future__ import annotations

import ctypes
import tempfile
import time
from pathlib import Path

import numpy as np

import hopline
from hopline.errors import RunError
from hopline.export.library import Library
from hopline.export.targets import find_target
from hopline.export.toolchain import require_compiler
from hopline.models.header import shipped_models
from hopline.program.value import FLOAT, Array
from hopline.tools.bench import Rows
from hopline.tools.bench.timing import Contender, race, require_agreement
from hopline.tools.commands.demo import CLIP
from hopline.tools.recordings import read_mono

# Each graph with its weights and a rate.
_CASES = (
    ("denoise", "denoise", 48000),
    ("denoise", "denoise", 44100),
    ("denoise", "denoise", 16000),
    ("denoise-fast", "denoise-fast", 48000),
    ("gate", "vad", 48000),
)
_CHUNK_SECONDS, _CHUNKS, _ROUNDS = 0.016, 125, 16


class _Stream:
    """One stream of an export, which is linked as a shared library and called through ctypes."""

    def __init__(self, library: Library, folder: Path) -> None:
        library.write_to(folder)
        code = ctypes.CDLL(
            str(require_compiler(library.target).link_library(folder, library.linked))
        )
        create, self._destroy = (code[f"{library.prefix}_{x}"] for x in ("create", "destroy"))
        self._push, self._handle = code[f"{library.prefix}_push"], ctypes.c_void_p()
        began = time.perf_counter()
        if create(ctypes.byref(self._handle)):
            raise RunError(f"the export of {library.name} does not start here.")
        self.create_seconds = time.perf_counter() - began
        """In a library that was only just loaded, so that none of its pages is mapped yet."""
        self._samples = np.zeros(library.manifest.max_output, FLOAT)
        self._channels = (ctypes.c_void_p * 1)(self._samples.ctypes.data)

    def __call__(self, chunk: Array) -> Array:
        self._samples[: len(chunk)] = chunk
        return self._samples[: self._push(self._handle, self._channels, len(chunk), self._channels)]

    def close(self) -> None:
        self._destroy(self._handle)


def _for_all(push: Contender) -> Contender:
    """The first chunks give less than the others, so we compare all the output at once."""
    return lambda chunks: np.concatenate([push(chunk).copy() for chunk in chunks])


def _row(name: str, weights: str, rate: int) -> dict[str, object]:
    graph, size = hopline.load(name), round(_CHUNK_SECONDS * rate)
    widest = find_target("x86-64-v4")  # `native` takes all that this CPU has
    target = widest if widest.runs_here else find_target()
    library = Library(graph.plan_at(rate, 1, "native"), name, target, "")
    chunks = np.resize(read_mono(CLIP, rate), (_CHUNKS, size))
    with (
        tempfile.TemporaryDirectory() as folder,
        graph.open(rate, backend="native", threads=1) as stream,
    ):
        exported = _Stream(library, Path(folder))
        ways: dict[str, Contender] = {"native": stream.push, "C": exported}
        require_agreement({way: _for_all(push) for way, push in ways.items()}, chunks[None])
        times = {way: float(np.median(x)) for way, x in race(ways, chunks, _ROUNDS).items()}
        exported.close()
    extra = sum(map(len, library.files.values())) - shipped_models()[weights].stat().st_size
    return {
        "graph": f"{name}, {rate / 1000:g} kHz",
        "target": target.name,
        "native µs": times["native"],
        "C µs": times["C"],
        "C / native": times["C"] / times["native"],
        "create ms": 1000 * exported.create_seconds,
        "kB over its weights": round(extra / 1000),
    }


def run() -> Rows:
    return [_row(*case) for case in _CASES]
