"""Compiles a model that gives, for each token, the logits of the next one."""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from hopline import model_results, progress
from hopline.compiler import verification
from hopline.compiler.analysis import Analysis
from hopline.compiler.compilation import Compilation
from hopline.compiler.options import Options
from hopline.compiler.tracing.traced_model import TracedModel, modules_in
from hopline.errors import Blocker, HoplineError, NotStreamable
from hopline.model_results import NoSuchOutput, Output
from hopline.program.decoding import DecoderPrograms, Example, most_tokens
from hopline.program.length import Length
from hopline.program.program import COUNTER
from hopline.program.static_part import split_static_part
from hopline.program.streaming import Port, StreamingProgram
from hopline.program.value import Array
from hopline.runtime import replay

_EXAMPLE_STEPS = 4
_MOST_IDS = 2**31


class TeacherForced(nn.Module):
    """Calls the model on tokens and its context, and gives the logits and then further outputs."""

    def __init__(self, model: Callable[..., Any], output: Output | None) -> None:
        super().__init__()
        self.model, self.output = getattr(model, "_orig_mod", model), output
        if not isinstance(model, nn.Module):  # the compiler must see the module behind a method
            self.owner = next(iter(modules_in(model)), None)

    def forward(self, tokens: Tensor, context: dict[str, Any]) -> list[Any]:
        if getattr(getattr(self.model, "config", None), "is_encoder_decoder", False):
            result = self.model(decoder_input_ids=tokens, **context)
        else:
            result = self.model(tokens, **context)
        names_logits = hasattr(result, "logits") or (
            isinstance(result, Mapping) and "logits" in result
        )
        usual: Output = "logits" if names_logits else 0
        picked = model_results.picked(result, usual if self.output is None else self.output)
        return [y for y in model_results.flattened(picked)[0] if isinstance(y, Tensor)]


def compile_decoder(
    model: Callable[..., Any],
    max_context: int,
    *,
    sinks: int = 0,
    prompt_hop: int = 1,
    context: Mapping[str, Any] | None = None,
    output: Output | None = None,
    token_shape: tuple[int, ...] = (1, -1),
    cached: bool = True,
) -> DecoderPrograms:
    """`token_shape` has -1 for time. Without `cached`, the caller keeps the result in the cache."""
    context = dict(context or {})
    for name, tree in context.items():
        leaves = pytree.tree_leaves(tree)
        if not leaves or not all(isinstance(x, Tensor | np.ndarray) for x in leaves):
            raise HoplineError(
                f"the context's {name!r} is no tensor.\n"
                f"Pass the model with it fixed, as functools.partial(model, {name}=...)."
            )
    context = pytree.tree_map_only(np.ndarray, torch.tensor, context)
    tokens = torch.zeros([_EXAMPLE_STEPS if n < 0 else n for n in token_shape], dtype=torch.int64)
    axes = (token_shape.index(-1), None)
    traced = TracedModel(TeacherForced(model, output), (tokens, context), axes)
    options = Options(max_context, sinks) if sinks else Options(longest=max_context)
    compilation = Compilation(traced, options)
    if compilation.hands_values_to_python:  # as transformers does, to skip a needless mask
        traced.says_compiling = True
        compilation = Compilation(traced, options)
    counts = {name: len(pytree.tree_leaves(tree)) for name, tree in context.items()}

    def build() -> DecoderPrograms:
        _require_working(traced)
        programs = _compiled(compilation.analysis, prompt_hop, counts, max_context)
        return _with_keys(programs) if not cached or compilation.key else programs

    if not cached:
        return build()
    compilation.borrows_weights = bool(compilation.key)  # the cache will copy them
    return compilation.cached(f"decoder {prompt_hop}", build)


def _require_working(traced: TracedModel) -> None:
    failure = traced.failure_on_example()
    if isinstance(failure, NoSuchOutput):
        raise failure
    if failure:
        raise HoplineError(
            f"the model failed on tokens of shape {tuple(traced.examples[0].shape)}: "
            f"{type(failure).__name__}: {failure}\n"
            "Give its other arguments as context=, and the tokens' axes as token_shape=."
        ) from failure


def _compiled(
    analysis: Analysis, prompt_hop: int, counts: dict[str, int], max_context: int
) -> DecoderPrograms:
    """`counts` says how many tensors each keyword of the context holds."""
    step, notes = analysis.lower(analysis.hop), analysis.notes
    _require_token_by_token(analysis, step)
    forms = [step]
    if 1 < prompt_hop <= (most_tokens(step) or prompt_hop):
        prompt = analysis.lower(prompt_hop)
        if _cache_of(prompt) == _cache_of(step):
            forms.append(prompt)
        else:
            notes.append("its state differs from hop to hop, so it reads prompts a token at a time")
    vocabulary = _vocabulary(analysis.model, _step_shape(step.outputs[0])[-1])
    example = _example(analysis, forms[-1], vocabulary)
    ports = iter(step.inputs[1:])
    context = {name: tuple(next(ports) for _ in range(count)) for name, count in counts.items()}
    static, (step, *longer) = split_static_part(forms)
    return DecoderPrograms(
        step=step,
        prompt=next(iter(longer), None),
        static=static,
        context=context,
        vocabulary=vocabulary,
        max_context=max_context,
        sinks=analysis.options.sinks,
        example=example,
        notes=tuple(notes),
    )


def _cache_of(streaming: StreamingProgram) -> dict[str, Any]:
    return {name: kind for name, kind in streaming.program.state.items() if name != COUNTER}


def _step_shape(port: Port) -> list[int]:
    return [size for axis, size in enumerate(port.shape) if axis != port.axis] or [1]


def _refused(reason: str, remedy: str) -> NotStreamable:
    return NotStreamable([Blocker("it", "the model's output", reason, remedy)])


def _require_token_by_token(analysis: Analysis, step: StreamingProgram) -> None:
    every_token = "Return logits for each token, and nothing that does not run along time."
    if not all(analysis.streamed) or any(port.length != Length() for port in step.outputs):
        raise _refused("does not have one step for each token", every_token)
    if step.hop > 1 or any(port.delay for port in step.outputs):
        reason = "depends on later tokens, which have not been generated yet"
        raise _refused(reason, "Make the model causal, token by token.")
    if any(port.dtype.kind == "c" for port in (*step.inputs, *step.outputs)):
        raise HoplineError("a generator takes and gives no complex numbers.\nUse view_as_real.")
    logits, codebooks = step.outputs[0], math.prod(step.inputs[0].shape)
    if logits.dtype.kind != "f" or math.prod(_step_shape(logits)[:-1]) != codebooks:
        raise HoplineError(
            f"for one step of {codebooks} codebook(s), the model gives {logits.dtype} of shape "
            f"{logits.shape}, and not a row of logits for each.\n"
            "Pick the logits with output=, and put their vocabulary after the codebooks."
        )


def _as_input(model: TracedModel, tokens: Array) -> Tensor:
    """From (steps, codebooks) to the model's own layout."""
    axis = model.axes[0] or 0
    rest = model.examples[0].select(axis, 0).shape
    return torch.from_numpy(tokens).reshape(len(tokens), *rest).movedim(0, axis).contiguous()


def _vocabulary(model: TracedModel, logits: int) -> tuple[int, ...]:
    """How many ids each codebook takes. A Program cannot raise, so others must never reach it.

    It is usually the number of logits, but there may be more, such as one that only starts a text.
    """
    codebooks = model.examples[0].numel() // _EXAMPLE_STEPS

    def fails(codebook: int, token: int) -> bool:
        tokens = np.zeros((_EXAMPLE_STEPS, codebooks), np.int64)
        tokens[:, codebook] = token
        try:
            model.offline([_as_input(model, tokens), *model.examples[1:]])
        except (IndexError, RuntimeError, ValueError, AssertionError):
            return True
        return False

    def size(codebook: int) -> int:
        fails_on = functools.cache(functools.partial(fails, codebook))
        for guess in (logits, logits + 1):
            if fails_on(guess) and not fails_on(guess - 1):
                return guess
        return bisect.bisect_left(range(_MOST_IDS), True, key=fails_on)

    return tuple(map(size, range(codebooks)))


def _example(analysis: Analysis, longest: StreamingProgram, vocabulary: tuple[int, ...]) -> Example:
    """Random tokens, enough to fill the cache, and what the model gives for them."""
    model, rng = analysis.model, np.random.default_rng(0)
    steps = max(verification.probe_units(analysis, longest), analysis.probes.attention_reach)
    steps = min(steps, most_tokens(longest) or steps)
    progress.report(f"running the model on {steps} tokens")
    ids = np.minimum(vocabulary, _step_shape(longest.outputs[0])[-1])
    tokens = rng.integers(ids, size=(steps, len(ids)))
    context = [_varied(x, rng) for x in model.examples[1:]]

    def offline(count: int) -> list[Array]:
        inputs = [_as_input(model, tokens[:count]), *context]
        outputs = verification.offline(analysis, inputs, 1, substituted=True)
        pairs = zip(outputs, longest.outputs, strict=True)
        return [replay.thinned(replay.by_step(y, port.axis or 0)) for y, port in pairs]

    outputs, short = offline(steps), min(steps, _EXAMPLE_STEPS)
    if problem := replay.mismatch([y[:short] for y in outputs], offline(short)):
        reason = f"for the first {short} tokens changes once more follow: it {problem}"
        raise _refused(reason, "Remove what depends on the length, or lower max_context.")
    return Example(tokens, tuple(x.numpy() for x in context), tuple(outputs))


def _varied(x: Tensor, rng: np.random.Generator) -> Tensor:
    """An example of zeros gives only a shape, and would hide a mistake in what reads it."""
    if not x.is_floating_point() or x.any():
        return x.clone()
    return torch.from_numpy(np.asarray(rng.normal(0, 0.3, x.shape))).to(x.dtype)


def _with_keys(programs: DecoderPrograms) -> DecoderPrograms:
    def keyed(form: StreamingProgram) -> StreamingProgram:
        return replace(form, program=form.program.with_key())

    return replace(
        programs,
        step=keyed(programs.step),
        prompt=programs.prompt and keyed(programs.prompt),
        static=programs.static and programs.static.with_key(),
    )
