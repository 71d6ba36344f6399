"""`hopline eval`"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

import typer

from hopline.tools import console
from hopline.tools.commands import options


def evaluate(
    graph: options.GraphName,
    clean: Annotated[
        Path | None, typer.Option(help="A folder of clean recordings or videos.")
    ] = None,
    noisy: Annotated[
        Path | None,
        typer.Option(
            help="Their damaged forms. By default, the task's own damage."
            " Without --clean, real recordings that have no clean form."
        ),
    ] = None,
    white_noise: Annotated[
        float | None,
        typer.Option(
            min=-20, max=100, metavar="DB", help="Damage the speech with white noise this far down."
        ),
    ] = None,
    rooms: Annotated[
        Path | None,
        typer.Option(help="dereverb, cancel-echo: impulse responses. Every third is used."),
    ] = None,
    sofa: Annotated[
        Path | None, typer.Option(help="binaural: a SOFA file. Every seventh direction is used.")
    ] = None,
    words: Annotated[
        Path | None, typer.Option(help="keywords: recordings. Every fifth speaker is used.")
    ] = None,
    calls: Annotated[
        Path | None, typer.Option(help="cancel-echo: recorded calls, as NAME_mic and NAME_lpb.")
    ] = None,
    peer: Annotated[
        list[str] | None,
        typer.Option(help="Score this too, in the same run: deepfilternet or webrtc."),
    ] = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="Leave out DNSMOS and word errors, which are slow.")
    ] = False,
    html: Annotated[
        Path | None, typer.Option(help="Write a page of scores, pictures and players here.")
    ] = None,
    settings: options.Settings = None,
    backend: options.Backend = "auto",
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Score a graph as it streams, beside its input and a baseline, as means over files."""
    from hopline.media.output_file import OutputFile
    from hopline.tools import scoring
    from hopline.tools.scoring import page

    loaded = options.load_graph(graph, settings)
    if html:
        OutputFile(html, force).discard()
    each = scoring.cases(
        loaded,
        clean,
        noisy,
        rooms,
        sofa,
        words,
        backend,
        white_noise_db=white_noise,
        peers=peer or (),
        quick=quick,
        calls=calls,
    )
    with console.tracking(each, "Scoring") as tracked:
        cases = page.with_few_samples(tracked)
    means = scoring.means(cases)
    if html:
        OutputFile(html, force=True).write(page.render(graph, cases).encode())
    if as_json:
        print(json.dumps({"files": len(cases), **means}, indent=2))
        return
    rows = console.table(f"{len(cases)} cases", *means, right=tuple(means))
    for cells in scoring.as_rows(means):
        rows.add_row(*cells)
    console.show(rows)
