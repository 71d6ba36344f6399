"""How long large models take to compile from an empty cache, and to start afterwards."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import hopline
from hopline.errors import RunError
from hopline.models import hub
from hopline.tools.bench import Rows
from hopline.tools.bench.material import peak_mebibytes

_MIMI, _SMOL = "kyutai/mimi", "HuggingFaceTB/SmolLM2-135M-Instruct"


def _language_model(backend: str) -> Callable[[], object]:
    import torch

    model = hub.transformers().AutoModelForCausalLM.from_pretrained(hub.fetch(_SMOL))
    tokens = torch.randint(1000, (1, 16))
    return lambda: hopline.streamify(model, tokens, backend=backend, max_context=256)


# Each gives the call to time. What a graph imports and loads is inside that call.
_CASES: dict[str, Callable[[], Callable[[], object]]] = {
    "video-denoise, 720p": lambda: lambda: hopline.load("video-denoise").open(30, size=(1280, 720)),
    "codec with Mimi": lambda: lambda: hopline.load("codec", model=_MIMI).open(24000),
    "SmolLM2-135M, streamify": lambda: _language_model("native"),
    "SmolLM2-135M, streamify, int8": lambda: _language_model("native+int8"),
}


def _measure(case: str) -> None:
    """In a process of its own, so that it has the imports to do and its own peak of memory."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    warnings.simplefilter("ignore")
    start = _CASES[case]()
    began = time.perf_counter()
    start()
    print(time.perf_counter() - began, peak_mebibytes())


def _start(case: str, cache: Path) -> list[float]:
    environment = os.environ | {"HOPLINE_CACHE": str(cache), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", __name__, case]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    if done.returncode:
        raise RunError(done.stderr.strip())
    return [float(figure) for figure in done.stdout.split()[-2:]]


def run() -> Rows:
    for name in (_MIMI, _SMOL):
        hub.fetch(name)
    rows: Rows = []
    for case in _CASES:
        with tempfile.TemporaryDirectory() as cache:
            (first, peak), (later, _) = _start(case, Path(cache)), _start(case, Path(cache))
        rows.append({"model": case, "compiling, s": first, "peak MiB": peak, "later, s": later})
    return rows


if __name__ == "__main__":
    _measure(sys.argv[1])
