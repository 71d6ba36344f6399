"""Taps: what passes along any edge of a graph, written to a file or kept as an array."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hopline.errors import HoplineError
from hopline.graph.spec import RGB, Spec
from hopline.media import targets
from hopline.media.arrays import ArrayWriter, FullFrameWriter
from hopline.media.formats import Encoding
from hopline.media.spectrogram import SpectrogramWriter
from hopline.media.timeline import Timed
from hopline.media.transcripts import TranscriptWriter
from hopline.media.writer import MediaWriter, Writer, destination
from hopline.program.value import Array
from hopline.run.stamps import Stamps

_ANY_ARRAY = (".npy", ".png")
_SUFFIXES = {
    "audio": ".wav, .npy or .png",
    "spectrum": ".npy or .png",
    "features": ".npy or .png",
    "video": ".mkv or .npy",
    "events": ".jsonl",
}


class TapTarget(NamedTuple):
    """One tap of a run on files or devices."""

    node: str
    file: str


def parse_taps(given: Iterable[str]) -> list[TapTarget]:
    """Each is `NODE=FILE`."""
    taps = []
    for text in given:
        node, _, file = text.partition("=")
        if not node.strip() or not file or targets.is_url(text):
            shown = targets.shown(text)
            raise HoplineError(f"cannot read the tap {shown}.\nWrite it as stft=spectrum.png.")
        taps.append(TapTarget(node.strip(), file))
    return taps


def open_tap_file(
    tap: TapTarget, spec: Spec, force: bool, live: bool = False, colour: str | None = None
) -> Writer:
    """The suffix gives the format. `colour` is for an array of frames that come in planes."""
    file, suffix = tap.file, Path(tap.file).suffix.lower()
    is_text, is_media = suffix in targets.EVENT_SUFFIXES, spec.kind in ("audio", "video")
    fits = is_text == (spec.kind == "events") and (is_text or is_media or suffix in _ANY_ARRAY)
    if not fits or not suffix or targets.is_url(file):
        raise HoplineError(
            f"'{tap.node}' gives {spec.kind}, which {targets.shown(file)} cannot hold.\n"
            f"Name a {_SUFFIXES.get(spec.kind, '.npy')} file."
        )
    if is_text:
        return TranscriptWriter(file, force, live)
    if suffix == ".npy":
        if spec.in_planes:
            return FullFrameWriter(file, spec, colour or RGB, force, live)
        return ArrayWriter(file, spec, force, live)
    if suffix == ".png":
        return SpectrogramWriter(file, spec, force)
    # Inside a graph, audio may lie far over full scale, and that must not stop the run.
    to = destination(file, [spec.kind], Encoding(allowed_losses=("clipping",)), is_live=live)
    return MediaWriter(replace(to, wants_floats=True), {spec.kind: spec}, force)


class Forwarder:
    """Hands an edge's steps to a run, which writes them on a thread of its own."""

    def __init__(self, node: str, write: Callable[[Timed], None]) -> None:
        self.node, self._write = node, write

    def open(self, spec: Spec) -> None:
        self._stamps = Stamps(spec)

    def put(self, steps: Array) -> None:
        for item in self._stamps(steps.copy("K")):
            self._write(item)

    def close(self) -> None:
        """The run finishes its own files."""


class Tap:
    """Records one edge of a graph. Pass it to `Graph.process` or `Graph.open`, in `taps`.

    Args:
        node: `node`, `node.port`, or inside an included graph `include/node`.
        file: audio or video, `.npy`, a `.png` of a spectrum, or `.jsonl` for events. It appears
            when the stream is flushed or closed. Without one, the signal is kept as `array`.
        force: replace the file if it exists.
    """

    def __init__(self, node: str, file: str | Path | None = None, *, force: bool = False) -> None:
        self.node, self.file, self._force = node, file, force
        self.spec: Spec | None = None
        """The edge's rate and shape, once its stream is open."""
        self._chunks: list[Array] = []
        self._writer: Writer | None = None
        self._is_empty = True

    @property
    def array(self) -> Array:
        """All that has passed so far, with time last."""
        if self.file or not self.spec:
            raise HoplineError(
                f"the tap on '{self.node}' has kept no array.\n"
                "Make it without a file, and pass it to process or open."
            )
        return np.concatenate(self._chunks, -1)

    def open(self, spec: Spec) -> None:
        self.spec, self._stamps, self._is_empty = spec, Stamps(spec), True
        self._chunks = [np.zeros((*spec.shape, 0), spec.dtype)]
        if self.file:
            self._writer = open_tap_file(TapTarget(self.node, str(self.file)), spec, self._force)

    def put(self, steps: Array) -> None:
        self._is_empty &= not steps.size
        if self._writer:
            for item in self._stamps(steps):
                self._writer.write(item)
        else:
            self._chunks.append(steps.copy())

    def close(self) -> None:
        """If nothing has passed, as when the stream failed to open, no file is written."""
        if writer := self._writer:
            try:
                if not self._is_empty:
                    writer.finish()
            finally:
                writer.discard()
