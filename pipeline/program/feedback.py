"""Calls one hop of a network several times, against state that only its last call moves on."""

from __future__ import annotations

from collections.abc import Sequence

from hopline.program import ops
from hopline.program.operations import History
from hopline.program.substitution import substituted
from hopline.program.value import Value, in_order


class Feedback:
    """The values from some placeholders to their results, as a function that can be called again.

    A History both reads the past and adds to it. Here those must be apart, so each one that depends
    on the placeholders becomes plain state.
    """

    def __init__(self, placeholders: Sequence[Value], results: Sequence[Value]) -> None:
        self._placeholders, self._results = placeholders, results
        self._pasts: dict[Value, Value] = {}
        self.hops_remembered = 1
        """How many hops its longest history holds."""

    def tried(self, inputs: Sequence[Value]) -> list[Value]:
        """The results for these inputs, which leave no trace in the state."""
        return self._called(self._results, inputs)

    def keep(self, inputs: Sequence[Value], updates: dict[Value, Value]) -> None:
        """Changes `updates`, so that the state goes on from these inputs."""
        everything = in_order([*self._results, *updates.values()])
        histories = {x: x.op for x in everything if isinstance(x.op, History)}
        called = self._called([*histories, *updates.values()], inputs)
        updates.update(zip(list(updates), called[len(histories) :], strict=True))
        for (old, op), steps in zip(histories.items(), called, strict=False):
            if old in self._pasts:
                fresh = steps.shape[op.axis] - op.steps
                updates[self._pasts[old]] = ops.narrow(steps, op.axis, fresh, op.steps)
                self.hops_remembered = max(self.hops_remembered, -(-op.steps // fresh))

    def _called(self, roots: Sequence[Value], inputs: Sequence[Value]) -> list[Value]:
        given = dict(zip(self._placeholders, inputs, strict=True))
        return substituted(roots, given, self._after_its_past)

    def _after_its_past(self, history: Value, steps: Value) -> Value:
        assert isinstance(history.op, History)
        if history not in self._pasts:
            shape = ops.resized(history.shape, history.op.axis, history.op.steps)
            self._pasts[history] = ops.placeholder("state", history.name, shape, history.dtype)
        return ops.concat([self._pasts[history], steps], history.op.axis)
