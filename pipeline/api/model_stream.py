"""One signal passing through a model that `streamify` has compiled."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from hopline.api.call_arguments import CallArguments, arrays_in
from hopline.backends import choice
from hopline.backends.executor import Executor
from hopline.compiler.analysis import Analysis
from hopline.compiler.compilation import Compilation
from hopline.compiler.tracing.portable import portable
from hopline.errors import HoplineError
from hopline.program.streaming import StreamingProgram
from hopline.program.value import FLOAT, Array
from hopline.runtime import migrations, saved_state
from hopline.runtime.guard import Guard
from hopline.runtime.runner import Runner


class ModelStream:
    """Call it with chunks of any length. Joined, the results and `flush()` are the offline output.

    It returns arrays for arrays and tensors for tensors. One thread may use it at a time.
    """

    def __init__(
        self,
        compilation: Compilation,
        streaming: StreamingProgram,
        executor: Executor,
        backend: str,
    ) -> None:
        self.compilation, self.backend = compilation, backend
        self.hop: int = next(port.steps for port in streaming.inputs if port.steps)
        self._compiled = _guarded(streaming, executor)
        traced = compilation.model
        self._arguments = CallArguments(traced)
        self._examples = [x.numpy() for x in traced.examples]
        self._example_dtypes = {x.dtype for x in traced.examples}
        self._layout, self._returned = traced.output_layout, traced.output_leaves
        # Results take the type and device of the last chunk, and at first of the example.
        self._like: Any = arrays_in(traced.arguments)[0]
        self._dtypes = compilation.summary.dtypes
        self._is_final = streaming.outputs[0].is_final
        gives_one_tensor = self._layout.is_leaf() and self._dtypes == [torch.float32]
        gives_one_tensor &= not self._is_final
        self._hop_shape = self._compiled.fast_path.hop_shape if gives_one_tensor else None
        self.reset()

    @property
    def delay(self) -> Any:
        """How many steps each output lags by, after any whole number of hops."""
        delays = [port.delay for port in self.runner.streaming.outputs]
        return delays[0] if len(delays) == 1 else self._structured(delays)

    @property
    def latest(self) -> Any:
        """For a model whose head reads the last step: its result for the signal so far.

        It is None until the first hop has given one.
        """
        if not self._is_final:
            raise HoplineError(
                "this model gives steps in time, so it has no single latest result.\n"
                "Use what each call returns."
            )
        return self._returning(self._latest) if self._latest else None

    def reset(self, seed: int = 0) -> None:
        """Start a new signal. `seed` is added to that of each `hopline.noise`."""
        self.runner = self._compiled
        self._state = self.runner.start(0, seed)
        self._latest: list[Array] = []
        for index, port in enumerate(self.runner.streaming.inputs):
            if port.axis is None:
                self.runner.set_static(0, index, self._examples[index])

    @property
    def bad_samples(self) -> int:
        """How many values of this signal's output were NaN, and were given as zeros."""
        return self._state.bad_values

    def __call__(self, *chunks: Any, **named: Any) -> Any:
        """Takes what the model takes. Static inputs that are left out keep their last value."""
        if self._state.end is not None:
            raise HoplineError("this stream was flushed.\nCall reset() to start a new signal.")
        if len(chunks) == 1 and not named and (result := self._whole_hop(chunks[0])) is not None:
            return result
        ports = self.runner.streaming.inputs
        given = self._arguments.by_input(chunks, named, self._steps_taken)
        checked = {index: self._checked(index, chunk) for index, chunk in given.items()}
        for index, array in checked.items():
            if ports[index].axis is None:
                self.runner.set_static(0, index, array)
            else:
                self._state.inputs[index].put(array)
                self._like = given[index]
        return self._advance()

    def _whole_hop(self, chunk: Any) -> Any:
        """The fast path's result for the usual call, or None if the queues must take it."""
        is_tensor = type(chunk) is Tensor and chunk.is_cpu and chunk.dtype is torch.float32
        array = chunk.detach().numpy() if is_tensor else chunk
        fits = type(array) is np.ndarray and array.shape == self._hop_shape and array.dtype == FLOAT
        fast_path, state = self.runner.fast_path, self._state
        if not fits or state.inputs[0].size or not fast_path.is_steady(state):
            return None
        self._like, result = chunk, fast_path.push_hop(state, array)
        return torch.from_numpy(result) if is_tensor else result

    def flush(self) -> Any:
        """End the signal, and return the rest of the output."""
        if self._state.end is None:
            self.runner.finish(0)
        return self._advance()

    def save_state(self) -> bytes:
        """What `load_state` needs to go on from here, on any backend."""
        if self._state.end is not None:
            raise HoplineError("this stream was flushed, so it has no state to go on from.")
        return saved_state.pack(self.runner.snapshot(0), bool(self.runner.streaming.as_version_1))

    def load_state(self, state: bytes) -> None:
        """Go on from a state that a stream of the same model, weights and hop saved."""
        saved, runner = saved_state.unpack(state), self._compiled
        if saved.as_version_1 and runner.streaming.as_version_1 is not None:
            runner = self._in_version_1()
        arrays = saved.arrays
        if saved.version == 1:
            arrays = migrations.region_from_version_1(arrays, runner.snapshot(0), runner.streaming)
        runner.restore(0, arrays)
        self.runner, self._state = runner, runner.slots[0]
        self._state.bad_values = 0
        self._latest = []

    def _in_version_1(self) -> Runner:
        options = replace(self.compilation.options, as_version_1=True)
        streaming = Analysis(self.compilation.model, options).lower(self._compiled.streaming.hop)
        runner = _guarded(streaming, choice.start(self.backend, streaming.program))
        runner.executor.threads = self._compiled.executor.threads
        runner.start(0)
        return runner

    def _steps_taken(self, index: int) -> int:
        """How many steps this input has been given so far."""
        steps_per_unit = self.compilation.model.steps_per_unit[index] or 0
        return max(self._state.done, 0) * steps_per_unit + len(self._state.inputs[index])

    def _checked(self, index: int, chunk: Any) -> Array:
        port = self.runner.streaming.inputs[index]
        array = portable(chunk).resolve_conj().numpy() if isinstance(chunk, Tensor) else chunk
        wanted = tuple("n" if axis == port.axis else n for axis, n in enumerate(port.shape))
        if wanted != tuple("n" if a == port.axis else n for a, n in enumerate(array.shape)):
            shape = f"({', '.join(map(str, wanted))})"
            raise HoplineError(
                f"input {index} has shape {array.shape}.\nPass {shape}, as in the example."
            )
        are_integers = array.dtype.kind in "iu" and port.dtype.kind in "iu"
        if array.dtype.kind != port.dtype.kind and not are_integers:
            raise HoplineError(
                f"input {index} is {array.dtype}, but the example was {port.dtype}.\n"
                "Convert it, and its scale with it: 16-bit samples are divided by 32768."
            )
        is_last = port.axis in (None, array.ndim - 1)
        return array if is_last else np.moveaxis(array, port.axis or 0, -1)

    def _advance(self) -> Any:
        self.runner.run()
        arrays = [queue.take() for queue in self._state.outputs]
        if self._is_final:
            return self._returning(self._final(arrays))
        for index, port in enumerate(self.runner.streaming.outputs):
            if port.axis != arrays[index].ndim - 1:
                arrays[index] = np.moveaxis(arrays[index], -1, port.axis or 0)
        return self._returning(arrays)

    def _final(self, answers: list[Array]) -> list[Array]:
        """The offline output is the last answer. Until the flush gives that, results are empty."""
        if answers[0].shape[-1]:
            self._latest = [each[..., -1].copy() for each in answers]
            if self._state.end is not None:
                return self._latest
        time_axis = next(port.axis for port in self.runner.streaming.inputs if port.steps)
        return [_emptied(each, time_axis or 0) for each in answers]

    def _returning(self, arrays: list[Array]) -> Any:
        results = [
            self._as_given(array.copy(), dtype)
            for array, dtype in zip(arrays, self._dtypes, strict=True)
        ]
        return results[0] if self._layout.is_leaf() else self._structured(results)

    def _as_given(self, array: Array, dtype: torch.dtype) -> Any:
        """`dtype` is the model's. Chunks that had to become float32 get their own type back."""
        tensor, like = torch.from_numpy(array), self._like
        if not isinstance(like, Tensor):
            return array if dtype == torch.bfloat16 else tensor.to(dtype).numpy()
        was_converted = like.is_floating_point() and like.dtype not in self._example_dtypes
        return tensor.to(
            like.device, like.dtype if was_converted and dtype == torch.float32 else dtype
        )

    def _structured(self, results: list[Any]) -> Any:
        """In the model's own tuples and dicts, with None for what does not run in time."""
        rest, kept = iter(results), iter(self.compilation.summary.streamed)
        flat = [next(rest) if leaf and next(kept) else None for leaf in self._returned]
        return pytree.tree_unflatten(flat, self._layout)


def _guarded(streaming: StreamingProgram, executor: Executor) -> Runner:
    return Runner(streaming, executor, Guard("the model", [False] * len(streaming.outputs)))


def _emptied(answers: Array, time_axis: int) -> Array:
    """An empty result that can be joined with a real one.

    It is empty along the axis of time if the result still has that, and otherwise along the last.
    """
    shape = list(answers.shape[:-1]) or [1]
    is_left = time_axis < len(shape) and shape[time_axis] == 1
    shape[time_axis if is_left else -1] = 0
    return np.empty(shape, answers.dtype)
