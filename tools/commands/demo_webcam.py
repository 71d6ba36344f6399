"""`hopline demo webcam`"""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from hopline.errors import HoplineError
from hopline.tools import console, exits
from hopline.tools.commands import options

if TYPE_CHECKING:
    from hopline.api.graph import Graph


def webcam(
    graph: Annotated[
        str, typer.Argument(metavar="GRAPH", help="One from pictures to pictures, such as blur.")
    ] = "video-denoise",
    camera: Annotated[str, typer.Option(help="Its number, or what may follow `camera:`.")] = "0",
    size: Annotated[str, typer.Option(help="Take the camera's nearest to this.")] = "1280x720",
    settings: options.Settings = None,
    duration: Annotated[
        float | None, typer.Option(min=0, help="Stop after this many seconds.")
    ] = None,
) -> None:
    """Show your camera before and after a graph, live, with its frame rate and latency."""
    from hopline.run.live import LiveRun
    from hopline.tools.commands.run_live import attend
    from hopline.tools.comparison import Readout, side_by_side

    source = f"camera:{camera}"
    granted = _checked_devices(source, options.parse_size(size))
    effect, readout = _of_pictures(options.load_graph(graph, settings), graph), Readout()
    exits.had_live_run.set()
    live = LiveRun(side_by_side(effect, readout), source, "window", size=granted, duration=duration)
    readout.pictures = live.pictures
    console.say("Nothing is recorded. Close the window, or press q, to stop.")
    attend(live)


def _of_pictures(graph: Graph, name: str) -> Graph:
    ports = (*graph.inputs, *graph.outputs)
    if len(ports) != 2 or any("video" not in graph.kinds(port) for port in ports):
        raise HoplineError(
            f"{name} does not have just one input and one output, both of pictures.\n"
            "Try video-denoise or blur."
        )
    return graph


def _checked_devices(source: str, size: tuple[int, int]) -> tuple[int, int] | None:
    """The size to ask for. If the camera or the screen is missing, the error names all that is."""
    from hopline.media import targets
    from hopline.media.camera import Camera, opencv
    from hopline.media.window import require_screen

    opencv()
    granted, problems = None, []
    try:
        if not targets.is_url(source):  # a sender has one size, and may take only one connection
            camera = Camera(source, size, insists=False)
            granted = camera.spec.size
            camera.close()
    except HoplineError as error:
        problems.append(f"there is no camera: {error} --camera chooses another.")
    try:
        require_screen()
    except HoplineError as error:
        problems.append(str(error).splitlines()[0])
    if problems:
        on_a_file = "hopline run video-denoise -i clip.mp4 -o clean.mp4"
        raise HoplineError("\n".join([*problems, f"A file needs no device:  {on_a_file}"]))
    return granted
