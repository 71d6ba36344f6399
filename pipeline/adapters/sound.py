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
from hopline.graph.spec import Spec
from hopline.program.value import Array

GraphOrName = Graph | str | Path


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
    """Splits what a stream gives. Its graph must have exactly one output of sound."""
    parts = list(output.values()) if isinstance(output, dict) else [output]
    (sound,) = (part for part in parts if not isinstance(part, list))
    return sound, [event for part in parts if isinstance(part, list) for event in part]


def as_filter(graph: Graph, rate: int, channels: int, cancels_echo: bool = False) -> Graph:
    """The graph, with its sound brought back to the rate and the channels that went in.

    With `cancels_echo` it has the inputs `near` and `far`. Unless those are the graph's own, it
    comes after `cancel-echo`.
    """
    takes_far = cancels_echo and set(graph.inputs) == {"near", "far"}
    outputs, made = _filter_outputs(graph, rate, channels, takes_far)
    needs_canceller = cancels_echo and not takes_far
    if not needs_canceller and made.rate == rate and made.channels == channels:
        return graph
    hop = graph.definition.hop  # the options of an included graph do not apply
    build = GraphBuilder(hop=None if hop is None else f"{hop}s")
    near = build.add("audio_in", name="near")
    if takes_far:
        far = build.add("audio_in", name="far")
        inner = build.add_with_params(graph, near=near, far=far, name="filter")
    else:
        if needs_canceller:
            far = build.add("audio_in", name="far")
            near = build.add(load("cancel-echo"), near=near, far=far, name="echo")
        inner = build.add_with_params(graph, near, name="filter")
    for port, spec in outputs.items():
        edge = inner.port(port)
        if spec.kind == "events":
            build.add("events_out", edge)
        else:
            edge = build.add("downmix", edge) if spec.channels != channels else edge
            build.add("audio_out", build.add("resample", edge, rate=rate))
    return build.build()


def _filter_outputs(
    graph: Graph, rate: int, channels: int, takes_far: bool
) -> tuple[dict[str, Spec], Spec]:
    """The specs of all its outputs, and that of its sound. Raises if it cannot be a filter."""
    name = graph.definition.path.stem
    takes_sound = all("audio" in graph.kinds(port) for port in graph.inputs)
    if not takes_sound or not (len(graph.inputs) == 1 or takes_far):
        raise HoplineError(
            f"{name} cannot be a filter: its inputs are {list(graph.inputs)}.\n"
            "Give a graph with one input, of sound. In Pipecat, `near` and `far` need echo_of=."
        )
    outputs = graph.check(rate, channels)
    signals = [spec for spec in outputs.values() if spec.kind != "events"]
    if [spec.kind for spec in signals] != ["audio"]:
        raise HoplineError(
            f"{name} cannot be a filter: it gives {[spec.kind for spec in outputs.values()]}.\n"
            "Give a graph with one output of sound, and perhaps some of events."
        )
    (made,) = signals
    if made.channels != channels and channels != 1:
        raise HoplineError(
            f"{name} gives {made.channels} channels.\nPass channels={made.channels}."
        )
    return outputs, made
