"""How `hopline run` attends a live run: it shows it, ends it on a signal, and sums it up."""

from __future__ import annotations

from pathlib import Path

from hopline.graph.roles import Listener
from hopline.run.live import LiveRun
from hopline.tools import console, exits
from hopline.tools.commands.run_request import RunRequest, save_json
from hopline.tools.live_view import frame_counts, latency_sum, watch

_SIGTERM_SECONDS = 3  # to drain in. Whoever sent it will not ask twice, but may kill


def go_live(request: RunRequest) -> None:
    exits.had_live_run.set()
    live = LiveRun(request.graph, request.sources, request.sinks, **vars(request.options))
    attend(live, request.report, request.trace)


def attend(live: LiveRun, report: Path | None = None, trace: Path | None = None) -> None:
    try:
        with live:
            try:
                console.say(latency_sum(live.report()))
                if any(isinstance(bound.node, Listener) for bound in live.plan.nodes.values()):
                    # Its model may have taken seconds to load, and it shows nothing in silence.
                    console.say("Listening.")
                watch(live)
            except exits.Terminated:
                live.close(within=_SIGTERM_SECONDS)
            except KeyboardInterrupt:
                pass
    finally:
        figures = live.report()
        save_json(report, figures)
        if trace:
            save_json(trace, live.trace())
    counts = []
    if live.sound:
        counts.append("{hops} hops, {late_hops} late, {dropouts} dropouts".format(**figures))
    if "video" in figures:
        counts.append(frame_counts(figures["video"]))
    console.say(f"Ran {figures['seconds']:.1f} s: {'; '.join(counts)}.")
