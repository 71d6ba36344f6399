"""Gives a region that is already compiled other weights for one of its nodes."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from hopline.backends import choice, precision
from hopline.backends.executor import Executor
from hopline.errors import HoplineError
from hopline.graph import registry
from hopline.graph.definition import with_parameter
from hopline.graph.node import TensorNode
from hopline.plan.bound import BoundNode
from hopline.plan.region import Region
from hopline.program.streaming import StreamingProgram
from hopline.program.value import Array
from hopline.program.weight_recipe import NeedsCompiling, Place, TracedWeights, WeightRecipe
from hopline.runtime import replay
from hopline.runtime.runner import Runner

log = logging.getLogger("hopline")
_SAME_SHAPES = "Give weights of the same shapes, or open another stream with these."


def with_weights(region: Region, node: str, path: str | Path) -> Region:
    """A region like this one, in which the node names another file. Nothing is compiled."""
    nodes = [_naming(bound, path) if bound.name == node else bound for bound in region.nodes]
    return Region(nodes, region.inputs, region.outputs, region.as_version_1)


def _naming(bound: BoundNode, path: str | Path) -> BoundNode:
    old = bound.node
    assert isinstance(old, TensorNode)
    with bound.blamed():
        if old.weights_parameter not in registry.parameters(type(old)):
            raise HoplineError("it takes no file of weights.\nName a node that does.")
        if old.holds_attributes:
            raise HoplineError(
                "it is an object that holds more than its parameters.\nAdd it by its class."
            )
    new = with_parameter(old, old.weights_parameter, str(path), bound.where)
    assert isinstance(new, TensorNode)
    with bound.blamed():
        specs = new.output_specs(bound.inputs)
        if specs not in (None, bound.outputs, *bound.outputs.values()):
            raise HoplineError(f"with {path} it would give another signal.\n{_SAME_SHAPES}")
    return replace(bound, node=new.giving(bound.outputs))


class Retraced(NamedTuple):
    """All that torch has to tell of a model with new weights. It holds only NumPy's arrays."""

    weights: TracedWeights
    records: dict[str, tuple[float, ...]]
    offline: list[Array]


Retrace: TypeAlias = Callable[[Region, tuple[int, ...], list[Array]], Retraced]
"""`retraced`, or a function that calls it in another process."""


def retraced(region: Region, lengths: tuple[int, ...], signals: list[Array]) -> Retraced:
    from hopline.plan import composite  # which imports torch

    module = composite.Composite(region.nodes, list(region.inputs), region.outputs)
    try:
        return Retraced(*composite.retrace(module, list(region.inputs.values()), lengths, signals))
    except Exception as error:  # compiling explains it, if it is a fault of the model's
        raise NeedsCompiling("the model takes other lengths with them") from error


def ready_to_run(
    region: Region,
    running: Runner,
    chosen: choice.Choice,
    retrace: Retrace,
) -> tuple[StreamingProgram, Executor]:
    """A Program and its executor that can take over from `running`, with `region`'s weights."""
    old, slots = running.streaming, running.executor.slots
    try:
        return _in_same_code(region, old, chosen, slots, retrace)
    except NeedsCompiling as reason:
        log.warning("The new weights need compiling, since %s. The stream goes on.", reason)
    new = region.lowered(Fraction(old.hop) / region.rate)
    assert old.recipe and new.recipe
    _require_same_shapes(old.recipe.shapes, new.recipe.shapes)
    if _outline(new) != _outline(old):
        raise HoplineError(
            "with these weights the model has another delay or other state.\n"
            "Open another stream with them."
        )
    return new, region.start(new, chosen, slots)[1]


def _outline(streaming: StreamingProgram) -> tuple[Any, ...]:
    """What must agree for one Program to go on where another is."""
    ports = (streaming.inputs, streaming.outputs, list(streaming.controls))
    return streaming.hop, streaming.preroll, ports, streaming.program.state


def _in_same_code(
    region: Region,
    old: StreamingProgram,
    chosen: choice.Choice,
    slots: int,
    retrace: Retrace,
) -> tuple[StreamingProgram, Executor]:
    """Only the constants change, so the backend finds its machine code in the cache."""
    assert old.recipe
    signals = replay.noise(old, _length_to_check(region, old), seed=1)
    weights, records, offline = retrace(region, old.recipe.lengths, signals)
    _require_same_shapes(old.recipe.shapes, weights.shapes)
    _require_numbers(old.recipe, weights)
    program = old.recipe.applied(old.program, weights)
    controls = region.control_values(old)
    new = replace(old, program=program, weights=records, controls=controls)
    executor = choice.start(chosen.name, program, slots)
    # No recipe can show what a model's Python makes of its weights, but the offline output does.
    runner = Runner(new, precision.in_float32(executor, chosen.name))
    if replay.mismatch(replay.streamed(runner, signals), offline):
        raise NeedsCompiling("the model is not the same but for its arrays")
    return new, executor


def _length_to_check(region: Region, streaming: StreamingProgram) -> int:
    """With `max_context`, a stream gives the offline output only until that context is full."""
    assert streaming.recipe
    nodes = (bound.node for bound in region.nodes if isinstance(bound.node, TensorNode))
    contexts = filter(None, (node.compiler_options().get("max_context") for node in nodes))
    within = (max(context // 2, 1) * streaming.smallest_hop for context in contexts)
    return int(min([streaming.recipe.checked_length, *within]))


def _require_numbers(recipe: WeightRecipe, weights: TracedWeights) -> None:
    """A checkpoint of a training that has diverged would silence the stream."""
    for place, arrays in weights.constants.items():
        new = (x for key, x in arrays.items() if key not in recipe.checksums.get(place, ()))
        if any(np.isnan(array).any() for array in new):
            raise HoplineError(f"the new weights of '{place[0]}' hold NaN.\nGive others.")


def _require_same_shapes(old: list[Place], new: list[Place]) -> None:
    if different := set(old) ^ set(new):
        module = min(different)[0]
        before, now = ([shape for name, shape in x if name == module] for x in (old, new))
        raise HoplineError(
            f"the weights of '{module}' would have the shapes {now}, not {before}.\n{_SAME_SHAPES}"
        )
