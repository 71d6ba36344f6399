"""What `hopline run` shows while a graph speaks."""

from __future__ import annotations

from hopline.media import targets
from hopline.run.text import run_text
from hopline.tools import console, exits
from hopline.tools.commands.run_request import RunRequest


def speak(request: RunRequest) -> None:
    graph, sinks, options = request.graph, request.sinks, request.options
    source, profile = request.sources[graph.inputs[0]], request.new_profile()
    if any(map(targets.is_speaker, sinks.values())):
        exits.had_live_run.set()
        figures = run_text(graph, source, sinks, options, profile)
        summary = f"Played {figures['seconds']:.1f} s."
    else:
        with console.progress() as show:
            figures = run_text(graph, source, sinks, options, profile, show)
        files = ", ".join(sink for sink in sinks.values() if sink != targets.TERMINAL) or "events"
        summary = f"Wrote {files}: {figures['seconds']:.1f} s at {figures['speed']:.1f}× real time."
    request.save_records(figures, profile)
    console.say(summary)
