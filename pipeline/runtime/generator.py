"""Feeds a model's own picks back to it. This needs no torch."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from hopline.errors import HoplineError, RunError, suggest
from hopline.program.streaming import Port
from hopline.program.value import Array
from hopline.runtime.codebooks import DelayPattern
from hopline.runtime.decoder import Decoder
from hopline.runtime.sampling import Sampler, require_whole
from hopline.runtime.transcript import Transcript

Edit: TypeAlias = Callable[[Array], Array | None]


class Generator:
    """Call it with a prompt, and iterate over the tokens that follow.

    It holds one sequence. One thread may use it at a time, and any thread may `cancel`.
    """

    def __init__(
        self,
        decoder: Decoder,
        delays: Sequence[int] | None = None,
        pad: int = 0,
        stop: Iterable[int] = (),
    ) -> None:
        """`stop` serves for calls that name no stop tokens of their own."""
        self.decoder = decoder
        self.outputs: list[Array] = []
        """The logits and any further outputs, at the last token that the model has read."""
        self._vocabulary = np.array(decoder.programs.vocabulary)
        self._codebooks = len(self._vocabulary)
        self._delays, self._pad = [0] * self._codebooks if delays is None else list(delays), pad
        self._stop = frozenset(stop)
        self._transcript = Transcript(self._codebooks)
        self._pattern: DelayPattern | None = None
        self._cancelled = threading.Event()  # each generation has its own
        self._has_context = not decoder.programs.context
        if any(self._delays):
            require_whole("pad", pad, 0, self._vocabulary[np.array(self._delays) > 0].min() - 1)

    @property
    def backend(self) -> str:
        return self.decoder.backend

    @property
    def length(self) -> int:
        """The steps of the sequence so far: its prompts, and what was generated."""
        return self._transcript.length

    def __call__(
        self,
        prompt: Any,
        max_new: int | None = None,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: int | Iterable[int] | None = None,
        context: Mapping[str, Any] | None = None,
        edit: Edit | None = None,
        append: bool = False,
    ) -> Iterator[Any]:
        """Gives each token as it is picked: an int, or a tuple with one for each codebook.

        Args:
            prompt: the whole sequence so far. Its start is not read again if the cache has it.
            max_new: the most tokens to give.
            temperature: 0 is greedy. That is the default, unless `top_k` or `top_p` makes it 1.
            top_k, top_p: sample from the likeliest tokens, by number or by summed probability.
            seed: makes the samples repeatable.
            stop: tokens that end it, and are given too. Default: the model's end of text.
            context: as for `set_context`.
            edit: gets a copy of the logits before each pick. It changes that, or returns others.
            append: put the prompt, which may be empty, after the sequence so far.
        """
        if max_new is not None:
            require_whole("max_new", max_new, 0)
        sampler, frames = Sampler(temperature, top_k, top_p, seed), self._checked(prompt)
        stops = self._stop if stop is None else frozenset(_ids(stop, "stop").ravel().tolist())
        if not len(frames) and not (append and self.length):
            raise HoplineError("the prompt is empty.\nGive at least the token that starts a text.")
        self._require_room(len(frames) + (self.length if append else 0))
        pattern = self._pattern
        if not (append and self.length and any(self._delays)):
            pattern = DelayPattern(self._delays, self._pad, frames)
        elif len(frames) or pattern is None:
            raise HoplineError(
                "with delays, `append` can only go on with the last generation.\n"
                "Give it an empty prompt, or leave it out and give the whole sequence."
            )
        self.set_context(**(context or {}))
        steps = pattern.prompt[: len(frames)]
        if not append:
            shared = self._transcript.shared_with(steps)
            self.rewind(shared)
            steps = steps[shared:]
        self._extend(steps)
        self._pattern = pattern
        count = math.inf if max_new is None else max_new
        return self._generate(self._cancelled, pattern, sampler, edit, stops, count)

    def _generate(
        self,
        cancelled: threading.Event,
        pattern: DelayPattern,
        sampler: Sampler,
        edit: Edit | None,
        stops: frozenset[int],
        count: float,
    ) -> Iterator[Any]:
        while count > 0 and not cancelled.is_set():
            if cancelled is not self._cancelled:
                raise HoplineError(
                    "this generation cannot go on, since a later call has changed the sequence.\n"
                    "For two at once, give each a generator of its own, from copy()."
                )
            for _ in self._read():
                if cancelled.is_set():
                    return
            step = pattern.next_step(sampler.pick(self._edited(edit)))
            self._transcript.extend(step[None], self.decoder.position)
            if frame := pattern.finished_frame():
                count = 0 if frame[0] in stops else count - 1
                yield frame if self._codebooks > 1 else frame[0]

    def _edited(self, edit: Edit | None) -> Array:
        logits = self.outputs[0]
        if edit:
            copy = logits.copy()
            result = edit(copy)
            logits = copy if result is None else np.asarray(result)
            if logits.shape != copy.shape:
                raise HoplineError(
                    f"`edit` returned shape {logits.shape}.\nReturn {copy.shape}, or None."
                )
        return logits.reshape(self._codebooks, -1)

    def _read(self) -> Iterator[list[Array]]:
        """Reads all that the cache lacks. Gives the outputs of each hop, until the next one."""
        self._require_room(self.length)
        if not self.outputs:  # the next pick needs the last token's logits, so that is read again
            self.decoder.rewind(self.length - 1)
        unread = self._transcript.since(self.decoder.position)
        self._require_known(unread, RunError)
        if len(unread):
            self.outputs = []
        for logits, *further in self.decoder.read(unread):
            rows = (self._codebooks, -1) if self._codebooks > 1 else (-1,)
            outputs = [logits.reshape(len(logits), *rows), *further]
            if self.decoder.position == self.length:
                self.outputs = [y[-1].copy() for y in outputs]
            yield outputs

    def feed(self, tokens: Any) -> list[Array]:
        """Appends these tokens, and gives their logits and further outputs, with time first."""
        steps = self._checked(tokens)
        if not len(steps):
            raise HoplineError("there are no tokens to feed.\nGive at least one.")
        self._require_room(self.length + len(steps))
        self.set_context()
        self._extend(steps)
        hops = [[y.copy() for y in outputs] for outputs in self._read()]
        return [np.concatenate(column)[-len(steps) :] for column in zip(*hops, strict=True)]

    def _extend(self, steps: Array) -> None:
        self._transcript.extend(steps, self.decoder.position)
        self._pattern, self._cancelled = None, threading.Event()

    def rewind(self, length: int) -> None:
        """Keeps only the first `length` steps of the sequence."""
        require_whole("the length to rewind to", length, 0, self.length)
        if length < self.length:
            self._transcript.require_kept(length)
            self.outputs = []
            self.decoder.rewind(length)
            self._transcript.cut(length)
        self._pattern, self._cancelled = None, threading.Event()

    def reset(self) -> None:
        """Forgets the sequence, and keeps the context."""
        self.rewind(0)

    def cancel(self) -> None:
        """Ends the present generation before its next token, or between two hops of its prompt."""
        self._cancelled.set()

    def set_context(self, **tensors: Any) -> None:
        """Changes static inputs. The sequence stays, and is read again if they differ."""
        ports = self.decoder.programs.context
        if unknown := tensors.keys() - ports.keys():
            name = min(unknown)
            raise HoplineError(f"the context has no {name!r}.\n{suggest(name, ports)}")
        if not self._has_context and (missing := ports.keys() - tensors.keys()):
            raise HoplineError(f"the context lacks {sorted(missing)}.\nPass it to set_context.")
        if not tensors:
            return
        present = iter(old := self.decoder.context)
        new = []
        for name, each in ports.items():
            kept = [next(present) for _ in each]
            new += _fitted(name, tensors[name], each) if name in tensors else kept
        if not self._has_context or not all(map(np.array_equal, new, old)):
            self._has_context, self._cancelled = False, threading.Event()
            self.decoder.set_context(new)
            self._has_context = True

    def copy(self) -> Generator:
        """Another generator with this context and no sequence. They share code and weights."""
        other = Generator(self.decoder.copy(), self._delays, self._pad, self._stop)
        if self._has_context:
            views = iter(self.decoder.context)
            ports = self.decoder.programs.context
            other.set_context(**{name: [next(views) for _ in ports[name]] for name in ports})
        return other

    def _checked(self, tokens: Any) -> Array:
        """A caller's tokens as (steps, codebooks), if the model has them all."""
        ids = _ids(tokens, "the tokens")
        if self._codebooks == 1 and (ids.ndim == 1 or (ids.ndim == 2 and len(ids) == 1)):
            ids = ids.reshape(-1, 1)  # a tokeniser gives a batch of one
        elif not ids.size:
            ids = ids.reshape(0, self._codebooks)
        elif self._codebooks == 1 or ids.shape[1:] != (self._codebooks,):
            each = f"{self._codebooks} ids" if self._codebooks > 1 else "one id"
            raise HoplineError(
                f"the tokens have shape {ids.shape}.\nGive one sequence, with {each} for each step."
            )
        self._require_known(ids, HoplineError)
        return ids

    def _require_known(self, steps: Array, error: type[HoplineError]) -> None:
        if (unknown := (steps < 0) | (steps >= self._vocabulary)).any():
            step, codebook = np.argwhere(unknown)[0]
            raise error(
                f"the model has no token {steps[step, codebook]}.\n"
                f"Its ids run from 0 to {self._vocabulary[codebook] - 1}."
            )

    def _require_room(self, length: int) -> None:
        programs = self.decoder.programs
        if programs.limit is None or length <= programs.limit:
            return
        if programs.limit == programs.max_context and not programs.sinks:
            raise RunError(
                f"the model would have to read {length} tokens, but max_context is "
                f"{programs.limit}.\nRaise max_context, or pass sinks=4 to forget old tokens."
            )
        raise RunError(
            f"the model would have to read {length} tokens, but its positions end at "
            f"{programs.limit}.\nStart anew with a shorter prompt."
        )


def _as_array(x: Any) -> Array:
    """Takes torch's tensors too, on any device and in any precision."""
    if hasattr(x, "detach"):
        x = x.detach().cpu()
        x = (x.float() if x.is_floating_point() and x.element_size() < 4 else x).numpy()
    return np.asarray(x)


def _ids(tokens: Any, name: str) -> Array:
    try:
        ids = _as_array(list(tokens) if isinstance(tokens, set | frozenset) else tokens)
    except ValueError:
        raise HoplineError(f"{name} have rows of different lengths.\nGive one sequence.") from None
    if ids.size and ids.dtype.kind not in "iu":
        raise HoplineError(
            f"{name} must be whole numbers.\nGive the ids that the model's tokeniser makes."
        )
    return ids.astype(np.int64)


def _leaves(tree: Any) -> list[Any]:
    if isinstance(tree, Mapping | list | tuple):
        branches = tree.values() if isinstance(tree, Mapping) else tree
        return [leaf for branch in branches for leaf in _leaves(branch)]
    return [tree]


def _fitted(name: str, tree: Any, ports: Sequence[Port]) -> list[Array]:
    arrays = [_as_array(leaf) for leaf in _leaves(tree)]
    given, wanted = (", ".join(str(x.shape) for x in each[:8]) for each in (arrays, ports))
    if [x.shape for x in arrays] != [port.shape for port in ports]:
        raise HoplineError(
            f"the context's {name!r} has shape {given}, but was compiled for {wanted}.\n"
            "Pad it to that shape, and mask the padding with another tensor of the context."
        )
    for array, port in zip(arrays, ports, strict=True):
        if not np.can_cast(array.dtype, port.dtype, "same_kind"):
            raise HoplineError(
                f"the context's {name!r} is {array.dtype}.\nGive {port.dtype}, as in the example."
            )
    return [x.astype(port.dtype, copy=False) for x, port in zip(arrays, ports, strict=True)]
