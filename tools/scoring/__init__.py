"""`hopline eval`: scores a graph through the path that a live stream takes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from hopline.api.graph import Graph
from hopline.errors import HoplineError
from hopline.models.header import read_header
from hopline.tools.scoring import binaural, echo, events, masks, speech, video
from hopline.tools.scoring.case import Case, as_rows, means

__all__ = ["Case", "as_rows", "cases", "means"]

# The kinds of score, each with the options that it reads beside --clean.
_OPTIONS = {
    "speech": ("--noisy", "--rooms", "--white-noise", "--peer"),
    "echo cancelling": ("--rooms", "--calls", "--peer"),
    "binaural sound": ("--sofa",),
    "voice detection": ("--noisy",),
    "keywords": ("--words",),
    "captions": (),
    "video": (),
    "a mask": (),
}
_WAYS_TO_DAMAGE = ("--noisy", "--rooms", "--white-noise")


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


def _kind(graph: Graph, has_sofa: bool) -> str:
    """A key of `_OPTIONS`."""
    if set(graph.inputs) == {"near", "far"} and len(graph.outputs) == 1:
        return "echo cancelling"
    if len(graph.inputs) > 1 or len(graph.outputs) > 1:
        raise HoplineError("this graph has several inputs or outputs.\nScore one with one of each.")
    if masks.background_node(graph):
        return "a mask"
    if graph.kinds(graph.inputs[0]) == ("video",):
        return "video"
    task = _task(graph)
    if graph.kinds(graph.outputs[0]) == ("events",):
        return task if task in ("captions", "keywords") else "voice detection"
    return "binaural sound" if has_sofa or task == "binaural" else "speech"


def _refuse_unused(given: Sequence[str], kind: str) -> None:
    """An option that was passed over would give figures for other data than the user meant."""
    if unused := [option for option in given if option not in _OPTIONS[kind]]:
        raise HoplineError(
            f"{unused[0]} has no part in scoring {kind}.\n"
            f"Leave it out. This graph takes {', '.join(('--clean', *_OPTIONS[kind]))}."
        )
    if len(ways := [option for option in given if option in _WAYS_TO_DAMAGE]) > 1:
        raise HoplineError(f"{' and '.join(ways)} do not go together.\nGive one of them.")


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
    kind = _kind(graph, has_sofa=bool(sofa))
    given = {
        "--noisy": noisy,
        "--rooms": rooms,
        "--white-noise": white_noise_db is not None,
        "--sofa": sofa,
        "--words": words,
        "--calls": calls,
        "--peer": peers,
    }
    _refuse_unused([option for option, value in given.items() if value], kind)
    if kind == "echo cancelling":
        return echo.cases(graph, clean, rooms, calls, peers, backend)
    if kind == "speech":
        scorer = speech.Scorer(graph, _task(graph), backend, peers, quick)
        if clean:
            return scorer.against_clean(clean, noisy, rooms, white_noise_db)
        if noisy:
            return scorer.without_reference(noisy)
    if not clean:
        raise HoplineError(
            "there is nothing to score against.\n"
            "Add --clean FOLDER. A graph that gives speech can also take --noisy FOLDER alone."
        )
    if kind == "a mask":
        return masks.cases(graph, clean, backend)
    if kind == "video":
        return video.cases(graph, clean, backend)
    if kind == "binaural sound":
        if not sofa:
            raise HoplineError("binaural is scored against a head's responses.\nAdd --sofa FILE.")
        return binaural.cases(graph, clean, sofa, backend)
    if kind == "captions":
        return events.captions(graph, clean, backend)
    if kind == "keywords":
        if not words:
            raise HoplineError("keywords are scored on recordings of them.\nAdd --words FOLDER.")
        return events.keywords(graph, clean, words, backend)
    return events.boundaries(graph, clean, noisy, backend)
