"""From a graph file to checked nodes and edges, with includes and settings worked in."""

from __future__ import annotations

import functools
import importlib.resources
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from hopline import units
from hopline.errors import HoplineError, suggest
from hopline.graph import document, registry
from hopline.graph.definition import Declared, Definition, Edge, Given, build_node, error_at
from hopline.graph.document import Entries
from hopline.graph.node import Sink, Source

FORMAT_VERSION = 1
MOST_NODES, MOST_INCLUDE_DEPTH = 10_000, 16
OVERLOAD_POLICIES = ("degrade", "conceal", "fail")
_KEYS = ("version", "description", "latency", "hop", "overload", "params", "nodes")
_SOURCE_TYPES = ("audio_in", "video_in", "media_in", "tokens_in")
_NAME = re.compile(r"[\w-]+")


@functools.cache
def shipped() -> dict[str, Path]:
    folder = Path(str(importlib.resources.files("hopline.graphs")))
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def find(graph: str | Path, folder: Path = Path()) -> Path:
    """A shipped name wins over a file without a suffix, so a name means the same everywhere."""
    if isinstance(graph, str) and graph.lower() in shipped():
        return shipped()[graph.lower()]
    path = folder / graph
    if not path.exists() and not path.suffix:
        raise HoplineError(f"there is no graph '{graph}'.\n{suggest(str(graph), shipped())}")
    return path


def _mapping(value: Any, where: str, what: str) -> Entries:
    if not isinstance(value, Entries):
        raise error_at(where, f"expected {what}.")
    return value


def _lower_case(entries: Entries, known: Iterable[str]) -> Entries:
    """With each key that is a known one in another letter case respelt."""
    known, fixed = set(known), Entries(entries.where)
    for key, value in entries.items():
        name = key.lower() if key not in known and key.lower() in known - set(entries) else key
        if key not in known and name == key and key.lower() in known:
            raise error_at(entries.place(key), f"'{key.lower()}' is set twice.\nRemove one.")
        fixed[name], fixed.places[name] = value, entries.place(key)
    return fixed


def _top_level(path: Path) -> Entries:
    content = _mapping(
        document.read(path), f"{path}:1", "a graph.\nStart with `version: 1` and `nodes:`"
    )
    content = _lower_case(content, _KEYS)
    version = content.get("version")
    if version not in (FORMAT_VERSION, str(FORMAT_VERSION)):
        newer = isinstance(version, int) and version > FORMAT_VERSION
        fix = "Upgrade Hopline." if newer else f"Start the file with `version: {FORMAT_VERSION}`."
        problem = "has no version" if version is None else f"has version {version}"
        raise error_at(content.place("version"), f"the graph {problem}.\n{fix}")
    for key in content.keys() - set(_KEYS):
        raise error_at(content.place(key), f"a graph has no key '{key}'.\n{suggest(key, _KEYS)}")
    _mapping(
        content.get("nodes"), content.place("nodes"), "`nodes:`, with a node on each line under it"
    )
    return content


def define(path: Path, settings: Mapping[str, Any], folder: Path = Path()) -> Definition:
    """Paths among the `settings` start from `folder`."""
    content, definition = _top_level(path), Definition(path)
    given = {
        name: Given(value, f"{path}: setting {name}", folder) for name, value in settings.items()
    }
    own = {key: given.pop(key) for key in ("latency", "hop", "overload") if key in given}
    for key in ("latency", "hop", "overload"):
        if key in content or key in own:
            _set_option(
                definition, key, own.get(key) or Given(content[key], content.place(key), path)
            )
    definition.description = str(content.get("description") or "")
    _Scope(definition, path, content, "", given, (path.resolve(),), _Files()).declare({})
    for declared in definition.nodes.values():
        for edges in (declared.sources, declared.references):
            edges.update(
                {port: _exported(definition, edge, declared) for port, edge in edges.items()}
            )
    for kind, name in ((Source, "audio_in"), (Sink, "audio_out")):
        if not any(isinstance(each.node, kind) for each in definition.nodes.values()):
            raise error_at(
                content.place("nodes"),
                f"the graph has no {name}.\nAdd {{type: {name}}}, or its like for video.",
            )
    return definition


def _set_option(definition: Definition, key: str, given: Given) -> None:
    if key == "overload":
        definition.overload = str(given.value).lower()
        if definition.overload not in OVERLOAD_POLICIES:
            fix = suggest(definition.overload, OVERLOAD_POLICIES)
            raise error_at(given.where, f"there is no overload policy '{given.value}'.\n{fix}")
        return
    try:
        duration = units.seconds(given.value)
    except ValueError as error:
        raise error_at(given.where, f"{key}: {error}.") from None
    if key == "hop":
        if duration > 10:
            raise error_at(given.where, "hop is over 10 s.\nGive a shorter one.")
        definition.hop = duration
    else:
        definition.budget, definition.budget_where = duration, given.where


def _exported(definition: Definition, edge: Edge, reader: Declared) -> Edge:
    """Follows an included graph's output to the node that makes it."""
    for _ in range(len(definition.exports) + 1):
        if edge.node not in definition.exports:
            return edge
        ports = definition.exports[edge.node]
        if edge.port and edge.port not in ports:
            raise error_at(
                reader.where,
                f"'{edge.node}' has no output '{edge.port}'.\n{suggest(edge.port, ports)}",
            )
        edge = ports[edge.port] if edge.port else next(iter(ports.values()))
    raise error_at(reader.where, f"'{edge.node}' is part of a cycle.\nRead from an earlier node.")


class _Files:
    """The files of one graph. Each is read once, however often it is included."""

    def __init__(self) -> None:
        self._read: dict[Path, tuple[Path, Entries]] = {}
        self.values = 0

    def read(self, path: Path) -> tuple[Path, Entries]:
        if path not in self._read:
            self._read[path] = (path.resolve(), _top_level(path))
        return self._read[path]


class _Scope:
    """One file's nodes. Those of an included file are named `include/node`."""

    def __init__(
        self,
        definition: Definition,
        path: Path,
        content: Entries,
        prefix: str,
        settings: dict[str, Given],
        chain: tuple[Path, ...],
        files: _Files,
    ) -> None:
        self._files, self._folder = files, path.parent
        self.definition, self._path, self._prefix, self._chain = definition, path, prefix, chain
        self._entries: Entries = content["nodes"]
        declared = _mapping(
            content.get("params") or Entries(), content.place("params"), "names with their defaults"
        )
        files.values += len(declared)
        self._params = {
            name: Given(x, declared.place(name), self._folder) for name, x in declared.items()
        }
        self._overrides: dict[str, dict[str, Given]] = {}
        for name, given in settings.items():
            node, *rest = re.split(r"[./]", name, maxsplit=1)
            if rest and node in self._entries:
                self._overrides.setdefault(node, {})[rest[0]] = given
            elif name in self._params:
                self._params[name] = given
            else:
                known = (
                    self._entries if rest else [*self._params, *(f"{n}.…" for n in self._entries)]
                )
                what = f"node '{node}'" if rest else f"parameter '{name}'"
                raise error_at(given.where, f"{path.name} has no {what}.\n{suggest(node, known)}")

    @property
    def input_names(self) -> list[str]:
        entries = {name: x for name, x in self._entries.items() if isinstance(x, Entries)}
        types = {name: _lower_case(x, ["type"]).get("type") for name, x in entries.items()}
        return [name for name, kind in types.items() if str(kind).lower() in _SOURCE_TYPES]

    def declare(self, given_inputs: dict[str, Edge]) -> dict[str, Edge]:
        """Returns the outputs of an included graph."""
        outputs, above = {}, None
        for name, entry in self._entries.items():
            where, full = self._entries.place(name), self._prefix + name
            if not _NAME.fullmatch(name):
                raise error_at(
                    where, f"'{name}' cannot name a node.\nUse letters, digits, _ and -."
                )
            if len(self.definition.nodes) + len(self.definition.exports) >= MOST_NODES:
                raise error_at(where, f"the graph has over {MOST_NODES} nodes.\nSplit it.")
            entry = _lower_case(_mapping(entry, where, f"{name}: {{type: ...}}"), ("type", "from"))
            if not isinstance(entry.get("type"), str):
                raise error_at(
                    where, f"node '{name}' has no type.\nAdd one that `hopline nodes` lists."
                )
            params = {
                k: self._given(x, entry.place(k))
                for k, x in entry.items()
                if k not in ("type", "from")
            }
            params |= self._overrides.get(name, {})
            if entry["type"].lower() == "graph":
                self.definition.exports[full] = self._include(name, entry, params, above)
            elif name in given_inputs:
                self.definition.exports[full] = {"out": given_inputs[name]}
            else:
                declared = self._node(name, entry, params, above)
                if self._prefix and isinstance(declared.node, Sink):
                    outputs[name] = declared.sources["in"]
                else:
                    self.definition.nodes[full] = declared
                if isinstance(declared.node, Sink):
                    continue  # a second output reads what the first does
            above = name
        return outputs

    def _given(self, value: Any, where: str) -> Given:
        self._files.values += 1
        if self._files.values > document.MOST_VALUES:
            raise error_at(
                where,
                f"the graph and its includes hold over {document.MOST_VALUES} values.\nSplit it.",
            )
        if isinstance(value, str) and value.startswith("$"):
            name = value[1:]
            if name not in self._params:
                raise error_at(
                    where, f"'{name}' is not under `params:`.\n{suggest(name, self._params)}"
                )
            given = self._params[name]
            return given._replace(aliases=(*given.aliases, self._prefix + name))
        if isinstance(value, list):
            value = [self._given(item, where).value for item in value]
        elif isinstance(value, dict):
            value = {key: self._given(item, where).value for key, item in value.items()}
        return Given(value, where, self._folder)

    def _edge(self, text: Any, where: str) -> Edge:
        node, _, port = str(text).partition(".")
        if node not in self._entries:
            raise error_at(where, f"there is no node '{node}'.\n{suggest(node, self._entries)}")
        return Edge(self._prefix + node, port)

    def _sources(
        self, name: str, entry: Entries, ports: Iterable[str] | None, above: str | None
    ) -> dict[str, Edge]:
        where, given = entry.place("from"), entry.get("from")
        ports = None if ports is None else list(ports)
        if given is None and ports != []:
            given = above
        if not isinstance(given, dict):
            listed = given if isinstance(given, list) else [] if given is None else [given]
            fits = ports is not None and len(ports) == len(listed)
            given = dict(
                zip(ports if ports and fits else map(str, range(len(listed))), listed, strict=True)
            )
        if (ports is None and not given) or (ports is not None and set(given) != set(ports)):
            example = ", ".join(f"{port}: NODE" for port in ports or ())
            fix = f"Write `from: {{{example}}}`." if ports and ports[1:] else "Write `from: NODE`."
            count = "some inputs" if ports is None else f"{len(ports)} input(s)"
            raise error_at(
                where,
                f"node '{name}' takes {count}, but has {len(given)}.\n"
                f"{'Remove `from`.' if ports == [] else fix}",
            )
        return {port: self._edge(given[port], where) for port in ports or given}

    def _include(
        self, name: str, entry: Entries, params: dict[str, Given], above: str | None
    ) -> dict[str, Edge]:
        where = self._entries.place(name)
        if "path" not in params:
            raise error_at(where, f"node '{name}' includes no graph.\nAdd `path: other.yaml`.")
        target = params.pop("path")
        try:
            path = find(str(target.value), target.folder)
            resolved, content = self._files.read(path)
        except HoplineError as error:
            raise error_at(where, str(error)) from None
        if resolved in self._chain or len(self._chain) > MOST_INCLUDE_DEPTH:
            raise error_at(
                where,
                f"{path.name} includes itself, or nests over {MOST_INCLUDE_DEPTH} deep.\n"
                "Remove this node.",
            )
        inner = _Scope(
            self.definition,
            path,
            content,
            f"{self._prefix}{name}/",
            params,
            (*self._chain, resolved),
            self._files,
        )
        outputs = inner.declare(self._sources(name, entry, inner.input_names, above))
        if not outputs:
            raise error_at(where, f"{path.name} has no audio_out.\nAdd one to it.")
        return outputs

    def _node(
        self, name: str, entry: Entries, params: dict[str, Given], above: str | None
    ) -> Declared:
        where, full = self._entries.place(name), self._prefix + name
        try:
            cls = registry.node_class(entry["type"], self._folder)
        except HoplineError as error:
            raise error_at(entry.place("type"), str(error)) from error.__cause__
        known = registry.parameters(cls)
        params = {
            key.lower() if key not in known and key.lower() not in params else key: x
            for key, x in params.items()
        }
        node = build_node(cls, full, params, where)
        for key, given in params.items():
            for alias in given.aliases:
                self.definition.aliases.setdefault(alias, []).append((full, key))
        named = (key for key in cls.references if getattr(node, key) is not None)
        references = {key: self._edge(getattr(node, key), entry.place(key)) for key in named}
        return Declared(
            full,
            entry["type"],
            node,
            where,
            self._sources(name, entry, cls.input_ports, above),
            references,
        )
