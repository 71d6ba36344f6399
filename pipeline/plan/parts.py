"""Cuts a graph into its sound and its pictures, which a live run keeps apart."""

from __future__ import annotations

from dataclasses import replace

from hopline.errors import HoplineError
from hopline.graph.definition import Declared, Definition, Edge
from hopline.graph.node import Sink, Source
from hopline.graph.outline import error_at
from hopline.plan.bound import in_order
from hopline.plan.plan import Plan


def _reached(definition: Definition, source: str) -> set[str]:
    """The source, and every node that its signal reaches."""
    names = {source}
    for each in in_order(definition):
        if any(edge.node in names for edge in each.sources.values()):
            names.add(each.name)
    return names


def _with_nodes(definition: Definition, nodes: dict[str, Declared]) -> Definition:
    for each in nodes.values():
        if any(edge.node not in nodes for edge in (each.sources | each.references).values()):
            raise error_at(
                each.where,
                f"node '{each.name}' joins sound and pictures, which run apart when live.\n"
                "Run this graph on files. In `hopline run`, events alone can cross to pictures.",
            )
    aliases = {
        a: [use for use in uses if use[0] in nodes] for a, uses in definition.aliases.items()
    }
    return replace(
        definition, nodes=nodes, aliases={a: uses for a, uses in aliases.items() if uses}
    )


def fed_by(definition: Definition, source: str) -> Definition:
    """The part of a graph that one input feeds. No node of it may read another."""
    reached = _reached(definition, source)
    return _with_nodes(definition, {n: x for n, x in definition.nodes.items() if n in reached})


def by_kind(plan: Plan) -> dict[str, Plan]:
    """A plan for each kind of input.

    Where events cross, the sound's plan gains an output and the pictures' an input, of one name.
    """
    ports = {spec.kind: port for port, spec in plan.inputs.items()}
    heard = {port: spec for port, spec in plan.inputs.items() if spec.kind == "audio"}
    if len(plan.inputs) == 1 or len(heard) == len(plan.inputs):
        return dict.fromkeys(ports, plan)
    if len(plan.inputs) > len(heard) + 1 or ports.keys() != {"audio", "video"}:
        raise HoplineError(
            "a live run takes inputs of sound, and at most one of pictures.\n"
            "Run this graph on files."
        )
    definition, filmed = plan.definition, _reached(plan.definition, ports["video"])
    sound = {name: each for name, each in definition.nodes.items() if name not in filmed}
    pictures, given = {}, {ports["video"]: plan.inputs[ports["video"]]}
    for name in (name for name in definition.nodes if name in filmed):
        each = definition.nodes[name]
        sources = dict(each.sources)
        for port, edge in each.sources.items():
            if edge.node in sound and (spec := plan.nodes[name].inputs[port]).kind == "events":
                bridge = f"{edge.node}/{edge.port or 'events'}"
                sound[bridge] = Declared(bridge, "events_out", Sink(), each.where, {"in": edge}, {})
                pictures[bridge] = Declared(bridge, "events_in", Source(), each.where, {}, {})
                sources[port], given[bridge] = Edge(bridge), spec
        pictures[name] = replace(each, sources=sources)
    picture_taps = [name for name, edge in plan.taps.items() if edge.node in filmed]
    sound_taps = [name for name in plan.taps if name not in picture_taps]
    return {
        "audio": Plan(_with_nodes(definition, sound), heard, plan.backend, taps=sound_taps),
        "video": Plan(_with_nodes(definition, pictures), given, plan.backend, taps=picture_taps),
    }
