"""Reads from Python's stack where in a model each call is made."""

from __future__ import annotations

import copy
import dis
import itertools
import os
import traceback
from collections import Counter
from collections.abc import Container, Mapping
from pathlib import Path
from types import CodeType, FrameType
from typing import NamedTuple

import torch

from hopline import primitives
from hopline.compiler.tracing.calls import Site
from hopline.compiler.tracing.loops.thresholds import thresholds_in

_LIBRARIES = (
    f"{Path(torch.__file__).parent}{os.sep}",
    str(Path(__file__).parents[1]),
    primitives.__file__,
    copy.__file__,
)
_VISITS_OF_A_LOOP = 5  # a site that is visited this often may be in a loop over time
_CACHE, _PRECALL = dis.opmap["CACHE"], dis.opmap.get("PRECALL")


def is_in_library(filename: str) -> bool:
    """Whether this is torch's code or the compiler's, and so not the place to show a user."""
    return filename.startswith(_LIBRARIES)


class _Position(NamedTuple):
    """All that we need of a frame that stands at one instruction of one function."""

    code: CodeType  # held so that no other code can get its id
    key: int | None
    """None in the tracer's own files, whose frames differ between equal calls."""
    line: str
    """As "file:number". Empty in a library."""
    runs_module: bool


class CallSites:
    """Finds the `Site` of each call in one run of a model, which began in the frame `root`."""

    def __init__(
        self, root: FrameType, module_paths: Mapping[int, str], tracer_files: Container[str]
    ) -> None:
        self._root = root
        self._module_paths = module_paths  # by the modules' ids
        self._tracer_files = tracer_files
        # Hashing a function's code and finding its line are slow, and most frames recur.
        self._positions: dict[tuple[int, int], _Position] = {}
        self._visits = Counter[int]()
        self._searched: set[object] = set()  # for thresholds
        self.thresholds: set[int] = set()
        """The numbers that the model's loops compare with: see loops/thresholds.py."""

    def of(self, name: str, innermost: FrameType) -> Site:
        """Walks up the stack, to the nearest line of the user's and the nearest module."""
        source, module = "", None
        stack, has_left_network = [], False
        frame: FrameType | None = innermost
        while frame and frame is not self._root:
            place = id(frame.f_code), frame.f_lasti
            if place not in self._positions:
                self._positions[place] = self._position_of(frame)
            code, key, line, runs_module = self._positions[place]
            has_left_network = has_left_network or code is primitives.call_network.__code__
            if key is not None and not has_left_network:
                stack.append(key)
            source = source or line
            if runs_module and module is None:
                module = self._module_paths.get(id(frame.f_locals["self"]))
            frame = frame.f_back
        if module:
            source = f"{source} (layer '{module}')" if source else f"layer '{module}'"
        site = Site(source or "the model", module or "", hash((name, module, *stack)))
        self._visits[site.key] += 1
        if self._visits[site.key] == _VISITS_OF_A_LOOP:
            self.thresholds |= thresholds_in(self._model_frames(innermost), self._searched)
        return site

    def _position_of(self, frame: FrameType) -> _Position:
        code, file = frame.f_code, frame.f_code.co_filename
        key = None if file in self._tracer_files else hash((code, _instruction(frame)))
        line = "" if is_in_library(file) else f"{file}:{frame.f_lineno}"
        return _Position(code, key, line, code.co_name == "_call_impl")

    def _model_frames(self, innermost: FrameType) -> list[FrameType]:
        """Outermost first."""
        frames = (frame for frame, _ in traceback.walk_stack(innermost))
        inside = itertools.takewhile(lambda frame: frame is not self._root, frames)
        return [frame for frame in inside if not is_in_library(frame.f_code.co_filename)][::-1]


def _instruction(frame: FrameType) -> int:
    """The offset at which a frame stands, however often its code has run.

    Python speeds up code that runs often. It may then stand in the cache that follows an
    instruction, and 3.11 may make a call one instruction early, in PRECALL.
    """
    code, offset = frame.f_code.co_code, frame.f_lasti
    while code[offset] == _CACHE:
        offset -= 2
    return offset + 4 if code[offset] == _PRECALL else offset
