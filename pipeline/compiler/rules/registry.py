"""The table of rules. A rule maps one operation's input signals to its output signals."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Rule:
    """How one operation streams, and what the lowering may leave to it.

    `lower(op, first_argument, **others)` gets those arguments of the ATen schema that it names.
    """

    lower: Callable[..., Any]
    parameters: tuple[str, ...]
    linear: bool
    """Complex arguments can go through it part by part."""
    varying: bool
    """It takes arguments that depend on the input's length."""
    frames: bool
    """It reads windows of steps, and so fills in replicated or mirrored padding by itself."""
    moves: bool
    """It only rearranges axes, and so can leave mirrored padding to a later rule."""

    def __call__(self, op: Any, args: dict[str, Any]) -> Any:
        first, *rest = args
        return self.lower(op, args[first], **{k: args[k] for k in rest if k in self.parameters})


RULES: dict[str, Rule] = {}
COMPLEX_RULES: dict[str, Rule] = {}


def rule(
    *names: str,
    linear: bool = False,
    varying: bool = False,
    frames: bool = False,
    moves: bool = False,
    table: dict[str, Rule] = RULES,
) -> Callable[[Function], Function]:
    """Registers a function as the rule for these ATen operations. `Rule` explains the flags."""

    def register(lower: Function) -> Function:
        parameters = tuple(inspect.signature(lower).parameters)[2:]
        table.update(dict.fromkeys(names, Rule(lower, parameters, linear, varying, frames, moves)))
        return lower

    return register


def real_and_complex_rule(*names: str) -> Callable[[Function], Function]:
    """For a rule that takes `Complex` arguments as well as real ones."""
    return lambda lower: rule(*names)(rule(*names, table=COMPLEX_RULES)(lower))
