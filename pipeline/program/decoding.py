"""All that is compiled for a model that generates tokens. It can be cached, and needs no torch."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from hopline.program.operations import History
from hopline.program.program import COUNTER, Program
from hopline.program.streaming import Port, StreamingProgram
from hopline.program.value import Array


@dataclass(frozen=True, eq=False)
class Example:
    """What the offline model gave for some tokens, which every backend must give too."""

    tokens: Array  # (steps, codebooks)
    context: tuple[Array, ...]
    outputs: tuple[Array, ...]  # as `replay.thinned` gives them


@dataclass(frozen=True, eq=False)
class DecoderPrograms:
    """One model at two hops, with the same state. Their first output is the logits."""

    step: StreamingProgram
    """For one token."""
    prompt: StreamingProgram | None
    """For many at once, which reads the weights only once for all of them."""
    static: Program | None
    """Makes their static inputs from the context. Without it, they take the context as it is."""
    context: dict[str, tuple[Port, ...]]
    """By the model's keyword, the tensors that it holds."""
    vocabulary: tuple[int, ...]
    """For each codebook, how many ids the model takes."""
    max_context: int
    sinks: int
    example: Example
    notes: tuple[str, ...]
    """What the user should be told."""

    @functools.cached_property
    def limit(self) -> int | None:
        """The most tokens that it can read, if its cache or its table of positions has an end."""
        return most_tokens(self.step)

    @functools.cached_property
    def histories(self) -> dict[str, tuple[int, int]]:
        """By the name of each history, its axis and how many steps a token adds to it."""
        return {
            x.name: (x.op.axis, x.args[0].shape[x.op.axis])
            for x in self.step.program.values
            if isinstance(x.op, History)
        }

    @functools.cached_property
    def reach(self) -> int:
        """For up to this many tokens, the state has forgotten nothing, and so can be rewound."""
        state = self.step.program.state
        if state.keys() - {COUNTER} != self.histories.keys():
            return 0  # a recurrence cannot be undone
        held = (state[name][0][axis] // each for name, (axis, each) in self.histories.items())
        return max(min(held, default=0) - self.step.preroll, 0)


def most_tokens(streaming: StreamingProgram) -> int | None:
    """Signals in a decoder have a whole number of steps for each token."""
    counts = [(x.steps - x.length(0)) // (x.length(1) - x.length(0)) for x in streaming.limits]
    return min(counts, default=None)
