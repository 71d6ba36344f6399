"""Makes a job of each of a folder's media files, and names its outputs."""

from __future__ import annotations

import os
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from hopline.api.graph import Graph
from hopline.errors import HoplineError, suggest
from hopline.media import targets
from hopline.media.formats import FORMATS
from hopline.run.clashes import refuse_replacing
from hopline.run.folders.finding import Found, find_files

_WRITTEN = {
    "audio": [".wav", *(suffix for suffix, form in FORMATS.items() if form.own("audio"))],
    "video": [".mp4", *(suffix for suffix, form in FORMATS.items() if form.own("video"))],
    "events": [*targets.EVENT_SUFFIXES],
    "tokens": [".hop", ".npy"],
    "features": [".npy"],
}  # the first is the default


@dataclass(frozen=True)
class Job:
    """One file of a folder run, and where its outputs go."""

    name: str
    """The input's path inside its folder."""
    sources: dict[str, str]
    outputs: dict[str, Path]
    port: str
    """The one that takes the folder's file. The others take the same file in every job."""


def is_folder(target: str) -> bool:
    return not targets.is_live(target) and target != targets.PIPE and Path(target).is_dir()


def _suffix(kinds: Sequence[str], found: Found, asked: Sequence[str]) -> str:
    """What was asked for, or else the input's own format, or else the usual one."""
    fitting = [suffix for kind in kinds for suffix in _WRITTEN[kind]]
    usual = fitting[0]
    if found.is_film and kinds[0] in ("audio", "video"):
        usual = ".mkv" if found.has_lossless_track else ".mp4"
    own = found.path.suffix.lower()
    choices = (*asked, usual if found.is_film and own == ".ogg" else own, usual)
    return next(suffix for suffix in choices if suffix in (*fitting, usual))


def _output_folders(sinks: Mapping[str, str], root: Path) -> dict[str, Path]:
    named = [target for target in sinks.values() if target != targets.TERMINAL]
    for target in named or [targets.TERMINAL]:
        path = Path(target)
        is_file_name = path.suffix.lower() in {s for each in _WRITTEN.values() for s in each}
        is_stream = targets.is_live(target) or target in (targets.PIPE, targets.TERMINAL)
        if is_stream or (not path.is_dir() and (is_file_name or path.exists())):
            raise HoplineError(
                f"{root} is a folder, so the output option must name one too.\n"
                "Write it as output='out/', and choose the files' format with the format option."
            )
        if path.resolve() == root.resolve():
            raise HoplineError(f"{root} holds the inputs.\nWrite to another folder.")
    return {port: Path(t if t in named else named[0]).absolute() for port, t in sinks.items()}


def _key(folder: Path, name: str) -> str:
    """A file's place, as the strictest file system sees it."""
    return unicodedata.normalize("NFC", os.path.realpath(folder / name)).casefold()


def _refuse_collisions(graph: Graph, jobs: Sequence[Job], records: Sequence[str]) -> None:
    inputs = {source for job in jobs for source in job.sources.values()}
    outputs = [str(path) for job in jobs for path in job.outputs.values()]
    refuse_replacing(graph, inputs, [*outputs, *records])
    recorded = {_key(Path(), record) for record in records}
    owners: dict[str, tuple[Job, str]] = {}
    for job in jobs:
        for port, path in job.outputs.items():
            if (key := _key(path.parent, path.name)) in recorded:
                raise HoplineError(f"{path} is given for two outputs.\nGive each its own file.")
            other, other_port = owners.setdefault(key, (job, port))
            if other is not job:
                raise HoplineError(
                    f"{other.name} and {job.name} would both be written to {path}.\nRename one."
                )
            kinds = {graph.kinds(port), graph.kinds(other_port)}
            if port != other_port and kinds != {("audio",), ("video",)}:
                raise HoplineError(
                    f"'{other_port}' and '{port}' would both be written to {path}.\n"
                    f"Give each its own folder, as output='{port}=FOLDER'."
                )


def find_jobs(
    graph: Graph,
    sources: Mapping[str, str],
    sinks: Mapping[str, str],
    formats: Sequence[str],
    records: Sequence[str],
) -> tuple[list[Job], dict[str, str]]:
    """Also what was left out, and why. `records` are other files that the run writes."""
    walked = [port for port, target in sources.items() if is_folder(target)]
    root, fixed = Path(sources[walked[0]]), [t for p, t in sources.items() if p not in walked]
    if len({Path(sources[port]).resolve() for port in walked}) > 1 or any(
        targets.is_live(target) or target == targets.PIPE for target in fixed
    ):
        raise HoplineError("a run takes one folder.\nGive its other inputs as files.")
    folders = _output_folders(sinks, root)
    asked = [f".{name.lower().lstrip('.')}" for name in formats]
    known = {s for port in sinks for kind in graph.kinds(port) for s in _WRITTEN[kind]}
    for suffix in asked:
        if suffix not in known:
            raise HoplineError(f"this graph cannot write {suffix}.\n{suggest(suffix, known)}")
    kinds = {port: graph.kinds(port) for port in sinks}
    filmed = {folders[port] for port in sinks if kinds[port] == ("video",)}
    kinds |= {p: ("video",) for p in sinks if kinds[p] == ("audio",) and folders[p] in filmed}
    findings = find_files(root, graph, walked[0], [each.resolve() for each in folders.values()])
    if not findings.files:
        raise HoplineError(f"{root} holds no file that this graph reads.\nCheck the path.")
    stems, jobs = Counter(_key(each.path.parent, each.path.stem) for each in findings.files), []
    for found in findings.files:
        path, name = found.path, found.path.relative_to(root)
        # A camera's preview, clip.lrf, must not take the name of the result of clip.mp4.
        keeps_suffix = not found.is_media_by_name and stems[_key(path.parent, path.stem)] > 1
        stem = name if keeps_suffix else name.with_suffix("")
        given = {p: str((path if p in walked else Path(t)).absolute()) for p, t in sources.items()}
        outputs = {p: folders[p] / f"{stem}{_suffix(kinds[p], found, asked)}" for p in sinks}
        jobs.append(Job(name.as_posix(), given, outputs, walked[0]))
    _refuse_collisions(graph, jobs, records)
    left_out = sorted(findings.left_out.items())
    return jobs, {path.relative_to(root).as_posix(): reason for path, reason in left_out}
