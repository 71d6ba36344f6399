"""What the frameworks have in common: 16-bit samples, and filters that keep their format."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hopline.api.builder import GraphBuilder
from hopline.api.graph import Graph, load
from hopline.errors import HoplineError
from hopline.events import Event
from hopline.program.value import Array

GraphOrName = Graph | str | Path
_INNER = "filter"


def samples_of(pcm: bytes | memoryview, channels: int) -> Array:
    """Float32 (channels, n), from interleaved 16-bit samples."""
    return np.frombuffer(pcm, np.int16).reshape(-1, channels).T / np.float32(32768)


def pcm_of(samples: Array) -> bytes:
    whole: Array = np.rint(samples.T * 32768).clip(-32768, 32767).astype(np.int16)
    return whole.tobytes()


def graph_of(graph: GraphOrName, settings: Mapping[str, Any]) -> Graph:
    if not isinstance(graph, Graph):
        return load(graph, **settings)
    if settings:
        raise HoplineError("a Graph has its settings already.\nGive them to hopline.load.")
    return graph


def sound_and_events(output: Any) -> tuple[Array, list[Event]]:
    """From what a stream gives, where its graph has one output of sound."""
    parts = list(output.values()) if isinstance(output, dict) else [output]
    (sound,) = (part for part in parts if not isinstance(part, list))
    return sound, [event for part in parts if isinstance(part, list) for event in part]


def as_filter(graph: Graph, rate: int, channels: int, cancels_echo: bool = False) -> Graph:
    """The graph, with its sound brought back to the rate and the channels that went in.

    With `cancels_echo` it has the inputs `near` and `far`. Unless those are the graph's own, it
    comes after `cancel-echo`.
    """
    name, has_far = graph.definition.path.stem, set(graph.inputs) == {"near", "far"}
    takes_sound = all("audio" in graph.kinds(port) for port in graph.inputs)
    if not takes_sound or not (len(graph.inputs) == 1 or (has_far and cancels_echo)):
        raise HoplineError(
            f"{name} cannot be a filter: its inputs are {list(graph.inputs)}.\n"
            "Give a graph with one input, of sound. In Pipecat, `near` and `far` need echo_of=."
        )
    specs = graph.check(rate, channels)
    sounds = [port for port, spec in specs.items() if spec.kind != "events"]
    if len(sounds) != 1 or (made := specs[sounds[0]]).kind != "audio":
        raise HoplineError(
            f"{name} cannot be a filter: it gives {[spec.kind for spec in specs.values()]}.\n"
            "Give a graph with one output of sound, and perhaps some of events."
        )
    if made.channels != channels and channels != 1:
        raise HoplineError(
            f"{name} gives {made.channels} channels.\nPass channels={made.channels}."
        )
    if has_far == cancels_echo and made.rate == rate and made.channels == channels:
        return graph
    build = GraphBuilder()
    heard = build.add("audio_in", name="near")
    if cancels_echo:
        canceller = graph if has_far else load("cancel-echo")
        far = build.add("audio_in", name="far")
        heard = build.add(canceller, near=heard, far=far, name=_INNER if has_far else "echo")
    inner = heard if has_far else build.add(graph, heard, name=_INNER)
    for port in specs:
        edge = inner.port(port) if len(specs) > 1 else inner
        if port in sounds:
            edge = build.add("downmix", edge) if made.channels != channels else edge
            build.add("audio_out", build.add("resample", edge, rate=rate))
        else:
            build.add("events_out", edge)
    whole = build.build()
    aliases = whole.definition.aliases  # so that live parameters keep the names that users know
    aliases |= {alias.removeprefix(f"{_INNER}/"): uses for alias, uses in aliases.items()}
    return whole
