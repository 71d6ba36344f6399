"""A graph as its author wrote it, in a file or in Python, before anything is checked."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hopline.errors import HoplineError, suggest
from hopline.graph.node import Node
from hopline.graph.other_words import suggest_key

OPTIONS = ("latency", "hop", "overload")
"""What a graph says about itself as a whole. Only those of the outermost graph apply."""
INCLUDE = "graph"
"""The type of a node that includes the graph at its `path`."""
_INPUT_TYPES = ("audio_in", "video_in", "media_in", "tokens_in", "text_in")


def error_at(where: str, message: str) -> HoplineError:
    return HoplineError(f"{where}: {message}")


@dataclass(frozen=True)
class Parameter:
    """Stands for the value of one of the graph's own parameters, as `$name` does in a file."""

    name: str


@dataclass(frozen=True, eq=False)
class Given:
    """A parameter's value, and where it came from."""

    value: Any
    where: str
    """The file and line, for messages."""
    folder: Path
    """The folder that the value starts from, if it is a relative path."""
    aliases: tuple[str, ...] = ()
    """The graph parameters that the value passed through on its way to the node."""
    origin: Given | None = None
    """The value in an outline that this one was made from, if it is not itself in one."""


@dataclass(frozen=True)
class NodeOutline:
    """One node as it was written."""

    name: str
    type: str | type[Node] | Outline
    """A type's name, a node's class, or a whole graph to include."""
    params: Mapping[str, Given]
    sources: list[str] | dict[str, str] | None
    """What it reads, as `node` or `node.port`, in order or by port. None reads the node above."""
    where: str
    folder: Path
    """The folder that a type such as `file.py:Class` starts from."""
    places: Mapping[str, str] = field(default_factory=dict)
    """Where `type` and `from` were written, if they have lines of their own."""
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """What a Node object held besides its parameters."""

    def place(self, key: str) -> str:
        return self.places.get(key, self.where)

    @property
    def type_name(self) -> str | None:
        return self.type.lower() if isinstance(self.type, str) else None

    @property
    def is_include(self) -> bool:
        return isinstance(self.type, Outline) or self.type_name == INCLUDE

    def with_params(self, params: Mapping[str, Given]) -> NodeOutline:
        if params and self.attributes:
            key, given = next(iter(params.items()))
            raise error_at(
                given.where,
                f"node '{self.name}' is an object whose '{next(iter(self.attributes))}' may depend "
                f"on its parameters.\nGive {key} when you make the object.",
            )
        return replace(self, params={**self.params, **params})


@dataclass
class Outline:
    """A graph's options, parameters and nodes, in the order in which they were written.

    The reader makes one from a file, and `GraphBuilder` from calls. `builder.check` then treats
    both alike.
    """

    path: Path
    """The graph's file, or the Python file that built it."""
    where: str
    is_from_python: bool = False
    description: str = ""
    options: dict[str, Given] = field(default_factory=dict)
    params: dict[str, Given] = field(default_factory=dict)
    nodes: dict[str, NodeOutline] = field(default_factory=dict)
    settings: dict[str, Given] = field(default_factory=dict)
    """Those that `with_settings` has already worked into the parameters and the nodes."""

    @property
    def input_names(self) -> list[str]:
        return [name for name, node in self.nodes.items() if node.type_name in _INPUT_TYPES]

    def with_settings(self, settings: Mapping[str, Given]) -> Outline:
        """A copy with other values. A setting names a graph parameter, or is `node.parameter`."""
        params, nodes = dict(self.params), dict(self.nodes)
        for name, given in settings.items():
            node, *rest = re.split(r"[./]", name, maxsplit=1)
            if rest and node in nodes:
                nodes[node] = nodes[node].with_params({rest[0]: given})
            elif name in params:
                params[name] = given
            elif rest:
                fix = suggest(node, nodes)
                raise error_at(given.where, f"{self.path.name} has no node '{node}'.\n{fix}")
            else:
                fix = suggest_key(name, [*params, *(f"{each}.…" for each in nodes)])
                raise error_at(given.where, f"{self.path.name} has no parameter '{name}'.\n{fix}")
        return replace(self, params=params, nodes=nodes, settings={**self.settings, **settings})
