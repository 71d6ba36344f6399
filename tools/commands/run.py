"""`hopline run`"""

from __future__ import annotations

import contextlib
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hopline.errors import HoplineError
from hopline.tools import console
from hopline.tools.commands import options

if TYPE_CHECKING:
    from hopline.tools.live_run import LiveRun


def _parsed(parse: Any, flag: str, text: str | None) -> Any:
    try:
        return None if text is None else parse(text)
    except ValueError as error:
        raise HoplineError(f"{flag}: {error}.") from None


def _save(path: Path | None, content: Any) -> None:
    from hopline.nodes.media.output_file import OutputFile

    if path:
        OutputFile(path, force=True).write(json.dumps(content, indent=1).encode())


def run(
    graph: options.GraphName,
    inputs: options.Inputs = None,
    outputs: Annotated[
        list[str] | None,
        typer.Option(
            "-o",
            "--output",
            help="A file, -, speaker[:NAME] or virtual-mic. With several, NAME=TARGET.",
        ),
    ] = None,
    settings: options.Settings = None,
    backend: options.Backend = "auto",
    force: options.Force = False,
    duration: Annotated[
        float | None, typer.Option(min=0, help="Stop after this many seconds.")
    ] = None,
    track: Annotated[int | None, typer.Option(help="Which audio track of a file, from 1.")] = None,
    report: Annotated[
        Path | None, typer.Option(help="Write the run's figures here, as JSON.")
    ] = None,
    trace: Annotated[Path | None, typer.Option(help="Live: write a Perfetto trace here.")] = None,
    channel: Annotated[
        int | None, typer.Option(help="Live: take this microphone channel, from 1.")
    ] = None,
    rate: Annotated[
        str | None, typer.Option(help="Live: open devices at this rate, not their own.")
    ] = None,
    block: Annotated[
        str | None, typer.Option(help="Live: the devices' block. Default: 5ms.")
    ] = None,
    slack: Annotated[
        str | None, typer.Option(help="Live: the margin for jitter. Default: measured.")
    ] = None,
    reconnect: Annotated[
        bool, typer.Option("--reconnect", help="Live: wait for a lost device.")
    ] = False,
) -> None:
    """Run a graph on files, pipes or devices."""
    from hopline import units
    from hopline.nodes.media import devices
    from hopline.nodes.media.output_file import OutputFile
    from hopline.tools.file_run import refuse_clashes, run_files

    loaded = options.load_graph(graph, settings)
    sources, targets = (
        options.by_port(inputs, loaded.inputs, "-i"),
        options.by_port(outputs, loaded.outputs, "-o"),
    )
    records = [str(path) for path in (report, trace) if path]
    refuse_clashes(
        sources, [target for target in targets.values() if not devices.is_speaker(target)] + records
    )
    for path in records:
        OutputFile(path, force).discard()
    live_only = {
        "trace": trace,
        "channel": channel,
        "rate": rate,
        "block": block,
        "slack": slack,
        "reconnect": reconnect or None,
    }
    if not any(map(devices.is_microphone, sources.values())) and not any(
        map(devices.is_speaker, targets.values())
    ):
        for flag in (flag for flag, value in live_only.items() if value is not None):
            raise HoplineError(f"--{flag} is for live runs.\nRemove it, or use mic or speaker.")
        figures = run_files(loaded, sources, targets, backend, force, duration, track)
        _save(report, figures)
        console.say(
            f"Wrote {', '.join(targets.values())}: "
            f"{figures['seconds']:.1f} s at {figures['speed']:.0f}× real time."
        )
        return
    from hopline.tools.live_run import LiveRun

    times = {
        name: float(_parsed(units.seconds, f"--{name}", text))
        for name, text in (("block", block), ("slack", slack))
        if text
    }
    if any(seconds > 2 for seconds in times.values()):
        raise HoplineError("--block and --slack may be at most 2s.")
    live = LiveRun(
        loaded, next(iter(sources.values())), targets, backend=backend, duration=duration,
        rate=_parsed(units.sample_rate, "--rate", rate), channel=channel, track=track,
        block=times.get("block", devices.DEFAULT_BLOCK_SECONDS), slack=times.get("slack"),
        reconnect=reconnect, force=force, trace=bool(trace),
    )  # fmt: skip
    _attend(live, report, trace)


def _attend(live: LiveRun, report: Path | None, trace: Path | None) -> None:
    from hopline.tools.live_view import latency_sum, watch

    try:
        with live, contextlib.suppress(KeyboardInterrupt):
            console.say(latency_sum(live.report()["latency_ms"]))
            watch(live)
    finally:
        figures = live.report()
        _save(report, figures)
        _save(trace, live._session.trace and live._session.trace.as_json())
    console.say(
        f"Ran {figures['seconds']:.1f} s: {figures['hops']} hops, "
        f"{figures['late_hops']} late, {figures['dropouts']} dropouts."
    )
