"""Finds the files in a folder that a graph can read, and accounts for all the rest."""

from __future__ import annotations

import fnmatch
import os
from collections import deque
from collections.abc import Collection
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from hopline.api.graph import Graph
from hopline.errors import HoplineError
from hopline.media.bitstream import BitstreamReader
from hopline.media.formats import FORMATS
from hopline.media.reader import MediaReader

RECEIPTS = ".hopline"
_SOUND = ".aifc .amr .ape .au .caf .ac3 .eac3 .m4b .mp2 .oga .rf64 .spx .wma .wv"
_FILM = ".3gp .avi .flv .m2ts .mpeg .mpg .mts .mxf .ogv .vob .wmv"
_MEDIA = (*FORMATS, *_SOUND.split(), *_FILM.split())
_SUFFIXES = {"tokens": (".hop", ".npy"), "features": (".npy",)}
_SYSTEM_NAMES = (".git", ".Trash*", ".snapshot", "._*", ".*.part")
_NOT_FILMS = ("image2", "*_pipe", "tty")  # FFmpeg opens a photo or a text as video


@dataclass(frozen=True)
class Found:
    path: Path
    is_media_by_name: bool = True
    is_film: bool = False
    """This and the next are known only for formats that Hopline cannot write."""
    has_lossless_track: bool = False


@dataclass
class Findings:
    """The files in a folder that a graph can read, and those that it cannot."""

    files: list[Found] = field(default_factory=list)
    left_out: dict[Path, str] = field(default_factory=dict)
    """With the reason for each."""


def _matches(name: str, patterns: Collection[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def _files_under(root: Path, outputs: Collection[Path], left_out: dict[Path, str]) -> list[Path]:
    """Links are followed. Each folder is read once, and under its own name if it has one here."""
    files, seen, waiting, real_root = [], set[Path](), deque([root]), root.resolve()
    outputs = [folder for folder in outputs if not real_root.is_relative_to(folder)]
    while waiting:
        folder = waiting.popleft()
        real = folder.resolve()
        if any(real.is_relative_to(each) for each in outputs):
            continue
        if real in seen or real in real_root.parents:
            left_out[folder] = "a link to a folder that is read anyway, or that holds this one"
            continue
        seen.add(real)
        try:
            for path in sorted(path for path in folder.iterdir() if path.name != RECEIPTS):
                if _matches(path.name, _SYSTEM_NAMES):
                    left_out[path] = "belongs to the system or a tool"
                elif not path.is_dir():
                    files.append(path)
                elif path.is_symlink():
                    waiting.append(path)
                else:
                    waiting.appendleft(path)
        except OSError as error:
            raise HoplineError(
                f"cannot read {error.filename}: {error.strerror}.\nMove it away."
            ) from None
    return sorted(files)


def _by_content(path: Path, graph: Graph, kinds: tuple[str, ...]) -> Found | None:
    """Opens it as a run on this file alone would."""
    try:
        if kinds == ("tokens",):
            BitstreamReader(str(path.absolute())).close()
        elif path.suffix.lower() == ".npy":
            graph.from_features()
        else:
            with closing(MediaReader(str(path.absolute()))) as reader:
                is_still = _matches(reader.demuxer.container.format.name, _NOT_FILMS)
                if is_still or not any(map(reader.tracks, kinds)):
                    return None
                return Found(path, False, bool(reader.tracks("video")), reader.has_lossless_track())
    except HoplineError:
        return None
    return Found(path, False)


def find_files(root: Path, graph: Graph, port: str, outputs: Collection[Path]) -> Findings:
    """A file that is named as media is always taken, so that it fails aloud if it is broken.

    `outputs` are the real paths of the folders that the run writes to.
    """
    kinds, findings = graph.kinds(port), Findings()
    for path in _files_under(root, outputs, findings.left_out):
        suffix = path.suffix.lower()
        if path.exists() and not path.is_file():
            findings.left_out[path] = "not a plain file"
        elif suffix in _SUFFIXES.get(kinds[0], _MEDIA):
            is_film = suffix in _FILM.split()
            opened = _by_content(path, graph, kinds) if is_film or suffix == ".ogg" else None
            is_film |= bool(opened and opened.is_film)  # Theora films are named .ogg too
            findings.files.append(
                Found(path, True, is_film, bool(opened and opened.has_lossless_track))
            )
        elif not os.access(path, os.R_OK):
            findings.left_out[path] = "cannot be read"
        elif found := _by_content(path, graph, kinds):
            findings.files.append(found)
        else:
            findings.left_out[path] = f"holds no {' or '.join(kinds)}"
    return findings
