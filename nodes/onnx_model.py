"""Someone else's streaming ONNX model, with its state carried from call to call."""

from __future__ import annotations

import functools
import math
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from hopline.backends.onnx_session import open_session
from hopline.errors import HoplineError, suggest
from hopline.graph.node import HostNode, RelativePath, Specs, require, require_rgb
from hopline.graph.spec import Spec
from hopline.nodes.video import each_frame
from hopline.program.value import Array
from hopline.units import Rate

_DTYPES = {"float": "float32", "double": "float64"}


@functools.cache
def _cuda_stream() -> Any:
    import torch

    return torch.cuda.Stream() if torch.cuda.is_available() else None


def _compute_stream() -> int:
    """One that torch knows, so that all GPU work shares a context. 0 lets ONNX Runtime choose."""
    return _cuda_stream().cuda_stream if _cuda_stream() else 0


@functools.lru_cache(maxsize=8)
def _session(path: Path, changed: int, provider: str) -> Any:
    """One for all streams: a session holds weights, and no state."""
    try:
        return open_session(str(path), provider, _compute_stream() if provider == "cuda" else 0)
    except HoplineError:
        raise
    except Exception as error:  # ONNX Runtime's errors share no base
        raise HoplineError(f"{path} is not a usable ONNX model: {error}") from error


def _dtype(port: Any) -> str:
    name = port.type.removeprefix("tensor(").removesuffix(")")
    return _DTYPES.get(name, name)


def _shape(port: Any) -> list[int]:
    """With every free axis at one."""
    return [size if isinstance(size, int) else 1 for size in port.shape]


class Onnx(HostNode):
    """Runs a streaming ONNX model, once a hop for each channel.

    It gives what it was given if the model returns as many values, or else one frame a hop.
    Video goes in a frame at a time, as RGB in 0..1 of (1, 3, height, width) or with colour last,
    and may come out at another size.
    """

    path: RelativePath
    """The .onnx file."""
    hop: Annotated[int, Field(ge=1, le=2**20)] = 1
    """The samples or frames that one call takes. Complex values go in as pairs, on a last axis."""
    rate: Rate | None = None
    """The sample rate that it was trained at. Any other is refused."""
    input: str | None = None
    """The model's input for the signal. By default, its first."""
    output: str | None = None
    """The model's output for the signal. By default, its first."""
    state: dict[str, str] | None = None
    """For each state input, the output that feeds it. By default the rest pair up in order."""
    initial: dict[str, Any] | None = None
    """First values of state inputs: a number, a nested list or a .npy file. By default, zeros."""
    constants: dict[str, Any] | None = None
    """Values of inputs that never change, such as `{sr: 16000}`."""
    context: Annotated[int, Field(ge=0, le=2**20)] = 0
    """Earlier steps that each call takes again, before its own."""
    delay: Annotated[int, Field(ge=0, le=2**20)] = 0
    """The input steps by which the model's output lags. Hopline counts them, and realigns."""
    scale: Annotated[float, Field(gt=0)] = 1.0
    """Full scale as the model knows it: 32768 for one that expects 16-bit values."""
    provider: Literal["cpu", "cuda"] = "cpu"
    """Where it runs. One that does not load is an error."""

    @property
    def _model(self) -> Any:
        if not self.path.is_file():
            raise HoplineError(
                f"{self.path} does not exist.\nPaths are relative to the graph's file."
            )
        return _session(self.path, self.path.stat().st_mtime_ns, self.provider)

    def hop_steps(self, inputs: Specs) -> int:
        return self.hop

    def delay_steps(self, inputs: Specs) -> int:
        return self.delay

    def output_specs(self, inputs: Specs) -> Spec:
        spec = require(inputs, "in", rate=self.rate)
        if spec.kind == "video":
            return self._filmed(inputs)
        self.open(inputs)
        if self._keeps_form:
            return spec
        if self.delay % self.hop:
            raise HoplineError(f"it gives one frame a hop.\nMake delay a multiple of {self.hop}.")
        frame = (self._values,) if self._values > 1 else ()
        return Spec("features", spec.rate / self.hop, (spec.channels, *frame))

    def _filmed(self, inputs: Specs) -> Spec:
        spec = require_rgb(inputs, "in")
        if (self.hop, self.context, self.delay) != (1, 0, 0):
            raise HoplineError("video goes in a frame at a time.\nRemove hop, context and delay.")
        self.open(inputs)
        made = self._frame(dict(self._channels[0]), np.zeros(spec.shape, np.uint8))
        if made.dtype != np.uint8:
            return Spec("features", spec.rate, made.shape)
        return Spec.video(spec.rate, made.shape[2], made.shape[1])

    def _frame(self, state: dict[str, Any], pixels: Array) -> Array:
        given = pixels.transpose(1, 2, 0) if self._colour_last else pixels
        made = self._call(self._model, state, given * np.float32(1 / 255))
        made = np.atleast_1d(made[0] if made.ndim > 1 and len(made) == 1 else made)
        made = made.transpose(2, 0, 1) if self._colour_last and made.ndim == 3 else made
        if made.ndim != 3 or len(made) != 3:
            return made
        return np.asarray(np.nan_to_num(made * (255 / self.scale)).clip(0, 255).round(), np.uint8)

    def _open_for_video(self, spec: Spec, port: Any) -> None:
        self._colour_last = port.shape[-1] == 3 and port.shape[-3:-2] != [3]
        frame = [*spec.shape[1:], 3] if self._colour_last else list(spec.shape)
        self._input_shape = [1] * (len(port.shape) - 3) + frame
        sizes = zip(port.shape, self._input_shape, strict=False)
        if len(port.shape) < 3 or any(isinstance(own, int) and own != size for own, size in sizes):
            raise HoplineError(
                f"its input is {port.shape}, but a frame is {frame}.\nAdd a `resize` before it."
            )

    def _pairs(self, takes: dict[str, Any], gives: list[str]) -> dict[str, str]:
        named = [self._input, *(self.constants or {}), *(self.initial or {}), *(self.state or {})]
        for names, known in ((named, takes), ([self._output, *(self.state or {}).values()], gives)):
            for name in (name for name in names if name not in known):
                raise HoplineError(f"the model has no '{name}'.\n{suggest(name, known)}")
        rest = [
            name for name in takes if name != self._input and name not in (self.constants or {})
        ]
        pairs = (
            dict(zip(rest, (n for n in gives if n != self._output), strict=False))
            if self.state is None
            else self.state
        )
        if unfed := [name for name in rest if name not in pairs]:
            raise HoplineError(
                f"nothing feeds its input '{unfed[0]}'.\nName it under state or constants."
            )
        return pairs

    def _value(self, port: Any, given: Any) -> Any:
        from onnxruntime import OrtValue

        if isinstance(given, str):
            given = np.load(self.path.parent / given, allow_pickle=False)
        array = np.array(given, _dtype(port))
        return OrtValue.ortvalue_from_numpy(
            array if array.ndim else np.full(_shape(port), array), self.provider
        )

    def open(self, inputs: Specs) -> None:
        spec, model = inputs["in"], self._model
        takes, gives = (
            {x.name: x for x in model.get_inputs()},
            [y.name for y in model.get_outputs()],
        )
        self._input, self._output = self.input or next(iter(takes)), self.output or gives[0]
        self._feeds = self._pairs(takes, gives)
        self._past = np.zeros((*spec.shape, self.context), spec.dtype)
        self._received = self._made = 0
        first = dict.fromkeys(self._feeds, 0) | (self.initial or {}) | (self.constants or {})
        self._channels = [
            {n: self._value(takes[n], x) for n, x in first.items()}
            for _ in range(1 if spec.kind == "video" else spec.channels)
        ]
        if spec.kind == "video":
            self._open_for_video(spec, takes[self._input])
            return
        step = math.prod(spec.shape[1:]) * (2 if self._past.dtype.kind == "c" else 1)
        self._input_shape = self._fitted(takes[self._input], step * (self.context + self.hop))
        silence = np.zeros((*spec.shape[1:], self.context + self.hop), spec.dtype)
        self._values = self._call(model, dict(self._channels[0]), silence).size
        self._keeps_form = self._values == step * self.hop and (
            self._values > 1 or spec.kind == "audio"
        )

    def _fitted(self, port: Any, values: int) -> list[int]:
        shape, free = (
            _shape(port),
            [a for a, size in enumerate(port.shape) if not isinstance(size, int)],
        )
        if free:
            shape[free[-1]] = values // math.prod(shape)
        if math.prod(shape) != values:
            raise HoplineError(
                f"its input is {port.shape}, but a hop holds {values} values.\nSet hop to fit."
            )
        return shape

    def _call(self, model: Any, state: dict[str, Any], steps: Array) -> Array:
        """New state is allocated by each call, on the device, so it may change its shape."""
        binding = model.io_binding()
        values = np.ascontiguousarray(steps * self.scale).view(np.float32)
        binding.bind_cpu_input(self._input, values.reshape(self._input_shape))
        for name, value in state.items():
            binding.bind_ortvalue_input(name, value)
        binding.bind_output(self._output)
        for name in self._feeds.values():
            binding.bind_output(name, self.provider)
        model.run_with_iobinding(binding)
        result, *fresh = binding.get_outputs()
        state.update(zip(self._feeds, fresh, strict=True))
        return np.array(result.numpy(), np.float32)

    def process(self, *chunks: Array) -> Array:
        if chunks[0].dtype == np.uint8:
            return each_frame(lambda pixels: self._frame(self._channels[0], pixels), chunks[0])
        self._received += chunks[0].shape[-1]
        return self._advance(chunks[0])

    def flush(self) -> Array | None:
        missing = self._received + self.delay - self._made
        return (
            self._advance(np.zeros_like(self._past, shape=(*self._past.shape[:-1], missing)))
            if missing > 0
            else None
        )

    def _advance(self, chunk: Array) -> Array:
        count, model = -(-chunk.shape[-1] // self.hop) * self.hop, self._model
        steps = np.concatenate(
            [
                self._past,
                chunk,
                np.zeros_like(chunk, shape=(*chunk.shape[:-1], count - chunk.shape[-1])),
            ],
            -1,
        )
        self._past, calls = steps[..., count:], []
        for start in range(0, count, self.hop):
            window = steps[..., start : start + self.context + self.hop]
            results = np.stack(
                [
                    self._call(model, *each).ravel()
                    for each in zip(self._channels, window, strict=True)
                ]
            )
            if self._keeps_form:
                calls.append(
                    results.view(chunk.dtype).reshape(*chunk.shape[:-1], self.hop) / self.scale
                )
            else:
                calls.append(results[..., None] if self._values > 1 else results)
        per_step = 1 if self._keeps_form else self.hop
        first, self._made = (self._made - self.delay) // per_step, self._made + count
        return np.concatenate(calls, -1)[
            ..., max(-first, 0) : max(-(-self._received // per_step) - first, 0)
        ]

    def close(self) -> None:
        self._channels = []

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name != "_channels"}  # open remakes it

    def save(self) -> dict[str, Any]:
        state = {
            f"{i}/{name}": x[name].numpy()
            for i, x in enumerate(self._channels)
            for name in self._feeds
        }
        return state | {name: vars(self)[name] for name in ("_past", "_received", "_made")}

    def restore(self, saved: dict[str, Any]) -> None:
        from onnxruntime import OrtValue

        for index, state in enumerate(self._channels):
            state |= {
                n: OrtValue.ortvalue_from_numpy(saved[f"{index}/{n}"], self.provider)
                for n in self._feeds
            }
        super().restore({name: x for name, x in saved.items() if name.startswith("_")})
