"""Scores, pictures and players as one HTML file that needs nothing else."""

from __future__ import annotations

import base64
import io
import wave
from collections.abc import Iterable, Sequence
from dataclasses import replace
from html import escape

import numpy as np

from hopline.program.value import Array
from hopline.tools import picture
from hopline.tools.scoring.case import HEADINGS, Case, as_rows, means

_SHOWN, _LONGEST_SECONDS = 8, 15
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 76rem; margin: 2rem auto; padding: 0 1rem }
.wide { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .8rem; text-align: right; border-bottom: 1px solid #8884 }
tr > :first-child { text-align: left; padding-left: 0 }
.versions { display: grid; gap: 1rem; grid-template-columns: repeat(auto-fit, minmax(16rem, 1fr)) }
figure { margin: 0 } img, audio { width: 100% } img { border-radius: 4px }
.sound img { height: 9rem } small { opacity: .7 }
h3 { margin: 2rem 0 .5rem; overflow-wrap: anywhere }
"""


def with_few_samples(cases: Iterable[Case]) -> list[Case]:
    """Only the first few keep their sound or pictures, so that the page stays small."""
    return [
        case if index < _SHOWN else replace(case, samples={}) for index, case in enumerate(cases)
    ]


def _inline(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def _wav(signal: Array, rate: int) -> bytes:
    channels, content = np.atleast_2d(signal), io.BytesIO()
    with wave.open(content, "wb") as file:
        file.setparams((len(channels), 2, rate, 0, "NONE", ""))
        file.writeframes((channels.T.clip(-1, 1) * 32767).astype("<i2").tobytes())
    return content.getvalue()


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}" for cell in cells)

    body = "".join(row("td", cells) for cells in rows)
    return f'<div class="wide"><table>{row("th", head)}{body}</table></div>'


def _table_of_outputs(cases: Sequence[Case]) -> str:
    """A row for each case, and a column for each metric."""
    columns = as_rows({str(index): case.scores["output"] for index, case in enumerate(cases)})
    head, *rows = zip(["Case", *(case.name for case in cases)], *columns, strict=True)
    return _table(head, rows)


def _section(case: Case) -> str:
    samples, figures = case.samples, []
    if case.rate:
        samples = {name: x[..., : _LONGEST_SECONDS * case.rate] for name, x in samples.items()}
        pictures = picture.spectrograms([np.atleast_2d(x)[0] for x in samples.values()])
    else:
        pictures = list(samples.values())
    for (name, sample), pixels in zip(samples.items(), pictures, strict=True):
        kind = "jpeg" if case.rate else "png"
        image = _inline(f"image/{kind}", picture.encoded(pixels, kind))
        sound = case.rate and _inline("audio/wav", _wav(sample, case.rate))
        player = f'<audio controls aria-label="{name}" src="{sound}"></audio>' if sound else ""
        scores = ", ".join(f"{HEADINGS[m]} {x:.2f}" for m, x in case.scores.get(name, {}).items())
        figures.append(
            f'<figure><img alt="{name}" src="{image}">{player}'
            f"<figcaption>{name}<br><small>{scores}</small></figcaption></figure>"
        )
    classes = "versions sound" if case.rate else "versions"
    return f'<h3>{escape(case.name)}</h3><div class="{classes}">{"".join(figures)}</div>'


def render(graph: str, cases: Sequence[Case]) -> str:
    title = f"Scores of {escape(graph)}"
    averages = means(cases)
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>{title}</title><style>{_STYLE}</style><h1>{title}</h1>",
            _table([f"Mean of {len(cases)}", *averages], as_rows(averages)),
            *(_section(case) for case in cases if case.samples),
            "<h2>Every output</h2>",
            _table_of_outputs(cases),
        ]
    )
