"""`hopline run`: its options, and the choice between files, a folder, text and a live run."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from hopline.errors import HoplineError
from hopline.tools import exits
from hopline.tools.commands import options

_LONGEST_MARGIN_SECONDS = 2


def run(
    graph: options.GraphName,
    inputs: options.Inputs = None,
    outputs: Annotated[
        list[str] | None,
        typer.Option(
            "-o",
            "--output",
            help="A file, -, a URL, speaker[:NAME], virtual-mic, window, camera[:N] or terminal."
            " With several, NAME=TARGET.",
        ),
    ] = None,
    settings: options.Settings = None,
    backend: options.Backend = "auto",
    threads: options.Threads = None,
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
    trace: Annotated[
        Path | None, typer.Option(help="Write each node's times here, for Perfetto.")
    ] = None,
    tap: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NODE=FILE", help="Also write this node's output: audio, .npy or .png."
        ),
    ] = None,
    realtime: Annotated[
        bool,
        typer.Option("--realtime", help="Files: run as if live, and fail if the budget is missed."),
    ] = False,
    channel: Annotated[
        str | None, typer.Option(help="Live: take only these microphone channels, as 2 or 1,2.")
    ] = None,
    rate: Annotated[
        str | None, typer.Option(help="Live: open devices at this rate. Text: speak at it.")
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
    from hopline.engine.timed_feed import Profile
    from hopline.media import targets
    from hopline.media.formats import Encoding
    from hopline.media.output_file import OutputFile
    from hopline.run.binding import bind
    from hopline.run.clashes import refuse_clashes
    from hopline.run.folders.jobs import is_folder
    from hopline.run.folders.work import Order
    from hopline.run.recipe import Recipe
    from hopline.run.taps import parse_taps
    from hopline.tools.commands import run_offline
    from hopline.tools.commands.reports import save_json, save_report_and_trace

    loaded = options.load_graph(graph, settings)
    sources, sinks = bind(loaded, inputs, "input"), bind(loaded, outputs, "output")
    taps = parse_taps(tap or ())
    records = [str(path) for path in (report, trace) if path]
    is_batch = not loaded.takes_text and any(map(is_folder, sources.values()))
    tap_files = [each.file for each in taps]
    refuse_clashes(loaded, sources, () if is_batch else sinks.values(), records + tap_files)
    if is_batch:
        for_one_file = {"trace": trace, "tap": tap or None, "realtime": realtime or None}
        _refuse(for_one_file, "is for single files.\nRemove it, or give -i one of them.")
    else:
        for_folders = {"format": formats or None, "jobs": jobs, "ray": ray or None}
        _refuse(for_folders, "is for folders.\nRemove it, or give -i a folder.")
    codecs = tuple(name.lower() for name in codec or ())
    bits = options.parsed(units.bit_rate, "--bit-rate", bit_rate)
    encoding = Encoding(codecs, quality, bits, allowed_losses=tuple(allow_loss or ()))
    for path in records:
        OutputFile(path, force).discard()
    live_only = {
        "channel": options.parsed(options.channel_numbers, "--channel", channel),
        "rate": options.parsed(units.sample_rate, "--rate", rate),
        "size": options.parse_size(size) if size else None,
        "timeout": timeout,
        "ca_file": ca_file,
        "block": _margin("--block", block),
        "slack": _margin("--slack", slack),
        "reconnect": reconnect or None,
    }
    if loaded.takes_text:
        from hopline.run.live_options import LiveOptions
        from hopline.tools.commands.run_text import speak

        timed = {"start": start or None, "duration": duration, "realtime": realtime or None}
        timed |= {name: live_only.pop(name) for name in ("channel", "size", "timeout", "ca_file")}
        _refuse(timed | {"track": track}, "does not apply to text.\nRemove it.")
        chosen = LiveOptions(
            backend, threads, codec=codecs, quality=quality, bit_rate=bits,
            allow_loss=encoding.allowed_losses, force=force, tap=tap or (),
            **{name: value for name, value in live_only.items() if value is not None},
        )  # fmt: skip
        speak(loaded, sources[loaded.inputs[0]], sinks, chosen, report, trace)
        return
    if not is_batch and any(map(targets.is_live, (*sources.values(), *sinks.values()))):
        from hopline.run.live import LiveRun
        from hopline.tools.commands.run_live import attend

        _refuse({"realtime": realtime or None}, "is for files, and this run is live.\nRemove it.")
        exits.had_live_run.set()
        live = LiveRun(
            loaded, sources, sinks, backend=backend, start=start, duration=duration, track=track,
            codec=codecs, quality=quality, bit_rate=bits, allow_loss=encoding.allowed_losses,
            force=force, tap=tap or (), trace=bool(trace), time_nodes=bool(report),
            threads=threads,
            **{name: value for name, value in live_only.items() if value is not None},
        )  # fmt: skip
        attend(live, report, trace)
        return
    fix = "Remove it, or use a device or a URL."
    if rate and not channel:
        fix += " A file keeps its own rate, unless the graph ends with a `resample` node."
    _refuse(live_only, f"is for live runs.\n{fix}")
    recipe = Recipe(graph, options.parse_settings(settings), backend, threads=threads)
    order = Order(recipe, "", force, duration, track, encoding, start)
    if is_batch:
        figures = run_offline.on_folder(sources, sinks, order, formats or (), jobs, ray, records)
        save_json(report, figures)
        run_offline.sum_up_folder(figures)
    else:
        profile = Profile(keeps_trace=bool(trace)) if records else None
        figures = run_offline.on_files(loaded, sources, sinks, order, taps, profile, realtime)
        save_report_and_trace(report, figures, trace, profile)
        run_offline.sum_up_files(figures, sinks)
        if realtime:
            run_offline.sum_up_realtime(loaded, figures)


def _refuse(values: dict[str, Any], reason: str) -> None:
    """Refuses any of these options that was given."""
    if given := [name for name, value in values.items() if value is not None]:
        raise options.MisplacedOptions([f"--{name.replace('_', '-')}" for name in given], reason)


def _margin(flag: str, text: str | None) -> float | None:
    from hopline import units

    if not text:
        return None
    if (seconds := options.parsed(units.seconds, flag, text)) > _LONGEST_MARGIN_SECONDS:
        raise HoplineError(f"--block and --slack may be at most {_LONGEST_MARGIN_SECONDS}s.")
    return float(seconds)
