"""Finds the numbers that a loop's code compares with, as in `if t % self.period == 0`.

No probe shows what Python does at a later turn than the probe has. These numbers tell how long a
signal must be to find out. One that has nothing to do with time only makes that check longer.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import itertools
from collections import ChainMap, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from hopline.compiler.tracing.calls import leaves

_COMPARISONS = {"COMPARE_OP", "CONTAINS_OP"}
_ALSO_COMPARING = {"%", "%=", "//", "min", "max", "divmod"}
_BOUNDING = {"<", "<=", ">", ">=", "min", "max"}
_SCALING = {"*", "/", "//"}
_MOST_MEMBERS = 64  # a longer list or dict is a table of data, and not of settings

Line = list[dis.Instruction]


def thresholds_in(frames: Sequence[FrameType], seen: set[object]) -> set[int]:
    """`frames` are the model's, outermost first. Outside a loop, only bounds are looked at.

    `seen` is kept from call to call, and holds the places that need no second look.
    """
    found: set[int] = set()
    is_in_loop = False
    for frame in frames:
        if frame.f_code not in seen:  # such as `if x.shape[-1] > self.longest`, before the loop
            seen.add(frame.f_code)
            names = ChainMap(dict(frame.f_locals), frame.f_globals)
            found.update(_compared(_bounds_outside_loops(frame.f_code), names))
        loops = [loop for loop in _loops(frame.f_code) if frame.f_lasti in loop]
        is_in_loop = is_in_loop or bool(loops)
        if not is_in_loop:
            continue
        # Of a function's own loops, the innermost.
        inner = min(loops, key=len, default=range(len(frame.f_code.co_code)))
        # Every call inside one turn comes here, and mostly with the same frames around it.
        place = frame.f_code, inner, _numbers_in(frame)
        if place in seen:
            continue
        seen.add(place)
        names = ChainMap(dict(frame.f_locals), frame.f_globals)
        lines, comparing = (
            [line for line in each(frame.f_code) if line[-1].offset in inner]
            for each in (_lines, _comparing_lines)
        )
        found.update(_compared(comparing, names), _compared_by_helpers(lines, names))
    return found


def _numbers_in(frame: FrameType) -> tuple[Any, ...]:
    """Its local numbers, and which other objects it has, tensors apart."""
    values = (value for value in frame.f_locals.values() if not isinstance(value, Tensor))
    return tuple(value if type(value) in (int, float) else id(value) for value in values)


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


@functools.lru_cache(1024)
def _comparing_lines(code: CodeType) -> list[Line]:
    return [
        line
        for line in _lines(code)
        if any(each.opname in _COMPARISONS or _word(each) in _ALSO_COMPARING for each in line)
    ]


def _bounds_outside_loops(code: CodeType) -> list[Line]:
    return [
        line
        for line in _comparing_lines(code)
        if any(_word(each) in _BOUNDING for each in line)
        and not any(line[-1].offset in loop for loop in _loops(code))
    ]


def _compared(lines: list[Line], names: Mapping[str, Any]) -> Iterator[int]:
    for line in lines:
        numbers = [*_numbers_among(_loaded(line, names)), *_scaled(line, names)]
        yield from (int(x) for x in numbers if 1 < x < 2**40)


def _scaled(line: Line, names: Mapping[str, Any]) -> Iterator[float]:
    """The turn that `t > 10 * self.rate` or `t * self.step > 10` may mean.

    Local numbers are left out, since the turn's own number and the signal's length are among them.
    """
    if any(_word(each) in _SCALING for each in line):
        local = leaves([each.argval for each in line if each.opname.startswith("LOAD_FAST")])
        hidden = {name: None for name in local if isinstance(names.get(name), int | float)}
        settings = set(_numbers_among(_loaded(line, {**names, **hidden})))
        for a, b in itertools.permutations(settings, 2):
            yield from (a * b, a / b)


def _numbers_among(values: Iterable[Any]) -> Iterator[float]:
    """The positive ones, with those in small collections, as in `t == config["period"]`."""
    for value in values:
        members = list(value.values()) if isinstance(value, dict) else value
        if not isinstance(members, tuple | frozenset):
            is_small = isinstance(members, list | set) and len(members) <= _MOST_MEMBERS
            members = members if is_small else (value,)
        yield from (x for x in members if type(x) in (int, float) and 0 < x < 2**40)


def _compared_by_helpers(lines: list[Line], names: Mapping[str, Any]) -> Iterator[int]:
    """A helper such as `reset_if_due(t)` may not call torch at most turns."""
    loaded = (value for line in lines for value in _loaded(line, names))
    for helper in {value for value in loaded if type(value) in (FunctionType, MethodType)}:
        yield from _compared(_comparing_lines(helper.__code__), _names_of(helper))


def _word(instruction: dis.Instruction) -> Any:
    is_named = instruction.opname in ("LOAD_GLOBAL", "COMPARE_OP")
    return instruction.argval if is_named else instruction.argrepr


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
