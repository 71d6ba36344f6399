"""Graphs that a node runs inside itself. Unlike includes, they are not flattened into the outer."""

from __future__ import annotations

from pathlib import Path

from hopline.errors import HoplineError
from hopline.graph.definition import Definition
from hopline.graph.outline import error_at


class RunsGraph:
    """The role of such a node. The inner graph's code and weights count as the outer one's too."""

    def inner_definition(self) -> Definition:
        raise NotImplementedError


def with_inner_graphs(definition: Definition, outer: tuple[Path, ...] = ()) -> list[Definition]:
    """Itself, and the graphs that its nodes run, at any depth."""
    found, outer = [definition], (*outer, definition.path.resolve())
    for each in definition.nodes.values():
        if isinstance(each.node, RunsGraph):
            try:
                inner = each.node.inner_definition()
            except HoplineError as error:
                raise error_at(each.where, f"node '{each.name}': {error}") from None
            if inner.path.resolve() in outer:
                raise error_at(each.where, f"{inner.path.name} runs itself.\nRemove this node.")
            found += with_inner_graphs(inner, outer)
    return found


def refuse_cycles(definition: Definition) -> None:
    """Planning a graph that runs itself would never end."""
    with_inner_graphs(definition)
