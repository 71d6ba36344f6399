"""What `hopline run` shows while it works on files or on a folder."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from hopline.api.graph import Graph
from hopline.engine.timed_feed import Profile
from hopline.errors import RunError
from hopline.live.budget import blame
from hopline.media.targets import TERMINAL
from hopline.run.files import run_files
from hopline.run.folders.run import run_batch
from hopline.run.folders.work import Order, Outcome
from hopline.run.taps import TapTarget
from hopline.tools import console


def on_files(
    graph: Graph,
    sources: Mapping[str, str],
    sinks: Mapping[str, str],
    order: Order,
    taps: Sequence[TapTarget],
    profile: Profile | None,
    realtime: bool,
) -> dict[str, Any]:
    with console.progress() as show:
        return run_files(
            graph, sources, sinks, order.recipe.backend, order.force, order.seconds, order.track,
            order.encoding, order.start, show, taps, profile, realtime, order.recipe.threads,
        )  # fmt: skip


def sum_up_files(figures: Mapping[str, Any], sinks: Mapping[str, str]) -> None:
    written = ["events" if sink == TERMINAL else sink for sink in dict.fromkeys(sinks.values())]
    decimals = 1 if figures["speed"] < 10 else 0
    speed = f"{figures['speed']:.{decimals}f}× real time"
    if "video" in figures:
        speed += f", {figures['video']['fps']:.0f} frames a second"
    if figures["damaged"]:
        speed += ", from a damaged input"
    console.say(f"Wrote {', '.join(written)}: {figures['seconds']:.1f} s at {speed}.")


def sum_up_realtime(graph: Graph, figures: Mapping[str, Any]) -> None:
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


def on_folder(
    sources: Mapping[str, str],
    sinks: Mapping[str, str],
    order: Order,
    formats: Sequence[str],
    jobs: int | None,
    ray: str | None,
    records: Sequence[str],
) -> dict[str, Any]:
    with console.progress() as show:

        def tell(outcome: Outcome, done: int, total: int) -> None:
            show(f"{done}/{total} files", done, total)
            if not console.is_terminal():
                console.say(f"{done}/{total} {outcome.name}: {outcome.status}")
            if outcome.status != "failed":  # failures are listed at the end
                for message in outcome.messages:
                    console.say(f"warning: {outcome.name}: {message}.")

        return run_batch(order, sources, sinks, formats, jobs, ray, records, tell)


def sum_up_folder(figures: Mapping[str, Any]) -> None:
    summary = "Wrote {written} file(s), at {speed:.0f}× real time. Skipped {skipped}, already done."
    if figures["damaged"]:
        summary += " {damaged} damaged, and read only in part."
    if figures["left_out"]:
        summary += " Left out {left_out}."
    console.say(summary.format(**figures))
    if failed := [each for each in figures["files"] if each["status"] == "failed"]:
        listed = "".join(f"\n  {each['name']}: {each['messages'][0]}" for each in failed)
        raise RunError(f"{len(failed)} file(s) failed:{listed}")
