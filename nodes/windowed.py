"""The node that runs a module which cannot stream, on overlapping windows."""

from __future__ import annotations

import functools
import hashlib
import warnings
from typing import Any

import numpy as np

from hopline.errors import HoplineError, HoplineWarning
from hopline.graph.node import HostNode, Mismatch, Specs
from hopline.graph.spec import Spec
from hopline.nodes.user_model import UserModel, noise_like
from hopline.nodes.weights import require_same_weights
from hopline.program.value import Array
from hopline.units import Duration


class Windowed(UserModel, HostNode):
    """Runs a module that cannot stream on overlapping windows, and crossfades. It runs your Python.

    This is not exact: planning warns with the error, measured on steady and swelling noise.
    """

    window: Duration
    """How much the model sees at once. The latency is this long."""
    overlap: Duration | None = None
    """How much neighbouring windows share: at most half. By default, a quarter."""

    def _sizes(self, inputs: Specs) -> tuple[int, int]:
        """The window and the overlap, in steps."""
        rate = inputs["in"].rate
        overlap = self.window / 4 if self.overlap is None else self.overlap
        return round(self.window * rate), int(overlap * rate)

    def hop_steps(self, inputs: Specs) -> int:
        window, overlap = self._sizes(inputs)
        return window - overlap

    def delay_steps(self, inputs: Specs) -> int:
        return self._sizes(inputs)[1]

    def output_specs(self, inputs: Specs) -> Spec:
        spec = inputs["in"]
        if spec.kind == "video":
            raise Mismatch("in", "audio or frames of it", "video", "Use a `torch` node.")
        self._require_fit(inputs)
        window, overlap = self._sizes(inputs)
        if not 2 <= window <= 60 * spec.rate or 2 * overlap > window:
            raise HoplineError(
                "its sizes do not fit.\nKeep window under 60s, and overlap under half of it."
            )
        steady = noise_like(spec, 4 * (window - overlap), np.random.default_rng(0))
        # A model that scales by the whole signal's level differs most where that level moves.
        swelling = steady * np.geomspace(0.03, 3, steady.shape[-1], dtype=np.float32)
        error = max(self._error_on(probe, inputs) for probe in (steady, swelling))
        message = (
            f"node '{self.name}' differs from its offline model by {error:.1%} (RMS, on noise)"
        )
        warnings.warn(message, HoplineWarning, stacklevel=2)
        return spec

    def _error_on(self, probe: Array, inputs: Specs) -> float:
        self.open(inputs)
        whole = self._run(probe)
        pieces = np.concatenate([self.process(probe), self.flush()], -1)
        return float(np.linalg.norm(pieces - whole) / (np.linalg.norm(whole) + 1e-20))

    def _run(self, signal: Array) -> Array:
        import torch

        with torch.no_grad():
            result: Array = self._adapter(torch.tensor(signal)).numpy()
        if result.shape != signal.shape:
            raise HoplineError(
                f"its model turns {signal.shape} into {result.shape}.\nIt must keep the shape."
            )
        return result.astype(signal.dtype, casting="same_kind", copy=False)

    def open(self, inputs: Specs) -> None:
        self._adapter = self._adapted(inputs)
        self._hop, self._overlap = self.hop_steps(inputs), self.delay_steps(inputs)
        self._past = np.zeros((*inputs["in"].shape, self._overlap), inputs["in"].dtype)
        self._tail = self._past.copy()  # the end of the last window's result, still to fade out
        self._position = -self._overlap  # where the next window starts

    def process(self, *chunks: Array) -> Array:
        fade = np.sin((np.arange(self._overlap) + 0.5) / max(self._overlap, 1) * np.pi / 2) ** 2
        ready = []
        for start in range(0, chunks[0].shape[-1], self._hop):
            window = np.concatenate([self._past, chunks[0][..., start : start + self._hop]], -1)
            count = window.shape[-1] - self._overlap
            padding = [(0, 0)] * (window.ndim - 1) + [(0, self._hop - count)]  # for the last chunk
            result = self._run(np.pad(window, padding))
            head = result[..., : self._overlap]
            head[:] = head * fade + self._tail * (1 - fade)
            ready.append(result[..., max(-self._position, 0) : count])
            self._past = window[..., count:]
            self._tail = result[..., count : count + self._overlap]
            self._position += count
        return np.concatenate(ready, -1)

    def flush(self) -> Array:
        return self._tail[..., max(-self._position, 0) :]

    @functools.cached_property
    def _digest(self) -> str:
        digest = hashlib.sha256()
        for tensor in (*self._model.parameters(), *self._model.buffers()):
            digest.update(tensor.numpy(force=True).tobytes())
        return digest.hexdigest()

    def save(self) -> dict[str, Any]:
        state = {name: vars(self)[name] for name in ("_past", "_tail", "_position")}
        return state | {"weights": self._digest}

    def restore(self, saved: dict[str, Any]) -> None:
        require_same_weights(saved, self._digest, self.name)
        super().restore({name: x for name, x in saved.items() if name != "weights"})
