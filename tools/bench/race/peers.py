"""Each other runtime as a function from a hop to its output."""

from __future__ import annotations

import io
import itertools
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hopline.backends import onnx_session
from hopline.program.value import Array
from hopline.tools.bench.race.by_hand import Step
from hopline.tools.bench.timing import Contender


def _exported(module: nn.Module, example: tuple[Tensor, ...], **options: Any) -> bytes:
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(module.eval(), example, file := io.BytesIO(), dynamo=False, **options)  # type: ignore[arg-type]
    return file.getvalue()


def eager(step: Step) -> Contender:
    state: list[Tensor] = []

    @torch.inference_mode()
    def advance(hop: Array) -> Array:
        output, *state[:] = step(torch.from_numpy(hop), *state)
        return output.numpy()  # type: ignore[no-any-return]

    return advance


def session(model: bytes, threads: int) -> Any:
    """Of ONNX Runtime. Several threads spin while they wait, which is its fastest way."""
    onnxruntime = onnx_session.runtime()
    if threads == 1:
        return onnx_session.open_session(model)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def onnx_runtime(step: Step, example: Array, threads: int = 1) -> Contender:
    """Every buffer is bound once, and state ping-pongs between two sets."""
    with torch.no_grad():
        shapes = [example.shape, *(x.shape for x in step(torch.from_numpy(example)))]
    given, made, *state = (np.zeros(shape, np.float32) for shape in shapes)
    runtime = session(_exported(step, tuple(map(torch.from_numpy, (given, *state)))), threads)
    wrap = onnx_session.runtime().OrtValue.ortvalue_from_numpy
    sets, bindings = [[wrap(x.copy()) for x in state] for _ in range(2)], []
    for old, new in (sets, sets[::-1]):
        bindings.append(binding := runtime.io_binding())
        for port, value in zip(runtime.get_inputs(), [wrap(given), *old], strict=True):
            binding.bind_ortvalue_input(port.name, value)
        for port, value in zip(runtime.get_outputs(), [wrap(made), *new], strict=True):
            binding.bind_ortvalue_output(port.name, value)
    turns = itertools.cycle(zip(bindings, sets, strict=True))  # which also keeps the sets alive

    def advance(hop: Array) -> Array:
        given[...] = hop
        runtime.run_with_iobinding(next(turns)[0])
        return made

    return advance


def tract_pulse(model: nn.Module, example: Array, axis: int, steps: int) -> Callable[[], Contender]:
    """tract derives its own streaming form from the offline model. Each call starts a stream."""
    import tract

    names: dict[str, Any] = {"input_names": ["x"], "dynamic_axes": {"x": {axis: "S"}}}
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.onnx")).write_bytes(
            _exported(model, (torch.from_numpy(example),), **names)
        )
        loaded = tract.onnx().load(path)
    sizes = ("S" if index == axis else str(size) for index, size in enumerate(example.shape))
    loaded.set_input_fact(0, f"{','.join(sizes)},f32")
    loaded.set_output_fact(0, None)
    typed = loaded.into_model()
    typed.transform(tract.Pulse(steps, symbol="S"))
    runnable = typed.into_runnable()

    def new_stream() -> Contender:
        state = runnable.spawn_state()
        return lambda hop: state.run([hop])[0].to_numpy()

    return new_stream


def recomputing(model: Callable[[Tensor], Tensor], axis: int, past: int) -> Contender:
    """Runs the offline model again over all that the newest outputs depend on."""
    kept: list[Tensor] = []

    @torch.inference_mode()
    def advance(hop: Array) -> Array:
        x, count = torch.from_numpy(hop), hop.shape[axis]
        before = kept.pop() if kept else torch.zeros(*x.shape[:axis], past, *x.shape[axis + 1 :])
        window = torch.cat([before, x], axis)
        kept.append(window.narrow(axis, count, past))
        return model(window).narrow(axis, -count, count).numpy()

    return advance
