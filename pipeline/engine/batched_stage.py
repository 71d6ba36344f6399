"""What a stage offers if it can step many slots without Python for each."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator

from hopline.backends.executor import Executor
from hopline.graph.definition import Edge
from hopline.program.value import Array
from hopline.runtime.queue_bank import Block


class BatchedStage(ABC):
    """A stage whose executor has a slot for each stream: a region or a resampler.

    Its `run` serves any slots, and moves each one's steps by itself. While many slots are ready,
    the engine calls `step` instead, which moves them as blocks. The two share all state, so the
    engine may change between them at any hop.
    """

    outputs: list[Edge]
    takes_blocks: bool
    """Whether `ready` and `step` may be called."""

    @property
    @abstractmethod
    def executors(self) -> list[Executor]: ...

    @abstractmethod
    def ready(self, slots: Array) -> Array:
        """Those that have enough input for a step. No slot may have been finished."""

    @abstractmethod
    def step(self, slots: Array) -> Iterator[list[Block]]:
        """Step each ready slot once. For each executor that this takes, a block for each output."""
