"""Finds the tensors that a graph reads in whatever a user's module returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from hopline.errors import HoplineError, suggest
from hopline.model_results import picked


@dataclass(frozen=True)
class Results:
    """How a module's results are named and laid out. The `torch` node describes each setting."""

    usual_layout: str
    layouts: Mapping[int | str, str]
    """For the results that do not have the usual one."""
    output: int | str
    sources: Sequence[str]

    def at_port(self, result: Any, port: str) -> tuple[Tensor, str]:
        """The tensor for an output port, and its layout, which no longer has a sources axis."""
        main = _tensor_at(result, self.output)[0]
        is_source = port in self.sources or (port.isdecimal() and not self.sources)
        if port == "out":
            tensor, source = main, ""
        elif is_source and "S" in self._layout_of(result, main):
            tensor, source = main, port
        else:
            tensor, source = _tensor_at(result, port)
        layout = self._layout_of(result, tensor)
        if tensor.ndim != len(layout):
            which = "its output" if tensor is main else f"its result '{port}'"
            raise HoplineError(
                f"{which} has {tensor.ndim} axes, not those of {layout}.\nSet out_layout."
            )
        if "S" in layout:
            axis = layout.index("S")
            index = self._source_number(source, tensor.shape[axis])
            return tensor.select(axis, index), layout.replace("S", "")
        if source:
            raise HoplineError(
                f"it has no output '{port}': its model gives one tensor there.\n"
                "If an axis of that holds sources, call it S in out_layout."
            )
        if self.sources and tensor is main:
            raise HoplineError(
                f"it names sources, but {layout} has no axis for them.\nAdd S to out_layout."
            )
        return tensor, layout

    def _layout_of(self, result: Any, tensor: Tensor) -> str:
        named = ((_follow(result, str(path))[0], x) for path, x in self.layouts.items())
        return next((layout for member, layout in named if member is tensor), self.usual_layout)

    def _source_number(self, source: str, count: int) -> int:
        names = list(self.sources) or [str(number) for number in range(count)]
        if len(names) != count:
            raise HoplineError(
                f"its model gives {count} sources, but it names {len(names)}.\nName each one."
            )
        if source and source not in names:
            raise HoplineError(f"it has no source '{source}'.\n{suggest(source, names)}")
        return names.index(source) if source else 0


def _follow(result: Any, path: str) -> tuple[Any, str]:
    """Goes down a path such as `stems.1` until it meets a tensor. Also gives the path's rest."""
    while path and not isinstance(result, Tensor):
        is_one_key = isinstance(result, Mapping) and path in result
        name, _, path = (path, "", "") if is_one_key else path.partition(".")
        result = picked(result, name)
    return result, path


def _tensor_at(result: Any, path: int | str) -> tuple[Tensor, str]:
    if isinstance(result, Mapping) and isinstance(path, int):  # a place, even if keys are numbers
        result = list(result.values())
    found, rest = _follow(result, str(path))
    if not isinstance(found, Tensor):
        raise HoplineError(
            f"its result '{path}' is a {type(found).__name__}.\nName a part of it, as {path}.0."
        )
    return found, rest
