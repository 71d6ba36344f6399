"""Refuses a run that would write over something that it reads, or twice to one place."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable, Mapping
from pathlib import Path

from hopline.api.graph import Graph
from hopline.errors import HoplineError
from hopline.media import targets
from hopline.run.recipe import files_of

_STDIN, _STDOUT = 0, 1
Identity = tuple[int, int] | str


def identity(file: str | Path | int) -> Identity | None:
    """The same for every name of a file: through links, a redirect, or another letter case.

    A file that is not there yet has its real path. A pipe or a terminal has None.
    """
    try:
        status = os.stat(file)  # noqa: PTH116 (it may be a descriptor)
    except OSError:
        return None if isinstance(file, int) else os.path.realpath(file)
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None


def _identity_of_target(target: str, descriptor: int) -> Identity | None:
    if target in (targets.PIPE, targets.TERMINAL):
        return identity(descriptor)
    if targets.is_camera(target):
        name = target.partition(":")[2]  # OpenCV also plays a file as a camera
        return identity(name) if os.path.isfile(name) else None  # noqa: PTH113 (never raises)
    return None if targets.is_live(target) else identity(target)


def refuse_replacing(graph: Graph, sources: Iterable[str], written: Iterable[str]) -> None:
    """No flag lets a run write to its input, or to its graph's files, weights or code."""
    read = {identity(path): "a file of the graph" for path in files_of(graph)}
    read |= {_identity_of_target(source, _STDIN): "an input too" for source in sources}
    for target in written:
        if (file := _identity_of_target(target, _STDOUT)) and file in read:
            name = "standard output" if target in (targets.PIPE, targets.TERMINAL) else target
            raise HoplineError(f"{name} is {read[file]}.\nWrite to another name.")


def refuse_clashes(
    graph: Graph, sources: Mapping[str, str], sinks: Iterable[str], records: Iterable[str] = ()
) -> None:
    """Ports may share a sink. `records`, such as a report, each need a file of their own."""
    written = [*dict.fromkeys(sinks), *(str(Path(record).absolute()) for record in records)]
    # Only sound and pictures can be taken from one pipe.
    piped = [graph.kinds(port) == ("video",) for port, x in sources.items() if x == targets.PIPE]
    if len(piped) > len(set(piped)):
        raise HoplineError("- is given twice, but there is only one pipe each way.\nUse a file.")
    refuse_replacing(graph, sources.values(), written)
    taken = set()
    for target in written:
        if (file := _identity_of_target(target, _STDOUT)) and file in taken:
            raise HoplineError(f"{target} is given for two outputs.\nGive each its own file.")
        taken.add(file)
