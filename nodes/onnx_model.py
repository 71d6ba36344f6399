"""Someone else's streaming ONNX model, with its state carried from call to call."""

from __future__ import annotations

import functools
import math
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AfterValidator, Field

from hopline import gpu
from hopline.backends.onnx_session import open_session
from hopline.errors import HoplineError
from hopline.graph.node import HostNode, RelativePath, Specs, require, require_rgb
from hopline.graph.spec import Spec
from hopline.models.onnx import probing
from hopline.models.onnx.axes import LETTERS, Axes, exported_letters, stated_input, stated_output
from hopline.models.onnx.file import OnnxFile, State
from hopline.models.onnx.fit import Fit, fitted
from hopline.nodes.weights import require_same_weights
from hopline.program.value import Array
from hopline.units import Rate, hertz


def _layout(letters: str) -> str:
    if not letters or set(letters.upper()) - set(LETTERS):
        raise ValueError(
            "use a letter for each axis: B (batch), C (channels), F (bins or features), T (time), "
            "P (real and imaginary parts), or H and W for video"
        )
    return letters.upper()


Layout = Annotated[str, AfterValidator(_layout)]
Size = Annotated[int, Field(ge=0, le=2**24)]


@functools.cache
def _cuda_stream() -> Any:
    import torch

    return None if gpu.why_unusable() else torch.cuda.Stream()


def _open(path: Path, provider: str) -> Any:
    if not path.is_file():
        raise HoplineError(f"{path} does not exist.\nPaths are relative to the graph's file.")
    # On a stream that torch knows, all GPU work shares a context. 0 lets ONNX Runtime choose.
    stream = _cuda_stream().cuda_stream if provider == "cuda" and _cuda_stream() else 0
    try:
        return open_session(str(path), provider, stream)
    except HoplineError:
        raise
    except Exception as error:  # ONNX Runtime's errors share no base
        raise HoplineError(f"{path} is not a usable ONNX model: {error}") from error


class Onnx(HostNode):
    """Runs a streaming ONNX model, once a hop for each channel.

    The output keeps the model's own frames and rate. One without a time axis is one frame a hop.
    Video goes in a frame at a time, as RGB in 0..1, and may come out at another size.
    Axes and state are found from the file and by trying the model. If that leaves a doubt, it is
    refused, with the parameter to set.
    """

    takes_deep_video = True

    path: RelativePath
    """The .onnx file."""
    hop: Annotated[int, Field(ge=1, le=2**20)] | None = None
    """The samples or frames that one call takes. By default 1, or that of a Hopline export."""
    rate: Rate | None = None
    """The sample rate that it was trained at. Any other is refused."""
    input: str | None = None
    """The model's input for the signal. By default, the one that the names show."""
    output: str | None = None
    """The model's output for the signal. By default, the one that the names show."""
    layout: Layout | None = None
    """A letter for each axis of the signal's input: B (batch), C (channels), F (bins or features),
    T (time), P (real and imaginary parts), or H and W for video."""
    out_layout: Layout | None = None
    """A letter for each axis of the signal's output, as in `layout`."""
    state: dict[str, str] | None = None
    """For each state input, the output that feeds it. By default they pair up by name."""
    initial: dict[str, Any] | None = None
    """First values of state inputs: a number, a nested list or a .npy file. By default, zeros."""
    shapes: dict[str, list[Size]] | None = None
    """First shapes of state inputs whose size the file leaves free, as `{cache: [1, 8, 0]}`."""
    constants: dict[str, Any] | None = None
    """Values of inputs that never change, such as `{sr: 16000}`."""
    context: Annotated[int, Field(ge=0, le=2**20)] = 0
    """Earlier steps that each call takes again, before its own."""
    delay: Annotated[int, Field(ge=0, le=2**20)] | None = None
    """The input steps by which the model's output lags. Hopline counts them, and realigns.
    By default 0, or that of a Hopline export."""
    scale: Annotated[float, Field(gt=0)] = 1.0
    """Full scale as the model knows it: 32768 for one that expects 16-bit values."""
    provider: Literal["cpu", "cuda"] = "cpu"
    """Where it runs. One that does not load is an error."""

    @functools.cached_property
    def _model(self) -> OnnxFile:
        return OnnxFile(
            _open(self.path, self.provider),
            self.path,
            self.provider,
            input=self.input,
            output=self.output,
            state=self.state or {},
            initial=self.initial or {},
            constants=self.constants or {},
            shapes=self.shapes or {},
            scale=self.scale,
        )

    @functools.cached_property
    def _fits(self) -> dict[Spec, Fit]:
        """Planning fills it, so that no stream's copy of the node tries the model again."""
        return {}

    @property
    def _hop(self) -> int:
        return self.hop or (self._model.export.hop if self._model.export else 1)

    def hop_steps(self, inputs: Specs) -> int:
        return self._hop

    def delay_steps(self, inputs: Specs) -> int:
        fit = self._fit_for(inputs["in"])
        return math.ceil(Fraction(fit.delay * self._hop, fit.steps))

    def output_specs(self, inputs: Specs) -> Spec:
        spec, export = require(inputs, "in", rate=self.rate), self._model.export
        if spec.kind == "video":
            require_rgb(inputs, "in")
            if self._hop > 1 or self.context or self.delay:
                raise HoplineError(
                    "video goes in a frame at a time.\nRemove hop, context and delay."
                )
        elif export and not self.rate and not math.isclose(export.rate, spec.rate):
            raise HoplineError(
                f"it was exported for {export.rate:g} Hz, but gets {hertz(spec.rate)}.\n"
                "Add a `resample` before it, or export it again with --rate."
            )
        takes_integers = np.issubdtype(self._model.input.dtype, np.integer)
        if takes_integers and spec.kind in ("audio", "video") and self.scale == 1:
            raise HoplineError(
                f"its input takes {self._model.input.dtype}, but the signal's full scale is 1.\n"
                "Set `scale` to the model's, such as 32768 for sound or 255 for pictures."
            )
        return self._fit_for(spec).spec

    def _fit_for(self, spec: Spec) -> Fit:
        if spec not in self._fits:
            self._fits[spec] = self._fitted(spec, *self._axes(spec))
        return self._fits[spec]

    def _axes(self, spec: Spec) -> tuple[Axes, Axes]:
        model, steps = self._model, self.context + self._hop
        layout, out_layout = self.layout, self.out_layout
        if model.export:
            layout = layout or exported_letters(model.input, model.export.hop)
            out_layout = out_layout or exported_letters(model.output, model.export.out_hop)
        if layout:
            given = stated_input(model.input, layout, spec, steps)
        elif spec.kind == "video":
            given = probing.find_picture_input(model.input, spec)
        else:
            given = probing.find_input(model, spec, steps)
        model.require_known_sizes(given.noise())
        first, second = model.trial([given.noise()] * 2).outputs
        _require_shape(second, first.shape)
        if out_layout:
            return given, stated_output(first.shape, out_layout)
        if spec.kind == "video":
            return given, probing.find_picture_output(given, first.shape)
        made = probing.find_output(model, given, spec, self._hop, self.delay or 0, first.shape)
        return given, made

    def _fitted(self, spec: Spec, given: Axes, made: Axes) -> Fit:
        steps = made.size("T")
        if self.out_layout and steps == given.size("T"):  # any context comes back too
            steps = self._hop
        export = self._model.export
        delay = Fraction((self.delay or 0) * steps, self._hop)
        if export and self.delay is None:
            delay = Fraction(export.out_delay)
        if delay.denominator > 1:
            multiple = Fraction(steps, self._hop).denominator
            raise HoplineError(
                f"it gives {steps} step(s) a hop.\nMake delay a multiple of {multiple}."
            )
        return fitted(spec, given, made, self._hop, steps, int(delay))

    def open(self, inputs: Specs) -> None:
        spec = inputs["in"]
        self._fit, self._takes_video = self._fit_for(spec), spec.kind == "video"
        self._past = np.zeros((*spec.shape, self.context), spec.dtype)
        self._received = self._made = 0  # both in input steps
        groups = spec.channels // self._fit.given.size("C")
        self._states = [self._model.start() for _ in range(groups)]

    def _call(self, state: State, signal: Array) -> Array:
        fit = self._fit
        result = self._model.call(state, fit.given.to_model(signal))
        _require_shape(result, fit.made.shape)
        steps = fit.made.from_model(result)[..., -fit.steps :]
        return steps / self.scale if fit.is_scaled else steps

    def process(self, *chunks: Array) -> Array:
        if self._takes_video:
            return self._process_frames(chunks[0])
        self._received += chunks[0].shape[-1]
        if chunks[0].shape[-1] % self._hop:  # only the last chunk is cut short
            self._mark_end()
        return self._advance(chunks[0])

    def flush(self) -> Array | None:
        if self._takes_video:
            return None
        self._mark_end()
        due = self._fit.delay + self._output_steps(self._received)
        hops = math.ceil((due - self._output_steps(self._made)) / self._fit.steps)
        if hops <= 0:
            return None
        return self._advance(np.zeros((*self._past.shape[:-1], hops * self._hop), self._past.dtype))

    def _mark_end(self) -> None:
        """An export is exact in its last hops only if it is told where the signal ends."""
        if self._model.export:
            end = np.array([self._received], self._model.inputs["end"].dtype)
            for state in self._states:
                state.update(self._model.on_device({"end": end}))

    def _output_steps(self, input_steps: int) -> int:
        return math.ceil(Fraction(input_steps * self._fit.steps, self._hop))

    def _advance(self, chunk: Array) -> Array:
        """Runs the chunk, padded to whole hops, and gives the output within the signal."""
        hop = self._hop
        missing = -chunk.shape[-1] % hop
        count = chunk.shape[-1] + missing
        padding = np.zeros((*chunk.shape[:-1], missing), chunk.dtype)
        signal = np.concatenate([self._past, chunk, padding], -1)
        self._past = signal[..., count:]
        groups = []
        for state, group in zip(self._states, np.split(signal, len(self._states)), strict=True):
            windows = (group[..., at : at + self.context + hop] for at in range(0, count, hop))
            groups.append(np.concatenate([self._call(state, window) for window in windows], -1))
        # The position of the first of these steps. It is negative until the delay has passed.
        first = self._output_steps(self._made) - self._fit.delay
        self._made += count
        end = self._output_steps(self._received) - first
        return np.concatenate(groups)[..., max(-first, 0) : max(end, 0)]

    def _process_frames(self, chunk: Array) -> Array:
        """Frames are bytes, or floats in 0..1."""
        has_bytes = chunk.dtype == np.uint8
        frames: list[Array] = []
        for frame in np.moveaxis(chunk, -1, 0):
            given = frame * np.float32(1 / 255) if has_bytes else frame
            made = self._call(self._states[0], given[..., None])
            if has_bytes and self._fit.spec.kind == "video":
                made = np.nan_to_num(made * 255).clip(0, 255).round().astype(np.uint8)
            frames.extend(np.moveaxis(made, -1, 0))
        return np.moveaxis(np.stack(frames), 0, -1)  # frames stay one after another in memory

    def close(self) -> None:
        self._states = []

    def save(self) -> dict[str, Any]:
        state = {
            f"{index}/{name}": state[name].numpy()
            for index, state in enumerate(self._states)
            for name in self._model.feeds
        }
        own = {name: vars(self)[name] for name in ("_past", "_received", "_made")}
        return state | own | {"weights": self._model.digest}

    def restore(self, saved: dict[str, Any]) -> None:
        require_same_weights(saved, self._model.digest, self.name)
        for index, state in enumerate(self._states):
            arrays = {name: saved[f"{index}/{name}"] for name in self._model.feeds}
            state.update(self._model.on_device(arrays))
        super().restore({name: x for name, x in saved.items() if name.startswith("_")})


def _require_shape(output: Array, shape: tuple[int, ...]) -> None:
    if output.shape != shape:
        raise HoplineError(
            f"its output was {list(shape)}, and then {list(output.shape)}.\n"
            "Every call must give as much. Start its state at full length, with `shapes`."
        )
