"""Gives each step that leaves a graph its time."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from fractions import Fraction

import numpy as np

from hopline.graph.spec import Spec
from hopline.media.timeline import Timed
from hopline.plan.plan import Plan
from hopline.program.value import Array


def keeps_frame_times(plan: Plan) -> bool:
    """Whether each frame out is one frame in. If not, the graph needs its frames evenly spaced."""
    nodes = plan.nodes.values()
    rates = {x.rate for node in nodes for x in node.outputs.values() if x.kind == "video"}
    inputs = [spec for spec in plan.inputs.values() if spec.kind == "video"]
    # A node that draws events on frames matches the two by counting frames.
    draws_events = any(
        {"video", "events"} <= {x.kind for x in node.inputs.values()} for node in nodes
    )
    return len(inputs) == 1 and len(rates) == 1 and not draws_events


class Stamps:
    """One output's steps, as timed items."""

    def __init__(self, spec: Spec, start: Fraction = Fraction(0)) -> None:
        self.spec, self.next = spec, start
        self.frame_times = deque[Fraction]()
        """Those of the frames that have gone in, where the output's are to be the same."""

    def up_to(self, seconds: Fraction, steps: Array) -> Array:
        return steps[..., : max(math.ceil((seconds - self.next) * self.spec.rate - 1e-3), 0)]

    def __call__(self, steps: Array) -> Iterator[Timed]:
        """An item for each frame of video, or one for all the steps of any other kind."""
        spec = self.spec
        if not steps.size:
            return
        for data in np.moveaxis(steps, -1, 0) if spec.kind == "video" else [steps]:
            seconds = self.frame_times.popleft() if self.frame_times else self.next
            self.next = seconds + (1 if spec.kind == "video" else steps.shape[-1]) / spec.rate
            yield Timed(spec.kind, data, seconds)
