"""A head that reads the signal's last step, as in `classify(features[..., -1])`.

Every hop reads the latest step that has come, and runs the head on it as on a static tensor. That
is the model's answer for the signal so far. After the end, the last step is held, so the final hop
gives the offline output.
"""

from __future__ import annotations

from fractions import Fraction

from hopline.compiler import axes, origins
from hopline.compiler.clock import Clock, Time
from hopline.compiler.operation import Operation
from hopline.compiler.signal import Signal
from hopline.program import ops
from hopline.program.length import Length


def leads_to_head(op: Operation, output: int = 0) -> bool:
    """Whether nothing that runs along time is returned, or is made from this result."""
    probes = op.lowering.probes
    if not op.lowering.options.final_outputs or op.clock.window or op.call not in probes.calls:
        return False
    if any(tensor.growing for tensor in probes.ports("outputs")):
        return False
    followers = origins.followers(probes, op.call.output(output))
    return not any(call.output().growing for call in followers)


def read(x: Signal) -> Signal:
    """A static signal, with one step on the axis that was time."""
    held = axes.hold_last(x.delayed(0))
    time = held.time
    assert time is not None
    time.clock.last_steps.append(time)
    return Signal(ops.narrow(held.value, time.axis, time.steps - 1, 1))


def time_of_answers(clock: Clock, axis: int) -> Time:
    """One answer a hop, from the first in which every read has a step, until all have their last.

    One more follows, so that a flush always gives an answer.
    """
    delay = max(time.delay // time.steps for time in clock.last_steps)
    hops = (t.length.then(1, t.delay + t.steps - 1, t.steps) for t in clock.last_steps)
    length = Length.extreme("max", *hops).then(offset=1 - delay)
    return Time(clock, axis, Fraction(1, clock.hop), delay, length)
