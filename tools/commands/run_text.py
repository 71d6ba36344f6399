"""What `hopline run` shows while a graph speaks."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from hopline.api.graph import Graph
from hopline.engine.timed_feed import Profile
from hopline.media import targets
from hopline.run.live_options import LiveOptions
from hopline.run.text import run_text
from hopline.tools import console, exits
from hopline.tools.commands.reports import save_report_and_trace


def speak(
    graph: Graph,
    source: str,
    sinks: Mapping[str, str],
    options: LiveOptions,
    report: Path | None,
    trace: Path | None,
) -> None:
    profile = Profile(keeps_trace=bool(trace)) if report or trace else None
    if any(map(targets.is_speaker, sinks.values())):
        exits.had_live_run.set()
        figures = run_text(graph, source, sinks, options, profile)
        summary = f"Played {figures['seconds']:.1f} s."
    else:
        with console.progress() as show:
            figures = run_text(graph, source, sinks, options, profile, show)
        files = ", ".join(sink for sink in sinks.values() if sink != targets.TERMINAL) or "events"
        summary = f"Wrote {files}: {figures['seconds']:.1f} s at {figures['speed']:.1f}× real time."
    save_report_and_trace(report, figures, trace, profile)
    console.say(summary)
