"""Reads tokens into a model's cache, many at a time or one by one, and rewinds that cache."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

from hopline import cache, progress
from hopline.backends import choice, precision, verified
from hopline.backends.executor import Executor
from hopline.errors import Blocker, NotStreamable
from hopline.program.decoding import DecoderPrograms
from hopline.program.program import COUNTER
from hopline.program.streaming import StreamingProgram, input_name
from hopline.program.value import Array
from hopline.runtime import replay

_WORTH_A_LONG_HOP = 1 / 4  # of its tokens. Fewer are read sooner one by one
_CHECKED_SINGLY = 3  # tokens at each end of the example. Those between are read as a prompt


class _Form:
    """The model at one hop, with views of its buffers that have time first."""

    def __init__(self, streaming: StreamingProgram, executor: Executor) -> None:
        self.executor, self.hop, self.preroll = executor, streaming.hop, streaming.preroll
        tokens, port = executor.inputs[input_name(0)], streaming.inputs[0]
        self.tokens = np.moveaxis(tokens[0], port.axis or 0, 0)
        self.outputs = [
            np.moveaxis(buffer[0], port.axis or 0, 0)
            for buffer, port in zip(executor.outputs, streaming.outputs, strict=True)
        ]
        for name, value in streaming.steady_inputs.items():
            executor.inputs[name][:] = value

    def step(self, tokens: Array) -> None:
        """If they are fewer than a hop, zeros follow them."""
        self.tokens[: len(tokens)] = tokens.reshape(len(tokens), *self.tokens.shape[1:])
        self.tokens[len(tokens) :] = 0
        self.executor.step()

    def restart(self) -> None:
        self.executor.reset(0)
        self.tokens[:] = 0
        for _ in range(self.preroll):
            self.executor.step()


class Decoder:
    """One sequence's cache, which moves between the executors of the two hops as it is needed.

    Tokens are arrays of (steps, codebooks). The caller keeps them within the model's limits.
    """

    def __init__(
        self, programs: DecoderPrograms, backend: str, step: Executor | None = None
    ) -> None:
        """Use `start`, which also checks it. `step` is the executor for one token, if it exists."""
        self.programs, self.backend = programs, backend
        self.notes = list(programs.notes)
        """What the user should be told."""
        self.position = 0
        """How many tokens it has read."""
        prompt, static = programs.prompt, programs.static
        self._step = _Form(programs.step, step or choice.start(backend, programs.step.program))
        self._prompt = prompt and _Form(prompt, choice.start(backend, prompt.program))
        self._static = static and choice.start(backend, static)
        self._holder: _Form | None = None  # of the cache
        self._stepped = 0  # the holder's own position, which counts padding and rewound tokens too
        self._tokens = np.zeros((programs.reach, len(programs.vocabulary)), np.int64)

    @classmethod
    def start(cls, programs: DecoderPrograms, backend: str = "auto", threads: int = 1) -> Self:
        """A decoder on a backend that has given the offline model's outputs on this machine."""
        started = []

        def verify(name: str, step: Executor) -> None:
            decoder, full = cls(programs, name, step), precision.without_low_precision(name)

            def compare() -> None:
                (decoder if full == name else cls(programs, full)).require_example()

            verified.once(programs.step.program, full, 1, compare)
            if full != name:
                decoder.notes.append(decoder.precision_note())
            started.append(decoder)

        beside = [x for x in (programs.prompt and programs.prompt.program, programs.static) if x]
        chosen = choice.choose(backend, programs.step, beside=beside)
        chosen, _ = choice.start_chosen(chosen, programs.step.program, 1, verify)
        decoder = started[-1]  # an earlier one was on a GPU that failed
        if chosen.is_fallback:
            decoder.notes.append(chosen.fallback_note)
        decoder.use_threads(threads)
        return decoder

    def copy(self) -> Decoder:
        """With a cache and a context of its own, both empty."""
        other = Decoder(self.programs, self.backend)
        other.use_threads(self._step.executor.threads)
        return other

    def use_threads(self, threads: int) -> None:
        for executor in self.executors:
            executor.threads = threads

    @property
    def _forms(self) -> list[_Form]:
        return [form for form in (self._step, self._prompt) if form]

    @property
    def executors(self) -> list[Executor]:
        return [x for x in (*(form.executor for form in self._forms), self._static) if x]

    @property
    def context(self) -> list[Array]:
        """Views of the tensors that it was last given."""
        inputs = (self._static or self._step.executor).inputs
        count = sum(map(len, self.programs.context.values()))
        return [inputs[input_name(index)][0, ...] for index in range(1, count + 1)]

    def set_context(self, arrays: Sequence[Array]) -> None:
        """Computes all that depends only on these, and empties the cache."""
        self.rewind(0)
        for view, array in zip(self.context, arrays, strict=True):
            view[...] = array
        handed, readers = self.context, self._forms[1:]
        if self._static:
            self._static.step()
            handed, readers = [y[0] for y in self._static.outputs], self._forms
        for form in readers:
            for index, array in enumerate(handed, 1):
                form.executor.inputs[input_name(index)][0] = array

    @property
    def _can_rewind(self) -> bool:
        return self._stepped <= self.programs.reach

    def rewind(self, position: int) -> None:
        """Goes back to this position. If the cache has forgotten too much, that is to the start."""
        if position < self.position:
            self.position = position if self._can_rewind else 0
        if not self.position:
            self._holder, self._stepped = None, 0

    def read(self, tokens: Array) -> Iterator[list[Array]]:
        """After each hop, the outputs for its tokens. They have time first, and are not copies.

        The caller may stop early. `position` then says how far it has got.
        """
        while len(tokens):
            form, start = self._next_hop(len(tokens))
            again = self.position - start
            new, tokens = tokens[: form.hop - again], tokens[form.hop - again :]
            if self.position + len(new) <= len(self._tokens):
                self._tokens[self.position : self.position + len(new)] = new
            # If Ctrl-C stops it halfway, the cache counts as empty rather than as what it was.
            holder, stepped, end = self._holder, self._stepped, self.position + len(new)
            self.rewind(0)
            self._move_cache(holder, stepped, form, start)
            form.step(np.concatenate([self._tokens[start : start + again], new]) if again else new)
            self._holder, self._stepped, self.position = form, start + form.hop, end
            yield [y[again : again + len(new)] for y in form.outputs]

    def _next_hop(self, waiting: int) -> tuple[_Form, int]:
        """Which form goes next, and from where. A long hop starts only at a multiple of itself.

        While the cache can be rewound, it may thus read some tokens again, or end in padding.
        """
        if form := self._prompt:
            start = self.position - self.position % form.hop
            fits = start == self.position and waiting >= form.hop
            can_be_fitted = self._can_rewind and start + form.hop <= self.programs.reach
            if fits or (can_be_fitted and waiting > max(form.hop * _WORTH_A_LONG_HOP, 1)):
                return form, start
        return self._step, self.position

    def _move_cache(self, holder: _Form | None, stepped: int, form: _Form, position: int) -> None:
        """Gives `form` the holder's cache as it was at `position`."""
        if not position or holder is None:
            form.restart()
        elif holder is not form or stepped != position:
            state = holder.executor.read_state(0)
            if stepped != position:
                for name, (axis, each) in self.programs.histories.items():
                    steps, surplus = state[name].swapaxes(0, axis), (stepped - position) * each
                    steps[surplus:] = steps[:-surplus]
                    steps[:surplus] = 0
            state[COUNTER] = np.array(position // form.hop + form.preroll)
            form.executor.write_state(
                0, {name: state[name] for name in form.executor.program.state}
            )

    def _on_example(self, count: int) -> list[Array]:
        """Its outputs for the example's first tokens, by way of both hops."""
        example = self.programs.example
        progress.report(f"checking {count} tokens against the model")
        self.set_context(example.context)
        singly = range(1, _CHECKED_SINGLY + 1)
        cuts = sorted({cut for n in singly for cut in (n, count - n) if 0 < cut < count})
        hops = [
            [replay.thinned(replay.by_step(y, 0)) for y in outputs]
            for part in np.split(example.tokens[:count], cuts)
            for outputs in self.read(part)
        ]
        self.rewind(0)
        return [np.concatenate(column) for column in zip(*hops, strict=True)]

    def require_example(self) -> None:
        example = self.programs.example
        if problem := replay.mismatch(self._on_example(len(example.tokens)), example.outputs):
            remedy = (
                "The model may work on its tokens outside torch. "
                "If not, this is a fault in Hopline: please report it."
            )
            raise NotStreamable([Blocker("it", "the model's output", problem, remedy)])

    def precision_note(self) -> str:
        """How far a low precision moves the logits."""
        wanted, key = self.programs.example.outputs[0][:64], self.programs.step.program.key

        def measured() -> bytes:
            errors = replay.relative_errors(self._on_example(len(wanted))[0], wanted)
            return f"{errors.max():.1g}".encode()

        entry = f"logits {key} {cache.code_digest()} {self.backend}"
        error = (cache.cached(entry, measured) if key else measured()).decode()
        return f"low precision changes its logits by up to {error} of their peak, on random tokens"
