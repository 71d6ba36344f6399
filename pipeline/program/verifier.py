"""Checks that a Program is well formed, so that a mistake in a rule or a pass is named at once.

Generated code checks no bounds. A wrong shape that reached it would read the wrong memory.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from hopline.errors import HoplineError
from hopline.program.operations import (
    History,
    Input,
    Malformed,
    Parameter,
    Result,
    Scan,
    State,
    require,
)
from hopline.program.value import Value

if TYPE_CHECKING:
    from hopline.program.program import Program


class InvalidProgram(HoplineError):
    """A rule or a pass has made a Program that backends cannot run."""


def verify(program: Program) -> None:
    """Raises `InvalidProgram`, with the first value that is wrong and where it came from."""
    defined: set[Value] = set()
    _verify_values(program.values, defined)
    state_names: set[str] = set()
    for value in program.values:
        if isinstance(value.op, Input) and program.inputs.get(value.name) is not value:
            raise _invalid(value, "it must be among the Program's inputs")
        if isinstance(value.op, State) and value not in program.updates:
            raise _invalid(value, "it must have an update")
        if value.state_shape is not None:
            if value.name in state_names:
                raise _invalid(value, f"other state has the name '{value.name}' too")
            state_names.add(value.name)
    for state, update in program.updates.items():
        if (update.shape, update.dtype) != (state.shape, state.dtype):
            raise _invalid(state, f"its update must have its type, but is {update}")
    _require_defined([*program.outputs, *program.updates, *program.updates.values()], defined)


def _verify_values(values: Iterable[Value], defined: set[Value]) -> None:
    """Adds each value to `defined` once it has passed."""
    for value in values:
        try:
            _verify_value(value, defined)
        except (Malformed, ValueError, IndexError) as error:  # the last two from unfit shapes
            raise _invalid(value, str(error)) from error
        defined.add(value)


def _verify_value(value: Value, defined: set[Value]) -> None:
    op, args = value.op, value.args
    require(value not in defined, "it must be listed only once")
    require(not isinstance(op, Parameter), "it must be read only inside its scan")
    require(all(arg in defined for arg in args), "its arguments must come before it")
    require(op.arity in (None, len(args)), f"it takes {op.arity} arguments")
    reads_a_scan = any(isinstance(arg.op, Scan) for arg in args)
    require(not reads_a_scan or isinstance(op, Result), "it must read a scan through a result")
    op.check(args)
    shape, dtype = op.result(args)
    require((shape, dtype) == (value.shape, value.dtype), f"it must be {dtype}{list(shape)}")
    require(all(size >= 0 for size in shape), "its sizes must not be negative")
    if isinstance(op, Scan):
        body = op.body
        has_state = any(isinstance(inner.op, History) for inner in body.values)
        require(not has_state, "its body must keep no history")
        visible = {*args, *body.carried, *body.frames}
        _verify_values(body.values, visible)
        _require_defined([*body.updated, *body.emitted], visible)


def _require_defined(results: Iterable[Value], defined: set[Value]) -> None:
    for value in results:
        if value not in defined:
            raise _invalid(value, "it is used, but never computed")


def _invalid(value: Value, problem: str) -> InvalidProgram:
    arguments = f" of {', '.join(map(repr, value.args[:4]))}" if value.args else ""
    source = f", from {value.source}" if value.source else ""
    return InvalidProgram(
        f"the compiled Program is wrong at {value}{arguments}{source}: {problem}.\n"
        "This is a fault in Hopline: please report it."
    )
