"""The stage of a node that speaks. It goes on without new input, for as long as its text lasts."""

from __future__ import annotations

from typing import cast

from hopline.engine.host_stage import HostSlotState, HostStage
from hopline.graph.roles import Speaks
from hopline.program.value import Array


class SpeakingStage(HostStage):
    """Calls its node at each run for as long as that has more to say."""

    def node(self, slot: int) -> Speaks:
        return cast(Speaks, self.slots[slot].node)

    def _ready_chunks(self, state: HostSlotState) -> list[Array]:
        (text,) = state.inputs
        return [text.take()] if text.size or self.node(state.slot).has_more else []

    def cancel(self, slot: int, silence_seconds: float) -> None:
        """The engine passes the fade on when it next runs."""
        self._deliver(self.slots[slot], self.node(slot).cancel(silence_seconds))
