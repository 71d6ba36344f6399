"""Gives each of a graph's ports its target."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from hopline.errors import HoplineError, suggest
from hopline.graph.graph import Graph
from hopline.nodes.media import targets


def bind(
    graph: Graph, given: str | Sequence[str] | Mapping[str, str] | None, flag: str
) -> dict[str, str]:
    """Where no two ports are of one kind, a target needs no name: a device or a text file goes to
    its own kind, and a media file or a URL to the sound and pictures that are left.

    Events that are given no target go to the terminal.
    """
    ports = graph.inputs if flag == "-i" else graph.outputs
    if isinstance(given, Mapping):
        for name in (name for name in given if name not in ports):
            raise HoplineError(f"the graph has no port '{name}'.\n{suggest(name, ports)}")
        given = [f"{name}={target}" for name, target in given.items()]
    bound: dict[str, str] = {}

    def assign(port: str, target: str) -> None:
        if port in bound:
            raise HoplineError(f"{flag} is given twice for '{port}'.\nGive it once.")
        bound[port] = target

    by_kind, unnamed = {graph._kinds(port)[0]: port for port in ports}, []
    for text in [given] if isinstance(given, str) else given or ():
        name, equals, target = text.partition("=")
        if equals and name in ports:
            assign(name, target)
        elif len(by_kind) == len(ports):
            unnamed.append(text)
        else:
            fix = suggest(name, ports) if equals else f"Write {flag} {ports[0]}={text}."
            raise HoplineError(f"{flag} {text} names none of the graph's ports.\n{fix}")
    media = [by_kind[kind] for kind in ("audio", "video") if kind in by_kind]
    for target in sorted(unnamed, key=lambda target: not targets.only_kind(target)):
        own = by_kind.get(targets.only_kind(target) or "")
        for port in [own] if own else [port for port in media if port not in bound] or ports[:1]:
            assign(port, target)
    for name in (name for name in ports if name not in bound):
        if graph._kinds(name) != ("events",):
            raise HoplineError(
                f"nothing is bound to '{name}'.\nAdd {flag} {f'{name}=' * (len(ports) > 1)}FILE."
            )
        bound[name] = targets.TERMINAL
    return {name: bound[name] for name in ports}
