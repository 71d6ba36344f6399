"""Gets a model's Program from the compile cache or the compiler, and starts it on a backend."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

from hopline.backends import choice, precision, verified
from hopline.backends.executor import Executor
from hopline.compiler import verification
from hopline.compiler.compilation import Compilation
from hopline.compiler.notes import example_notes, model_notes
from hopline.compiler.object_digest import digest_of
from hopline.compiler.tracing.traced_model import TracedModel
from hopline.program.streaming import StreamingProgram


@dataclass(frozen=True)
class Started:
    """A Program, on an executor that has given the offline output on this machine."""

    streaming: StreamingProgram
    executor: Executor
    backend: str
    notes: list[str]
    """What the user should be told."""


@dataclass(frozen=True)
class _Entry:
    streaming: StreamingProgram
    checks: list[verification.Check]  # so that another backend needs no new analysis
    notes: list[str]
    notes_by_example: dict[str, list[str]]  # another example of the same shape shares the entry


def start(compilation: Compilation, hop: int, backend: str) -> Started:
    """`hop` is in units."""
    example = digest_of([x.clone() for x in compilation.model.examples])
    started = None

    def compiled() -> _Entry:
        nonlocal started
        analysis = compilation.analysis
        streaming = analysis.lower(hop)
        if compilation.key:
            streaming = replace(streaming, program=streaming.program.with_key())
        checks = verification.checks_for(analysis, streaming)
        started = _start(compilation, streaming, checks, backend)
        if compilation.key:
            started = None  # it has the model's own weights, where the entry will have copies
        notes = model_notes(analysis, streaming)
        return _Entry(streaming, checks, notes, {example: example_notes(analysis, streaming)})

    entry = compilation.cached(f"stream {hop}", compiled)
    started = started or _start(compilation, entry.streaming, entry.checks, backend)
    notes = [*entry.notes, *entry.notes_by_example.get(example, []), *started.notes]
    return replace(started, notes=notes + _precision_notes(compilation.model, started))


def _start(
    compilation: Compilation,
    streaming: StreamingProgram,
    checks: list[verification.Check],
    backend: str,
) -> Started:
    def verify(name: str, executor: Executor) -> None:
        def compare() -> None:
            full = functools.partial(precision.in_float32, executor, name)
            verification.run_checks(checks, compilation.reference, streaming, full)

        verified.once(streaming.program, precision.without_low_precision(name), 1, compare)

    chosen = choice.choose(backend, streaming)
    chosen, executor = choice.start_chosen(chosen, streaming.program, 1, verify)
    notes = [chosen.fallback_note] if chosen.is_fallback else []
    return Started(streaming, executor, chosen.name, notes)


def _precision_notes(model: TracedModel, started: Started) -> list[str]:
    if choice.precision_of(started.backend) == "fp32":
        return []
    examples = [x.detach().resolve_conj().numpy() for x in model.examples]
    signal = precision.NOISE if model.is_silent else precision.Stimulus("your example", examples)
    error = precision.precision_error(started.streaming, started.backend, signal)
    return [] if error is None else [precision.describe(error, signal)]
