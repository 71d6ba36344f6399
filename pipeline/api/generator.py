"""`hopline.generator`: a teacher-forced model in, one that generates out."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hopline import progress
from hopline.backends import choice
from hopline.compiler.teacher_forced import compile_decoder
from hopline.errors import HoplineError, HoplineWarning
from hopline.model_results import Output
from hopline.runtime.decoder import Decoder
from hopline.runtime.generator import Generator
from hopline.runtime.sampling import require_whole
from hopline.threads import checked_threads

_MOST_CONTEXT, _LONGEST_HOP, _MOST_CODEBOOKS = 8192, 256, 256


def generator(
    model: Callable[..., Any],
    max_context: int = 512,
    backend: str = "auto",
    *,
    sinks: int = 0,
    context: Mapping[str, Any] | None = None,
    output: Output | None = None,
    delays: Sequence[int] | None = None,
    pad: int | None = None,
    token_shape: Sequence[int] | None = None,
    prompt_hop: int = 32,
    threads: int | None = None,
) -> Generator:
    """Compile a causal model to generate a token at a time, and check it before returning.

    Args:
        model: takes tokens, and gives the logits that follow each one. It is left as it was.
        max_context: the tokens that attention keeps. To read more is an error, unless with sinks.
        backend: as for `streamify`, such as native+int8.
        sinks: keep this many first tokens as well, and go on past `max_context` by forgetting.
        context: an example of the model's static keyword arguments, such as an encoder's output.
        output: which of its results are the logits; or a list of those and further outputs.
        delays: for each of several codebooks, how many steps it lags by.
        pad: the token that a delayed codebook holds until it starts.
        token_shape: of the model's input, with -1 for time. Default: (1, -1), or with delays
            (1, codebooks, -1).
        prompt_hop: how many tokens of a prompt are read at once. 1 compiles sooner.
        threads: the most that work on a token. Default: one. The logits are the same at any number.

    Raises:
        NotStreamable: with every operation that prevents exact generation.
    """
    if not callable(model):
        raise HoplineError(f"a {type(model).__name__} is no model.\nLoad it, and pass the module.")
    choice.require_usable(backend)
    require_whole("max_context", max_context, 2, _MOST_CONTEXT)
    require_whole("sinks", sinks, 0, _MOST_CONTEXT - max_context)
    require_whole("prompt_hop", prompt_hop, 1, _LONGEST_HOP)
    shape, threads = _checked_shape(token_shape, delays, pad), checked_threads(threads)
    with progress.compiling("the model"):
        programs = compile_decoder(
            model,
            int(max_context),
            sinks=int(sinks),
            prompt_hop=int(min(prompt_hop, max_context)),
            context=context,
            output=output,
            token_shape=shape,
        )
        decoder = Decoder.start(programs, backend, threads or 1)
    choice.warn_of_unused_threads(decoder.backend, threads)
    generate = Generator(decoder, delays, 0 if pad is None else pad, _end_of_text(model))
    generate.set_context(**(context or {}))
    if decoder.notes:
        warnings.warn("; ".join(decoder.notes), HoplineWarning, stacklevel=2)
    return generate


def _checked_shape(
    token_shape: Sequence[int] | None, delays: Sequence[int] | None, pad: int | None
) -> tuple[int, ...]:
    if delays is not None:
        for delay in delays:
            require_whole("a delay", delay, 0, _MOST_CONTEXT)
        if 0 not in delays:
            raise HoplineError("no codebook has a delay of 0.\nCount from the earliest one.")
        if any(delays) and pad is None:
            raise HoplineError("delays need a token to fill their start.\nPass its id as pad=.")
    if token_shape is None:
        token_shape = (1, -1) if delays is None else (1, len(delays), -1)
    if list(token_shape).count(-1) != 1:
        raise HoplineError(f"token_shape {token_shape} needs one axis of time.\nWrite -1 for it.")
    sizes = [size for size in token_shape if size != -1]
    for size in (*sizes, math.prod(sizes)):
        require_whole("the number of codebooks", size, 1, _MOST_CODEBOOKS)
    if delays is not None and len(delays) != math.prod(sizes):
        raise HoplineError(
            f"token_shape has {math.prod(sizes)} codebooks, but there are {len(delays)} delays.\n"
            "Give one for each."
        )
    return tuple(map(int, token_shape))


def _end_of_text(model: Any) -> list[int]:
    """The tokens at which a model of transformers stops."""
    ids = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    return [ids] if isinstance(ids, int) else list(() if ids is None else ids)
