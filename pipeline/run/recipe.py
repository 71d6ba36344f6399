"""A graph and its settings as plain data, which another process can load."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import importlib.metadata
import importlib.util
import inspect
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hopline.api.graph import Graph
from hopline.files import digest as file_digest
from hopline.graph import builder, reader
from hopline.graph.node import Node, TensorNode


@dataclasses.dataclass(frozen=True)
class Recipe:
    """What is needed to load a graph again: its name or path, its settings and its backend."""

    name: str
    settings: dict[str, Any]
    backend: str = "auto"
    folder: Path = Path()
    """That relative paths start from."""

    def graph(self) -> Graph:
        return Graph(
            builder.define(reader.find(self.name, self.folder), self.settings, self.folder)
        )

    def portable(self) -> Recipe:
        """For a process with another working folder."""
        return dataclasses.replace(self, folder=self.folder.absolute())

    def digest(self) -> str:
        """Changes with the settings, the weights, the user's code and Hopline's version."""
        definition = self.graph().definition
        parts: list[object] = [importlib.metadata.version("hopline"), self.backend, definition.hop]
        for each in definition.nodes.values():
            node = each.node
            values = {name: getattr(node, name) for name in node.__dataclass_fields__}
            files = {name: [*_files_in(value)] for name, value in values.items()}
            # A file counts by its content, wherever it lies.
            settings = {name: _content(files[name], x) for name, x in values.items()}
            parts += [each.name, each.type, each.sources, settings, _content(_code_of(node), "")]
            parts += [node.fingerprint()] if isinstance(node, TensorNode) else []
        return hashlib.sha256(repr(parts).encode()).hexdigest()


def files_of(graph: Graph) -> set[Path]:
    """Those that it is made from: its YAML with the includes, and its nodes' weights and code."""
    definition = graph.definition
    files = {definition.path}
    for each in definition.nodes.values():
        settings = (getattr(each.node, name) for name in each.node.__dataclass_fields__)
        files |= {path for value in settings for path in _files_in(value)}
        files |= {Path(each.where.rpartition(":")[0]), *_code_of(each.node)}
    return files


def _content(files: list[Path], value: Any) -> object:
    if not files:
        return value
    if not isinstance(value, str | Path):
        return [*map(file_digest, files), value]
    name_in_code = str(value).rpartition(":")[2] if files[0].suffix == ".py" else ""
    return [*map(file_digest, files), name_in_code]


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


def _files_in(value: Any) -> Iterator[Path]:
    if isinstance(value, dict | list | tuple):  # the arguments of the user's model
        for each in value.values() if isinstance(value, dict) else value:
            is_name = isinstance(each, str) and os.path.isfile(each)  # noqa: PTH113 (never raises)
            yield from [Path(each)] if is_name else _files_in(each)
    if not isinstance(value, str | Path):
        return
    path, (module, _, name) = Path(value), str(value).rpartition(":")
    with contextlib.suppress(OSError, ImportError, ValueError):
        if module.endswith(".py"):
            yield from _with_neighbours(module)
        elif path.is_absolute() and path.is_file():
            yield path
        elif path.is_absolute() and isinstance(value, str):
            yield from (each for each in sorted(path.glob("*")) if each.is_file())
        elif name.isidentifier() and module and (spec := importlib.util.find_spec(module)):
            yield from _with_neighbours(spec.origin)
