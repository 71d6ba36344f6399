"""Checks an outline and wires its nodes. Graphs from files and from Python both pass here."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Any

from hopline import units
from hopline.errors import HoplineError, suggest
from hopline.graph import other_words, reader, registry
from hopline.graph.definition import Declared, Definition, Edge, build_node
from hopline.graph.document import MOST_VALUES
from hopline.graph.node import Node, Sink, Source, TensorNode
from hopline.graph.outline import INCLUDE, OPTIONS, Given, NodeOutline, Outline, Parameter, error_at
from hopline.graph.reader import MOST_INCLUDE_DEPTH

MOST_NODES = 10_000
OVERLOAD_POLICIES = ("degrade", "conceal", "fail")
_NAME = re.compile(r"[\w-]+")


def define(
    path: Path,
    settings: Mapping[str, Any],
    folder: Path = Path(),
    files: dict[Path, Outline] | None = None,
) -> Definition:
    """Reads and checks a graph file. Relative paths among the `settings` start from `folder`.

    Graph files that are in `files` are not read again, and all others are added to it.
    """
    files = {} if files is None else files
    outline = _read_once(path, files)
    options, others = dict(outline.options), {}
    for name, value in settings.items():
        given = Given(value, f"{path}: setting {name}", folder.absolute())
        if name in OPTIONS:
            options[name] = given
        else:
            others[name] = given
    return check(replace(outline, options=options).with_settings(others), files)


def _read_once(path: Path, files: dict[Path, Outline]) -> Outline:
    if path not in files:
        files[path] = reader.read(path)
    return files[path]


def check(outline: Outline, files: dict[Path, Outline] | None = None) -> Definition:
    """Makes every node, flattens the includes, and sees that the graph has inputs and outputs."""
    build = _Build(outline, files)
    _Scope(build, outline).add_all({})
    for declared in build.definition.nodes.values():
        for edges in (declared.sources, declared.references):
            for port, edge in edges.items():
                edges[port] = build.past_includes(edge, declared.where)
    for kind, name in ((Source, "audio_in"), (Sink, "audio_out")):
        if not any(isinstance(each.node, kind) for each in build.definition.nodes.values()):
            raise error_at(
                outline.where, f"the graph has no {name}.\nAdd one, or its like for video."
            )
    return with_ports_read(build.definition)


def with_ports_read(definition: Definition, also_read: Iterable[Edge] = ()) -> Definition:
    """A copy in which each tensor node knows which of its outputs the graph reads."""
    edges = list(also_read)
    for declared in definition.nodes.values():
        edges += [*declared.sources.values(), *declared.references.values()]
    read: dict[str, set[str]] = {}
    for edge in edges:
        read.setdefault(edge.node, set()).add(edge.port or "out")
    nodes = {
        name: replace(each, node=each.node.giving(read[name]))
        if isinstance(each.node, TensorNode) and name in read
        else each
        for name, each in definition.nodes.items()
    }
    return replace(definition, nodes=nodes)


def check_options(outline: Outline) -> None:
    """Raises what `check` would for the budget, the hop and the overload policy."""
    _Build(outline)


def check_node(outline: Outline, node: NodeOutline) -> None:
    """Raises what `check` would for this one node, were it added to the outline."""
    _Scope(_Build(outline), outline).add(node, above=None)


def input_ports(outline: Outline, node: NodeOutline) -> Sequence[str] | None:
    """None if the node takes any number of inputs."""
    if node.is_include:
        return _Scope(_Build(outline), outline).included_by(node).input_names
    return node_class(node).input_ports


def node_class(node: NodeOutline) -> type[Node]:
    """The class of a node that is not an include."""
    assert not isinstance(node.type, Outline)
    if not isinstance(node.type, str):
        return node.type
    try:
        return registry.node_class(node.type, node.folder)
    except HoplineError as error:
        message = _guess_at_type(node.type) or str(error)
        raise error_at(node.place("type"), message) from error.__cause__


def _guess_at_type(word: str) -> str | None:
    """A message for an unknown type that is another word for one, or that names a graph."""
    types = registry.node_types()
    if ":" in word or word.lower() in types:
        return None
    meant = other_words.name_meant_by(word, types, other_words.FOR_NODE_TYPES)
    if meant and word not in reader.shipped():
        return f"there is no node type '{word}'.\nDid you mean '{meant}'?"
    if graph := reader.meant_by(word):
        named = f"'{word}'" if word == graph else f"'{word}' may mean '{graph}', which"
        return (
            f"{named} is a graph, not a node type.\n"
            f'Write {{type: graph, path: {graph}}}, or in Python add hopline.load("{graph}").'
        )
    return None


def _duration(key: str, given: Given) -> Fraction:
    try:
        return units.seconds(given.value)
    except ValueError as error:
        raise error_at(given.where, f"{key}: {error}.") from None


def _with_entry(whole: Any, path: Sequence[str], entry: Given, name: str) -> Any:
    """A copy of a dict or a list with one entry set, at any depth, as `args.width` asks."""
    if not path:
        return entry.value
    key, *rest = path
    if isinstance(whole, list | tuple) and key.isdecimal() and int(key) < len(whole):
        items = list(whole)
        items[int(key)] = _with_entry(items[int(key)], rest, entry, f"{name}.{key}")
        return items
    if key and (whole is None or isinstance(whole, dict)):
        entries = whole or {}
        return {**entries, key: _with_entry(entries.get(key), rest, entry, f"{name}.{key}")}
    shown = repr(whole)[:100]
    raise error_at(entry.where, f"{name} is {shown}, which has no entry '{key}'.\nSet all of it.")


class _Build:
    """The definition that is being made, and what a graph shares with those that it includes."""

    def __init__(self, outline: Outline, files: dict[Path, Outline] | None = None) -> None:
        self.definition = Definition(outline.path, outline.description, outline=outline)
        self.forwarded = self.definition.forwarded
        self._files = {} if files is None else files
        self._values = 0
        self._set_options(outline.options)

    def _set_options(self, options: Mapping[str, Given]) -> None:
        definition = self.definition
        if latency := options.get("latency"):
            definition.budget = _duration("latency", latency)
            definition.budget_where = latency.where
        if hop := options.get("hop"):
            definition.hop = _duration("hop", hop)
            if definition.hop > 10:
                raise error_at(hop.where, "hop is over 10 s.\nGive a shorter one.")
        if policy := options.get("overload"):
            definition.overload = str(policy.value).lower()
            if definition.overload not in OVERLOAD_POLICIES:
                fix = suggest(definition.overload, OVERLOAD_POLICIES)
                raise error_at(
                    policy.where, f"there is no overload policy '{policy.value}'.\n{fix}"
                )

    def read(self, path: Path) -> Outline:
        """Each file is read once, however often it is included."""
        return _read_once(path, self._files)

    def count_values(self, count: int, where: str) -> None:
        """Includes multiply what a file holds, so the limit on values is held here too."""
        self._values += count
        if self._values > MOST_VALUES:
            raise error_at(
                where, f"the graph and its includes hold over {MOST_VALUES} values.\nSplit it."
            )

    def past_includes(self, edge: Edge, where: str) -> Edge:
        """Follows an included graph's output to the node that makes it."""
        for _ in range(len(self.forwarded) + 1):
            if edge.node not in self.forwarded:
                return edge
            ports = self.forwarded[edge.node]
            if edge.port and edge.port not in ports:
                fix = suggest(edge.port, ports)
                raise error_at(where, f"'{edge.node}' has no output '{edge.port}'.\n{fix}")
            edge = ports[edge.port] if edge.port else next(iter(ports.values()))
        raise error_at(where, f"'{edge.node}' is part of a cycle.\nRead from an earlier node.")


class _Scope:
    """Adds the nodes of one outline. Its names for nodes and parameters hold only inside it."""

    def __init__(
        self, build: _Build, outline: Outline, prefix: str = "", outer: Sequence[Outline] = ()
    ) -> None:
        self._build = build
        self._outline = outline
        self._prefix = prefix  # `include/` for each graph that this one is inside
        self._nesting = (*outer, outline)
        self._outputs: dict[str, Edge] = {}
        build.count_values(len(outline.params), outline.where)

    def add_all(self, inputs: Mapping[str, Edge]) -> dict[str, Edge]:
        """For an included graph, takes the edges that feed its inputs, and gives its outputs."""
        above = None
        for name, node in self._outline.nodes.items():
            self.add(node, above, inputs.get(name))
            if name not in self._outputs:  # so a second output reads what the first does
                above = name
        return self._outputs

    def add(self, node: NodeOutline, above: str | None, fed_by: Edge | None = None) -> None:
        """`above` is what it reads by default. `fed_by` replaces an input of an included graph."""
        definition, forwarded = self._build.definition, self._build.forwarded
        if not _NAME.fullmatch(node.name):
            raise error_at(
                node.where, f"'{node.name}' cannot name a node.\nUse letters, digits, _ and -."
            )
        if len(definition.nodes) + len(forwarded) >= MOST_NODES:
            raise error_at(node.where, f"the graph has over {MOST_NODES} nodes.\nSplit it.")
        full_name = self._prefix + node.name
        params = {key: self._resolved(given) for key, given in node.params.items()}
        if node.is_include:
            forwarded[full_name] = self._include(node, params, above)
        elif fed_by:
            forwarded[full_name] = {"out": fed_by}
        else:
            declared = self._declare(node, params, above)
            is_output = isinstance(declared.node, Sink)
            if is_output:
                self._outputs[node.name] = declared.sources["in"]
            if not (is_output and self._prefix):  # an included graph's outputs are only its ports
                definition.nodes[full_name] = declared

    def _resolved(self, given: Given) -> Given:
        """The value, with those of the graph's parameters filled in."""
        if isinstance(given.value, Parameter):
            source = self._parameter(given.value, given.where)
            aliases = (*source.aliases, self._prefix + given.value.name)
            return replace(source, aliases=aliases, origin=source.origin or source)
        value = self._filled_in(given.value, given.where)
        return replace(given, value=value, origin=given.origin or given)

    def _filled_in(self, value: Any, where: str) -> Any:
        if isinstance(value, Parameter):
            return self._parameter(value, where).value
        self._build.count_values(1, where)
        if type(value) in (list, tuple):
            return type(value)(self._filled_in(item, where) for item in value)
        if type(value) is dict:
            return {key: self._filled_in(item, where) for key, item in value.items()}
        return value

    def _parameter(self, parameter: Parameter, where: str) -> Given:
        self._build.count_values(1, where)
        params = self._outline.params
        if parameter.name not in params:
            fix = suggest(parameter.name, params)
            raise error_at(where, f"'{parameter.name}' is not under `params:`.\n{fix}")
        return params[parameter.name]

    def _declare(self, node: NodeOutline, params: dict[str, Given], above: str | None) -> Declared:
        cls, full_name = node_class(node), self._prefix + node.name
        known = registry.parameters(cls)
        for key in list(params):
            name, dot, rest = key.partition(".")
            respelt = name.lower() + dot + rest
            if name not in known and respelt not in params:  # as in `dB: -6`
                params[respelt] = params.pop(key)
        for key in [key for key in params if "." in key and key.partition(".")[0] in known]:
            (name, *path), entry = key.split("."), params.pop(key)
            whole = params.get(name) or Given(known[name].get("default"), "", entry.folder)
            value = _with_entry(whole.value, path, entry, name)
            params[name] = replace(whole, value=value, where=entry.where)
        made = build_node(cls, full_name, params, node.where)
        vars(made).update(node.attributes)
        if node.attributes and isinstance(made, TensorNode):
            made.holds_attributes = True
        for key, given in params.items():
            for alias in given.aliases:
                self._build.definition.aliases.setdefault(alias, []).append((full_name, key))
        references = {
            key: self._edge(getattr(made, key), params[key].where if key in params else node.where)
            for key in cls.references
            if getattr(made, key) is not None
        }
        sources = self._sources(node, cls.input_ports, above)
        type_name = node.type if isinstance(node.type, str) else cls.__name__
        return Declared(full_name, type_name, made, node.where, sources, references, params)

    def _include(
        self, node: NodeOutline, params: dict[str, Given], above: str | None
    ) -> dict[str, Edge]:
        included = self.included_by(node)
        if node.type_name == INCLUDE:
            del params["path"]  # the others are settings of the included graph
        if len(self._nesting) > MOST_INCLUDE_DEPTH:
            raise error_at(
                node.where,
                f"includes nest over {MOST_INCLUDE_DEPTH} deep, or go in a circle.\n"
                "Remove this node.",
            )
        prefix = f"{self._prefix}{node.name}/"
        inner = _Scope(self._build, included.with_settings(params), prefix, self._nesting)
        outputs = inner.add_all(self._sources(node, included.input_names, above))
        if not outputs:
            raise error_at(node.where, f"{included.path.name} has no audio_out.\nAdd one to it.")
        return outputs

    def included_by(self, node: NodeOutline) -> Outline:
        if isinstance(node.type, Outline):
            return node.type
        if "path" not in node.params:
            raise error_at(
                node.where, f"node '{node.name}' includes no graph.\nAdd `path: other.yaml`."
            )
        given = self._resolved(node.params["path"])
        try:
            path = reader.find(str(given.value), given.folder)
            included = self._build.read(path)
        except HoplineError as error:
            raise error_at(node.where, str(error)) from None
        if any(outline.path == path for outline in self._nesting):
            raise error_at(node.where, f"{path.name} includes itself.\nRemove this node.")
        self._build.definition.includes[given.origin or given] = path
        return included

    def _sources(
        self, node: NodeOutline, ports: Sequence[str] | None, above: str | None
    ) -> dict[str, Edge]:
        """By input port. A node whose `ports` are None takes any number, and they are numbered."""
        written = node.sources
        if written is None:
            takes_none = ports is not None and len(ports) == 0
            written = [] if above is None or takes_none else [above]
        if isinstance(written, dict):
            by_port = written
        elif ports is not None and len(ports) == len(written):
            by_port = dict(zip(ports, written, strict=True))
        else:
            by_port = {str(index): source for index, source in enumerate(written)}
        where = node.place("from")
        fits = bool(by_port) if ports is None else set(by_port) == set(ports)
        if not fits:
            wanted = "some inputs" if ports is None else f"{len(ports)} input(s)"
            found = str(len(by_port))
            if ports and len(ports) == len(by_port):
                found = f"them as {', '.join(by_port)}"
            fix = self._how_to_connect(ports)
            if not (self._outline.input_names or self._outline.is_from_python or by_port):
                fix = "Add before it:  input: {type: audio_in}, or its like for video."
            raise error_at(where, f"node '{node.name}' takes {wanted}, but has {found}.\n{fix}")
        return {port: self._edge(by_port[port], where) for port in ports or by_port}

    def _how_to_connect(self, ports: Sequence[str] | None) -> str:
        is_python = self._outline.is_from_python
        if ports is None or len(ports) == 1:
            return "Pass what it reads after its type." if is_python else "Write `from: NODE`."
        if not ports:
            return "Pass it no node." if is_python else "Remove `from`."
        if is_python:
            return f"Pass them after its type, in order or by name: {', '.join(ports)}."
        example = ", ".join(f"{port}: NODE" for port in ports)
        return f"Write `from: {{{example}}}`."

    def _edge(self, source: str, where: str) -> Edge:
        node, _, port = source.partition(".")
        if node not in self._outline.nodes:
            fix = suggest(node, self._outline.nodes)
            raise error_at(where, f"there is no node '{node}'.\n{fix}")
        return Edge(self._prefix + node, port)
