"""Makes the calls that take another's place in a trace."""

from __future__ import annotations

from typing import Any

from hopline.compiler.tracing.calls import Call, Ref


def instead_of(call: Call, operator: Any, **args: Any) -> Call:
    """Another call, from the same place and with the same result."""
    name = operator.overloadpacket.__name__
    return Call(name, args, call.site, call.label, operator, call.outputs)


def on_the_way(step: Call, shape: tuple[int, ...]) -> Ref:
    """Gives one of several calls that take one call's place a result of its own."""
    step.outputs = [Ref(shape, step.outputs[0].dtype, call=step)]
    return step.outputs[0]
