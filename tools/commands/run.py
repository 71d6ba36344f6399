"""`hopline run`"""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hopline.errors import HoplineError, RunError
from hopline.tools import console, exits
from hopline.tools.commands import options

if TYPE_CHECKING:
    from hopline.run.live import LiveRun

_SIGTERM_SECONDS = 3  # to drain in. Whoever sent it will not ask twice, but may kill


def _save(path: Path | None, content: Any) -> None:
    from hopline.media.output_file import OutputFile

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
            help="A file, -, a URL, speaker[:NAME], virtual-mic, window or terminal."
            " With several, NAME=TARGET.",
        ),
    ] = None,
    settings: options.Settings = None,
    backend: options.Backend = "auto",
    force: options.Force = False,
    formats: Annotated[
        list[str] | None,
        typer.Option("--format", help="Folders: the outputs', as flac. Default: each input's."),
    ] = None,
    jobs: Annotated[
        int | None, typer.Option(min=1, help="Folders: files at once. Default: one for each core.")
    ] = None,
    ray: options.Ray = None,
    start: Annotated[float, typer.Option(min=0, help="Begin this many seconds into a file.")] = 0,
    duration: Annotated[
        float | None, typer.Option(min=0, help="Stop after this many seconds.")
    ] = None,
    track: Annotated[int | None, typer.Option(help="Which audio track of a file, from 1.")] = None,
    codec: Annotated[
        list[str] | None,
        typer.Option(
            help="h264, hevc, vp9, av1, ffv1, prores; aac, opus, mp3, flac, alac, pcm; and more. "
            "One of each kind."
        ),
    ] = None,
    quality: Annotated[
        int | None, typer.Option(min=0, max=63, help="The video codec's CRF: lower is better.")
    ] = None,
    bit_rate: Annotated[str | None, typer.Option(help="The sound's, as 96k.")] = None,
    allow_loss: Annotated[
        list[str] | None,
        typer.Option(
            help="Go on where an output would lose this: "
            "clipping, depth, layout, tracks or transparency."
        ),
    ] = None,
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
    size: Annotated[
        str | None, typer.Option(help="Live: ask the camera for this size, as 640x360.")
    ] = None,
    timeout: Annotated[
        float | None, typer.Option(min=0.1, help="Live: seconds to wait for a URL. Default: 5.")
    ] = None,
    ca_file: Annotated[
        Path | None,
        typer.Option(help="Live: for TLS, trust the certificates in this file, not the system's."),
    ] = None,
    block: Annotated[
        str | None, typer.Option(help="Live: the devices' block. Default: 5ms.")
    ] = None,
    slack: Annotated[
        str | None, typer.Option(help="Live: the margin for jitter. Default: measured.")
    ] = None,
    reconnect: Annotated[
        bool, typer.Option("--reconnect", help="Live: wait for a lost device or URL.")
    ] = False,
) -> None:
    """Run a graph on files, folders, pipes, devices or network streams."""
    from hopline import units
    from hopline.media import devices, targets
    from hopline.media.formats import Encoding
    from hopline.media.output_file import OutputFile
    from hopline.run.binding import bind
    from hopline.run.clashes import refuse_clashes
    from hopline.run.files import run_files
    from hopline.run.folders.jobs import is_folder

    loaded = options.load_graph(graph, settings)
    sources, sinks = bind(loaded, inputs, "-i"), bind(loaded, outputs, "-o")
    records = [str(path) for path in (report, trace) if path]
    is_batch = any(map(is_folder, sources.values()))
    refuse_clashes(loaded, sources, () if is_batch else sinks.values(), records)
    for flag, value in {"format": formats, "jobs": jobs, "ray": ray}.items():
        if value and not is_batch:
            raise HoplineError(f"--{flag} is for folders.\nRemove it, or give -i a folder.")
    codecs = tuple(name.lower() for name in codec or ())
    bits = options.parsed(units.bit_rate, "--bit-rate", bit_rate)
    encoding = Encoding(codecs, quality, bits, allowed_losses=tuple(allow_loss or ()))
    for path in records:
        OutputFile(path, force).discard()
    live_only = {
        "trace": trace,
        "channel": channel,
        "rate": rate,
        "size": size,
        "timeout": timeout,
        "ca-file": ca_file,
        "block": block,
        "slack": slack,
        "reconnect": reconnect or None,
    }
    if is_batch or not any(map(targets.is_live, (*sources.values(), *sinks.values()))):
        for flag in (flag for flag, value in live_only.items() if value is not None):
            raise HoplineError(f"--{flag} is for live runs.\nRemove it, or use a device or a URL.")
        if is_batch:
            from hopline.run.folders.run import run_batch
            from hopline.run.folders.work import Order
            from hopline.run.recipe import Recipe

            recipe = Recipe(graph, options.parse_settings(settings), backend)
            order = Order(recipe, "", force, duration, track, encoding, start)
            _sum_up(run_batch(order, sources, sinks, formats or (), jobs, ray, records), report)
            return
        figures = run_files(
            loaded, sources, sinks, backend, force, duration, track, encoding, start
        )
        _save(report, figures)
        written = ("events" if t == targets.TERMINAL else t for t in dict.fromkeys(sinks.values()))
        speed = f"{figures['speed']:.{int(figures['speed'] < 10)}f}× real time"
        speed += f", {figures['video']['fps']:.0f} frames a second" if "video" in figures else ""
        speed += ", from a damaged input" * bool(figures["damaged"])
        console.say(f"Wrote {', '.join(written)}: {figures['seconds']:.1f} s at {speed}.")
        return
    from hopline.run.live import LiveRun

    times = {
        name: float(options.parsed(units.seconds, f"--{name}", text))
        for name, text in (("block", block), ("slack", slack))
        if text
    }
    if any(seconds > 2 for seconds in times.values()):
        raise HoplineError("--block and --slack may be at most 2s.")
    exits.had_live_run.set()
    live = LiveRun(
        loaded, sources, sinks, backend=backend, start=start, duration=duration,
        rate=options.parsed(units.sample_rate, "--rate", rate), channel=channel, track=track,
        block=times.get("block", devices.DEFAULT_BLOCK_SECONDS), slack=times.get("slack"),
        size=options.parse_size(size) if size else None, reconnect=reconnect,
        timeout=timeout or targets.DEFAULT_TIMEOUT, ca_file=ca_file, codec=codecs, quality=quality,
        bit_rate=bits, allow_loss=encoding.allowed_losses, force=force, trace=bool(trace),
    )  # fmt: skip
    _attend(live, report, trace)


def _sum_up(figures: dict[str, Any], report: Path | None) -> None:
    _save(report, figures)
    summary = "Wrote {written} file(s), at {speed:.0f}× real time. Skipped {skipped}, already done."
    if figures["damaged"]:
        summary += " {damaged} damaged, and read only in part."
    if figures["left_out"]:
        summary += " Left out {left_out}."
    console.say(summary.format(**figures))
    if failed := [each for each in figures["files"] if each["status"] == "failed"]:
        listed = "".join(f"\n  {each['name']}: {each['messages'][0]}" for each in failed)
        raise RunError(f"{len(failed)} file(s) failed:{listed}")


def _attend(live: LiveRun, report: Path | None, trace: Path | None) -> None:
    from hopline.tools.live_view import latency_sum, watch

    try:
        with live:
            try:
                console.say(latency_sum(live.report()))
                watch(live)
            except exits.Terminated:
                live.close(within=_SIGTERM_SECONDS)
            except KeyboardInterrupt:
                pass
    finally:
        figures = live.report()
        _save(report, figures)
        events = live.sound and live.sound.session.trace
        _save(trace, events.as_json() if events else {"traceEvents": []})
    counts = ["{hops} hops, {late_hops} late, {dropouts} dropouts".format(**figures)] * bool(
        live.sound
    )
    if "video" in figures:
        counts.append("{frames} frames, {dropped_frames} dropped".format(**figures["video"]))
    console.say(f"Ran {figures['seconds']:.1f} s: {'; '.join(counts)}.")
