"""`hopline serve`"""

from __future__ import annotations

from typing import Annotated

import typer

from hopline.errors import HoplineError
from hopline.extras import require_extra
from hopline.tools.commands import options


def serve(
    graph: options.GraphName,
    host: Annotated[
        str, typer.Option(help="The address to listen on. Any but loopback needs a token.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    slots: Annotated[
        int | None,
        typer.Option(min=1, max=10_000, help="Streams at once. Default: as many as keep up."),
    ] = None,
    rates: Annotated[
        list[str] | None,
        typer.Option("--rate", help="Compile for this rate at the start. Default: 16k and 48k."),
    ] = None,
    channels: Annotated[int, typer.Option(help="The channels to compile for at the start.")] = 1,
    sizes: Annotated[
        list[str] | None,
        typer.Option("--size", help="A size of frames to serve. Default: the usual, up to 720p."),
    ] = None,
    settings: options.Settings = None,
    backend: options.Backend = "auto",
    threads: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="The most that step the streams, and that run a file. Default: one for "
            "streams, and the other cores for a file. With --ray, each replica gets this many "
            "cores, or one, for both.",
        ),
    ] = None,
    token: Annotated[
        str | None, typer.Option(envvar="HOPLINE_TOKEN", help="What clients must present.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, typer.Option(help="A name that clients reach this server by.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, typer.Option(help="Another site whose pages may connect.")
    ] = None,
    idle_timeout: Annotated[
        float, typer.Option(min=0.1, help="Seconds that a stream may send nothing.")
    ] = 900,
    drain_timeout: Annotated[
        float, typer.Option(min=0, help="Seconds that streams may go on after SIGTERM.")
    ] = 30,
    max_file: Annotated[
        int, typer.Option(min=0, help="MiB of the largest file that the studio may send. 0: none.")
    ] = 1024,
    ray: options.Ray = None,
    replicas: Annotated[int | None, typer.Option(min=1, help="With --ray. Default: 2.")] = None,
) -> None:
    """Serve a graph over WebSocket, with a studio in the browser."""
    require_extra("serve", "serving", "fastapi", "uvicorn", "websockets", "prometheus_client")
    from hopline import units
    from hopline.run.recipe import Recipe
    from hopline.serve import access, limits, offer, server
    from hopline.serve.settings import Settings

    token = (token or "").strip()  # as the server strips what clients present
    if not token and not access.is_loopback(host):
        raise HoplineError(
            f"other machines can reach {host or 'every address'}, so it needs a token.\n"
            "Set HOPLINE_TOKEN to a long random text, or pass --token."
        )
    if replicas and not ray:
        raise HoplineError("--replicas is for Ray.\nRemove it, or add --ray ADDRESS.")
    if ray and not port:
        raise HoplineError("Ray Serve cannot take a free port.\nGive a --port.")
    how = Settings(
        Recipe(graph, options.parse_settings(settings), backend, threads=threads), slots,
        tuple(options.parsed(units.sample_rate, "--rate", rate) for rate in rates or ()), channels,
        tuple(map(options.parse_size, sizes or ())) or limits.SIZES, idle_timeout, drain_timeout,
        token or None, (host, *(allow_host or ())), tuple(allow_origin or ()), max_file << 20,
    )  # fmt: skip
    if ray:
        from hopline.serve.replicas import serve_on_ray

        offer.sources_by_kind(how.recipe.graph())
        serve_on_ray(how, ray, replicas or 2, host, port)
    else:
        server.serve(how, host, port)
