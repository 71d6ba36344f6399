"""Finds the numbers that a loop's code compares with, as in `if t % self.period == 0`.

No probe shows what Python does at a later turn than the probe has. These numbers tell how long a
signal must be to find out. One that has nothing to do with time only makes that check longer.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
from collections import ChainMap, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any

from torch import nn

_COMPARISONS = {"COMPARE_OP", "CONTAINS_OP"}
_ALSO_COMPARING = {"%", "%=", "//", "min", "max", "divmod"}

Line = list[dis.Instruction]


def thresholds_in(frames: Sequence[FrameType]) -> set[int]:
    """`frames` are the model's, outermost first. Only what runs inside a loop is looked at."""
    found: set[int] = set()
    is_in_loop = False
    for frame in frames:
        loops = [loop for loop in _loops(frame.f_code) if frame.f_lasti in loop]
        lines = _lines(frame.f_code)
        if loops:  # of a function's own loops, the innermost
            inner = min(loops, key=len)
            lines = [line for line in lines if line[-1].offset in inner]
        is_in_loop = is_in_loop or bool(loops)
        if is_in_loop:
            found.update(_compared(lines, ChainMap(dict(frame.f_locals), frame.f_globals), True))
    return found


@functools.lru_cache(1024)
def _loops(code: CodeType) -> list[range]:
    jumps = (each for each in dis.get_instructions(code) if "BACKWARD" in each.opname)
    return [range(jump.argval, jump.offset + 1) for jump in jumps]


@functools.lru_cache(1024)
def _lines(code: CodeType) -> list[Line]:
    lines = defaultdict(list)
    for each in dis.get_instructions(code):
        lines[each.positions and each.positions.lineno].append(each)
    return list(lines.values())


def _compared(lines: list[Line], names: Mapping[str, Any], follows_calls: bool) -> Iterator[int]:
    for line in lines:
        compares = any(e.opname in _COMPARISONS or _word(e) in _ALSO_COMPARING for e in line)
        for value in _loaded(line, names):
            if compares:
                members = value if isinstance(value, tuple | frozenset) else (value,)
                yield from (int(x) for x in members if type(x) in (int, float) and 1 < x < 2**40)
            # A helper such as `reset_if_due(t)` may not call torch at most turns.
            if follows_calls and (inspect.isfunction(value) or inspect.ismethod(value)):
                yield from _compared(_lines(value.__code__), _names_of(value), False)


def _word(instruction: dis.Instruction) -> Any:
    return instruction.argval if instruction.opname == "LOAD_GLOBAL" else instruction.argrepr


def _loaded(line: Line, names: Mapping[str, Any]) -> Iterator[Any]:
    """The values that a line names. It runs none of the model's code to find them."""
    value = None
    for each in line:
        if each.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            value = each.argval
        elif each.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            owner, value = value, inspect.getattr_static(value, each.argval, None)
            if inspect.isfunction(value) and isinstance(owner, nn.Module):
                value = value.__get__(owner)
        elif each.opname.startswith("LOAD_"):  # from Python 3.13 on, it may load two names
            *earlier, last = each.argval if isinstance(each.argval, tuple) else (each.argval,)
            yield from map(names.get, earlier)
            value = names.get(last)
        else:
            value = None
        yield value


def _names_of(function: Any) -> Mapping[str, Any]:
    code = function.__code__
    names = {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it has not been assigned yet
            names[name] = cell.cell_contents
    if inspect.ismethod(function) and code.co_argcount:
        names[code.co_varnames[0]] = function.__self__
    return ChainMap(names, function.__globals__)
