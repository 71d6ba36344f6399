"""`hopline eval`: scores a graph through the path that a live stream takes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from hopline.api.graph import Graph
from hopline.errors import HoplineError
from hopline.models.header import read_header
from hopline.nodes.speech.captions import Captions
from hopline.tools.scoring import binaural, echo, events, masks, speech, video
from hopline.tools.scoring.case import Case, as_rows, means

__all__ = ["Case", "as_rows", "cases", "means"]


def _task(graph: Graph) -> str | None:
    """That of the graph's last trained model."""
    for declared in reversed(graph.definition.nodes.values()):
        if declared.type in ("captions", "decode"):
            return "codec" if declared.type == "decode" else declared.type
        if getattr(declared.node, "velocity", None):  # a user's flow, whose `model` is unused
            return None
        is_ours = type(declared.node).__module__.startswith("hopline.")
        if is_ours and (model := getattr(declared.node, "model", None)):
            kind, config = read_header(Path(model))
            return str(config.get("task", kind))
    return None


def cases(
    graph: Graph,
    clean: Path | None,
    noisy: Path | None = None,
    rooms: Path | None = None,
    sofa: Path | None = None,
    words: Path | None = None,
    backend: str = "auto",
    *,
    white_noise_db: float | None = None,
    peers: Sequence[str] = (),
    quick: bool = True,
    calls: Path | None = None,
) -> Iterator[Case]:
    """The graph's task decides how it is scored. The arguments are those of `hopline eval`."""
    if set(graph.inputs) == {"near", "far"} and len(graph.outputs) == 1:
        if noisy or sofa or words or white_noise_db is not None:
            raise HoplineError(f"an echo canceller does not take these options.\n{echo.OPTIONS}")
        return echo.cases(graph, clean, rooms, calls, peers, backend)
    if calls:
        raise HoplineError("this graph has no inputs `near` and `far`.\nLeave out --calls.")
    if len(graph.inputs) > 1 or len(graph.outputs) > 1:
        raise HoplineError("this graph has several inputs or outputs.\nScore one with one of each.")
    task = "blur" if masks.background_node(graph) else _task(graph)
    is_video = graph.kinds(graph.inputs[0]) == ("video",)
    sources = (noisy, rooms, sofa, words, white_noise_db)
    if sum(source is not None for source in sources) + is_video > 1:
        raise HoplineError("these options do not go together.\nGive one, and for video none.")
    gives_events = graph.kinds(graph.outputs[0]) == ("events",)
    if not (is_video or gives_events or sofa or task == "binaural"):
        if words:
            raise HoplineError("this graph spots no keywords.\nLeave out --words.")
        scorer = speech.Scorer(graph, task, backend, peers, quick)
        if clean:
            return scorer.against_clean(clean, noisy, rooms, white_noise_db)
        if noisy:
            return scorer.without_reference(noisy)
    if not clean:
        raise HoplineError(
            "there is nothing to score against.\n"
            "Add --clean FOLDER. A graph that gives speech can also take --noisy FOLDER alone."
        )
    if peers or white_noise_db is not None:
        raise HoplineError("this graph gives no speech.\nLeave out --peer and --white-noise.")
    if task == "blur":
        return masks.cases(graph, clean, backend)
    if is_video:
        return video.cases(graph, clean, backend)
    if sofa:
        return binaural.cases(graph, clean, sofa, backend)
    if task == "binaural":
        raise HoplineError("binaural is scored against a head's responses.\nAdd --sofa FILE.")
    if task == "captions":
        nodes = (declared.node for declared in graph.definition.nodes.values())
        return events.captions(graph, next(x for x in nodes if isinstance(x, Captions)), clean)
    if task != "keywords":
        return events.boundaries(graph, clean, noisy)
    if not words:
        raise HoplineError("keywords are scored on recordings of them.\nAdd --words FOLDER.")
    return events.keywords(graph, clean, words)
