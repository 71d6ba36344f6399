"""Finds a folder's media files, and names the outputs of each."""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from hopline.errors import HoplineError, suggest
from hopline.graph.graph import Graph
from hopline.nodes.media import targets
from hopline.nodes.media.formats import FORMATS

_SOUND = ".aifc .amr .ape .au .caf .ac3 .eac3 .m4b .mp2 .oga .rf64 .spx .wma .wv"
_FILM = ".3gp .avi .flv .m2ts .mpeg .mpg .mts .mxf .ogv .vob .wmv"
_MEDIA = (*FORMATS, *_SOUND.split(), *_FILM.split())
_READ = {"tokens": (".hop", ".npy"), "features": (".npy",)}
_WRITTEN = {
    "audio": [".wav", *(suffix for suffix, form in FORMATS.items() if form.own("audio"))],
    "video": [".mp4", *(suffix for suffix, form in FORMATS.items() if form.own("video"))],
    "events": [*targets.EVENT_SUFFIXES],
    "tokens": [".hop", ".npy"],
    "features": [".npy"],
}  # the first is the default


@dataclass(frozen=True)
class Job:
    name: str
    """The input's path inside its folder."""
    sources: dict[str, str]
    outputs: dict[str, Path]


def is_folder(target: str) -> bool:
    return not targets.is_live(target) and target != targets.PIPE and Path(target).is_dir()


def _files_under(root: Path, skipped: set[Path]) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise HoplineError(f"cannot read {error.filename}: {error.strerror}.\nMove it away.")

    for folder, folders, names in os.walk(root, onerror=refuse):
        shown = (name for name in sorted(folders) if not name.startswith("."))
        folders[:] = [name for name in shown if Path(folder, name).resolve() not in skipped]
        yield from (Path(folder, name) for name in sorted(names) if not name.startswith("."))


def _suffix(kinds: Sequence[str], own: str, asked: Sequence[str]) -> str:
    """What was asked for, or else the input's own format, or else the usual one."""
    fitting = [suffix for kind in kinds for suffix in _WRITTEN[kind]]
    usual = _WRITTEN["video"][0] if own in _FILM.split() and "audio" in kinds else fitting[0]
    return next(suffix for suffix in (*asked, own, usual) if suffix in (*fitting, usual))


def _output_folders(sinks: Mapping[str, str], root: Path) -> dict[str, Path]:
    named = [target for target in sinks.values() if target != targets.TERMINAL]
    for target in named or [targets.TERMINAL]:
        path = Path(target)
        is_file_name = path.suffix.lower() in {s for each in _WRITTEN.values() for s in each}
        is_stream = targets.is_live(target) or target in (targets.PIPE, targets.TERMINAL)
        if is_stream or (not path.is_dir() and (is_file_name or path.exists())):
            raise HoplineError(
                f"{root} is a folder, so -o must name one too.\n"
                "Write it as -o out/, and choose the files' format with --format."
            )
        if path.resolve() == root.resolve():
            raise HoplineError(f"{root} holds the inputs.\nWrite to another folder.")
    return {port: Path(t if t in named else named[0]).absolute() for port, t in sinks.items()}


def _refuse_collisions(graph: Graph, jobs: Sequence[Job]) -> None:
    def key(path: str | Path) -> str:  # as the strictest file system sees it
        return unicodedata.normalize("NFC", os.path.realpath(path)).casefold()

    inputs = {key(source) for job in jobs for source in job.sources.values()}
    owners: dict[str, tuple[Job, str]] = {}
    for job in jobs:
        for port, path in job.outputs.items():
            if key(path) in inputs:
                raise HoplineError(f"{path} is an input too.\nWrite to another folder.")
            other, other_port = owners.setdefault(key(path), (job, port))
            if other is not job:
                raise HoplineError(
                    f"{other.name} and {job.name} would both be written to {path}.\nRename one."
                )
            kinds = {graph._kinds(port), graph._kinds(other_port)}
            if port != other_port and kinds != {("audio",), ("video",)}:
                raise HoplineError(
                    f"'{other_port}' and '{port}' would both be written to {path}.\n"
                    f"Give each its own folder, as -o {port}=FOLDER."
                )


def find_jobs(
    graph: Graph, sources: Mapping[str, str], sinks: Mapping[str, str], formats: Sequence[str]
) -> tuple[list[Job], list[str]]:
    """Also the files that were left out, since their names are not those of media."""
    walked = [port for port, target in sources.items() if is_folder(target)]
    root, fixed = Path(sources[walked[0]]), [t for p, t in sources.items() if p not in walked]
    if len({Path(sources[port]).resolve() for port in walked}) > 1 or any(
        targets.is_live(target) or target == targets.PIPE for target in fixed
    ):
        raise HoplineError("a run takes one folder.\nGive its other inputs as files.")
    folders = _output_folders(sinks, root)
    asked = [f".{name.lower().lstrip('.')}" for name in formats]
    known = {s for port in sinks for kind in graph._kinds(port) for s in _WRITTEN[kind]}
    for suffix in (suffix for suffix in asked if suffix not in known):
        raise HoplineError(f"this graph cannot write {suffix}.\n{suggest(suffix, known)}")
    kinds = {port: graph._kinds(port) for port in sinks}
    filmed = {folders[port] for port in sinks if kinds[port] == ("video",)}
    kinds |= {p: ("video",) for p in sinks if kinds[p] == ("audio",) and folders[p] in filmed}
    readable, jobs, ignored = _READ.get(graph._kinds(walked[0])[0], _MEDIA), [], []
    for path in _files_under(root, {folder.resolve() for folder in folders.values()}):
        name, own = path.relative_to(root), path.suffix.lower()
        if own not in readable or (path.exists() and not path.is_file()):
            ignored.append(name.as_posix())
            continue
        given = {p: str((path if p in walked else Path(t)).absolute()) for p, t in sources.items()}
        outputs = {p: folders[p] / name.with_suffix(_suffix(kinds[p], own, asked)) for p in sinks}
        jobs.append(Job(name.as_posix(), given, outputs))
    if not jobs:
        raise HoplineError(f"{root} holds no file that this graph reads.\nCheck the path.")
    _refuse_collisions(graph, jobs)
    return jobs, ignored
