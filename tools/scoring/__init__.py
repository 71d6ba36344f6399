"""`hopline eval`: scores a graph through the path that a live stream takes."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

from hopline.api.graph import Graph
from hopline.errors import HoplineError
from hopline.models.header import read_header
from hopline.nodes.speech.captions import Captions
from hopline.tools.scoring import binaural, events, speech, video
from hopline.tools.scoring.case import HEADINGS, Case

__all__ = ["HEADINGS", "Case", "cases", "means"]


def _task(graph: Graph) -> str | None:
    """That of the graph's last trained model."""
    for declared in reversed(graph._definition.nodes.values()):
        if declared.type in ("captions", "decode"):
            return "codec" if declared.type == "decode" else declared.type
        is_ours = type(declared.node).__module__.startswith("hopline.")
        if is_ours and (model := getattr(declared.node, "model", None)):
            kind, config = read_header(Path(model))
            return str(config.get("task", kind))
    return None


def cases(
    graph: Graph,
    clean: Path,
    noisy: Path | None = None,
    rooms: Path | None = None,
    sofa: Path | None = None,
    words: Path | None = None,
    backend: str = "auto",
) -> Iterator[Case]:
    if len(graph.inputs) > 1 or len(graph.outputs) > 1:
        raise HoplineError("this graph has several inputs or outputs.\nScore one with one of each.")
    task, is_video = _task(graph), graph._kinds(graph.inputs[0]) == ("video",)
    if sum(map(bool, (noisy, rooms, sofa, words, is_video))) > 1:
        raise HoplineError("these options do not go together.\nGive one, and for video none.")
    if is_video:
        return video.cases(graph, clean, backend)
    if sofa:
        return binaural.cases(graph, clean, sofa, backend)
    if task == "binaural":
        raise HoplineError("binaural is scored against a head's responses.\nAdd --sofa FILE.")
    if graph._kinds(graph.outputs[0]) == ("events",):
        if task == "captions":
            nodes = (declared.node for declared in graph._definition.nodes.values())
            return events.captions(graph, next(x for x in nodes if isinstance(x, Captions)), clean)
        if task != "keywords":
            return events.boundaries(graph, clean, noisy)
        if not words:
            raise HoplineError("keywords are scored on recordings of them.\nAdd --words FOLDER.")
        return events.keywords(graph, clean, words)
    return speech.cases(graph, task, clean, noisy, rooms, backend)


def means(scored: Sequence[Case]) -> dict[str, dict[str, float]]:
    return {
        version: {
            metric: statistics.fmean(case.scores[version][metric] for case in scored)
            for metric in metrics
        }
        for version, metrics in scored[0].scores.items()
    }
