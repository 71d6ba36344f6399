"""Finds how the time of a Program's steps divides among the nodes that were fused into it."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from hopline.program.sources import node_in
from hopline.program.value import Value

# The words of a stopwatch's memory. The ticks of each section follow the first.
IS_RUNNING, FIRST_SECTION = 0, 1


class Stopwatch:
    """Counts ticks for each section of a step, but only from `start` to `stop`.

    A backend adds to `memory` as it steps. Ticks may have any unit, since only their ratios count.
    """

    def __init__(self, sections: Sequence[Mapping[str, float]]) -> None:
        """For each section, the share of its work that each node has."""
        self._sections = sections
        self.memory = np.zeros(FIRST_SECTION + len(sections), np.int64)

    def start(self) -> None:
        self.memory.fill(0)
        self.memory[IS_RUNNING] = True

    def stop(self) -> dict[str, float]:
        """The ticks of each node. Empty if nothing was stepped."""
        self.memory[IS_RUNNING] = False
        by_node = defaultdict[str, float](float)
        for shares, ticks in zip(self._sections, self.memory[FIRST_SECTION:].tolist(), strict=True):
            if ticks > 0:
                for node, share in shares.items():
                    by_node[node] += share * ticks
        return by_node


class ValueStopwatch(Stopwatch):
    """For a backend that computes a Program's values one by one, in Python."""

    def __init__(self, values: Sequence[Value]) -> None:
        self._values = values
        nodes = [node_in(value.source) for value in values]
        words = {node: word for word, node in enumerate(dict.fromkeys(nodes), FIRST_SECTION)}
        self._words = [words[node] for node in nodes]
        super().__init__([{node: 1.0} for node in words])

    def values(self) -> Iterable[Value]:
        """Each is charged with the time until the next is asked for."""
        return self._timed_values() if self.memory[IS_RUNNING] else self._values

    def _timed_values(self) -> Iterator[Value]:
        for value, word in zip(self._values, self._words, strict=True):
            began = time.perf_counter_ns()
            yield value
            self.memory[word] += time.perf_counter_ns() - began
