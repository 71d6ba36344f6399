"""`hopline run`: its options, and the choice between files, a folder, text and a live run."""

from __future__ import annotations

import gc
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hopline.errors import HoplineError
from hopline.tools.commands import options

if TYPE_CHECKING:
    from hopline.tools.commands.run_request import Kind

_LONGEST_MARGIN_SECONDS = 2
_ONLY_FOR_FOLDERS = ("format", "jobs", "ray")
_ONLY_FOR_LIVE = ("channel", "rate", "size", "timeout", "ca_file", "block", "slack", "reconnect")
_NOT_FOR_FOLDERS = ("trace", "tap", "realtime")
_NOT_FOR_TEXT = ("start", "duration", "realtime", "channel", "size", "timeout", "ca_file", "track")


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
    with _importing():
        from hopline import units
        from hopline.run.binding import bind
        from hopline.run.live_options import LiveOptions
        from hopline.run.recipe import Recipe
        from hopline.tools.commands.run_request import RunRequest

    loaded = options.load_graph(graph, settings)
    sources, sinks = bind(loaded, inputs, "input"), bind(loaded, outputs, "output")
    for_live = _given(
        channel=options.parsed(options.channel_numbers, "--channel", channel),
        rate=options.parsed(units.sample_rate, "--rate", rate),
        size=options.parse_size(size) if size else None,
        timeout=timeout,
        ca_file=ca_file,
        block=_margin("--block", block),
        slack=_margin("--slack", slack),
        reconnect=reconnect,
    )
    excerpt = _given(start=start or None, duration=duration, track=track)
    chosen = LiveOptions(
        backend=backend,
        threads=threads,
        codec=tuple(name.lower() for name in codec or ()),
        quality=quality,
        bit_rate=options.parsed(units.bit_rate, "--bit-rate", bit_rate),
        allow_loss=tuple(allow_loss or ()),
        force=force,
        tap=tuple(tap or ()),
        trace=bool(trace),
        time_nodes=bool(report),
        **for_live,
        **excerpt,
    )
    request = RunRequest(loaded, sources, sinks, chosen, report, trace)
    request.refuse_clashes()
    others = _given(
        trace=trace,
        tap=tap or None,
        realtime=realtime,
        format=formats or None,
        jobs=jobs,
        ray=ray or None,
    )
    _refuse_misplaced(request.kind, [*for_live, *excerpt, *others])
    request.refuse_to_replace_files()

    match request.kind:
        case "text":
            from hopline.tools.commands.run_text import speak

            speak(request)
        case "live":
            from hopline.tools.commands.run_live import go_live

            go_live(request)
        case "folder":
            from hopline.tools.commands.run_folder import process_folder

            recipe = Recipe(graph, options.parse_settings(settings), backend, threads=threads)
            process_folder(request, recipe, formats or (), jobs, ray)
        case "files":
            from hopline.tools.commands.run_files import process_files

            process_files(request, realtime)


@contextmanager
def _importing() -> Iterator[None]:
    """What imports make is never garbage, so the collector is spared it, now and at the exit."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if not (value is None or value is False)}


def _refuse_misplaced(kind: Kind, given: Collection[str]) -> None:
    def refuse(names: Sequence[str], reason: str) -> None:
        if flags := [f"--{name.replace('_', '-')}" for name in names if name in given]:
            raise options.MisplacedOptions(flags, reason)

    if kind == "folder":
        refuse(_NOT_FOR_FOLDERS, "is for single files.\nRemove it, or give -i one of them.")
    else:
        refuse(_ONLY_FOR_FOLDERS, "is for folders.\nRemove it, or give -i a folder.")
    if kind == "text":
        refuse(_NOT_FOR_TEXT, "does not apply to text.\nRemove it.")
    elif kind == "live":
        refuse(["realtime"], "is for files, and this run is live.\nRemove it.")
    else:
        fix = "Remove it, or use a device or a URL."
        if "rate" in given and "channel" not in given:
            fix += " A file keeps its own rate, unless the graph ends with a `resample` node."
        refuse(_ONLY_FOR_LIVE, f"is for live runs.\n{fix}")


def _margin(flag: str, text: str | None) -> float | None:
    from hopline import units

    if not text:
        return None
    if (seconds := options.parsed(units.seconds, flag, text)) > _LONGEST_MARGIN_SECONDS:
        raise HoplineError(f"--block and --slack may be at most {_LONGEST_MARGIN_SECONDS}s.")
    return float(seconds)
