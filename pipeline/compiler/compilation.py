"""A model that is analysed only if the compile cache does not have what is asked of it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from hopline import cache
from hopline.compiler.analysis import Analysis
from hopline.compiler.object_digest import Unknowable, digest_of
from hopline.compiler.options import Options
from hopline.compiler.probing import Prober
from hopline.compiler.reference import Reference
from hopline.compiler.rules import added_rules
from hopline.compiler.tracing.calls import Call, Ref, Trace, map_leaves
from hopline.compiler.tracing.derived_weights import DerivedWeights
from hopline.compiler.tracing.traced_model import TracedModel
from hopline.program import store

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Summary:
    """What an analysis found, as far as it holds at every hop."""

    hop: int
    """The shortest, in units."""
    streamed: list[bool]
    """For each of the model's outputs, whether a stream gives it."""
    dtypes: list[torch.dtype]
    """Of those that it gives."""
    substituted: bool
    """Whether the stream differs from the model on purpose, as with `max_context`."""


@dataclasses.dataclass
class Compilation:
    """A model with its options."""

    model: TracedModel
    options: Options
    borrows_weights: bool = False
    """Whether Programs may share the model's memory. The caller must copy those that it keeps."""
    _was_asked: bool = False

    @functools.cached_property
    def analysis(self) -> Analysis:
        return Analysis(self.model, self.options, self.borrows_weights, self._prober)

    @functools.cached_property
    def _prober(self) -> Prober:
        return Prober(self.model, self.options)

    @functools.cached_property
    def _first_trace(self) -> Trace | None:
        return self._prober.first_trace()

    @property
    def hands_values_to_python(self) -> bool:
        """Whether the model reads its input's values outside torch, as in a branch."""
        return bool(self._first_trace and not all(call.outputs for call in self._first_trace.calls))

    @functools.cached_property
    def key(self) -> str | None:
        """A text that changes whenever the model's stream could. None if we cannot be sure.

        It looks at the model in two ways, since each misses something. The object's code and data
        decide what happens at every length, but a model may also read a file, the environment or a
        library's settings. A trace shows what it made of those, but only at one length.
        """
        if (trace := self._first_trace) is None:
            return None
        try:
            described = _described(trace)
            compiler = cache.code_digest(), added_rules()
            return digest_of(compiler, self.options, self.model.identity(), described)
        except (Unknowable, RecursionError):
            return None

    @functools.cached_property
    def summary(self) -> Summary:
        def analysed() -> Summary:
            analysis = self.analysis
            outputs = zip(analysis.probes.ports("outputs"), analysis.streamed, strict=True)
            dtypes = [output.first.dtype for output, is_streamed in outputs if is_streamed]
            return Summary(analysis.hop, analysis.streamed, dtypes, analysis.substituted)

        return self.cached("summary", analysed)

    @property
    def reference(self) -> Reference:
        """It takes an analysis only if operations must be replaced in the model."""
        if self.summary.substituted:
            return Reference.of(self.analysis)
        model = self.model
        return Reference(model, model.offline, self.summary.streamed, self.options.sliding)

    def require_streamable(self) -> None:
        _ = self.summary

    def cached(self, purpose: str, build: Callable[[], T]) -> T:
        """What `build` gave before for this model and purpose, or gives now."""
        is_new = self._is_unanalysed and not (self.key and cache.read(f"{purpose} {self.key}"))
        if is_new and self._was_asked:
            # The model may have been trained since, and the entry must go under its present key.
            self.model.derived_weights = DerivedWeights()
            del self.key, self._first_trace, self._prober
        self._was_asked = True
        return store.cached(f"{purpose} {self.key}", build)[0] if self.key else build()

    @property
    def _is_unanalysed(self) -> bool:
        return "analysis" not in vars(self)


def _described(trace: Trace) -> list[Any]:
    """Every call and its arguments, without what differs from one process to the next."""
    numbers = {ref: index for index, ref in enumerate(trace.inputs)}
    lines: list[Any] = [[(ref.shape, ref.dtype) for ref in trace.inputs]]

    def argument(x: Any) -> Any:
        if not isinstance(x, Ref):
            return x
        if x not in numbers:
            # Positions and masks go on past the trace, so it matters how they were made.
            if x.call:
                add(x.call)
            lines.append(x.value)
        return ("tensor", numbers.setdefault(x, len(numbers)))

    def add(call: Call) -> None:
        args = map_leaves(argument, call.args)
        lines.append((call.name, call.site.source, call.site.module, args))
        if call.body:
            add_all(call.body)
        for ref in call.outputs:
            numbers.setdefault(ref, len(numbers))

    def add_all(each: Trace) -> None:
        for call in each.calls:
            add(call)
        lines.append([argument(ref) for ref in each.outputs])

    add_all(trace)
    return lines
