"""What a feed has to know of a graph that takes text."""

from __future__ import annotations

from hopline.engine.engine import Engine
from hopline.engine.speaking_stage import SpeakingStage
from hopline.errors import HoplineError
from hopline.text import MOST_WAITING_CHARACTERS


class Speaking:
    """The text that waits in one slot, and the sound that has been made of it."""

    def __init__(self, engine: Engine, slot: int) -> None:
        plan, self._slot = engine.plan, slot
        self._stages = [stage for stage in engine.stages if isinstance(stage, SpeakingStage)]
        self._queues = [
            queue
            for stage in engine.stages
            for edge, queue in zip(stage.inputs, stage.slots[slot].inputs, strict=True)
            if plan.spec(edge).kind == "text"
        ]
        self._made = {name: engine.duration(slot, edge) for name, edge in plan.clocks.items()}
        self._held_seconds = float(plan.latency.wait)

    @property
    def steps_made(self) -> dict[str, int]:
        """How many steps have been made on each of the plan's `clocks`."""
        return {name: duration.steps for name, duration in self._made.items()}

    @property
    def has_more(self) -> bool:
        return any(self._queues) or any(x.node(self._slot).has_more for x in self._stages)

    def require_room(self, characters: int) -> None:
        waiting = max(map(len, self._queues))
        waiting += max((x.node(self._slot).waiting_characters for x in self._stages), default=0)
        if characters and waiting + characters > MOST_WAITING_CHARACTERS:
            raise HoplineError(
                f"{waiting + characters:,} characters would wait to be spoken, and "
                f"{MOST_WAITING_CHARACTERS:,} may.\n"
                "Give the text in parts, and take the speech of each before the next."
            )

    def cancel(self) -> None:
        for queue in self._queues:
            queue.take()
        for stage in self._stages:
            # Later nodes hold some sound back. Silence pushes the whole fade through them.
            stage.cancel(self._slot, self._held_seconds)
