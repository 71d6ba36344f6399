"""A graph and its settings as plain data, which another process can load."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import importlib.metadata
import importlib.util
import inspect
import secrets
from pathlib import Path
from typing import Any

from hopline.api.graph import Graph
from hopline.files import digest as file_digest
from hopline.graph import builder, reader
from hopline.graph.definition import Declared, Definition
from hopline.graph.inner_graphs import with_inner_graphs
from hopline.graph.named_files import TooManyFiles, files_in
from hopline.graph.node import Node, TensorNode
from hopline.graph.outline import Outline


@dataclasses.dataclass(frozen=True)
class Recipe:
    """What is needed to load a graph again: its name or path, its settings and its backend."""

    name: str
    settings: dict[str, Any]
    backend: str = "auto"
    folder: Path = Path()
    """That relative paths start from."""
    threads: int | None = None
    """They change no output, so the digest leaves them out."""
    outlines: dict[Path, Outline] | None = None
    """The graph's YAML files as they were when it was pinned."""

    def graph(self) -> Graph:
        path = reader.find(self.name, self.folder)
        return Graph(builder.define(path, self.settings, self.folder, self.outlines))

    def pinned(self) -> Recipe:
        """One that keeps giving today's graph, though its YAML files are edited or removed."""
        recipe = dataclasses.replace(self, outlines=dict(self.outlines or {}))
        recipe.graph()
        return recipe

    def portable(self) -> Recipe:
        """For a process with another working folder."""
        return dataclasses.replace(self, folder=self.folder.absolute())

    def digest(self) -> str:
        """Changes with the settings, the weights, the user's code and Hopline's version."""
        definition = self.graph().definition
        parts: list[object] = [importlib.metadata.version("hopline"), self.backend, definition.hop]
        for each in _nodes_of(with_inner_graphs(definition)):
            node = each.node
            try:
                settings = {name: _content(value) for name, value in _parameters(node).items()}
            except TooManyFiles:  # we cannot tell whether they have changed, so we assume so
                return secrets.token_hex(32)
            code = [file_digest(path) for path in _code_of(node)]
            parts += [each.name, each.type, each.sources, settings, [*code, ""] if code else ""]
            if isinstance(node, TensorNode):
                parts.append(node.fingerprint())
        return hashlib.sha256(repr(parts).encode()).hexdigest()


def files_of(graph: Graph) -> set[Path]:
    """Those that it is made from: its YAML with the includes, and its nodes' weights and code."""
    return _graph_files(graph.definition) | files_of_nodes(graph)


def files_of_nodes(graph: Graph) -> set[Path]:
    """Their code, and what their parameters name: weights, or the graph that `latest` runs."""
    definitions = with_inner_graphs(graph.definition)
    files = {path for inner in definitions[1:] for path in _graph_files(inner)}
    for each in _nodes_of(definitions):
        for value in _parameters(each.node).values():
            files.update(_code_named_by(value))
            # A node may write into a folder that it is given, and so may the user.
            if not (isinstance(value, Path) and value.is_dir()):
                with contextlib.suppress(TooManyFiles):
                    files.update(files_in(value))
        files.update(_code_of(each.node))
    return files


def _graph_files(definition: Definition) -> set[Path]:
    includes = {Path(each.where.rpartition(":")[0]) for each in definition.nodes.values()}
    return {definition.path, *includes}


def _nodes_of(definitions: list[Definition]) -> list[Declared]:
    return [each for definition in definitions for each in definition.nodes.values()]


def _parameters(node: Node) -> dict[str, Any]:
    return {name: getattr(node, name) for name in sorted(node.__dataclass_fields__)}


def _content(value: Any) -> object:
    """A parameter, with each file that it names counted by its content, wherever that lies."""
    code, files = _code_named_by(value), files_in(value)
    digests = [file_digest(path) for path in (*files, *code)]
    if not digests:
        return value
    if not isinstance(value, str | Path):
        return [*digests, value]
    if code:
        return [*digests, str(value).rpartition(":")[2]]
    # In a folder, the files' names matter too. A single file's comes out empty.
    names = "/".join(name for path in files for name in path.relative_to(value).parts)
    return [*digests, names]


def _with_neighbours(source: str | Path | None) -> list[Path]:
    """A script may import the files beside it, and those in the folders beside it."""
    if not source:
        return []
    folder = Path(source).parent
    return sorted(x for x in (*folder.glob("*.py"), *folder.glob("*/*.py")) if x.is_file())


def _code_of(node: Node) -> list[Path]:
    if type(node).__module__.startswith("hopline."):
        return []
    return _with_neighbours(inspect.getsourcefile(type(node)))


def _code_named_by(value: Any) -> list[Path]:
    """For a parameter such as `net.py:Net` or `package.module:Net`, at any depth."""
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return [path for item in items for path in _code_named_by(item)]
    module, _, name = value.rpartition(":") if isinstance(value, str) else ("", "", "")
    with contextlib.suppress(OSError, ImportError, ValueError):
        if module.endswith(".py"):
            return _with_neighbours(module)
        if module and name.isidentifier() and (spec := importlib.util.find_spec(module)):
            return _with_neighbours(spec.origin)
    return []
