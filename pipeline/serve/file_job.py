"""Runs the served graph on an uploaded file, as `hopline run` would, in a process of its own."""

from __future__ import annotations

import json
import logging
import re
import sys
import time
import warnings
from contextlib import closing
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

from hopline.api.graph import Graph
from hopline.errors import HoplineError, HoplineWarning
from hopline.events import event_steps
from hopline.graph.spec import Spec
from hopline.media.formats import FORMATS
from hopline.media.reader import MediaReader
from hopline.media.self_contained import require_self_contained
from hopline.media.timeline import Timed
from hopline.media.transcripts import TranscriptWriter
from hopline.plan.parts import fed_by
from hopline.run.files import run_files
from hopline.run.recipe import Recipe
from hopline.serve import limits, offer, wire
from hopline.serve.refusals import for_clients

PROGRESS = "progress.json"
"""The file in the job's folder that says how far it has come."""
_PROGRESS_SECONDS = 0.1
_OPTION = re.compile(r",? or pass \w+=\S+?(?=\.$)")  # that a page has no way to pass


class Outcome(NamedTuple):
    """What a run has left in the job's folder."""

    result: Path | None
    """The sound and pictures, unless the graph gives only events."""
    events: Path | None
    captions: Path | None
    has_pictures: bool
    """Whether the graph took the file's pictures."""
    seconds: float
    warnings: list[str]


def prepare_process() -> None:
    """Calling it also imports what a run needs, while the file is still on its way."""
    logging.getLogger("hopline").setLevel(logging.ERROR)
    if sys.platform != "win32":
        import resource

        _, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
        most = limits.RESULT_BYTES
        most = most if hard == resource.RLIM_INFINITY else min(most, hard)
        resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))


def _too_much(problem: str) -> HoplineError:
    return HoplineError(f"{problem}.\nUse `hopline run` for this file.")


def _require_short_enough(seconds: float | None) -> None:
    if seconds and seconds > limits.FILE_HOURS * 3600:
        raise _too_much(f"the studio takes files of up to {limits.FILE_HOURS} hours")


def _require_small_enough(spec: Spec) -> None:
    width, height = limits.FILE_FRAME
    if spec.kind == "video" and spec.size[0] * spec.size[1] > width * height:
        raise _too_much(f"the studio takes frames of up to {width}×{height}")
    if spec.kind == "audio" and (spec.channels > limits.CHANNELS or spec.rate > limits.FILE_RATE):
        raise _too_much(f"the studio takes {limits.CHANNELS} channels, up to {limits.FILE_RATE} Hz")


def _part_for(graph: Graph, reader: MediaReader) -> Graph:
    """Where a graph takes both sound and pictures and the file has just one, that one's branch."""
    ports = offer.sources_by_kind(graph)
    fed = {port for kind, port in ports.items() if reader.tracks(kind)}
    if not fed:
        wanted = " or ".join({"audio": "sound", "video": "video"}[kind] for kind in ports)
        raise HoplineError(f"this file has no {wanted}.\nGive one that has some.")
    return graph if len(fed) == len(graph.inputs) else Graph(fed_by(graph.definition, fed.pop()))


def _check_settings(graph: Graph) -> None:
    """A client's values must pass the nodes' own checks, as those that it sets on a stream do."""
    for name, declared in graph.definition.nodes.items():
        try:
            declared.node.check_setting()
        except HoplineError as error:
            raise HoplineError(f"node '{name}': {error}") from None


def _result_suffix(reader: MediaReader) -> str:
    """The input's own, if Hopline can write that."""
    kinds = [kind for kind in ("audio", "video") if reader.tracks(kind)]
    own = Path(reader.target).suffix
    if own in FORMATS and all(map(FORMATS[own].own, kinds)):
        return own
    if "video" not in kinds:
        return ".wav"
    return ".mkv" if reader.has_lossless_track() else ".mp4"


class Progress:
    """Tells the server how far the job has come, through a file in its folder."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._told_at = folder, 0.0

    def __call__(self, _: str, done: float, total: float | None) -> None:
        _require_short_enough(done)  # a header may understate the length
        if time.monotonic() > self._told_at + _PROGRESS_SECONDS:
            self._told_at = time.monotonic()
            (self._folder / PROGRESS).write_text(json.dumps(total and min(done / total, 1)))


def _join_events(parts: list[Path], folder: Path) -> tuple[Path | None, Path | None]:
    """The events of all outputs in one file, and the captions among them as subtitles."""
    if not parts:
        return None, None
    records: list[dict[str, Any]] = [
        json.loads(line) for part in parts for line in part.read_bytes().splitlines()
    ]
    records.sort(key=lambda record: record["start"])
    (events := folder / "events.jsonl").write_text("".join(json.dumps(x) + "\n" for x in records))
    finals = [wire.event_from(record) for record in records if record["type"] == "final"]
    if not finals:
        return events, None
    writer = TranscriptWriter(str(captions := folder / "captions.srt"))
    writer.write(Timed("events", event_steps(1, finals), Fraction(0)))
    writer.finish()
    return events, captions


def run(recipe: Recipe, upload: Path) -> Outcome:
    folder = upload.parent
    require_self_contained(str(upload))
    with closing(MediaReader(str(upload))) as reader:
        _require_short_enough(reader.seconds)
        graph = _part_for(recipe.graph(), reader)
        _check_settings(graph)
        has_pictures = bool(reader.tracks("video")) and "video" in offer.sources_by_kind(graph)
        if reader.tracks("audio"):
            _require_small_enough(reader.decode_sound())
        if has_pictures:
            _require_small_enough(reader.decode_pictures())
        result = folder / f"result{_result_suffix(reader)}"
    targets = {
        port: folder / f"events-{index}.jsonl" if graph.kinds(port) == ("events",) else result
        for index, port in enumerate(graph.outputs)
    }
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", HoplineWarning)
        try:
            figures = run_files(
                graph, dict.fromkeys(graph.inputs, str(upload)),
                {port: str(path) for port, path in targets.items()}, recipe.backend,
                on_progress=Progress(folder), threads=recipe.threads,
            )  # fmt: skip
        except HoplineError as error:
            raise HoplineError(_OPTION.sub("", str(error))) from None
    said = (for_clients(x.message) for x in caught if x.category is HoplineWarning)
    return Outcome(
        result if result in targets.values() else None,
        *_join_events([path for path in targets.values() if path != result], folder),
        has_pictures,
        figures["seconds"],
        list(dict.fromkeys(said)),
    )
