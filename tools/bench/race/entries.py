"""The six models, each with Hopline's step for it and every peer that can run it."""

from __future__ import annotations

import importlib.util
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import hopline
from hopline.errors import RunError
from hopline.models import storage
from hopline.models.header import shipped_models
from hopline.models.transformer import CausalTransformer
from hopline.plan.plan import FILE_HOP
from hopline.program.streaming import StreamingProgram
from hopline.program.value import Array
from hopline.tools.bench import NOT_INSTALLED
from hopline.tools.bench.race import by_hand, models, peers
from hopline.tools.bench.timing import Contender, heaviest_step, require_agreement, stepping

ONNX, TRACT, CACHED, EAGER, AGAIN = WAYS = (
    "ONNX Runtime", "tract", "cached_conv", "eager torch", "recomputing",
)  # fmt: skip
_FOR_EVER = "its memory has no end"
_ONLY_CONVOLUTIONS = "it has only 1-D convolutions"


@dataclass
class Peers:
    """The other ways to run one heat, by their names in `WAYS`."""

    forms: dict[str, list[Contender]]
    """Of each peer, the fastest of which will stand for it."""
    absent: dict[str, str] = field(default_factory=dict)
    """Why a peer cannot take part."""


@dataclass
class Heat:
    """One model at one hop."""

    streaming: StreamingProgram
    hops: Array
    seconds: float
    """That a hop lasts."""
    prepare_peers: Callable[[Heat], Peers]
    """It takes seconds, so only a suite that races them calls it."""
    settling: int = 0
    """Hops at the start in which outputs may differ, as the ways pad differently."""
    tolerance: float = 1e-4
    steps_by_hand: list[Callable[[], by_hand.Step]] = field(default_factory=list)
    """Each makes one of the streaming forms that were written for the peers."""


def on_our_step(heat: Heat) -> Peers:
    """Where no form by hand exists, ONNX Runtime and torch run the step that Hopline derived."""
    onnx, eager = (stepping(heat.streaming, backend) for backend in ("onnx", "torch"))
    return Peers({ONNX: [onnx], EAGER: [eager]})


@dataclass(frozen=True)
class _Offline:
    """A model that also has streaming forms by hand."""

    model: nn.Module
    shape: tuple[int, ...]
    """Of a step, with 0 for time."""
    step_seconds: float
    file_steps: int
    stepped: Callable[[str], by_hand.Step]
    """Makes one of the `forms`."""
    past: int | None
    """The earlier steps that an output depends on. None if there is no end to them."""
    forms: tuple[str, ...] = ("matmul", "conv")

    @property
    def _time_axis(self) -> int:
        return self.shape.index(0)

    def _noise(self, count: int, steps: int) -> Array:
        shape = (count, *(size or steps for size in self.shape))
        return np.random.default_rng(0).standard_normal(shape, np.float32)

    def _example(self) -> Array:
        return self._noise(1, 128).squeeze(0)

    def heat(self, for_files: bool) -> Heat:
        steps = self.file_steps if for_files else 1
        settling = math.ceil((self.past or 0) / steps)
        stream = hopline.streamify(self.model, self._example(), self._time_axis, steps)
        return Heat(
            stream.runner.streaming,
            hops=self._noise(settling + (6 if for_files else 40), steps),
            seconds=steps * self.step_seconds,
            prepare_peers=self._peers,
            settling=settling,
            tolerance=3e-4,
            steps_by_hand=[partial(self.stepped, form) for form in self.forms],
        )

    def _peers(self, heat: Heat) -> Peers:
        exported = [peers.onnx_runtime(step(), heat.hops[0]) for step in heat.steps_by_hand]
        forms = {
            ONNX: [*exported, stepping(heat.streaming, "onnx")],
            EAGER: [peers.eager(step()) for step in heat.steps_by_hand],
        }
        absent = {}
        if self.past is None:
            absent[AGAIN] = _FOR_EVER
        else:
            forms[AGAIN] = [peers.recomputing(self.model, self._time_axis, self.past)]
        if "conv" not in self.forms:
            absent[CACHED] = _ONLY_CONVOLUTIONS
        elif importlib.util.find_spec("cached_conv"):
            forms[CACHED] = [peers.eager(self.stepped("cached_conv"))]
        if importlib.util.find_spec("tract"):
            if isinstance(pulsed := self._in_tract(heat), str):
                absent[TRACT] = pulsed
            else:
                forms[TRACT] = [pulsed]
        return Peers(
            forms, {way: absent.get(way, NOT_INSTALLED) for way in WAYS if way not in forms}
        )

    def _in_tract(self, heat: Heat) -> Contender | str:
        """Its pulsed form, or why it has none that can race."""
        import tract

        steps = heat.hops[0].shape[self._time_axis]
        try:
            new_stream = peers.tract_pulse(self.model, self._example(), self._time_axis, steps)
            trial = {"": stepping(heat.streaming, "native"), TRACT: new_stream()}
            require_agreement(trial, heat.hops, heat.tolerance, heat.settling)
        except RunError:
            return "its pulsed form gives another output"
        except tract.TractError as error:
            return f"it refuses: {str(error).strip().splitlines()[-1].strip()[:70]}"
        return new_stream()


class _Classifier(nn.Module):
    """The keyword spotter without its mel bands, which the peers do not compute."""

    def __init__(self, spotter: Any) -> None:
        super().__init__()
        self.spotter = spotter

    def forward(self, bands: Tensor) -> Tensor:
        return self.spotter.classify(bands)  # type: ignore[no-any-return]


def _offline(name: str) -> _Offline:
    torch.manual_seed(0)
    if name == "TCN":
        tcn = models.tcn().eval()
        return _Offline(tcn, (1, 257, 0), 0.01, 64, partial(by_hand.Convolutions, tcn), past=252)
    if name == "codec decoder":
        decoder = models.codec_decoder().eval()
        stepped = partial(by_hand.Convolutions, decoder)
        return _Offline(decoder, (1, 128, 0), 1 / 75, 16, stepped, past=None)
    if name == "transformer":
        model = CausalTransformer(width=256, heads=4, layers=4, window=64).eval()
        return _Offline(
            model, (1, 0, 256), 0.02, 32, lambda _: by_hand.Transformer(model), 252, forms=("",)
        )
    spotter = storage.load(shipped_models()["keywords"]).eval()
    classifier = _Classifier(spotter)
    return _Offline(classifier, (1, 40, 0), 0.016, 64, partial(by_hand.Keywords, spotter), past=63)


def _peers_of_a_shipped_model(heat: Heat) -> Peers:
    absent = {TRACT: "it has no ONNX export to pulse", CACHED: _ONLY_CONVOLUTIONS, AGAIN: _FOR_EVER}
    return Peers(on_our_step(heat).forms, absent)


def _denoiser(for_files: bool) -> Heat:
    plan = hopline.load("denoise").plan_at(16000, 1, "native")
    streaming = plan.regions[0].lowered(FILE_HOP if for_files else plan.hop)
    hops = 0.1 * np.random.default_rng(0).standard_normal((20, 1, streaming.hop), np.float32)
    return Heat(
        streaming, hops, float(streaming.hop / plan.regions[0].rate), _peers_of_a_shipped_model
    )


def _video_denoiser() -> Heat:
    plan = hopline.load("video-denoise").plan_at(30, 1, "native", (320, 180))
    streaming = heaviest_step(plan)
    shape = (8, *streaming.program.inputs["input0"].shape)
    hops = np.random.default_rng(0).normal(128, 8, shape).astype(np.uint8)
    seconds = float(streaming.hop / plan.regions[0].rate)
    return Heat(streaming, hops, seconds, _peers_of_a_shipped_model, tolerance=0.02)


MODELS = ("TCN", "denoiser", "codec decoder", "transformer", "keywords", "video denoiser")


def heats(name: str) -> Iterator[Heat]:
    """A hop at a time, and then at a file's hop where that is another."""
    if name == "video denoiser":
        yield _video_denoiser()
        return
    heat = _denoiser if name == "denoiser" else _offline(name).heat
    yield heat(for_files=False)
    yield heat(for_files=True)
