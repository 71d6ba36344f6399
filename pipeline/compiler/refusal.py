"""How a rule says that it cannot go on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

WINDOWED = "Make it causal and retrain, or run the model in a `windowed` node."
BY_POSITION = "Use torch.where, with a condition on torch.arange."
REWRITE = "Rewrite it with the operations that the manual lists."


class Refusal(Exception):
    """The operation cannot be streamed exactly. `reason` follows the operation's name.

    Make a new one for each `raise`. One that is kept would keep its traceback, and so the model.
    """

    def __init__(self, reason: str, remedy: str = REWRITE) -> None:
        super().__init__(reason, remedy)
        self.reason, self.remedy = reason, remedy


def left_torch() -> Refusal:
    return Refusal(
        "hands values to Python, where they have left torch and may steer a branch",
        "Keep the signal in tensors, and branch with torch.where.",
    )


def draws_in_a_loop() -> Refusal:
    return Refusal(
        "draws random numbers inside a loop over time",
        "Draw them for the whole signal before the loop, and read a step in each turn.",
    )


def needs_last_state() -> Refusal:
    return Refusal("uses a recurrent layer's last state, which needs the whole signal", WINDOWED)


class AfterBlocker(Exception):
    """An argument comes from a call that was already refused."""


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


class ManyTurns(Exception):
    """The model seems to loop over time, so its probes should last only a few turns."""

    def __init__(self, units_a_turn: float) -> None:
        self.units_a_turn = units_a_turn
