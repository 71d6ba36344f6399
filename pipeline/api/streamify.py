"""`hopline.streamify`: an offline model in, its stream out."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from hopline import progress
from hopline.api import verified_start
from hopline.api.model_stream import ModelStream
from hopline.backends import choice
from hopline.compiler.compilation import Compilation
from hopline.compiler.explicit_state import with_state
from hopline.compiler.importers import TensorNames, as_module
from hopline.compiler.length_inputs import with_whole_signals
from hopline.compiler.options import Options
from hopline.compiler.rounding import ceil_div
from hopline.compiler.tracing.traced_model import TracedModel
from hopline.errors import HoplineError, HoplineWarning, NotStreamable
from hopline.model_results import NoSuchOutput, Output
from hopline.threads import checked_threads

if TYPE_CHECKING:
    from torch.export import ExportedProgram


def streamify(
    model: Callable[..., Any] | str | os.PathLike[str] | ExportedProgram,
    example: Any,
    time_axis: Any = -1,
    hop: int | None = None,
    backend: str = "auto",
    *,
    output: Output | None = None,
    inputs: TensorNames = None,
    outputs: TensorNames = None,
    state: Any = None,
    max_context: int | None = None,
    sinks: int = 0,
    running_stats: bool = False,
    sliding: bool = False,
    probe_steps: int | None = None,
    threads: int | None = None,
) -> ModelStream:
    """Derive the streaming form of `model`, and check it against the model before returning.

    Args:
        model: a module, one of its methods, a function, an ExportedProgram, or the path of an
            .onnx, .pt2 or TorchScript file. It is left as it was.
        example: an input that it accepts; a tuple for several, or a dict for keyword arguments.
        time_axis: the axis of time in each input, or None for a static one.
        hop: the steps of the first input that one call of the program takes. Default: the least.
        backend: auto, native, onnx, onnx-cuda, torch, cuda or opencl; or as cuda:1+fp16.
        output: the one of the model's results to stream, by position or name; or a list of them.
        inputs, outputs: the names of the tensors between which to cut a part out of an .onnx file.
        state: the first state of a model that is called as `y, h = model(x, h)`. The stream
            carries it from one block to the next, where a block is as long as `example`.
        max_context: the steps that unbounded causal attention keeps.
        sinks: the first steps that such attention keeps as well.
        running_stats: replace statistics of the whole signal with those of the signal so far.
        sliding: the model takes windows as long as `example`; give one result for each hop.
        probe_steps: trace at this length too, to reach past a long attention window.
        threads: the most that work on a hop. Default: one. The output is the same at any number.

    Raises:
        NotStreamable: with every operation that prevents an exact stream.
    """
    choice.require_usable(backend)
    threads = checked_threads(threads)
    if (max_context is not None and max_context < 1) or sinks < 0 or (sinks and not max_context):
        raise HoplineError("max_context must be at least 1, and sinks needs max_context.")
    options = Options(max_context, sinks, running_stats, sliding, final_outputs=True)
    with progress.compiling("the model"):
        module = as_module(model, inputs, outputs)
        if state is not None:
            module = with_state(module, example, time_axis, state)
        traced = TracedModel(module, example, time_axis, output)
        compilation = _streamable(traced, options, probe_steps)
        started = verified_start.start(compilation, _hop_in_units(compilation, hop), backend)
    started.executor.threads = threads or 1
    choice.warn_of_unused_threads(started.backend, threads)
    implied = [
        f"its input {traced.names[place]} is taken to say that the signal has no padding"
        for place in compilation.model.implied
    ]
    if notes := [*started.notes, *implied]:
        warnings.warn("; ".join(notes), HoplineWarning, stacklevel=2)
    return ModelStream(compilation, started.streaming, started.executor, started.backend)


def _hop_in_units(compilation: Compilation, hop: int | None) -> int:
    per_unit = _steps_per_unit(compilation.model)
    least = compilation.summary.hop * per_unit
    if hop is not None and (hop < 1 or hop % least):
        raise HoplineError(
            f"hop={hop} does not fit this model, whose strides need a multiple of {least}.\n"
            f"Pass hop={max(ceil_div(hop, least), 1) * least}. Chunks may still have any length."
        )
    return (hop or least) // per_unit


def _steps_per_unit(model: TracedModel) -> int:
    return next(steps for steps in model.steps_per_unit if steps)


def _streamable(given: TracedModel, options: Options, probe_steps: int | None) -> Compilation:
    """A model that does not stream as it is may do so once it is told its signals' lengths."""
    errors: list[HoplineError] = []
    for model in (given, *with_whole_signals(given)):
        probe_units = probe_steps and ceil_div(probe_steps, _steps_per_unit(model))
        compilation = Compilation(model, replace(options, probe_steps=probe_units))
        compilation.borrows_weights = bool(compilation.key)  # the cache will copy them
        try:
            compilation.require_streamable()
            return compilation
        except HoplineError as error:
            if isinstance(error.__cause__, NoSuchOutput):  # and so no fault of the model's
                raise error.__cause__ from None
            errors.append(error)
    # A later refusal names what still blocks. A later failure may only come from a wrong guess.
    raise next((error for error in reversed(errors) if isinstance(error, NotStreamable)), errors[0])
