"""Why a loop cannot be rolled up."""

from __future__ import annotations

from hopline.compiler.refusal import WINDOWED
from hopline.compiler.tracing.calls import Call
from hopline.errors import Blocker, NotStreamable

ALIKE = (
    "Make every turn run the same operations. For what depends on the turn's number, index a "
    "tensor made by torch.arange, and choose with torch.where."
)
WHOLE_BLOCKS = (
    "A loop's last block is shorter than the others, and is treated otherwise. Pad the signal to "
    "whole blocks before the loop, and trim the result."
)
BLOCK_BY_BLOCK = (
    "Pad the signal's end instead, so that every turn reads the same. If the model has a method "
    "for one block and its state, stream a loop that calls it on each block of x.unfold(...)."
)
COLLECT = "Keep each turn's result in a list, and stack that. F.fold adds frames that overlap."
BOUNDED = "Carry a state of a fixed size from turn to turn, and join the results after the loop."


class LoopRefused(NotStreamable):
    """A loop over time cannot stream, and longer probes would not change that."""

    def __init__(self, call: Call, reason: str, remedy: str) -> None:
        super().__init__([Blocker(call.label, call.site.source, reason, remedy)])


class Unlike(Exception):
    """A call differs from the one that the other turns make. Longer probes may show a pattern."""

    def __init__(self, call: Call, reason: str = "", remedy: str = ALIKE) -> None:
        reason = reason or "is in a loop whose turns are not alike"
        self.refusal = LoopRefused(call, reason, remedy)
        self.may_be_periodic = True


def needs_later_steps(call: Call) -> Unlike:
    reason = "is in a loop that needs later steps first, as one that runs backwards in time does"
    return Unlike(call, reason, WINDOWED)
