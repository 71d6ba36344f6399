"""What the user has asked of the compiler. `streamify` describes each option."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Options:
    max_context: int | None = None
    sinks: int = 0
    running_stats: bool = False
    sliding: bool = False
    probe_steps: int | None = None
    longest: int | None = None
    """The stream may stop after this many steps, if attention sees all of them. It stays exact."""
    final_outputs: bool = False
    """Allow a head that reads the last step. A graph's edges cannot carry its one result."""
    as_version_1: bool = False
    """Keep the delay and the state that Hopline 0.1.0 gave, to go on from state that it saved."""
    as_bytes: tuple[tuple[str, int], ...] = ()
    """Each ("input", index) or ("output", index) that moves its 0..1 as 0..255."""
    by_node: Mapping[str, Options] = field(default_factory=dict)
    """Where a graph's nodes are compiled together, the options of each, by its name."""

    def of_module(self, path: str) -> Options:
        """Those that hold for an operation in the module at this path."""
        return self.by_node.get(path.partition(".")[0], self)
