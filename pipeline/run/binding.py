"""Gives each of a graph's ports its target."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from typing import Literal

from hopline.api.graph import Graph
from hopline.errors import HoplineError, suggest
from hopline.media import targets

Side = Literal["input", "output"]
Targets = str | Sequence[str] | Mapping[str, str]
"""One target, a list of them, or a dict by port."""


def _is_a_name(text: str, graph: Graph) -> bool:
    """Whether what stands before an = is meant as a port, and is no part of a path or a URL."""
    return text in graph.definition.nodes or bool(re.fullmatch(r"[^/\\:]+", text))


def _require_a_stream(url: str, kind: str) -> None:
    if not (targets.scheme_of(url) or targets.is_camera(url)):
        raise HoplineError(
            f"cannot open {targets.shown(url)}.\n"
            "Streams may be udp, tcp, rtp, rtsp, rtsps, rtmp, rtmps or srt, followed by ://."
        )
    if kind not in ("audio", "video"):
        raise HoplineError(f"{targets.shown(url)} cannot carry {kind}.\nName a file.")


def bind(graph: Graph, given: Targets | None, side: Side) -> dict[str, str]:
    """The target of each input port, or of each output port. A text may be `PORT=TARGET`.

    Where no two ports are of one kind, a target needs no name: a device or a text file goes to
    its own kind, and a media file or a URL to the sound and pictures that are left.
    Events that are given no target go to the terminal.
    """
    ports = graph.inputs if side == "input" else graph.outputs
    named, unnamed = _sorted_out(graph, given, ports, side)
    bound: dict[str, str] = {}

    def assign(port: str, target: str) -> None:
        if port in bound:
            raise HoplineError(f"the {side} option is given twice for '{port}'.\nGive it once.")
        if not target:
            raise HoplineError(f"the {side} option gives '{port}' an empty name.\nName a file.")
        if targets.is_url(target):
            _require_a_stream(target, graph.kinds(port)[0])
        bound[port] = target

    for port, target in named:
        assign(port, target)
    by_kind = {graph.kinds(port)[0]: port for port in ports}
    if unnamed and len(by_kind) < len(ports):
        shown = targets.shown(unnamed[0])
        raise HoplineError(
            f"{side}={shown!r} names none of the graph's ports.\n"
            f"Write {side}={f'{ports[0]}={shown}'!r}."
        )
    media = [by_kind[kind] for kind in ("audio", "video") if kind in by_kind]
    for target in sorted(unnamed, key=lambda target: not targets.only_kind(target)):
        own = by_kind.get(targets.only_kind(target) or "")
        free = [own] if own else [port for port in media if port not in bound]
        for port in free or ports[:1]:
            assign(port, target)
    for port in ports:
        if port not in bound and graph.kinds(port) != ("events",):
            example = f"{port}=FILE" if len(ports) > 1 else "FILE"
            raise HoplineError(f"nothing is bound to '{port}'.\nAdd {side}={example!r}.")
    return {port: bound.get(port, targets.TERMINAL) for port in ports}


def _sorted_out(
    graph: Graph, given: Targets | None, ports: Sequence[str], side: Side
) -> tuple[list[tuple[str, str]], list[str]]:
    """The targets that name their port, each after that port, and the targets that name none."""
    if isinstance(given, Mapping):
        for name in given:
            if name not in ports:
                raise HoplineError(f"the graph has no port '{name}'.\n{suggest(name, ports)}")
        return [(name, str(target)) for name, target in given.items()], []
    named, unnamed = [], []
    for text in [given] if isinstance(given, str) else given or ():
        name, equals, target = text.partition("=")
        is_a_file = side == "input" and os.path.lexists(text)
        if equals and name in ports:
            named.append((name, target))
        elif equals and _is_a_name(name, graph) and not is_a_file:
            fix = suggest(name, ports)
            if not targets.is_url(text):
                fix += f" For a file of that name, write ./{text}"
            shown = targets.shown(text)
            raise HoplineError(f"{side}={shown!r} names none of the graph's ports.\n{fix}")
        else:
            unnamed.append(text)
    return named, unnamed
