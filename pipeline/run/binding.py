"""Gives each of a graph's ports its target."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence

from hopline.api.graph import Graph
from hopline.errors import HoplineError, suggest
from hopline.media import targets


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
        if not target:
            raise HoplineError(f"{flag} gives '{port}' an empty name.\nName a file.")
        if targets.is_url(target):
            _require_a_stream(target, graph.kinds(port)[0])
        bound[port] = target

    by_kind, unnamed = {graph.kinds(port)[0]: port for port in ports}, []
    for text in [given] if isinstance(given, str) else given or ():
        name, equals, target = text.partition("=")
        shown, is_there = targets.shown(text), flag == "-i" and os.path.lexists(text)
        if equals and name in ports:
            assign(name, target)
        elif equals and _is_a_name(name, graph) and not is_there:
            fix = suggest(name, ports)
            if not targets.is_url(text):
                fix += f" For a file of that name, write ./{text}"
            raise HoplineError(f"{flag} {shown} names none of the graph's ports.\n{fix}")
        elif len(by_kind) == len(ports):
            unnamed.append(text)
        else:
            raise HoplineError(
                f"{flag} {shown} names none of the graph's ports.\nWrite {flag} {ports[0]}={shown}."
            )
    media = [by_kind[kind] for kind in ("audio", "video") if kind in by_kind]
    for target in sorted(unnamed, key=lambda target: not targets.only_kind(target)):
        own = by_kind.get(targets.only_kind(target) or "")
        for port in [own] if own else [port for port in media if port not in bound] or ports[:1]:
            assign(port, target)
    for name in (name for name in ports if name not in bound):
        if graph.kinds(name) != ("events",):
            raise HoplineError(
                f"nothing is bound to '{name}'.\nAdd {flag} {f'{name}=' * (len(ports) > 1)}FILE."
            )
        bound[name] = targets.TERMINAL
    return {name: bound[name] for name in ports}
