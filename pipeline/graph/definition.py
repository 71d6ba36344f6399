"""A checked graph: its nodes and their edges, before any input is known."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

from pydantic import ValidationError

from hopline.errors import HoplineError
from hopline.graph import registry
from hopline.graph.node import Node
from hopline.graph.other_words import suggest_key
from hopline.graph.outline import Given, Outline, error_at


class Edge(NamedTuple):
    """One output of a node."""

    node: str
    port: str = ""  # its first output, unless named

    def __str__(self) -> str:
        return f"{self.node}.{self.port}" if self.port else self.node


@dataclass
class Declared:
    """A node with checked parameters, and the edges that it reads."""

    name: str
    type: str
    node: Node
    where: str
    sources: dict[str, Edge]
    """The edge that each input port reads."""
    references: dict[str, Edge]
    """The nodes that its parameters name, as `like` does. It needs their specs, not their data."""
    params: Mapping[str, Given] = field(default_factory=dict)
    """Its parameters as they were given, before they were checked."""


@dataclass
class Definition:
    """What the planner starts from. Includes are flattened: their nodes are `include/node`."""

    path: Path
    description: str = ""
    budget: Fraction | None = None
    budget_where: str = ""
    hop: Fraction | None = None
    overload: str = "degrade"
    nodes: dict[str, Declared] = field(default_factory=dict)
    aliases: dict[str, list[tuple[str, str]]] = field(default_factory=dict)
    """For each graph parameter, the nodes that use it, and as which parameter of theirs."""
    entry: str | None = None
    """The node at which features come in, in place of audio."""
    outline: Outline | None = None
    """The graph as it was written, with its settings worked in."""
    includes: dict[Given, Path] = field(default_factory=dict)
    """The file that the `path` of each include led to."""
    forwarded: dict[str, dict[str, Edge]] = field(default_factory=dict)
    """For each include, and each input of an included graph, what its ports stand for."""

    def as_in_version_1(self) -> Definition:
        """Itself, unless a node's default model has changed since version 1 of saved state."""
        former = {name: each.node.as_in_version_1() for name, each in self.nodes.items()}
        if all(former[name] is each.node for name, each in self.nodes.items()):
            return self
        nodes = {name: replace(each, node=former[name]) for name, each in self.nodes.items()}
        return replace(self, nodes=nodes)


def build_node(cls: type[Node], name: str, params: Mapping[str, Given], where: str) -> Node:
    """Checks and converts the parameters. To call the class itself would do neither."""
    values = {key: given.value for key, given in params.items()}
    folders = {key: given.folder for key, given in params.items()}
    try:
        node = registry.adapter(cls).validate_python(values, context=folders)
    except ValidationError as error:
        raise _explained(error, cls, name, params, where) from None
    node.name = name
    return node


def with_parameter(node: Node, parameter: str, value: object, where: str) -> Node:
    """A new node that differs in one parameter. A relative path starts from the working folder."""
    values = {key: getattr(node, key) for key in registry.parameters(type(node))}
    given = {key: Given(x, where, Path()) for key, x in (values | {parameter: value}).items()}
    return build_node(type(node), node.name, given, where)


def _explained(
    error: ValidationError, cls: type[Node], name: str, params: Mapping[str, Given], where: str
) -> HoplineError:
    # A misspelt name also leaves the right one missing, and is the better thing to report.
    # A union fails once for each of its types, and a message from our own validator says most.
    ranks = {"unexpected_keyword_argument": 0, "value_error": 1}
    first = min(error.errors(), key=lambda each: ranks.get(each["type"], 2))
    key = str(first["loc"][0]) if first["loc"] else ""
    if key in params:
        where = params[key].where
    known = registry.parameters(cls)
    if first["type"] == "unexpected_keyword_argument":
        fix = suggest_key(key, known)
        if isinstance(inner := params[key].value, dict) and inner and {*inner} <= {*known}:
            fix = f"Write {', '.join(inner)} beside `type`, without `{key}:`."
        return error_at(where, f"node '{name}' has no parameter '{key}'.\n{fix}")
    if first["type"] == "missing":
        meaning = known[key].get("description", "")
        return error_at(where, f"node '{name}' needs '{key}'.\nAdd it: {meaning}")
    reason = first["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    shown = repr(first["input"])[:200]
    if re.fullmatch(r"'[+-]?\d+,\d+'", shown) and "comma" not in reason:
        reason = "write a decimal point, not a comma"
    if first["type"] == "string_type" and isinstance(first["input"], int | float):
        reason += f""". Put text like this in quotes, as in --set "{key}='2024'\""""
    problem = f"{key} is {shown}: {reason}" if key else reason
    return error_at(where, f"node '{name}': {problem}.")
