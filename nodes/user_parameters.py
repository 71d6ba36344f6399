"""The parameters of the nodes that run a user's own module, and the loading of that module."""

from __future__ import annotations

import copy
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator, Field, ValidationInfo, WithJsonSchema

from hopline.errors import HoplineError
from hopline.graph.node import (
    Specs,
    TensorNode,
    locate,
)
from hopline.graph.registry import load_object
from hopline.graph.spec import Spec
from hopline.plan.bound import MOST_STATE_BYTES
from hopline.units import Rate

if TYPE_CHECKING:
    from torch import nn


def names_a_file(reference: str) -> bool:
    """Whether this is a saved model, and not the name of something in Python code."""
    where, _, name = reference.rpartition(":")
    is_in_code = bool(where) and name.replace(".", "_").isidentifier()
    return not is_in_code and Path(reference).suffix not in ("", ".py")


def _module_or_name(module: Any, info: ValidationInfo) -> str | Path | nn.Module:
    if isinstance(module, Path) or (isinstance(module, str) and names_a_file(module)):
        return locate(module, info)
    if isinstance(module, str):
        where, _, name = module.rpartition(":")
        return f"{locate(where, info)}:{name}" if where.endswith(".py") else module
    from torch import nn

    if not isinstance(module, nn.Module):
        raise ValueError(
            "write net.py:Net or package.module:Net, name a file, or give an nn.Module"
        )
    return module


def checked_layout(letters: str) -> str:
    letters = letters.upper()
    is_video = bool(set(letters) & set("HW"))
    if is_video or letters == "BC":  # a model of single pictures takes time as its batch
        known, has_time = "BCTHW", "T" in letters or "B" in letters
    else:
        known, has_time = "BCFT", "T" in letters
    if not has_time or len(set(letters)) < len(letters) or set(letters) - set(known):
        raise ValueError(
            "use T for time, with any of B (batch), C (channels) and F (bins), or H and W for "
            "video. out_layout may also have S (sources)"
        )
    return letters


def _checked_out_layout(letters: str) -> str:
    checked_layout(letters.upper().replace("S", "", 1))
    return letters.upper()


def _checked_sources(names: list[str]) -> list[str]:
    is_plain = all(re.fullmatch(r"[\w-]+", name) for name in names)
    if not is_plain or len({*names, "out"}) <= len(names):
        raise ValueError("give each a name of its own, of letters, digits, _ and -, and not `out`")
    return names


def _checked_state(state: Any) -> list[Any]:
    """As a list with a shape or a tensor for each of the model's states."""

    def is_one(piece: Any) -> bool:
        if not isinstance(piece, list | tuple):
            return hasattr(piece, "shape")
        is_shape = all(type(size) is int and size > 0 for size in piece)
        return bool(piece) and is_shape and 4 * math.prod(piece) <= MOST_STATE_BYTES

    pieces = [state] if is_one(state) else state
    if not isinstance(pieces, list | tuple) or not pieces or not all(map(is_one, pieces)):
        raise ValueError("give a shape such as [1, 1, 64], or a list of shapes, each under 1 GiB")
    return list(pieces)


ModuleOrName = Annotated[Any, AfterValidator(_module_or_name), WithJsonSchema({"type": "string"})]
State = Annotated[Any, AfterValidator(_checked_state), WithJsonSchema({"type": "array"})]
Layout = Annotated[str, AfterValidator(checked_layout)]
OutLayout = Annotated[str, AfterValidator(_checked_out_layout)]
SourceNames = Annotated[list[str], AfterValidator(_checked_sources)]
Channels = Annotated[int, Field(ge=1)]
# One for all inputs, or a list with one for each.
Layouts = Layout | list[Layout]
ChannelCounts = Channels | list[Channels]
Rates = Rate | list[Rate | None] | None


def load_model(
    reference: str | Path | nn.Module, args: Mapping[str, Any], weights: Path | None
) -> nn.Module:
    """Ready for inference. `reference` is a module or its file, or names one or what makes one."""
    from torch import nn

    from hopline.compiler import importers
    from hopline.models.user.weights import for_inference, load_weights

    if isinstance(reference, Path):
        if args or weights:
            raise HoplineError(
                f"{reference} is a whole model, so it takes no args or weights.\nRemove them."
            )
        return importers.load_model(reference)
    found = load_object(reference) if isinstance(reference, str) else reference
    try:
        model = found if isinstance(found, nn.Module) else found(**args)
    except Exception as error:
        raise HoplineError(
            f"making {reference} failed: {type(error).__name__}: {error}\nCheck its args."
        ) from error
    if not isinstance(model, nn.Module):
        raise HoplineError(
            f"{reference} gives a {type(model).__name__}.\nIt must give an nn.Module."
        )
    if weights is not None:
        if model is found:  # other nodes may name the same object, with other weights
            model = copy.deepcopy(model)
        load_weights(model, weights)
    return for_inference(importers.as_module(model))


def is_picture(spec: Spec) -> bool:
    """Video, or features that keep its height and width."""
    return len(spec.shape) == 3


def for_each_input(inputs: Specs, parameter: str, value: Any) -> list[Any]:
    """A parameter's value for each input. A single value holds for them all."""
    if not isinstance(value, list):
        return [value] * len(inputs)
    if len(value) != len(inputs):
        raise HoplineError(
            f"it has {len(inputs)} input(s), but {parameter} lists {len(value)}.\n"
            "Give one for each."
        )
    return value


class TakesCompilerOptions(TensorNode):
    """The options of `streamify` that a node can set for its own module."""

    max_context: Annotated[int, Field(ge=1, le=2**20)] | None = None
    """The steps that unbounded causal attention keeps."""
    sinks: Annotated[int, Field(ge=0, le=2**20)] = 0
    """The first steps that such attention keeps as well."""
    running_stats: bool = False
    """Replace statistics of the whole signal with those of the signal so far."""
    probe_steps: Annotated[int, Field(ge=1, le=2**24)] | None = None
    """Trace at this length too, to reach past a long attention window."""

    def compiler_options(self) -> dict[str, Any]:
        names = ("max_context", "sinks", "running_stats", "probe_steps")
        return {name: getattr(self, name) for name in names if getattr(self, name)}
