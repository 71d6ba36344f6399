"""How a rule says that it cannot go on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

WINDOWED = "Make it causal and retrain, or run the model in a `windowed` node."
BY_POSITION = "Use torch.where, with a condition on torch.arange."
REWRITE = "Rewrite it with the operations that the manual lists."


class Refusal(Exception):
    """The operation cannot be streamed exactly. `reason` follows the operation's name."""

    def __init__(self, reason: str, remedy: str = REWRITE) -> None:
        self.reason, self.remedy = reason, remedy


class FixedPlace(Refusal):
    """The operation treats the steps before some fixed position otherwise than those after it."""


class Substitution(Exception):
    """The operation streams once `replacement` stands in for it. `note` tells the user."""

    def __init__(self, replacement: Callable[..., Any], note: str) -> None:
        self.replacement, self.note = replacement, note


class NeedsLargerHop(Exception):
    """A stride does not divide the hop. Lowering starts again, with `factor` times the hop."""

    def __init__(self, factor: int) -> None:
        self.factor = factor


class NeedsLongerProbes(Exception):
    """The probes are too short to show which axis is time."""
