"""Notices when the served graph's code or weights change on disk."""

from __future__ import annotations

from pathlib import Path

from hopline.api.graph import Graph
from hopline.run.recipe import files_of_nodes


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


class OwnFiles:
    """The files that a graph's nodes read. The process that runs an upload reads them anew."""

    def __init__(self, graph: Graph) -> None:
        self._stamps = {path: _stamp(path) for path in sorted(files_of_nodes(graph))}

    def warnings(self) -> list[str]:
        """For the result of a file, if it may not be what a live stream gives."""
        changed = [path.name for path, stamp in self._stamps.items() if _stamp(path) != stamp]
        if not changed:
            return []
        return [
            f"{', '.join(changed[:3])} changed after the server started, so live streams may give "
            "another result. Restart the server"
        ]
