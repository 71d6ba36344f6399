"""The stage that changes a signal's rate."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from fractions import Fraction
from typing import cast

import numpy as np

from hopline.backends import choice
from hopline.backends.executor import Executor
from hopline.engine.batched_stage import BatchedStage
from hopline.engine.failures import node_failure
from hopline.errors import HoplineError
from hopline.graph.roles import ChangesRate
from hopline.plan.bound import BoundNode
from hopline.program.program import Program
from hopline.program.value import Array
from hopline.runtime import replay
from hopline.runtime.guard import Guard
from hopline.runtime.queue_bank import Block
from hopline.runtime.resampler import Resampler
from hopline.runtime.saved_state import named_under
from hopline.sinc import block_program

# Lengths in seconds. A step computes its whole block, however little of that is due.
_SHORT_BLOCK, _LONGEST_HOP, _LONG_BLOCK = Fraction(1, 50), Fraction(2, 25), Fraction(4, 25)


class ResampleStage(BatchedStage):
    """Steps a `Resampler`, for all slots as one batch."""

    def __init__(self, bound: BoundNode, backend: str, slots: int, hop: Fraction) -> None:
        """`hop` is the engine's, in seconds."""
        self._bound, self.name = bound, bound.name
        self.inputs, self.outputs = list(bound.sources.values()), bound.edges
        node, (spec,) = cast(ChangesRate, bound.node), bound.source_specs
        change = node.rate_change(bound.inputs)
        self._executors = []
        with bound.blamed():
            for seconds in _block_seconds(backend, slots, hop):
                count = math.ceil(Fraction(math.ceil(seconds * spec.rate) * change.up, change.down))
                program = block_program(change, spec.channels, count)
                self._executors.append(_verified_start(backend, program, slots, change.up))
        guard = Guard(f"node '{self.name}'", [spec.kind == "audio"])
        self._resampler = Resampler(change, node.padding(bound.inputs), self._executors, guard)
        self.slots, self.banks = self._resampler.slots, [self._resampler.bank]
        self.takes_blocks = self._resampler.bank.takes_blocks

    @property
    def executors(self) -> list[Executor]:
        return self._executors

    def start(self, slot: int) -> None:
        self._resampler.start(slot)

    def stop(self, slot: int) -> None:
        self.slots.pop(slot, None)

    def finish(self, slot: int) -> None:
        self._resampler.finish(slot)

    def run(self, slots: Iterable[int]) -> None:
        try:
            self._resampler.run(slots)
        except Exception as error:
            raise self._failure(error)  # noqa: B904

    def ready(self, slots: Array) -> Array:
        return self._resampler.ready(slots)

    def step(self, slots: Array) -> Iterator[list[Block]]:
        try:
            yield [self._resampler.step_block(slots)]
        except Exception as error:
            raise self._failure(error)  # noqa: B904

    def _failure(self, error: Exception) -> HoplineError:
        return error if isinstance(error, HoplineError) else node_failure(self._bound, error)

    # Saved state has the form of a host node's, in which input may still wait before the node.

    def snapshot(self, slot: int, strict: bool) -> dict[str, Array]:
        saved = {f"node/{name}": x for name, x in self._resampler.snapshot(slot).items()}
        return saved | {"input/0": self.slots[slot].inputs[0].peek(0)}

    def restore(self, slot: int, saved: Mapping[str, Array]) -> None:
        self._resampler.restore(slot, named_under("node/", saved))
        self.slots[slot].inputs[0].put(saved["input/0"])

    def from_version_1(
        self, old: Mapping[str, Array], now: Mapping[str, Array]
    ) -> dict[str, Array]:
        return dict(old)


def _block_seconds(backend: str, slots: int, hop: Fraction) -> list[Fraction]:
    """A block holds a whole hop where steps are dear. A lone stream may also bring a whole file."""
    for_a_hop = min(max(hop, _SHORT_BLOCK), _LONGEST_HOP)
    if slots > 1:
        return [for_a_hop]
    return [_LONG_BLOCK, _SHORT_BLOCK if backend == "native" else for_a_hop]


def _verified_start(backend: str, program: Program, slots: int, phases: int) -> Executor:
    """As with a region, no GPU is trusted until it has given the right output."""
    executor = choice.start(backend, program, slots)
    if backend == "native":
        return executor
    noise = np.random.default_rng(0).standard_normal(program.inputs["steps"].shape)
    outputs = []
    for each in (executor, choice.start("native", program)):
        each.inputs["steps"][-1], each.inputs["phase"][-1] = noise, phases // 2
        each.step()
        outputs.append([replay.by_step(each.outputs[0][-1], -1)])
    if problem := replay.mismatch(*outputs):
        raise HoplineError(f"on {backend} it {problem}.\nUse the native backend.")
    return executor
