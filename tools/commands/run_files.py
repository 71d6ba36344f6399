"""What `hopline run` shows while it works on files."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from hopline.api.graph import Graph
from hopline.errors import RunError
from hopline.live.budget import blame
from hopline.media.targets import TERMINAL
from hopline.run.files import run_files
from hopline.tools import console
from hopline.tools.commands.run_request import RunRequest


def process_files(request: RunRequest, realtime: bool) -> None:
    options, profile = request.options, request.new_profile()
    with console.progress() as show:
        figures = run_files(
            request.graph,
            request.sources,
            request.sinks,
            backend=options.backend,
            force=options.force,
            seconds=options.duration,
            track=options.track,
            encoding=options.for_encoders(),
            start=options.start,
            on_progress=show,
            taps=options.taps,
            profile=profile,
            realtime=realtime,
            threads=options.threads,
        )
    request.save_records(figures, profile)
    _sum_up(figures, request.sinks)
    if realtime:
        _sum_up_realtime(request.graph, figures)


def _sum_up(figures: Mapping[str, Any], sinks: Mapping[str, str]) -> None:
    written = ["events" if sink == TERMINAL else sink for sink in dict.fromkeys(sinks.values())]
    decimals = 1 if figures["speed"] < 10 else 0
    speed = f"{figures['speed']:.{decimals}f}× real time"
    if "video" in figures:
        speed += f", {figures['video']['fps']:.0f} frames a second"
    if figures["damaged"]:
        speed += ", from a damaged input"
    console.say(f"Wrote {', '.join(written)}: {figures['seconds']:.1f} s at {speed}.")


def _sum_up_realtime(graph: Graph, figures: Mapping[str, Any]) -> None:
    """Raises if the run has missed its budget."""
    budget, problems = graph.definition.budget, []
    for kind, track in figures["realtime"].items():
        hops = f"{track['hops']} {'frames' if kind == 'video' else 'hops'}"
        allowed = f"{track['allowed_latency_ms']:g} ms"
        limit = f"a budget of {allowed}" if budget else f"the {allowed} in which it keeps up"
        latency = f"The latency reached {track['worst_latency_ms']:g} ms, against {limit}."
        if track["late_hops"]:
            problems.append(f"{track['late_hops']} of {hops} were late. {latency}")
        elif not track["keeps_up"]:
            problems.append(f"Its {hops} took longer than they last, so it falls behind.")
        else:
            console.say(f"All {hops} were in time. {latency}")
            continue
        if track["slowest_node"]:
            where, node = blame(graph.definition, track["slowest_node"])
            problems.append(f"{where}: most of the time went into {node}.")
    if problems:
        raise RunError("\n".join([*problems, "`hopline plan` shows what each node takes."]))
