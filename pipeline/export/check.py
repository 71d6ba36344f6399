"""Runs an export beside its graph, on speech in noise, before anything is written."""

from __future__ import annotations

import math
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from hopline.backends.precision import speech_for
from hopline.engine.feed import Feed
from hopline.errors import RunError
from hopline.export.library import Library
from hopline.export.plugin_host import Plugin
from hopline.export.toolchain import find_compiler
from hopline.program.streaming import Port
from hopline.program.value import FLOAT, Array

_TOLERANCE = 1e-3  # of the peak. Another CPU's rounding stays well under it
_SECONDS, _NOISE, _PLUGIN_BLOCK = 1, 0.01, 441


def check(library: Library, plugin: bytes | None = None) -> str:
    """Raises if the export differs from its graph. Otherwise says what it found, or why nothing.

    A plug-in that this machine can load is checked itself. Otherwise its library stands for it.
    """
    target, compiler = library.target, find_compiler(library.target)
    emulator = f"qemu-{target.architecture}"
    can_emulate = sys.platform == "linux" and not target.is_this_system and shutil.which(emulator)
    if not target.runs_here and not can_emulate:
        return f"It was not checked, since this machine cannot run {target.name} Linux."
    if not compiler:
        return f"It was not checked, since there is no C compiler for {target.name} Linux."
    given = _test_signal(library)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if plugin and target.runs_here:
            (folder / "plugin.so").write_bytes(plugin)
            found = _through_plugin(folder / "plugin.so", library, given)
            wanted = _through_graph(library, given)[:, : -library.manifest.latency or None]
        else:
            library.write_to(folder)
            sources = [library.example, *library.linked]
            program = str(compiler.link_program(folder, sources, is_emulated=not target.runs_here))
            wanted = _through_graph(library, given)
            found = _through_example([emulator, program] if can_emulate else [program], given)
            found = found.reshape(-1, len(wanted)).T
    where = "under QEMU" if can_emulate else "here"
    return (
        f"Run {where}, it differs from the graph by {_difference(found, wanted):.1g} of the peak."
    )


def _test_signal(library: Library) -> Array:
    """(channels, n), for all inputs."""
    manifest = library.manifest
    seconds = _SECONDS + 2 * manifest.latency / manifest.output_rate
    if longest := manifest.longest_seconds:
        seconds = min(seconds, longest / 2)
    shape = (
        sum(ring.rows for ring in manifest.inputs.values()),
        math.ceil(seconds * manifest.rate),
    )
    (speech,) = speech_for([manifest.rate], [Port(shape, FLOAT, 1)]).inputs
    assert speech is not None
    noise = _NOISE * np.random.default_rng(0).standard_normal(shape, FLOAT)
    signal: Array = speech.take(np.arange(shape[1]), 1, mode="wrap") + noise
    return signal


def _through_graph(library: Library, given: Array) -> Array:
    inputs, outputs = library.manifest.inputs, library.manifest.outputs
    parts = np.split(given, np.cumsum([ring.rows for ring in inputs.values()])[:-1])
    with Feed(library.engine) as feed:
        made = [feed.push(dict(zip(inputs, parts, strict=True))), feed.flush()]
    signals = {name: np.concatenate([each[name] for each in made], -1) for name in outputs}
    return np.concatenate([signals[name].reshape(ring.rows, -1) for name, ring in outputs.items()])


def _through_example(command: list[str], given: Array) -> Array:
    done = subprocess.run(command, input=given.T.tobytes(), capture_output=True, check=False)
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip()
        raise _fault(f"failed with status {done.returncode}: {said}")
    return np.frombuffer(done.stdout, FLOAT)


def _through_plugin(path: Path, library: Library, given: Array) -> Array:
    with Plugin(path, int(library.manifest.rate)) as plugin:
        blocks = np.split(given, range(_PLUGIN_BLOCK, given.shape[1], _PLUGIN_BLOCK), 1)
        made = np.concatenate([plugin.run(block) for block in blocks], 1)
        return made[:, int(plugin.controls["latency"].value) :]


def _difference(found: Array, wanted: Array) -> float:
    if found.shape != wanted.shape:
        raise _fault(f"gives {found.shape[1]} samples where the graph gives {wanted.shape[1]}")
    peak = abs(wanted).max(where=np.isfinite(wanted), initial=1e-30)
    differs = found != wanted  # features may be infinite in both
    difference = float(abs(found[differs] - wanted[differs]).max(initial=0) / peak)
    if not difference <= _TOLERANCE:
        raise _fault(f"differs from the graph by {difference:.1g} of the peak")
    return difference


def _fault(problem: str) -> RunError:
    return RunError(
        f"the export {problem}, so it was not written.\nIf the model makes hard choices, as a "
        "quantiser does, rounding may have tipped one: pass --no-check. Otherwise please report it."
    )
