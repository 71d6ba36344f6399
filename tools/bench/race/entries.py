"""The six models, each with Hopline's step for it and every peer that can run it."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from fractions import Fraction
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
from hopline.tools.bench.timing import Contender, require_agreement, stepping

ONNX, TRACT, CACHED, EAGER, AGAIN = WAYS = (
    "ONNX Runtime", "tract", "cached_conv", "eager torch", "recomputing",
)  # fmt: skip
_FOR_EVER = "its memory has no end"


@dataclass
class Heat:
    """One model at one hop."""

    streaming: StreamingProgram
    hops: Array
    seconds: float
    """That a hop lasts."""
    forms: dict[str, list[Contender]]
    """Of each peer, the fastest of which will stand for it."""
    absent: dict[str, str] = field(default_factory=dict)
    settling: int = 0
    """Hops at the start in which outputs may differ, as the ways pad differently."""
    tolerance: float = 1e-4
    steps_by_hand: list[Callable[[], by_hand.Step]] = field(default_factory=list)
    """Each makes one of the streaming forms that were written for the peers."""


@dataclass(frozen=True)
class _Offline:
    model: nn.Module
    shape: tuple[int, ...]
    """Of a step, with 0 for time."""
    step_seconds: float
    file_steps: int
    stepped: Callable[[str], by_hand.Step]
    past: int | None
    forms: tuple[str, ...] = ("matmul", "conv")

    def heat(self, for_files: bool) -> Heat:
        steps, axis = self.file_steps if for_files else 1, self.shape.index(0)
        settling = -(-(self.past or 0) // steps)

        def signal(count: int, length: int) -> Array:
            shape = (count, *(size or length for size in self.shape))
            return np.random.default_rng(0).standard_normal(shape, np.float32)

        hops, example = signal(settling + (6 if for_files else 40), steps), signal(1, 128)[0]
        streaming = hopline.streamify(self.model, example, axis, steps).runner.streaming
        forms = {
            ONNX: [peers.onnx_runtime(self.stepped(form), hops[0]) for form in self.forms],
            EAGER: [peers.eager(self.stepped(form)) for form in self.forms],
        }
        forms[ONNX].append(stepping(streaming, "onnx"))
        heat = Heat(streaming, hops, steps * self.step_seconds, forms, {}, settling, 3e-4)
        heat.steps_by_hand = [functools.partial(self.stepped, form) for form in self.forms]
        if self.past is None:
            heat.absent[AGAIN] = _FOR_EVER
        else:
            forms[AGAIN] = [peers.recomputing(self.model, axis, self.past)]
        if "conv" not in self.forms:
            heat.absent[CACHED] = "it has only 1-D convolutions"
        elif importlib.util.find_spec("cached_conv"):
            forms[CACHED] = [peers.eager(self.stepped("cached_conv"))]
        if importlib.util.find_spec("tract"):
            import tract

            try:
                trial, pulsed = (peers.tract_pulse(self.model, example, axis, steps) for _ in "ab")
                require_agreement(
                    {"": stepping(streaming, "native"), TRACT: trial}, hops, 3e-4, settling
                )
                forms[TRACT] = [pulsed]
            except RunError:
                heat.absent[TRACT] = "its pulsed form gives another output"
            except tract.TractError as error:
                heat.absent[TRACT] = (
                    f"it refuses: {str(error).strip().splitlines()[-1].strip()[:70]}"
                )
        heat.absent = {way: NOT_INSTALLED for way in WAYS if way not in forms} | heat.absent
        return heat


class _Classifier(nn.Module):
    def __init__(self, spotter: Any) -> None:
        super().__init__()
        self.spotter = spotter

    def forward(self, bands: Tensor) -> Tensor:
        return self.spotter.classify(bands)  # type: ignore[no-any-return]


def _convolutions(model: nn.Module, *details: Any, past: int | None) -> _Offline:
    return _Offline(
        model.eval(), *details, stepped=lambda form: by_hand.Convolutions(model, form), past=past
    )  # type: ignore[misc]


def _offline(name: str) -> _Offline:
    torch.manual_seed(0)
    if name == "TCN":
        return _convolutions(models.tcn(), (1, 257, 0), 0.01, 64, past=252)
    if name == "codec decoder":
        return _convolutions(models.codec_decoder(), (1, 128, 0), 1 / 75, 16, past=None)
    if name == "transformer":
        model = CausalTransformer(width=256, heads=4, layers=4, window=64).eval()
        return _Offline(
            model, (1, 0, 256), 0.02, 32, lambda _: by_hand.Transformer(model), 252, ("",)
        )
    spotter = storage.load(shipped_models()["keywords"]).eval()
    return _Offline(
        _Classifier(spotter),
        (1, 40, 0),
        0.016,
        64,
        lambda form: by_hand.Keywords(spotter, form),
        63,
    )


def _shipped(name: str, for_files: bool) -> Heat:
    """These have no form by hand: ONNX Runtime and torch run the step that Hopline derived."""
    rng = np.random.default_rng(0)
    if name == "denoiser":
        plan = hopline.load("denoise").plan_at(16000, 1, "native")
        streaming = plan.regions[0].lowered(FILE_HOP if for_files else plan.hop)
        hops = 0.1 * rng.standard_normal((20, 1, streaming.hop), np.float32)
    else:
        plan = hopline.load("video-denoise").plan_at(30, 1, "native", (320, 180))
        streaming = max(
            (each.lowered(plan.hop) for each in plan.regions), key=lambda x: x.program.multiply_adds
        )
        hops = rng.normal(128, 8, (8, *streaming.program.inputs["input0"].shape)).astype(np.uint8)
    seconds = float(Fraction(streaming.hop) / plan.regions[0].rate)
    forms = {ONNX: [stepping(streaming, "onnx")], EAGER: [stepping(streaming, "torch")]}
    absent = {
        TRACT: "it has no ONNX export to pulse",
        CACHED: "it has only 1-D convolutions",
        AGAIN: _FOR_EVER,
    }
    return Heat(streaming, hops, seconds, forms, absent, 0, 1e-4 if name == "denoiser" else 0.02)


MODELS = ("TCN", "denoiser", "codec decoder", "transformer", "keywords", "video denoiser")


def heats(name: str) -> Iterator[Heat]:
    """A hop at a time, and then at a file's hop where that is another."""
    if name.endswith("denoiser"):
        yield from (
            _shipped(name, for_files) for for_files in (False, True)[: 1 + (name == "denoiser")]
        )
    else:
        yield from map(_offline(name).heat, (False, True))
